"""The OakEmu buffer against a slow model of its specification. The library itself cannot be installed."""

import copy
import errno
import itertools
import os
import pickle
import subprocess
import sys
import tracemalloc
import types

import numpy as np
import pytest
from scipy import stats

import mmreplay
from mmreplay.compat.oakemu import HostBatchArrays, SumTree
from mmreplay.compat.oakemu import PrioritizedExperienceReplayBuffer as Buffer
from mmreplay.system import disk

pytestmark = pytest.mark.usefixtures("no_syncs")

NAMES = ("states", "actions", "rewards", "next_states", "dones", "n_steps")


def rows(start, count):
    """Parallel lists whose values reveal the number of their row."""
    numbers = range(start, start + count)
    steps = [(np.full(2, n), n, n / 2, np.full(2, n + 1 + n % 2), n % 5 == 0, n % 3 + 1) for n in numbers]
    return [list(column) for column in zip(*steps, strict=True)]


def draw(buffer, count, columns=(), **options):
    out = HostBatchArrays.allocate(count, buffer.observation_shape, buffer.observation_dtype)
    metadata = {name: np.full(count, np.nan) for name in columns}
    slots, versions = buffer.sample_into(
        count, arrays_out=out, reward_shaping_metadata_out=metadata, **options
    )
    return slots, versions, out, metadata


class Model:
    def __init__(self, capacity, alpha):
        self.capacity, self.alpha, self.written, self.top = capacity, alpha, 0, 1.0
        self.rows, self.masses, self.versions = {}, np.zeros(capacity), np.zeros(capacity, np.uint64)

    def add(self, columns, metadata):
        count = len(columns[0])
        for row, step in enumerate(zip(*columns, strict=True)):
            slot, self.written = self.written % self.capacity, self.written + 1
            self.rows[slot] = step, {name: np.broadcast_to(v, count)[row] for name, v in metadata.items()}
            self.masses[slot] = self.top
            self.versions[slot] += 1

    def update(self, slots, priorities, versions):
        fresh = [
            row for row, slot in enumerate(slots) if versions is None or versions[row] == self.versions[slot]
        ]
        for row in fresh:
            self.masses[slots[row]] = (abs(priorities[row]) + 1e-6) ** self.alpha
        self.top = max(self.top, self.masses.max())
        return len(slots) - len(fresh)

    def check(self, buffer, columns):
        assert (len(buffer), buffer.alpha, buffer.epsilon) == (len(self.rows), self.alpha, 1e-6)
        assert buffer.versions.dtype == np.uint64 and np.array_equal(buffer.versions, self.versions)
        assert np.allclose(buffer.tree[np.arange(self.capacity)], self.masses, 2e-6, 0)
        assert buffer.tree.total == pytest.approx(self.masses.sum(), rel=2e-6)
        slots, versions, out, metadata = draw(buffer, 12, columns, beta=0.7)
        assert (slots.dtype, versions.dtype) == (np.int64, np.uint64)
        assert np.array_equal(versions, self.versions[slots])
        weights = (len(self.rows) * self.masses[slots] / self.masses.sum()) ** -0.7
        assert np.allclose(out.weights, weights / weights.max(), 1e-5, 0)
        for row, slot in enumerate(slots):
            step, values = self.rows[slot]
            assert all(np.array_equal(getattr(out, n)[row], v) for n, v in zip(NAMES, step, strict=True))
            assert [metadata[name][row] for name in columns] == [values.get(name, 0) for name in columns]
        return slots, versions


@pytest.mark.parametrize(("capacity", "alpha"), [(1, 0.6), (13, 1.0), (70, 0.3)])
def test_random_calls_match_the_model_across_reopenings_loads_and_new_columns(tmp_path, capacity, alpha):
    rng, model, file = np.random.default_rng(capacity), Model(capacity, alpha), tmp_path / "saved"
    buffer, drawn = Buffer(capacity, (2,), np.int32, alpha, path=tmp_path / "store", seed=0), []
    columns = [f"term/{number}" for number in range(22)]
    for turn in range(120):
        count = int(rng.choice([1, 1, 3, 20]))
        values = [int(rng.integers(9)), rng.random(count), rng.integers(2**50, size=count).tolist()]
        metadata = {str(name): values[rng.integers(3)] for name in rng.choice(columns, rng.integers(3))}
        buffer.add(*rows(model.written, count), metadata or None)
        model.add(rows(model.written, count), metadata)
        drawn.append(model.check(buffer, columns))
        slots, versions = drawn[-rng.integers(1, min(4, len(drawn)) + 1)]
        errors, versions = rng.normal(0, 1 + turn % 9, 12), versions if turn % 4 else None
        assert buffer.update_priorities(slots, errors, versions) == model.update(slots, errors, versions)
        if turn % 40 == 10:
            buffer.save(file)
            saved = copy.deepcopy(model), list(drawn)
        elif turn % 40 == 20:
            buffer.load(file)
            model, drawn = saved
        elif turn % 40 == 30:
            buffer.close()
            buffer = Buffer(capacity, (2,), np.int32, alpha, path=tmp_path / "store")
    assert sorted(os.listdir(tmp_path)) == ["saved", "store"]
    twins = copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer)), buffer
    assert len({model.check(twin, columns)[0].tobytes() for twin in twins}) == 1
    buffer.save(file)
    model.check(Buffer.load_from_path(file), columns)
    other = Buffer(capacity, (2,), np.int32, 0.9)
    other.load(file)
    model.check(other, columns)
    buffer.close()
    assert mmreplay.verify(tmp_path / "store")["ok"]
    batch = mmreplay.open(tmp_path / "store").sample(9)
    assert np.array_equal(batch["obs"][:, 0], batch["action"])


