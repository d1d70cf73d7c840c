"""`compression="jpeg"`, and codecs for single fields."""

import io
import json

import numpy as np
import pytest
from footage import pictures
from gymnasium.spaces import Box, Dict, Discrete
from model import assert_same
from numpy.testing import assert_array_equal
from PIL import Image

import mmreplay
from mmreplay.buffer import engine_of
from mmreplay.media import groups, jpeg

FRAMES = pictures(62, height=24, width=32)
NOISE = np.random.default_rng(0).integers(0, 256, (62, 24, 32, 4), np.uint8)


def image(*shape, dtype=np.uint8):
    return Box(0, 255, shape, dtype)


SPACE = Dict(wrist=image(24, 32, 3), depth=image(24, 32, dtype=np.uint16), state=Box(0, 99, (2,)))
EXTRAS = {"goal": image(24, 32, 3), "latent": Box(0, 99, (64,)), "logp": Box(0, 99, ())}


def observation(t):
    return {"wrist": FRAMES[t], "depth": FRAMES[t, ..., 0].astype(np.uint16), "state": np.float32([t, t])}


def record(buffer, times, **options):
    """Episodes of ten steps."""
    for t in times:
        extras = {"goal": FRAMES[t // 10], "latent": np.full(64, t, np.float32), "logp": t}
        extras = {name: extras[name] for name in buffer.extras}
        buffer.add(observation(t), 0, t, observation(t + 1), t % 10 == 9, False, extras=extras, **options)


def codecs(path):
    return {field["name"]: field["compression"] for field in mmreplay.inspect(path)["fields"]}


def everything(path):
    with mmreplay.open(path) as buffer:
        return buffer.get(buffer.ids()) | buffer.get(buffer.ids(), fields=("episode", "t", "stream"))


@pytest.fixture
def encodings(monkeypatch):
    encode, qualities = jpeg.encode, []
    monkeypatch.setattr(
        jpeg, "encode", lambda value, quality: qualities.append(quality) or encode(value, quality)
    )
    return qualities


def test_pictures_are_told_apart_by_their_bytes_and_not_by_a_hash(make, monkeypatch):
    class Colliding(bytes):
        def __hash__(self):
            return 1

    monkeypatch.setattr(groups.Group, "__init__", lambda self, data: setattr(self, "data", Colliding(data)))
    buffer = make(image(8, 8, 3), Discrete(2), compression="jpeg")
    greys = np.broadcast_to(np.uint8(range(0, 248, 8))[:, None, None, None], (31, 8, 8, 3))
    for t in range(10):
        for stream in range(3):
            buffer.add(greys[10 * stream + t], 0, 0, greys[10 * stream + t + 1], False, False, stream=stream)
    batch, expected = buffer.get(buffer.ids()), np.arange(30).reshape(3, 10).T.ravel()
    assert_array_equal(np.round(batch["obs"] / 8), greys[expected] / 8)
    assert_array_equal(np.round(batch["next_obs"] / 8), greys[expected + 1] / 8)
    assert len(buffer.episodes) == 3


def test_a_frame_is_a_jpeg_that_is_encoded_once_and_never_changes(make, encodings):
    buffer = make(SPACE, extras=EXTRAS, compression="jpeg:95")
    record(buffer, range(20))
    assert encodings == [95] * (21 + 2)  # the goal changes once
    live = buffer.get(np.arange(20))
    assert 0 < np.abs(live["obs"]["wrist"].astype(int) - FRAMES[:20]).mean() < 4
    assert_array_equal(live["obs"]["depth"], FRAMES[:20, ..., 0])
    assert_array_equal(live["next_obs"]["wrist"][:-1], live["obs"]["wrist"][1:])
    (packet,) = engine_of(buffer).frames(np.array([7]), ("obs", "wrist"))[0].group.packets
    assert_array_equal(Image.open(io.BytesIO(packet.data)), live["obs"]["wrist"][7])
    assert [len(episode) for episode in buffer.episodes] == [10, 10]
    buffer.close()
    mmreplay.compact(buffer.path)
    with mmreplay.open(buffer.path) as closed:
        assert_same(closed.get(np.arange(20)), live)
    assert mmreplay.inspect(buffer.path)["compression"] == "jpeg:95"


@pytest.mark.parametrize(
    "shape", [(24, 32), (24, 32, 1), (3, 24, 32), (4, 24, 32), (6, 24, 32), (2, 24, 32, 3)]
)
def test_greys_planes_and_stacks_come_back_in_their_places(make, shape):
    planes = np.moveaxis(FRAMES[::9], -1, 1).reshape(-1, 24, 32)
    value = FRAMES[::40] if len(shape) == 4 else planes[: np.prod(shape) // (24 * 32)].reshape(shape)
    buffer = make(image(*shape), compression="jpeg")
    batch = buffer.get(buffer.add(value, 0, 0.0, 255 - value, False, False))
    assert 0 < np.abs(batch["obs"].astype(int) - value).mean() < 5
    assert 0 < np.abs(batch["next_obs"].astype(int) - (255 - value)).mean() < 5


@pytest.mark.filterwarnings("ignore:episodes keep starting")
def test_masked_rows_unknown_observations_and_cuts_are_as_without_it(make, tiny_files):
    rng, buffers = (
        np.random.default_rng(0),
        [make(image(24, 32, 4), compression=c, capacity=30) for c in ("lz4", "kept")],
    )
    for t in range(50):
        now, flags = t + np.arange(3) * (rng.random(3) < 0.9), rng.random((4, 3))
        for buffer in buffers:
            buffer.add_vector(
                NOISE[now], [0] * 3, [0.0] * 3, NOISE[now + 1], flags[0] < 0.1, flags[1] < 0.1,
                has_next_obs=flags[2] < 0.9, mask=flags[3] < 0.9,
            )  # fmt: skip
        if t % 10 == 9:
            assert_same(*(everything(buffer.path) for buffer in buffers))
            assert_same(*(b.sample_sequences(8, 5, layout="observations", boundary="pad") for b in buffers))
    buffers[1].close()
    assert mmreplay.verify(buffers[1].path)["ok"]
    assert sum(path.stat().st_size for path in buffers[1].path.glob("0/obs/c.*")) < 100 * NOISE[0].nbytes


def test_damage_in_a_file_that_is_not_sealed_yet_reaches_no_decoder(make):
    buffer = make(SPACE, compression="jpeg")
    record(buffer, range(5))
    buffer.flush()
    with next(buffer.path.glob("0/*wrist/raw.0")).open("r+b") as file:
        file.seek(700)
        file.write(b"spoil")
    with pytest.raises(mmreplay.CorruptError, match="wrist is damaged at row 0"):
        buffer.get(0)
    assert mmreplay.verify(buffer.path)["faults"][0]["file"].endswith("wrist/raw.0")


def test_an_episode_goes_on_after_a_restore(make):
    buffer = make(SPACE, compression="jpeg")
    record(buffer, range(5))
    buffer.checkpoint("five")
    record(buffer, range(20, 25))
    buffer.restore("five")
    record(buffer, range(5, 10))
    assert [len(episode) for episode in buffer.episodes] == [10]


def test_a_dict_chooses_for_single_fields(make):
    wanted = {"obs/wrist": "jpeg:80", "obs/state": "zstd", "extras/goal": "lz4", "extras/latent": "lz4"}
    buffer = make(
        SPACE, extras=EXTRAS, compression={"obs": "jpeg:80", ("obs", "state"): "zstd", "extras": "lz4"}
    )
    lossless = {
        "obs/depth": "lz4",
        "extras/logp": "none",
        "action": "none",
        "reward": "none",
    }
    assert codecs(buffer.path) == wanted | lossless
    assert mmreplay.inspect(buffer.path)["compression"] == wanted
    record(buffer, range(10))
    buffer.update([3], {"extras": {"latent": np.ones((1, 64))}})
    assert buffer.get([2, 3, 4])["extras"]["latent"][:, 0].tolist() == [2, 1, 4]
    buffer.close()
    for compression in (wanted, "auto"):
        mmreplay.create(
            buffer.path, SPACE, Discrete(4), extras=EXTRAS, compression=compression, exist_ok=True
        ).close()
    with pytest.raises(mmreplay.SchemaError, match="compression is .* in the store, not 'jpeg'"):
        mmreplay.create(buffer.path, SPACE, Discrete(4), extras=EXTRAS, compression="jpeg", exist_ok=True)


def test_only_a_store_with_groups_needs_a_feature(make):
    for compression, features in [({"extras/latent": "zstd"}, []), ({"obs/wrist": "jpeg"}, ["groups"])]:
        manifest = json.loads(
            (make(SPACE, extras=EXTRAS, compression=compression).path / "zarr.json").read_text()
        )
        assert manifest["attributes"]["mmreplay"]["features"] == features
        assert ("encoding" in json.dumps(manifest)) == bool(features)


@pytest.mark.parametrize(
    ("compression", "cause"),
    [
        ("jpeg:0", "jpeg:100"),
        ("jpeg:101", "jpeg:100"),
        ({"obs": 90}, "a dict from"),
        ({"wrist": "jpeg"}, "the fields are obs/wrist"),
        ({"obs/depth": "jpeg"}, "only to 8-bit"),
        ({"reward": "lz4"}, "no reward"),
    ],
)
def test_a_codec_that_cannot_apply_is_refused(tmp_path, compression, cause):
    with pytest.raises(mmreplay.SchemaError, match=cause):
        mmreplay.create(tmp_path / "store", SPACE, None, compression=compression)
    assert not (tmp_path / "store").exists()


def test_copies_encode_only_what_is_asked_for(make, tmp_path, encodings):
    lossy, exact = (make(SPACE, compression=compression) for compression in ("jpeg", "auto"))
    for buffer in (lossy, exact):
        record(buffer, range(10))
    encodings.clear()
    for name, compression in dict(same=None, auto="auto", better="jpeg:95").items():
        mmreplay.copy(lossy.path, tmp_path / name, compression=compression)
        assert_same(everything(tmp_path / name), everything(lossy.path))
        assert codecs(tmp_path / name)["obs/wrist"].startswith("jpeg")
    mmreplay.copy([lossy.path, exact.path], tmp_path / "both")
    assert_array_equal(everything(tmp_path / "both")["obs"]["wrist"][10:], FRAMES[:10])
    assert not encodings
    mmreplay.copy(lossy.path, tmp_path / "worse", compression="jpeg:30")
    assert encodings == [30] * 11


@pytest.mark.filterwarnings("ignore:episodes keep starting")
def test_compact_encodes_as_adding_would_and_keeps_all_else(make, tiny_files):
    pair = [
        make(SPACE, extras=EXTRAS | {"old": EXTRAS["goal"]}, capacity=70, compression=c)
        for c in ("jpeg", "zstd")
    ]
    for buffer in pair:
        buffer.drop_extras(["old"])
        for t in range(45):
            record(buffer, [t])
            record(buffer, [t + 10], stream=7, priority=t + 1)
        buffer.delete([20, 21, 22, 50, 52])
        buffer.update([30], {"reward": [-1.0]})
        buffer.close()
    mmreplay.compact(pair[1].path, "jpeg")
    assert codecs(pair[1].path)["obs/depth"] == "zstd"
    for _ in range(2):
        assert mmreplay.verify(pair[1].path)["ok"]
        assert_same(*(everything(buffer.path) for buffer in pair))
        for buffer in pair:
            with mmreplay.open(buffer.path, "a") as reopened:
                record(reopened, range(50))
    with pytest.raises(mmreplay.SchemaError, match="only `copy`"):
        mmreplay.compact(pair[0].path, {"extras/latent": "lz4"})


def test_an_encoded_extra_can_be_dropped_but_not_updated(make):
    buffer = make(SPACE, extras=EXTRAS, compression="jpeg")
    record(buffer, range(5))
    with pytest.raises(mmreplay.SchemaError, match="extras/goal cannot be updated"):
        buffer.update([0], {"extras": {"goal": FRAMES[:1]}})
    before = buffer.get(np.arange(5))["obs"]
    buffer.drop_extras(["goal"])
    buffer.resize(10**7)
    record(buffer, range(5, 10))
    assert_same(buffer.get(np.arange(5))["obs"], before)
    assert [len(episode) for episode in buffer.episodes] == [10]
