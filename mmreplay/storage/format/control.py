"""The control file: the live head of each partition, in memory that all processes of a host share.

It is never synced. While a writer is at work on this host, the page cache holds all that its head counts.
The head of any other writer is believed only once `uncommitted` has found its steps whole.
"""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import (
    END,
    END_FACTOR,
    EPISODES,
    FLOOR,
    FRAMES,
    HEADER_WORDS,
    HOST,
    PRIORITIES_FROM,
    SUM,
    SUM_BEFORE,
    SUM_MASK,
    TOP_PRIORITY,
)
from mmreplay.kernels.mapping import Mapping
from mmreplay.storage.format.commits import Commit, Head
from mmreplay.storage.format.manifest import JOURNAL, Manifest
from mmreplay.system import disk


def head_size(manifest: Manifest) -> int:
    """How many head words each partition has."""
    return -(-(FRAMES + 2 * len(manifest.layout.framed)) // 8) * 8  # whole cache lines


def read_head(words: np.ndarray, manifest: Manifest) -> Head:
    """The head in a partition's words, which a writer may be moving."""
    # The end comes first: it is published last, so the other words are at least as new.
    end, capacity = int(words[END]), manifest.settings.partition_capacity
    first = min(end, max(int(words[FLOOR]), end - capacity if capacity else 0))
    frame_ends = tuple(words[FRAMES::2][: len(manifest.layout.framed)].tolist())
    top_priority = float(words.view(np.float64)[TOP_PRIORITY])
    return Head(first, end, int(words[EPISODES]), top_priority, int(words[PRIORITIES_FROM]), frame_ends)


def has_sum(words: np.ndarray, running_sum: int, end: int) -> bool:
    """Whether the words vouch for this running sum at this end."""
    return running_sum + end * END_FACTOR & SUM_MASK in (int(words[SUM]), int(words[SUM_BEFORE]))


def write_head(words: np.ndarray, head: Head, commit: Commit, manifest: Manifest) -> None:
    """Fills a partition's words with a head, and with the commit's first frames."""
    words[FLOOR], words[EPISODES], words[PRIORITIES_FROM] = head.first, head.episodes, head.priorities_from
    words.view(np.float64)[TOP_PRIORITY] = head.top_priority
    for number, placement in enumerate(manifest.layout.framed):
        words[FRAMES + 2 * number :][:2] = head.frame_ends[number], commit.extents[placement.column].first
    words[END] = head.end


class Control:
    """The mapped file. Where it is missing, a reader gets private zeros, and `is_shared` is false."""

    def __init__(self, manifest: Manifest, *, writable: bool) -> None:
        self._path = manifest.root / JOURNAL / "control"
        self._head_size = head_size(manifest)
        size = 8 * (HEADER_WORDS + manifest.settings.writers * self._head_size)
        if writable:
            disk.allocate(self._path, size)  # also mends one that is missing or short
        self.is_shared, self._identity = True, (0, 0)
        try:
            mapping = Mapping(self._path, size, writable=writable)
            self.words, self._identity = mapping.bytes()[:size].view(np.int64), mapping.identity
        except (FileNotFoundError, CorruptError):
            self.is_shared, self.words = False, np.zeros(size // 8, np.int64)

    def has_appeared(self) -> bool:
        """For a handle that found no usable file: whether a writer has made one since."""
        try:
            return self._path.stat().st_size >= self.words.nbytes
        except OSError:
            return False

    def head_words(self, partition: int) -> np.ndarray:
        return self.words[HEADER_WORDS + partition * self._head_size :][: self._head_size]

    def announce(self, word: int) -> None:
        """Gives a word of the header a new value, which tells every reader to look again."""
        self.words[word] = int.from_bytes(os.urandom(7))

    def signature(self, manifest: Manifest) -> int:
        """A word that only this host, in this boot, writes to this very file."""
        return _digest(boot_id(), self._identity, manifest.store_id, manifest.generation)

    def sign(self, manifest: Manifest, partition: int) -> None:
        """Marks the partition's head as one that this host's page cache vouches for."""
        self.head_words(partition)[HOST] = self.signature(manifest)

    def revoke(self, partition: int) -> None:
        self.head_words(partition)[HOST] = 0

    def is_signed(self, manifest: Manifest, partition: int) -> bool:
        """Whether the head was written on this host, since it booted, and in this very file."""
        return bool(self.head_words(partition)[HOST] == self.signature(manifest))


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest()) | 1


@functools.cache
def boot_id() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True)
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.urandom(16).hex()  # unknown, so no other process will believe this one's head
