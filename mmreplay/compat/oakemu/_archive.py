"""The OakEmu buffer as one compressed `.npz`, written and read a few megabytes at a time."""

import contextlib
import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mmreplay.compat.oakemu._store import Settings, Store, Summary
from mmreplay.errors import CorruptError, SchemaError
from mmreplay.kernels.priorities.powers import EPSILON
from mmreplay.schema.arguments import real, whole

_FORMAT = 1
_SLOTS_AT_ONCE = 1 << 16


def write(store: Store, file: IO[bytes]) -> None:
    summary, settings = store.summary(), store.settings
    capacity = settings.capacity
    document = {
        "mmreplay_oakemu": _FORMAT,
        "run": store.run,
        "capacity": capacity,
        "observation_shape": settings.shape,
        "observation_dtype": settings.dtype.name,
        "alpha": settings.alpha,
        "epsilon": EPSILON,
        "size": summary.size,
        "written": summary.written,
        "largest_priority": summary.top,
        "metadata_cells": settings.cells,
        "metadata_columns": list(summary.columns.items()),
    }
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def put(name: str, shape: tuple[int, ...], dtype: Any, pieces: Iterable[np.ndarray]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(member, header)
                for piece in pieces:
                    member.write(piece.tobytes())

        def column(name: str) -> Iterator[np.ndarray]:
            return (piece[name] for piece in store.pieces(summary, [name]))

        text = np.array(json.dumps(document))
        put("settings", (), text.dtype, [text])
        for name, (shape, dtype) in settings.row_types().items():
            put(name, (summary.size, *shape), dtype, column(name))
        masses = ((priorities + EPSILON) ** settings.alpha for priorities in column("priorities"))
        put("masses", (summary.size,), np.float64, masses)
        slots = (
            np.arange(at, min(at + _SLOTS_AT_ONCE, capacity)) for at in range(0, capacity, _SLOTS_AT_ONCE)
        )
        put("versions", (capacity,), np.uint64, (store.occupants(piece)[1] for piece in slots))
        put("cursor", (), np.int64, [np.array(summary.written % capacity, np.int64)])


class Archive:
    """A saved buffer. Damage shows at the latest when `pieces` ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._path = file.name
        with self._decoding():
            self._archive = zipfile.ZipFile(file)
            self.summary = self._read_summary()

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise CorruptError(f"{self._path} is damaged, or is no .npz file: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise SchemaError(f"{self._path} is not a buffer that mmreplay saved: {error}") from None

    def _read_summary(self) -> Summary:
        with self._archive.open("settings.npy") as member:
            document = json.loads(npy.read_array(member, allow_pickle=False).item())
        if document["mmreplay_oakemu"] != _FORMAT:
            raise ValueError(f"this release does not read format {document['mmreplay_oakemu']!r}")
        self.run = document.get("run")
        settings = Settings(
            whole("capacity", document["capacity"], 1),
            tuple(whole("observation_shape", length, 1) for length in document["observation_shape"]),
            np.dtype(document["observation_dtype"]),
            real("alpha", document["alpha"], 0),
            whole("metadata_cells", document["metadata_cells"], 1),
        )
        columns = {
            str(name): [whole("a column's shape", length, 0) for length in shape]
            for name, shape in document["metadata_columns"]
        }
        whole("the columns' cells", sum(map(math.prod, columns.values())), 0, settings.cells)
        written = whole("written", document["written"], 0)
        size = whole("size", document["size"], 0, min(written, settings.capacity))
        return Summary(settings, size, written, real("a priority", document["largest_priority"], 0), columns)

    def pieces(self) -> Iterator[dict[str, np.ndarray]]:
        settings, size = self.summary.settings, self.summary.size
        types = settings.row_types()
        with self._decoding(), contextlib.ExitStack() as stack:
            members = {name: stack.enter_context(self._archive.open(f"{name}.npy")) for name in types}
            for name, (shape, dtype) in types.items():
                npy.read_magic(members[name])
                if npy.read_array_header_1_0(members[name]) != ((size, *shape), False, dtype):
                    raise ValueError(f"{name} is not a {dtype} array of shape {(size, *shape)}")
            for start in range(0, size, settings.piece_rows):
                count = min(settings.piece_rows, size - start)
                yield {name: _rows(members[name], count, *types[name]) for name in types}
            if any(member.read(1) for member in members.values()):  # reaching the end checks the checksum
                raise EOFError("an array is longer than its header says")


def _rows(member: IO[bytes], count: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = count * math.prod(shape) * dtype.itemsize
    if len(data := member.read(size)) < size:
        raise EOFError("an array is cut short")
    return np.frombuffer(data, dtype).reshape(count, *shape)
