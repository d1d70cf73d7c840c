"""A store names the features that it needs, and a release that lacks one refuses it untouched."""

import json
from dataclasses import replace

import pytest
from children import add_steps, assert_whole, create

import mmreplay
from mmreplay.layout import codecs, columns


def features_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["mmreplay"]["features"]


@pytest.fixture(params=["codec", "kind"])
def later_release(request, monkeypatch):
    """One in which a part that frames use is new."""
    table, name = (codecs.TABLE, "lz4") if request.param == "codec" else (columns.KINDS, "links")
    monkeypatch.setitem(table, name, replace(table[name], feature="new"))
    return monkeypatch


def test_only_a_store_that_uses_a_feature_needs_it(tmp_path, later_release, fingerprint):
    for kind in ("vector", "frames"):
        with create(tmp_path / kind, kind) as buffer:
            add_steps(buffer, 5)
            buffer.checkpoint("a")
    assert features_of(tmp_path / "vector") == []
    assert (
        features_of(tmp_path / "frames") == features_of(tmp_path / "frames/journal/checkpoints/a") == ["new"]
    )
    assert mmreplay.verify(tmp_path / "frames")["ok"]

    later_release.undo()
    with mmreplay.open(tmp_path / "vector") as buffer:
        assert_whole(buffer, "vector")
    before = fingerprint(tmp_path / "frames")
    with pytest.raises(mmreplay.SchemaError, match=r"needs the features \['new'\]"):
        mmreplay.open(tmp_path / "frames", "a")
    assert fingerprint(tmp_path / "frames") == before


def test_a_store_that_uses_a_feature_without_naming_it_is_damaged(tmp_path, monkeypatch):
    create(tmp_path / "store", "frames").close()
    monkeypatch.setitem(codecs.TABLE, "lz4", replace(codecs.TABLE["lz4"], feature="new"))
    with pytest.raises(mmreplay.CorruptError, match="without naming"):
        mmreplay.open(tmp_path / "store")