def test_draws_are_stratified_and_proportional_to_mass():
    buffer = Buffer(10, (2,), np.int32, 0.5, seed=0)
    buffer.add(*rows(0, 27))
    buffer.update_priorities(range(10), -(np.arange(1, 11.0) ** 2))
    shares = np.arange(1, 11) / 55
    assert np.abs(np.bincount(draw(buffer, 5500)[0]) - 5500 * shares).max() <= 2
    counts = np.bincount([draw(buffer, 1)[0][0] for _ in range(3000)])
    assert stats.chisquare(counts, 3000 * shares).pvalue > 1e-3


@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_any_holder_is_filled_in_its_own_dtypes_and_first_rows(holder):
    buffer = Buffer(4, (2,), np.uint8)
    buffer.add(*rows(5, 1), {"pair": [[1, 2]], "unasked": 1})
    arrays = {name[:-1]: np.full((3, 4)[: 1 + ("state" in name)], -1.0) for name in (*NAMES, "weights")}
    arrays |= {name: arrays[name][:, ::2] for name in ("state", "next_state")}
    pair = np.full((3, 2), -1, np.int8)
    buffer.sample_into(2, arrays_out=holder(**arrays), reward_shaping_metadata_out={"pair": pair})
    for array, value in zip([*arrays.values(), pair], [5, 5, 2.5, 7, 1, 3, 1, [1, 2]], strict=True):
        assert (array[:2] == value).all() and (array[2] == -1).all()


@pytest.mark.parametrize(
    "change",
    [{"weights": np.zeros(3)}, {"next_states": np.zeros((4, 3))}, {"dones": [0] * 4}, {"n_steps": None}, {}],
)
def test_unfit_arrays_are_refused_before_any_is_written(change):
    buffer = Buffer(4, (2,), np.int32)
    arrays = vars(HostBatchArrays.allocate(4, (2,), np.int32))
    with pytest.raises(ValueError, match="empty"):
        buffer.sample_into(4, arrays_out=arrays)
    buffer.add(*rows(1, 3), {"bonus": 1})
    with pytest.raises(mmreplay.SchemaError, match=next(iter(change), "bonus")):
        buffer.sample_into(4, arrays_out=arrays | change, reward_shaping_metadata_out={"bonus": np.zeros(2)})
    assert not any(array.any() for array in arrays.values())


@pytest.mark.parametrize(("shape", "dtype"), [((), bool), ((3,), np.float16), ([2], "uint64"), ((2,), ">f4")])
def test_unusual_observations_survive_a_save_and_a_load(tmp_path, shape, dtype):
    buffer, ones = Buffer(3, shape, dtype), np.ones((1, *shape), dtype)
    buffer.save(tmp_path / "empty")
    buffer.add(ones, [0], [0], ones, [False], [1])
    buffer.save(tmp_path / "one")
    buffer.load(tmp_path / "empty")
    assert len(buffer) == buffer.versions.sum() == 0
    buffer.load(tmp_path / "one")
    assert np.array_equal(draw(buffer, 1)[2].states, ones)


