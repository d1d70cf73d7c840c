"""A store as a dataset: its steps in the order of their episodes, however the streams were interleaved."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, engine_of, opening
from mmreplay.buffer.episodes import Episodes, spans
from mmreplay.formats import reading
from mmreplay.formats.checking import Checked
from mmreplay.formats.choice import Choice, Moves
from mmreplay.formats.columns import FLAGS, filled, spaces_of
from mmreplay.formats.sorted_steps import as_steps, without_start
from mmreplay.formats.source import Steps
from mmreplay.formats.writing import Progress
from mmreplay.layout.codecs import is_encoding
from mmreplay.sampling.requests import Fields
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up
from mmreplay.storage.format.manifest import JOURNAL
from mmreplay.system.markup import worded

# A run is consecutive steps of an episode: all that are live, unless a repair took some out of its middle.
# `row` is the episode's in `table`, `t` is the first step's, and the flags are the last step's.
_RUN = np.dtype(
    [(key, np.int64) for key in ("row", "first", "last", "length", "t")] + [(key, bool) for key in FLAGS]
)
_ENCODED_RATIO = 16  # about how much smaller a frame is than its pixels


Store = str | os.PathLike[str] | BufferView


@contextlib.contextmanager
def reopened(store: Store) -> Iterator[BufferView]:
    """A handle of its own, since checking every file would slow the caller's from then on."""
    if not isinstance(store, BufferView):
        view: BufferView = opening.open(store)
    else:
        engine_of(store).flush()
        view = copy.deepcopy(store)  # as when it is unpickled
    with contextlib.closing(engine_of(view)):
        yield view


