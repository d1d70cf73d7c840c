"""Works out what a power cut could leave of a folder, without privileges.

A `Machine` watches the calls of `mmreplay.system.disk` and reads the live files around them, which also
reveals writes through maps. It knows what is durable for each inode, and what is merely cached.

The model is harsher than common file systems. A sync covers one file's content or one folder's names, and
nothing else. Every other change may or may not survive, in any order. It assumes only that a rename within
a folder is atomic, that a sector is written whole, and that a torn append spares the bytes before it.
"""

import contextlib
import errno
import itertools
import os
import random
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from mmreplay.system import disk

SECTOR = 512
_CHANGING = ("make_folder", "allocate", "write_new", "rename", "remove", "remove_tree")
_TEARS = ("cut", "zeroed", "garbled")
_MIXES = 4  # for each moment


class Killed(BaseException):
    """The process is dead, and the page cache lives on."""


class Site(NamedTuple):
    """The line outside `disk` that asked for a sync. One that publishes syncs a file and then a folder."""

    file: str
    line: int
    is_folder: bool


def _sectors(content):
    return [content[start : start + SECTOR] for start in range(0, len(content), SECTOR)]


class File:
    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDONLY)  # also keeps the inode's number from being reused
        self.durable = self.cached = b""
        self.pending = ()  # each content seen since the last sync
        self.stuck = set()  # sectors that a failed sync marked clean without writing them

    def observe(self, rewritten=()):
        content = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        if content == self.cached and not self.stuck.intersection(rewritten):
            return
        if self.stuck:
            self.stuck -= {*rewritten, *self._differences(content, self.cached)}
        self.cached, written = content, bytearray(content)
        for start in (SECTOR * sector for sector in self.stuck):
            size = len(content[start : start + SECTOR])
            written[start : start + size] = self.durable[start : start + size].ljust(size, b"\0")
        self.pending += (bytes(written),)

    @staticmethod
    def _differences(one, other):
        pairs = itertools.zip_longest(_sectors(one), _sectors(other))
        return {sector for sector, (left, right) in enumerate(pairs) if left != right}

    def sync(self):
        self.durable, self.pending = (self.durable, *self.pending)[-1], ()

    def fail(self):
        self.stuck, self.pending = self._differences(self.cached, self.durable), ()


class Folder:
    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDONLY)
        self.durable, self.cached = {}, {}
        self.pending = ()  # changes, each from names to an inode or None

    def observe(self, listing):
        changes = {}
        for name in sorted(listing.keys() | self.cached.keys()) if listing != self.cached else ():
            if listing.get(name) is not self.cached.get(name):
                # Both names of a rename have the same inode, which makes them one change.
                changes.setdefault(listing.get(name) or self.cached[name], {})[name] = listing.get(name)
        self.cached, self.pending = listing, (*self.pending, *changes.values())

    def sync(self):
        self.durable, self.pending = self.cached, ()

    def fail(self):
        """The names stay in doubt until the next sync."""


class Change(NamedTuple):
    """What a power cut may lose: a file's new content, or one change to a folder."""

    inode: Any
    index: int
    verb: str
    path: str

    @property
    def kind(self):
        """The same for changes that play the same part."""
        path = re.sub(r"/(steps|priority|action|obs[^/]*)(/|$)", r"/column\2", self.path)
        return self.verb, re.sub(r"\d[\d.]*", "N", path)


def _matters(path):
    return not path.endswith((".lock", "/control"))


class Moment:
    """The disk at one instant. Between syncs doubt only grows, so the instants before them are the worst."""

    def __init__(self, top, site, promise):
        self.top, self.site, self.promise = top, site, promise
        self.inodes, self.changes = {}, []
        self._visit(top, "")

    def _visit(self, inode, path):
        if inode in self.inodes:
            return
        self.inodes[inode] = inode.durable, inode.pending
        if isinstance(inode, File):
            self.changes += [Change(inode, 0, "write", path)] if inode.pending else []
            return
        for index, change in enumerate(inode.pending):
            name = max(change, key=lambda name: change[name] is not None)
            verb = "rename" if len(change) > 1 else "create" if change[name] else "remove"
            self.changes.append(Change(inode, index, verb, f"{path}/{name}"))
        for listing in (inode.cached, inode.durable, *inode.pending):
            for name, child in listing.items():
                if child is not None:
                    self._visit(child, f"{path}/{name}")

    def cuts(self, rng):
        changes = self.changes
        journal = [change for change in changes if "/journal/" in change.path]
        yield Cut(self, "nothing kept", changes)
        yield Cut(self, "everything kept", [])
        yield Cut(self, "only journals kept", [change for change in changes if change not in journal])
        yield Cut(self, "only data kept", journal)
        yield Cut(self, "only names kept", [change for change in changes if change.verb == "write"])
        for change in changes:
            if _matters(change.path):
                yield Cut(self, "one lost", [change], change)
                yield Cut(self, "one kept", [other for other in changes if other is not change], change)
                durable, pending = self.inodes[change.inode]
                if change.verb == "write" and len(pending[-1]) > len(durable):
                    for tear in _TEARS:
                        yield Cut(self, tear, [], change, rng.random())
        for _ in range(_MIXES):
            share = rng.random()
            lost = [change for change in changes if change.verb != "write" and rng.random() < share]
            yield Cut(self, "sectors mixed", lost, seed=rng.random())


