"""Like samples.py, for the stores, mirrors and exports of the second release. Never make them again.

PYTHONPATH=tests/support python tests/released/release_2_samples.py FOLDER [NAME...]
"""

import contextlib
import hashlib
import lzma
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from change_samples import LATENT, PICTURE
from footage import pictures
from gymnasium import spaces
from samples import NESTED, STACK, VECTOR, _create, _play, archive, step

import mmreplay

FOLDER = "release-2"
SECOND = 1 << 48  # the first id of the second partition
SMALL = pictures(14, height=16, width=24)
CAMERA = spaces.Box(0, 255, SMALL.shape[1:], np.uint8)


def _small_files():
    """So that a few steps fill several files and blocks. The manifest records their sizes."""
    return mock.patch.multiple("mmreplay.layout.planning", MAX_ROWS=16, BLOCK_FRAMES=4)


# Changes


PURGED = [*range(10, 50), 58]


def purged(path):
    """`compact` has left out deleted blocks. The last commit has more steps than the capacity of 66."""
    with _small_files():
        with _create(path, STACK) as buffer:
            _play(buffer, STACK, range(70))
            buffer.delete(PURGED)
        mmreplay.compact(path)
        with mmreplay.open(path, "a") as buffer:
            buffer.add_extras({"latent": LATENT})  # whose full files are links to one
            buffer.resize(66)


def grown(path):
    """It got larger files, went back to a checkpoint, was cleared, and evicted episodes that had infos."""
    with _create(path, VECTOR, capacity=10) as buffer:
        _play(buffer, VECTOR, range(7))
        buffer.resize(5000)
        buffer.update_priorities([3], [50])
        buffer.checkpoint("seven")
        _play(buffer, VECTOR, range(20, 30))
        buffer.set_episode_info(1, {"lost": True})
        buffer.restore("seven")
        buffer.clear()
        for episode in range(1, 10):
            _play(buffer, VECTOR, range(7 * episode, 7 * episode + 7))
            buffer.set_episode_info(episode, {"number": episode})
            buffer.flush()
        buffer.update_priorities([60], [2.5])
        buffer.trim(52)


