"""After `clear`, new steps get the priority that they get in a new store."""

import pytest

import mmreplay


@pytest.mark.parametrize("is_given", [False, True], ids=["updated", "given"])
@pytest.mark.parametrize("is_trimmed", [False, True], ids=["full", "empty"])
def test_every_handle_forgets_the_largest_priority(make, fill, is_given, is_trimmed):
    buffer = make()
    ids = fill(buffer, 3, priority=50 if is_given else None)
    if not is_given:
        buffer.update_priorities(ids, [50] * 3)
    buffer.flush()
    with mmreplay.open(buffer.path) as follower, mmreplay.open(buffer.path) as updater:
        updater.update_priorities([0], [70])
        assert follower.priorities(0) == buffer.priorities(0) == 50
        if is_trimmed:
            buffer.trim(3)
        buffer.clear()
        ids = fill(buffer, 2)
        with mmreplay.open(buffer.path) as newcomer:
            for handle in (buffer, follower, updater, newcomer):
                assert handle.priorities(ids).tolist() == [1, 1]
    buffer.update_priorities([3], [4])
    buffer.close()
    with mmreplay.open(buffer.path, "a") as again:
        fill(again, 1)
        assert again.priorities([3, 4, 5]).tolist() == [4, 1, 4]


def test_an_actor_may_clear_while_a_learner_has_unsaved_priorities(make, fill):
    actor = make(writers=2, flush_seconds=None)
    with mmreplay.open(actor.path, "a") as learner:
        learner.update_priorities(fill(actor, 2), [9, 9])
        actor.clear()
        ids = fill(actor, 2)
        learner.flush()
        assert actor.priorities(ids).tolist() == learner.priorities(ids).tolist() == [1, 1]


def test_a_restore_brings_the_largest_priority_back_and_a_compaction_does_not(make, fill):
    buffer = make()
    buffer.update_priorities(fill(buffer, 2), [9, 2])
    buffer.checkpoint("before")
    buffer.clear()
    fill(buffer, 1)
    buffer.close()
    mmreplay.compact(buffer.path, "zstd")
    with mmreplay.open(buffer.path, "a") as again:
        assert again.priorities(2) == 1
        again.restore("before")
        fill(again, 1)
        assert again.priorities([0, 1, 2]).tolist() == [9, 2, 9]
