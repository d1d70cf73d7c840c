"""The example of behaviour cloning learns."""

import re
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "cloning.py"


def test_the_validation_loss_falls(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--epochs", "6"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # it would outlast the test
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 7 and losses[-1] < losses[0] / 10
