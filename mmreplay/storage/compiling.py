"""The decorators that compile kernels with numba."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import compiler, registry, types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate


def kernel(function: _Function) -> _Function:
    """Compiles a function that Python calls. It runs without the GIL, and is cached where possible."""
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    _enable_caching(compiled, function)
    return cast(_Function, compiled)


def c_function(function: Callable[..., int]) -> Any:
    """Compiles a function of integers for kernels to `call` at its `address`."""
    compiled = CFunc(
        function, ((types.int64,) * function.__code__.co_argcount, types.int64), {}, dict(_OPTIONS)
    )
    _enable_caching(compiled, function)
    compiled.compile()
    return compiled


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> None:
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
        with contextlib.suppress(AttributeError, OSError):
            # numba watches only the kernel's own file, and would go on running stale code from the others.
            index = compiled._cache._cache_file
            index._source_stamp = (
                _source_stamp(),
                zlib.crc32(Path(function.__code__.co_filename).read_bytes()),
            )


@functools.cache
def _source_stamp() -> int:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("storage/*.py"), *package.glob("sampling/*.py")])
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))


def inner(function: _Function, *, forceinline: bool = False) -> _Function:
    """Marks a function that only kernels call.

    `njit` would optimise it and make machine code for it, then again inside each caller at each depth, and
    again for each constant argument. This makes its LLVM code once and leaves the rest to the kernel.
    """
    translate = functools.cache(lambda arguments: _translate(function, arguments, forceinline))

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, arguments: Any, named: Any) -> Any:
            return translate(tuple(map(types.unliteral, arguments))).signature

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        translated = translate(signature.args)
        context.add_linking_libs([translated.library])
        return context.call_internal(builder, translated.fndesc, signature, arguments)

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit_call)
    return function


def inline(function: _Function) -> _Function:
    """Like `inner`, for a small function in a hot loop."""
    return inner(function, forceinline=True)


def _translate(function: Callable[..., Any], arguments: tuple[Any, ...], forceinline: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.nrt, flags.forceinline = "numpy", False, forceinline
    contexts = registry.cpu_target.typing_context, registry.cpu_target.target_context
    translated = compiler.compile_extra(*contexts, function, arguments, None, flags, {})
    # Should numba rename these two steps, they would merely run again.
    library = translated.library
    library._optimize_final_module = lambda: None
    library._finalize_final_module = lambda: setattr(library, "_finalized", True)
    return translated
