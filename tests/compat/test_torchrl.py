"""The TorchRL storage against LazyTensorStorage, under TorchRL's own buffers."""

import collections
import copy
import io
import pickle
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchrl_trees
from tensordict import TensorDict, is_tensor_collection, tensorclass
from torch.utils._pytree import tree_flatten
from torchrl.data import (
    HERReplayBuffer,
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSliceSampler,
    ReplayBuffer,
    RoundRobinWriter,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import ObservationNorm

import mmreplay
from mmreplay.compat._leaves import Table
from mmreplay.compat.torchrl import Storage

torchrl_trees.supply()

Pair = collections.namedtuple("Pair", "left right")


@tensorclass
class Point:
    x: torch.Tensor


@pytest.fixture(autouse=True)
def closing(tmp_path, monkeypatch):
    """A buffer and its storage refer to each other, so they would outlive their folder."""
    made, make = [], Storage.__init__
    monkeypatch.setattr(Storage, "__init__", lambda self, *a, **k: make(self, *a, **k) or made.append(self))
    yield
    for storage in made:
        storage.close()


def steps(n):
    n = torch.as_tensor(n)
    obs, done = torch.stack([n, -n], -1).float(), (n % 7 == 6)[..., None]
    after = {"observation": obs + torch.tensor([1, -1]), "reward": n[..., None] / 2, "done": done}
    after |= {"terminated": done & (n % 2 == 0)[..., None], "truncated": done & (n % 2 == 1)[..., None]}
    agents = TensorDict({"half": obs.bfloat16() / 3, "none": torch.zeros(*obs.shape, 0)}, obs.shape)
    rest = {
        "action": n,
        "episode": n // 7,
        "agents": agents,
        "empty": {},
        "wave": torch.complex(obs, obs / 3),
    }
    return TensorDict({"observation": obs, "next": after, **rest}, n.shape)


def pytree(n):
    n = torch.as_tensor(n)
    return {"b": (n, [n.double() / 3]), "a": Pair(n > 3, {1: n.to(torch.int16)})}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if is_tensor_collection(theirs):
        assert (ours.batch_size, ours.device, ours.names) == (theirs.batch_size, theirs.device, theirs.names)
        assert set(ours.keys()) == set(theirs.keys())
        for key in theirs.keys():
            assert_same(ours.get(key), theirs.get(key))
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, int):
        assert ours == theirs
    else:
        (ours, our_spec), (theirs, their_spec) = tree_flatten(ours), tree_flatten(theirs)
        assert our_spec == their_spec
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)


def both(buffers, call):
    results = []
    for buffer in buffers:
        torch.manual_seed(0)
        np.random.seed(0)
        results.append(call(buffer))
    assert_same(*results)
    return results[0]


def prioritized(storage):
    return TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=storage)


def sampled_by(make):
    return lambda storage: TensorDictReplayBuffer(storage=storage, sampler=make())


def plain(storage):
    return ReplayBuffer(storage=storage)


CASES = {
    "tensor": (plain, torch.as_tensor),
    "pytree": (plain, pytree),
    "tensorclass": (plain, lambda n: Point(x=torch.as_tensor(n), batch_size=np.shape(n))),
    "prioritized pytree": (lambda s: PrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=s), pytree),
    "tensordict": (lambda s: TensorDictReplayBuffer(storage=s), steps),
    "prioritized": (prioritized, steps),
    "without replacement": (sampled_by(SamplerWithoutReplacement), steps),
    "slices by id": (sampled_by(lambda: SliceSampler(slice_len=2, traj_key="episode")), steps),
    "slices by end": (sampled_by(lambda: SliceSampler(slice_len=2, end_key=("next", "done"))), steps),
    "prioritized slices": (sampled_by(lambda: PrioritizedSliceSampler(20, 0.7, 0.5, slice_len=2)), steps),
}


