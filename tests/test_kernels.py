"""Fast paths beside their slow twins, where the public API cannot show the difference."""

import google_crc32c
import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.sampling import priorities
from mmreplay.sampling.tree import SumTree, largest_priority
from mmreplay.storage import checksums, codecs


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 1000, 65_537])
def test_the_checksum_is_crc32c(size):
    data = np.random.default_rng(size).bytes(size)
    assert checksums.checksum(data) == google_crc32c.value(data)
    assert checksums.checksum(data[5:], checksums.checksum(data[:5])) == google_crc32c.value(data)


def test_the_checksum_needs_no_special_instruction(run_python, monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = "from mmreplay.storage.checksums import checksum; print(checksum(b'123456789'))"
    assert int(run_python(program)) == 0xE3069283


@pytest.mark.parametrize("alpha", [0.0, 0.3, 0.6, 1.0, 16.0])
def test_masses_agree_with_numpy(alpha):
    values = np.append(10.0 ** np.random.default_rng(0).uniform(-12, 16, 1022), [0, largest_priority(alpha)])
    tree = SumTree(1, 1024, alpha, 1.0)
    tree.leaves[:] = -values
    np.testing.assert_allclose(priorities.masses(tree, np.arange(1024)), (values + 1e-6) ** alpha, rtol=3e-13)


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


@pytest.fixture
def without_exported_codecs(monkeypatch):
    def switch(is_on):
        monkeypatch.undo()
        if is_on:
            monkeypatch.setattr(codecs, "_exported", lambda module, name: None)
        codecs._function.cache_clear()

    yield switch
    switch(False)


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
@pytest.mark.parametrize("writes_slowly", [False, True])
def test_the_fallback_codecs_agree(tmp_path, atari_play, without_exported_codecs, compression, writes_slowly):
    *both_spaces, steps = atari_play
    without_exported_codecs(writes_slowly)
    with mmreplay.create(tmp_path / "store", *both_spaces, compression=compression) as buffer:
        for step in steps[:100]:
            buffer.add(*step)
    without_exported_codecs(not writes_slowly)
    with mmreplay.open(tmp_path / "store") as buffer:
        batch = buffer.get(np.arange(100))
    np.testing.assert_array_equal(batch["obs"], [step[0] for step in steps[:100]])
    np.testing.assert_array_equal(batch["next_obs"], [step[3] for step in steps[:100]])
    assert mmreplay.verify(tmp_path / "store")["ok"]


def test_batches_do_not_depend_on_how_many_files_stay_mapped(make, fill, tiny_files, monkeypatch):
    buffer = make()
    fill(buffer, 4000, 10)
    expected = buffer.sample(500, n_step=3, gamma=0.5, rng=np.random.default_rng(0))
    monkeypatch.setattr("mmreplay.storage.view.MOST_MAPS", 0)
    monkeypatch.setattr("mmreplay.storage.view.FEWEST_MAPS", 40)
    with mmreplay.open(buffer.path) as reader:
        np.testing.assert_equal(
            reader.sample(500, n_step=3, gamma=0.5, rng=np.random.default_rng(0)), expected
        )
        assert len(reader._reader.view.table.held) < 600
