"""The health checks. They read every live step once, and keep a few numbers for each episode."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting.reading import Variation, fetch, leaves, scan
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up
from mmreplay.system.markup import counted, visible

Check = dict[str, Any]

TITLES = {
    "non_finite": "NaNs and infinities",
    "constant_fields": "Constant fields",
    "duplicate_episodes": "Duplicate episodes",
    "actions_out_of_bounds": "Actions out of bounds",
    "many_cuts": "Cut episodes",
}
_NAMED = 5  # in a message; the details have all


def run(buffer: ReplayBuffer, table: dict[str, Any], advance: Callable[[int], None]) -> dict[str, Check]:
    """`table` is the episode table, and `advance` hears of each number of steps that were read."""
    fields, steps = leaves(buffer), 0
    non_finite, outside, variation, prints = _Tally(), _Tally(), Variation(fields), _Fingerprints(table)
    for batch in scan(buffer, fields, "id", "episode", "t", "terminated", "truncated"):
        for leaf in fields:
            values = look_up(batch, leaf.path)
            if not (leaf.is_image and variation.found[leaf.path].any()):  # a still background is no news
                variation.add(leaf.path, values)
            if leaf.dtype.kind == "f":
                non_finite.add(leaf.path, batch["id"], ~np.isfinite(values))
            if leaf.group == "action" and not leaf.is_text:
                low, high = leaf.bounds()
                outside.add(leaf.path, batch["id"], (values < low) | (values > high))
        prints.add_steps(batch)
        steps += len(batch["id"])
        advance(len(batch["id"]))
    # Only an episode's last next_obs is no other step's obs.
    for batch in fetch(buffer, prints.last_ids(), fields, "id", "episode", "next_obs", "has_next_obs"):
        for path, values in trees.items(batch["next_obs"], ("next_obs",)):
            if values.dtype.kind == "f":
                non_finite.add(path, batch["id"], ~np.isfinite(values))
        prints.add_ends(batch)
    return {
        "non_finite": non_finite.check("Every value is finite.", "Not finite"),
        "constant_fields": _constants(fields, variation.found, steps),
        "duplicate_episodes": prints.check(),
        "actions_out_of_bounds": outside.check(
            "The store has no actions." if buffer.action_space is None else "No action is out of bounds.",
            "Outside the space",
        ),
        "many_cuts": _cuts(table["ending"]),
    }


def _some(words: list[str], separator: str = ", ") -> str:
    rest = [f"and {len(words) - _NAMED:,} more"] if len(words) > _NAMED else []
    return separator.join([visible(word, 200) for word in words[:_NAMED]] + rest)


class _Tally:
    """For each field, how many steps have a bad value, and which is the first."""

    def __init__(self) -> None:
        self._found: dict[FieldPath, dict[str, Any]] = {}

    def add(self, path: FieldPath, ids: np.ndarray, is_bad: np.ndarray) -> None:
        if is_bad.any():
            ids = ids[is_bad.reshape(len(ids), -1).any(axis=1)]
            first = int(ids.min())
            found = self._found.setdefault(path, {"field": trees.name(path), "steps": 0, "first_id": first})
            found.update(steps=found["steps"] + len(ids), first_id=min(first, found["first_id"]))

    def check(self, healthy: str, problem: str) -> Check:
        found = list(self._found.values())
        words = [f"{f['field']} in {counted(f['steps'], 'step')}, first at id {f['first_id']}" for f in found]
        message = f"{problem}: {_some(words, '; ')}." if found else healthy
        return {"ok": not found, "message": message, "fields": found}


def _constants(fields: list[Leaf], varies: dict[FieldPath, np.ndarray], steps: int) -> Check:
    if steps < 2:
        return {"ok": True, "message": "There are too few steps to tell.", "fields": [], "elements": []}
    names = [leaf.name for leaf in fields if not varies[leaf.path].any()]
    elements = [
        leaf.element(int(index))
        for leaf in fields
        if varies[leaf.path].any() and not leaf.is_image
        for index in np.flatnonzero(~varies[leaf.path])
    ]
    message = f"The same in every step: {_some(names)}." if names else "Every field varies."
    if elements:
        message += f" Constant within a field that varies: {_some(elements)}."
    return {"ok": not names, "message": message, "fields": names, "elements": elements}


class _Fingerprints:
    """For each episode, the sum of 128 bits of SHA-256 of each step with its position.

    A sum needs no state for the episodes in progress, however their streams are interleaved.
    """

    def __init__(self, table: dict[str, Any]) -> None:
        self._ids, self._lengths = table["id"], table["length"]
        self._sums = np.zeros((len(self._ids), 2), np.uint64)
        self._last = np.full(len(self._ids), -1, np.int64)
        self._parts = np.zeros(len(self._ids), np.int64)

    def add_steps(self, batch: Batch) -> None:
        keys = ("t", "obs", "action", "reward", "terminated", "truncated")
        rows, known = self._add(batch, [key for key in keys if key in batch])
        np.maximum.at(self._last, rows, batch["id"][known])

    def last_ids(self) -> np.ndarray:
        return self._last[self._last >= 0]

    def add_ends(self, batch: Batch) -> None:
        self._add(batch, ["next_obs", "has_next_obs"])

    def _add(self, batch: Batch, keys: list[str]) -> tuple[np.ndarray, np.ndarray]:
        rows = np.searchsorted(self._ids, np.asarray(batch["episode"]))
        known = rows < len(self._ids)  # a writer may have begun more
        known[known] = self._ids[rows[known]] == batch["episode"][known]
        columns = [_as_bytes(values) for key in keys for values in trees.leaves(batch[key])]
        np.add.at(self._sums, rows[known], _digests(np.concatenate(columns, axis=1))[known])
        np.add.at(self._parts, rows[known], 1)
        return rows[known], known

    def check(self) -> Check:
        whole = self._parts == self._lengths + 1  # the others grew or were evicted meanwhile
        sums, ids = self._sums[whole], self._ids[whole]
        order = np.lexsort(sums.T)
        same = (sums[order[1:]] == sums[order[:-1]]).all(axis=1)
        runs = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2)
        groups = sorted(ids[order[start : last + 1]].tolist() for start, last in runs)
        count = int(same.sum())
        message = "No two episodes are the same."
        if groups:
            words = [f"{_some([str(id) for id in copies])} = {first}" for first, *copies in groups]
            message = f"Repeats of an earlier episode: {count:,} of {len(self._ids):,}. "
            message += f"Episode {_some(words, '; ')}."
        return {"ok": not groups, "message": message, "count": count, "groups": groups}


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        values = _digests([text.encode(errors="surrogatepass") for text in values])
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def _digests(rows: Any) -> np.ndarray:
    joined = b"".join([hashlib.sha256(row).digest() for row in rows])
    return np.frombuffer(joined, np.uint64).reshape(-1, 4)[:, :2]


def _cuts(endings: np.ndarray) -> Check:
    cut, ended = int((endings == "cut").sum()), int((endings != "open").sum())
    ok = cut < 2 or 10 * cut <= ended
    message = f"Cut short: {cut:,} of {counted(ended, 'finished episode')}." if cut else "No episode is cut."
    if not ok:
        message += (
            " An episode is cut when a step's obs is not the last next_obs, or when recording restarts."
        )
    return {"ok": ok, "message": message, "cut": cut, "finished": ended}
