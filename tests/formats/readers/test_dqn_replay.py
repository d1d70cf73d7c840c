"""DQN Replay files, written by a small model of Dopamine's ring and logger."""

import gzip
import pickle
import tracemalloc

import numpy as np
import pytest

import mmreplay
from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.containers.pickled_set import integers
from mmreplay.formats.readers import dqn_replay


def save(file, array):
    with gzip.open(file, "wb", compresslevel=1) as stream:
        np.save(stream, array)


class Ring:
    """`steps` has what an importer should give, with each step's row number in the run."""

    def __init__(self, folder, capacity, *, stack=4, shape=(3, 2), logs=False, marks_ends=False):
        folder.mkdir()
        self.folder, self.capacity, self.stack, self.logs, self.marks_ends = (
            folder,
            capacity,
            stack,
            logs,
            marks_ends,
        )
        self.arrays = {
            "observation": np.full((capacity, *shape), 255, np.uint8),
            "action": np.full(capacity, 99, np.int32),
            "reward": np.full(capacity, 99, np.float32),
            "terminal": np.ones(capacity, np.uint8),
        }
        self.added, self.ends, self.steps, self.frames, self.saved = 0, set(), [], [], []

    def write(self, *values):
        self.ends.discard(self.added % self.capacity)
        for array, value in zip(self.arrays.values(), values, strict=True):
            array[self.added % self.capacity] = value
        self.added += 1

    def add(self, frame, action, reward, terminal, truncated=False):
        if not self.frames:
            for _ in range(self.stack - 1):
                self.frames.append(np.zeros_like(frame))
                self.write(0, 0, 0, 0)
        self.frames.append(frame)
        self.steps.append(
            (self.added, np.stack(self.frames[-self.stack :]), action, reward, terminal, truncated)
        )
        self.write(frame, action, reward, terminal)
        if terminal or truncated:
            self.frames = []
            self.ends.add(np.int64((self.added - 1) % self.capacity))
        if self.logs and self.added % self.capacity == self.capacity - 1:
            self.checkpoint()

    def play(self, count, rng):
        for _ in range(count):
            frame = rng.integers(1, 255, self.arrays["observation"].shape[1:], np.uint8)
            ending = rng.integers(8)
            self.add(
                frame, rng.integers(18), rng.integers(-1, 2), ending == 0, ending == 1 and self.marks_ends
            )

    def checkpoint(self, closing=False):
        number = len(self.saved)
        for key, array in self.arrays.items():
            save(self.folder / f"$store$_{key}_ckpt.{number}.gz", array)
        count = self.added % self.capacity if closing else self.added
        save(self.folder / f"add_count_ckpt.{number}.gz", np.array(count))
        if self.marks_ends:
            file = self.folder / f"episode_end_indices_ckpt.{number}.gz"
            file.write_bytes(gzip.compress(pickle.dumps(self.ends)))
        self.saved.append(range(max(0, self.added - self.capacity), self.added))

    def check(self, buffer, rows):
        """The store has just the steps in those rows of the run, with zeros for frames in other rows."""
        steps = [step for step in self.steps if step[0] in rows]
        numbers, obs, action, reward, terminated, truncated = map(np.array, zip(*steps, strict=True))
        for age in range(1, self.stack):
            obs[[not all(n - back in rows for back in range(age + 1)) for n in numbers], -1 - age] = 0
        goes_on = ~(terminated | truncated) & np.array([number + 1 in rows for number in numbers])
        next_obs = np.roll(obs, -1, 0)
        next_obs[~goes_on] = 0
        expected = dict(obs=obs, action=action, reward=reward, terminated=terminated, truncated=truncated)
        expected |= dict(next_obs=next_obs, has_next_obs=goes_on, episode=np.cumsum(~goes_on) - ~goes_on)
        batch = buffer.get(buffer.ids(), fields=tuple(expected))
        for key, values in expected.items():
            np.testing.assert_array_equal(batch[key], values, key)
        assert (batch["action"].dtype, batch["reward"].dtype) == (np.int32, np.float32)
        starts = numbers[np.append(True, ~goes_on[:-1])]
        stepped = {step[0] for step in self.steps if not (step[4] or step[5])}
        for episode, start in zip(buffer.episodes, starts, strict=True):
            if start - 1 in stepped:
                assert episode.info == {"has_start": False}
            elif start - 1 in rows:
                assert not episode.info


@pytest.fixture
def load(imported):
    return lambda source, **options: imported(source, format="dqn-replay", **options)


@pytest.fixture
def logged(tmp_path):
    """Three files of the logger, in the middle of one episode."""
    ring = Ring(tmp_path / "replay_logs", 20, logs=True)
    for step in range(60):
        ring.add(np.full((3, 2), step + 1, np.uint8), step, 0, False)
    return ring


def test_real_frames_come_back_as_zero_padded_stacks(tmp_path, load, atari_play):
    ring = Ring(tmp_path / "replay_logs", 200, shape=(84, 84), logs=True)
    for obs, action, reward, _, terminated, truncated in atari_play[2]:
        ring.add(obs[-1], action, reward, terminated or truncated)
    ring.checkpoint(closing=True)
    assert dqn_replay.matches(tmp_path)
    report, buffer = load(tmp_path)
    assert report["steps"] == 600 and all("never draws 1 of" in note for note in report["notes"])
    assert buffer.observation_space.shape == (4, 84, 84)
    ring.check(buffer, range(ring.added))