def uncommitted(path):
    """Two writers were killed. Their last five steps count by their sum, and their last update is lost."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    with _small_files():
        one, other = _create(path, STACK, capacity=60, writers=2), mmreplay.open(path, "a")
    _play(one, STACK, range(10))
    _play(other, STACK, range(20))
    other.delete([SECOND + 9])
    one.update([2], {"reward": [-2], "action": [0]})
    one.flush()
    _play(one, STACK, range(10, 50))  # which evicts the whole file of that update
    for value in (1, 4):
        one.update([31, SECOND + 17], {"reward": [-value] * 2, "action": [value] * 2})
        one.flush()
    other.flush()
    _play(one, STACK, range(50, 55))
    _play(other, STACK, range(20, 25))
    one.update([31, 40], {"reward": [-9, -9], "action": [2, 2]})
    os.kill(os.getpid(), signal.SIGKILL)


LONG, LONG_EPISODE, LONG_DELETED = (1 << 18) + (1 << 14) + 5, 10_000, 15_000


def indexed(path):
    """It is large enough for a saved index of episodes, which knows of a split."""
    ids = np.arange(LONG)
    with mmreplay.create(path, spaces.Discrete(2, dtype=np.uint8), None, flush_seconds=None) as buffer:
        is_last = (ids + 1) % LONG_EPISODE == 0
        buffer.extend(ids % 2, None, ids % 4, (ids + 1) % 2 ^ is_last, is_last, ids < 0)
        buffer.delete([LONG_DELETED])
    assert (path / "journal/episodes").exists()


# Codecs

CODECS = {"obs/packed": "lz4", "obs/tight": "zstd", "obs/plain": "none", "action": "zstd"}
GRAINY = spaces.Dict(dict.fromkeys(["auto", "packed", "plain", "tight"], PICTURE))
WIDE = spaces.Box(0, 255, (64,), np.uint8)


def grain(t):
    """LZ4 shrinks it about twofold, so that "auto" seals its blocks uncompressed."""
    noise = np.frombuffer(hashlib.shake_128(bytes([t])).digest(128), np.uint8)
    return np.r_[noise, np.zeros(128, np.uint8)].reshape(16, 16)


def codecs(path):
    with mmreplay.create(path, GRAINY, WIDE, capacity=100, compression=CODECS) as buffer:
        for t in range(20):
            obs, next_obs = (dict.fromkeys(GRAINY, grain(n)) for n in (t, t + 1))
            buffer.add(obs, np.full(64, t), t, next_obs, t == 19, False)


# Cameras, beyond those of camera_samples.py

FRAMES = 8
LARGE = pictures(FRAMES)
DEPTH = SMALL[:FRAMES, ..., :1].astype(np.uint16) * 16 + 5
KINDS = ("h264-bt709", "hevc-open", "mpeg4-open")
OWN_VIDEOS = {
    "mjpeg": ("mjpeg", "yuvj444p", SMALL[:FRAMES], "rgb24"),
    "ffv1": ("ffv1", "bgr0", SMALL[:FRAMES], "rgb24"),
    "depth": ("ffv1", "gray12le", DEPTH[..., 0], "gray12le"),
}


def _write_video(file, codec, pixels, frames, given):
    import av

    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, 10, width=24, height=16, pix_fmt=pixels)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), given)))
        container.mux(stream.encode())


def _write_joined_video(file):
    """Its second half comes from another encoder, whose parameters replace those of the first."""
    from fractions import Fraction

    import av

    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", 10, {"bf": "0"}, width=80, height=64)
        other = av.CodecContext.create("libx264", "w")
        other.width, other.height, other.pix_fmt, other.time_base = 80, 64, "yuv420p", Fraction(1, 10)
        other.options = {"profile": "baseline", "crf": "18"}
        for encoder, numbers in (stream, range(4)), (other, range(4, FRAMES)):
            frames = [av.VideoFrame.from_ndarray(LARGE[number], "rgb24") for number in numbers]
            for frame, number in zip(frames, numbers, strict=True):
                frame.pts = number
            for packet in [packet for frame in [*frames, None] for packet in encoder.encode(frame)]:
                packet.stream = stream
                container.mux(packet)


def videos(path):
    from footage import write_dataset

    root = path.with_name("dataset")
    cameras = {kind: kind for kind in KINDS} | dict.fromkeys([*OWN_VIDEOS, "joined"], "mpeg4")
    write_dataset(root, cameras, [(0, FRAMES)])
    for name, video in OWN_VIDEOS.items():
        _write_video(root / f"videos/{name}.mp4", *video)
    _write_joined_video(root / "videos/joined.mp4")
    mmreplay.import_dataset(root, path)


PLANES = spaces.Dict(
    {
        name: spaces.Box(0, 255, shape, np.uint8)
        for name, shape in [("first", (6, 16, 24)), ("grey", (16, 24))]
    }
)


def planes(t):
    return {"first": np.concatenate(np.moveaxis(SMALL[t : t + 2], -1, 1)), "grey": SMALL[t, ..., 1]}


def images(path):
    """ALOHA's files with their channels swapped, JPEG XL, and JPEGs that `compact` made of planes."""
    import h5py
    import imagecodecs
    import zarr

    path.mkdir()
    with h5py.File(source := path.with_name("episode_0.hdf5"), "w") as root:
        files = [bytes(imagecodecs.png_encode(np.ascontiguousarray(p[..., ::-1]))) for p in SMALL[:FRAMES]]
        root["observations/top"] = [np.frombuffer(file.ljust(2000, b"\0"), np.uint8) for file in files]
        root["action"] = np.float32(range(FRAMES))[:, None]
    mmreplay.import_dataset(source, path / "swapped")

    root = zarr.open_group(source := path.with_name("umi.zarr"), mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([FRAMES]))
    root.create_array("data/action", data=np.float32(range(FRAMES))[:, None])
    root.create_array("data/img", data=SMALL[:FRAMES], chunks=(1, 16, 24, 3), compressors=None)
    metadata = source / "data/img/.zarray"
    text = metadata.read_text().replace('"compressor": null', '"compressor": {"id": "imagecodecs_jpegxl"}')
    metadata.write_text(text)
    for t in range(FRAMES):
        file = imagecodecs.jpegxl_encode(np.ascontiguousarray(SMALL[t]), lossless=True)
        (source / f"data/img/{t}.0.0.0").write_bytes(file)
    mmreplay.import_dataset(source, path / "jpegxl")

    with mmreplay.create(path / "planes", PLANES, None, capacity=20) as buffer:
        for t in range(FRAMES):
            buffer.add(planes(t), None, t, planes(t + 1), False, False)
    mmreplay.compact(path / "planes", "jpeg:95")


# Checkpoints and mirrors


