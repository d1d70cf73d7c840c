"""A store as a dataset: its steps in the order of their episodes, however the streams were interleaved."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.errors import CorruptError, DatasetError, GoneError
from mmreplay.formats import checking, reading
from mmreplay.formats.source import Steps
from mmreplay.formats.writing import Progress
from mmreplay.sampling.requests import Fields
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch
from mmreplay.storage.format.manifest import JOURNAL

# A run is consecutive steps of an episode: all that are live, unless a repair took some out of its middle.
# `row` is the episode's in `table`, `t` is the first step's, and the flags are the last step's.
_FLAGS = ("is_last", "terminated", "truncated", "has_next_obs")
_RUN = np.dtype(
    [(key, np.int64) for key in ("row", "first", "last", "length", "t")] + [(key, bool) for key in _FLAGS]
)
_STEP_KEYS = ("obs", "action", "reward", "next_obs", "extras", *_FLAGS)


class Stored:
    """The steps that are live when it is made. It takes memory for each episode, but not for each step."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        engine_of(buffer).check_reads()
        self.buffer, self._view = buffer, engine_of(buffer).reader.view
        self._history = self._view.history
        spaces = (buffer.observation_space, buffer.action_space, buffer.reward_space)
        given = zip(_STEP_KEYS, (*spaces, buffer.observation_space, buffer.extras or None), strict=False)
        self.spaces = {key: space for key, space in given if space is not None}
        self.notes: list[str] = []
        with self._unchanged():
            episodes = buffer.episodes
            self.table, self.runs = episodes.table(), self._find_runs(episodes)
        noted = engine_of(buffer).saved_episode_infos()
        self._is_noted = np.isin(self.table["id"], list(noted))

    def _find_runs(self, episodes: Any) -> np.ndarray:
        runs = np.zeros(len(episodes), _RUN)
        runs["row"] = np.arange(len(runs))
        for key in ("first", "last", "length"):
            runs[key] = episodes._columns[key]
        is_broken = self._times(runs["last"]) - self._times(runs["first"]) + 1 != runs["length"]
        parts = [runs[~is_broken]]
        for row in np.flatnonzero(is_broken).tolist():
            ids = episodes[row].ids
            for part in np.split(ids, np.flatnonzero(np.diff(self._times(ids)) != 1) + 1):
                parts.append(np.array([(row, part[0], part[-1], len(part), 0, 0, 0, 0, 0)], _RUN))
        runs = np.concatenate(parts)
        runs = runs[np.argsort(runs["row"], kind="stable")]
        runs["t"] = self._times(runs["first"])
        for key, values in self.buffer.get(runs["last"], fields=_FLAGS).items():
            runs[key] = values
        return runs

    def _times(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.buffer.get(ids, fields=("t",))["t"])

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """A writer may add meanwhile. Passing over what it takes away would give a result with gaps."""
        path, is_evicted = self.buffer.path, False
        try:
            yield
        except GoneError:
            is_evicted = True
        except CorruptError:
            if self._view.history == self._history:
                raise
        if self._view.history != self._history:
            raise DatasetError(f"{path} was restored, repaired or compacted while it was read; try again")
        if is_evicted:
            raise DatasetError(
                f"a writer evicted steps of {path} before they were read; stop it, or make a checkpoint "
                f"and give its folder, {path / JOURNAL / 'checkpoints' / 'NAME'}"
            )

    def only(self, is_chosen: np.ndarray) -> "Stored":
        """Takes a flag for each row of `table`."""
        chosen = copy.copy(self)
        chosen.runs = self.runs[is_chosen[self.runs["row"]]]
        return chosen

    def __len__(self) -> int:
        return int(self.runs["length"].sum())

    def note(self, count: Any, text: str) -> None:
        """Adds a note if `count` is not 0. It takes the place of `{}`."""
        if count:
            self.notes.append(text.replace("{}", f"{int(count):,}", 1))

    def has_info(self) -> np.ndarray:
        """For each run, whether `info` may have anything."""
        return np.asarray(self._is_noted[self.runs["row"]] | (self.runs["t"] > 0))

    def info(self, number: int | np.integer[Any]) -> Any:
        """A run's episode info, with the mark of a lost start."""
        row, start = self.runs["row"][number], self.runs["t"][number]
        info = engine_of(self.buffer).episode_info(int(self.table["id"][row])) if self._is_noted[row] else {}
        if start:
            return {**(info if isinstance(info, dict) else {"info": info}), "has_start": False}
        return info

    def has_priorities(self) -> bool:
        """Whether any may differ from 1. Looking them up takes memory for each step."""
        return engine_of(self.buffer).has_priorities()

    def priorities(self) -> Iterator[np.ndarray]:
        for _, ids, _ in self._pieces(0):
            with self._unchanged():
                values = self.buffer.priorities(ids)
            yield values

    def count(self, flag: str) -> int:
        """The steps that have a flag."""
        return sum(int(np.count_nonzero(batch[flag])) for _, batch in self.batches((flag,)))

    def batches(self, fields: Fields = None, progress: Progress = None) -> Iterator[tuple[slice, Batch]]:
        """Pieces of bounded size, with their rows. Each has `episode`, its run's number, and `is_end`."""
        names = (*self.spaces, *_FLAGS, "t") if fields is None else tuple(fields)
        total, plan = len(self), engine_of(self.buffer).plan(names, ())
        for rows, ids, added in self._pieces(plan.row_bytes):
            with self._unchanged():
                batch = self.buffer.get(ids, fields=names)
            yield rows, {**batch, **added}
            if progress:
                progress(rows.stop, total)

    def last_steps(self, field: FieldPath, row_bytes: int) -> Iterator[tuple[slice, Batch]]:
        """One field of each run's last step, in pieces."""
        for rows in reading.slices(len(self.runs), row_bytes):
            with self._unchanged():
                batch = self.buffer.get(self.runs["last"][rows], fields=(field,))
            yield rows, batch

    def _pieces(self, row_bytes: int) -> Iterator[tuple[slice, np.ndarray, Batch]]:
        runs, latest = self.runs, -1
        ends = np.cumsum(runs["length"])
        is_scattered = runs["last"] - runs["first"] + 1 != runs["length"]
        for rows in reading.slices(len(self), row_bytes):
            positions = np.arange(rows.start, rows.stop)
            numbers = np.searchsorted(ends, positions, "right")
            left = ends[numbers] - positions
            offsets = runs["length"][numbers] - left
            ids = runs["first"][numbers] + offsets
            starts = np.flatnonzero(np.diff(numbers, prepend=-1))
            with self._unchanged():
                for start in starts[is_scattered[numbers[starts]]].tolist():
                    count = min(int(left[start]), len(ids) - start)
                    resumes = bool(offsets[start])  # an episode that began in the piece before
                    first, last = latest if resumes else ids[start], runs["last"][numbers[start]]
                    found = checking.follow(self.buffer, first, count + resumes, last)
                    ids[start : start + count] = found[-count:]
            latest = ids[-1]
            yield rows, ids, {"episode": numbers, "is_end": left == 1}

    def is_whole(self) -> np.ndarray:
        """For each row of `table`, whether the episode has its start, its end and all between."""
        is_whole = np.array(self.table["complete"])
        for row in np.flatnonzero(is_whole & self._is_noted).tolist():
            info = engine_of(self.buffer).episode_info(int(self.table["id"][row]))
            is_whole[row] = not (isinstance(info, dict) and info.get("has_start") is False)
        return is_whole

    @property
    def frame_stack(self) -> int | None:
        return self._view.manifest.settings.frame_stack

    def steps(self, translate: Callable[[Batch], Batch]) -> Iterator[Steps]:
        """An episode that is still open is cut."""
        has_info = self.has_info()
        for _, batch in self.batches():
            is_end, numbers = batch["is_end"], batch["episode"]
            is_cut = is_end & ~batch["is_last"]
            edges = sorted({0, len(is_end), *(np.flatnonzero(is_cut) + 1).tolist()})
            values = {key: values for key, values in translate(batch).items() if key in _STEP_KEYS}
            for start, end in itertools.pairwise(edges):
                noted = np.flatnonzero(is_end[start:end] & has_info[numbers[start:end]]).tolist()
                yield Steps(
                    **trees.take(values, slice(start, end)),
                    is_cut=bool(is_cut[end - 1]),
                    infos={row: self.info(numbers[start + row]) for row in noted},
                )
