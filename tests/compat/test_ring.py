"""The ring and the columns that the drop-in classes share, against plain arrays."""

import copy
import gc
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.compat._column import Column
from mmreplay.compat._ring import Ring

PAIR = spaces.Box(0, 2**62, (2,), np.int64)


def new_ring(path, slots=5, envs=3):
    return Ring(path, PAIR, None, slots=slots, envs=envs, reward_space=None)


def add(ring, number, envs=None):
    obs = np.array([[number, env] for env in range(ring.envs)])
    flags = np.zeros(ring.envs, bool)
    if envs is None:
        ring.add(obs, None, None, obs, flags, flags)
    else:  # what a full disk leaves of a call
        ring.buffer.add_vector(obs, None, None, obs, flags, flags, mask=np.arange(ring.envs) < envs)
    return obs


def column(ring, axes=("slot", "env")):
    return Column(ring, axes, lambda ids: ring.buffer.get(ids, fields=["obs"])["obs"])


@pytest.mark.parametrize("seed", range(5))
def test_a_ring_holds_what_an_array_would_across_clears_and_reopening(tmp_path, no_syncs, tiny_files, seed):
    rng = np.random.default_rng(seed)
    ring, array, rows = new_ring(tmp_path / "s"), np.zeros((5, 3, 2), int), 0
    for number in range(1, 80):
        choice = rng.random()
        if choice < 0.05:
            ring.clear()
            array[:], rows = 0, 0
        elif choice < 0.15:
            ring.close()
            ring = new_ring(tmp_path / "s")
        else:
            array[rows % 5], rows = add(ring, number), rows + 1
        assert (ring.cursor, ring.size) == (rows % 5, min(rows, 5))
        np.testing.assert_array_equal(column(ring), array)
        places = np.arange(ring.size * 3)
        np.testing.assert_array_equal(ring.places(ring.ids(places // 3, places % 3)), places)


def test_after_a_call_that_was_cut_short_each_environment_keeps_its_own_steps(tmp_path, no_syncs):
    ring = new_ring(tmp_path / "s")
    add(ring, 1)
    add(ring, 2, envs=1)
    ring.close()
    ring = new_ring(tmp_path / "s")
    assert (ring.size, ring.ahead) == (1, 1)
    for number in range(3, 7):
        add(ring, number)
    rows = np.asarray(column(ring))
    assert (rows[..., 1] == np.arange(3)).all()
    assert rows[..., 0].T.tolist() == [[6, 2, 3, 4, 5], [1, 3, 4, 5, 6], [1, 3, 4, 5, 6]]


def test_a_kill_inside_clear_leaves_an_empty_ring_that_starts_at_slot_0(tmp_path, no_syncs):
    ring = new_ring(tmp_path / "s")
    for number in range(7):
        add(ring, number)
    ring.buffer.clear()  # the first half of the ring's own
    ring.close()
    ring = new_ring(tmp_path / "s")
    assert (ring.cursor, ring.size) == (0, 0)
    for number in range(6):
        add(ring, number)
    ring.close()
    assert column(new_ring(tmp_path / "s"))[:, 0, 0].tolist() == [5, 1, 2, 3, 4]


def test_a_trimmed_store_gives_its_whole_rows(tmp_path, no_syncs):
    ring = new_ring(tmp_path / "s")
    for number in range(4):
        add(ring, number)
    ring.close()
    with mmreplay.open(tmp_path / "s", "a") as buffer:
        buffer.trim(4)
    ring = new_ring(tmp_path / "s")
    assert column(ring)[: ring.size].tolist() == [[[n, 0], [n, 1], [n, 2]] for n in (2, 3)]


def test_a_second_ring_follows_the_writer_and_takes_over_from_it(tmp_path, no_syncs):
    first, second = new_ring(tmp_path / "s"), new_ring(tmp_path / "s")
    add(first, 1)
    assert second.size == 1
    with pytest.raises(mmreplay.LockedError):
        add(second, 9)
    add(first, 2)
    first.close()
    add(second, 3)
    assert column(second)[:3, 0, 0].tolist() == [1, 2, 3]


def test_other_environments_and_other_rows_are_refused(tmp_path, no_syncs):
    ring = new_ring(tmp_path / "s")
    with pytest.raises(mmreplay.SchemaError, match="3 environments, not 5"):
        new_ring(tmp_path / "s", slots=3, envs=5)
    obs, flags = np.zeros((2, 2), int), np.zeros(2, bool)
    with pytest.raises(mmreplay.SchemaError, match=r"must have shape \(3,\)"):
        ring.add(obs, None, None, obs, flags, flags)
    assert len(ring.buffer) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda ring: pickle.loads(pickle.dumps(ring))])
def test_a_copy_has_storage_of_its_own(tmp_path, no_syncs, duplicate):
    ring = new_ring(tmp_path / "s")
    for number in range(7):
        add(ring, number)
    twin = duplicate(ring)
    add(ring, 70)
    add(twin, 71)
    assert column(ring)[:, 0, 0].tolist() == [5, 6, 70, 3, 4]
    assert column(twin)[:, 0, 0].tolist() == [5, 6, 71, 3, 4]
    assert ring.buffer.checkpoints == []


@pytest.mark.parametrize("closes", [True, False])
def test_a_temporary_folder_goes_with_its_ring(no_syncs, closes):
    ring = new_ring(None)
    add(ring, 1)
    folder = ring.home.path.parent
    assert folder.exists()
    if closes:
        ring.close()
    del ring
    gc.collect()
    assert not folder.exists()


def test_a_temporary_folder_outlives_a_forked_child_and_goes_at_exit(run_python):
    printed = run_python("""
        import os, sys
        from gymnasium import spaces
        from mmreplay.compat._ring import Ring
        ring = Ring(None, spaces.Discrete(3), None, slots=4)
        ring.add_one(1, None, 0.0, 2, False, False)
        if not os.fork():
            sys.exit()
        os.wait()
        print(ring.buffer.get(0)["obs"], ring.home.path.exists(), ring.home.path.parent)
    """)
    obs, existed, folder = printed.split()
    assert (obs, existed) == ("1", "True")
    assert not Path(folder).exists()


KEYS = [
    1,
    -1,
    (0, 2),
    (0, 2, 1),
    (slice(None), 3),
    (slice(1, None), slice(None, None, -2), slice(1)),
    ([0, 2], [4, 1]),
    (np.array([[0], [1]]), np.array([1, 2, 3])),
    (1, slice(None), 0),
    np.array([True, False, True]),
    np.ones((3, 5), bool),
    (..., 0),
    (None, 1),
]


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_a_column_is_indexed_like_an_array(tmp_path, no_syncs, key):
    ring, array = new_ring(tmp_path / "s"), np.zeros((3, 5, 2), int)
    for number in range(4):
        array[:, number] = add(ring, number + 1)
    np.testing.assert_array_equal(column(ring, ("env", "slot"))[key], array[key], strict=True)


def test_any_index_of_a_column_agrees_with_numpy(tmp_path, no_syncs):
    ring, array = new_ring(tmp_path / "s"), np.zeros((3, 5, 2), int)
    for number in range(4):
        array[:, number] = add(ring, number + 1)
    values = column(ring, ("env", "slot"))
    parts = [-1, slice(None, None, -2), [1, 0], (1, 1), [[1], [0]], np.array([True, False, True]), None, ...]
    keys = [key for length in (1, 2, 3) for key in itertools.product(parts, repeat=length)]
    for key in [*keys, (array[..., 0] > 2, 1), array > 2, (0, None, 9, 0), ([], 0, 0), (True, 0)]:
        try:
            expected = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                values[key]
        else:
            np.testing.assert_array_equal(values[key], expected, str(key), strict=True)


@pytest.mark.parametrize(
    "key", [(0, 1, 0), (0, 1, ...), (None, 0, 1), ([0, 0], 1, [0, 1]), np.arange(15).reshape(5, 3) == 1]
)
def test_a_column_reads_only_the_slots_that_are_indexed(tmp_path, no_syncs, key):
    ring, read = new_ring(tmp_path / "s"), []
    for number in range(5):
        add(ring, number)

    def rows(ids):
        read.extend(ids.tolist())
        return ring.buffer.get(ids, fields=["obs"])["obs"]

    Column(ring, ("slot", "env"), rows)[key]
    assert read == [1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_column_keeps_the_values_of_its_moment(tmp_path, no_syncs, duplicate):
    ring = new_ring(tmp_path / "s")
    add(ring, 4)
    expected, kept = np.array(column(ring)), duplicate(column(ring))
    for number in range(6):
        add(ring, number + 5)
    np.testing.assert_array_equal(kept, expected, strict=True)


def test_a_column_computes_like_an_array_but_cannot_be_changed(tmp_path, no_syncs):
    ring = new_ring(tmp_path / "s")
    add(ring, 4)
    values = column(ring)
    assert values.sum() == np.sum(values) == 15
    assert (values + 1).max() == 5
    assert 4 in values and 3 not in values
    with pytest.raises(PermissionError):
        values[0] = 1
    with pytest.raises(PermissionError):
        values += 1
    with pytest.raises(ValueError, match="read-only"):
        values.fill(0)
