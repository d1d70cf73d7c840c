"""examples/dqn.py, run as its users run it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mmreplay

torch = pytest.importorskip("torch")
SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "dqn.py"


def start(folder, *options):
    command = [sys.executable, SCRIPT, folder, "--device", "cpu", *map(str, options)]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def run(folder, *options):
    with start(folder, *options) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def updates(folder):
    return int(torch.load(folder / "agent.pt", weights_only=True)["optimiser"]["state"][0]["step"])


def test_it_learns_cartpole(tmp_path):
    output = run(tmp_path, "--steps", 10_000, "--seed", 0)
    returns = [float(text) for text in re.findall(r"mean return (\S+)", output)]
    assert returns[0] < 50 and max(returns) > 120  # random play scores about 22


def test_it_resumes_after_a_kill(tmp_path):
    with start(tmp_path, "--steps", 10**6, "--save-every", 600) as process:
        line = process.stdout.readline()
        process.kill()
    assert line.startswith("step 600:") and process.returncode == -signal.SIGKILL
    saved, updates_before = torch.load(tmp_path / "agent.pt", weights_only=True)["step"], updates(tmp_path)
    with mmreplay.open(tmp_path / "replay") as buffer:
        before = buffer.get(buffer.ids())
    kept = len(before["id"])
    assert kept >= saved >= 600

    assert f"resumed at step {saved} with {kept} steps" in run(tmp_path, "--steps", saved + 100)
    assert updates(tmp_path) == updates_before + 50
    with mmreplay.open(tmp_path / "replay") as buffer:
        assert len(buffer) == kept + 100
        assert (buffer.get(before["id"])["obs"] == before["obs"]).all()


@pytest.mark.parametrize("buffer", ["mmreplay", "sb3"])
def test_it_trains_on_atari_with_either_buffer(tmp_path, buffer):
    if buffer == "sb3":
        pytest.importorskip("stable_baselines3")
    run(tmp_path, "--env", "ALE/Pong-v5", "--buffer", buffer, "--steps", 48, "--capacity", 40)
    assert updates(tmp_path) == 3
    assert (tmp_path / "replay").exists() == (buffer == "mmreplay")
