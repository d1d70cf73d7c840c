"""The health checks. They read every live step once, and keep a few numbers for each episode."""

import os
import shlex
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episodes
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import motion
from mmreplay.reporting.cameras import Camera
from mmreplay.reporting.duplicates import Duplicates
from mmreplay.reporting.outliers import FEWEST, apart
from mmreplay.reporting.pictures import evenly
from mmreplay.reporting.reading import Piece, Progress, Variation, by_episode, fetch, leaves, opened, rate
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import look_up
from mmreplay.system.markup import counted, visible

Check = dict[str, Any]
Watcher = Callable[[Piece, list[Leaf]], None]

TITLES = {
    "frozen_cameras": "Frozen camera",
    "blank_cameras": "Blank camera",
    "idle_episodes": "Idle",
    "spikes": "Spike",
    "odd_lengths": "Odd length",
    "non_finite": "NaN or infinity",
    "actions_out_of_bounds": "Out of bounds",
    "duplicate_episodes": "Duplicate",
    "constant_fields": "Constant field",
    "many_cuts": "Many cuts",
}
_NAMED = 5  # in a message; the details have all
_SAMPLE = 64  # episodes, which set the scale of spikes


def health(source: str | os.PathLike[str] | BufferView, *, progress: Progress = None) -> dict[str, Check]:
    """Runs the report's checks, and writes nothing.

    Args:
        source: A store's path or address, a buffer or a view.
        progress: Called with the work done and its total.

    Returns:
        The checks by name, each with `ok`, a `message`, the ids of the `episodes` at fault, and details.
    """
    with opened(source) as buffer:
        return run(buffer, buffer.episodes, progress)


