"""Fixtures for the importers."""

import itertools

import pytest

import mmreplay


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
