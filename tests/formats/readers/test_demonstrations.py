"""ALOHA, ManiSkill, imitation and Stable-Baselines, on files laid out as their recorders do it."""

import json
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.schema import trees

h5py, cv2, pyarrow = map(pytest.importorskip, ("h5py", "cv2", "pyarrow"))

LENGTHS = [3, 1, 5, 2, 2, 4, 1, 2, 3, 2, 6]
ENDS = np.cumsum(LENGTHS) - 1
IS_LAST = np.isin(np.arange(sum(LENGTHS)), ENDS)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 200)


def numbers(seed, *shape):
    return np.random.default_rng(seed).random(shape, np.float32)


def reddish(seed, rows, channels=3):
    return (numbers(seed, rows, 16, 24, channels) * 60 + [190, 90, 0, 40][:channels]).astype(np.uint8)


def everything(buffer):
    fields = ["obs", "action", "next_obs", "has_next_obs", "terminated", "truncated", "is_last"]
    fields += ["reward"] * (buffer.reward_space is not None) + ["extras"] * bool(buffer.extras)
    return buffer.get(buffer.ids(), fields=fields)


def joined(episodes):
    return trees.map(lambda *rows: np.concatenate(rows), *episodes)


def same(got, expected):
    got, expected = (dict(trees.items(tuple(x) if isinstance(x, list) else x)) for x in (got, expected))
    assert got.keys() == expected.keys()
    for path, values in got.items():
        np.testing.assert_array_equal(values, expected[path], strict=True)


def put(group, nest):
    for path, values in trees.items(nest):
        group[trees.name(path)] = values


def write_aloha(folder, storage="raw", **attributes):
    """Returns each episode as ALOHA's own loader gives it."""
    folder.mkdir()
    episodes = []
    for number, rows in enumerate(LENGTHS):
        cameras = {"cam_high": reddish(number, rows), "cam_low": reddish(number + 50, rows)}
        obs = {"qpos": numbers(number, rows, 14), "grip": np.full((rows, 3), 255, np.uint8)}
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, **attributes)
            put(file, {"observations": obs, "action": (action := numbers(number + 99, rows, 14))})
            for name, frames in cameras.items():
                encoded = [cv2.imencode(".jpg", frame)[1].ravel() for frame in frames]
                key = f"observations/images/{name}"
                if storage == "padded":
                    file[key] = [np.pad(data, (0, 2000 + number - len(data))) for data in encoded]
                elif storage == "strings":
                    file[key] = np.array([data.tobytes() for data in encoded])
                elif storage == "ragged":
                    dataset = file.create_dataset(key, (rows,), h5py.vlen_dtype(np.uint8))
                    for row, data in enumerate(encoded):
                        dataset[row] = data
                else:
                    file[key] = frames
                    continue
                cameras[name] = np.stack([cv2.imdecode(data, 1) for data in encoded])
            file["compress_len"] = np.zeros((2, rows), np.float32)
        episodes.append({"obs": {**obs, "images": cameras}, "action": action})
    return episodes


@pytest.mark.parametrize("storage", ["raw", "padded", "strings", "ragged"])
def test_aloha_gives_what_its_own_loader_gives(tmp_path, imported, storage):
    expected = joined(write_aloha(tmp_path / "task", storage))
    (tmp_path / "task/._episode_0.hdf5").write_bytes(b"\0\5\x16\7")
    report, buffer = imported(tmp_path / "task")
    got = everything(buffer)
    same({key: got[key] for key in expected}, expected)
    assert report["format"] == "aloha" and not buffer.extras and "fps" not in buffer.info
    assert (got["is_last"] == IS_LAST).all() and (got["has_next_obs"] == ~IS_LAST).all()
    assert buffer.episodes[10].info == {"name": "episode_10", "sim": False}
    red, _, blue = got["obs"]["images"]["cam_high"].mean((0, 1, 2))
    assert red > 200 > 50 > blue
    assert {camera["codec"] for camera in report.get("cameras", ())} == (
        set() if storage == "raw" else {"jpeg"}
    )


