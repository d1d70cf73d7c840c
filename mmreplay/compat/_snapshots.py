"""A store inside a pickle or a deep copy, for buffers that travel along with their agent."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from mmreplay.buffer import ReplayBuffer
from mmreplay.compat import _saving
from mmreplay.compat._home import Home
from mmreplay.errors import SchemaError
from mmreplay.system import disk

_PIECE = 1 << 15  # an unpickler holds a thousand of them at a time


class Snapshot:
    """Stands for a store in its owner's `__reduce__`, and `unpack` gives the copy."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if protocol < 2:  # which writes integers as text
            return dict, (pack(self.buffer),)
        return _Arriving, (), None, self._pieces()

    def _pieces(self) -> Iterator[str | int]:
        """Each file's name, and then its content.

        Picklers keep all bytes that pass through until the end, but no integers. So the content travels as
        integers, and a store need not fit in RAM. A last byte of 1 preserves the zeros before it.
        """
        for name, path in _files(self.buffer):
            yield name
            with path.open("rb") as file:
                for piece in iter(functools.partial(file.read, _PIECE), b""):
                    yield int.from_bytes(piece + b"\1", "little")


class _Arriving:
    """Writes a snapshot's files to a temporary folder while they are unpickled."""

    def __init__(self) -> None:
        self.home = Home(None)

    def append(self, piece: str | int) -> None:
        if isinstance(piece, str):
            self._file, self._end = _new_file(self.home, piece, b""), 0
        else:
            content = piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1]
            self._end = disk.write_at(self._file, self._end, [content])

    def extend(self, pieces: Iterable[str | int]) -> None:
        for piece in pieces:
            self.append(piece)


Packed = Snapshot | _Arriving | dict[str, bytes]


def pack(buffer: ReplayBuffer) -> dict[str, bytes]:
    """The store's files in RAM, with frames as compressed as they are on disk."""
    return {name: path.read_bytes() for name, path in _files(buffer)}


def unpack(packed: Packed) -> Home:
    """A temporary folder with a copy of the store."""
    if isinstance(packed, _Arriving):
        return packed.home
    home = Home(None)
    if isinstance(packed, Snapshot):
        _saving.copy(packed.buffer, home.path)
    else:
        for name, content in packed.items():
            _new_file(home, name, content)
    return home


def _new_file(home: Home, name: str, content: bytes) -> Path:
    path = home.path / name
    if ".." in Path(name).parts or not path.is_relative_to(home.path):
        raise SchemaError(f"the saved buffer names a file outside its store: {name!r}")
    path.parent.mkdir(parents=True, exist_ok=True)
    disk.write_new(path, [content])
    return path


def _files(buffer: ReplayBuffer) -> Iterator[tuple[str, Path]]:
    with _saving.frozen(buffer) as folder:
        for path in filter(Path.is_file, folder.rglob("*")):
            yield path.relative_to(folder).as_posix(), path
