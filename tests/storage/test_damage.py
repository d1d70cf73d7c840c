"""Damage is named and never crashes a reader, and a repair keeps exactly what is intact."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from children import TORTURE, Child, add_steps, assert_exact, assert_whole, create, place, priority
from click.testing import CliRunner
from model import assert_same

import mmreplay
from mmreplay.kernels.checksums import checksum
from mmreplay.storage.format.journal import Entry
from mmreplay.storage.format.manifest import Manifest
from mmreplay.system import disk
from mmreplay_cli.main import main

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")

DAMAGES = ("flipped", "cut", "missing")
IDS = np.arange(21, 51)
PRIORITIES = np.array([priority(id) for id in IDS])
INFO = {"run": "seven"}


def build(path, compression="lz4"):
    """A closed store that has wrapped, with something in each column and journal."""
    with create(path, "frames", capacity=len(IDS), compression=compression, flush_seconds=None) as buffer:
        for id in range(IDS[-1] + 1):
            add_steps(buffer, 1, priority=priority(id) if id % 2 else 1.0)
        buffer.update_priorities(IDS, PRIORITIES)
        buffer.info = INFO
        buffer.sample(1)
    return path


@pytest.fixture
def store(tmp_path):
    return build(tmp_path / "store")


def files(store):
    """All but the locks and the control file, which hold nothing once a store is closed."""
    names = (str(path.relative_to(store)) for path in store.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.endswith((".lock", "control")))


def spoiled(data, damage, rng):
    at = int(rng.integers(len(data)))
    return {
        "flipped": data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
        "cut": data[:at],
        "garbled": rng.bytes(len(data)),
        "zeroed": bytes(len(data)),
        "missing": None,
    }[damage]


def put(path, data):
    path.unlink(missing_ok=True)
    if data is not None:
        path.write_bytes(data)


@contextlib.contextmanager
def replaced(path, data):
    original = path.read_bytes()
    put(path, data)
    try:
        yield
    finally:
        put(path, original)


def fresh_copy(store):
    shutil.rmtree(store.with_name("copy"), ignore_errors=True)
    return shutil.copytree(store, store.with_name("copy"))


def named(report):
    return {fault["file"] for fault in report["faults"]}


class Needs:
    """Works out from docs/format.md alone which steps of an intact store need which bytes."""

    def __init__(self, store):
        self._store = store
        self._obs = json.loads((store / "zarr.json").read_text())["attributes"]["mmreplay"]["fields"][0]

    def _array(self, name):
        return json.loads((self._store / "0" / name / "zarr.json").read_text())

    def _row(self, name, row, dtype):
        shape = self._array(name)["chunk_grid"]["configuration"]["chunk_shape"]
        chunk, position = divmod(row, shape[0])
        path = self._store / "0" / name / (f"c.{chunk}" + ".0" * (len(shape) - 1))
        return np.fromfile(path, dtype).reshape(shape)[position].tolist()

    def rows(self, name, id):
        if name in ("next", "priority"):  # they can be made anew
            return set()
        if not name.startswith("obs"):
            return {id}
        words, needed = self._row("steps", id, np.uint32), {"obs": set(), "obs-link": set()}
        for row in (words[5], words[5] + words[7]):
            needed["obs"].add(row)
            for _ in range(self._obs["stack"] - 1):
                lease, position = divmod(row, self._obs["lease"])
                needed["obs-link"].update([] if position else [lease])
                row = row - 1 if position else self._row("obs-link", lease, np.int64)
                needed["obs"].add(row)
        return needed[name]

    def _bad_rows(self, path, new):
        array, old = self._array(path.parent.name), path.read_bytes()
        rows = array["chunk_grid"]["configuration"]["chunk_shape"][0]
        start = int(path.name.split(".")[1]) * rows
        if array["codecs"][0]["name"] == "bytes":  # these files are so small that each has one checksum
            used = min(rows, array["attributes"]["end"] - start) * len(old) // rows
            return set() if new[:used] == old[:used] else set(range(start, start + rows))
        block, bad = self._obs["block"], set()
        for number in range(rows // block):
            offset, size = struct.unpack_from("<qq", old, 16 * number)
            parts = slice(16 * number, 16 * number + 16), slice(offset, offset + size)
            if any(new[part] != old[part] for part in parts):
                bad.update(range(start + number * block, start + (number + 1) * block))
        return bad

    def lost(self, name, data):
        """The live steps that are lost if a file comes to hold this data."""
        path = self._store / name
        if not path.name.startswith("c."):
            return set()
        bad = self._bad_rows(path, data or b"")
        return {id for id in IDS.tolist() if bad & self.rows(path.parent.name, id)}


# Finding damage


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("compression", ["lz4", "none"])
def test_verify_names_whichever_file_is_damaged(tmp_path, fingerprint, compression, damage):
    store, rng = build(tmp_path / "store", compression), np.random.default_rng(0)
    needs, before = Needs(store), fingerprint(store)
    assert len(files(store)) > 50
    for name in [name for name in files(store) if compression == "lz4" or "/obs/" in name]:
        whole = (store / name).read_bytes()
        # Nothing reads or checks the link of an evicted step.
        dead = 4 * (IDS[0] % 4) if name == f"0/next/c.{IDS[0] // 4}" and damage == "flipped" else 0
        data = whole[:dead] + spoiled(whole[dead:], damage, rng) if dead else spoiled(whole, damage, rng)
        lost = needs.lost(name, data)
        with replaced(store / name, data):
            report = mmreplay.verify(store)
        assert not report["ok"] and named(report) == {name}, name
        assert report["faults"][0]["steps"] == ([min(lost), max(lost) + 1] if lost else None), name
    assert fingerprint(store) == before


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_command_names_the_file_and_exits_with_1(store, damage):
    rng = np.random.default_rng(0)
    for name in ("zarr.json", "0/journal/commits", "0/obs/c.4.0.0", "0/reward/c.7", "0/next/zarr.json"):
        with replaced(store / name, spoiled((store / name).read_bytes(), damage, rng)):
            result = CliRunner().invoke(main, ["verify", str(store)], catch_exceptions=False)
        assert result.exit_code == 1 and name in result.output
    assert CliRunner().invoke(main, ["verify", str(store)]).exit_code == 0


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
def test_a_damaged_block_raises_and_spoils_no_other_step(tmp_path, compression):
    store, rng = build(tmp_path / "store", compression), np.random.default_rng(0)
    needs, refused = Needs(store), 0
    for path in sorted(store.glob("0/obs/c.*")) * 3:
        data = spoiled(path.read_bytes(), "flipped", rng)
        lost = needs.lost(path.relative_to(store), data)
        with replaced(path, data), mmreplay.open(store) as buffer:
            assert_exact(buffer.get([id for id in IDS if id not in lost]), "frames")
            for id in lost:
                with pytest.raises(mmreplay.CorruptError, match=re.escape(str(path))):
                    buffer.get([id])
        refused += len(lost)
    assert refused > 20


def read_in_every_way(store):
    """Returns how many of the calls were refused. Any exception but the library's own gets through."""
    refusals = []

    def attempt(call, *arguments, **options):
        try:
            return call(*arguments, **options)
        except mmreplay.Error as error:
            refusals.append(error)

    attempt(mmreplay.verify, store)
    attempt(mmreplay.inspect, store)
    buffer = attempt(mmreplay.open, store, seed=0)
    if buffer is not None:
        with buffer:
            attempt(buffer.get, IDS, n_step=3, gamma=0.5)
            attempt(buffer.shift, IDS[:, None], [-5, 5])
            attempt(buffer.sample, 16, prioritized=True)
            attempt(buffer.sample_sequences, 8, 4, boundary="cross", layout="observations")
            attempt(buffer.sample_sequences, 8, 3, stride=2, prioritized=True)
            attempt(lambda: next(buffer.epoch(16), None))
            attempt(lambda: [(episode.ids, episode.info) for episode in buffer.episodes])
    return len(refusals)


