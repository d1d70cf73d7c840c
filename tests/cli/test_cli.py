"""The `mmreplay` command, as its users meet it."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import mmreplay
from mmreplay_cli.main import main

ROOT = Path(__file__).resolve().parents[2]
# The installed script, since `python -m` would put the current directory on the path by itself.
SCRIPT = str(Path(sysconfig.get_path("scripts")) / "mmreplay")
CARTPOLE = "--env CartPole-v1"
VECTORS = "--obs-shape 4 --actions 2"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(line, *more, code=0):
    result = CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(line, code=0):
    return json.loads(run(line, "--json", code=code).stdout, parse_constant=pytest.fail)


def fault(line, *more):
    """The cause that a command prints as it fails."""
    (cause,) = run(line, *more, code=1).stderr.splitlines()
    return cause


def everything(path, **options):
    with mmreplay.open(path) as buffer:
        return buffer.get(buffer.ids(), **options)


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "160"}
    with subprocess.Popen([SCRIPT, *arguments], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return output.decode()


@contextmanager
def live_writer(path):
    """A `record` in another process, which has added some steps and would go on for ever."""
    run(f"create {path} {CARTPOLE}")
    command = [SCRIPT, "record", path, *CARTPOLE.split(), "--steps", "1G", "--envs", "2", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for_steps(path, 100, process)
            yield process
        finally:
            process.kill()


def wait_for_steps(path, count, process):
    deadline = time.monotonic() + 300
    with mmreplay.open(path) as buffer:
        while len(buffer) < count:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], *([name, "-h"] for name in main.commands)])
def test_help_imports_nothing_slow(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mmreplay_cli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "numba", "gymnasium", "zarr", "numcodecs", "rich"}


@pytest.mark.parametrize(
    ("typed", "count"),
    [*((typed, 10**6) for typed in ("1000000", "1_000_000", "1e6", "1M")), ("1.1M", 1_100_000), ("5k", 5000)],
)
def test_counts_may_be_typed_in_several_ways(typed, count):
    run(f"create store {VECTORS} --capacity {typed}")
    assert report("inspect store")["capacity"] == count


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"create store {VECTORS} --capacity={bad}"
            for bad in ("0", "-1", "1.5", "1e99", "nan", "lots", "")
        ),
        "create store",
        "create store --obs-shape 4",
        "create store --obs-shape 4,,2 --actions 2",
        "create store --obs-shape 99999,99999,99999 --actions 2",
        f"create store {VECTORS} --obs-dtype object",
        f"create store {VECTORS} --action-shape 3",
        f"create store {CARTPOLE} --obs-shape 4",
        f"record store {CARTPOLE}",
        f"record store {CARTPOLE} --steps 5 --policy no_colon",
        f"record store {CARTPOLE} --steps 5 --seed -1",
        "compact store --compression zip",
        f"create store {VECTORS} --writers 0",
        "checkpoint store --restore",
        "checkpoint store --delete",
        "checkpoint store a --list",
        "checkpoint store a --restore --delete",
        "inspect",
        "frobnicate",
    ],
)
def test_wrong_usage_exits_with_2_and_creates_nothing(line):
    assert run(line, code=2).stderr.splitlines()[-1].startswith("Error: ")
    assert os.listdir() == []


def test_create_takes_explicit_shapes_and_dtypes():
    run("create a --obs-shape 9x32x32 --obs-dtype uint8 --actions 6 --frame-stack 3 --compression zstd")
    run("create b --obs-shape 17 --action-shape 2,3 --action-dtype float64 --alpha 0.5")
    with mmreplay.open("a") as a, mmreplay.open("b") as b:
        assert a.observation_space == spaces.Box(0, 255, (9, 32, 32), np.uint8)
        assert (a.action_space, a.capacity) == (spaces.Discrete(6), None)
        assert b.observation_space == spaces.Box(-np.inf, np.inf, (17,))
        assert (b.action_space, b.alpha) == (spaces.Box(-np.inf, np.inf, (2, 3), np.float64), 0.5)
    (obs,) = (field for field in report("inspect a")["fields"] if field["name"] == "obs")
    assert (obs["frame_stack"], obs["compression"]) == (3, "zstd")


def test_create_makes_room_for_several_writers():
    run(f"create store {CARTPOLE} --writers 2")
    with mmreplay.open("store", "a") as other:
        other.end_episode()  # which claims the first partition
        run(f"record store {CARTPOLE} --steps 3")
    assert (everything("store")["id"] >> 48).tolist() == [1, 1, 1]
    assert "up to 2 at once" in run("inspect store").stdout


def test_create_never_overwrites(fingerprint):
    run(f"record store {CARTPOLE} --steps 10")
    before = fingerprint(Path("store"))
    assert "store" in fault(f"create store {CARTPOLE}")
    assert "capacity" in fault(f"create store {CARTPOLE} --exist-ok --capacity 7")
    assert fingerprint(Path("store")) == before
    assert "10 steps" in run(f"create store {CARTPOLE} --exist-ok").stdout


@pytest.mark.parametrize("envs", [1, 3, 200])
def test_record_adds_exactly_the_steps_asked_for(envs):
    assert report(f"record store {CARTPOLE} --steps 100 --envs {envs}")["added"] == 100
    streams = everything("store", fields=["stream"])["stream"]
    assert streams.tolist() == [step % envs for step in range(100)]


def test_record_continues_a_store_with_the_settings_that_it_has():
    run(f"create store {VECTORS} --capacity 150 --alpha 0.3 --compression none")
    run(f"record store {CARTPOLE} --steps 100")
    assert "holds 150" in run(f"record store {CARTPOLE} --steps 100 --capacity 150 --compression none").stdout
    found = report("inspect store")
    assert (found["steps"], found["total_added"], found["alpha"]) == (150, 200, 0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--env Pendulum-v1", "(3,)"),
        (f"{CARTPOLE} --capacity 5", "capacity"),
        (f"{CARTPOLE} --compression zstd", "compression"),
    ],
)
def test_record_leaves_a_store_that_does_not_match_as_it_was(fingerprint, options, cause):
    run(f"record store {CARTPOLE} --steps 10")
    before = fingerprint(Path("store"))
    assert cause in fault(f"record store --steps 10 {options}")
    assert fingerprint(Path("store")) == before


def test_a_seed_repeats_the_play_and_differs_between_envs():
    for name, seed in (("a", 1), ("b", 1), ("c", 7)):
        run(f"record {name} {CARTPOLE} --steps 200 --envs 2 --seed {seed}")
    a, b, c = map(everything, "abc")
    np.testing.assert_equal(a, b)
    assert (a["obs"][0] != c["obs"][0]).all() and (a["obs"][0] != a["obs"][1]).all()
    assert (a["action"][::2] != a["action"][1::2]).any()


def test_a_seed_on_a_store_with_steps_plays_new_episodes_and_repeatably():
    for name in "ab":
        for seed in (1, 1, 2):
            run(f"record {name} {CARTPOLE} --steps 60 --envs 2 --seed {seed}")
    a, b = map(everything, "ab")
    np.testing.assert_equal(a, b)
    assert len(np.unique(a["obs"], axis=0)) == 180


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_atari_gets_the_standard_preprocessing_in_create_and_record(env_id):
    run(f"create store --env {env_id}")
    run(f"record store --env {env_id} --steps 60 --seed 3")
    batch = everything("store")
    assert (batch["obs"].shape, batch["obs"].dtype) == ((60, 4, 84, 84), np.uint8)

    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1), frame_skip=4, noop_max=30)
    env.reset(seed=3)
    frames = [env.step(action)[0] for action in batch["action"]]
    np.testing.assert_array_equal(batch["next_obs"][:, -1], frames)


@pytest.mark.parametrize(("module", "package"), [("ale_py", "ale-py"), ("cv2", "opencv-python-headless")])
def test_atari_without_its_extra_says_what_to_install(module, package):
    code = f"import sys; sys.modules['{module}'] = None; from mmreplay_cli.main import main; main()"
    command = [sys.executable, "-c", code, "create", "store", "--env", "ALE/Pong-v5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(f"extra 'atari': pip install {package}\n")


def test_a_misspelt_game_is_not_blamed_on_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "cv2", raising=False)  # as in a new process
    cause = fault("create store --env ALE/Pongg-v5")
    assert "`Pong`" in cause and "extra" not in cause


def test_a_policy_is_found_in_the_current_directory():
    Path("lean.py").write_text("def act(obs):\n    print('thinking')\n    return int(obs[2] > 0)\n")
    command = f"record store {CARTPOLE} --steps 50 --envs 2 --policy lean:act --json"
    result = subprocess.run([SCRIPT, *command.split()], capture_output=True, check=True)
    assert json.loads(result.stdout)["added"] == 50
    batch = everything("store")
    assert batch["action"].tolist() == (batch["obs"][:, 2] > 0).tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--env NoSuchThing-v0", "NoSuchThing"),
        ("--env no_such_module:Thing-v0", "no_such_module"),
        (f"{CARTPOLE} --policy no_such_module:act", "no_such_module"),
        (f"{CARTPOLE} --policy math:nothing", "nothing"),
        (f"{CARTPOLE} --policy math:pi", "not callable"),
    ],
)
def test_a_missing_env_or_policy_creates_nothing(options, cause):
    assert cause in fault(f"record store --steps 5 {options}")
    assert os.listdir() == []


def test_a_policy_that_raises_leaves_the_steps_before_it():
    Path("tires.py").write_text("left = [0, 1, 0]\ndef act(obs):\n    return left.pop()\n")
    cause = fault(f"record store {CARTPOLE} --steps 9 --policy tires:act")
    assert all(part in cause for part in ("after 3 steps", "IndexError", "tires.py, line 3"))
    found = report("inspect store")
    assert (found["steps"], found["closed"]) == (3, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_a_whole_store(number):
    with live_writer("store") as writer:
        writer.send_signal(number)
        stdout, stderr = writer.communicate(timeout=120)
    assert writer.returncode == 1
    (cause,) = stderr.splitlines()
    assert "interrupted" in cause
    found = report("inspect store")
    assert found["closed"] and found["steps"] == json.loads(stdout)["added"] >= 100
    assert report("verify store")["ok"]
    assert report(f"record store {CARTPOLE} --steps 10")["steps"] == found["steps"] + 10


def test_beside_a_live_writer_inspect_works_and_writing_is_refused():
    with live_writer("store") as writer:
        first = report("inspect store")
        assert not first["closed"] and first["steps"] >= 100
        assert "not closed" in run("inspect store").stdout
        assert "writ" in fault(f"record store {CARTPOLE} --steps 5")
        assert "writ" in fault("compact store")
        assert "writ" in fault("verify store --repair")
        run("checkpoint store live")
        with mmreplay.open("store", checkpoint="live") as saved:
            assert len(saved) >= first["steps"]
        assert "writ" in fault("checkpoint store live --restore")
        assert report("checkpoint store live --delete")["checkpoints"] == []
        wait_for_steps("store", first["steps"] + 1, writer)
        assert report("inspect store")["steps"] > first["steps"]


def test_inspect_reports_what_was_stored():
    with mmreplay.create("store", spaces.Box(0, 99, (3,)), spaces.Discrete(2)) as buffer:
        for step in range(5):
            buffer.add([step] * 3, 0, 2.5, [step + 1] * 3, step == 1, step == 4)
        buffer.update_priorities([0, 1], [0.25, 8.0])
    assert report("inspect store") == mmreplay.inspect("store")
    text = run("inspect store").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "steps 5 (5 ever added)" in lines
    assert "episodes 2 (2 complete, 1 terminated, 1 truncated)" in lines
    assert "episode return min 5, mean 6.25, max 7.5" in lines
    for start in ("obs float32 3 ", "priorities min 0.25", "compression ratio ", "column on disk"):
        assert any(line.startswith(start) for line in lines), start
    assert float(text.partition("compression ratio")[2].split()[0]) > 0
    assert text.isascii() and "\x1b" not in text


def test_every_command_takes_an_empty_store():
    run(f"create store {VECTORS}")
    assert "0 ever added" in run("inspect store").stdout
    assert "ok, 0 steps" in run("verify store").stdout
    assert "compression auto" in run("compact store").stdout


@pytest.mark.parametrize(
    "command",
    ["inspect", "verify", "verify --repair", "compact", "checkpoint", f"record {CARTPOLE} --steps 1"],
)
@pytest.mark.parametrize("path", ["folder", "folder/notes.txt"])
def test_what_is_no_store_is_named_and_left_alone(fingerprint, command, path):
    Path("folder").mkdir()
    Path("folder/notes.txt").write_text("mine")
    before = fingerprint(Path())
    assert path in fault(command, path)
    assert fingerprint(Path()) == before


def test_verify_names_the_damaged_file_and_its_steps():
    run("record store --env ALE/Pong-v5 --steps 200")
    assert "ok, 200 steps" in run("verify store").stdout
    victim = max(Path("store").glob("*/obs/**/c.*"), key=lambda file: file.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[len(data) * 3 // 4] ^= 0xFF  # past the index, whose unused entries cost no step
    victim.write_bytes(data)

    name = str(victim.relative_to("store"))
    (damage,) = report("verify store", code=1)["faults"]
    first, end = damage["steps"]
    assert damage["file"] == name and 0 <= first < end <= 200
    result = run("verify store", code=1)
    assert name in result.stderr and f"{first} to {end - 1}" in result.stdout


def test_repair_says_exactly_what_was_lost_and_where_the_damaged_files_are(tiny_files):
    run(f"record store {CARTPOLE} --steps 30")
    before = everything("store")
    Path("store/0/reward/c.1").write_bytes(b"cut")
    Path("store/0/action/c.5").unlink()
    Path("store/0/journal/priorities").write_bytes(b"rubbish")
    shutil.copytree("store", "twin")

    found = report("verify twin --repair")
    assert (found["ok"], found["steps"], found["lost"]) == (True, 22, [[4, 8], [20, 24]])
    lines = [" ".join(line.split()) for line in run("verify store --repair").stdout.splitlines()]
    assert lines[lines.index("lost ids steps") + 1 :][:3] == ["4 to 7 4", "20 to 23 4", ""]
    assert found["notes"] and set(found["notes"]) <= set(lines)
    assert lines[-1] == "store: repaired, 22 steps kept and 8 lost"
    folder = Path(lines[-2].removeprefix("The damaged files are in "))
    assert {file.read_bytes() for file in folder.rglob("*") if file.is_file()} == {b"cut", b"rubbish"}

    assert "ok, 22 steps" in run("verify store").stdout
    kept = np.r_[0:4, 8:20, 24:30]
    before["is_cut"][[3, 19]] = True
    np.testing.assert_equal(everything("store"), {key: values[kept] for key, values in before.items()})


def test_repair_leaves_a_whole_store_as_it_is(fingerprint):
    run(f"record store {CARTPOLE} --steps 30")
    before = fingerprint(Path("store/0"))
    assert "ok, 30 steps" in run("verify store --repair").stdout
    assert report("verify store --repair")["set_aside"] is None
    assert fingerprint(Path("store/0")) == before


def test_checkpoints_are_made_listed_restored_and_deleted():
    run(f"record store {CARTPOLE} --steps 20")
    early = everything("store")
    assert run("checkpoint store").stdout == ""
    assert "made checkpoint early" in run("checkpoint store early").stdout
    run(f"record store {CARTPOLE} --steps 30")
    assert report("checkpoint store after") == {
        "path": "store",
        "steps": 50,
        "checkpoints": ["early", "after"],
    }
    assert run("checkpoint store").stdout == run("checkpoint store --list").stdout == "early\nafter\n"
    assert "early, after" in run("inspect store").stdout

    assert "holds 20 steps" in run("checkpoint store early --restore").stdout
    np.testing.assert_equal(everything("store"), early)
    assert "deleted checkpoint early" in run("checkpoint store early --delete").stdout
    assert report("checkpoint store after --restore") == {
        "path": "store",
        "steps": 50,
        "checkpoints": ["after"],
    }


@pytest.mark.parametrize("line", ["taken", "../up", "absent --restore", "absent --delete", ".. --delete"])
def test_a_wrong_checkpoint_name_is_named_and_changes_nothing(fingerprint, line):
    run(f"record store {CARTPOLE} --steps 5")
    run("checkpoint store taken")
    before = fingerprint(Path())
    assert repr(line.split()[0]) in fault(f"checkpoint store {line}")
    assert fingerprint(Path()) == before


def test_compact_saves_space_and_keeps_ids_and_priorities():
    run("record store --env ALE/Seaquest-v5 --steps 500 --capacity 300 --seed 0")
    with mmreplay.open("store", "a") as buffer:
        buffer.update_priorities([250, 499], [0.5, 3.0])
    before = everything("store")
    result = report("compact store --compression zstd")
    assert result["bytes_saved"] == result["bytes_before"] - result["bytes_after"] > 0
    np.testing.assert_equal(everything("store"), before)
    with mmreplay.open("store") as buffer:
        assert buffer.priorities([250, 499]).tolist() == [0.5, 3.0]
    assert "grew by" in run("compact store --compression none").stdout
    assert "saved" in run("compact store --compression lz4").stdout


def test_users_text_stays_text_in_pipes_and_on_terminals():
    nasty, shown = "[red]a\x1b[2Jb\u202e\x07", r"[red]a\x1b[2Jb\u202e\x07"
    with mmreplay.create(nasty, spaces.Dict({nasty: spaces.Discrete(2)}), None) as buffer:
        buffer.info["note"] = "[/bold]\x9b"
    terminal = on_terminal("inspect", nasty)
    assert "│" in terminal
    for text in (run("inspect", nasty).stdout, terminal):
        assert f"obs/{shown}" in text and r"[/bold]\x9b" in text
        assert not any(raw in text for raw in ("\x1b[2J", "\u202e", "\x07", "\x9b"))
    assert fault("inspect", nasty + "\nmissing").isprintable()
    assert run("verify", nasty).stdout.startswith(shown)


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not():
    line = f"record store {CARTPOLE} --steps 20"
    assert "Recording" in on_terminal(*line.split())
    assert run(line).stderr == ""


def test_the_wheel_is_complete_and_works_outside_the_checkout(tmp_path):
    # Built from a copy, so that it neither leaves nor picks up anything in build/.
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("mmreplay", "cli"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "LICENSE", "README.md"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", source], check=True)
    (wheel,) = tmp_path.glob("*.whl")

    expected = {"mmreplay/py.typed"}
    for folder, package in (("mmreplay", "mmreplay"), ("cli", "mmreplay_cli")):
        expected |= {f"{package}/{file.relative_to(ROOT / folder)}" for file in (ROOT / folder).rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected

    shutil.rmtree(source)
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", site, wheel], check=True)
    # -S keeps the editable install's import hook out, and the dependencies come in by PYTHONPATH.
    paths = [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    for line in (f"record store {CARTPOLE} --steps 30", "verify store"):
        subprocess.run([sys.executable, "-S", site / "bin" / "mmreplay", *line.split()], env=env, check=True)
    assert report("inspect store")["steps"] == 30


def test_the_checkout_installs_no_top_level_cli():
    result = subprocess.run([sys.executable, "-I", "-c", "import cli"], capture_output=True, text=True)
    assert "No module named 'cli'" in result.stderr


def test_json_has_null_for_numbers_that_json_lacks():
    with mmreplay.create("store", spaces.Box(0, 1, (1,)), spaces.Discrete(2)) as buffer:
        obs = np.zeros(1, np.float32)
        buffer.add(obs, 0, 1.0, obs, True, False)
        buffer.info["losses"] = [float("nan"), {"worst": -float("inf")}, 0.1, "NaN", 2**70]
    printed = report("inspect store")
    assert printed["info"] == {"losses": [None, {"worst": None}, 0.1, "NaN", 2**70]}


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run(f"create ~/store {CARTPOLE}")
    for line in (
        f"record ~/store {CARTPOLE} --steps 200 --seed 0",
        "inspect ~/store",
        "verify ~/store",
        "compact ~/store",
        "checkpoint ~/store first",
        "report ~/store",
        "report ~/store ~/page.html",
        "export ~/store ~/steps.npz --format npz",
        "import ~/steps.npz ~/imported",
        "copy ~/store ~/train --validation=~/held",
        "sync ~/store ~/mirror",
    ):
        run(line)
    assert os.listdir() == ["home"]
    made = {"store", "store.html", "page.html", "steps.npz", "imported", "train", "held", "mirror"}
    assert made <= set(os.listdir("home"))