@pytest.mark.parametrize("case", CASES)
def test_buffers_give_what_they_give_on_lazy_tensor_storage(case):
    make, data = CASES[case]
    buffers, rng, total = (
        [make(kind(20)) for kind in (Storage, LazyTensorStorage)],
        np.random.default_rng(0),
        0,
    )
    for turn in range(14):
        if turn == 9:
            for buffer in buffers:
                buffer.empty()
        count = int(rng.integers(5, 12))
        both(buffers, lambda b, n=np.arange(total, total + count): b.extend(data(n)))  # noqa: B008
        both(buffers, lambda b, n=total + count: b.add(data(n)))
        total += count + 1
        both(buffers, len)
        both(buffers, lambda b: b.sample(4))
        if "prioritized" in case:
            priorities = torch.rand(3) * 5
            for buffer in buffers:
                buffer.update_priority(torch.arange(3), priorities)
    mask = torch.arange(20) % 3 == 0
    for index in (3, -1, slice(None), slice(1, 9, 3), [2, -2], torch.tensor([[0, 1], [4, 1]]), mask, ...):
        both(buffers, lambda b, index=index: b.storage[index])
    both(buffers, lambda b: b[2:4])
    with pytest.raises(IndexError):
        buffers[0][20]


@pytest.mark.parametrize("case", ["tensordict", "prioritized", "slices by id", "pytree"])
def test_two_axes_match_too_and_resume(case, tmp_path):
    make, data = CASES[case]
    buffers = [make(Storage(30, ndim=2, path=tmp_path)), make(LazyTensorStorage(30, ndim=2))]
    for turn in range(6):
        n = 700 * np.arange(3)[:, None] + np.arange(4 * turn, 4 * turn + 4)
        both(buffers, lambda b, n=n: b.extend(data(n)))
        if turn == 3:
            buffers[0].storage.close()
            buffers[0] = make(Storage(30, ndim=2, path=tmp_path))
            continue
        if turn < 3 or not isinstance(buffers[0].sampler, SliceSampler):  # no slice crosses a resume
            both(buffers, lambda b: b.sample(6))
        for call in (len, lambda b: b[1:], lambda b: b.storage[2], lambda b: b[:]):
            both(buffers, call)
        both(buffers, lambda b: b.storage[1:3, -1])


def test_slice_samplers_read_only_the_column_that_they_need(monkeypatch):
    buffer, counts, read = CASES["slices by id"][0](Storage(100)), [], Table.read
    buffer.extend(steps(range(100)))
    monkeypatch.setattr(Table, "read", lambda table, ids: counts.append(ids.size) or read(table, ids))
    buffer.sample(4)
    assert_same(buffer.storage.get(("next", "done")), steps(range(100))["next", "done"])
    assert max(counts) == 4


def test_a_list_holds_rows_and_a_batch_may_exceed_the_capacity():
    buffer = plain(Storage(3))
    buffer.extend([pytree(n) for n in range(8)])
    assert_same(buffer[:], pytree([6, 7, 5]))


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda b: b.__setitem__(1, steps(9)), PermissionError, "observation cannot be changed"),
        (lambda b: b.__setitem__("action", torch.arange(3)), PermissionError, "use `buffer.set_"),
        (lambda b: b.set_(("next", "truncated"), True), PermissionError, "next.truncated cannot be changed"),
        (lambda b: b.set_at_("wave", 1j, (0, 1)), PermissionError, "a part of a leaf"),
        (lambda b: b.set_at_("action", 5, 3), IndexError, "out of bounds for 3 stored rows"),
        (lambda b: b.update_({"action": 5, "more": 1}), ValueError, "more is not stored"),
        (lambda b: b.update_({"episode": 5, "action": 0.5}), ValueError, "action is int64"),
        (lambda b: b.update_({"episode": 5, "action": torch.arange(2)}), ValueError, "action has shape"),
        (lambda b: b.writer.write_at(0, steps(0)), PermissionError, "only appends"),
        (lambda b: b.storage.set(0, steps(9)), PermissionError, "only appends"),
        (lambda b: b.add(steps(9).exclude("episode")), ValueError, "episode is int64.*not absent"),
        (lambda b: b.add(steps(9).set("more", torch.zeros(()))), ValueError, "more is absent"),
        (lambda b: b.add(steps(9).set("text", "words")), ValueError, "text: cannot store"),
        (lambda b: b.extend(steps([9]).set("action", torch.zeros(1))), ValueError, "not float32"),
    ],
)
def test_a_refused_write_changes_nothing(write, error, message):
    buffer = plain(Storage(5))
    buffer.extend(steps(range(3)))
    with pytest.raises(error, match=message):
        write(buffer)
    assert buffer.add(steps(3)) == 3
    assert_same(buffer[:], steps(range(4)).to("cpu"))


def relabelled(rows):
    rows["next", "reward"] += 100
    rows["wave"], rows["agents", "half"] = rows["wave"] * 1j, -rows["agents", "half"]
    return rows


