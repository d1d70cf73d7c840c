"""Finds the episodes in a log's rows, and never takes a row of one for the successor of another's."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.reading import as_json, option
from mmreplay.formats.source import Steps
from mmreplay.formats.tables.table_survey import Survey
from mmreplay.schema import trees
from mmreplay.system.markup import worded

Rows = dict[str, Any]  # the fields, and each row's `position`, `group`, `is_final` and `lacks_reward`

_ENDS = ("terminated", "truncated", "done", "is_last")
_NOTES = {
    "gaps": "cut episodes at {} place[|s] where the step counter shows that rows are missing",
    "restarts": "began a new episode at {} place[|s] where the step counter starts again",
    "lone": "skipped {} [episode that has|episodes that have] an observation but no step",
    "rewards": "skipped the reward[|s] of {} final observation[|s] without an action",
    "continued": "{} [episode ends before its|episodes end before their] id does; later rows begin another",
}


def in_order(blocks: Iterator[Rows], survey: Survey, row_bytes: int) -> tuple[Rows, Iterator[Rows]]:
    """The rows, group by group: enough of the first to judge the log by, and then the rest."""
    blocks = _grouped(blocks, survey) if survey.is_interleaved else blocks
    head, wanted = [next(blocks)], max(2, min(1000, reading.MOST_BYTES // 8 // row_bytes))
    while sum(len(rows["group"]) for rows in head) < wanted and (rows := next(blocks, None)):
        head.append(rows)
    return _joined(*head), blocks


def links(rows: Rows) -> np.ndarray:
    """For each row but the last, whether its id and flags let the next row be of its episode."""
    ends = [rows[name][:-1] for name in ("is_final", *_ENDS) if name in rows]
    starts = rows["is_first"][1:] if "is_first" in rows else False
    return np.asarray((rows["group"][:-1] == rows["group"][1:]) & ~(np.any(ends, axis=0) | starts))


def steps(held: Rows, blocks: Iterator[Rows], survey: Survey) -> Iterator[Steps]:
    episodes, start = _Episodes(survey, held), 0
    for rows in blocks:
        # A row is judged by both of its neighbours.
        if (stop := len(held["group"]) - 1) > start:
            yield from episodes.steps(held, start, stop)
            held, start = trees.take(held, slice(stop - 1, None)), 1
        held = _joined(held, rows)
    yield from episodes.steps(held, start, len(held["group"]))
    survey.table.notes += [worded(count, _NOTES[key]) for key, count in episodes.counts.items() if count]


def _joined(*blocks: Rows) -> Any:
    return trees.map(lambda *arrays: np.concatenate(arrays), *blocks)


def _next(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array[1:], array[-1:]])


def _previous(flags: np.ndarray) -> np.ndarray:
    return np.concatenate([[False], flags[:-1]])


class _Episodes:
    def __init__(self, survey: Survey, head: Rows) -> None:
        self._survey, self._has = survey, set(survey.chosen)
        self._labels = list(survey.groups)
        # Then an episode that stops without a flag was broken off. Otherwise it ended for an unknown reason.
        self._flags_every_end = (
            bool({"is_last", "done"} & self._has) or {"terminated", "truncated"} <= self._has
        )
        strides = np.diff(head["t"].astype(float))[links(head)] if "t" in head else np.zeros(0)
        self._t_counts_steps = (strides == 1).sum() > (strides > 0).sum() / 2  # rather than frames or seconds
        self._is_between = True  # whether the next step begins an episode
        self.counts: Counter[str] = Counter()

    def steps(self, rows: Rows, start: int, stop: int) -> Iterator[Steps]:
        """The steps among rows[start:stop]. The rows outside are their neighbours."""
        is_final, index = rows["is_final"], np.arange(len(rows["group"]))
        is_own = (start <= index) & (index < stop)
        is_step = is_own & ~is_final
        goes_on = (rows["group"] == _next(rows["group"])) & (index < index[-1])
        has_final = goes_on & ~is_final & _next(is_final)
        # Some logs put the ending beside the final observation.
        flags = {name: rows.get(name, np.zeros_like(is_final)) for name in _ENDS}
        flags = {name: flag | has_final & _next(flag) for name, flag in flags.items()}
        is_last = flags["done"] | flags["is_last"]
        if "is_last" not in rows:
            is_last |= flags["terminated"] | flags["truncated"]
        self._check_finals(rows, is_own & is_final, goes_on, has_final, is_last)
        is_linked = is_step & goes_on & ~has_final & ~is_last
        starts = is_linked & _next(rows.get("is_first", np.zeros_like(is_linked)))
        restarts, gaps = self._counter(rows, is_linked & ~starts)
        restarts = restarts | starts
        is_linked &= ~restarts & ~gaps
        if "episode" in self._has:
            self.counts["continued"] += int((is_step & is_last & goes_on & ~has_final).sum())
        if not self._flags_every_end:
            marks_starts = bool({"episode", "is_first"} & self._has or self.counts["restarts"])
            # As a cut, the end of such a log would hide its last reward from `sample`.
            hides_reward = "reward" in self._has and not {"next_obs", "terminated"} & self._has
            is_last = is_last | has_final | restarts | (~goes_on & (marks_starts or hides_reward))
        next_obs, has_next_obs = self._next_obs(rows, is_linked, has_final)
        fields = {key: rows.get(key) for key in ("obs", "action", "reward", "extras")}
        fields |= flags | {"is_last": is_last, "next_obs": next_obs, "has_next_obs": has_next_obs}
        if "terminated" in self._has:
            del fields["done"]
        kept = np.flatnonzero(is_step)
        is_cut = ~is_linked & ~is_last
        for part in filter(len, np.split(kept, np.flatnonzero(is_cut[kept]) + 1)):
            firsts = np.flatnonzero([self._is_between, *~is_linked[part[:-1]]]).tolist()
            infos = {row: info for row in firsts if (info := self._info(rows, part[row]))}
            self._is_between = not is_linked[part[-1]]
            yield Steps(**trees.take(fields, part), is_cut=bool(is_cut[part[-1]]), infos=infos)

    def _check_finals(
        self,
        rows: Rows,
        is_final: np.ndarray,
        goes_on: np.ndarray,
        has_final: np.ndarray,
        is_last: np.ndarray,
    ) -> None:
        """A row without an action must be an episode's last, or else the action was lost."""
        follows_step = _previous(has_final)
        may_end = _previous(is_last) | ("episode" not in self._has and not self._flags_every_end)
        is_lone = ~goes_on & ~_previous(goes_on)
        is_right = is_lone | (follows_step & (~goes_on | (may_end & rows["lacks_reward"])))
        if (wrong := is_final & ~is_right).any():
            raise DatasetError(
                f"{self._where(rows, np.argmax(wrong))} has no action in the column "
                f"{self._survey.names('action')[0]!r}, which only an episode's last row may lack; fill it in"
            )
        self.counts["lone"] += int((is_final & is_lone).sum())
        self.counts["rewards"] += int((is_final & ~rows["lacks_reward"]).sum())

    def _counter(self, rows: Rows, is_linked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps after which the step counter starts again, and those after which it skips."""
        nowhere = np.zeros_like(is_linked)
        if (t := rows.get("t")) is None:
            return nowhere, nowhere
        later = _next(t)
        restarts = is_linked & (later < t) & (later == self._survey.columns[self._survey.names("t")[0]].least)
        if (wrong := is_linked & (later <= t) & ~restarts).any():
            row = np.argmax(wrong)
            raise DatasetError(
                f"{self._where(rows, row + 1)} has {later[row]} after {t[row]} in the column "
                f"{self._survey.names('t')[0]!r}, within one episode. If environments are interleaved, give "
                f"{option('columns', 'stream=NAME')}; if rows are out of order, sort them; if that column "
                f"does not count steps, give {option('columns', 't=')} with no name"
            )
        gaps = nowhere
        if self._t_counts_steps and "next_obs" not in rows:  # with next_obs, the store sees for itself
            gaps = is_linked & ~restarts & (later != t + 1)
        self.counts.update(restarts=int(restarts.sum()), gaps=int(gaps.sum()))
        return restarts, gaps

    def _next_obs(self, rows: Rows, is_linked: np.ndarray, has_final: np.ndarray) -> tuple[Any, np.ndarray]:
        if "next_obs" not in rows:
            return trees.map(_next, rows["obs"]), (is_linked | has_final) & rows["has_next_obs"]
        from_final = has_final & ~rows["has_next_obs"]

        def filled(given: np.ndarray, obs: np.ndarray) -> np.ndarray:
            given[from_final] = obs[np.flatnonzero(from_final) + 1]
            return given

        return trees.map(filled, rows["next_obs"], rows["obs"]), rows["has_next_obs"] | from_final

    def _info(self, rows: Rows, row: int) -> dict[str, Any]:
        labels = dict(zip(self._survey.labels, self._labels[rows["group"][row]], strict=False))
        info = {}
        for field in ("episode", "stream"):
            if values := [as_json(labels[name]) for name in self._survey.names(field)]:
                info[field] = values if len(values) > 1 else values[0]
        if self._survey.names("t") == ["t"] and rows["t"][row]:
            info["first_t"] = as_json(rows["t"][row])
        return info

    def _where(self, rows: Rows, row: Any) -> str:
        return self._survey.table.where(rows["position"][row])


def _grouped(blocks: Iterator[Rows], survey: Survey) -> Iterator[Rows]:
    """A counting sort through a temporary file. Each group's rows keep their order."""
    first = next(blocks)
    # Numpy drops trailing NULs from its strings, so each text is stored with a last character of ours.
    text = f"U{max(len('None'), *(column.length for column in survey.columns.values())) + 1}"
    arrays = enumerate(trees.leaves(first))
    layout = np.dtype(
        [(str(i), text if each.dtype == object else each.dtype, each.shape[1:]) for i, each in arrays]
    )
    free = np.cumsum([0, *survey.sizes]).tolist()
    with tempfile.TemporaryFile() as file:
        for block in itertools.chain([first], blocks):
            for part in reading.slices(len(block["group"]), layout.itemsize):
                rows = trees.take(block, part.start + np.argsort(block["group"][part], kind="stable"))
                records = np.empty(len(rows["group"]), layout)
                for i, array in enumerate(trees.leaves(rows)):
                    records[str(i)] = array + "." if array.dtype == object else array
                groups, starts = np.unique(rows["group"], return_index=True)
                for group, run in zip(groups.tolist(), np.split(records, starts[1:]), strict=True):
                    file.seek(free[group] * layout.itemsize)
                    file.write(run.tobytes())
                    free[group] += len(run)
        file.seek(0)
        while data := file.read(reading.piece_rows(layout.itemsize) * layout.itemsize):
            yield _unpacked(np.frombuffer(data, layout), first)


def _unpacked(records: np.ndarray, like: Rows) -> Any:
    arrays = (records[name] for name in records.dtype.names or ())
    found = trees.map(lambda _: next(arrays), like)
    trimmed = np.frompyfunc(lambda text: text[:-1], 1, 1)
    return trees.map(lambda array: trimmed(array) if array.dtype.kind == "U" else array.copy(), found)