def write_in_every_way(store):
    with contextlib.suppress(mmreplay.Error), mmreplay.open(store, "a") as buffer:
        step = {key: np.zeros((4, 16, 16), np.uint8) for key in ("obs", "next_obs")}
        id = buffer.add(**step, action=0, reward=0.0, terminated=True, truncated=False)
        buffer.update_priorities([id], [0.5])
    with contextlib.suppress(mmreplay.Error):
        mmreplay.compact(store)


def within_limits(cases):
    """Runs a generator in a child, with caps on its memory and on the time from one `yield` to the next."""

    def job(say):
        if sys.platform == "linux":
            size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30), resource.RLIM_INFINITY))
        for case in cases:
            say("case", case)
            signal.alarm(30)

    Child(job).finish()


@pytest.mark.parametrize("damage", [*DAMAGES, "garbled", "zeroed"])
def test_using_a_damaged_store_never_crashes(store, damage):
    def cases():
        rng, refusals = np.random.default_rng(list(damage.encode())), 0
        names = files(store) * 5 if TORTURE else rng.permutation(files(store))[:24].tolist()
        for number, name in enumerate([*names, "journal/control"]):
            yield f"{name} is {damage}"
            with replaced(store / name, spoiled((store / name).read_bytes(), damage, rng)):
                refusals += read_in_every_way(store)
                if TORTURE or number % 16 == 0 or name == "journal/control":
                    write_in_every_way(fresh_copy(store))
        assert refusals

    within_limits(cases())


