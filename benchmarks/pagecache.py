"""Empty the page cache of one folder's files, and count reads from the disk. Linux only, without root."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

AVAILABLE = Path("/proc/self/io").exists()


def bytes_read() -> int:
    """What this process has fetched from the disk so far, read-ahead included."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def sync(folder: Path) -> None:
    for descriptor in _descriptors(folder):
        os.fsync(descriptor)


def evict(folder: Path) -> None:
    """The kernel keeps pages that are mapped or dirty, so unmap and sync them first."""
    libc = ctypes.CDLL(None, use_errno=True)
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        if f"{folder.resolve()}/" in line and permissions.endswith("s"):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            if libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED):
                raise OSError(ctypes.get_errno(), f"cannot unmap {line}")
    for descriptor in _descriptors(folder):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _descriptors(folder: Path) -> Iterator[int]:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                yield file.fileno()
