"""Finds the C functions of a codec."""

import ctypes
import functools
import importlib

from mmreplay.errors import MissingLibraryError
from mmreplay.kernels.addresses import NULL, CFunction, function_address
from mmreplay.layout.codecs import Function


@functools.cache
def _address(module: str, symbol: str) -> CFunction:
    library = ctypes.CDLL(importlib.import_module(f"numcodecs.{module}").__file__)
    if not hasattr(library, symbol):
        version = importlib.import_module("numcodecs").__version__
        raise MissingLibraryError(
            f"mmreplay does not work with this build of numcodecs {version}, whose module {module} lacks"
            f" {symbol}; install mmreplay again, so that pip picks a numcodecs that it supports"
        )
    return function_address(library[symbol])


_Make, _Free = ctypes.CFUNCTYPE(ctypes.c_void_p), ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Loaded:
    """A function's address, and one thread's working memory for it."""

    context = NULL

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