# Journals

JOURNALS = ("commits", "priorities", "notes")


def observe(store, journal):
    """Which turn of `abandoned` a journal is at."""
    with mmreplay.open(store) as buffer:
        if journal == "commits":
            assert_exact(buffer.get(buffer.ids()), "vector")
            return len(buffer) - 20
        return int(buffer.priorities([0])[0]) if journal == "priorities" else buffer.info["turn"]


def take_turn(buffer, turn):
    add_steps(buffer, 20 + turn - len(buffer))
    buffer.update_priorities([0], [turn])
    buffer.info["turn"] = turn
    buffer.flush()


def records(path):
    data, found = path.read_bytes(), []
    while data:
        _, body, blob, _ = struct.unpack_from("<4sIQQ", data)
        found.append(data[: 32 + body + blob])
        data = data[len(found[-1]) :]
    return found


def abandon(path):
    """Leaves a store as after a power cut, with a record in each journal for each of the turns 0 to 3.

    Returns a record that each journal had before it was last folded.
    """
    with create(path, "vector", flush_seconds=None) as buffer:
        add_steps(buffer, 20)
        buffer.update_priorities([0], [9.0])
        buffer.info["turn"] = 9
    stale = {name: records(path / "0/journal" / name)[0] for name in JOURNALS}

    def job(say):
        buffer = mmreplay.open(path, "a")
        buffer.end_episode(7)
        for turn in range(4):
            take_turn(buffer, turn)
        os._exit(0)

    Child(job).finish()
    (path / "journal/control").unlink()
    assert [len(records(path / "0/journal" / name)) for name in JOURNALS] == [4, 4, 4]
    return stale


@pytest.mark.parametrize("journal", JOURNALS)
def test_a_journal_cut_at_any_byte_gives_its_last_whole_record(tmp_path, journal):
    abandon(store := tmp_path / "store")
    path = store / "0/journal" / journal
    ends = np.cumsum([len(record) for record in records(path)])
    for size in range(ends[-1], -1, -1):
        os.truncate(path, size)
        if size >= ends[0]:
            assert observe(store, journal) == np.count_nonzero(ends <= size) - 1, size
        else:  # the first record is published by rename, so no crash explains this
            with pytest.raises(mmreplay.CorruptError, match=re.escape(str(path))):
                observe(store, journal)