EDITS = [
    lambda b: b.storage.__setitem__(2, relabelled(b.storage[2].clone())),
    lambda b: b.__setitem__(slice(1, 3), relabelled(b[1:3].clone())),
    lambda b: b.storage.__setitem__(torch.tensor([4, 0]), b.storage[1:3].select("action", "agents").clone()),
    lambda b: b.storage.__setitem__(-1, b.storage[0].select("episode") + 77),
    lambda b: b.set_at_("action", torch.tensor(-5), torch.tensor([1, 3])),
    lambda b: b.set_at_("agents", b.storage[0]["agents"].clone(), 3),
    lambda b: b.set_(("next", "reward"), b.storage[:]["next", "reward"] * 3),
    lambda b: b.update_({"episode": b.storage[:]["action"] + 1}),
    lambda b: b.update_(relabelled(b.storage[:].clone()), keys_to_update=["wave"]),
    lambda b: b.write_all(relabelled(b[:].clone())),
]


@pytest.mark.parametrize("ndim", [1, 2])
def test_edits_give_what_they_give_on_lazy_tensor_storage_and_survive(ndim, tmp_path):
    size, envs = (5, 0) if ndim == 1 else (15, 700 * np.arange(3)[:, None])
    buffers = [plain(Storage(size, ndim=ndim, path=tmp_path)), plain(LazyTensorStorage(size, ndim=ndim))]
    both(buffers, lambda b: b.extend(steps(envs + np.arange(4))))
    for turn, edit in enumerate(EDITS):
        both(buffers, lambda b, turn=turn: b.extend(steps(envs + np.arange(4, 6) + 2 * turn)))
        before = buffers[1].storage[:].clone()
        for buffer in buffers:
            edit(buffer)
        assert (both(buffers, lambda b: b.storage[:]) != before).any()
    buffers[0].storage.close()
    buffers[0] = plain(Storage(size, ndim=ndim, path=tmp_path))
    both(buffers, lambda b: b.storage[:])


def test_pytrees_are_edited_too():
    buffers = [plain(kind(4)) for kind in (Storage, LazyTensorStorage)]
    for buffer in buffers:
        buffer.extend(pytree(range(4)))
        buffer[1], buffer[2:] = pytree(9), pytree([20, 21])
    assert_same(both(buffers, lambda b: b[:]), pytree([0, 9, 20, 21]))


def test_conditional_updates_skip_overwritten_and_older_rows_also_after_a_resume(tmp_path):
    def tracking(storage):
        return ReplayBuffer(storage=storage, writer=RoundRobinWriter(track_generations=True))

    buffers = [tracking(Storage(6, path=tmp_path)), tracking(LazyTensorStorage(6))]
    both(buffers, lambda b: b.extend(steps(range(4, 10))))
    buffers[0].storage.close()
    buffers[0], index = tracking(Storage(6, path=tmp_path)), torch.tensor([0, 1, 5])
    for buffer in buffers:
        generation = buffer.writer.generations_of(index)
        buffer.add(steps(10))
        result = buffer.update_if_present(
            index=index,
            generation=generation,
            patch={("next", "reward"): torch.tensor([50.0, 51, 55])},
            version_key="action",
            version=7,
        )
        assert result.updated.tolist() == [False, True, False]
    assert both(buffers, lambda b: b[:])["next", "reward"][1] == 51


@pytest.mark.parametrize("way", ["state_dict", "dumps", "deepcopy", "pickle"])
def test_saved_buffers_come_back_with_rows_cursor_and_priorities(way, tmp_path):
    original = prioritized(Storage(10, path=tmp_path / "original"))
    for n in (range(7), range(7, 13)):
        original.extend(steps(n))
    original.update_priority(torch.arange(10), torch.arange(10.0) + 1)
    loaded = prioritized(Storage(10, path=tmp_path / "loaded"))
    if way == "state_dict":
        loaded.extend(steps([50]))
        torch.save(original.storage.state_dict(), file := io.BytesIO())
        state = {"_storage": torch.load(io.BytesIO(file.getvalue()), weights_only=True)}
        loaded.load_state_dict(original.state_dict() | state)
    elif way == "dumps":
        for _ in range(2):
            original.dumps(tmp_path / "dump")
            loaded = prioritized(Storage(10))
            loaded.loads(tmp_path / "dump")
    else:
        loaded = copy.deepcopy(original) if way == "deepcopy" else pickle.loads(pickle.dumps(original))
    for call in (lambda b: b.sample(20), lambda b: b.extend(steps([20, 21])), lambda b: b[:]):
        both([loaded, original], call)
    loaded.empty()
    assert len(original) == 10


