"""examples/apex.py, run as its users run it."""

import subprocess
import sys
from pathlib import Path

import pytest

import mmreplay

pytest.importorskip("torch")
SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "apex.py"


def test_actors_and_learner_keep_their_ratio_and_leave_a_whole_store(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path / "store", "--actors", "2", "--updates", "600"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.splitlines()[-1].startswith("update 600: ")
    found = mmreplay.inspect(tmp_path / "store")
    assert found["closed"] and mmreplay.verify(tmp_path / "store")["ok"]
    # 500 steps to start, 4 for each batch, and a tolerance of 128 that the second actor may overstep by one.
    assert abs(found["total_added"] - (500 + 600 * 4)) <= 129
    assert found["priorities"]["min"] < found["priorities"]["max"]