def test_aloha_keeps_a_rate_and_the_action_of_a_base(tmp_path, imported):
    episode = write_aloha(tmp_path / "task", fps=50)[2]
    with h5py.File(path := tmp_path / "task/episode_2.hdf5", "a") as file:
        file["base_action"] = base = numbers(0, 5, 2)
    _, buffer = imported(path)
    same(everything(buffer)["action"], {"action": episode["action"], "base_action": base})
    assert buffer.info["fps"] == 50
    with pytest.raises(DatasetError, match="episode_2.hdf5 has other keys"):
        imported(path.parent)


def test_a_damaged_aloha_episode_is_named(tmp_path, imported):
    write_aloha(folder := tmp_path / "task", "padded")
    with h5py.File(folder / "episode_5.hdf5", "a") as file:
        file["observations/images/cam_low"][2] = 0
    with pytest.raises(DatasetError, match="row 2 of observations/images/cam_low in episode_5.hdf5"):
        imported(folder)
    (folder / "episode_4.hdf5").write_bytes((folder / "episode_4.hdf5").read_bytes()[:3000])
    with pytest.raises(DatasetError, match="episode_4.hdf5: .*truncated"):
        imported(folder)


def trajectory(number, version=3):
    rows = LENGTHS[number]
    success = np.arange(rows) >= 2
    found = {"actions": numbers(number, rows, 2), "success": success}
    if version == 2:
        return found | {"env_states": numbers(number, rows + 1, 5)}
    return found | {
        "obs": {"agent": {"qpos": numbers(number, rows + 1, 3)}, "rgb": reddish(number, rows + 1)},
        "env_states": {"actors": {"cube": numbers(number + 1, rows + 1, 13)}},
        "rewards": numbers(number, rows),
        "terminated": success,
        "truncated": np.arange(rows) >= 4,
    }


def write_maniskill(folder, version=3):
    with h5py.File(folder / "trajectory.rgb.h5", "w") as file:
        for number in range(len(LENGTHS)):
            file.create_group(f"traj_{number}/obs/extra")
            put(file[f"traj_{number}"], trajectory(number, version))
    rate = {"control_freq": 25}
    about = {
        "env_info": {"env_id": "PickCube-v1", "env_kwargs": rate if version == 2 else {"sim_config": rate}},
        "episodes": [
            {"episode_id": number, "episode_seed": 7 * number, "elapsed_steps": rows}
            for number, rows in reversed(list(enumerate(LENGTHS)))
        ],
    }
    (path := folder / "trajectory.rgb.json").write_text(json.dumps(about))
    return path, about


def test_maniskill_keeps_final_observations_flags_and_seeds(tmp_path, imported):
    path, about = write_maniskill(tmp_path)
    report, buffer = imported(path)
    got, all_ = everything(buffer), [trajectory(number) for number in range(len(LENGTHS))]
    assert report == {"format": "maniskill", "steps": sum(LENGTHS), "episodes": len(LENGTHS), "notes": []}
    for ours, theirs in {"action": "actions", "reward": "rewards", "terminated": 0, "truncated": 0}.items():
        same(got[ours], joined([each[theirs or ours] for each in all_]))
    for prefix, rows in ("", slice(-1)), ("next_", slice(1, None)):
        for key, values in ("obs", got), ("env_states", got["extras"]):
            same(values[prefix + key], joined([trees.take(each[key], rows) for each in all_]))
    assert got["has_next_obs"].all() and (got["is_last"] == IS_LAST).all()
    assert [episode.info["episode_seed"] for episode in buffer.episodes] == list(range(0, 77, 7))
    assert buffer.info["fps"] == 25 and buffer.info["maniskill"] == {"env_info": about["env_info"]}


def test_maniskill_2_has_states_for_observations_and_is_done_on_success(tmp_path, imported):
    write_maniskill(tmp_path, version=2)
    report, buffer = imported(tmp_path / "trajectory.rgb.h5")
    got, all_ = everything(buffer), [trajectory(number, 2) for number in range(len(LENGTHS))]
    same(got["next_obs"], joined([each["env_states"][1:] for each in all_]))
    same(got["terminated"], joined([each["success"] for each in all_]))
    assert "states stand for them" in report["notes"][0] and buffer.info["fps"] == 25