def test_a_killed_buffer_resumes_with_its_cursor_and_committed_priorities(tmp_path):
    script = """
import os, sys, torch, torchrl_trees
from torchrl.data import PrioritizedReplayBuffer
from mmreplay.compat.torchrl import Storage
torchrl_trees.supply()
buffer = PrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=Storage(8, path=sys.argv[1]))
buffer.extend(torch.arange(8))
buffer.update_priority(torch.arange(8), 9 - torch.arange(8.0))
buffer.storage.flush()
buffer.extend(torch.arange(8, 11))
os.kill(os.getpid(), 9)
"""
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parent)
    assert child.returncode == -signal.SIGKILL
    for options, message in (({"max_size": 9}, "max_size is 8"), ({"max_size": 8, "ndim": 2}, "ndim is 1")):
        with pytest.raises(mmreplay.SchemaError, match=message):
            Storage(path=tmp_path, **options)
    buffer = CASES["prioritized pytree"][0](Storage(8, path=tmp_path))
    assert (buffer[:].tolist(), buffer.write_count) == ([8, 9, 10, 3, 4, 5, 6, 7], 11)
    assert buffer.add(torch.tensor(11)) == 3
    _, info = buffer.sample(200, return_info=True)
    priorities = torch.tensor([9.0, 9, 9, 9, 5, 4, 3, 2])
    torch.testing.assert_close(info["priority_weight"], (priorities[info["index"]] / 2) ** -0.35)


def test_atari_steps_make_an_ordinary_store_with_whole_episodes(atari_play, tmp_path):
    columns = (torch.from_numpy(np.array(column)) for column in zip(*atari_play[2][:300], strict=True))
    obs, action, reward, after, terminated, truncated = columns
    flags = {"terminated": terminated[:, None], "truncated": truncated[:, None]}
    data = {"pixels": obs, "action": action, "next": {"pixels": after, "reward": reward[:, None], **flags}}
    buffer = TensorDictReplayBuffer(storage=Storage(300, path=tmp_path))
    buffer.extend(TensorDict(data, [300]))
    batch = buffer.sample(32)
    assert torch.equal(batch["next", "pixels"], after[batch["index"]])
    buffer.storage.close()
    with mmreplay.open(tmp_path) as store:
        stored = store.get(store.ids())
        assert np.array_equal(stored["obs"], obs) and np.array_equal(stored["reward"], reward)
        assert np.array_equal(stored["truncated"], truncated) and len(store.episodes) == 2


def test_closing_saves_priorities_for_the_next_buffer(tmp_path):
    buffers = [prioritized(Storage(6, path=tmp_path)), prioritized(LazyTensorStorage(6))]
    for buffer in buffers:
        buffer.extend(steps(range(4)))
        buffer.update_priority(torch.arange(4), torch.tensor([50.0, 2, 3, 4]))
        buffer.update_priority(0, 0.25)
    buffers[0].storage.close()
    buffers[0] = prioritized(Storage(6, path=tmp_path))
    both(buffers, lambda b: b.add(steps(4)))
    ours, theirs = (buffer.sampler._sum_tree[torch.arange(5)] for buffer in buffers)
    torch.testing.assert_close(ours, theirs)


def test_priorities_are_copied_to_the_store_as_time_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.compat.torchrl._priorities._SECONDS", 0)
    buffer = prioritized(Storage(3, path=tmp_path))
    buffer.extend(steps(range(3)))
    buffer.update_priority(torch.arange(3), torch.tensor([7.0, 2, 3]))
    buffer.add(steps(3))
    assert np.allclose(buffer.storage._table.ring.buffer.priorities([1, 2, 3]), [2, 3, 7])


def test_a_writer_that_picks_its_own_slots_is_refused_once_it_overwrites():
    buffer = TensorDictReplayBuffer(storage=Storage(3), writer=TensorDictMaxValueWriter(rank_key="action"))
    for n in (5, 1, 4):
        buffer.add(steps(n))
    with pytest.raises(PermissionError, match="only appends"):
        buffer.add(steps(9))
    assert buffer[:]["action"].tolist() == [5, 1, 4]


