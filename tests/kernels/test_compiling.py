"""The compile cache in every state that a disk can leave it in, and our hold on numba."""

import importlib.util
import multiprocessing
import re
import shutil
import sys
from pathlib import Path

import numba
import pytest
from numba.core import codegen

from mmreplay.kernels import compiling

SOURCE = """
from mmreplay.kernels.compiling import Routine, inner, kernel

@inner
def factor():
    return {factor}

@kernel
def scaled(value):
    return value * factor()

@Routine
def shifted(value):
    return value + factor()
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(tmp_path, cache):
    """Imports a module of kernels anew, as the next process would."""

    def load(factor=3):
        path = tmp_path / "kernels.py"
        path.write_text(SOURCE.format(factor=factor))
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("kernels", path))
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module

    return load


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """numba imports a cached kernel's module by name."""
    monkeypatch.setitem(sys.modules, "kernels", importlib)


def hits(module, factor=3):
    """How many of a kernel and a routine came from the cache."""
    assert module.scaled(14) == 14 * factor
    assert module.shifted.compiled is None and module.shifted.address()
    shifted = module.shifted.compiled
    assert shifted.ctypes(14) == 14 + factor
    return sum(module.scaled.stats.cache_hits.values()) + shifted.cache_hits


def flipped(content):
    changed = bytearray(content)
    changed[content.index(b"\x7fELF") + 80 if b"\x7fELF" in content else len(content) // 2] ^= 1
    return changed


@pytest.mark.parametrize(
    "tear",
    [lambda content: b"", lambda content: content[:-1], lambda content: bytes(len(content)), flipped],
    ids=["empty", "cut", "zeros", "flipped"],
)
def test_a_torn_file_is_compiled_again_and_mended(load, cache, tear):
    assert hits(load()) == 0
    for path in cache.rglob("*.nbc"):
        path.write_bytes(tear(path.read_bytes()))
    assert hits(load()) == 0
    assert hits(load()) == 2


def test_a_file_never_serves_another_kernel(load, cache):
    hits(load())
    shutil.copy(*cache.rglob("*.nbc"))
    assert hits(load()) == 1


def test_a_change_in_any_source_compiles_again(load, monkeypatch):
    hits(load())
    assert hits(load(5), 5) == 0
    monkeypatch.setattr(compiling, "_shared_sources", lambda: b"edited")
    assert hits(load(5), 5) == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_only_costs_the_compilation(load, cache, monkeypatch):
    hits(load())
    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, content: write(Path("/dev/full"), content))
    assert hits(load(5), 5) == 0
    assert hits(load(5), 5) == 0  # and the old code, which is still there, does not run


def test_files_that_can_be_neither_read_nor_written_only_cost_the_compilation(load, cache):
    hits(load())
    for path in list(cache.rglob("*.nbc")):
        path.unlink()
        path.mkdir()  # since permissions would not stop root
    assert hits(load()) == 0


def test_kernels_run_where_no_folder_is_writable(load, tmp_path, monkeypatch):
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert hits(load()) == hits(load()) == 0


def test_one_file_knows_the_private_parts_of_numba():
    sources = Path(compiling.__file__).parents[1].rglob("*.py")
    knowing = [path.name for path in sources if re.search(r"numba(\.| import )core", path.read_text())]
    assert knowing == ["compiling.py"]


def test_a_private_part_that_numba_has_moved_fails_loudly(load, monkeypatch):
    monkeypatch.delattr(codegen.CPUCodeLibrary, "_finalize_final_module")
    with pytest.raises(Exception, match=f"numba {numba.__version__}, .* has no _finalize_final_module"):
        load().scaled(1)


def test_a_cache_that_numba_keeps_elsewhere_fails_loudly(load, monkeypatch):
    monkeypatch.setattr(numba, "njit", lambda **options: lambda function: function)
    with pytest.raises(ImportError, match="has no _cache"):
        load()


def test_of_jobs_that_start_at_once_only_one_compiles(load):
    module, context = load(), multiprocessing.get_context("fork")
    start, results = context.Barrier(4), context.SimpleQueue()
    jobs = [context.Process(target=lambda: (start.wait(), results.put(hits(module)))) for _ in range(4)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0] * 4
    assert sum(results.get() for _ in jobs) == 2 * 3