def test_the_json_of_another_recording_is_refused_and_a_missing_one_noted(tmp_path, imported):
    path, about = write_maniskill(tmp_path)
    about["episodes"][0]["elapsed_steps"] = 9
    path.write_text(json.dumps(about))
    with pytest.raises(DatasetError, match="declares 9 steps, but traj_10 has 6"):
        imported(path)
    path.unlink()
    report, _ = imported(path.with_suffix(".h5"))
    assert report["notes"] == [
        "11 episodes lack their seeds and settings, since trajectory.rgb.json is missing"
    ]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def rollouts(lengths=LENGTHS):
    return [
        {"obs": numbers(at, rows + 1, 2, 3), "acts": np.arange(rows) % 4, "rews": numbers(at, rows)}
        for at, rows in enumerate(lengths)
    ]


def write_imitation(path, lengths=LENGTHS, as_arrow=False, **changes):
    terminal = np.arange(len(lengths)) != 2
    if not as_arrow:
        infos = np.full(sum(lengths), Trap())
        arrays = joined(rollouts(lengths)) | {"terminal": terminal, "indices": np.cumsum(lengths[:-1])}
        np.savez_compressed(path, **arrays | {"infos": infos} | changes)
        return path
    path.mkdir()
    rows = [trees.map(np.ndarray.tolist, each) for each in rollouts()]
    list_, real = pyarrow.list_, pyarrow.float32()
    kinds = {"obs": list_(list_(list_(real))), "acts": list_(pyarrow.int64()), "rews": list_(real)}
    table = pyarrow.Table.from_pylist(rows, pyarrow.schema(kinds)).append_column("terminal", [terminal])
    for name, column in changes.items():
        table = table.append_column(name, [column])
    for name, part in ("b.arrow", table[:4]), ("a.arrow", table[4:]):
        with pyarrow.ipc.new_stream(str(path / name), table.schema) as stream:
            stream.write_table(part, 3)
    files = [{"filename": name} for name in ("b.arrow", "a.arrow")]
    (path / "state.json").write_text(json.dumps({"_data_files": files}))
    (path / "dataset_info.json").write_text(json.dumps({"features": dict.fromkeys(table.column_names, {})}))
    return path


@pytest.mark.parametrize("as_arrow", [False, True])
def test_imitation_has_final_observations_and_fragments(tmp_path, imported, as_arrow):
    path = write_imitation(tmp_path / "final.npz", as_arrow=as_arrow)
    report, buffer = imported(path)
    got, ended = everything(buffer), IS_LAST & (np.arange(sum(LENGTHS)) != ENDS[2])
    for key, rows in ("obs", slice(-1)), ("next_obs", slice(1, None)):
        same(got[key], joined([each["obs"][rows] for each in rollouts()]))
    same([got["action"], got["reward"]], [joined(rollouts())[key] for key in ("acts", "rews")])
    assert (got["is_last"] == ended).all() and not (got["terminated"] | got["truncated"]).any()
    assert (report["format"], report["episodes"], buffer.action_space) == ("imitation", 11, Discrete(4))
    assert len(report["notes"]) == 2 and "--ending terminated" in report["notes"][1]
    assert (everything(imported(path, ending="terminated")[1])["terminated"] == ended).all()
    got = everything(imported(path, ending="truncated")[1])
    assert (got["truncated"] == ended).all() and not got["terminated"].any()


