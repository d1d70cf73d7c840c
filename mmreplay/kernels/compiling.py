"""The decorators that compile kernels with numba, and the cache of their machine code.

All that depends on numba's private parts is in this file. pyproject.toml allows only tested versions.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba import types
from numba.core import caching, ccallback, compiler, compiler_lock, registry, serialize
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from mmreplay.kernels.addresses import NO_FUNCTION, CFunction
from mmreplay.system import forking, interrupts
from mmreplay.system.locks import Lock

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Kernels neither raise nor allocate, and have no array expressions for numba to rewrite.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
_DIGEST_BYTES = hashlib.sha256().digest_size
_PATIENCE = 30.0

# A child that was forked while another thread compiled or loaded a kernel could never compile again.
forking.last_locks.append(compiler_lock.global_compiler_lock)


def kernel(function: _Function) -> _Function:
    """Compiles a function that Python calls. It runs without the GIL, and is cached where possible."""
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    _override(
        compiled,
        _compile_for_args=_compiling(_enable_caching(compiled, function))(compiled._compile_for_args),
    )
    return cast(_Function, compiled)


class Routine:
    """A function of up to six integers, which kernels `call` at an address that Python has given them.

    It is compiled when that is first asked for. So a process waits only for the code that its stores need.
    """

    def __init__(self, function: Callable[..., int]) -> None:
        self._function = function
        self.compiled: Any = None
        self._address = NO_FUNCTION

    def address(self) -> CFunction:
        if not self._address:
            signature = (types.int64,) * self._function.__code__.co_argcount, types.int64
            compiled = ccallback.CFunc(self._function, signature, {}, dict(_OPTIONS))
            with _compiling(_enable_caching(compiled, self._function)):
                compiled.compile()
            self.compiled, self._address = compiled, CFunction(compiled.address)
        return self._address


@contextlib.contextmanager
def _compiling(cache: "_Cache | None") -> Iterator[None]:
    """Of the jobs that start at once, one compiles a kernel, and the others wait to load it."""
    # An interrupt inside LLVM's callbacks is swallowed, and leaves a kernel without its code.
    with interrupts.postponed(), contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # the lock is only to save time
            held.enter_context(Lock(cache.lock_path, "", _PATIENCE) if cache else contextlib.nullcontext())
        yield


def cpu_features() -> list[str]:
    """The processor features that kernels are compiled for, in LLVM's words, such as "+sse4.2"."""
    return registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def _override(part: Any, **members: Any) -> None:
    """Sets members of one of numba's objects. Setting a renamed one would silently do nothing."""
    for name, value in members.items():
        if not hasattr(part, name):
            raise ImportError(
                f"mmreplay does not work with numba {numba.__version__}, whose {type(part).__name__} has no"
                f" {name}; install mmreplay again, so that pip picks a numba that it supports"
            )
        setattr(part, name, value)


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> "_Cache | None":
    try:
        cache = _Cache(function)
    except (RuntimeError, OSError):  # no folder is writable, or the sources are not files
        return None
    _override(compiled, _cache=cache)
    return cache


class _Cache:
    """Takes the place of numba's cache, in the same folder, with one file for each signature.

    numba's own fails on a full disk, runs whatever a torn file holds, and misses a change in any source but
    the kernel's own. Here a file begins with a digest of its code and of all that the code was made from, so
    one that is torn, stale or half written is only a miss.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._packer = caching.CompileResultCacheImpl(function)
        self.cache_path = self._packer.locator.get_cache_path()
        source = Path(function.__code__.co_filename)
        self._name = f"{source.stem}.{function.__qualname__}"
        self.lock_path = Path(self.cache_path, f"{self._name}.lock")
        self._sources = _shared_sources() + hashlib.sha256(source.read_bytes()).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba's own first refreshes the context, which imports all that it can compile, SciPy included."""
        path = self._path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return (
            self._packer.rebuild(context, pickle.loads(code)) if digest == self._digest(path, code) else None
        )

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._packer.check_cachable(result):
            path, code = self._path(signature, result.codegen), serialize.dumps(self._packer.reduce(result))
            with contextlib.suppress(OSError):  # the next process compiles again
                path.write_bytes(self._digest(path, code) + code)

    def _path(self, signature: Any, codegen: Any) -> Path:
        """A file for each processor and set of versions, since hosts that differ may share the folder."""
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        variant = hashlib.sha256(repr((signature, codegen.magic_tuple(), versions)).encode()).hexdigest()
        return Path(self.cache_path, f"{self._name}.{variant[:16]}.nbc")

    def _digest(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(self._sources + path.name.encode() + code).digest()


@functools.cache
def _shared_sources() -> bytes:
    """A digest of the files whose functions and constants a kernel may contain."""
    folder = Path(__file__).parent
    sources = [*sorted(folder.rglob("*.py")), folder.parent / "layout" / "rows.py"]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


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
    """Turns a function into LLVM code for these argument types, without making machine code."""
    flags = compiler.Flags()
    _override(flags, no_compile=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    _override(flags, error_model="numpy", nrt=False, no_rewrites=True, forceinline=forceinline)
    contexts = registry.cpu_target.typing_context, registry.cpu_target.target_context
    translated = compiler.compile_extra(*contexts, function, arguments, None, flags, {})
    # The kernel that this is linked into optimises it and makes the machine code, so skip both steps here.
    library = translated.library
    _override(
        library,
        _optimize_final_module=lambda: None,
        _finalize_final_module=lambda: _override(library, _finalized=True),
    )
    return translated
