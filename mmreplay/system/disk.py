"""The one module that creates, writes, syncs, renames and deletes files.

Tests replace these functions to fail the Nth call, or to work out what a power cut would leave.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mmreplay.system.anchors import locate

UNFINISHED = ".unfinished"  # the suffix of what is not published yet
_PIECE = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE)
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)
_IN_USE = (errno.EBUSY, errno.ENOTEMPTY, errno.EEXIST)


class SyncError(OSError):
    """An fsync failed. It must not be tried again, since the second try can succeed without the data."""


def is_full(error: BaseException) -> bool:
    """Whether a call found no room, on the disk or among the descriptors, and so may be tried again."""
    return isinstance(error, OSError) and error.errno in _NO_ROOM and not isinstance(error, SyncError)


@contextlib.contextmanager
def _located(path: Path | str) -> Iterator[tuple[str, int | None]]:
    """Gives a name and a `dir_fd`. An error then names the whole path."""
    name, folder = locate(path)
    try:
        yield name, folder
    except OSError as error:
        if error.errno and error.filename in (None, name):
            error.filename = str(path)
        raise


def open_file(path: Path | str, flags: int) -> int:
    with _located(path) as (name, folder):
        return os.open(name, flags, 0o666, dir_fd=folder)


@contextlib.contextmanager
def opened(path: Path | str, flags: int) -> Iterator[int]:
    descriptor = open_file(path, flags)
    try:
        yield descriptor
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    try:
        with _located(path) as (name, folder):
            os.mkdir(name, dir_fd=folder)
    except FileExistsError:
        if not path.is_dir():
            raise


def allocate(path: Path, size: int) -> None:
    """Gives a file `size` bytes of real blocks. Otherwise a full disk would cause SIGBUS in its map."""
    with opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
        if hasattr(os, "posix_fallocate"):
            try:
                return os.posix_fallocate(descriptor, 0, size)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
        start = os.fstat(descriptor).st_size
        _write(descriptor, start, zeros(size - start))


def zeros(size: int) -> Iterator[bytes]:
    """So many zero bytes, in pieces."""
    return (bytes(min(_PIECE, size - done)) for done in range(0, size, _PIECE))


def write_new(path: Path, pieces: Iterable[Any], zeros: int = 0) -> int:
    """Writes a file anew, and returns its size. An old one is unlinked, since others may map or link it.

    It begins with so many `zeros`, which take no room until they are overwritten.
    """
    remove(path)
    with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        if zeros:
            os.ftruncate(descriptor, zeros)
        return _write(descriptor, zeros, pieces)


def write_at(path: Path, offset: int, pieces: Iterable[Any]) -> int:
    """Writes into a file that exists, and returns where the write ended."""
    with opened(path, os.O_WRONLY) as descriptor:
        return _write(descriptor, offset, pieces)


def _write(descriptor: int, offset: int, pieces: Iterable[Any]) -> int:
    for piece in pieces:
        rest = memoryview(piece)
        if rest.nbytes:
            rest = rest.cast("B")
        while rest.nbytes:
            written = os.pwrite(descriptor, rest, offset)
            if not written:
                raise OSError(errno.EIO, "the disk took no bytes")
            offset, rest = offset + written, rest[written:]
    return offset


def sync(path: Path) -> None:
    """Makes a file's content durable, mapped writes included, or a folder's names."""
    with opened(path, os.O_RDONLY) as descriptor:
        try:
            os.fsync(descriptor)
            if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
                _flush_drive(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            raise SyncError(error.errno, error.strerror) from None


def _flush_drive(descriptor: int, command: int) -> None:
    try:
        fcntl.fcntl(descriptor, command)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # SMB, ZFS and others have nothing beyond fsync
            raise


def rename(source: Path, target: Path) -> None:
    with _located(source) as (old, old_folder), _located(target) as (new, new_folder):
        os.replace(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)


def link(source: Path, target: Path) -> None:
    with _located(source) as (old, old_folder), _located(target) as (new, new_folder):
        os.link(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), _located(path) as (name, folder):
        os.unlink(name, dir_fd=folder)


def remove_tree(path: Path) -> None:
    """Deletes a file or a folder, but may leave folders behind for a later call.

    NFS and FUSE only hide a file that is still mapped, and neither it nor its folder can go until it is
    unmapped.
    """
    try:
        if path.is_symlink() or not path.is_dir():
            return remove(path)
        for child in list(path.iterdir()):
            remove_tree(child)
        with _located(path) as (name, folder):
            os.rmdir(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (*_IN_USE, errno.ENOENT):
            raise


def unfinished(path: Path) -> Path:
    """Where a file is written before `finish` gives it its name."""
    return path.with_name(path.name + UNFINISHED)


def finish(path: Path) -> None:
    """Durably renames `unfinished(path)` to `path`."""
    sync(unfinished(path))  # or a power cut could leave the new name on an empty file
    rename(unfinished(path), path)
    sync(path.parent)  # or the old file could come back after what it needs has been deleted


def publish(path: Path, pieces: Iterable[Any]) -> int:
    """Replaces a file durably, whole or not at all, and returns its size."""
    size = write_new(unfinished(path), pieces)
    finish(path)
    return size


def sync_folders(path: Path) -> None:
    """Makes the names in a folder and in those below it durable."""
    for folder, _, _ in os.walk(path):
        sync(Path(folder))


def publish_tree(draft: Path, path: Path) -> None:
    """Moves a finished file or folder, written by any library, to a path that is free or an empty folder."""
    for written in [*draft.rglob("*"), draft]:
        sync(written)  # or a power cut could leave the name on half of it
    if path.is_dir() and not draft.is_dir():
        path.rmdir()
    rename(draft, path)
    for folder in path.parents:
        with contextlib.suppress(OSError):  # folders above may be unreadable, or of a kind that cannot sync
            sync(folder)
