"""The files are written, and the real one is read, with Google's protobuf and CRC libraries."""

import functools
import io
import json
import struct
import zlib

import google_crc32c
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal
from PIL import Image

from mmreplay.buffer import engine_of
from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.readers import rlds

pytest.importorskip("google.protobuf")


@functools.cache
def example_class():
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {  # a field is its name, whether it repeats, and its type
        "Bytes": [("value", True, 12)],
        "Floats": [("value", True, 2)],
        "Integers": [("value", True, 3)],
        "Feature": [("bytes", False, "Bytes"), ("floats", False, "Floats"), ("integers", False, "Integers")],
        "Entry": [("key", False, 9), ("value", False, "Feature")],
        "Features": [("entries", True, "Entry")],
        "Example": [("features", False, "Features")],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, repeats, kind) in enumerate(fields, 1):
            kind = {"type": 11, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=3 if repeats else 1, **kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def summed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def record(values):
    example = example_class()()
    for key, value in values.items():
        feature = example.features.entries.add(key=key).value
        if isinstance(value, list):
            feature.bytes.value.extend(value)
        else:
            (feature.floats if value.dtype.kind == "f" else feature.integers).value.extend(
                (value + 0).ravel().tolist()
            )
    data = example.SerializeToString()
    return summed(struct.pack("<Q", len(data))) + summed(data)


def tensor(dtype, *shape, encoding="none", kind="tensor"):
    return {kind: {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def group(**members):
    return {"featuresDict": {"features": members}}


def sequence(feature):
    return {"sequence": {"feature": feature, "length": "-1"}}


def episode(rows, first=0, terminal=False, last=True, **more):
    at = np.arange(rows)
    is_step = (at < rows - 1) | (not last)
    steps = {
        "observation": (first + at)[:, None] + np.array([0.0, 0.5]),
        "action": -(first + at) * is_step,
        "reward": at * 0.25 * is_step,
        "is_first": at == 0,
        "is_last": (at == rows - 1) & last,
        "is_terminal": (at == rows - 1) & terminal,
    }
    return {f"steps/{key}": value for key, value in (steps | more).items()}


def write(folder, episodes, splits=("train",), metadata=None, name="toy", **features):
    folder = folder / "toy" / "1.0.0"
    folder.mkdir(parents=True)
    steps = {flag: tensor("bool") for flag in ("is_first", "is_last", "is_terminal")}
    steps |= {"observation": tensor("float64", 2), "action": tensor("int32"), "reward": tensor("float32")}
    top = group(steps=sequence(group(**steps | features)), **metadata or {})
    (folder / "features.json").write_text(json.dumps(top))
    listed = [{"name": split, "shardLengths": ["1", str(len(episodes) - 1)]} for split in splits]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": listed}))
    for split in splits:
        for number, part in enumerate([episodes[:1], episodes[1:]]):
            shard = folder / f"{name}-{split}.tfrecord-0000{number}-of-00002"
            shard.write_bytes(b"".join(map(record, part)))
    return folder


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def load(imported):
    def load(path, **options):
        report, buffer = imported(path, format="rlds", **options)
        ids = np.arange(report["steps"])
        batch = buffer.get(ids) | buffer.get(ids, fields=("is_last", "has_next_obs"))
        return batch, [episode.info for episode in buffer.episodes], " ".join(report["notes"])

    return load


def test_bridge_data_equals_its_reading_by_protobuf(real_data, load, imported):
    batch, infos, notes = load(real_data / "rlds")
    data, at, lists = next(real_data.glob("rlds/*/*/*.tfrecord-*")).read_bytes(), 0, {}
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        for entry in example_class().FromString(data[at + 12 : at + 12 + size]).features.entries:
            lists.setdefault(entry.key, []).extend(entry.value.ListFields()[0][1].value)
        at += size + 16
    assert (len(batch["id"]), len(infos)) == (250, 25)
    for key, values in [
        ("action", batch["action"]),
        ("reward", batch["reward"]),
        ("observation/state", batch["obs"]["state"]),
        ("language_embedding", batch["extras"]["language_embedding"]),
    ]:
        assert_array_equal(values.ravel(), np.float32(lists[f"steps/{key}"]), strict=True)
    for camera in ("image_0", "image_1", "image_2", "image_3"):
        frames = [np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in lists[f"steps/observation/{camera}"]]
        assert_array_equal(batch["obs"][camera], frames)
    with imported(real_data / "rlds")[1] as buffer:
        kept = engine_of(buffer).frames(buffer.ids(), ("obs", "image_0"))
    assert [frame.group.packets[0].data for frame in kept] == lists["steps/observation/image_0"]
    assert [i["language_instruction"].encode() for i in infos] == lists["steps/language_instruction"][::10]
    assert [i["episode_id"] for i in infos] == lists["episode_metadata/episode_id"]
    assert_array_equal(batch["has_next_obs"], np.arange(250) % 10 != 9)
    assert not batch["truncated"].any()
    assert "split val: its files are absent" in notes


@pytest.mark.parametrize("piece", [1, 128, 192, 1 << 20])
def test_the_last_row_is_the_final_observation_only_where_it_says_so(tmp_path, load, monkeypatch, piece):
    monkeypatch.setattr(reading, "PIECE_BYTES", piece)
    episodes = [episode(4, terminal=True), episode(1), episode(3, 10), episode(2, 20, last=False)]
    batch, _, notes = load(write(tmp_path, episodes))
    assert_array_equal(batch["obs"][:, 0], np.float64([0, 1, 2, 10, 11, 20, 21]), strict=True)
    assert_array_equal(batch["action"], np.int32([0, -1, -2, -10, -11, -20, -21]), strict=True)
    assert_array_equal(batch["next_obs"][:6, 0], [1, 2, 3, 11, 12, 21])
    assert_array_equal(batch["has_next_obs"], [1, 1, 1, 1, 1, 1, 0])
    assert_array_equal(batch["terminated"], [0, 0, 1, 0, 0, 0, 1])
    assert_array_equal(batch["truncated"], [0, 0, 0, 0, 1, 0, 0])
    assert_array_equal(batch["is_last"], [0, 0, 1, 0, 1, 0, 1])
    assert "in 1 episode, there is no step" in notes
    assert "--last-action drop" in notes


def test_the_user_settles_the_last_action(tmp_path, load):
    folder = write(tmp_path, [episode(3, terminal=True), episode(2, 10, last=False)])
    kept, dropped = (load(folder, last_action=choice)[0] for choice in ("keep", "drop"))
    assert_array_equal(kept["action"], [0, -1, 0, -10, -11])
    assert_array_equal(kept["terminated"], [0, 0, 1, 0, 1])
    assert_array_equal(kept["has_next_obs"], [1, 1, 0, 1, 0])
    assert_array_equal(dropped["next_obs"][:, 0], [1, 2, 11])
    assert not dropped["truncated"].any()


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({"reward": np.array([0, 0, 1.0])}, 3),
        ({"action": np.array([0, 0, 2])}, 3),
        ({"reward": np.array([1, 1, np.nan])}, 2),
    ],
)
def test_a_last_row_with_a_real_reward_or_action_is_a_step(tmp_path, load, changes, steps):
    batch = load(write(tmp_path, [episode(3, terminal=True, **changes)]))[0]
    assert batch["terminated"].tolist() == [False] * (steps - 1) + [True]
    assert batch["has_next_obs"][-1] == (steps == 2)


@pytest.mark.parametrize("piece", [1, 192, 1 << 20])
def test_no_step_leads_across_a_reset_within_a_record(tmp_path, load, monkeypatch, piece):
    monkeypatch.setattr(reading, "PIECE_BYTES", piece)
    parts = [episode(3, terminal=True), episode(2, 10, last=False), episode(3, 20)]
    batch, infos, _ = load(
        write(tmp_path, [{key: np.concatenate([p[key] for p in parts]) for key in parts[0]}])
    )
    assert_array_equal(batch["obs"][:, 0], [0, 1, 10, 11, 20, 21])
    assert_array_equal(batch["next_obs"][:, 0], [1, 2, 11, 0, 21, 22])
    assert_array_equal(batch["is_last"], [0, 1, 0, 1, 0, 1])
    assert len(infos) == 3


def test_the_final_observations_that_tfds_makes_up_for_d4rl_are_unknown(tmp_path, load):
    folder = write(tmp_path, [episode(3, terminal=True), episode(3)], name="d4rl_mujoco_hopper")
    batch, _, notes = load(folder)
    assert_array_equal(batch["has_next_obs"], [1, 0, 1, 0])
    assert_array_equal(batch["terminated"], [0, 1, 0, 0])
    assert_array_equal(batch["truncated"], [0, 0, 0, 1])
    assert "made up" in notes


def test_a_class_label_is_a_discrete_action(tmp_path, imported):
    folder = write(
        tmp_path, [episode(3, action=np.array([4, 1, 0]))], action={"classLabel": {"numClasses": "6"}}
    )
    buffer = imported(folder)[1]
    assert (buffer.action_space, buffer.get([0, 1])["action"].tolist()) == (spaces.Discrete(6), [4, 1])


def test_every_encoding_is_exact(tmp_path, load):
    rng = np.random.default_rng(0)
    pixels, depth = rng.integers(0, 256, (3, 4, 5, 3), np.uint8), rng.random((3, 4, 5, 1), np.float32)
    wide = rng.integers(-(2**63), 2**63, (3, 9000)) >> rng.integers(0, 64, (3, 9000))
    raw = np.array([[0.1, 0], [0, 0], [1 / 3, 0]])  # ends in zero bytes
    values = {
        "observation/camera/rgb": [png(frame) for frame in pixels],
        "observation/camera/depth": [png(frame.view(np.uint8)) for frame in depth],
        "observation/order": [b"go"] * 3,
        "wide": wide,
        "raw": [row.tobytes() for row in raw],
        "packed": [zlib.compress(row.tobytes()) for row in raw],
        "own/value": [row.tobytes() for row in raw],
        "own/shape": np.array([[2, 1]] * 3),
        "even/ragged_flat_values": np.arange(6),
        "even/ragged_row_lengths_0": np.array([2, 2, 2]),
        "uneven/ragged_flat_values": np.arange(6),
        "uneven/ragged_row_lengths_0": np.array([1, 2, 3]),
        "goal": ["größer".encode()] * 3,
    }
    said = [["", "a", "b"], ["ü" * 5000, "x\0", "\udcff"]]
    metadata = {"episode_metadata/seed": np.array([7]), "tags": [b"a", b"b"]}
    episodes = [
        episode(3, last=False, **values, said=[text.encode(errors="surrogateescape") for text in texts])
        | metadata
        for texts in said
    ]
    camera = group(
        rgb=tensor("uint8", -1, -1, 3, kind="image"), depth=tensor("float32", 4, 5, 1, kind="image")
    )
    folder = write(
        tmp_path,
        episodes,
        metadata={"episode_metadata": group(seed=tensor("int64")), "tags": sequence({"text": {}})},
        observation=group(camera=camera, order=tensor("string")),
        wide=tensor("int64", 9000),
        raw=tensor("float64", 2, encoding="bytes"),
        packed=tensor("float64", -1, encoding="zlib"),
        own=tensor("float64", -1, -1, encoding="bytes"),
        even=sequence(tensor("int16")),
        uneven=sequence(tensor("int16")),
        goal={"text": {}},
        said={"text": {}},
        sound={"audio": {}},
    )
    batch, infos, notes = load(folder)
    extras = batch["extras"]
    assert_array_equal(batch["obs"]["camera"]["rgb"][3:], pixels, strict=True)
    assert_array_equal(batch["obs"]["camera"]["depth"][3:], depth, strict=True)
    assert batch["obs"]["order"].tolist() == ["go"] * 6
    even = np.arange(6, dtype=np.int16).reshape(3, 2)
    for name, expected in {
        "wide": wide,
        "raw": raw,
        "packed": raw,
        "own": raw[..., None],
        "even": even,
    }.items():
        assert_array_equal(extras[name][3:], expected, strict=True)
    assert extras["said"].tolist() == said[0] + said[1]
    assert infos == [{"split": "train", "seed": 7, "tags": ["a", "b"], "goal": "größer"}] * 2
    assert "skipped steps/uneven" in notes
    assert "skipped steps/sound" in notes


def test_the_older_schema_is_read(tmp_path, load):
    def old(kind, **content):
        return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}

    folder = write(tmp_path, [episode(3)])
    flag, state = old("Tensor", shape=[], dtype="bool"), old("Tensor", shape=[2], dtype="float32")
    steps = old("Dataset", feature=old("FeaturesDict", is_first=flag, is_last=flag, observation=state))
    (folder / "features.json").write_text(json.dumps(old("FeaturesDict", steps=steps)))
    batch = load(folder)[0]
    assert_array_equal(batch["next_obs"], [[1, 1.5], [2, 2.5]])
    assert not batch["truncated"].any()
    assert "reward" not in batch