@dataclass
class Cut:
    """One way for the power to fail at a moment."""

    moment: Moment
    manner: str
    lost: list
    subject: Change | None = None
    seed: float = 0.0
    is_sharp: bool = False

    def __str__(self):
        site = self.moment.site
        when = site if isinstance(site, str) else f"before the sync at {Path(site.file).name}:{site.line}"
        subject = f" ({self.subject.verb} {self.subject.path})" if self.subject else ""
        return f"power cut {when}: {self.manner}{subject}"

    def image(self):
        """A list of (path, inode, content), parents first. A folder's content is None."""
        lost, rng = {change[:2] for change in self.lost}, random.Random(self.seed)
        entries, contents = [], {}

        def walk(folder, path):
            listing, pending = self.moment.inodes[folder]
            for index, change in enumerate(pending):
                listing = listing if (folder, index) in lost else listing | change
            for name, inode in sorted(listing.items()):
                if isinstance(inode, Folder):
                    entries.append((f"{path}/{name}", inode, None))
                    walk(inode, f"{path}/{name}")
                elif inode is not None:
                    if inode not in contents:
                        contents[inode] = self._content(inode, (inode, 0) in lost, rng)
                    entries.append((f"{path}/{name}", inode, contents[inode]))

        walk(self.moment.top, "")
        return entries

    def _content(self, file, is_lost, rng):
        durable, pending = self.moment.inodes[file]
        if is_lost or not pending:
            return durable
        if self.manner == "sectors mixed":
            versions = (durable, *pending)
            size = len(rng.choice(versions))
            mixed = b"".join(
                rng.choice(versions)[start : start + SECTOR].ljust(SECTOR, b"\0")
                for start in range(0, size, SECTOR)
            )[:size]
            return _tear(mixed, len(durable), rng.choice((*_TEARS, None, None, None)), rng)
        is_torn = self.manner in _TEARS and file is self.subject.inode
        return _tear(pending[-1], len(durable), self.manner if is_torn else None, rng)

    def write(self, folder):
        names = {}
        os.mkdir(folder)
        for path, inode, content in self.image():
            if content is None:
                os.mkdir(f"{folder}{path}")
            elif inode in names:
                os.link(names[inode], f"{folder}{path}")
            else:
                names[inode] = f"{folder}{path}"
                with open(names[inode], "wb", buffering=0) as file:
                    file.write(content)


def _tear(content, durable_size, tear, rng):
    """Spoils a stretch of what was appended since the last sync."""
    if tear is None or len(content) <= durable_size:
        return content
    start = rng.choice([durable_size, rng.randrange(durable_size, len(content))])
    if tear == "cut":
        return content[:start]
    size = rng.choice([len(content) - start, rng.randint(1, len(content) - start)])
    return (
        content[:start] + (bytes(size) if tear == "zeroed" else rng.randbytes(size)) + content[start + size :]
    )


def choose(histories, count, rng):
    """Up to `count` cuts that leave different images, as varied as can be. A history is a list of moments.

    Half of the choices go to the sharpest cuts while they last: those that lose a change just after a call
    has returned, or at the last moment before it is synced, when the most has come to rest on it.
    """
    sharp, others = {}, {}
    for moments in histories:
        for moment, following in itertools.zip_longest(moments, moments[1:]):
            lasting = {change[:2] for change in following.changes} if following else set()
            has_returned = isinstance(moment.site, str)
            for cut in moment.cuts(rng):
                if cut.manner == "one lost":
                    cut.is_sharp = has_returned or cut.subject[:2] not in lasting
                else:
                    cut.is_sharp = has_returned and cut.manner == "nothing kept"
                likeness = (cut.manner, moment.site, cut.subject and cut.subject.kind)
                if cut.is_sharp:
                    sharp.setdefault(likeness, []).append(cut)
                else:
                    others.setdefault(cut.manner, {}).setdefault(likeness, []).append(cut)
    rest = _in_turns([in_variety(groups, rng) for groups in others.values()])
    seen = set()
    for cut in _in_turns([in_variety(sharp, rng), rest]):
        image = tuple((path, content) for path, _, content in cut.image() if _matters(path))
        if (key := (hash(image), id(cut.moment.promise))) not in seen:
            seen.add(key)
            yield cut
            if len(seen) == count:
                return


def in_variety(groups, rng):
    shuffled = [rng.sample(group, len(group)) for group in groups.values()]
    return _in_turns(rng.sample(shuffled, len(shuffled)))


