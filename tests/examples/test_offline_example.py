"""The offline example learns."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import mmreplay

pytest.importorskip("torch")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "offline.py"


def test_the_policy_beats_its_dataset_and_plain_cloning_by_a_wide_margin(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path / "store"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    means = {
        name: int(mean) for name, mean in re.findall(r"^(.+): mean return (-?\d+)", output, re.MULTILINE)
    }
    with mmreplay.open(tmp_path / "store") as buffer:
        returns = buffer.episodes.table()["return"]
    assert means["dataset"] == round(returns.mean()) and returns.max() - returns.min() > 1_000
    assert means["trained policy"] > max(means["dataset"], means["plain cloning"]) + 500
