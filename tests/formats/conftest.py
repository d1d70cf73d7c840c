"""Fixtures for the importers."""

import itertools
import os
from pathlib import Path

import pytest

import mmreplay


@pytest.fixture
def real_data():
    """Other people's datasets, which are not ours to ship. MMREPLAY_DATASETS names their folder."""
    folder = Path(os.environ.get("MMREPLAY_DATASETS", Path(__file__).parents[3] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real datasets are absent")
    return folder


@pytest.fixture
def imported(tmp_path, no_syncs):
    """Imports a dataset, and gives the report and the store, opened."""
    buffers, numbers = [], itertools.count()

    def imported(source, **options):
        path = tmp_path / f"imported{next(numbers)}"
        report = mmreplay.import_dataset(source, path, **options)
        buffers.append(mmreplay.open(path))
        return report, buffers[-1]

    yield imported
    for buffer in buffers:
        buffer.close()
