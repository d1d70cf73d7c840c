"""After `delete`, `compact` frees the space, and leaves no value that nothing needs in any file."""

import numpy as np
import pytest
import zarr
from changing import assert_sound, state_at
from gymnasium.spaces import Box, Dict, Text

import mmreplay

pytestmark = pytest.mark.usefixtures("no_syncs")
STEPS, EPISODE_LENGTH = 40, 10
NOISE = np.random.default_rng(0).integers(
    1, 127, (6, 2 * STEPS, 256), np.uint8
)  # each row is found only once
FRAMES, VECTORS, ACTIONS, PICTURES, UPDATES, REWARDS = NOISE
SPACE = {"camera": Box(0, 255, (3, 16, 16), np.uint8), "joints": Box(0, 255, (16,), np.uint8)}
EXTRAS = {"picture": Box(0, 255, (16, 16), np.uint8), "note": Text(20)}


def places(id):
    """The frames that a step needs, for its obs and its next_obs."""
    start = id + 3 * (id // EPISODE_LENGTH)
    return range(start, start + 4)


def build(path, compression):
    options = {
        "extras": EXTRAS,
        "reward_space": Box(-np.inf, np.inf, (), np.float64),
        "compression": compression,
    }
    buffer = mmreplay.create(path, Dict(SPACE), SPACE["joints"], flush_seconds=None, **options)
    for id in range(STEPS):
        frames, at = FRAMES[places(id)].reshape(4, 16, 16), places(id)[2]
        obs, next_obs = ({"camera": frames[k : k + 3], "joints": VECTORS[at + k, :16]} for k in (0, 1))
        extras = {"picture": PICTURES[id].reshape(16, 16), "note": f"secret {id:02} of a step"}
        reward, is_last = REWARDS[id, :8].view(np.float64)[0], (id + 1) % EPISODE_LENGTH == 0
        buffer.add(obs, ACTIONS[id, :16], reward, next_obs, is_last, False, extras=extras)
    for episode in buffer.episodes:
        buffer.set_episode_info(episode.id, {"who": f"secret of episode {episode.id}"})
    return buffer


def traces(ids):
    """Byte strings that only these steps need."""
    found = set()
    for id in ids:
        found |= {FRAMES[at, :16].tobytes() for at in places(id)}
        found |= {VECTORS[at, :16].tobytes() for at in places(id)[2:]}
        found |= {rows[id, :16].tobytes() for rows in (ACTIONS, PICTURES, UPDATES)}
        found |= {REWARDS[id, :8].tobytes(), f"secret {id:02} of".encode()}
        found |= {f"secret of episode {id // EPISODE_LENGTH}".encode()}
    return found


def everything_in(path):
    """The bytes of every file, and of every array once it is decoded."""
    arrays = [member for _, member in zarr.open_group(path, mode="r").members(max_depth=None)]
    decoded = [array[...].tobytes() for array in arrays if isinstance(array, zarr.Array)]
    return b"".join([*decoded, *(file.read_bytes() for file in path.rglob("*") if file.is_file())])


@pytest.mark.parametrize(("compression", "rows"), [("auto", 8), ("none", 8), ("zstd", 64)])
def test_no_value_of_a_deleted_step_is_left_in_any_file(tmp_path, monkeypatch, compression, rows):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", rows)
    doomed = [0, 1, *range(10, 20), 22, 23, 24, 25, 26, 33, 39]
    with build(tmp_path, compression) as buffer:
        buffer.update([1, 12, 23, 30], {"action": UPDATES[[1, 12, 23, 30], :16]})
        buffer.flush()
        buffer.checkpoint("before")
        buffer.delete(doomed)
        secrets = traces(doomed) - traces(buffer.ids())
    expected, saved = state_at(tmp_path), state_at(tmp_path, checkpoint="before")
    everything = everything_in(tmp_path)
    assert sum(secret in everything for secret in secrets) > 100

    mmreplay.compact(tmp_path)
    assert state_at(tmp_path) == expected and state_at(tmp_path, checkpoint="before") == saved
    with mmreplay.open(tmp_path, "a") as buffer:
        buffer.delete_checkpoint("before")
    mmreplay.compact(tmp_path)
    everything = everything_in(tmp_path)
    assert [secret for secret in secrets if secret in everything] == []
    assert_sound(tmp_path)


def test_a_single_deleted_step_is_wiped_though_that_saves_nothing(tmp_path):
    build(tmp_path, "none").close()
    mmreplay.compact(tmp_path)
    with mmreplay.open(tmp_path, "a") as buffer:
        buffer.delete([15])
    mmreplay.compact(tmp_path)
    assert ACTIONS[15, :16].tobytes() not in everything_in(tmp_path)


def test_a_codec_for_all_passes_over_an_image_that_was_added_later(tmp_path):
    with build(tmp_path, "none") as buffer:
        buffer.add_extras({"mask": EXTRAS["picture"]})
        buffer.update([3], {"extras": {"mask": PICTURES[:1].reshape(1, 16, 16)}})
    expected = state_at(tmp_path)
    with pytest.raises(mmreplay.SchemaError, match="only `copy`"):
        mmreplay.compact(tmp_path, {"extras/mask": "zstd"})
    assert mmreplay.compact(tmp_path, "zstd")["compression"] == "zstd"
    assert state_at(tmp_path) == expected


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_it_frees_the_space_of_deleted_steps(tmp_path, monkeypatch, compression):
    def on_disk():
        return sum(file.stat().st_blocks for file in tmp_path.rglob("c.*"))

    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 32)
    image, flags = Box(0, 255, (32, 32), np.uint8), np.arange(640) % 64 == 63
    frames = np.random.default_rng(0).integers(0, 256, (641, 32, 32), np.uint8)
    with mmreplay.create(tmp_path, image, Box(0, 255, (1024,), np.uint8), compression=compression) as buffer:
        buffer.extend(frames[:-1], frames[1:].reshape(640, -1), flags, None, flags, flags)
    before = on_disk()
    with mmreplay.open(tmp_path, "a") as buffer:
        buffer.delete(np.arange(64, 576))
    expected = state_at(tmp_path)
    mmreplay.compact(tmp_path)
    assert on_disk() < 0.45 * before
    assert state_at(tmp_path) == expected
    assert_sound(tmp_path)
