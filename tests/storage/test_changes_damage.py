"""Damage to a changed store is named, and a repair never passes off an old value or a deleted step."""

import contextlib
import shutil

import numpy as np
import pytest
from changing import CHANGES, abandon, add, assert_sound, prepare, state_at, update, versions, versions_in
from children import TORTURE
from test_damage import DAMAGES, files, fresh_copy, ids_in, named, put, spoiled, within_limits

import mmreplay

pytestmark = [
    pytest.mark.usefixtures("tiny_files", "no_syncs"),
    pytest.mark.filterwarnings("ignore:.*was copied while it was written"),
]


def change(buffer):
    for name in ("add_extras", "delete", "update"):
        CHANGES[name](buffer)
    buffer.flush()
    update(buffer, [6, 7], 8)
    buffer.flush()


@pytest.fixture
def closed(tmp_path):
    with mmreplay.open(prepare(tmp_path / "store"), "a") as buffer:
        change(buffer)
    return buffer.path


@pytest.fixture
def abandoned(tmp_path):
    """Its updates are committed, but not folded into the columns."""
    return abandon(prepare(tmp_path / "store"), change)


def by_id(path):
    with mmreplay.open(path) as buffer:
        episodes = buffer.get(buffer.ids(), fields=["episode"])["episode"].tolist()
        assert not buffer.get(buffer.ids())["extras"]["later"].any()
        return dict(zip(buffer.ids().tolist(), zip(versions(buffer), episodes, strict=True), strict=True))


def assert_repaired(path, expected):
    """Every step is as it was, or is reported as lost."""
    report = mmreplay.verify(path, repair=True)
    assert report["ok"]
    assert_sound(path)
    lost, found = set(ids_in(report["lost"])), by_id(path)
    assert {id: found[id][0] for id in found} == {id: expected[id][0] for id in expected if id not in lost}
    assert lost or found == expected or any("one id again" in note for note in report["notes"])
    with mmreplay.open(path, "a") as buffer:
        update(buffer, add(buffer, 2), 9)
    assert_sound(path)
    return lost


def test_verify_names_any_damaged_file_of_a_changed_store_and_a_repair_keeps_the_changes(closed):
    rng, expected, by_folder = np.random.default_rng(0), by_id(closed), {}
    for name in files(closed):
        by_folder.setdefault(name.rpartition("/")[0] if "/c." in name else name, []).append(name)
    names = [own[len(own) // 2] for own in by_folder.values() if "/c." in own[0] or "zarr.json" not in own[0]]
    for name in names * 3 if TORTURE else names[::2]:
        copy, damage = fresh_copy(closed), DAMAGES[rng.integers(3)]
        put(copy / name, spoiled((copy / name).read_bytes(), damage, rng))
        assert named(mmreplay.verify(copy)) == {name}, damage
        assert len(assert_repaired(copy, expected)) <= 10, name


def test_reading_a_damaged_store_with_updates_never_crashes(abandoned):
    def cases():
        rng = np.random.default_rng(0)
        names = [name for name in files(abandoned) if "journal" in name and "zarr.json" not in name]
        for name in names * 10 if TORTURE else names[::2]:
            damage = [*DAMAGES, "garbled", "zeroed"][rng.integers(5)]
            yield f"{name} is {damage}"
            copy = fresh_copy(abandoned)
            put(copy / name, spoiled((copy / name).read_bytes(), damage, rng))
            for mode in "ra":
                with contextlib.suppress(mmreplay.Error), mmreplay.open(copy, mode) as buffer:
                    buffer.get(buffer.ids(), n_step=2, gamma=0.5), buffer.episodes.table()
                    if mode == "a":
                        update(buffer, buffer.ids(), 9)

    within_limits(cases())


def holders_of(path, version, id):
    """The files that hold a step's latent, and where."""
    pattern = np.full(160, version << 24 | id).tobytes()
    found = {name: (path / name).read_bytes().find(pattern) for name in files(path)}
    return {name: offset for name, offset in found.items() if offset >= 0}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_update_is_named_and_never_folded_or_swapped_for_the_old_value(abandoned, damage):
    expected, ((name, offset),) = by_id(abandoned), holders_of(abandoned, 8, 7).items()
    data = (abandoned / name).read_bytes()
    flipped = data[: offset + 99] + b"\xff" + data[offset + 100 :]
    put(abandoned / name, {"flipped": flipped, "cut": data[:offset], "missing": None}[damage])
    assert named(mmreplay.verify(abandoned)) == {name}
    with pytest.raises(mmreplay.CorruptError):
        mmreplay.compact(abandoned)
    with pytest.raises(mmreplay.CorruptError):
        mmreplay.sync(abandoned, abandoned.with_name("mirror"))
    with contextlib.suppress(mmreplay.CorruptError), mmreplay.open(abandoned, "a") as buffer:
        update(buffer, [20], 7)
    assert not mmreplay.verify(abandoned)["ok"]
    assert 7 in assert_repaired(abandoned, expected)


def test_folding_does_not_hide_damage_in_the_rows_beside_an_update(tmp_path):
    path = prepare(tmp_path / "store")
    ((name, offset),) = holders_of(path, 0, 9).items()
    data = (path / name).read_bytes()
    put(path / name, data[:offset] + b"\xff" + data[offset + 1 :])
    with contextlib.suppress(mmreplay.CorruptError), mmreplay.open(path, "a") as buffer:
        update(buffer, [8, 20], 1)
        buffer.flush()
    assert not mmreplay.verify(path)["ok"]
    assert 9 in ids_in(mmreplay.verify(path, repair=True)["lost"])
    with mmreplay.open(path) as buffer:
        assert versions(buffer)[buffer.ids().tolist().index(20)] == 1


def test_a_repair_keeps_updates_that_were_not_folded(abandoned):
    expected = by_id(abandoned)
    (file,) = abandoned.glob("0*/steps/c.0*")
    put(file, b"junk")
    assert assert_repaired(abandoned, expected) == {6, 7, 8, 9, 10, 11, 12, 15}


def test_a_moved_or_copied_store_has_its_committed_updates(abandoned, tmp_path):
    expected = state_at(abandoned)
    shutil.copytree(abandoned, tmp_path / "copied")
    shutil.move(abandoned, tmp_path / "moved")
    for name in ("copied", "moved"):
        assert (
            state_at(tmp_path / name)
            == state_at(tmp_path / name, "a")
            == state_at(tmp_path / name)
            == expected
        )
        assert_sound(tmp_path / name)


@pytest.mark.parametrize("early", ["journal", "others"])
def test_a_copy_made_across_updates_has_whole_values_or_is_refused(tmp_path, early):
    """Between its two parts, the slots that the journal names are given to other steps."""
    path, copy, rng = prepare(tmp_path / "store"), tmp_path / "copy", np.random.default_rng(0)

    def copy_part(is_early):
        for file in [file for file in path.rglob("*") if file.is_file()]:
            if (file.parent.name == "journal") == (is_early == (early == "journal")):
                (copy / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy / file.relative_to(path))

    with mmreplay.open(path, "a") as buffer:
        for turn in range(1, 7):
            update(buffer, rng.permutation(buffer.ids()), turn)
            buffer.flush()
            if turn in (2, 6):
                copy_part(turn == 2)
    try:
        state_at(copy)
    except mmreplay.CorruptError:
        assert mmreplay.verify(copy, repair=True)["ok"]
    with mmreplay.open(copy) as buffer:
        versions_in(buffer.get(buffer.ids()))
