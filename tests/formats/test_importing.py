"""What all imports share: detection, the command, and leaving nothing half made."""

import importlib
import inspect
import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import mmreplay
from mmreplay.formats import ALIASES, FORMATS
from mmreplay_cli.import_ import import_
from mmreplay_cli.main import main

REAL = {
    "minari": ("minari", 6_729, 25),
    "d4rl": ("d4rl", 10_000, 137),
    "rlds": ("rlds", 250, 25),
    "diffusion_policy": ("diffusion-policy", 24_644, 151),
    "dreamerv3": ("dreamerv3", 1_403, 9),
    "lerobot": ("lerobot", 2_096, 5),
}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.csv").write_text("x,y,move,gain,terminated\n1,2,0,0.5,0\n3,4,1,1.5,1\n")
    return tmp_path / "log.csv"


MAPPING = ["--column", "obs=x,y", "--column", "action=move", "--column", "reward=gain"]


@pytest.mark.parametrize("folder", REAL)
def test_each_real_dataset_is_recognised_by_its_folder(real_data, tmp_path, no_syncs, folder):
    result = run("import", real_data / folder, tmp_path / "store", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["format"], report["steps"], report["episodes"]) == REAL[folder]
    assert mmreplay.verify(tmp_path / "store")["ok"]
    assert mmreplay.inspect(tmp_path / "store")["info"]["imported"]["notes"] == report["notes"]


@pytest.mark.parametrize("format", ["minari", "d4rl", "zarr", "npz", "parquet"])
def test_an_export_is_recognised_and_has_the_same_steps(make, tmp_path, imported, format):
    buffer, obs = make(spaces.Box(0, 99, (2,)), spaces.Box(0, 99, (1,))), np.arange(16.0).reshape(8, 2)
    for first, terminated in (0, True), (4, False):
        rows, ends = slice(first, first + 3), np.array([False, False, True])
        step = obs[rows], obs[rows, :1], obs[rows, 1], obs[first + 1 : first + 4]
        buffer.extend(*step, ends & terminated, ends & (not terminated))
    mmreplay.export(buffer.path, tmp_path / "out-v0", format=format)
    _, back = imported(tmp_path / "out-v0")
    keys = ["obs", "action", "reward", "terminated", "truncated", "episode"]
    for key, values in buffer.get(buffer.ids(), fields=keys).items():
        np.testing.assert_array_equal(back.get(back.ids(), fields=keys)[key], values, key)


def test_the_command_has_a_flag_for_each_option_of_each_format():
    modules = [importlib.import_module(f"mmreplay.formats.{name}") for name in FORMATS.values()]
    options = {name for module in modules for name in list(inspect.signature(module.read).parameters)[1:]}
    flags = {parameter.name: parameter for parameter in import_.params}
    common = {
        "source",
        "path",
        "as_json",
        "format",
        "compression",
        "frame_stack",
        "episodes",
        "drop",
        "rename",
    }
    assert set(flags) - common == options - {"choice"}
    assert set(flags["format"].type.choices) == {*FORMATS, *ALIASES}


def test_the_command_takes_a_mapping_and_never_overwrites(log, tmp_path):
    result = run("import", log, tmp_path / "store", *MAPPING)
    assert result.exit_code == 0 and "2 steps in 1 episode, from csv" in result.stdout
    assert mmreplay.open(tmp_path / "store").get([0, 1])["obs"].tolist() == [[1, 2], [3, 4]]
    result = run("import", log, tmp_path / "store", *MAPPING)
    assert result.exit_code == 1 and "already exists" in result.stderr
    assert run("import", log, tmp_path / "other", "--column", "obs").exit_code == 2
    assert run("import", log, tmp_path / "third", *MAPPING, "--column", "t=").exit_code == 0
    assert "--split" in run("import", log, tmp_path / "other", "--split", "train").stderr


def test_what_is_no_dataset_is_refused_and_leaves_nothing(tmp_path):
    (tmp_path / "noise").write_bytes(np.random.default_rng(0).bytes(500))
    for source, message in ("noise", "--format"), ("absent", "no such dataset"):
        result = run("import", tmp_path / source, tmp_path / "store")
        assert result.exit_code == 1 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["noise"]


def test_a_missing_library_gives_the_line_that_installs_it(make, fill, tmp_path, monkeypatch):
    fill(buffer := make(), 4, 2)
    mmreplay.export(buffer.path, tmp_path / "data.hdf5", format="d4rl")
    monkeypatch.setitem(sys.modules, "h5py", None)
    result = run("import", tmp_path / "data.hdf5", tmp_path / "store")
    assert result.exit_code == 1 and "pip install h5py" in result.stderr


def test_a_killed_import_leaves_nothing_that_opens_and_can_be_run_again(log, tmp_path):
    program = f"""
import mmreplay, time
columns = {{"obs": ["x", "y"], "action": "move"}}
stall = lambda *_: (print(flush=True), time.sleep(100))
mmreplay.import_dataset({str(log)!r}, {str(tmp_path / "store")!r}, columns=columns, progress=stall)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        refusal = run("import", log, tmp_path / "store", *MAPPING)
        process.kill()
    assert "already writing" in refusal.stderr
    assert not (tmp_path / "store").exists()
    folders = [path.parent for path in tmp_path.rglob("zarr.json")]
    assert folders
    for folder in folders:
        with pytest.raises(FileNotFoundError):
            mmreplay.open(folder)
    assert run("import", log, tmp_path / "store", *MAPPING).exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "store"]


def test_the_episode_table_as_a_data_frame(make):
    buffer = make(reward_space=spaces.Box(0, 9, (2,)))
    buffer.add(0, 0, [1, 2], 1, True, False)
    row = {"id": 0, "length": 1, "return/0": 1, "return/1": 2, "ending": "terminated", "complete": True}
    assert buffer.episodes.to_pandas().to_dict("records") == [row]
