"""The steps that were deleted from a partition, and the episodes that this cut in two."""

from dataclasses import dataclass, field, replace

import numpy as np

from mmreplay.storage.ranges import AnyRanges, joined


@dataclass(frozen=True, eq=False)
class Deletions:
    """A *split* is a row of three: an episode as `steps` names it, a step, and the episode from there on."""

    count: int = 0  # of calls
    steps: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # as sorted ranges
    splits: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))  # sorted

    def stored_episodes(self, episodes: np.ndarray) -> np.ndarray:
        """What the rows of `steps` hold for these episodes."""
        origins = dict(self.splits[:, ::-2].tolist())
        return np.array([origins.get(episode, episode) for episode in episodes.tolist()], np.int64)

    def after(self, steps: AnyRanges, splits: np.ndarray) -> "Deletions":
        """With one more call. Its splits may name episodes that earlier ones have made."""
        new = np.column_stack([self.stored_episodes(splits[:, 0]), splits[:, 1:]])
        splits = np.concatenate([self.splits, new])
        return Deletions(self.count + 1, joined(self.steps, steps), splits[np.lexsort(splits.T[::-1])])

    def since(self, step: int) -> "Deletions":
        """Without the ranges that end before the first live step."""
        return replace(self, steps=self.steps[self.steps[:, 1] > step])

    def of_episodes(self, stored: np.ndarray) -> "Deletions":
        """With the splits of just these episodes."""
        return replace(self, splits=self.splits[np.isin(self.splits[:, 0], stored)])

    def sizes(self) -> list[int]:
        return [self.count, len(self.steps), len(self.splits)]

    @classmethod
    def decode(cls, sizes: list[int], blob: np.ndarray) -> "Deletions":
        """From `sizes()`, and a blob that ends with the two arrays."""
        count, ranges, splits = map(int, sizes)
        words = np.frombuffer(blob[len(blob) - 16 * ranges - 24 * splits :].tobytes(), np.int64)
        return cls(count, words[: 2 * ranges].reshape(ranges, 2), words[2 * ranges :].reshape(splits, 3))
