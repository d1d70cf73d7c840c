"""`episodes`, `drop` and `rename` do the same in `import_dataset`, `copy` and `export`."""

import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from played import NUMBER, assert_same, episodes, play

import mmreplay
from mmreplay_cli.main import main

PAIR = spaces.Box(-9, 9, (2,), np.float32)
CAMERA = spaces.Box(0, 255, (2, 16, 16), np.uint8)
OBS = spaces.Dict({"camera": CAMERA, "arms": spaces.Tuple([NUMBER, PAIR, PAIR]), "cost": NUMBER})
NAMES = {"obs/arms/1": ["a", "b"], "obs/arms/2": ["c", "d"], "action": ["e", "f"]}


@pytest.fixture
def store(make):
    buffer = make(OBS, PAIR, extras={"cost": NUMBER, "heat": NUMBER}, frame_stack=2)
    buffer.info["names"] = NAMES
    return play(buffer, 60, has_finals=True)


def through(way, store, folder, **choice):
    """A new store, to which the choice was applied in one of the three calls."""
    if way == "copy":
        mmreplay.copy(store, folder / "new", **choice)
    else:
        call, format = way.split()
        mmreplay.export(store, folder / "file", format=format, **(choice if call == "export" else {}))
        mmreplay.import_dataset(folder / "file", folder / "new", **(choice if call == "import" else {}))
    return folder / "new"


WAYS = [
    "copy",
    "export npz",
    "export zarr",
    "export minari",
    "import parquet",
    "import zarr",
    "import minari",
]


@pytest.mark.parametrize("way", WAYS)
def test_the_three_calls_choose_alike(store, tmp_path, monkeypatch, way):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 5000)
    whole, numbers = list(episodes(store)), [0, 2, 3, 6]
    rename = {"obs/cost": "extras/price", "heat": "warmth/now", "arms": "limbs"}
    new = through(way, store, tmp_path, episodes=numbers, drop=["camera", "obs/arms/1"], rename=rename)
    for (found, _, ending), number in zip(episodes(new), numbers, strict=True):
        old, _, old_ending = whole[number]
        renamed = {
            "obs/arms/0": "obs/limbs/0",
            "obs/arms/2": "obs/limbs/1",
            "extras/heat": "extras/warmth/now",
        }
        renamed |= {f"next_{a}": f"next_{b}" for a, b in renamed.items()} | {"obs/cost": "extras/price"}
        gone = ("obs/camera", "obs/arms/1", "next_obs/cost")
        if way != "copy":
            del found["priority"], old["priority"]
        assert_same(found, {renamed.get(key, key): old[key] for key in old if not key.endswith(gone)})
        assert ending == old_ending.replace("open", "cut")
    with mmreplay.open(new) as buffer:
        assert buffer.info["names"] == {"obs/limbs/1": ["c", "d"], "action": ["e", "f"]}


@pytest.mark.parametrize("way", ["copy", "export npz", "import npz"])
@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ({"episodes": [1, 900]}, r"no episode 900; the source has \d+, numbered from 0"),
        ({"episodes": []}, "episodes is empty"),
        ({"episodes": "0,3"}, "must be a list of numbers"),
        ({"episodes": [True, False]}, "must be integers"),
        ({"drop": "wrist"}, "'wrist' of --drop .* is no field; the fields are .*obs/camera"),
        ({"drop": "cost"}, "could be extras/cost, obs/cost"),
        ({"drop": "obs"}, "no observation would be left"),
        ({"drop": [""]}, "no name of a field"),
        ({"rename": {"wrist": "hand"}}, "'wrist' of --rename .* is no field"),
        ({"rename": {"camera": "arms"}}, "would both be at obs/arms"),
        ({"rename": {"heat": "obs/heat"}}, "cannot become an observation"),
        ({"rename": {"action": "extras"}}, "needs a name among the extras"),
        ({"rename": ["a=b"]}, "a dict from old to new"),
    ],
)
def test_a_wrong_choice_is_refused_and_leaves_nothing(store, tmp_path, way, choice, cause):
    with pytest.raises(mmreplay.Error, match=cause):
        through(way, store, tmp_path, **choice)
    assert not [path for path in tmp_path.iterdir() if "new" in path.name]


def test_a_dropped_camera_of_a_store_is_not_read(make, tmp_path):
    buffer = make(OBS, PAIR, compression="none")
    play(buffer, 20)
    buffer.close()
    for file in buffer.path.glob("0/*camera/c.*"):
        file.write_bytes(b"\1" * file.stat().st_size)
    with pytest.raises(mmreplay.CorruptError):
        mmreplay.copy(buffer.path, tmp_path / "whole")
    assert mmreplay.copy(buffer.path, tmp_path / "new", drop="camera")["steps"] == 20


def test_a_refused_merge_names_the_drop_that_allows_it(make, tmp_path):
    first = play(make(spaces.Dict({"state": PAIR, "top view": CAMERA}), PAIR), 5)
    second = play(make(spaces.Dict({"state": PAIR}), PAIR, extras={"heat": NUMBER}), 7)
    command = ["copy", str(first), str(second), str(tmp_path / "new")]
    advice = CliRunner().invoke(main, command).output.partition("; ")[2].partition(" (`drop=`")[0]
    assert advice == "--drop 'obs/top view' --drop extras/heat"
    assert "12 steps" in CliRunner().invoke(main, command + shlex.split(advice)).output
    with pytest.raises(mmreplay.SchemaError, match="takes one source"):
        mmreplay.copy([first, second], tmp_path / "other", episodes=[0])


@pytest.mark.parametrize("piece_bytes", [1, 200, 1 << 20])
def test_a_log_numbers_its_episodes_as_its_whole_import_does(tmp_path, imported, monkeypatch, piece_bytes):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    rows = [f"0,{i},0,{i + 1 + (i in (4, 9))},0,1,{int(i in (1, 7))}" for i in range(12)]  # 4 and 9 are cuts
    (log := tmp_path / "log.csv").write_text(
        "\n".join(["action,obs_x,obs_y,next_obs_x,next_obs_y,reward,done", *rows])
    )
    _, whole = imported(log)
    assert (len(whole.episodes), whole.info["names"]) == (5, {"obs": ["obs_x", "obs_y"]})
    for numbers in ([1], [0, 2], [1, 3, 4]):
        report, part = imported(log, episodes=numbers)
        assert report["episodes"] == len(numbers)
        for episode, number in zip(part.episodes, numbers, strict=True):
            assert (
                part.get(episode.ids)["obs"].tolist() == whole.get(whole.episodes[number].ids)["obs"].tolist()
            )


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["--episodes", "0, 2-4,3,"], "in 4 episodes"),
        (["--episodes", "0,", "--episodes", "2-3"], "in 3 episodes"),
        (["--episodes", "4-2"], "runs backwards"),
        (["--episodes", "1:3"], "such as 0,3-9"),
        (["--episodes", ""], "such as 0,3-9"),
        (["--episodes", "0-99999999999"], "more than the limit"),
        (["--rename", "camera"], "OLD=NEW"),
        (["--rename", "heat=a", "--rename", "heat=b"], "two new names"),
        (["--rename", "heat=a", "--drop", "camera"], "60 steps"),
    ],
)
def test_the_flags(store, tmp_path, arguments, output):
    command = ["export", str(store), str(tmp_path / "file"), "--format", "npz", *arguments]
    assert output in CliRunner().invoke(main, command).output
