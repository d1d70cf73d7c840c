"""Memory maps that hold no file descriptor. Python's keep one each, and a store has thousands of files."""

import ctypes
import mmap
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.addresses import NULL, Address, CFunction, function_address
from mmreplay.system import disk

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

MOST_MAPS = 48_000  # in a process; Linux allows 65,530 by default
_POPULATE_WRITE, _PIECE = 23, 2 << 20


def libc_function(name: str) -> CFunction:
    return function_address(getattr(_libc, name))


class Mapping:
    """A whole file in memory, until the last reference to this object or to its arrays is gone."""

    alive: set[Address] = set()  # noqa: RUF012 - the addresses of all maps in this process
    address = NULL

    def __init__(self, path: Path | str, least: int = 1, *, writable: bool = False) -> None:
        """Raises CorruptError if the file has fewer than `least` bytes."""
        descriptor = disk.open_file(path, os.O_RDWR if writable else os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            # Touching a map beyond its file's end would kill the process.
            if status.st_size < least:
                raise CorruptError(f"{path} is cut short: it has {status.st_size:,} bytes, not {least:,}")
            self._map(status.st_size, writable, mmap.MAP_SHARED, descriptor, str(path))
        finally:
            os.close(descriptor)
        self.identity = (status.st_dev, status.st_ino)

    def _map(self, size: int, writable: bool, flags: int, descriptor: int, name: str) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address = _libc.mmap(None, size, protection, flags, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
        self.size, self.address, self._writable = size, address, writable
        self.alive.add(address)

    def advise(self, advice: int, start: int = 0, size: int | None = None) -> None:
        """Calls `madvise` on a range. That is only a hint, so a failure is ignored."""
        skew = start % mmap.PAGESIZE
        _libc.madvise(
            self.address + start - skew, skew + (self.size - start if size is None else size), advice
        )

    def prefer_huge_pages(self) -> None:
        """Asks for one page fault in 2 MiB, where the file system can do that."""
        if hasattr(mmap, "MADV_HUGEPAGE"):
            self.advise(mmap.MADV_HUGEPAGE)

    def free_zeros(self, start: int) -> None:
        """Gives back the disk's room for the zeros from `start` on, where the file system can do that."""
        start += -start % mmap.PAGESIZE
        if hasattr(mmap, "MADV_REMOVE") and start < self.size:
            self.advise(mmap.MADV_REMOVE, start)

    def populate(self) -> None:
        """Takes the page faults of a writable map now. It goes in pieces, as each blocks other mappings."""
        for start in range(0, self.size if sys.platform == "linux" else 0, _PIECE):
            self.advise(_POPULATE_WRITE, start, min(_PIECE, self.size - start))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.size,),
            "data": (self.address, not self._writable),
        }

    def bytes(self) -> np.ndarray:
        return np.asarray(self)

    def __del__(self, munmap: Any = _libc.munmap) -> None:  # the default outlives the module at exit
        if self.address:
            self.alive.discard(self.address)
            munmap(self.address, self.size)


class Zeros(Mapping):
    """Private memory that stands in for a file."""

    def __init__(self, size: int) -> None:
        self._map(size, True, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, "memory")