@pytest.mark.parametrize("seed", range(24))
def test_any_run_gives_each_saved_step_once_and_in_order(tmp_path, load, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(reading, "PIECE_BYTES", 64 * int(rng.choice([1, 2, 7, 1000])))
    stack, logs = int(rng.choice([1, 2, 4, 4])), seed % 2
    ring = Ring(tmp_path / "run", 30, stack=stack, logs=logs, marks_ends=seed % 3 == 0)
    for _ in range(12):  # beyond 10, the order of names is not that of numbers
        ring.play(rng.integers(1, 40), rng)
        if not logs:
            ring.checkpoint()
    rows = {row for saved in ring.saved for row in saved}
    if logs and ring.added - ring.saved[-1].stop < ring.capacity:
        rows.update(range(ring.saved[-1].stop, ring.added))
        ring.checkpoint(closing=True)
    ring.check(load(ring.folder, stack_size=stack)[1], rows)


def test_one_file_imports_alone_from_its_oldest_row(logged, load):
    report, buffer = load(logged.folder / "$store$_observation_ckpt.1.gz")
    logged.check(buffer, range(19, 39))
    assert "start is missing" in report["notes"][0]


def test_the_closing_file_alone_gives_no_leftovers(logged, load):
    logged.checkpoint(closing=True)
    logged.check(load(logged.folder / "add_count_ckpt.3.gz")[1], range(60, 63))


def test_a_closing_file_with_nothing_new_repeats_nothing(tmp_path, load):
    ring = Ring(tmp_path / "run", 20, logs=True)
    for step in range(36):
        ring.add(np.ones((3, 2), np.uint8), step, 0, False)
    ring.checkpoint(closing=True)
    ring.check(load(ring.folder)[1], range(39))


@pytest.mark.parametrize("number, rows", [(1, [*range(19), *range(39, 63)]), (2, [*range(39), 60, 61, 62])])
def test_a_missing_checkpoint_cuts_the_episode(logged, load, number, rows):
    logged.checkpoint(closing=True)
    for file in logged.folder.glob(f"*.{number}.gz"):
        file.unlink()
    report, buffer = load(logged.folder)
    logged.check(buffer, rows)
    assert f"between checkpoints {number - 1} and {number + 1}" in report["notes"][0]


def test_black_frames_are_no_padding(tmp_path, load):
    ring = Ring(tmp_path / "run", 40)
    for step in range(12):
        ring.add(np.zeros((3, 2), np.uint8), 0, 0, step % 5 == 4)
    ring.checkpoint()
    ring.check(load(ring.folder)[1], range(40)[: ring.added])


def test_a_wrong_stack_size_is_named(logged, load):
    with pytest.raises(DatasetError, match="--stack-size"):
        load(logged.folder, stack_size=5)
    assert "--stack-size" in load(logged.folder, stack_size=3)[0]["notes"][0]


def test_checkpoints_of_different_runs_are_refused(tmp_path, load):
    ring = Ring(tmp_path / "run", 100)
    for _ in range(2):
        ring.play(8, np.random.default_rng(0))
        ring.checkpoint()
        ring.arrays["action"][3] += 1
    with pytest.raises(DatasetError, match="not of one run"):
        load(ring.folder)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("damage", ["checksum", "short", "missing", "rows"])
def test_damage_is_an_error_that_names_the_file(logged, load, number, damage):
    logged.checkpoint(closing=True)
    file = logged.folder / f"$store$_observation_ckpt.{number}.gz"
    data = bytearray(file.read_bytes())
    data[-6] ^= 1
    file.write_bytes(data if damage == "checksum" else data[:-6])
    if damage == "missing":
        file.unlink()
    if damage == "rows":
        save(file, logged.arrays["observation"][1:])
    with pytest.raises(DatasetError, match=rf"observation_ckpt\.{number}\.gz"):
        load(logged.folder)


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("kind", [int, np.int32, np.int64])
@pytest.mark.parametrize("members", [[], [3], [0, 1, 3, 300, 70_000], range(2_500)])
def test_episode_ends_are_read_as_pickle_would(protocol, kind, members):
    assert sorted(integers(pickle.dumps(set(map(kind, members)), protocol), "ends")) == list(members)


def test_episode_ends_are_never_unpickled(logged, load, tmp_path):
    class Maker:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    (logged.folder / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(pickle.dumps({Maker()})))
    with pytest.raises(DatasetError, match="never unpickled"):
        load(logged.folder)
    assert not (tmp_path / "made").exists()


def test_a_ring_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1 << 20)
    ring = Ring(tmp_path / "run", 6_000, shape=(84, 84))
    ring.arrays["terminal"][:], ring.added = 0, 9_000
    ring.checkpoint()
    with dqn_replay.read(ring.folder) as source:
        tracemalloc.start()
        count = sum(map(len, source.steps))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert count == 6_000
    assert peak < ring.arrays["observation"].nbytes / 5


def test_a_stack_size_of_zero_is_refused(logged, load):
    with pytest.raises(mmreplay.SchemaError, match="stack_size"):
        load(logged.folder, stack_size=0)


def test_actions_are_discrete_whatever_the_unused_slots_hold(tmp_path, imported):
    ring = Ring(tmp_path / "run", 20)
    for action in (2, 5, 0):
        ring.add(np.ones((3, 2), np.uint8), action, 1, False)
    ring.checkpoint()
    report, buffer = imported(ring.folder)
    assert buffer.action_space == reading.discrete(6, np.dtype(np.int32))
    assert buffer.get(buffer.ids())["action"].tolist() == [2, 5, 0]
    assert "never draws 1 of the rewards" in report["notes"][0]