def run(buffer: BufferView, episodes: Episodes, progress: Progress, *watchers: Watcher) -> dict[str, Check]:
    """`watchers` are shown each piece with the fields that it has, so that nobody has to read them again."""
    table, fields = episodes.table(), leaves(buffer)
    ids, lengths, count = table["id"], table["length"], len(episodes)
    images, others = [f for f in fields if f.is_image], [f for f in fields if not f.is_image]
    cameras = [Camera(leaf, count) for leaf in images if leaf.group == "obs"]
    floats = [leaf for leaf in others if leaf.dtype.kind == "f" and leaf.group in ("obs", "action")]
    sample = evenly(np.arange(count), _SAMPLE)
    non_finite, outside, variation, duplicates = _Tally(), _Tally(), Variation(fields), Duplicates(count)
    first_times, last_ids = np.full(count, np.inf), np.full(count, -1)
    done, total = 0, int(lengths.sum()) * sum(leaf.size for leaf in fields)

    def pieces(chosen: list[Leaf], *keys: str) -> Iterable[Piece]:
        nonlocal done
        for piece in by_episode(buffer, episodes, np.arange(count), chosen, "id", *keys):
            for leaf in chosen:
                values = look_up(piece.batch, leaf.path) if leaf.is_image else piece.columns(leaf).T
                if not (leaf.is_image and variation.found[leaf.path].any()):  # a still background is no news
                    variation.add(leaf.path, values)
                if leaf.dtype.kind == "f":
                    non_finite.add(leaf.path, piece, ~np.isfinite(values))
                if leaf.group == "action" and not leaf.is_text:
                    low, high = (
                        np.broadcast_to(x, leaf.shape).reshape(values.shape[1:]) for x in leaf.bounds()
                    )
                    outside.add(leaf.path, piece, (values < low) | (values > high))
            for watch in watchers:
                watch(piece, chosen)
            yield piece
            done += len(piece.row_of_step) * sum(leaf.size for leaf in chosen)
            if progress:
                progress(done, total)

    with np.errstate(all="ignore"):  # the data may hold any float
        motions = [
            motion.Motion(leaf, count, by_episode(buffer, episodes, sample, [leaf])) for leaf in floats
        ]
        # Images come few to a piece, so the rest is read apart, in pieces long enough to show a motion.
        for piece in pieces(others, "t"):
            first_times[piece.rows] = np.minimum(first_times[piece.rows], piece.batch["t"][piece.starts])
            piece.raise_to(last_ids, piece.batch["id"])
            duplicates.add(piece)
            for each in motions:
                each.add(piece)
        for piece in pieces(images) if images else ():
            for camera in cameras:
                camera.add(piece)
        is_idle = motion.idle(motions, lengths)
    # Only an episode's last next_obs is no other step's obs.
    finals = [leaf for leaf in fields if leaf.group == "obs" and leaf.dtype.kind == "f"]
    paths, order = [("next_obs", *leaf.path[1:]) for leaf in finals], np.argsort(last_ids)
    for batch in fetch(buffer, last_ids[last_ids >= 0], finals, "id", *paths) if finals else ():
        piece = Piece(batch, order[np.searchsorted(last_ids, batch["id"], sorter=order)])
        for path in paths:
            non_finite.add(path, piece, ~np.isfinite(look_up(batch, path)))

    fps = rate(buffer)
    frozen = [
        {"episode": int(ids[row]), "field": camera.leaf.name, "steps": steps}
        for camera in cameras
        for row, steps in camera.frozen(lengths, fps).items()
        if not is_idle[row]  # then there is nothing to see
    ]
    blank = [
        {"episode": int(ids[row]), "field": camera.leaf.name, "steps": steps}
        for camera in cameras
        for row, steps in camera.blank(lengths, fps).items()
    ]
    spikes = [
        {"episode": int(ids[row]), "element": name, "t": t}
        for each in motions
        for row, (name, t) in each.spikes().items()
    ]
    idle = [{"episode": id} for id in ids[is_idle].tolist()]
    odd = [{"episode": int(ids[row]), "steps": int(lengths[row])} for row in _odd(table, first_times == 0)]

    def judged(found: list[dict[str, Any]], has_data: object, healthy: str, problem: str, each: str) -> Check:
        found.sort(key=lambda finding: finding["episode"])
        message = f"{problem}: {_some([each.format(**finding) for finding in found], '; ')}."
        if not found:
            message = (
                healthy
                if count >= FEWEST
                else f"There are too few episodes to tell whether {healthy[0].lower()}{healthy[1:]}"
            )
        named = sorted({finding["episode"] for finding in found})
        return {"ok": not found, "message": message, "episodes": named, "found": found} if has_data else {}

    stretch = "{field} for {steps:,} steps of episode {episode}"
    usual = f"{np.median(lengths) if count else 0:,.0f}"
    checks = {
        "frozen_cameras": judged(frozen, cameras, "No camera freezes.", "The picture stands still", stretch),
        "blank_cameras": judged(blank, cameras, "No camera goes blank.", "The picture is blank", stretch),
        "idle_episodes": judged(
            idle, motions, "No episode is idle.", "Hardly any motion", "episode {episode}"
        ),
        "spikes": judged(
            spikes,
            motions,
            "No state or action has a spike.",
            "Spikes",
            "{element} at t = {t:,} of episode {episode}",
        ),
        "odd_lengths": judged(
            odd,
            True,
            "No length is far from the rest.",
            f"Far from the usual {usual} steps",
            "{steps:,} in episode {episode}",
        ),
        "non_finite": non_finite.check(ids, "Every value is finite.", "Not finite"),
        "actions_out_of_bounds": outside.check(
            ids,
            "The store has no actions." if buffer.action_space is None else "No action is out of bounds.",
            "Outside the space",
        ),
        "duplicate_episodes": _duplicates(duplicates.groups(buffer, episodes, fields), count),
        "constant_fields": _constants(fields, variation.found, int(lengths.sum())),
        "many_cuts": _cuts(table["ending"]),
    }
    return {name: check for name, check in checks.items() if check}


def with_commands(check: Check, location: str, can_delete: bool) -> Check:
    """Adds those that view and delete its episodes. They have no comment, which zsh takes for arguments."""
    ids, lines, message = check["episodes"], [], check["message"]
    for verb, most in (("view", 10), ("delete", 80))[: 1 + can_delete] if ids else ():
        lines.append(f"mmreplay {verb} {shlex.quote(location)} --episodes {','.join(map(str, ids[:most]))}")
        if len(ids) > most:
            message += f" The command to {verb} them takes the first {most} of {len(ids):,}."
    return check | {"message": message, "commands": lines}


