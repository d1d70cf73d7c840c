"""The C functions of LZ4 and Zstandard, for kernels to call.

numcodecs' extension modules export them on Linux, but do not promise to. Where one is missing, a callback
of the same signature goes through numcodecs' Python calls: slower, with the same results.
"""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

_Callback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)
_interrupted = threading.local()


def _exported(module: str, name: str) -> Any:
    with contextlib.suppress(AttributeError, OSError):
        return getattr(ctypes.CDLL(importlib.import_module(f"numcodecs.{module}").__file__), name)
    return None


def _deliver(data: bytes, target: int, room: int) -> int:
    if len(data) > room:
        return -1
    ctypes.memmove(target, data, len(data))
    return len(data)


def _lz4_encode(source: int, target: int, size: int, room: int, *_: int) -> int:
    from numcodecs import lz4

    return _deliver(lz4.compress(ctypes.string_at(source, size))[4:], target, room)


def _lz4_decode(source: int, target: int, size: int, wanted: int, room: int, _: int) -> int:
    from numcodecs import lz4

    return _deliver(lz4.decompress(room.to_bytes(4, "little") + ctypes.string_at(source, size)), target, room)


def _zstd_encode(_: int, target: int, room: int, source: int, size: int, level: int) -> int:
    from numcodecs import zstd

    return _deliver(zstd.compress(ctypes.string_at(source, size), level), target, room)


def _zstd_decode(_: int, target: int, room: int, source: int, size: int, __: int) -> int:
    from numcodecs import zstd

    zstd.decompress(ctypes.string_at(source, size), (ctypes.c_char * room).from_address(target))
    return room


def _callback(function: Callable[..., int]) -> Any:
    def guarded(*arguments: int) -> int:
        try:
            return function(*arguments)
        except (RuntimeError, ValueError):  # numcodecs' words for data that it cannot decode
            return -1
        except BaseException as error:  # cannot pass through C, and must not pass for damage
            _interrupted.error = error
            return -1

    return _Callback(guarded)


def raise_interruption() -> None:
    """Raises what a callback of this thread had to swallow, such as KeyboardInterrupt."""
    if error := vars(_interrupted).pop("error", None):
        raise error


_FUNCTIONS: dict[str, tuple[str, str, Callable[..., int]]] = {
    "lz4_encode": ("lz4", "LZ4_compress_default", _lz4_encode),
    "lz4_encode_hard": ("lz4", "LZ4_compress_HC", _lz4_encode),
    "lz4_decode": ("lz4", "LZ4_decompress_safe_partial", _lz4_decode),
    "zstd_encode": ("zstd", "ZSTD_compressCCtx", _zstd_encode),
    "zstd_decode": ("zstd", "ZSTD_decompressDCtx", _zstd_decode),
}


@functools.cache
def _function(name: str) -> Any:
    module, symbol, fallback = _FUNCTIONS[name]
    has_contexts = module != "zstd" or all(map(_context_functions, "CD"))
    return (has_contexts and _exported(module, symbol)) or _callback(fallback)


def function(name: str) -> int:
    return ctypes.cast(_function(name), ctypes.c_void_p).value or 0


def _context_functions(kind: str) -> tuple[Any, Any] | None:
    create, free = _exported("zstd", f"ZSTD_create{kind}Ctx"), _exported("zstd", f"ZSTD_free{kind}Ctx")
    if not (create and free):
        return None
    create.restype, free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return create, free


class ZstdContext:
    """One thread's working memory, of kind "C" to compress or "D" to decompress."""

    address = 0

    def __init__(self, kind: str) -> None:
        if functions := _context_functions(kind):
            create, self._free = functions
            self.address = create()
            if not self.address:
                raise MemoryError("no memory for a Zstandard context")

    def __del__(self) -> None:
        if self.address:
            self._free(self.address)