def test_refused_calls_change_nothing():
    buffer, model, good = Buffer(6, (2,), np.int32), Model(6, 0.6), rows(3, 2)
    buffer.add(*rows(0, 3), {"bonus": 1})
    model.add(rows(0, 3), {"bonus": 1})
    buffer.add([], [], [], [], [], [])
    for call in (
        lambda: buffer.add(*good[:5], [1]),
        lambda: buffer.add(*good[:5], 1),
        lambda: buffer.add(*good[:5], [1, 1.5]),
        lambda: buffer.add([np.zeros(3)], *rows(3, 1)[1:]),
        *(
            lambda v=v: buffer.add(*good, {"new": 1, "bonus": v})
            for v in ([1], "a", None, 2**53 + 1, np.eye(2))
        ),
        *(lambda v=v: buffer.update_priorities([0, 1], [9, v]) for v in (np.nan, -np.inf)),
        *(lambda i=i: buffer.update_priorities([0, i], [9, 9]) for i in (-1, 3, 6, 0.5)),
        lambda: buffer.update_priorities([0, 1], [9, np.nan], [1, 7]),
        lambda: buffer.update_priorities([0, 1], [9]),
        lambda: buffer.update_priorities([0, 1], [9, 9], [1]),
    ):
        with pytest.raises(mmreplay.SchemaError):
            call()
        model.check(buffer, ["bonus", "new"])
    buffer.add(*good)
    model.add(good, {})
    model.check(buffer, ["bonus", "new"])


@pytest.mark.parametrize("capacity", [1, 5, 64])
def test_trees_find_what_a_cumulative_sum_finds(capacity):
    rng, masses, tree = np.random.default_rng(0), np.zeros(capacity), SumTree(capacity)
    for _ in range(30):
        slots, values = rng.integers(capacity, size=4), [*rng.integers(3, size=3), 2]
        tree.update(slots, values)
        for slot, value in zip(slots, values, strict=True):
            masses[slot] = value
        targets = np.arange(0, masses.sum(), 0.5)
        assert tree.total == masses.sum() and np.array_equal(tree[np.arange(capacity)], masses)
        assert np.array_equal(tree.find(targets), np.searchsorted(masses.cumsum(), targets, "right"))
        assert tree.find(tree.total) == np.flatnonzero(masses)[-1]
    buffer = Buffer(capacity, (2,), np.int32)
    buffer.add(*rows(0, capacity + 3))
    buffer.tree.update(np.arange(capacity), masses)
    assert isinstance(buffer.tree, SumTree) and buffer.tree[slots[-1]] == pytest.approx(2)
    assert np.array_equal(buffer.tree.find(targets + 0.25), tree.find(targets + 0.25))


def test_a_saved_file_is_a_plain_npz_and_a_bad_one_is_refused(tmp_path):
    buffer, model, file = Buffer(4, (2,), np.int32), Model(4, 0.6), tmp_path / "saved.bin"
    buffer.add(*rows(0, 6))
    buffer.update_priorities([2], [3])
    buffer.save(file)
    with np.load(file, allow_pickle=False) as saved:
        arrays = dict(saved)
    assert (arrays["actions"].tolist(), arrays["versions"].tolist()) == ([2, 3, 4, 5], [2, 2, 1, 1])
    assert arrays["cursor"] == 2 and arrays["masses"][0] == pytest.approx(3**0.6)
    for name, settings in {
        "capacity": (5, (2,), "i4"),
        "shape": (4, (3,), "i4"),
        "dtype": (4, (2,), "f4"),
    }.items():
        with pytest.raises(mmreplay.SchemaError, match=name):
            Buffer(*settings).load(file)
    target, image = Buffer(4, (2,), np.int32), file.read_bytes()
    target.add(*rows(0, 1))
    model.add(rows(0, 1), {})
    np.savez(tmp_path / "foreign.npz", states=np.zeros(3))
    np.savez(tmp_path / "short.npz", **arrays | {"rewards": np.zeros(3, np.float32)})
    at = image.index(b"priorities.npy") + 60
    (tmp_path / "flipped.npz").write_bytes(image[:at] + bytes([image[at] ^ 1]) + image[at + 1 :])
    (tmp_path / "cut.npz").write_bytes(image[:-40])
    for bad in tmp_path.glob("*.npz"):
        with pytest.raises(mmreplay.Error, match=bad.name):
            target.load(bad)
        model.check(target, [])


def test_a_load_that_fails_at_any_rename_leaves_the_old_or_the_new_contents(tmp_path, monkeypatch):
    path, real, outcomes = tmp_path / "store", disk.rename, set()
    buffer = Buffer(4, (2,), np.int32, path=path)
    buffer.add(*rows(0, 2))
    buffer.save(path / "mine.npz")
    for failing in range(3):
        buffer.add(*rows(0, 4))
        before, calls = buffer.versions, itertools.count()

        def rename(source, target, failing=failing, calls=calls):
            if source.parent == tmp_path and next(calls) == failing:
                raise OSError(errno.EIO, "no rename")
            real(source, target)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="no rename"):
            patch.setattr(disk, "rename", rename)
            buffer.load(path / "mine.npz")
        assert buffer.versions.tolist() == ([1, 1, 0, 0] if failing == 2 else before.tolist())
        outcomes.add(len(buffer))
    buffer.load(path / "mine.npz")
    assert outcomes == {2, 4} and os.listdir(tmp_path) == ["store"]


