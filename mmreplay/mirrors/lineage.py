"""Whether a sync would destroy something that only its destination has.

It would not if the source has been in the destination's state, which the source's history shows. Where that
is silent, as after `cp`, the steps themselves are compared.
"""

import json
from dataclasses import replace
from typing import NoReturn

from mmreplay.errors import StoreExistsError
from mmreplay.mirrors import comparing
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import Inventory, digest, scratch
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.infos import Infos
from mmreplay.storage.format.manifest import JOURNAL, SHARED_JOURNALS
from mmreplay.storage.ranges import Ranges, without

Marks = dict[str, str]  # by the words for their part of the state


def marks_of(inventory: Inventory) -> Marks:
    """The random state has none: whoever only draws from a mirror has added nothing to it."""
    steps = inventory.contents(None)
    journals = {name: steps.pop(f"0/{JOURNAL}/{name}", None) for name in SHARED_JOURNALS}
    parts = {"steps": steps, "priorities": journals["priorities"], "info": _notes(inventory)}
    for name in inventory.checkpoints():
        contents = inventory.contents(name).items()
        parts[_checkpoint(name)] = {file: content for file, content in contents if f"/{JOURNAL}/" in file}
    return {part: digest(json.dumps([part, parts[part]], sort_keys=True).encode())[:16] for part in parts}


def _checkpoint(name: str) -> str:
    return f"checkpoint {name!r}"


def _notes(inventory: Inventory) -> object:
    """What they say, which stays the same when their journal is folded."""
    with scratch() as folder, inventory.named_for(folder):
        manifest = replace(inventory.standing()[0], root=folder, generation=0)
        inventory.fetch(f"0/{JOURNAL}/notes", manifest.journal("notes").path)
        return Infos().folded(manifest, [0] * len(manifest.partitions)).body


class Lineage:
    def __init__(self, origin: Inventory) -> None:
        self._origin, self._marks = origin, marks_of(origin)
        self._replaced = History()

    def check(self, dest: Inventory, held: list[Commit]) -> None:
        """`held` are the destination's commits, with the steps that a killed writer added after them."""
        origin, marks = self._origin, marks_of(dest)
        known = {*origin.history.marks, *self._marks.values()}
        known.update(dest.history.sent if dest.history.sender == origin.identity else ())
        # Other tools and the first release left no history, so their copies get the benefit of the doubt.
        is_trusted = not dest.history.was_received and not dest.was_written
        self._check_steps(dest, held, marks["steps"] in known, is_trusted)
        for part in () if is_trusted else ("priorities", "info"):
            if marks[part] not in known:
                self._refuse(dest, f"changes to {part} that were never in")
        for name in dest.checkpoints():
            is_own, is_clash = name in dest.own_checkpoints, name in origin.checkpoints()
            if is_own and not is_clash:
                del marks[_checkpoint(name)]  # it stays, and the origin has still not had it
            elif marks[_checkpoint(name)] not in known and (is_own or not is_trusted):
                self._refuse(dest, f"{'another' if is_clash else 'a'} {_checkpoint(name)} that was never in")
        self._replaced = dest.history.after(marks.values())

    def _check_steps(self, dest: Inventory, held: list[Commit], is_known: bool, is_trusted: bool) -> None:
        origin = self._origin
        pairs = list(zip(held, origin.standing()[1], strict=True))
        # A `restore` at the source gives steps up on purpose, but only those that this source has had.
        has_sent = is_known or (is_trusted and any(i.stamp in dest.stamps for i in origin.items.values()))
        if not (has_sent and origin.restores > dest.restores):
            if newer := sum(old.head.end - _shared_end(old, new) for old, new in pairs):
                self._refuse(dest, f"{newer:,} steps that are newer than those of")
        if lost := sum(high - low for old, new in pairs for low, high in _given_up(old, new)):
            self._refuse(dest, f"{lost:,} steps that a repair gave up in")
        for partition, (old, new) in enumerate([] if is_known else pairs):
            shared = without(old.live, [(0, new.head.first), (_shared_end(old, new), old.head.end)])
            if old.live and not shared and not is_trusted:  # the source has evicted all that could tell
                self._refuse(dest, "steps that are not known to have been in")
            if shared and not comparing.agree(dest, origin, partition, shared):
                self._refuse(dest, "other steps under the same ids than")

    def _refuse(self, dest: Inventory, what: str) -> NoReturn:
        raise StoreExistsError(
            f"{dest.location} has {what} {self._origin.location}; sync to a new place to keep both, "
            "or replace it with --force (`force=True` in Python)"
        )

    def record(self) -> History:
        """Enters the origin's state in its history, and returns the history that the destination gets."""
        origin, marks = self._origin, tuple(self._marks.values())
        history = History(self._replaced.marks, was_received=True).after((*origin.history.marks, *marks))
        return history if origin.remember(marks) else replace(history, sender=origin.identity, sent=marks)


def _shared_end(old: Commit, new: Commit) -> int:
    """Where the ids end that mean the same step in both. After a rollback, a copy issues ids again."""
    pairs = enumerate(zip(old.rollbacks, new.rollbacks, strict=False))
    count = next(
        (n for n, (one, other) in pairs if one != other), min(len(old.rollbacks), len(new.rollbacks))
    )
    apart = (*old.rollbacks[count:], *new.rollbacks[count:])
    return min(old.head.end, new.head.end, *(step for step, _ in apart))


def _given_up(old: Commit, new: Commit) -> Ranges:
    """The steps of `old` that `new` would have too, but for its holes."""
    return without(
        old.live, [(0, new.head.first), *new.live, (new.head.end, max(old.head.end, new.head.end))]
    )
