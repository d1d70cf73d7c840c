import io
import json
import pickle
import shutil
import zlib

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from mmreplay.buffer import engine_of
from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.readers import diffusion_policy

STATE = np.arange(1, 51, dtype=np.float32).reshape(10, 5)
FRAMES = np.random.default_rng(0).integers(0, 256, (10, 8, 12, 3), np.uint8)
BLOSC = numcodecs.Blosc("lz4")


def add(root, name, values, chunks=None, compressor=BLOSC, **options):
    values = np.asarray(values)
    chunks = chunks or (4, *values.shape[1:])
    zarr.create_array(
        root / name, data=values, chunks=chunks, compressors=compressor, zarr_format=2, **options
    )


def change(root, name, **changes):
    path = root / name / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "replay.zarr"
    zarr.open_group(root, mode="w", zarr_format=2)
    add(root, "meta/episode_ends", [3, 4, 10], compressor=None)
    add(root, "data/state", STATE)
    return root


@pytest.fixture
def load(imported):
    def load(path, **options):
        report, buffer = imported(path, format="diffusion-policy", **options)
        ids = np.arange(report["steps"])
        return buffer.get(ids) | buffer.get(ids, fields=("is_last", "has_next_obs")), report, buffer

    return load


def test_push_t_equals_its_reading_by_zarr(real_data, load):
    batch, report, _ = load(real_data / "diffusion_policy")
    group = zarr.open_group(next(real_data.glob("diffusion_policy/*.zarr")), mode="r")
    assert (report["steps"], report["episodes"]) == (24_644, 151)
    for name, values in {**batch["obs"], "action": batch["action"]}.items():
        assert_array_equal(values, group[f"data/{name}"][:], strict=True)
    assert set(batch["obs"]) == {"state", "keypoint", "n_contacts"}
    assert_array_equal(np.flatnonzero(batch["is_last"]) + 1, group["meta/episode_ends"][:])
    assert "reward" not in batch


@pytest.mark.parametrize("piece", [1, 200, 1 << 20])
@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_episodes_end_without_a_final_observation(root, load, monkeypatch, packing, piece):
    monkeypatch.setattr(reading, "PIECE_BYTES", piece)
    add(root, "data/action", -STATE[:, :2], (3, 2))
    add(root, "data/reward", STATE[:, :1])
    add(root, "meta/seed", [7, 8, 9])
    if packing != "folder":
        top = (root,) if packing == "zip" else (root.parent, root.name)
        root = type(root)(shutil.make_archive(root, "zip", *top))
    assert diffusion_policy.matches(root)
    batch, _, buffer = load(root)
    assert_array_equal(batch["obs"], STATE, strict=True)
    assert_array_equal(batch["action"], -STATE[:, :2])
    assert_array_equal(batch["reward"], STATE[:, 0], strict=True)
    assert np.flatnonzero(batch["is_last"]).tolist() == [2, 3, 9]
    assert_array_equal(batch["has_next_obs"], ~batch["is_last"])
    assert_array_equal(batch["next_obs"][4:9], STATE[5:])
    assert_array_equal(batch["terminated"], batch["is_last"])
    assert [episode.info for episode in buffer.episodes] == [{"seed": 7}, {"seed": 8}, {"seed": 9}]


def test_umi_has_no_action_until_one_is_named(root, load):
    add(root, "data/robot0_eef_pos", STATE[:, :3])
    add(root, "data/robot0_gripper_width", STATE[:, 3:4])
    add(root, "data/order", np.array(["open", "schließen"] * 5))
    batch, report, _ = load(root)
    assert "action" not in batch
    assert "--column action=" in report["notes"][0]
    assert batch["obs"]["order"].tolist() == ["open", "schließen"] * 5
    batch = load(root, columns={"action": ["robot0_eef_pos", "robot0_gripper_width"]})[0]
    assert_array_equal(batch["action"]["robot0_eef_pos"], STATE[:, :3])
    assert set(batch["obs"]) == {"state", "order"}


def test_codecs_and_layouts_read_as_zarr_wrote_them(root, load):
    codecs = [numcodecs.get_codec({"id": name}) for name in ("zstd", "lz4", "zlib", "gzip", "bz2", "lzma")]
    for codec in codecs:
        add(root, f"data/{codec.codec_id}", FRAMES, (3, 5, 7, 2), codec)
    add(root, "data/fortran", FRAMES, order="F")
    add(root, "data/big_endian", FRAMES.astype(">i4"))
    add(root, "data/delta", FRAMES.astype("i4"), filters=[numcodecs.Delta("i4", "i2")])
    add(root, "data/nested", FRAMES, chunk_key_encoding={"name": "v2", "separator": "/"})
    shutil.rmtree(root / "data/state")
    obs = load(root)[0]["obs"]
    assert len(obs) == 10
    for values in obs.values():
        assert_array_equal(values, FRAMES)