def test_a_rewrite_for_more_columns_keeps_checkpoints_and_info(tmp_path):
    path = tmp_path / "store"
    buffer = Buffer(4, (2,), np.int32, path=path)
    buffer.add(*rows(0, 2))
    with mmreplay.open(path, "a") as store:
        store.info["run"] = 7
        store.checkpoint("early")
    buffer.add(*rows(2, 1), {"wide": np.ones((1, 40))})
    assert len(buffer) == 3 and mmreplay.open(path).info["run"] == 7
    assert mmreplay.open(path / "old-checkpoints-1" / "early").get([0, 1])["action"].tolist() == [0, 1]


def test_atari_frames_are_stored_once_and_saved_and_loaded_in_pieces(tmp_path, atari_play, disk_bytes):
    space, _, steps = atari_play
    buffer, stacks = Buffer(1200, space.shape, space.dtype, path=tmp_path / "store"), {}
    for turn in range(400):  # three environments
        batch = [steps[(turn + 200 * env) % 600] for env in range(3)]
        states, _, rewards, next_states, dones, _ = zip(*batch, strict=True)
        buffer.add(states, 3 * turn + np.arange(3), rewards, next_states, dones, [1] * 3)
        stacks |= {3 * turn + env: (step[0], step[3]) for env, step in enumerate(batch)}
    tracemalloc.start()
    buffer.save(tmp_path / "saved")
    loaded = Buffer.load_from_path(tmp_path / "saved", store_path=tmp_path / "loaded")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # of 68 MB
    for each, name in ((buffer, "store"), (loaded, "loaded")):
        out = draw(each, 200)[2]
        assert np.array_equal(np.stack([out.states, out.next_states], 1), [stacks[n] for n in out.actions])
        each.close()
        assert disk_bytes(tmp_path / name) < 1200 * 84 * 84


WRITER = """
import os, signal, sys
import numpy as np
from mmreplay.compat.oakemu import PrioritizedExperienceReplayBuffer as Buffer
from mmreplay.system import disk

path, fatal = sys.argv[1:]
os.fsync = lambda descriptor: None  # only a power cut could tell
rename = disk.rename
def dying(source, target):
    rename(source, target)
    if fatal in source.name + ">" + target.name:
        os.kill(os.getpid(), signal.SIGKILL)
disk.rename = dying

buffer = Buffer(50, (2,), np.int32, path=path)
for n in range(int(buffer.versions.sum()), 10**9):
    buffer.add([[n, n]], [n], [0], [[n, n]], [False], [1], {f"c{min(n // 10, 19)}": n})
    os.write(1, b".")
    if n == 155:
        buffer.update_priorities([5], [32])
        buffer.flush()
"""


def test_kills_keep_rows_metadata_versions_and_priorities_even_amid_a_rewrite(tmp_path):
    path, written = tmp_path / "store", 0
    for fatal in ("store>store.mmreplay-old", "store.mmreplay-new>store", "never"):
        with subprocess.Popen([sys.executable, "-c", WRITER, path, fatal], stdout=subprocess.PIPE) as writer:
            written += len(writer.stdout.read(300))
            writer.kill()
            written += len(writer.stdout.read())
        assert writer.returncode == -9 and (written > 400 if fatal == "never" else written == 160)
        buffer = Buffer(50, (2,), np.int32, path=path)
        found = int(buffer.versions.sum())
        assert found - written in (0, 1)
        slots, versions, out, metadata = draw(buffer, 500, [f"c{n}" for n in range(20)])
        assert set(out.actions) == set(range(found - 50, found))
        assert np.array_equal(slots, out.actions % 50) and np.array_equal(versions, out.actions // 50 + 1)
        for n, values in enumerate(metadata.values()):
            assert np.array_equal(values, out.actions * (np.minimum(out.actions // 10, 19) == n))
        assert buffer.tree[5] == pytest.approx(8)
        buffer.close()
    with pytest.raises(mmreplay.SchemaError, match="alpha is 0.6 in the store"):
        Buffer(50, (2,), np.int32, 0.5, path=path)
    assert os.listdir(tmp_path) == ["store"]


def test_priorities_may_come_as_a_column():
    buffer = Buffer(4, (2,), np.int64, alpha=1)
    buffer.add(*rows(0, 3))
    assert buffer.update_priorities([2, 0], np.array([[-5.0], [3.0]]), [1, 1]) == 0
    assert np.allclose(buffer.tree[[0, 1, 2]], [3, 1, 5], 1e-5)
