import numpy as np
import pytest

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.readers import d4rl, minari, robomimic
from mmreplay.schema import trees

h5py = pytest.importorskip("h5py")

LENGTHS = [3, 1, 5, 2, 2, 4, 1, 2, 3, 2, 6, 2]


def demo(number):
    rng, steps = np.random.default_rng(number), LENGTHS[number]
    seen = {
        "image": rng.integers(0, 256, (steps + 1, 16, 16, 3), np.uint8),
        "eef": rng.random((steps + 1, 3)),
    }
    return {
        "actions": rng.random((steps, 2)),
        "rewards": rng.random(steps),
        "dones": (np.arange(steps) >= 1).astype(int),
        "states": rng.random((steps, 4)),
        "obs": trees.map(lambda rows: rows[:-1], seen),
        "next_obs": trees.map(lambda rows: rows[1:], seen),
    }


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 4000)

    def written(**changes):
        with h5py.File(tmp_path / "demo.hdf5", "w") as file:
            for number, steps in enumerate(LENGTHS):
                for path, values in trees.items(demo(number) | changes):
                    file[f"data/demo_{number}/{trees.name(path)}"] = (
                        values(steps) if callable(values) else values
                    )
                file[f"data/demo_{number}"].attrs.update(num_samples=steps, success=True)
            file["data"].attrs.update(total=sum(LENGTHS), env_args='{"env_name": "Lift"}')
            file["mask/valid"] = np.array(["demo_10", "demo_2"], "S")
        return tmp_path / "demo.hdf5"

    return written


def same(got, expected):
    assert trees.map(lambda rows: rows.dtype, got) == trees.map(lambda rows: rows.dtype, expected)
    trees.map(np.testing.assert_array_equal, got, expected)


def test_each_demonstration_is_an_episode_whatever_its_dones(written, imported):
    path = written()
    assert robomimic.matches(path) and not d4rl.matches(path) and not minari.matches(path)
    report, buffer = imported(path, format="robomimic")
    assert report["episodes"] == 12
    assert "the 21 steps marked done are terminated" in report["notes"][0]
    for number, stored in enumerate(buffer.episodes):
        batch, expected = buffer.get(stored.ids), demo(number)
        got = {key: batch[key] for key in ("obs", "next_obs")} | batch["extras"]
        same(got | {"actions": batch["action"], "rewards": batch["reward"]}, expected)
        assert (batch["terminated"] == expected["dones"]).all() and not batch["truncated"].any()
    assert buffer.episodes[10].info == {
        "name": "demo_10",
        "num_samples": 6,
        "success": True,
        "splits": ["valid"],
        "split": "valid",
    }
    assert buffer.episodes[0].info["split"] == ""
    assert buffer.info["robomimic"]["env_args"] == {"env_name": "Lift"}


def test_a_split_and_columns_choose_what_is_imported(written, imported):
    columns = {"obs": "eef", "terminated": "dones"}
    report, buffer = imported(written(), format="robomimic", split="valid", columns=columns)
    assert [stored.info["name"] for stored in buffer.episodes] == ["demo_2", "demo_10"]
    batch = buffer.get(buffer.episodes[1].ids)
    same((batch["obs"], batch["next_obs"]), (demo(10)["obs"]["eef"], demo(10)["next_obs"]["eef"]))
    assert batch["terminated"].tolist() == [False] + [True] * 5
    assert "image" in report["notes"][0]
    with pytest.raises(DatasetError, match="no split 'test'; it has valid"):
        imported(written(), format="robomimic", split="test")
    with pytest.raises(DatasetError, match=r"no 'wrist'.*obs/eef"):
        imported(written(), format="robomimic", columns={"obs": ["wrist"]})


@pytest.fixture
def isaac(written):
    """The joints are at t before action t."""
    states = {"robot": {"joints": lambda steps: np.arange(1.0, steps + 1)[:, None].repeat(300, 1)}}
    usual = dict(rewards=None, dones=None, next_obs=None, states=states)
    return lambda **changes: written(
        **usual | {"initial_state": {"robot": {"joints": np.zeros((1, 300))}}} | changes
    )