@pytest.mark.parametrize("journal", JOURNALS)
def test_a_bad_tail_is_ignored_and_hides_no_later_commit(tmp_path, journal):
    stale, _ = abandon(store := tmp_path / "store"), abandon(other := tmp_path / "other")
    name = f"0/journal/{journal}"
    *kept, last = records(store / name)
    tails = {
        "zeros": bytes(4096),
        "garbage": np.random.default_rng(0).bytes(4096),
        "a header, then zeros": last[:28] + bytes(len(last) - 28),
        "zeros, then a body": bytes(28) + last[28:],
        "a duplicate": kept[-1],
        "the whole journal again": b"".join(kept),
        "a record from before the last fold": stale[journal],
        "another store's next record": records(other / name)[-1],
    }
    for case, tail in tails.items():
        copy = fresh_copy(store)
        put(copy / name, b"".join(kept) + tail)
        assert observe(copy, journal) == 2, case
        assert mmreplay.verify(copy)["faults"] == [], case
        with mmreplay.open(copy, "a") as buffer:
            for turn in (5, 6):
                take_turn(buffer, turn)
            later = shutil.copytree(copy, tmp_path / case)
        assert observe(later, journal) == 6, case


@pytest.mark.parametrize("journal", JOURNALS)
def test_a_flipped_middle_record_is_damage_and_not_a_torn_tail(tmp_path, journal):
    abandon(store := tmp_path / "store")
    name = f"0/journal/{journal}"
    data, ends = (store / name).read_bytes(), np.cumsum([len(record) for record in records(store / name)])
    for at in range(ends[0], ends[2], 1 if TORTURE else 7):
        put(store / name, data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(mmreplay.CorruptError, match=name):
            observe(store, journal)
    assert named(mmreplay.verify(store)) == {name}

    report = mmreplay.verify(store, repair=True)
    assert report["ok"] and mmreplay.verify(store)["faults"] == []
    with mmreplay.open(store) as buffer:
        assert sorted([*buffer.ids(), *ids_in(report["lost"])]) == list(range(23))
        assert len(buffer) >= 21
        assert_exact(buffer.get(buffer.ids()), "vector")


# Fuzzing

NUMBERS = [-1, 0, 1, 2, 3, 4, 64, 1000, 1 << 20, 1 << 31, 1 << 40, (1 << 48) - 1, 1 << 63, 10**30]
ODDITIES = [*NUMBERS, None, True, 0.5, 1e308, float("nan"), "", "../x", "lz4", [], [[]], [[0, 1 << 40]], {}]
ROUNDS = 1000 if TORTURE else 32


def pick(options, rng):
    return options[rng.integers(len(options))]


def mangled(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, size = int(rng.integers(len(data) + 1)), int(rng.integers(1, 17))
        word = (pick(NUMBERS, rng) % (1 << 64)).to_bytes(8, "little")
        edits = [
            (at, size, rng.bytes(size)),
            (at, size, b""),
            (at, 0, data[:size]),
            (at & ~7, 8, word),
            (at, 0, b"[" * 5000),
        ]
        start, length, new = edits[rng.choice(len(edits), p=[0.3, 0.1, 0.1, 0.45, 0.05])]
        data[start : start + length] = new
    return bytes(data)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate(document, rng):
    """Changes one value anywhere in a JSON document, and says which."""
    node, key = pick(list(places(document)), rng)
    old, chance = node[key], rng.random()
    if chance < 0.1:
        del node[key]
        return f"{key} deleted from {node}"
    if type(old) is int and chance < 0.8:
        node[key] = pick([old - 1, old + 1, old + 4, 2 * old, old // 2, *NUMBERS], rng)
    else:
        node[key] = pick(ODDITIES, rng)
    return f"{key} was {old!r} in {node}"


def fuzz_bytes(store, rng):
    name = pick(["zarr.json", "0/obs/c.4.0.0", *(f"0/journal/{name}" for name in (*JOURNALS, "random"))], rng)
    return name, mangled((store / name).read_bytes(), rng), ""


def fuzz_journal(store, rng):
    name = pick(["commits", "commits", "commits", "priorities", "priorities", "notes", "random"], rng)
    journal = Manifest.read(store).journal(name)
    (record,) = journal.read()
    blob, change = record.blob.tobytes(), "in the blob"
    if blob and rng.random() < 0.25:
        blob = mangled(blob, rng)
    else:
        change = mutate(record.body, rng)
    with replaced(journal.path, journal.path.read_bytes()):
        journal.write(Entry(record.body, [blob], len(blob)), whole=rng.random() < 0.5)
        return f"0/journal/{name}", journal.path.read_bytes(), change


def fuzz_manifest(store, rng):
    document = json.loads((store / "zarr.json").read_text())
    content = document["attributes"]["mmreplay"]
    del content["checksum"]
    change = mutate(content, rng)
    content["checksum"] = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    return "zarr.json", json.dumps(document).encode(), change


def fuzz_shard(store, rng):
    path = pick(sorted(store.glob("0/obs/c.*"))[1:-1], rng)
    data, field = bytearray(path.read_bytes()), Manifest.read(store).layout.placements[0].geometry
    blocks = field.rows // field.block
    index = np.frombuffer(data, np.int64, 2 * blocks).reshape(-1, 2)
    entry = pick(index, rng)
    if rng.random() < 0.5:
        entry[rng.integers(2)] = pick([*NUMBERS[:-2], *index.ravel(), len(data), 5, 28, (1 << 63) - 1], rng)
    offset, size = entry.tolist()
    if offset >= 16 * blocks + 4 and size > 4 and offset + size <= len(data):
        block = mangled(data[offset : offset + size - 4], rng)[: size - 4].ljust(size - 4, b"\xff")
        data[offset : offset + size] = block + struct.pack("<I", checksum(block))
    struct.pack_into("<I", data, 16 * blocks, checksum(index))
    return str(path.relative_to(store)), bytes(data), f"a block of {size} bytes at {offset}"


@pytest.mark.parametrize(
    ("fuzz", "compression"),
    [
        (fuzz_bytes, "lz4"),
        (fuzz_journal, "lz4"),
        (fuzz_manifest, "lz4"),
        (fuzz_shard, "lz4"),
        (fuzz_shard, "zstd"),
    ],
)
def test_parsers_refuse_nonsense_in_bounded_time_and_memory(tmp_path, fuzz, compression):
    """All but the first put the checksums right, so that the nonsense gets parsed."""
    store = build(tmp_path / "store", compression)

    def cases():
        outcomes = set()
        for seed in range(ROUNDS):
            name, data, change = fuzz(store, np.random.default_rng(seed))
            yield f"seed {seed}: {name}: {change}"[:1000]
            with replaced(store / name, data):
                outcomes.add(read_in_every_way(store) > 0)
                if seed % 8 == 0:
                    write_in_every_way(fresh_copy(store))
                    with contextlib.suppress(mmreplay.Error):
                        mmreplay.verify(fresh_copy(store), repair=True)
        assert True in outcomes and (False in outcomes or fuzz is fuzz_bytes)

    within_limits(cases())


# Repair


def ids_in(ranges):
    return [id for low, high in ranges for id in range(low, high)]


def assert_holds_only(buffer, ids):
    """Every way of reading gives these steps, exactly, and no window leaps over a lost one."""
    assert buffer.ids().tolist() == ids and len(buffer) == len(ids)
    assert_exact(buffer.get(ids), "frames")
    for id in set(range(buffer.total_added)) - set(ids):
        with pytest.raises(KeyError):
            buffer.get([id])
    for prioritized in (False, True):
        batch = buffer.sample(64, prioritized=prioritized)
        assert set(batch["id"].tolist()) <= set(ids)
        assert_exact(batch, "frames")
    assert sorted(id for batch in buffer.epoch(7) for id in batch["id"].tolist()) == ids

    def follows(first, second):
        return place(second) == (place(first)[0], place(first)[1] + 1)

    for boundary in ("within", "pad", "cross"):
        batch = buffer.sample_sequences(32, 2, boundary=boundary, prioritized=boundary == "pad")
        assert set(batch["id"][batch["valid"]].tolist()) <= set(ids)
        assert all(follows(*pair) for pair in batch["id"][batch["valid"].all(axis=1)].tolist())
    rows = buffer.sample_sequences(32, 2, boundary="pad", layout="observations")["id"]
    assert set(rows.ravel().tolist()) <= {-1, *ids}
    following, valid = buffer.shift(ids, 1)
    assert set(following.tolist()) <= set(ids)
    assert all(map(follows, np.array(ids)[valid].tolist(), following[valid].tolist()))
    assert (buffer.get(ids, n_step=2, gamma=1.0)["reward"] == ids + following * valid).all()
    assert sorted(id for episode in buffer.episodes for id in episode.ids.tolist()) == ids
    assert buffer.episodes.table()["length"].sum() == len(ids)


def assert_repairs(store, changes):
    """Changes files in a copy of the store, and repairs it. Returns the copy and its steps."""
    lost = set().union(*(Needs(store).lost(name, data) for name, data in changes.items()))
    kept, copy = [id for id in IDS.tolist() if id not in lost], fresh_copy(store)
    for name, data in changes.items():
        put(copy / name, data)
    report = mmreplay.verify(copy, repair=True)
    assert report["ok"] and named(report) == set(changes)
    assert ids_in(report["lost"]) == sorted(lost) and report["steps"] == len(kept)

    if damaged := [data for data in changes.values() if data is not None]:
        aside = [path.read_bytes() for path in (copy / report["set_aside"]).rglob("*") if path.is_file()]
        assert all(data in aside for data in damaged)
    after = mmreplay.verify(copy)
    assert after["faults"] == [] and after["steps"] == len(kept)
    with mmreplay.open(copy, seed=0) as buffer:
        assert_holds_only(buffer, kept)
        if "0/journal/priorities" in changes:
            assert any("priorities" in note for note in report["notes"])
        else:
            assert_same(buffer.priorities(kept), PRIORITIES[np.isin(IDS, kept)], "priorities")
        if "0/journal/notes" in changes:
            assert any("info" in note for note in report["notes"])
        else:
            assert buffer.info == INFO
    return copy, kept


def assert_goes_on_working(store, kept):
    end = int(IDS[-1]) + 1
    with mmreplay.open(store, "a", seed=0) as buffer:
        assert buffer.update_priorities(IDS, np.full(len(IDS), 2.0)) == len(IDS) - len(kept)
        buffer.checkpoint("repaired")
        add_steps(buffer, 3, first=end)
    mmreplay.compact(store, "zstd")
    with mmreplay.open(store, "a", seed=0) as buffer:
        assert_holds_only(buffer, [id for id in kept if id >= IDS[3]] + [end, end + 1, end + 2])
        buffer.restore("repaired")
        assert_holds_only(buffer, kept)
        assert (buffer.priorities(kept) == 2).all()
        add_steps(buffer, len(IDS), first=end)
        assert_whole(buffer, "frames")
    assert mmreplay.verify(store)["faults"] == []


KINDS = [
    *(f"0/{column}/c.*" for column in ("steps", "next", "priority", "action", "reward", "obs", "obs-link")),
    *(f"0/journal/{name}" for name in (*JOURNALS, "random", "manifest")),
    *("zarr.json", "journal/zarr.json", "0/zarr.json", "0/*/zarr.json"),
]


@pytest.mark.parametrize(("kind", "compression"), [*((kind, "lz4") for kind in KINDS), ("0/obs/c.*", "none")])
def test_a_repair_keeps_exactly_the_intact_steps(tmp_path, kind, compression):
    store, rng = build(tmp_path / "store", compression), np.random.default_rng(0)
    paths = sorted(store.glob(kind), key=lambda path: (len(path.name), path))
    # The oldest and the newest file of a column are only partly in use.
    some = zip([paths[0], paths[-1], paths[len(paths) // 2]], rng.permutation(DAMAGES), strict=True)
    for path, damage in [(path, damage) for path in paths for damage in DAMAGES] if TORTURE else some:
        repaired = assert_repairs(
            store, {str(path.relative_to(store)): spoiled(path.read_bytes(), damage, rng)}
        )
    assert_goes_on_working(*repaired)


@pytest.mark.parametrize("seed", range(40 if TORTURE else 3))
def test_a_repair_copes_with_several_damaged_files(store, seed):
    rng = np.random.default_rng(seed)
    names = rng.choice([name for name in files(store) if "/c." in name], 4, replace=False).tolist()
    changes = {name: spoiled((store / name).read_bytes(), pick(DAMAGES, rng), rng) for name in names}
    assert_goes_on_working(*assert_repairs(store, changes))


def test_a_second_repair_keeps_what_the_first_set_aside(store, fingerprint):
    folders = []
    for chunk in (7, 9):
        (path,) = store.glob(f"0*/reward/c.{chunk}")
        put(path, b"junk")
        report = mmreplay.verify(store, repair=True)
        assert ids_in(report["lost"]) == list(range(4 * chunk, 4 * chunk + 4))
        folders.append((store / report["set_aside"], fingerprint(store / report["set_aside"])))
    mmreplay.compact(store)
    assert folders[0][0] != folders[1][0]
    assert all(before and fingerprint(folder) == before for folder, before in folders)
    with mmreplay.open(store, seed=0) as buffer:
        assert_holds_only(buffer, [id for id in IDS.tolist() if id // 4 not in (7, 9)])


def test_a_store_that_lost_every_step_takes_new_ones(store):
    shutil.rmtree(store / "0/steps")
    report = mmreplay.verify(store, repair=True)
    assert report["ok"] and report["steps"] == 0 and ids_in(report["lost"]) == IDS.tolist()
    with mmreplay.open(store, "a", seed=0) as buffer:
        for prioritized in (False, True):
            with pytest.raises(mmreplay.NotEnoughData):
                buffer.sample(1, prioritized=prioritized)
        add_steps(buffer, 20, first=51)
        assert_holds_only(buffer, list(range(51, 71)))


def test_repairing_a_whole_store_changes_nothing(store, fingerprint):
    before = fingerprint(store / "0")
    report = mmreplay.verify(store, repair=True)
    assert (report["ok"], report["faults"], report["lost"], report["set_aside"]) == (True, [], [], None)
    assert fingerprint(store / "0") == before


def test_a_repair_is_refused_beside_a_writer(store):
    with mmreplay.open(store, "a") as buffer:
        add_steps(buffer, 1)
        with pytest.raises(mmreplay.LockedError):
            mmreplay.verify(store, repair=True)


def test_a_repair_that_fails_halfway_can_be_repeated(store, monkeypatch):
    rename = disk.rename
    for number in range(0, 100, 1 if TORTURE else 5):
        copy, left = fresh_copy(store), iter(range(number))
        put(copy / "0/reward/c.7", b"junk")

        def failing(source, target, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            rename(source, target)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(disk, "rename", failing)
            mmreplay.verify(copy, repair=True)
            break
        assert mmreplay.verify(copy, repair=True)["ok"]
        assert b"junk" in [path.read_bytes() for path in (copy / "journal").rglob("*") if path.is_file()]
        with mmreplay.open(copy, seed=0) as buffer:
            assert_holds_only(buffer, [id for id in IDS.tolist() if id // 4 != 7])
    assert number > 0


def test_a_flipped_bit_in_files_of_real_size_costs_one_span(make, fill, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 1 << 20)
    buffer = make()
    fill(buffer, 5000, episode_length=300)
    buffer.close()
    with open(buffer.path / "0/reward/c.0", "r+b") as file:
        file.seek(4 * 2500)
        file.write(b"\x01")
    assert ids_in(mmreplay.verify(buffer.path, repair=True)["lost"]) == list(range(2048, 3072))
    with mmreplay.open(buffer.path) as repaired:
        batch = repaired.get(repaired.ids())
        assert batch["id"].tolist() == batch["reward"].tolist() == [*range(2048), *range(3072, 5000)]


def test_a_commit_that_lists_billions_of_files_is_damage(store):
    journal = Manifest.read(store).journal("commits")
    (record,) = journal.read()
    record.body["extents"][1][1] = 1 << 40
    blob = record.blob.tobytes()
    journal.write(Entry(record.body, [blob], len(blob)), whole=True)
    assert named(mmreplay.verify(store)) == {"0/journal/commits"}
