"""The table of codecs, and their C functions for kernels to call.

The functions are those inside numcodecs' extension modules. It does not promise to export them, so
pyproject.toml bounds the versions that were tested.
"""

import ctypes
import functools
import importlib
from dataclasses import dataclass
from typing import Any

from mmreplay.errors import MissingLibraryError


@dataclass(frozen=True)
class Function:
    """A C function that encodes or decodes one block."""

    module: str  # of numcodecs
    symbol: str
    level: int = 0
    context: tuple[str, str] | None = None  # the functions that make and free its working memory


@dataclass(frozen=True)
class Codec:
    zarr: dict[str, Any]  # how `zarr.json` names it
    decode: Function
    encode: Function  # while steps are added
    encode_hard: Function  # in `compact`
    in_blosc: bool = False  # a block is LZ4 behind Blosc's header; otherwise it is called as Zstandard is


_ZSTD_ENCODING = "ZSTD_createCCtx", "ZSTD_freeCCtx"

TABLE = {
    "lz4": Codec(
        zarr={
            "name": "blosc",
            "configuration": {
                "cname": "lz4",
                "clevel": 5,
                "shuffle": "noshuffle",
                "typesize": 1,
                "blocksize": 0,
            },
        },
        decode=Function("lz4", "LZ4_decompress_safe_partial"),
        encode=Function("lz4", "LZ4_compress_default"),
        encode_hard=Function("blosc", "LZ4_compress_HC", 9),  # the module lz4 has it only before 0.18
        in_blosc=True,
    ),
    "zstd": Codec(
        zarr={"name": "zstd", "configuration": {"level": 3, "checksum": False}},
        decode=Function("zstd", "ZSTD_decompressDCtx", context=("ZSTD_createDCtx", "ZSTD_freeDCtx")),
        encode=Function("zstd", "ZSTD_compressCCtx", 3, _ZSTD_ENCODING),
        encode_hard=Function("zstd", "ZSTD_compressCCtx", 13, _ZSTD_ENCODING),
    ),
}


@functools.cache
def _address(module: str, symbol: str) -> int:
    library = ctypes.CDLL(importlib.import_module(f"numcodecs.{module}").__file__)
    if not hasattr(library, symbol):
        version = importlib.import_module("numcodecs").__version__
        raise MissingLibraryError(
            f"mmreplay does not work with this build of numcodecs {version}, whose module {module} lacks"
            f" {symbol}; install mmreplay again, so that pip picks a numcodecs that it supports"
        )
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


_Make, _Free = ctypes.CFUNCTYPE(ctypes.c_void_p), ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Loaded:
    """A function's address, and one thread's working memory for it."""

    context = 0

    def __init__(self, function: Function) -> None:
        self.address = _address(function.module, function.symbol)
        if function.context:
            make, free = (_address(function.module, symbol) for symbol in function.context)
            self._free = _Free(free)
            self.context = _Make(make)()
            if not self.context:
                raise MemoryError(f"no memory for {function.symbol}")

    def __del__(self) -> None:
        if self.context:
            self._free(self.context)