def test_isaac_labs_states_come_after_their_action(isaac, imported):
    buffer = imported(isaac(), format="robomimic")[1]
    batch = buffer.get(buffer.episodes[0].ids, fields=("has_next_obs", "next_obs", "extras"))
    assert (buffer.reward_space, batch["has_next_obs"].tolist()) == (None, [True, True, False])
    same(batch["next_obs"]["eef"][:2], demo(0)["obs"]["eef"][1:])
    joints = {key: value["robot"]["joints"][:, 0].tolist() for key, value in batch["extras"].items()}
    assert joints == {"states": [0, 1, 2], "next_states": [1, 2, 3]}
    batch = imported(isaac(obs=None))[1].get([0, 1, 2])
    assert [batch[key]["joints"][:, 0].tolist() for key in ("obs", "next_obs")] == [[0, 1, 2], [1, 2, 3]]
    assert set(imported(isaac(initial_state={"other": np.ones((1, 2))}))[1].extras) == {"next_states"}


def test_raw_demonstrations_observe_their_states(written, imported):
    report, buffer = imported(written(obs=None, next_obs=None), format="robomimic")
    same(buffer.get(buffer.episodes[2].ids)["obs"], demo(2)["states"])
    assert "states" in report["notes"][0]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("actions", None, "demo_5 has no array of actions"),
        ("actions", np.ones((3, 2)), "demo_5 declares 4 steps"),
        ("rewards", np.ones(3), "demo_5/rewards has 3 rows"),
        ("obs/eef", np.ones((4, 9)), "demo_5/obs/eef.*differs between episodes"),
        ("obs/eef", np.ones((2, 3)), "demo_5 has other keys"),
    ],
)
def test_a_damaged_demonstration_is_named(written, imported, name, values, message):
    path = written()
    with h5py.File(path, "a") as file:
        del file["data/demo_5"][name]
        if values is not None:
            file["data/demo_5"][name] = values
    with pytest.raises(DatasetError, match=message):
        imported(path, format="robomimic")


@pytest.mark.parametrize(
    ("env_args", "fps"),
    [
        ('{"env_kwargs": {"control_freq": 20}}', 20),
        ('{"env_kwargs": {}, "sim_args": {"dt": 0.01, "decimation": 3}}', 33.333333333),
        ('{"sim_args": {"dt": 0, "decimation": 3}}', None),
        ("not JSON", None),
    ],
)
def test_the_rate_and_the_main_split_are_kept(written, imported, env_args, fps):
    with h5py.File(written(), "a") as file:
        file["data"].attrs["env_args"], path = env_args, file.filename
        file["mask/20_percent"] = np.array(["demo_0", "demo_2", "demo_3"], "S")
        file["mask/train"] = np.array(["demo_0", "demo_1"], "S")
    _, buffer = imported(path, episodes=range(5))
    assert buffer.info.get("fps") == fps
    assert [episode.info["split"] for episode in buffer.episodes] == [
        "train",
        "train",
        "valid",
        "20_percent",
        "",
    ]


def test_what_is_left_out_is_not_read(written, imported):
    with h5py.File(written(), "a") as file:
        path = file.filename
        for name in ("demo_2/obs/image", "demo_2/next_obs/image", "demo_3/obs/eef"):
            shape = file["data"][name].shape
            del file["data"][name]
            file["data"].create_dataset(name, shape, np.uint8, chunks=True)  # and never written
    with pytest.raises(DatasetError, match="demo_2/obs/image"):
        imported(path, episodes=[2])
    report, buffer = imported(path, episodes=[10, 2], drop=["image", "states"], rename={"obs/eef": "obs"})
    assert [episode.info["name"] for episode in buffer.episodes] == ["demo_2", "demo_10"]
    batch = buffer.get(buffer.episodes[1].ids)
    same((batch["obs"], batch["next_obs"]), (demo(10)["obs"]["eef"], demo(10)["next_obs"]["eef"]))
    assert list(batch["extras"]) == ["dones"]
    assert len(report["notes"]) == 1 and "the 9 steps marked done" in report["notes"][0]
