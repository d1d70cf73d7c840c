"""Copies and exports of a store in S3 go through the same checksums as those of a local one."""

import boto3
import numpy as np
import pytest
from gymnasium import spaces
from moto.server import ThreadedMotoServer
from played import NUMBER, assert_same, joined, play

import mmreplay

pytestmark = pytest.mark.usefixtures("no_syncs")
PICTURE = spaces.Box(0, 255, (16, 16), np.uint8)


@pytest.fixture
def client(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 64)
    client = boto3.client("s3")
    client.create_bucket(Bucket="checked")
    yield client
    server.stop()


def test_the_mirror_of_a_ring_with_a_live_writer_passes_its_checksums(client, make, tmp_path):
    source = play(make(PICTURE, extras={"cost": NUMBER}, capacity=70), 150)
    mmreplay.sync(source, "s3://checked/live")
    mmreplay.copy(source, tmp_path / "near")
    mmreplay.copy("s3://checked/live", tmp_path / "far")
    assert_same(joined(tmp_path / "far"), joined(tmp_path / "near"))


def test_encoded_pictures_are_read_and_copied_from_afar(client, make, tmp_path):
    source = play(make(PICTURE, capacity=70, compression="jpeg"), 150)
    mmreplay.sync(source, "s3://checked/jpeg")
    mmreplay.copy("s3://checked/jpeg", tmp_path / "far")
    with mmreplay.open("s3://checked/jpeg", cache_bytes=0) as far, mmreplay.open(source) as near:
        assert_same(far.get(far.ids()), near.get(near.ids()))
    mmreplay.copy(source, tmp_path / "near")
    assert_same(joined(tmp_path / "far"), joined(tmp_path / "near"))


def test_damage_that_another_tool_uploaded_is_not_passed_on(client, make, tmp_path):
    """Such a mirror has no index, so only the store's own checksums can tell."""

    def put(path, data):
        client.put_object(Bucket="checked", Key=f"plain/{path.relative_to(source)}", Body=data)

    with make(PICTURE) as buffer:
        source = play(buffer, 40)
    for path in filter(lambda path: path.is_file(), source.rglob("*")):
        put(path, path.read_bytes())
    assert mmreplay.export("s3://checked/plain", tmp_path / "sound.npz", format="npz")["steps"] == 40
    for column in ("action", "obs"):  # a plain file and a sealed one
        path = min(source.glob(f"0/{column}/c.*"))
        data = path.read_bytes()
        put(path, data[:20] + bytes([data[20] ^ 1]) + data[21:])
        with pytest.raises(mmreplay.CorruptError, match=f"s3://checked/plain/0/{column}/"):
            mmreplay.copy("s3://checked/plain", tmp_path / "copy")
        with pytest.raises(mmreplay.CorruptError):
            mmreplay.export("s3://checked/plain", tmp_path / "out.npz", format="npz")
        put(path, data)
    assert not (tmp_path / "copy").exists() and not (tmp_path / "out.npz").exists()
