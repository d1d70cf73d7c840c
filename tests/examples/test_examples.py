"""The examples run as they stand."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_demo_samples_three_ways_and_leaves_nothing_behind(tmp_path):
    command = [sys.executable, ROOT / "examples" / "demo.py", "--steps", "200", "--seconds", "0"]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    output = subprocess.run(
        command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "bytes a step" in output and "new process: 200 steps" in output
    assert all(f"\n  {way}" in output for way in ("uniform", "prioritized", "sequences"))
    assert list(tmp_path.iterdir()) == []
