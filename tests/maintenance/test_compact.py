"""`compact` never grows a store and never passes damage on, with the codecs that numcodecs lends us."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.layout import codecs
from mmreplay.layout.columns import KINDS, Column
from mmreplay.maintenance.inspect import bytes_on_disk
from mmreplay.storage.format import sealed
from mmreplay_cli.options import COMPRESSION


@pytest.fixture
def played(make, atari_play):
    def played(**options):
        *both_spaces, steps = atari_play
        with make(*both_spaces, **options) as buffer:
            for step in steps:
                buffer.add(*step)
        return Path(buffer.path)

    return played


def add_again(path, atari_play):
    with mmreplay.open(path, "a") as buffer:
        for step in atari_play[2]:
            buffer.add(*step)


def contents(path):
    with mmreplay.open(path) as buffer:
        return buffer.get(buffer.ids())


def saved_by_compacting(path):
    before, steps = bytes_on_disk(path), contents(path)
    assert mmreplay.compact(path)["bytes_saved"] == before - bytes_on_disk(path)
    np.testing.assert_equal(contents(path), steps)
    assert mmreplay.verify(path)["ok"]
    return before - bytes_on_disk(path)


@pytest.mark.parametrize("codec", codecs.TABLE)
def test_the_thorough_encoder_beats_the_quick_one(atari_play, codec, tmp_path):
    frames = np.array([step[3][-1] for step in atari_play[2][:256]])
    column, wanted = Column("obs", KINDS["frames"], frames.dtype, (84, 84), 256, codec, 8), np.ones(32, bool)
    quick, hard = (sealed.encode(column, frames, wanted, hard=hard) for hard in (False, True))
    assert len(hard) < len(quick)
    hard.tofile(tmp_path / "shard")
    np.testing.assert_array_equal(sealed.decode(column, tmp_path / "shard")[0], frames.ravel())


def test_a_function_that_numcodecs_lacks_is_named_and_the_store_stays(played, monkeypatch, fingerprint):
    path = played()
    lacking = dataclasses.replace(codecs.TABLE["lz4"], encode_hard=codecs.Function("blosc", "LZ4_gone"))
    monkeypatch.setitem(codecs.TABLE, "lz4", lacking)
    before = fingerprint(path / "0")
    with pytest.raises(ImportError, match="numcodecs .* lacks LZ4_gone"):
        mmreplay.compact(path)
    assert fingerprint(path / "0") == before


def test_the_commands_offer_every_codec():
    for codec in (*codecs.COMPRESSIONS, "kept", "jpeg", "jpeg:100"):
        assert COMPRESSION.convert(codec, None, None) == codec
    assert COMPRESSION.convert("zstd, obs/a=jpeg:5", None, None) == {"": "zstd", "obs/a": "jpeg:5"}


@pytest.mark.parametrize("compression", codecs.TABLE)
def test_it_shrinks_a_store_once_and_then_leaves_it(played, compression):
    path = played(compression=compression, capacity=400)
    assert saved_by_compacting(path) > 0
    assert saved_by_compacting(path) == 0


def test_a_store_with_nothing_to_gain_does_not_grow(make, fill):
    with make() as buffer:
        fill(buffer, 1)
        buffer.update_priorities([0], [2.0])
        buffer.flush()
        fill(buffer, 5000)
    assert saved_by_compacting(Path(buffer.path)) >= 0


def test_files_that_a_checkpoint_shares_are_not_written_twice(played, atari_play):
    path = played(capacity=2000)
    with mmreplay.open(path, "a") as buffer:
        buffer.checkpoint("kept")
    assert saved_by_compacting(path) >= 0
    add_again(path, atari_play)
    assert saved_by_compacting(path) > 0


def test_a_file_that_is_smaller_than_its_new_encoding_is_kept(played, atari_play, monkeypatch):
    path = played(compression="zstd")
    mmreplay.compact(path)
    (smallest,) = (file.read_bytes() for file in path.glob("0*/obs/c.*"))
    add_again(path, atari_play)
    zstd = codecs.TABLE["zstd"]
    weaker = dataclasses.replace(zstd.encode_hard, level=5)
    monkeypatch.setitem(codecs.TABLE, "zstd", dataclasses.replace(zstd, encode_hard=weaker))
    assert saved_by_compacting(path) > 0
    assert next(path.glob("0*/obs/c.0.*")).read_bytes() == smallest


@pytest.mark.parametrize("compression", [*codecs.TABLE, "none"])
@pytest.mark.parametrize("target", [None, "zstd", "none"])
def test_damage_that_comes_after_the_examination_is_not_passed_on(make, compression, target):
    frames, no = np.random.default_rng(0).integers(0, 256, (41, 32, 32), np.uint8), np.zeros(40, bool)
    with make(spaces.Box(0, 255, (32, 32), np.uint8), compression=compression, capacity=100) as buffer:
        buffer.extend(frames[:-1], no.astype(int), no.astype(float), frames[1:], no, no)
    path = Path(buffer.path)
    file = path / "0" / "obs" / "c.0.0.0"

    def damage(done, total):
        if 2 * done == total:
            content = bytearray(file.read_bytes())
            content[5000] ^= 1
            file.write_bytes(content)

    with pytest.raises(mmreplay.CorruptError, match="c.0.0.0 fails its checksums"):
        mmreplay.compact(path, target, progress=damage)
    assert [fault["file"] for fault in mmreplay.verify(path)["faults"]] == ["0/obs/c.0.0.0"]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_pictures_that_were_encoded_are_compressed_as_hard_as_any(played, codec):
    path = played(compression="kept")
    steps = contents(path)
    mmreplay.compact(path, codec)
    np.testing.assert_equal(contents(path), steps)
    assert saved_by_compacting(path) == 0