@pytest.mark.parametrize("damage", ["chunk is missing", "bit is flipped", "writer is missing"])
def test_a_failed_load_changes_neither_the_rows_nor_the_cursor(tmp_path, damage):
    buffer = plain(Storage(50, path=tmp_path / "s"))
    buffer.extend(steps(range(5)))
    buffer.dumps(tmp_path / "dump")
    buffer.extend(steps(range(5, 20)))
    chunk = next(path for path in (tmp_path / "dump").rglob("c.0*") if path.parent.name.startswith("reward"))
    if damage == "bit is flipped":
        chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    else:
        (chunk if damage == "chunk is missing" else tmp_path / "dump" / "writer" / "metadata.json").unlink()
    with pytest.raises(OSError):
        buffer.loads(tmp_path / "dump")
    assert buffer.add(steps(20)) == 20
    assert_same(buffer[:], steps(range(21)).to("cpu"))


@pytest.mark.parametrize("part", ["transform.t", "rng_state/rng_state.memmap", "_transforms", "_rng"])
def test_a_load_fails_before_the_rows_change_if_the_buffers_own_state_is_damaged(tmp_path, part):
    transform = ObservationNorm(torch.zeros(2), torch.ones(2), in_keys=["observation"])
    buffer = TensorDictReplayBuffer(storage=Storage(50), transform=transform, generator=torch.Generator())
    buffer.extend(steps(range(5)))
    buffer.dumps(tmp_path)
    state = buffer.state_dict()
    buffer.loads(tmp_path), buffer.load_state_dict(state)
    buffer.extend(steps(range(5, 20)))
    if part in state:
        state[part] = {"stray": 1} if part == "_transforms" else (torch.zeros(3, dtype=torch.uint8), "cpu")
    else:
        (tmp_path / part).write_bytes(bytes((tmp_path / part).stat().st_size))
    with pytest.raises((RuntimeError, pickle.UnpicklingError, KeyError)):
        buffer.load_state_dict(state) if part in state else buffer.loads(tmp_path)
    assert (len(buffer), buffer.add(steps(20))) == (20, 20)


def test_hindsight_takes_no_goal_from_beyond_a_resume(tmp_path):
    for first in (0, 4):
        n = torch.arange(first, first + 4.0)[:, None]
        after = {"done": n < 0, "reward": 0 * n}
        buffer = HERReplayBuffer(
            storage=Storage(20, path=tmp_path),
            reward_fn=lambda rows: rows["next", "reward"],
            her_ratio=1.0,
            strategy="final",
        )
        buffer.extend(TensorDict({"achieved_goal": n, "desired_goal": -n, "next": after}, [4]))
        batch = buffer.sample(100)
        assert torch.equal(batch["desired_goal"], batch["achieved_goal"] // 4 * 4 + 3)
        buffer.storage.close()
    assert batch["desired_goal"].unique().tolist() == [3, 7]


def test_no_slice_crosses_a_kill(tmp_path):
    script = """
import os, sys, torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer
from mmreplay.compat.torchrl import Storage

def rows(first, shape):
    n = torch.arange(first, first + 4).expand(shape)
    return TensorDict({"n": n, "episode": 0 * n, "next": {"done": (n < 0)[..., None]}}, shape)

def buffer_at(folder, shape, **options):
    storage = Storage(40, ndim=len(shape), path=f"{folder}/{len(shape)}")
    return TensorDictReplayBuffer(storage=storage, **options)

if __name__ == "__main__":
    for shape in (4,), (2, 4):
        (buffer := buffer_at(sys.argv[1], shape)).extend(rows(0, shape))
    os.kill(os.getpid(), 9)
"""
    (tmp_path / "victim.py").write_text(script)
    assert subprocess.run([sys.executable, tmp_path / "victim.py", tmp_path]).returncode == -signal.SIGKILL
    victim = runpy.run_path(tmp_path / "victim.py")
    for shape in (4,), (2, 4):
        buffer = victim["buffer_at"](tmp_path, shape)
        buffer.extend(victim["rows"](4, shape))
        buffer.storage.close()
        for key in ({"traj_key": "episode"}, {"end_key": ("next", "done")}):
            torch.manual_seed(0)
            buffer = victim["buffer_at"](tmp_path, shape, sampler=SliceSampler(slice_len=3, **key))
            assert set(buffer.sample(300)["n"][::3].tolist()) == {0, 1, 4, 5}
