"""The first release's stores can be changed in place, and survive a kill during their first change."""

import itertools
import shutil
import signal

import numpy as np
import pytest
from changing import LATER, Changer, assert_between, assert_sound, state_at, state_of
from children import TORTURE
from faults import Saboteur
from samples import unpack
from test_format_1 import STORES

import mmreplay
from mmreplay.schema import trees

pytestmark = pytest.mark.usefixtures("no_syncs")
CHANGES = {
    "update": lambda buffer: buffer.update(buffer.ids()[[1, -1]], {"reward": [-1.0, -2.0]}),
    "delete": lambda buffer: buffer.delete(buffer.ids()[[3, -1]]),
    "add_extras": lambda buffer: buffer.add_extras(LATER),
    "drop_extras": lambda buffer: buffer.drop_extras(list(buffer.extras)),
    "resize": lambda buffer: buffer.resize(8),
}


@pytest.mark.parametrize("name", STORES)
def test_it_takes_every_change_in_place(name, tmp_path):
    path = unpack(name, tmp_path)
    saved = name == "checkpoint" and state_at(path, checkpoint="ten")
    with mmreplay.open(path, "a") as buffer:
        ids = buffer.ids()
        expected = buffer.get(ids)
        expected["reward"][[1, -1]] = -1, -2
        expected["extras"] = {"later": np.zeros((len(ids), 3), np.float32)}
        for change in ("update", "drop_extras", "add_extras", "delete"):
            CHANGES[change](buffer)
        buffer.resize(1000)
    kept = np.delete(np.arange(len(ids)), [3, -1])
    with mmreplay.open(path) as buffer:
        found = buffer.get(buffer.ids())
    del found["is_cut"], expected["is_cut"]  # which the gaps change
    np.testing.assert_equal(found, trees.take(expected, kept))
    assert saved == (name == "checkpoint" and state_at(path, checkpoint="ten"))
    assert_sound(path)


def change_and_close(say, path, change, saboteur):
    with mmreplay.open(path, "a") as buffer, saboteur:
        CHANGES[change](buffer)
        buffer.flush()
        say("committed")
        buffer.close()


@pytest.mark.parametrize(
    ("name", "change", "stride"),
    [
        (name, change, 1)
        for name in STORES
        for change in CHANGES
        if name == "nested" or change != "drop_extras"
    ]
    if TORTURE
    else [
        ("priorities", "update", 7),
        ("killed", "update", 41),
        ("writers", "delete", 29),
        ("vector", "add_extras", 23),
        ("nested", "drop_extras", 29),
        ("checkpoint", "resize", 23),
    ],
)
def test_a_kill_at_any_step_of_its_first_change_leaves_it_whole(
    name, change, stride, tmp_path, record_property
):
    original, path = unpack(name, tmp_path / "original"), tmp_path / "store"
    with mmreplay.open(shutil.copytree(original, path), "a") as buffer:
        before = state_of(buffer)  # only now, since opening has cut what a killed writer left open
        CHANGES[change](buffer)
        after = state_of(buffer)
    assert after != before
    for kills, number in enumerate(itertools.count(stride // 2, stride)):
        shutil.rmtree(path)
        # Only these calls leave a trace that the next opening could see.
        saboteur = Saboteur("kill", number, counts=lambda call: call not in ("open", "fsync"))
        victim = Changer(change_and_close, shutil.copytree(original, path), change, saboteur)
        victim.finish(0, -signal.SIGKILL)
        found = state_at(path)
        if change == "delete" and name == "writers" and found not in (before, after):
            assert len(found["id"]) == len(after["id"]) + 1  # each partition commits by itself
        else:
            assert_between(found, after if victim.said("committed") else before, after, change)
        assert_sound(path)
        assert state_at(path, "a") == found
        if not victim.exit:
            record_property("kills", kills)
            break
    assert kills >= 1
