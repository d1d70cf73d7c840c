"""Every notebook is saved with small outputs, and runs as it stands in a real kernel."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


def check_outputs(notebook):
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells)
    for cell in cells:
        kinds = [kind for output in cell.outputs for kind in output.get("data", ())]
        assert not any(output.output_type == "error" for output in cell.outputs)  # as from a failed display
        if cell.source.splitlines()[-1].startswith("plot."):
            assert kinds.count("image/png") + kinds.count("text/html") == 1


@each_notebook
def test_a_notebook_is_saved_by_make_notebooks_small_and_without_local_paths(path):
    check_outputs(nbformat.read(path, as_version=4))
    assert path.stat().st_size < 250_000
    assert not re.search(r"""[\s"'>]/(tmp|home|root|Users|var)/|site-packages""", path.read_text("utf-8"))


@each_notebook
def test_a_notebook_runs_shows_its_plots_and_leaves_nothing_behind(path, tmp_path):
    check_outputs(runpy.run_path(FOLDER / "refresh.py")["run"](path, tmp_path))
    assert list((tmp_path / "work").rglob("zarr.json")) == []
