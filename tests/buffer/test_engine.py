"""What the drop-ins, Ray and the formats ask of the engine beyond the public methods."""

import pytest

import mmreplay
from mmreplay.buffer import engine_of


def test_unsaved_priorities_count_and_outlast_turning_the_checks_on(make, fill):
    buffer = make(flush_seconds=None)
    buffer.update_priorities(fill(buffer, 2), [3, 4])
    assert engine_of(buffer).has_priorities()
    engine_of(buffer).check_reads()
    assert buffer.priorities([0, 1]).tolist() == [3, 4]


def test_a_claim_without_an_update_never_saves_older_priorities(make, fill):
    owner = make(flush_seconds=None)
    fill(owner, 2)
    for priority in (2, 3):  # the second save is an appended entry, which closing would fold
        owner.update_priorities([0], [priority])
        owner.flush()
    with mmreplay.open(owner.path, "a") as follower:
        assert follower.priorities(0) == 3
        owner.update_priorities([0], [9])
        owner.close()
        engine_of(follower).claim_priorities()
    with mmreplay.open(owner.path) as again:
        assert again.priorities(0) == 9


@pytest.mark.parametrize("forget", [lambda buffer: buffer.clear(), lambda buffer: buffer.restore("empty")])
def test_the_top_priority_goes_with_the_steps(make, fill, forget):
    buffer = make()
    buffer.checkpoint("empty")
    buffer.update_priorities(fill(buffer, 1), [7])
    assert engine_of(buffer).top_priority() == 7
    forget(buffer)
    assert engine_of(buffer).top_priority() == 1


@pytest.mark.parametrize("call", ["flush", "close"])
def test_before_commit_runs_before_the_steps_are_durable(make, fill, call):
    buffer, durable = make(flush_seconds=None), []
    engine_of(buffer).options.before_commit = lambda: durable.append(mmreplay.verify(buffer.path)["steps"])
    fill(buffer, 3)
    getattr(buffer, call)()
    assert durable == [0]


def test_a_link_to_a_checkpoint_opens_only_to_read(make, tmp_path):
    buffer = make()
    buffer.checkpoint("best")
    (tmp_path / "best").symlink_to(buffer.path / "journal/checkpoints/best")
    with pytest.raises(mmreplay.SchemaError, match="is a checkpoint"):
        mmreplay.open(tmp_path / "best", "a")
