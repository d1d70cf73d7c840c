"""Every notebook runs as it stands, in a real kernel."""

import json
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_shows_its_plots_and_leaves_nothing_behind(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "commit it without outputs"

    # The user's own kernel of that name could be another Python.
    work, kernel = tmp_path / "work", tmp_path / "kernels" / "python3"
    work.mkdir()
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "--ip=127.0.0.1", "-f", "{connection_file}"]
    spec = {"argv": command, "language": "python", "display_name": "test", "env": {"TMPDIR": str(work)}}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    nbclient.execute(notebook, cwd=work, kernel_name="python3", timeout=240)

    assert any(cell.outputs for cell in cells)
    for cell in cells:
        kinds = [kind for output in cell.outputs for kind in output.get("data", ())]
        assert not any(output.output_type == "error" for output in cell.outputs)  # as from a failed display
        if cell.source.splitlines()[-1].startswith("plot."):
            assert kinds.count("image/png") + kinds.count("text/html") == 1
    assert list(work.rglob("zarr.json")) == []