class Stored:
    """The steps that are live when it is made. It takes memory for each episode, but not for each step.

    Its `spaces`, `store_info` and batches are as `choice` has left them and may differ from the buffer's.
    """

    def __init__(self, view: BufferView, choice: Choice | None = None) -> None:
        self.engine, choice = engine_of(view), choice or Choice()
        # Steps are read from the whole store, since a view of the newest moves on.
        self.buffer = buffer = BufferView(self.engine)
        self._view = view  # its buffer would close if nothing referred to it
        self.moves = moves = Moves(choice, spaces_of(buffer))
        nest = {key: moves.spaces[key] for key in ("obs", "action", "reward")}
        nest |= {"next_obs": nest["obs"], "extras": moves.spaces["extras"]}
        self.spaces = {key: space for key, space in nest.items() if space is not None}
        self.store_info = moves.info(buffer.info)
        self.frame_stack = moves.frame_stack(self.engine.manifest.settings.frame_stack)
        self.notes: list[str] = []
        self._checked = Checked(
            buffer,
            f"a writer evicted or deleted steps of {buffer.path} before they were read; stop it, or make a "
            f"checkpoint and give its folder, {buffer.path}/{JOURNAL}/checkpoints/NAME",
        )
        with self._checked.reading():
            episodes = view.episodes
            self.table, self.runs = episodes.table(), self._find_runs(episodes)
        if choice.episodes is not None:
            is_chosen = np.isin(self.table["id"], list(choice.among(self.table["id"].tolist())))
            self.table, self.runs = trees.take(self.table, is_chosen), self.only(is_chosen).runs
            self.runs["row"] = np.cumsum(is_chosen)[self.runs["row"]] - 1
        self._has_saved_info = np.isin(self.table["id"], list(self.engine.saved_episode_infos()))

    def _find_runs(self, episodes: Episodes) -> np.ndarray:
        runs = np.zeros(len(episodes), _RUN)
        runs["row"] = np.arange(len(runs))
        for key, values in spans(episodes).items():
            runs[key] = values
        is_broken = self._times(runs["last"]) - self._times(runs["first"]) + 1 != runs["length"]
        parts = [runs[~is_broken]]
        for row in np.flatnonzero(is_broken).tolist():
            ids = episodes[row].ids
            for part in np.split(ids, np.flatnonzero(np.diff(self._times(ids)) != 1) + 1):
                parts.append(np.array([(row, part[0], part[-1], len(part), 0, 0, 0, 0, 0)], _RUN))
        runs = np.concatenate(parts)
        runs = runs[np.argsort(runs["row"], kind="stable")]
        runs["t"] = self._times(runs["first"])
        for key, values in self.buffer.get(runs["last"], fields=FLAGS).items():
            runs[key] = values
        return runs

    def _times(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self.buffer.get(ids, fields=("t",))["t"])

    def only(self, is_chosen: np.ndarray) -> "Stored":
        """Takes a flag for each row of `table`."""
        chosen = copy.copy(self)
        chosen.runs = self.runs[is_chosen[self.runs["row"]]]
        return chosen

    def __len__(self) -> int:
        return int(self.runs["length"].sum())

    def codec(self, path: FieldPath) -> str:
        """The choice for what is now at a path of a batch, or "" if it has a row for each step."""
        group, *keys = self.moves.origin(path)
        old = (str(group).removeprefix("next_"), *keys)
        manifest = self.engine.manifest
        return next(
            (p.choice(manifest.compression) for p in manifest.layout.framed if p.field.path == old), ""
        )

    def note(self, count: Any, text: str) -> None:
        """Adds a note if `count` is not 0. The text is as for `worded`."""
        if count:
            self.notes.append(worded(count, text))

    def has_info(self) -> np.ndarray:
        """For each run, whether `info` may have anything."""
        return np.asarray(self._has_saved_info[self.runs["row"]] | (self.runs["t"] > 0))

    def info(self, number: int | np.integer[Any]) -> Any:
        """A run's episode info, with the mark of a lost start."""
        info = self.episode_info(self.runs["row"][number])
        return without_start(info) if self.runs["t"][number] else info

    def episode_info(self, row: int) -> Any:
        """The info of a row of `table`."""
        return self.engine.episode_info(int(self.table["id"][row])) if self._has_saved_info[row] else {}

    def priorities(self) -> Iterator[np.ndarray]:
        for _, ids, _ in self._pieces(0):
            with self._checked.reading():
                values = self.buffer.priorities(ids)
            yield values

    def count(self, flag: str) -> int:
        """The steps that have a flag."""
        return sum(int(np.count_nonzero(batch[flag])) for _, batch in self.batches((flag,)))

    def batches(
        self, fields: Fields = None, progress: Progress = None, encoded: bool = False
    ) -> Iterator[tuple[slice, Batch]]:
        """Pieces of bounded size, with their rows. Each has `episode`, its run's number, and `is_end`.

        With `encoded`, the fields that are stored so come as frames.
        """
        names = (*self.spaces, *FLAGS, "t") if fields is None else tuple(fields)
        total, (get, row_bytes) = len(self), self._getter(names, encoded)
        for rows, ids, added in self._pieces(row_bytes):
            yield rows, get(ids) | added
            if progress:
                progress(rows.stop, total)

    def last_steps(self, field: FieldPath, row_bytes: int) -> Iterator[tuple[slice, Batch]]:
        """One field of each run's last step, in pieces."""
        get, _ = self._getter((field,))
        for rows in reading.slices(len(self.runs), row_bytes):
            yield rows, get(self.runs["last"][rows])

    def _getter(
        self, names: tuple[Any, ...], encoded: bool = False
    ) -> tuple[Callable[[np.ndarray], Batch], int]:
        """What reads the fields that now have these keys or paths, and how many bytes a step that takes."""
        paths = [name if isinstance(name, tuple) else (name,) for name in names]
        nest = {key: self.spaces.get(key, True) for key, *_ in paths}
        olds: dict[FieldPath, Any] = {
            leaf: self.moves.origin(leaf) if any(leaf[: len(path)] == path for path in paths) else None
            for leaf, _ in trees.items(nest)
        }
        fields = tuple(old if old[1:] else old[0] for old in olds.values() if old)

        kept = {leaf: old for leaf, old in olds.items() if encoded and old and is_encoding(self.codec(leaf))}
        plain = {leaf: old for leaf, old in olds.items() if leaf not in kept}
        plain_fields = tuple(old if old[1:] else old[0] for old in plain.values() if old)

        def get(ids: np.ndarray) -> Batch:
            batch = self._checked.get(ids, plain_fields or ("id",))
            frames = {leaf: self._checked.frames(ids, old) for leaf, old in kept.items()}
            return filled(nest, {leaf: old and look_up(batch, old) for leaf, old in plain.items()} | frames)

        size = self.engine.plan(plain_fields, ()).row_bytes
        return get, size + (self.engine.plan(fields, ()).row_bytes - size) // _ENCODED_RATIO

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
            for start in starts[is_scattered[numbers[starts]]].tolist():
                count = min(int(left[start]), len(ids) - start)
                resumes = bool(offsets[start])  # an episode that began in the piece before
                first, last = latest if resumes else ids[start], runs["last"][numbers[start]]
                ids[start : start + count] = self._checked.follow(first, count + resumes, last)[-count:]
            latest = ids[-1]
            yield rows, ids, {"episode": numbers, "is_end": left == 1}

    def is_whole(self) -> np.ndarray:
        """For each row of `table`, whether the episode has its start, its end and all between."""
        is_whole = np.array(self.table["complete"])
        for row in np.flatnonzero(is_whole & self._has_saved_info).tolist():
            info = self.episode_info(row)
            is_whole[row] = not (isinstance(info, dict) and info.get("has_start") is False)
        return is_whole

    def steps(self, translate: Callable[[Batch], Batch]) -> Iterator[Steps]:
        """An episode that is still open is cut."""
        has_info = self.has_info()
        for _, batch in self.batches(encoded=True):
            rows = np.flatnonzero(batch["is_end"] & has_info[batch["episode"]]).tolist()
            yield from as_steps(translate(batch), {row: self.info(batch["episode"][row]) for row in rows})
