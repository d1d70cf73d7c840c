"""A mirror in S3 follows every change of its source."""

import pytest
from changing import CHANGES, assert_sound, prepare, state_at, state_of, update
from test_s3 import running, s3, server  # noqa: F401

import mmreplay

pytestmark = pytest.mark.usefixtures("no_syncs")


def test_s3_follows_each_change_and_keeps_no_dropped_extra(s3, tmp_path):  # noqa: F811
    source, back = prepare(tmp_path / "source"), tmp_path / "back"
    mmreplay.sync(source, s3.url)
    mmreplay.sync(s3.url, stale := tmp_path / "stale")
    with mmreplay.open(source, "a") as buffer:
        for change in (lambda buffer: update(buffer, [6, 20], 8), *CHANGES.values()):
            change(buffer)
            buffer.flush()
            mmreplay.sync(source, s3.url)
            assert state_at(s3.url) == state_of(buffer)
    mmreplay.sync(s3.url, back)
    assert state_at(back) == state_at(source)
    assert_sound(back)
    assert {name for name in s3.names() if "/c." in name} == {
        f"0/{file.parent.name}/{file.name}" for file in back.rglob("c.*")
    }
    with pytest.raises(FileExistsError):
        mmreplay.sync(stale, s3.url)
