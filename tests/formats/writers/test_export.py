"""Each format's own reader finds in an export what the store holds, and the notes say what it cannot."""

import json
import signal
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from click.testing import CliRunner
from gymnasium import spaces
from played import NESTED, NUMBER, assert_same, joined, play

import mmreplay
from mmreplay_cli.main import main

FORMATS = ["minari", "d4rl", "zarr", "npz", "parquet"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 1 << 18)
    monkeypatch.setattr("mmreplay.formats.columns._CHUNK_BYTES", 1 << 16)


@pytest.fixture
def rich(make):
    extras = {"cost": spaces.Box(0, 1, (1,), np.float16), "seen": spaces.Box(0, 1, (2,), bool)}
    return play(make(NESTED, extras=extras, capacity=150), 200)


def read_hdf5(path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
        return {
            name: file[name][()]
            for name in names
            if isinstance(file[name], h5py.Dataset) and "mmreplay" not in name
        }


def test_npz_holds_every_column(rich, tmp_path):
    report = mmreplay.export(rich, tmp_path / "out.npz", format="npz")
    with np.load(tmp_path / "out.npz", allow_pickle=False) as archive:
        assert_same(dict(archive), wanted := joined(rich))
    assert (report["steps"], report["episodes"]) == (150, wanted["episode"][-1] + 1)
    for loss in ("left out the infos of", "lack their start", "left out the priorities"):
        assert any(loss in note for note in report["notes"])


def test_parquet_has_a_row_for_each_step(rich, tmp_path):
    mmreplay.export(rich, tmp_path / "out.parquet", format="parquet")
    table, found = pyarrow.parquet.read_table(tmp_path / "out.parquet"), {}
    for name in table.column_names:
        array, shape = table[name].combine_chunks(), [len(table)]
        while pyarrow.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
            array = array.flatten()
        found[name] = array.to_numpy(zero_copy_only=False).reshape(shape)
    assert_same(found, joined(rich))


def test_zarr_is_the_flat_layout_of_version_2(rich, tmp_path):
    report = mmreplay.export(rich, tmp_path / "out.zarr", format="zarr")
    root, steps = zarr.open_group(tmp_path / "out.zarr", mode="r", zarr_format=2), joined(rich)
    wanted = {key: steps[key] for key in ("action", "reward", "terminated", "truncated")}
    wanted |= {k.split("/", 1)[1].replace("/", "."): v for k, v in steps.items() if k[:4] in ("obs/", "extr")}
    assert_same({name: array[:] for name, array in root["data"].arrays()}, wanted)
    assert_same({"": root["meta/episode_ends"][:]}, {"": np.bincount(steps["episode"]).cumsum()})
    assert any("the final observations of" in note for note in report["notes"])


def test_zarr_writes_chunks_of_zeros_and_keeps_names_apart(make, tmp_path):
    buffer = make(spaces.Dict({"action": NUMBER, "../up": NUMBER, ".zgroup": NUMBER}))
    buffer.add({"action": 7, "../up": 8, ".zgroup": 9}, 0, 0, None, False, False)
    mmreplay.export(buffer.path, tmp_path / "out", format="zarr")
    found = {name: array[0] for name, array in zarr.open_group(tmp_path / "out", mode="r")["data"].arrays()}
    assert found == {"obs.action": 7, "obs....up": 8, "obs..zgroup": 9, "action": 0, "reward": 0}
    assert (tmp_path / "out/data/action/0").is_file()


def test_d4rl_flags_every_end_and_has_no_made_up_next_observation(make, tmp_path):
    extras = {"goal": NUMBER, "infos": spaces.Dict(qpos=NUMBER)}
    source = play(make(spaces.Box(0, 1, (2000,)), extras=extras), 200)
    report, steps = mmreplay.export(source, tmp_path / "out.hdf5", format="d4rl"), joined(source)
    is_end = np.append(np.diff(steps["episode"]) != 0, steps["is_last"][-1])
    names = {"observations": "obs", "actions": "action", "rewards": "reward", "terminals": "terminated"}
    names |= {"infos/goal": "extras/goal", "infos/qpos": "extras/infos/qpos"}
    wanted = {name: steps[key] for name, key in names.items()} | {"timeouts": is_end & ~steps["terminated"]}
    assert_same(read_hdf5(tmp_path / "out.hdf5"), wanted)
    unknown, marked = (~steps["has_next_obs"]).sum(), (wanted["timeouts"] & ~steps["truncated"]).sum()
    assert f"left out next_observations, since it is unknown at {unknown} steps" in report["notes"]
    assert any(note.startswith(f"set timeouts at the end of {marked} episodes") for note in report["notes"])


def test_d4rl_has_final_observations_and_an_unfinished_tail(make, fill, tmp_path):
    fill(buffer := make(), 8, 3)
    report = mmreplay.export(buffer.path, tmp_path / "out", format="d4rl")
    assert report == {"format": "d4rl", "steps": 8, "episodes": 3, "notes": []}
    found = read_hdf5(tmp_path / "out")
    assert found["next_observations"].tolist() == [1, 2, -3, 4, 5, -6, 7, 8]
    assert found["terminals"].nonzero()[0].tolist() == [2, 5] and not found["timeouts"].any()


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("minari", {"reward_space": None}, "needs each step's reward"),
        ("minari", {"action_space": None}, "needs each step's action"),
        ("minari", {"observation_space": spaces.Dict({"a/b": NUMBER})}, "cannot read the key 'a/b'"),
        ("d4rl", {"reward_space": None}, "needs each step's reward"),
        ("d4rl", {"observation_space": NESTED}, "obs to be one array, not a Dict"),
        ("d4rl", {"reward_space": spaces.Box(0, 1, (2,))}, "one reward a step"),
        ("d4rl", {"extras": {"a": NUMBER, "a/b": NUMBER}}, "would lie inside"),
        ("npz", {"extras": {"../../a": NUMBER}}, "cannot have the name"),
        ("parquet", {"extras": {"a": spaces.Dict(b=NUMBER), "a/b": NUMBER}}, "would both be 'extras/a/b'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_cause(make, tmp_path, format, options, cause):
    buffer = make(**options)
    given = (buffer.observation_space, buffer.action_space, buffer.reward_space, buffer.observation_space)
    step = [None if space is None else space.sample() for space in given]
    buffer.add(*step, True, False, extras=spaces.Dict(buffer.extras).sample() or None)
    with pytest.raises(mmreplay.DatasetError, match=f"as {format}: .*{cause}"):
        mmreplay.export(buffer.path, tmp_path / "out", format=format)
    assert list(tmp_path.iterdir()) == [buffer.path]


@pytest.mark.parametrize("format", ["minari", "d4rl", "zarr", "npz"])
def test_text_that_would_change_is_refused(make, tmp_path, format):
    buffer = make(extras={"said": spaces.Text(3)})
    buffer.add(0, 0, 0, 1, True, False, extras={"said": "a\0"})
    with pytest.raises(mmreplay.DatasetError, match=r"extras/said has text .* NUL"):
        mmreplay.export(buffer.path, tmp_path / "out", format=format)


@pytest.mark.parametrize(("folder", "format"), [("d4rl", "d4rl"), ("diffusion_policy", "zarr")])
def test_real_datasets_come_back_the_same(real_data, imported, tmp_path, folder, format):
    found = min((real_data / folder).rglob("*.hdf5" if format == "d4rl" else "meta"))
    source = imported(found if format == "d4rl" else found.parent)[1].path
    mmreplay.export(source, tmp_path / "out", format=format)
    assert_same(joined(imported(tmp_path / "out")[1].path), joined(source))


def test_no_reward_is_made_up(make, tmp_path):
    buffer = make(action_space=None, reward_space=None)
    buffer.add(1, None, None, 2, False, True)
    for format in ("zarr", "npz", "parquet"):
        mmreplay.export(buffer.path, tmp_path / format, format=format)
    names = {"episode", "t", "obs", "next_obs", "has_next_obs", "terminated", "truncated", "is_last"}
    with np.load(tmp_path / "npz") as archive:
        assert set(archive) == set(pyarrow.parquet.read_schema(tmp_path / "parquet").names) == names
    assert set(zarr.open_group(tmp_path / "zarr", mode="r")["data"]) == {"obs", "truncated"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_episode_streams_and_nothing_is_overwritten(make, tmp_path, format, fingerprint):
    buffer, rows = make(spaces.Box(0, 255, (2000,), np.uint8)), np.zeros((5000, 2000), np.uint8)
    with pytest.raises(mmreplay.DatasetError, match="holds no step"):
        mmreplay.export(buffer.path, tmp_path / "out", format=format)
    buffer.add(rows[0], 0, 0, rows[0], False, False)
    mmreplay.export(buffer.path, tmp_path / "taken", format=format)  # which also loads the libraries
    buffer.extend(rows, rows[:, 0], rows[:, 0], rows, rows[:, 0], rows[:, 0])
    buffer.close()
    calls = []
    tracemalloc.start()
    mmreplay.export(
        buffer.path, tmp_path / "out", format=format, progress=lambda *counts: calls.append(counts)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and calls == sorted(calls) and calls[-1] == (5001, 5001)
    before = fingerprint(tmp_path)
    with pytest.raises(FileExistsError):
        mmreplay.export(buffer.path, tmp_path / "taken", format=format)
    assert fingerprint(tmp_path) == before


def test_a_killed_export_leaves_no_result_and_can_be_repeated(rich, tmp_path):
    program = "import os, sys, mmreplay\n"
    program += "mmreplay.export(*sys.argv[1:], format='npz', progress=lambda *_: os.kill(os.getpid(), 9))"
    done = subprocess.run([sys.executable, "-c", program, rich, tmp_path / "out"], timeout=120, check=False)
    assert done.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    assert mmreplay.export(rich, tmp_path / "out", format="npz")["steps"] == 150
    assert sorted(tmp_path.iterdir()) == [tmp_path / "out", rich]


def test_the_command_prints_counts_notes_and_causes(rich, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        result = CliRunner().invoke(main, ["export", rich.name, *line.split()], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    report = json.loads(run("a.npz --format npz --json").stdout)
    first, *notes = run("b.npz --format npz").stdout.splitlines()
    assert first == f"b.npz: 150 steps in {report['episodes']} episodes, as npz"
    assert notes == [f"note: {note}" for note in report["notes"]] != []
    assert "not a Dict" in run("c.hdf5 --format d4rl", 1).stderr
    run("c.csv --format csv", 2)
    run("c.npz", 2)
