"""Fast paths beside their slow twins, where the public API cannot show the difference."""

import threading

import google_crc32c
import numba
import numpy as np
import pytest
from gymnasium import spaces
from numcodecs import lz4

import mmreplay
from mmreplay.kernels import checksums
from mmreplay.kernels.adding import casts
from mmreplay.kernels.addresses import address
from mmreplay.kernels.blocks import lz4_frames
from mmreplay.kernels.priorities.tree import SumTree, largest_priority
from mmreplay.layout.rows import HAS_NEXT_OBS, IS_LAST, TERMINATED, TRUNCATED


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 1000, 1023, 1024, 1029, 1039, 2047, 2048, 65_537])
def test_the_checksum_is_crc32c(size):
    data = np.random.default_rng(size).bytes(size)
    assert checksums.checksum(data) == google_crc32c.value(data)
    assert checksums.checksum(data[5:], checksums.checksum(data[:5])) == google_crc32c.value(data)


def test_the_checksum_needs_no_special_instruction(run_python, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = "from mmreplay.kernels.checksums import checksum; print(checksum(b'123456789' * {}))"
    assert int(run_python(program.format(1))) == 0xE3069283
    assert int(run_python(program.format(301))) == google_crc32c.value(b"123456789" * 301)  # fills the lanes


@pytest.mark.parametrize("alpha", [0.0, 0.3, 0.6, 1.0, 16.0])
def test_masses_agree_with_numpy(alpha):
    values = np.append(10.0 ** np.random.default_rng(0).uniform(-12, 16, 1022), [0, largest_priority(alpha)])
    tree, totals = SumTree(1, 8, alpha, 1.0), []
    tree.bounds[0] = 0, 1
    for tree.leaves[0] in -values:
        tree.sum_all()
        totals.append(tree.total)
    np.testing.assert_allclose(totals, (values + 1e-6) ** alpha, rtol=3e-13)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8"])
def test_rewards_of_every_dtype_are_summed(make, dtype):
    rewards = np.array([0, 1, 3, 100, 6e-8 if dtype[0] == "f" else 7, -5 if dtype[0] != "u" else 5], dtype)
    if dtype[0] != "f":
        rewards[0] = np.iinfo(dtype).max
    buffer = make(reward_space=spaces.Box(0, 1, (), dtype))
    steps, no = np.arange(6), np.zeros(6, bool)
    buffer.extend(steps, steps % 4, rewards, steps + 1, no, no)
    summed = buffer.get(steps, n_step=2, gamma=0.5)["reward"]
    expected = rewards.astype(float) + 0.5 * np.append(rewards[1:].astype(float), 0)
    np.testing.assert_array_equal(summed, expected.astype(dtype if dtype[0] == "f" else float))


def test_float16_returns_round_as_numpy_does(make):
    rng = np.random.default_rng(0)
    rewards = rng.integers(0, 1 << 16, (20_000, 2), np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        rewards[1::2] = rewards[::2] * rng.choice(np.float16([1, 2**-10, -(2**-11), 0.3]), (10_000, 2))
    buffer = make(reward_space=spaces.Box(0, 1, (2,), np.float16))
    steps, no = np.arange(len(rewards)), np.zeros(len(rewards), bool)
    buffer.extend(steps % 7, steps % 4, rewards, (steps + 1) % 7, no, no)
    with np.errstate(all="ignore"):
        expected = (rewards[:-1].astype(float) + 0.5 * rewards[1:].astype(float)).astype(np.float16)
    np.testing.assert_array_equal(buffer.get(steps[:-1], n_step=2, gamma=0.5)["reward"], expected)


@pytest.mark.filterwarnings("ignore:episodes keep starting")
@pytest.mark.parametrize(("streams", "skipped"), [(1, 0), (7, 0), (7, 0.1)])
@pytest.mark.parametrize("unknown", [0, 0.002, 0.3])
def test_draws_on_trust_are_those_that_are_checked_first(tmp_path, monkeypatch, streams, skipped, unknown):
    monkeypatch.setattr("mmreplay.system.threads.usable_cores", lambda: 3)
    monkeypatch.setattr("mmreplay.kernels.reading.gatherer._BYTES_A_THREAD", 4096)
    rng, space = np.random.default_rng(0), spaces.Dict({str(key): spaces.Discrete(9999) for key in range(20)})
    with mmreplay.create(tmp_path, space, None, capacity=2000) as buffer:
        for time in range(3000 // streams):
            obs, next_obs = (dict.fromkeys(space, np.full(streams, time + shift)) for shift in (0, 1))
            ended, is_known, mask = rng.random((3, streams)) > [[0.97], [unknown], [skipped]]
            step = obs, None, rng.random(streams), next_obs, ended, np.zeros(streams, bool)
            buffer.add_vector(*step, has_next_obs=is_known, mask=mask, priority=rng.random(streams))

        def batches():
            return [
                source.sample(size, n_step=n_step, gamma=0.9, prioritized=by, rng=np.random.default_rng(size))
                for source in (buffer, buffer.select(newest=700))
                for size in (1, 2, 90, 600)
                for n_step in (1, 3, 40, 300)
                for by in (False, True)
            ]

        trusted = batches()
        monkeypatch.setattr("mmreplay.sampling.reader._MOST_TRUSTED_BYTES", -1)
        np.testing.assert_equal(trusted, batches())


def test_batches_do_not_depend_on_how_many_files_stay_mapped(make, fill, tiny_files, monkeypatch):
    buffer = make()
    fill(buffer, 4000, 10)
    expected = buffer.sample(500, n_step=3, gamma=0.5, rng=np.random.default_rng(0))
    monkeypatch.setattr("mmreplay.storage.reading.mapper.MOST_MAPS", 0)
    monkeypatch.setattr("mmreplay.storage.reading.mapper.FEWEST_MAPS", 40)
    with mmreplay.open(buffer.path) as reader:
        np.testing.assert_equal(
            reader.sample(500, n_step=3, gamma=0.5, rng=np.random.default_rng(0)), expected
        )
        assert len(reader._reader.view.mapper.table.held) < 600


@numba.njit
def encode_frames(source, size, frame_bytes, target, most, scratch):
    return lz4_frames.encode_frames(source, size, frame_bytes, target, most, scratch)


def encoded(block, frame_bytes, most):
    target, scratch = np.full(most + 64, 0xAA, np.uint8), np.empty(lz4_frames.SCRATCH_BYTES, np.uint8)
    size = encode_frames(address(block), block.size, frame_bytes, address(target), most, address(scratch))
    assert (target[most:] == 0xAA).all()
    return target[:size].tobytes()


def test_liblz4_decodes_what_our_encoder_writes():
    rng = np.random.default_rng(0)
    for _ in range(300):
        frame_bytes, frames = int(rng.integers(1, 8193)), int(rng.integers(1, 9))
        runs = rng.integers(0, rng.choice([2, 256]), frame_bytes, np.uint8).repeat(rng.choice([1, 5, 600]))
        block = np.tile(runs[:frame_bytes], frames)
        block[rng.random(block.size) < rng.choice([0, 0.001, 0.2])] += 1
        packed = encoded(block, frame_bytes, 2 * block.size + 16)
        assert lz4.decompress(block.size.to_bytes(4, "little") + packed) == block.tobytes()
        assert encoded(block, frame_bytes, len(packed) - 1) == b""


def test_our_encoder_beats_liblz4_on_atari(make, atari_play, disk_bytes):
    *both_spaces, steps = atari_play
    buffer = make(*both_spaces, capacity=4096)
    for step in steps:
        buffer.add(*step)
    buffer.close()
    frames = np.array([step[3][-1] for step in steps]).reshape(-1, 8 * 84 * 84)
    assert disk_bytes(buffer.path / "0" / "obs") < 0.95 * sum(len(lz4.compress(block)) for block in frames)


@pytest.mark.parametrize("compression", ["lz4", "zstd", "none"])
def test_helpers_and_cold_reads_give_the_same_batches(make, atari_play, monkeypatch, compression):
    *both_spaces, steps = atari_play
    buffer = make(*both_spaces, capacity=1000, compression=compression)
    for step in steps:
        buffer.add(*step)
    buffer.close()
    monkeypatch.setattr("mmreplay.system.threads.usable_cores", lambda: 4)
    monkeypatch.setattr("mmreplay.sampling.warmth.Warmth.count_batch", lambda self, rows: None)
    monkeypatch.setattr(
        "mmreplay.kernels.reading.gatherer._HUGE_BYTES", 1 << 20 if compression != "zstd" else 1 << 30
    )
    for is_cold in [True, False] * 5:
        with mmreplay.open(buffer.path) as reader:  # nothing is mapped yet, so helpers meet faults too
            reader._reader.view.set_cold(is_cold)
            for _ in range(4):
                batch = reader.sample(128)
                assert np.array_equal(batch["obs"], [steps[i][0] for i in batch["id"]])
                assert np.array_equal(batch["next_obs"], [steps[i][3] for i in batch["id"]])
            assert len(reader._reader.gatherer._helpers) == 3
    assert "mmreplay-gather" not in [thread.name for thread in threading.enumerate()]


def test_ending_flags_match_numpy_whatever_byte_stands_for_true():
    terminated, truncated = np.random.default_rng(0).choice(np.uint8([0, 0, 1, 2]), (2, 50))
    flags = casts.ending_flags(terminated.view(bool), truncated.view(bool), HAS_NEXT_OBS)
    expected = (
        HAS_NEXT_OBS
        | (terminated > 0) * TERMINATED
        | (truncated > 0) * TRUNCATED
        | ((terminated | truncated) > 0) * IS_LAST
    )
    np.testing.assert_array_equal(flags, expected)


def test_narrowing_rounds_as_numpy_does_and_leaves_odd_values_to_it():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 25)) * 10.0 ** rng.integers(-50, 37, (40, 25))
    assert casts.narrowed(values).tobytes() == values.astype(np.float32).tobytes()
    for odd in (np.nan, np.inf, -1e39):
        assert casts.narrowed(np.array([1.0, odd])) is None


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(1, None, 3)], ids=str)
def test_rows_that_overlap_or_lie_apart_are_stored_as_their_copies_are(make, rows):
    frames = np.random.default_rng(0).integers(0, 256, (40, 16, 16), np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)
    obs, next_obs = stacks[:-1][rows], stacks[1:][rows]
    actions, flags = np.broadcast_to(np.float32([1, 2]), (len(obs), 2)), np.zeros(len(obs), bool)
    buffer = make(spaces.Box(0, 255, (4, 16, 16), np.uint8), spaces.Box(0, 9, (2,)), reward_space=None)
    buffer._engine.options.checks_loop = False
    batch = buffer.get(buffer.extend(obs, actions, None, next_obs, flags, flags))
    for key, expected in {"obs": obs, "next_obs": next_obs, "action": actions}.items():
        np.testing.assert_array_equal(batch[key], expected)


@pytest.mark.parametrize(
    ("compression", "noisy_rows", "is_smaller"), [("auto", 2, True), ("auto", 16, False), ("lz4", 16, True)]
)
def test_auto_compresses_only_frames_that_shrink_much(make, disk_bytes, compression, noisy_rows, is_smaller):
    frames, no = np.zeros((801, 32, 128), np.uint8), np.zeros(800, bool)
    frames[:, :noisy_rows] = np.random.default_rng(0).integers(256, size=(801, noisy_rows, 128))
    buffer = make(spaces.Box(0, 255, (32, 128), np.uint8), None, compression=compression)
    ids = buffer.extend(frames[:-1], None, no, frames[1:], no, no)
    buffer.close()
    assert (disk_bytes(buffer.path / "0" / "obs") < 0.6 * frames.nbytes) == is_smaller
    with mmreplay.open(buffer.path) as reader:
        np.testing.assert_array_equal(reader.get(ids[::-1])["next_obs"], frames[:0:-1])
    mmreplay.compact(buffer.path)
    assert disk_bytes(buffer.path / "0" / "obs") < 0.6 * frames.nbytes