def _in_turns(sequences):
    return (item for turn in itertools.zip_longest(*sequences) for item in turn if item is not None)


@dataclass
class Machine:
    """Watches a folder during a `with` block. What the folder holds at the start counts as durable."""

    folder: Path
    promise: Any  # a function whose result is kept with each moment
    has_links: bool = True
    removed: Any = ()  # sites whose syncs do nothing
    kill_at: int = -1  # an index into `syncs`
    fail_at: int = -1
    before_sync: dict = field(default_factory=dict)  # by the end of a path: what another process does, once
    syncs: list = field(default_factory=list)
    moments: list = field(default_factory=list)
    reached: set = field(default_factory=set)  # sites, removed or not
    neglected: set = field(default_factory=set)  # the inodes that a removed sync would have changed
    is_dead: bool = False

    def __enter__(self):
        self._rng, self._inodes, self._top = random.Random(0), {}, Folder(self.folder)
        self._woken, self._is_in_chore = [], False
        self.observe()
        for inode in (self._top, *self._inodes.values()):
            inode.sync()
        self._patches = patches = pytest.MonkeyPatch()
        for name in _CHANGING:
            patches.setattr(disk, name, self._watched(getattr(disk, name)))
        self._real_write_at, self._real_link = disk.write_at, disk.link
        patches.setattr(disk, "write_at", self._watched(self._write_at))
        patches.setattr(disk, "link", self._watched(self._link))
        patches.setattr(disk, "sync", self._sync)
        patches.setattr("mmreplay.storage.writing.writer.Background", lambda name, chore: _Chore(self, chore))
        return self

    def __exit__(self, *_):
        self._patches.undo()
        for inode in (self._top, *self._inodes.values()):
            os.close(inode.descriptor)

    def observe(self):
        known, self._inodes = self._inodes, {}

        def scan(folder, path):
            listing = {}
            for entry in os.scandir(path):
                number = entry.inode()
                inode = self._inodes.get(number) or known.pop(number, None)
                inode = inode or (Folder if entry.is_dir() else File)(entry.path)
                listing[entry.name] = self._inodes[number] = inode
                if isinstance(inode, Folder):
                    scan(inode, entry.path)
                else:
                    inode.observe()
            folder.observe(listing)

        scan(self._top, self.folder)
        for inode in known.values():
            if isinstance(inode, Folder):
                inode.observe({})
            os.close(inode.descriptor)

    def note_moment(self, site):
        self.observe()
        self.moments.append(Moment(self._top, site, self.promise()))

    def _inode(self, path):
        return self._top if path == self.folder else self._inodes.get(os.stat(path).st_ino)

    def _begin_call(self):
        if self._woken and self._rng.random() < 0.15:
            self.run_chores()
        if self.is_dead:
            raise Killed

    def _watched(self, function):
        def watched(*arguments, **options):
            self._begin_call()
            try:
                return function(*arguments, **options)
            finally:
                self.observe()

        return watched

    def _write_at(self, path, offset, pieces):
        end = self._real_write_at(path, offset, pieces)
        if end > offset and (file := self._inode(path)):
            file.observe(range(offset // SECTOR, -(-end // SECTOR)))
        return end

    def _link(self, source, target):
        if not self.has_links:
            raise OSError(errno.EPERM, "this file system has no hard links")
        self._real_link(source, target)

    def _sync(self, path):
        self._begin_call()
        for end in [end for end in self.before_sync if str(path).endswith(end)]:
            self.before_sync.pop(end)()
        self.observe()
        caller = sys._getframe(1)
        while caller.f_code.co_filename == disk.__file__:
            caller = caller.f_back
        inode = self._inode(path)
        if inode is None:  # a folder above the one that is watched
            return
        site = Site(caller.f_code.co_filename, caller.f_lineno, isinstance(inode, Folder))
        self.reached.add(site)
        if site in self.removed:
            self.neglected |= {inode} if inode.pending else set()
            return
        self.moments.append(Moment(self._top, site, self.promise()))
        self.syncs.append(site)
        if len(self.syncs) - 1 == self.kill_at:
            self.is_dead = True
            raise Killed
        if len(self.syncs) - 1 == self.fail_at:
            inode.fail()
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        inode.sync()

    def run_chores(self):
        if not self._is_in_chore:
            self._is_in_chore = True
            try:
                while self._woken:
                    self._woken.pop()()
            finally:
                self._is_in_chore = False


class _Chore:
    """Stands in for the sealing thread. It runs at a seeded later call, so also in the midst of commits."""

    failure = None

    def __init__(self, machine, chore):
        self._machine, self._chore = machine, chore

    def wake(self):
        is_behind = self._chore in self._machine._woken
        self.stop()
        self._machine._woken.append(self._chore)
        if is_behind:  # or `add` would wait for it
            self._machine.run_chores()

    def stop(self):
        with contextlib.suppress(ValueError):
            self._machine._woken.remove(self._chore)