@contextlib.contextmanager
def bucket_in(folder):
    """Lets a folder stand for every prefix in S3, so that no server is needed."""

    def tag(_, key):
        return hashlib.md5((folder / key).read_bytes()).hexdigest()

    def listing(_):
        keys = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        return {key: ((folder / key).stat().st_size, tag(_, key)) for key in keys}

    def put(_, key, data, expected):
        assert expected == (tag(_, key) if (folder / key).exists() else None)
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
        return tag(_, key)

    with mock.patch.multiple(
        "mmreplay.mirrors.s3.bucket.Bucket",
        _asking=None,  # which every request would go through
        list=listing,
        tag=tag,
        put=put,
        get=lambda _, key, most: (folder / key).read_bytes()[: most + 1],
        copy=lambda _, source, __, key, expected: put(_, key, (folder / source).read_bytes(), expected),
        delete=lambda _, key, __: (folder / key).unlink(),
    ):
        yield "s3://sample/store"


def _stopping_at_the_index():
    from mmreplay.mirrors.s3.bucket import Bucket

    def put(bucket, key, *rest, original=Bucket.put):
        tag = original(bucket, key, *rest)
        if key == "journal/mirror.json":
            raise InterruptedError
        return tag

    return mock.patch.object(Bucket, "put", put)


def _film(buffer, numbers):
    for number in numbers:
        extras = {"camera": SMALL[number % 14], "dropped": grain(0)}
        buffer.add(*step(STACK, number), extras={k: extras[k] for k in extras if k in buffer.extras})


def copies(path):
    """An encoded store with a checkpoint from before its changes and one from after, and its mirrors.

    The second sync to `objects` stopped right after its commit, so that has staged and retired objects.
    The mirror `sent` came from the later checkpoint, as a source that cannot be written to.
    """
    options = {"extras": {"camera": CAMERA, "dropped": PICTURE}, "compression": {"extras/camera": "jpeg:95"}}
    source = path / "source"
    with _create(source, STACK, capacity=40, **options) as buffer, bucket_in(path / "objects") as url:
        _film(buffer, range(10))
        buffer.checkpoint("before")
        for mirror in (path / "folder", url):
            mmreplay.sync(source, mirror)
        _film(buffer, range(10, 14))
        buffer.set_episode_info(1, {"task": "reach"})
        buffer.drop_extras(["dropped"])
        buffer.add_extras({"latent": LATENT})
        buffer.resize(50)
        buffer.delete([9])
        buffer.update([8], {"reward": [-8], "extras": {"latent": np.ones((1, 5))}})
        buffer.update_priorities([3], [9.5])
        buffer.checkpoint("changed")
        _film(buffer, range(14, 20))
        buffer.flush()
        mmreplay.sync(source, path / "folder")
        with _stopping_at_the_index(), contextlib.suppress(InterruptedError):
            mmreplay.sync(source, url)
    with mock.patch("mmreplay.mirrors.folders.Folder.remember", return_value=False):
        mmreplay.sync(source / "journal/checkpoints/changed", path / "sent")


# Exports

PARTS = spaces.Dict(state=VECTOR, arm=spaces.Tuple([spaces.Discrete(1000), spaces.MultiBinary(2)]))
EXPORTS = {  # each format's destination, and the observations that it is given
    "minari": ("sample-v0", PARTS),
    "d4rl": ("sample.hdf5", VECTOR),
    "zarr": ("sample.zarr", PARTS),
    "npz": ("sample.npz", NESTED),
    "parquet": ("sample.parquet", NESTED),
    "lerobot": ("lerobot", VECTOR),
}
LOGP = spaces.Box(-np.inf, 0, (), np.float32)


def exported_step(space, number):
    if space is not PARTS:
        return step(space, number)
    obs, action, reward, next_obs, *flags = step(VECTOR, number)
    obs, next_obs = (
        {"state": own, "arm": (int(own[0]), np.int8([own[0] % 2, 1]))} for own in (obs, next_obs)
    )
    return obs, action, reward, next_obs, *flags


def exports(path):
    path.mkdir()
    for format, (name, space) in EXPORTS.items():
        with _create(path.with_name(format), space, extras={"logp": LOGP}) as buffer:
            for number in range(14):
                buffer.add(*exported_step(space, number), extras={"logp": -number})
            buffer.set_episode_info(1, {"task": "reach"})
        options = {"fps": 10, "task": "wait"} if format == "lerobot" else {}
        mmreplay.export(buffer.path, path / name, format=format, **options)


if __name__ == "__main__":
    # Rows of `steps` differ little from the one before, which xz must be told to see.
    by_rows = [{"id": lzma.FILTER_DELTA, "dist": 32}, {"id": lzma.FILTER_LZMA2}]
    for write in (uncommitted, purged, grown, indexed, codecs, videos, images, copies, exports):
        if write.__name__ in sys.argv[2:] or not sys.argv[2:]:
            archive([write], Path(sys.argv[1]), by_rows if write is indexed else None)