@pytest.mark.parametrize("codec", ["jpeg2k", "jpegxl"])
def test_chunks_that_are_images_are_decoded(root, load, codec):
    def encode(frame):
        if codec == "jpegxl":
            return pytest.importorskip("imagecodecs").jpegxl_encode(frame, lossless=True)
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG2000")
        return file.getvalue()

    add(root, "data/camera0_rgb", FRAMES, (1, 8, 12, 3))
    change(root, "data/camera0_rgb", compressor={"id": f"imagecodecs_{codec}", "forgotten_option": 1})
    for number, frame in enumerate(FRAMES):
        (root / f"data/camera0_rgb/{number}.0.0.0").write_bytes(encode(frame))
    assert_array_equal(load(root)[0]["obs"]["camera0_rgb"], FRAMES)
    for wrong in (FRAMES[0, :4], FRAMES[0].reshape(12, 8, 3), np.tile(FRAMES[0], (2, 2, 1))):
        (root / "data/camera0_rgb/9.0.0.0").write_bytes(encode(wrong))
        with pytest.raises(DatasetError, match=r"9\.0\.0\.0 cannot be decoded"):
            load(root)


def test_jpeg_xl_chunks_are_kept_beside_a_missing_one(root, imported):
    frames = FRAMES.repeat(2, axis=1).repeat(2, axis=2)
    files = [pytest.importorskip("imagecodecs").jpegxl_encode(frame, lossless=True) for frame in frames[:9]]
    add(root, "data/camera0_rgb", frames, (1, 16, 24, 3))
    change(root, "data/camera0_rgb", compressor={"id": "imagecodecs_jpegxl"})
    for number, data in enumerate(files):
        (root / f"data/camera0_rgb/{number}.0.0.0").write_bytes(data)
    (root / "data/camera0_rgb/9.0.0.0").unlink()
    frames[9], buffer = 0, imported(root, missing_chunks="fill")[1]
    assert_array_equal(buffer.get(np.arange(10))["obs"]["camera0_rgb"], frames)
    kept = engine_of(buffer).frames(np.arange(9), ("obs", "camera0_rgb"))
    assert [frame.group.packets[0].data for frame in kept] == files
    last = buffer.episodes[-1]
    _, part = imported(root, missing_chunks="fill", episodes=[last.id], rename={"camera0_rgb": "eye"})
    assert_array_equal(part.get(part.ids())["obs"]["eye"], frames[last.ids])
    assert imported(root, drop="camera0_rgb")[0]["steps"] == 10  # so the missing chunk was not looked for


def test_a_missing_chunk_is_filled_only_on_request(root, load):
    (root / "data/state/1.0").unlink()
    with pytest.raises(DatasetError, match=r"data/state/1\.0 is missing.*--missing-chunks fill"):
        load(root)
    assert_array_equal(load(root, missing_chunks="fill")[0]["obs"], zarr.open_array(root / "data/state")[:])


def unsized_zstd(data):
    """A frame that does not declare its size, of one raw block."""
    return b"\x28\xb5\x2f\xfd\x00\x00" + (len(data) << 3 | 1).to_bytes(3, "little") + data


