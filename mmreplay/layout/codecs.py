"""The table of codecs.

Their C functions are those inside numcodecs' extension modules. It does not promise to export them, so
pyproject.toml bounds the versions that were tested.
"""

import re
from dataclasses import dataclass
from typing import Any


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
    feature: str | None = None  # what a release must know to open a store that uses it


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


COMPRESSIONS = ("auto", *TABLE, "none")  # those that any field can have

KEPT = "kept"  # the encoding that takes video and images as they come, and pixels without loss


def is_encoding(name: str) -> bool:
    """Whether this names a way to store a field as groups, which are decoded outside the kernels."""
    return name == KEPT or bool(re.fullmatch("jpeg:([1-9][0-9]?|100)", name))
