"""Whether a sync would destroy something that only its destination has.

It would not if the source has been in the destination's state, which the source's history shows. Where the
history does not have that state, as after `cp`, the steps themselves are compared.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from mmreplay.errors import StoreExistsError
from mmreplay.layout.rows import STEP_MASK
from mmreplay.mirrors import comparing
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import Inventory, digest, scratch
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.infos import Infos
from mmreplay.storage.format.manifest import JOURNAL, SHARED_JOURNALS
from mmreplay.storage.ranges import Ranges, joined, without
from mmreplay.system.markup import counted, worded


def admit(origin: Inventory, dest: Inventory | None) -> History:
    """Refuses a sync that would lose something. Otherwise it enters the origin's state in its history.

    Returns the history that the destination gets.
    """
    marks, history = tuple(_marks(origin).values()), History(was_received=True)
    if dest:
        replaced, known = _marks(dest), {*origin.history.marks, *marks}
        known.update(dest.history.sent if dest.history.sender == origin.identity else ())
        for name in dest.own_checkpoints - origin.parts.keys():
            del replaced[_checkpoint(name)]  # the sync leaves it where it is
        unknown = {subject for subject, mark in replaced.items() if mark not in known}
        if loss := next(_losses(origin, dest, unknown), None):
            raise StoreExistsError(
                f"{dest.location} has {loss} {origin.location}; sync to a new place to keep both, "
                "or replace it with --force (`force=True` in Python)"
            )
        history = history.after((*dest.history.marks, *replaced.values()))
    history = history.after((*origin.history.marks, *marks))
    return history if origin.remember(marks) else replace(history, sender=origin.identity, sent=marks)


def _marks(inventory: Inventory) -> dict[str, str]:
    """By subject. The random state has none: whoever only draws from a mirror has added nothing to it."""
    steps = inventory.contents(None)
    journals = {name: steps.pop(f"0/{JOURNAL}/{name}", None) for name in SHARED_JOURNALS}
    state = {"steps": steps, "priorities": journals["priorities"], "info": _infos(inventory)}
    for name in inventory.checkpoints:
        contents = inventory.contents(name).items()
        state[_checkpoint(name)] = {file: content for file, content in contents if f"/{JOURNAL}/" in file}
    return {key: digest(json.dumps([key, state[key]], sort_keys=True).encode())[:16] for key in state}


def _checkpoint(name: str) -> str:
    return f"checkpoint {name!r}"


def _infos(inventory: Inventory) -> object:
    """Their values, since the bytes of their journal also change when it is folded."""
    with scratch() as folder, inventory.naming_itself_for(folder):
        manifest = replace(inventory.standing()[0], root=folder, generation=0)
        inventory.fetch(f"0/{JOURNAL}/notes", manifest.journal("notes").path)
        return Infos().folded(manifest).body


def _losses(origin: Inventory, dest: Inventory, unknown: set[str]) -> Iterator[str]:
    """In words. `unknown` are the subjects whose state in `dest` is not in the origin's history."""
    # Other tools and the first release left no history, so their copies get the benefit of the doubt.
    is_trusted = not dest.history.was_received and not dest.was_written
    yield from _lost_steps(origin, dest, "steps" not in unknown, is_trusted)
    for subject in ("priorities", "info"):
        if subject in unknown and not is_trusted:
            yield f"changes to {subject} that were never in"
    for name in dest.checkpoints:
        if _checkpoint(name) in unknown and (name in dest.own_checkpoints or not is_trusted):
            yield f"{'another' if name in origin.parts else 'a'} {_checkpoint(name)} that was never in"


def _lost_steps(origin: Inventory, dest: Inventory, is_known: bool, is_trusted: bool) -> Iterator[str]:
    pairs = list(zip(dest.reached(), origin.standing()[1], strict=True))
    # A `restore` at the source gives steps up on purpose, but only those that this source has had.
    has_sent = is_known or (is_trusted and any(i.stamp in dest.stamps for i in origin.items.values()))
    if not (has_sent and origin.restores > dest.restores):
        if newer := sum(old.head.end - _shared_end(old, new) for old, new in pairs):
            yield worded(newer, "{} [step that is|steps that are] newer than those of")
    if lost := sum(high - low for old, new in pairs for low, high in _given_up(old, new)):
        yield f"{counted(lost, 'step')} that a repair gave up in"
    if not is_known and dest.standing()[0].updated:
        yield "updated values that were never in"
    for partition, (old, new) in enumerate([] if is_known else pairs):
        beyond = [(0, new.head.first), (_shared_end(old, new), STEP_MASK)]
        if without(old.deletions.steps, joined(beyond, new.holes)):
            yield "deletions that were never in"
        shared = without(old.live, joined(beyond, new.holes))
        if old.live and not shared and not is_trusted:  # the source has dropped all that could be compared
            yield "steps that are not known to have been in"
        if shared and not comparing.agree(dest, origin, partition, shared):
            yield "other steps under the same ids than"


def _shared_end(old: Commit, new: Commit) -> int:
    """Where the ids end that mean the same step in both. After a rollback, a copy issues ids again.

    Taking over from a dead writer is a rollback too. It lies at that writer's head, and so lowers this end
    only if steps were lost.
    """
    pairs = zip(old.rollbacks, new.rollbacks, strict=False)
    common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    apart = (*old.rollbacks[common:], *new.rollbacks[common:])
    return min(old.head.end, new.head.end, *(step for step, _ in apart))


def _given_up(old: Commit, new: Commit) -> Ranges:
    """The steps of `old` that `new` would have too, but for a repair."""
    return without(without(new.lost, [(0, new.head.first)]), without([(0, STEP_MASK)], old.live))