@pytest.mark.parametrize(
    ("codec", "chunk", "cause"),
    [
        ("blosc", BLOSC.encode(STATE[:4])[:-3], "not as long as its header says"),
        ("blosc", BLOSC.encode(STATE[:3]), "cannot be decoded"),
        ("blosc", BLOSC.encode(bytes(1 << 22)), "cannot be decoded"),
        ("zstd", numcodecs.Zstd().encode(STATE[:3]), "cannot be decoded"),
        ("zstd", unsized_zstd(bytes(60)), "cannot be decoded"),
        ("zstd", unsized_zstd(bytes(100)), "cannot be decoded"),
        ("zlib", zlib.compress(bytes(1 << 22)), "cannot be decoded"),
        (None, bytes(79), "cannot be decoded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_chunk_is_named(root, load, codec, chunk, cause):
    change(root, "data/state", compressor=codec and {"id": codec})
    (root / "data/state/0.0").write_bytes(chunk)
    with pytest.raises(DatasetError, match=cause) as caught:
        load(root)
    assert "data/state/0.0" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("data/state", {"shape": [9, 5]}, "episode_ends ends at 10"),
        ("data/state", {"shape": [10, 10**12]}, "declares"),
        ("data/state", {"chunks": [10**12, 5]}, "declares"),
        ("data/state", {"dtype": "|O", "filters": [{"id": "pickle"}]}, "cannot tell its observations"),
        ("meta/episode_ends", {"shape": [10**12]}, "declares"),
        ("meta/episode_ends", {"shape": [4]}, "must not decrease"),
    ],
)
def test_impossible_metadata_is_refused(root, load, name, changes, cause):
    change(root, name, **changes)
    with pytest.raises(DatasetError, match=cause):
        load(root)


def test_done_is_an_ending_and_no_observation(root, load):
    add(root, "data/done", np.arange(10) == 2, (10,))
    batch = load(root)[0]
    assert_array_equal(batch["obs"], STATE)
    assert np.flatnonzero(batch["terminated"]).tolist() == [2]


def test_whole_numbers_may_be_written_as_floats(root, load):
    change(root, "data/state", shape=[10.0, 5.0], chunks=[4.0, 5.0])
    assert_array_equal(load(root)[0]["obs"], STATE)


@pytest.mark.parametrize(
    ("key", "value"), [("shape", None), ("chunks", [4.5, 5]), ("dtype", "real"), ("compressor", {"level": 1})]
)
def test_wrong_metadata_is_named_by_file_and_key(root, load, key, value):
    change(root, "data/state", **{key: value})
    with pytest.raises(DatasetError, match=rf"(?=.*data/state/\.zarray).*{key}"):
        load(root)


@pytest.fixture
def root3(tmp_path):
    group = zarr.open_group(root := tmp_path / "replay3.zarr", mode="w", attributes={"task": "push"})
    group.create_array("meta/episode_ends", data=np.array([3, 4, 10]))
    group.create_array("data/state", data=STATE, chunks=(4, 5))
    return root


@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_version_3_reads_as_zarr_wrote_it(root3, imported, packing):
    group, orders = zarr.open_group(root3), ["open", "schließen"] * 5
    group.create_array("data/eyes/left", data=FRAMES, chunks=(2, 4, 12, 3), shards=(4, 8, 12, 3))
    group.create_array("data/action", data=-STATE, chunks=(3, 2), compressors=zarr.codecs.BloscCodec())
    group.create_array("data/order", shape=10, dtype=str)[:] = orders
    if packing != "folder":
        top = (root3,) if packing == "zip" else (root3.parent, root3.name)
        root3 = shutil.make_archive(root3, "zip", *top)
    buffer = imported(root3)[1]
    batch = buffer.get(buffer.ids())
    assert_array_equal(batch["obs"]["state"], STATE, strict=True)
    assert_array_equal(batch["obs"]["eyes"]["left"], FRAMES, strict=True)
    assert_array_equal(batch["action"], -STATE, strict=True)
    assert batch["obs"]["order"].tolist() == orders
    assert list(map(len, buffer.episodes)) == [3, 1, 6] and buffer.info["task"] == "push"


def test_version_3_may_write_whole_numbers_as_floats(root3, load):
    about = root3 / "data/state/zarr.json"
    about.write_text(json.dumps(json.loads(about.read_text(), parse_int=float)))
    assert_array_equal(load(root3)[0]["obs"], STATE)


def test_a_missing_chunk_of_version_3_is_named(root3, load):
    (root3 / "data/state/c/1/0").unlink()
    with pytest.raises(DatasetError, match="data/state/c/1/0 is missing"):
        load(root3)


@pytest.mark.parametrize("place", ["compressor", "filters", "codecs", "in a shard"])
def test_nothing_is_unpickled(root, root3, load, tmp_path, place):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    if place in ("compressor", "filters"):
        change(root, "data/state", compressor=None)
        change(root, "data/state", **{place: [{"id": "pickle"}] if place == "filters" else {"id": "pickle"}})
    else:
        root, codecs = root3, [{"name": "bytes"}, {"name": "numcodecs.pickle", "configuration": {}}]
        if place == "in a shard":
            codecs = [{"name": "sharding_indexed", "configuration": {"codecs": codecs}}]
        about = root / "data/state/zarr.json"
        about.write_text(json.dumps(json.loads(about.read_text()) | {"codecs": codecs}))
    (root / "data/state" / ("c/0/0" if root is root3 else "0.0")).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(DatasetError, match="codec pickle is not supported.*data/state/"):
        load(root)
    assert not (tmp_path / "sprung").exists()