@pytest.mark.parametrize("ending", [None, "terminated"])
def test_the_last_info_of_imitation_tells_a_time_limit_from_a_terminal_state(tmp_path, imported, ending):
    limit, fall = (json.dumps({"TimeLimit.truncated": flag}) for flag in (True, False))
    lasts = [limit, fall, fall, "{}", "[", None, "3", *[limit] * 4]
    infos = [[fall] * (rows - 1) + [last] for rows, last in zip(LENGTHS, lasts, strict=True)]
    path = write_imitation(tmp_path / "final", as_arrow=True, infos=infos)
    got = everything(imported(path, ending=ending)[1])
    assert np.flatnonzero(got["truncated"]).tolist() == [ENDS[n] for n in (0, 7, 8, 9, 10)]
    assert np.flatnonzero(got["terminated"]).tolist() == [
        ENDS[n] for n in ((1, 3, 4, 5, 6) if ending else (1,))
    ]


def test_one_trajectory_of_imitation_has_no_indices(tmp_path, imported):
    assert imported(write_imitation(tmp_path / "one.npz", [4]))[0]["steps"] == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": ENDS[:-1][::-1]}, "indices must be whole numbers that rise"),
        ({"terminal": np.ones(3, bool)}, "a flag for each trajectory"),
        ({"obs": np.zeros((31, 2))}, "has 31 rows, where 42"),
        ({"obs": np.full(42, Trap())}, "pickled objects"),
    ],
)
def test_imitation_arrays_that_do_not_fit_are_refused(tmp_path, imported, changes, message):
    with pytest.raises(DatasetError, match=message):
        imported(write_imitation(tmp_path / "bad.npz", **changes))


def write_expert(path, **changes):
    rows = sum(LENGTHS)
    arrays = {"obs": numbers(0, rows, 4), "actions": np.arange(rows)[:, None] % 3}
    arrays |= {"rewards": numbers(1, rows, 1), "episode_starts": np.roll(IS_LAST, 1), **changes}
    np.savez(path, **arrays, episode_returns=np.zeros(len(LENGTHS)))
    return arrays


def test_stable_baselines_episodes_end_before_each_start(tmp_path, imported):
    arrays = write_expert(tmp_path / "expert.npz")
    report, buffer = imported(tmp_path / "expert.npz")
    got = everything(buffer)
    same([got["obs"], got["action"]], [arrays["obs"], arrays["actions"][:, 0]])
    same(got["next_obs"][~IS_LAST], arrays["obs"][1:][~IS_LAST[:-1]])
    same(
        [got["reward"], got["terminated"], got["has_next_obs"]], [arrays["rewards"][:, 0], IS_LAST, ~IS_LAST]
    )
    assert (report["format"], buffer.action_space, len(report["notes"])) == (
        "stable-baselines",
        Discrete(3),
        1,
    )


@pytest.mark.parametrize(("channels", "suffix"), [(1, "jpg"), (3, "jpg"), (4, "png")])
def test_stable_baselines_pictures_are_those_of_its_loader(tmp_path, imported, channels, suffix):
    (folder := tmp_path / "recorded_images").mkdir()
    names, expected = [f"{row}.{suffix}" for row in range(sum(LENGTHS))], []
    order = slice(None, None, -1 if channels == 3 else 1)
    for name, frame in zip(names, reddish(0, len(names), channels), strict=True):
        cv2.imwrite(str(folder / name), frame[..., order])
        expected.append(cv2.imread(str(folder / name), cv2.IMREAD_UNCHANGED).reshape(frame.shape)[..., order])
    write_expert(tmp_path / "pong.npz", obs=[f"C:\\runs\\recorded_images\\{name}" for name in names])
    same(everything(imported(tmp_path / "pong.npz")[1])["obs"], np.stack(expected))
    (folder / names[7]).unlink()
    with pytest.raises(DatasetError, match=f"recorded_images/{names[7]} is missing"):
        imported(tmp_path / "pong.npz")
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(DatasetError, match="which is not beside it"):
        imported(tmp_path / "pong.npz")


def test_a_pickle_of_demonstrations_is_never_loaded(tmp_path, imported):
    (tmp_path / "final.pkl").write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(DatasetError, match="not a zip file"):
        imported(tmp_path / "final.pkl", format="imitation")
    write_expert(tmp_path / "expert.npz", obs=np.full(sum(LENGTHS), Trap()))
    with pytest.raises(DatasetError, match="pickled objects"):
        imported(tmp_path / "expert.npz")
