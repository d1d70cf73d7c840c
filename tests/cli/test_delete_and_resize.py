"""`mmreplay delete` and `mmreplay resize`, which remove steps only once the user has agreed."""

import json
import os
import pty
import subprocess
import sysconfig
from pathlib import Path

import pytest
from click.testing import CliRunner

import mmreplay
from mmreplay_cli.main import main


@pytest.fixture
def store(make, fill, tmp_path, monkeypatch):
    """Ten episodes of five steps."""
    with make(capacity=100) as buffer:
        fill(buffer, 50, 5)
    monkeypatch.chdir(tmp_path)
    return buffer.path.name


def run(line, answer="", code=0):
    result = CliRunner().invoke(main, line.split(), input=answer, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def held(path):
    with mmreplay.open(path) as buffer:
        return buffer.get(buffer.ids())["obs"].tolist(), buffer.capacity


def test_it_says_what_would_go_and_deletes_just_that(store):
    result = run(f"delete {store} --episodes 3,7-8 --steps 0-1,16,44-45", "y\n")
    assert "this deletes 18 steps of 5 episodes, and leaves 32 steps" in result.stderr
    assert "deleted 18 steps of 5 episodes; the store holds 32 steps" in result.stdout
    assert held(store)[0] == [*range(2, 15), *range(20, 35), *range(46, 50)]
    report = json.loads(run(f"delete {store} --steps 30-999999999999 --yes --json").stdout)
    assert report == {"path": store, "deleted": 9, "steps": 23}


@pytest.mark.parametrize("command", ["delete {} --episodes 3", "resize {} 20"])
@pytest.mark.parametrize("answer", ["n\n", "\n", "yesterday\n", ""])
def test_nothing_goes_without_a_yes(store, command, answer):
    result = run(command.format(store), answer, code=1)
    assert result.stderr.splitlines()[-1].startswith("Error: nothing was changed")
    assert ("--yes" in result.stderr) == (not answer) and not result.stdout
    assert held(store) == (list(range(50)), 100)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("delete {} --yes", 2, "give --episodes or --steps"),
        ("delete {} --yes --episodes 3,10", 1, "has no episode 10"),
        ("delete {} --yes --episodes 3 --steps 50-60", 1, "has no step from 50 to 60"),
        ("delete {} --yes --steps 5-2", 2, "runs backwards"),
        ("delete {} --yes --steps all", 2, "not a list of steps"),
        ("resize {} 0 --yes", 2, "not a positive whole number"),
        ("resize {}/nowhere 5 --yes", 1, "nowhere"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(store, line, code, message):
    assert message in run(line.format(store), code=code).stderr
    assert held(store) == (list(range(50)), 100)


@pytest.mark.parametrize("command", ["delete {} --episodes 3 --yes", "resize {} 20 --yes"])
def test_both_are_refused_beside_a_writer(store, fill, command):
    with mmreplay.open(store, "a") as writer:
        fill(writer, 1)
        assert "lock" in run(command.format(store), code=1).stderr
    assert held(store) == (list(range(51)), 100)


@pytest.mark.parametrize("command", ["delete {} --steps 40-99", "resize {} 20"])
def test_a_yes_does_not_cover_steps_that_came_after_the_question(store, fill, command):
    ours, theirs = pty.openpty()
    script = Path(sysconfig.get_path("scripts")) / "mmreplay"
    with subprocess.Popen([script, *command.format(store).split()], stdin=theirs, stderr=-1) as process:
        process.stderr.readline()
        with mmreplay.open(store, "a") as writer:
            fill(writer, 5)
        os.write(ours, b"y\n")
        assert b"changed while the question was open" in process.stderr.read()
    os.close(ours), os.close(theirs)
    assert process.returncode == 1 and held(store) == (list(range(55)), 100)


def test_resize_asks_only_before_it_drops_steps(store):
    for typed, capacity in ("1k", 1000), ("None", None), ("50", 50):
        assert not run(f"resize {store} {typed}").stderr
        assert held(store) == (list(range(50)), capacity)
    run(f"delete {store} --steps 3-4,45-49 --yes")
    result = run(f"resize {store} 44 --json", "y\n")  # 43 steps are left, but the deleted ones count too
    assert "drops the oldest 4 steps, of 43" in result.stderr
    assert json.loads(result.stdout) == {"path": store, "capacity": 44, "dropped": 4, "steps": 39}
    assert held(store) == (list(range(6, 45)), 44)


def test_resize_counts_what_each_partition_loses(make, fill):
    with make(writers=2) as buffer, mmreplay.open(buffer.path, "a") as other:
        fill(buffer, 30), fill(other, 4)
    result = run(f"resize {buffer.path} 40", "y\n")
    assert "drops the oldest 10 steps, of 34" in result.stderr and "dropped 10" in result.stdout