def test_the_schema_of_tfds_4_5_nests_json_text(tmp_path, load):
    def as_text(members):
        return {"type": "features_dict.FeaturesDict", "content": json.dumps({"features": members})}

    folder = write(tmp_path, [episode(3)])
    step = as_text(
        {"is_first": tensor("bool"), "is_last": tensor("bool"), "observation": tensor("float32", 2.0)}
    )
    steps = {"pythonClassName": "dataset_feature.Dataset"}
    steps["jsonFeature"] = {"json": json.dumps({"feature": step, "length": None})}
    (folder / "features.json").write_text(json.dumps(as_text({"steps": steps})))
    assert_array_equal(load(folder)[0]["next_obs"], [[1, 1.5], [2, 2.5]])


@pytest.mark.parametrize(
    ("feature", "cause"),
    [
        (tensor("int32", "two"), "shape in tensor in steps/action in features.json"),
        (tensor("Int32"), "dtype in tensor in steps/action in features.json"),
        ({"sequence": {}}, "lacks feature"),
    ],
)
def test_a_wrong_feature_is_named_by_file_and_key(tmp_path, load, feature, cause):
    with pytest.raises(DatasetError, match=cause):
        load(write(tmp_path, [episode(3)], action=feature))


def test_splits_and_single_shards_can_be_chosen(tmp_path, load):
    folder = write(tmp_path, [episode(3), episode(2, 10)], splits=("easy", "hard"))
    assert rlds.matches(folder.parent)
    with pytest.raises(DatasetError, match=r"--split.*easy, hard"):
        load(folder)
    assert_array_equal(load(folder, split="hard")[0]["action"], [0, -1, -10])
    assert_array_equal(load(folder / "toy-hard.tfrecord-00001-of-00002")[0]["action"], [-10])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "fails its CRC"),
        (lambda data: b"\xff" + data[1:], "length of the record"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: summed(struct.pack("<Q", 2**60)) + data[12:], "declares 1,152"),
        (lambda data: b"", "has 0 episodes"),
        (lambda data: None, "00001-of-00002 is missing"),
        (lambda data: summed(struct.pack("<Q", 2)) + summed(b"\x0a\x7f"), "no tf.train.Example"),
        (lambda data: record(episode(3, action=np.arange(4))), "steps/action has 4 values"),
        (lambda data: record(episode(3, action=np.full(3, 2**40))), "int32 cannot hold"),
        (lambda data: record(episode(3, action=np.zeros(3))), "another type"),
    ],
)
def test_damage_is_named(tmp_path, load, damage, cause):
    shard = write(tmp_path, [episode(3), episode(3)]) / "toy-train.tfrecord-00001-of-00002"
    data = damage(shard.read_bytes())
    shard.unlink() if data is None else shard.write_bytes(data)
    with pytest.raises(DatasetError, match=cause):
        load(shard.parent)