def _some(words: list[str], separator: str = ", ") -> str:
    rest = [f"and {len(words) - _NAMED:,} more"] if len(words) > _NAMED else []
    return separator.join([visible(word, 200) for word in words[:_NAMED]] + rest)


def _odd(table: dict[str, Any], has_start: np.ndarray) -> np.ndarray:
    """The rows of those that are too long or too short. What is open or partly gone only seems short."""
    lengths = table["length"] + 2.0  # or every step among the shortest would be a gap
    is_whole = has_start & (table["ending"] != "open")
    whole = np.where(is_whole, lengths, np.nan)
    # Many of a size are a kind of episode that the task has, such as a quick failure.
    few = [far for far in (apart(whole, 3), apart(1 / whole, 3)) if far.sum() <= max(3, is_whole.sum() / 10)]
    return np.flatnonzero(np.any(few, axis=0))


class _Tally:
    """For each field, how many steps have a bad value, and which is the first."""

    def __init__(self) -> None:
        self._found: dict[FieldPath, dict[str, Any]] = {}
        self._rows: set[int] = set()

    def add(self, path: FieldPath, piece: Piece, is_bad: np.ndarray) -> None:
        if is_bad.any():
            is_bad = np.asarray(is_bad.reshape(len(is_bad), -1).any(axis=1))
            ids = piece.batch["id"][is_bad]
            first = int(ids.min())
            found = self._found.setdefault(path, {"field": trees.name(path), "steps": 0, "first_id": first})
            found.update(steps=found["steps"] + len(ids), first_id=min(first, found["first_id"]))
            self._rows.update(np.unique(piece.row_of_step[is_bad]).tolist())

    def check(self, ids: np.ndarray, healthy: str, problem: str) -> Check:
        found, named = list(self._found.values()), ids[sorted(self._rows)].tolist()
        words = [f"{f['field']} in {counted(f['steps'], 'step')}, first at id {f['first_id']}" for f in found]
        message = f"{problem}: {_some(words, '; ')}. Episode {_some(list(map(str, named)))}."
        return {"ok": not found, "message": message if found else healthy, "episodes": named, "fields": found}


def _constants(fields: list[Leaf], varies: dict[FieldPath, np.ndarray], steps: int) -> Check:
    if steps < 2:
        message = "There are too few steps to tell."
        return {"ok": True, "message": message, "episodes": [], "fields": [], "elements": []}
    constant = [leaf for leaf in fields if not varies[leaf.path].any()]
    names = [leaf.name for leaf in constant]
    elements = [
        leaf.element(int(index))
        for leaf in fields
        if varies[leaf.path].any() and not leaf.is_image
        for index in np.flatnonzero(~varies[leaf.path])
    ]
    message = f"The same in every step: {_some(names)}." if names else "Every field varies."
    if elements:
        message += f" Constant within a field that varies: {_some(elements)}."
    ok = all(leaf.group == "extras" for leaf in constant)  # those are often labels of the whole dataset
    return {"ok": ok, "message": message, "episodes": [], "fields": names, "elements": elements}


def _duplicates(groups: list[list[int]], episodes: int) -> Check:
    repeats, message = sorted(id for group in groups for id in group[1:]), "No two episodes are the same."
    if groups:
        words = [f"{_some([str(id) for id in copies])} = {first}" for first, *copies in groups]
        message = f"Repeats of an earlier episode: {len(repeats):,} of {episodes:,}. "
        message += f"Episode {_some(words, '; ')}."
    return {
        "ok": not groups,
        "message": message,
        "episodes": repeats,
        "count": len(repeats),
        "groups": groups,
    }


def _cuts(endings: np.ndarray) -> Check:
    cut, ended = int((endings == "cut").sum()), int((endings != "open").sum())
    ok = cut < 2 or 10 * cut <= ended
    message = f"Cut short: {cut:,} of {counted(ended, 'finished episode')}." if cut else "No episode is cut."
    if not ok:
        message += (
            " An episode is cut when a step's obs is not the last next_obs, or when recording restarts."
        )
    return {"ok": ok, "message": message, "episodes": [], "cut": cut, "finished": ended}
