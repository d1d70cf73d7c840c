"""Imported video stays as it was encoded, and reads as a plain decoding from the start does."""

import json
import multiprocessing
import shutil
import sys
from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from footage import ENCODERS, FPS, packets, write_dataset, write_video
from numpy.testing import assert_array_equal

import mmreplay
from mmreplay.buffer import engine_of
from mmreplay.errors import DatasetError, MissingLibraryError
from mmreplay.media import video
from mmreplay.storage.format import sealed
from mmreplay.system import threads
from mmreplay_cli.main import main

pytestmark = pytest.mark.usefixtures("no_syncs")
SPANS = [(20, 41), (3, 11), (11, 20), (41, 50)]  # out of order, and starting between key frames
ENDS = np.cumsum([end - start for start, end in SPANS])
IDS = np.arange(ENDS[-1])
CAMERAS = {"top": "h264", "wrist": "av1"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")
    return root, write_dataset(root, CAMERAS, SPANS)


@pytest.fixture
def store(dataset, tmp_path):
    mmreplay.import_dataset(dataset[0], tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture
def frames(dataset):
    return dataset[1]


def assert_shows(buffer, frames, rows=None):
    """`rows` are those of `frames` for the live steps, by default their ids."""
    ids = buffer.ids()
    rows, batch = ids if rows is None else rows, buffer.get(ids)
    for name, expected in frames.items():
        assert_array_equal(batch["obs"][name], expected[rows], strict=True)
        is_known = batch["has_next_obs"]
        assert_array_equal(batch["next_obs"][name][is_known], expected[rows[is_known] + 1])
        assert not batch["next_obs"][name][~is_known].any()


def kept_packets(buffer, name):
    groups = {frame.group for frame in engine_of(buffer).frames(buffer.ids(), ("obs", name))}
    return {packet.data for group in groups for packet in group.packets}


def stored_bytes(store, name):
    """All that a camera's files hold."""
    with mmreplay.open(store) as buffer:
        manifest = engine_of(buffer).manifest
    number = next(p.column for p in manifest.layout.encoded if p.field.path[1] == name)
    paths = manifest.column_folder(0, number).glob("c.*")
    return b"".join(sealed.decode(manifest.layout.columns[number], path)[0].tobytes() for path in paths)


@pytest.mark.parametrize("kind", ENCODERS)
def test_each_frame_alone_equals_plain_decoding(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.containers.packets._MOST_REPEATED", 0.6)  # so that groups overlap
    frames = write_dataset(tmp_path / "set", {"top": kind}, SPANS)
    report = mmreplay.import_dataset(tmp_path / "set", tmp_path / "store")
    with mmreplay.open(tmp_path / "store") as buffer:
        for id in np.random.default_rng(0).permutation(IDS):
            assert_array_equal(buffer.get(id, fields=["obs/top"])["obs"]["top"], frames["top"][id])
        assert_shows(buffer, frames)
        assert len(buffer.episodes) == len(SPANS)
        groups = {frame.group for frame in engine_of(buffer).frames(IDS, ("obs", "top"))}
        assert report["cameras"][0]["codec"] == ("raw" if kind == "mpeg2" else kind.partition("-")[0])
        assert all(group.is_closed for group in groups) != kind.endswith("open")
        if kind != "mpeg2":
            source = packets(tmp_path / "set/videos/top.mp4")
            assert set(source[3:]) <= kept_packets(buffer, "top") <= set(source)
            assert (len(groups) == 1) == (kind == "h264-refresh")


@pytest.mark.parametrize("kind", ["h264-open", "h264-refresh"])
def test_groups_too_large_to_keep_are_decoded(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.most_group_bytes", lambda size: 500)
    frames = write_dataset(tmp_path / "set", {"top": kind}, SPANS)
    assert mmreplay.import_dataset(tmp_path / "set", tmp_path / "store")["cameras"][0]["codec"] == "raw"
    with mmreplay.open(tmp_path / "store") as buffer:
        assert_shows(buffer, frames)


@pytest.mark.parametrize("kind", ["h264-open", "av1", "mpeg4"])
def test_the_description_of_the_format_decodes_a_frame(kind, tmp_path):
    page = (Path(__file__).parents[2] / "docs/format.md").read_text()
    names = {"np": np, "zarr": zarr}
    exec(page[page.index("import io") : page.index("space = gym.spaces.Box(0, 255, (84")], names)
    frames = write_dataset(tmp_path / "set", {"top": kind}, SPANS)
    mmreplay.import_dataset(tmp_path / "set", tmp_path / "store", drop="observation.state")
    for id in (0, 7, 30):
        assert_array_equal(names["picture"](tmp_path / "store", id), frames["top"][id])


@pytest.mark.parametrize("where", ["packet", "index"])
def test_parameters_that_change_within_a_file_reach_only_their_frames(where, tmp_path, monkeypatch):
    """As in a file that was joined from two encodings, and has the second one's parameters just once."""
    write_dataset(tmp_path / "set", {"top": "h264-bt709"}, SPANS)
    path, parts = tmp_path / "set/videos/top.mp4", [tmp_path / "first.mp4", tmp_path / "second.mp4"]
    for part, quality in zip(parts, ("20", "35"), strict=True):
        monkeypatch.setitem(ENCODERS, "part", ("libx264", {"g": "5", "bf": "0", "crf": quality}))
        write_video(part, "part", 25)
    with av.open(str(parts[0])) as first, av.open(str(parts[1])) as second, av.open(str(path), "w") as joined:
        stream, record = (
            joined.add_stream_from_template(first.streams[0]),
            second.streams[0].codec_context.extradata,
        )
        split = 8 + int.from_bytes(record[6:8])
        units = (record[8:split], record[split + 3 :][: int.from_bytes(record[split + 1 : split + 3])])
        news = b"".join(len(unit).to_bytes(4) + unit for unit in units)
        for number, old in enumerate(p for each in (first, second) for p in each.demux() if p.size):
            packet = av.Packet(news * (number == 25 and where == "packet") + bytes(old))
            if number == 25 and where == "index":
                side = av.packet.PacketSideData(
                    av.packet.packet_sidedata_type_from_literal("new_extradata"), len(record)
                )
                side.update(record)
                packet.set_sidedata(side)
            packet.pts = packet.dts = number
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), old.is_keyframe
            packet.duration = 1
            joined.mux(packet)
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    monkeypatch.setattr(video, "_FEW_PACKETS", 99)  # so that one decoder would serve all
    mmreplay.import_dataset(tmp_path / "set", tmp_path / "store")
    with mmreplay.open(tmp_path / "store") as buffer:
        for id in np.random.default_rng(0).permutation(IDS):
            batch = buffer.get(id, fields=["obs/top", "action"])
            assert_array_equal(batch["obs"]["top"], frames[int(batch["action"])])


def test_every_way_to_read_decodes(store, frames, monkeypatch):
    monkeypatch.setattr("mmreplay.system.threads._BYTES_A_THREAD", 1)
    monkeypatch.setattr("mmreplay.sampling.encoded._MOST_ROWS", 100)
    top = frames["top"]
    with mmreplay.open(store, seed=0) as buffer:
        assert_shows(buffer, frames)
        batch = buffer.sample(20, n_step=3, gamma=0.9, prioritized=True)
        assert_array_equal(batch["obs"]["top"], top[batch["id"]])
        assert_array_equal(batch["next_obs"]["top"], top[buffer.shift(batch["id"], 3)[0]])
        assert buffer.sample(20, n_step=3, gamma=0.9, prioritized=True, out=batch) is batch
        assert_array_equal(batch["obs"]["top"], top[batch["id"]])
        batch = buffer.sample(20, windows={"obs": [-2, 0, 5]})
        assert_array_equal(batch["obs"]["top"], top[buffer.shift(batch["id"][:, None], [-2, 0, 5])[0]])
        batch = buffer.sample_sequences(6, 12, boundary="pad")
        assert_array_equal(batch["obs"]["top"], top[batch["id"]] * batch["valid"][..., None, None, None])
        for batch in buffer.select(episodes=[0, 2]).epoch(7):
            assert_array_equal(batch["obs"]["wrist"], frames["wrist"][batch["id"]])


def test_reading_on_decodes_each_packet_once(store, monkeypatch):
    decoded, passes = video.Decoder._decoded, []
    monkeypatch.setattr(video.Decoder, "_decoded", lambda *arguments: passes.append(1) or decoded(*arguments))
    monkeypatch.setattr(video._idle, "decoders", [])
    with mmreplay.open(store) as buffer:
        groups = {frame.group for frame in engine_of(buffer).frames(IDS[:21], ("obs", "top"))}
        for id in range(20):
            buffer.get(id, fields=["obs/top", "next_obs/top"])
        assert len(passes) == len(groups) == 3
        passes.clear()
        buffer.get(9, fields=["obs/top", "next_obs/top"], windows={"obs": [-1, 0]})
    assert len(passes) == 1


def test_the_decoders_kept_are_few_however_many_cameras(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "_SPARE_DECODERS", 1)
    monkeypatch.setattr(threads, "_MOST_THREADS", 1)
    frames = write_dataset(tmp_path / "set", dict(zip("abcd", ["mpeg4", "h264"] * 2, strict=True)), SPANS)
    mmreplay.import_dataset(tmp_path / "set", tmp_path / "store")
    with mmreplay.open(tmp_path / "store") as buffer:
        assert_shows(buffer, frames)
    assert len(video._idle.decoders) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_decodes(store, frames):
    with mmreplay.open(store) as buffer:
        assert_shows(buffer, frames)
        with video._idle.lock:  # as if another thread were just taking a decoder
            child = multiprocessing.get_context("fork").Process(target=assert_shows, args=(buffer, frames))
            child.start()
        child.join()
    assert child.exitcode == 0


def test_a_copy_encodes_nothing_again(store, frames, tmp_path):
    mmreplay.copy([store, store], tmp_path / "twice", rename={"top": "high"})
    mmreplay.copy(store, tmp_path / "some", episodes=[1, 3])
    with mmreplay.open(store) as buffer, mmreplay.open(tmp_path / "twice") as twice:
        assert kept_packets(twice, "high") == kept_packets(buffer, "top")
        assert_shows(twice, {"high": frames["top"]}, np.r_[IDS, IDS])
    with mmreplay.open(tmp_path / "some") as some:
        assert_shows(some, frames, np.r_[ENDS[0] : ENDS[1], ENDS[2] : ENDS[3]])


def test_pixels_go_beside_video_without_loss(store, frames, dataset, tmp_path):
    mmreplay.import_dataset(dataset[0], tmp_path / "pixels", compression={"": "zstd", "obs/wrist": "none"})
    assert mmreplay.inspect(tmp_path / "pixels")["compression"] == {"": "zstd", "obs/wrist": "none"}
    mmreplay.copy([tmp_path / "pixels", store], tmp_path / "both")
    with mmreplay.open(tmp_path / "both", "a") as buffer:
        assert_shows(buffer, frames, np.r_[IDS, IDS])
        step = buffer.get(5)
        id = buffer.add(step["obs"], step["action"], None, step["next_obs"], False, False)
        assert_array_equal(buffer.get(id)["next_obs"]["top"], frames["top"][6])


def test_compact_drops_the_groups_of_deleted_steps(store, frames, dataset):
    source = packets(dataset[0] / "videos/wrist.mp4")
    with mmreplay.open(store, "a") as buffer:
        buffer.delete(np.r_[0:3, 6:15, ENDS[0] : ENDS[1]])
        assert_shows(buffer, frames)
    assert all(packet in stored_bytes(store, "wrist") for packet in source[28:34])
    mmreplay.compact(store)
    assert not any(packet in stored_bytes(store, "wrist") for packet in source[28:34:2])
    assert mmreplay.verify(store)["ok"]
    with mmreplay.open(store) as buffer:
        assert_shows(buffer, frames)


@pytest.mark.parametrize("compression", ["lz4", {"obs/top": "none"}, "auto"])
def test_compact_decodes_under_a_reader(store, frames, compression):
    with mmreplay.open(store, "a") as buffer:
        buffer.delete(np.r_[0:3, 6:15])
    with mmreplay.open(store) as buffer:
        assert_shows(buffer, frames)
        assert mmreplay.compact(store, compression)["compression"] == compression
        assert_shows(buffer, frames)
    assert mmreplay.verify(store)["ok"]
    features = json.loads((store / "zarr.json").read_text())["attributes"]["mmreplay"]["features"]
    assert ("groups" in features) == (compression != "lz4")


def test_a_damaged_packet_is_named_and_costs_only_its_steps(tiny_files, store, frames):
    path = min(store.glob("0/*wrist/c.*"))
    data = bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)
    (fault,) = mmreplay.verify(store)["faults"]
    assert fault["file"] == str(path.relative_to(store))
    with mmreplay.open(store) as buffer:
        refused = []
        for id in IDS.tolist():
            try:
                assert_array_equal(buffer.get(id)["obs"]["wrist"], frames["wrist"][id])
            except mmreplay.CorruptError as error:
                refused.append(id)
                assert str(path) in str(error)
    assert 0 < len(refused) < len(IDS) and fault["steps"] == [refused[0], refused[-1] + 1]
    assert mmreplay.verify(store, repair=True)["ok"]
    with mmreplay.open(store) as buffer:
        assert buffer.ids().tolist() == sorted(set(IDS.tolist()) - set(refused))
        assert_shows(buffer, frames)


def test_a_packet_that_came_damaged_is_an_error_too(dataset, tmp_path):
    shutil.copytree(dataset[0], tmp_path / "set")
    path = tmp_path / "set/videos/wrist.mp4"
    packet = packets(path)[4]
    path.write_bytes(path.read_bytes().replace(packet, b"\xff" * len(packet)))
    with pytest.raises(DatasetError, match=r"videos/wrist\.mp4 is damaged"):
        mmreplay.import_dataset(tmp_path / "set", tmp_path / "store", compression="lz4")
    mmreplay.import_dataset(tmp_path / "set", tmp_path / "store")
    with mmreplay.open(tmp_path / "store") as buffer:
        with pytest.raises(mmreplay.CorruptError, match=f"obs/wrist of step {ENDS[0] + 1} "):
            buffer.get([0, ENDS[0] + 1], fields=["obs"])
        assert_array_equal(buffer.get(ENDS[0] + 3)["obs"]["wrist"], dataset[1]["wrist"][ENDS[0] + 3])


@pytest.mark.parametrize("camera", CAMERAS)
def test_verify_names_a_packet_that_came_damaged(tiny_files, dataset, frames, tmp_path, monkeypatch, camera):
    shutil.copytree(dataset[0], tmp_path / "set")
    path, store = tmp_path / f"set/videos/{camera}.mp4", tmp_path / "store"
    packet = packets(path)[12]
    path.write_bytes(path.read_bytes().replace(packet, packet[:5] + b"\xff" * (len(packet) - 5)))
    monkeypatch.setattr("mmreplay.formats.costs.of_cameras", lambda path: [])
    mmreplay.import_dataset(tmp_path / "set", store)
    mmreplay.compact(store)
    mmreplay.sync(store, tmp_path / "mirror")
    assert mmreplay.verify(store, decode=False)["ok"]
    assert CliRunner().invoke(main, ["verify", str(store), "--no-decode", "--repair"]).exit_code == 0
    (fault,) = mmreplay.verify(store)["faults"]
    assert camera in fault["file"] and (store / fault["file"]).exists() and "decoded" in fault["problem"]
    report = mmreplay.verify(store, repair=True)
    assert report["ok"] and ENDS[1] + 1 in range(*fault["steps"]) and report["steps"] > len(IDS) - 12
    assert mmreplay.verify(store)["ok"]
    with mmreplay.open(store) as buffer:
        assert_shows(buffer, frames)


def import_with_damage(folder, kind, spans, place, filler):
    """The packet at `place` is to be that of a frame on which earlier ones build."""
    frames, path = write_dataset(folder / "set", {"top": kind}, spans), folder / "set/videos/top.mp4"
    packet = packets(path)[place]
    path.write_bytes(path.read_bytes().replace(packet, packet[:20].ljust(len(packet), filler)))
    with mock.patch("mmreplay.formats.costs.of_cameras", return_value=[]):  # which tries some frames
        mmreplay.import_dataset(folder / "set", folder / "store")
    return frames


def test_a_frame_that_builds_on_a_damaged_later_one_is_refused(tmp_path):
    import_with_damage(tmp_path, "h264", [(18, 50)], 19, b"\0")
    with mmreplay.open(tmp_path / "store") as buffer, pytest.raises(mmreplay.CorruptError):
        buffer.get(1, fields=["obs"])


@pytest.mark.parametrize(("kind", "first"), [("h264", 9), ("h264-open", 8)])
def test_repair_gives_up_just_the_frames_that_a_damaged_one_may_spoil(kind, first, tmp_path):
    frames = import_with_damage(
        tmp_path, kind, [(first, first + 2), (20, 41)], 10, b"\xff"
    )  # which no step shows
    assert mmreplay.verify(tmp_path / "store", repair=True)["lost"] == [[0, 2]]
    with mmreplay.open(tmp_path / "store") as buffer:
        assert_shows(buffer, frames)


def test_a_missing_decoder_is_not_taken_for_damage(store, monkeypatch):
    monkeypatch.setitem(video._DECODERS, "av1", "absent")
    monkeypatch.setattr(video._idle, "decoders", [])
    assert mmreplay.verify(store, repair=True)["lost"] == []
    with mmreplay.open(store) as buffer, pytest.raises(MissingLibraryError, match="decoder absent"):
        buffer.get(0)


def test_without_the_decoder_all_else_works(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr(video._idle, "decoders", [])
    assert mmreplay.verify(store)["ok"] and mmreplay.inspect(store)["steps"] == len(IDS)
    mmreplay.compact(store)
    mmreplay.copy(store, tmp_path / "copy")
    mmreplay.sync(store, tmp_path / "mirror")
    with mmreplay.open(tmp_path / "mirror") as buffer:
        assert buffer.get(0, fields=["action"])["action"] == SPANS[0][0]
        with pytest.raises(MissingLibraryError, match="pip install av"):
            buffer.get(0)


def test_the_summary_gives_the_cost_and_a_command_that_works(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = CliRunner().invoke(main, ["import", str(dataset[0]), "store"]).output.splitlines()
    assert lines[1].startswith("obs/top: h264, a key frame in 9; a frame takes ")
    assert lines[2].startswith("obs/wrist: av1, a key frame in 2; ")
    command = lines[3].partition(": mmreplay ")[2].split()
    assert "compression jpeg" in CliRunner().invoke(main, command).output
    with mmreplay.open("store") as buffer:
        assert np.abs(buffer.get(IDS)["obs"]["top"].astype(int) - dataset[1]["top"]).mean() < 6
        assert len(buffer.episodes) == len(SPANS)