@pytest.mark.parametrize(("shape", "cause"), [((2,), "unpacks to over 16"), ((10**6, 10**6), "declares")])
def test_declared_sizes_bound_what_is_allocated(tmp_path, load, shape, cause):
    bomb = episode(2, observation=[zlib.compress(bytes(1 << 20))] * 2)
    with pytest.raises(DatasetError, match=cause):
        load(write(tmp_path, [bomb], observation=tensor("float64", *shape, encoding="zlib")))


def test_a_record_that_lacks_a_feature_is_named_by_file_and_key(tmp_path, imported):
    records = [episode(3, 1, True, True), episode(3, 1, True, True)]
    del records[1]["steps/action"]
    with pytest.raises(DatasetError, match=r"byte 0 of toy-train\S+00001-of-00002 lacks steps/action"):
        imported(write(tmp_path, records))


def test_episodes_say_their_split_and_their_task(tmp_path, load):
    episodes = [
        episode(2, first, language_instruction=[text] * 2) for first, text in [(1, b"go"), (5, b"stop")]
    ]
    folder = write(tmp_path, episodes, splits=("train", "val"), language_instruction={"text": {}})
    _, infos, _ = load(folder, split="all")
    found = [(info["split"], info["task"]) for info in infos]
    assert found == [("train", "go"), ("train", "stop"), ("val", "go"), ("val", "stop")]
    (folder / "toy-train.tfrecord-00000-of-00002").write_bytes(b"not read")
    batch, infos, _ = load(folder, split="all", episodes=[1, 2])
    assert ([info["split"] for info in infos], batch["action"].tolist()) == (["train", "val"], [-5, -1])


def test_a_dropped_camera_is_not_decoded(tmp_path, load):
    camera = tensor("uint8", 4, 4, 3, kind="image")
    folder = write(tmp_path, [episode(2, camera=[b"damaged"] * 2)] * 2, camera=camera)
    with pytest.raises(DatasetError, match="damaged"):
        load(folder)
    assert "extras" not in load(folder, drop="camera")[0]
