"""A rollout on disk: a folder of mapped .npy files that change in place, and a cursor that moves last."""

import contextlib
import io
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmreplay.compat._home import Home, Location, check_matches
from mmreplay.errors import ClosedError, CorruptError, LockedError, MovedError
from mmreplay.kernels.mapping import Mapping
from mmreplay.system import disk
from mmreplay.system.anchors import Anchor
from mmreplay.system.locks import Lock

Layout = dict[str, tuple[tuple[int, ...], str]]  # for each column, the shape and dtype of one step

_SETTINGS, _LOCK = "rollout.json", "lock"


class Rollout:
    """Columns of shape (envs, slots, ...). A step is there whole or not at all, whenever the process dies.

    The cursor is one word, so that it changes at once: twice the steps since the last `clear`, plus 1 while
    a filled slot is being overwritten. That slot's old values are then in the undo files.
    """

    def __init__(self, path: Location, envs: int, slots: int, layout: Layout) -> None:
        self._envs, self._slots, self._layout = envs, slots, layout
        self._home, self._owner, self._is_closed = Home(path), 0, False
        self._paths: list[Path] = []
        self._establish()
        self._anchor = Anchor(self._home.path, _SETTINGS)
        self._lock: Lock | None = None
        self._is_tidy = False
        self.is_resumed = True  # until the owner has ended the paths that were open before
        self.columns, self._undo = {}, {}
        for number, (name, (shape, dtype)) in enumerate(sorted(layout.items())):
            stem = name if "/" not in name else f"{name.split('/')[0]}-{number}"  # a key may be any text
            self.columns[name] = self._map(stem, (envs, slots, *shape), dtype)
            self._undo[name] = self._map(f"{stem}-undo", (envs, *shape), dtype)
        self.start_ids = self._map("start_ids", (envs,), "int64")
        self._progress = self._map("cursor", (1,), "int64").data
        with contextlib.suppress(LockedError):  # it may still be read, as a store may
            self.claim()

    def _establish(self) -> None:
        """The settings appear first, so that whatever else lies in the folder is known to be ours."""
        folder = self._home.path
        columns = {name: f"{dtype} of shape {shape}" for name, (shape, dtype) in self._layout.items()}
        wanted = {"n_envs": self._envs, "horizon_size": self._slots, **columns}
        self._home.make_folder(_SETTINGS, "on-policy buffer")
        if not (folder / _SETTINGS).exists():
            disk.publish(folder / _SETTINGS, [json.dumps(wanted, indent=1).encode()])
        try:
            stored = dict(json.loads((folder / _SETTINGS).read_bytes()))
        except (TypeError, ValueError) as error:
            raise CorruptError(f"{folder / _SETTINGS} is damaged: {error}") from None
        check_matches(folder, stored, wanted)

    def _map(self, stem: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        path, text = self._anchor.root / f"{stem}.npy", io.BytesIO()
        description = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(text, description)
        header = text.getvalue()
        size = len(header) + math.prod(shape) * np.dtype(dtype).itemsize
        if not path.exists():
            if path.with_name("cursor.npy").exists():  # which is made last
                raise CorruptError(f"{path} is missing")
            disk.write_new(disk.unfinished(path), [header])
            disk.allocate(disk.unfinished(path), size)
            if self._home.is_temporary:
                disk.rename(disk.unfinished(path), path)
            else:
                disk.finish(path)
        content = Mapping(path, size, writable=True).bytes()
        self._paths.append(path)
        return content[len(header) : size].view(dtype).reshape(shape)

    @property
    def rows(self) -> int:
        """How many steps were stored since the last `clear`."""
        return self._progress[0] >> 1

    def check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the buffer at {self._home.path} is closed")

    def claim(self) -> None:
        """Takes the right to write, and tidies up after the last process that had it."""
        if self._owner != os.getpid():
            self.check_open()
            self._lock = None  # an interrupt may have left one here
            self._lock = Lock(self._anchor.root / _LOCK, f"another buffer is writing to {self._home.path}")
            self._is_tidy, self._owner = False, os.getpid()
        if not self._is_tidy:
            self._tidy()

    def _tidy(self) -> None:
        steps = self.rows
        if self._progress[0] & 1:
            for name, column in self.columns.items():
                column[:, steps % self._slots] = self._undo[name]
            self._progress[0] = 2 * steps
        for column in self.columns.values():
            column[:, steps:] = 0
        if not steps:
            self.start_ids[:] = 0
        self._is_tidy = True

    def add(self, write: Callable[[int], None]) -> None:
        """`write` fills the slot that it is given. If it raises, nothing has changed."""
        self.claim()
        steps = self.rows
        slot = steps % self._slots
        try:
            self._is_tidy = False
            if steps >= self._slots:
                for name, column in self.columns.items():
                    self._undo[name][...] = column[:, slot]
                self._progress[0] = 2 * steps + 1
            write(slot)
            self._progress[0] = 2 * steps + 2
            self._is_tidy = True
        finally:
            self.claim()

    def clear(self) -> None:
        self.claim()
        self._is_tidy = False
        self._progress[0] = 0
        self._tidy()

    def flush(self) -> None:
        self.check_open()
        for path in self._paths:  # the cursor is the last
            self._home.sync(path)

    def close(self) -> None:
        try:
            if self._lock and self._owner == os.getpid():
                with self._lock, contextlib.suppress(MovedError):  # nothing is left to keep
                    self.flush()
        finally:
            self._owner, self._is_closed = 0, True
            self._anchor.close()
            self._home.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        _, arguments, state = self.__reduce__()
        twin = type(self)(*arguments)
        twin.__setstate__(state)
        twin.is_resumed = self.is_resumed
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the values, and keeps them in a temporary folder of its own."""
        self.check_open()
        state = self.columns, self.start_ids, self.rows
        return Rollout, (None, self._envs, self._slots, self._layout), state

    def __setstate__(self, state: tuple[dict[str, np.ndarray], np.ndarray, int]) -> None:
        columns, self.start_ids[:], steps = state
        for name, values in columns.items():
            self.columns[name][...] = values
        self._progress[0] = 2 * steps
