"""Imports point one way: each part of the package uses only the layers below its own."""

import ast
import graphlib
from pathlib import Path

import mmreplay

ROOT = Path(__file__).parents[2]
LAYERS = [
    "errors",
    "schema",
    "layout system",
    "kernels media",
    "storage",
    "sampling",
    "mirrors",
    "buffer",
    "training",
    "formats maintenance offline reporting torch",
    "compat plot ray",
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in (ROOT / "mmreplay").rglob("*.py")}


def imports(path):
    """The package's modules that a file imports, in its functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


GRAPH = {name: set(imports(path)) for name, path in MODULES.items() if name != "mmreplay"}


def test_each_part_uses_only_lower_layers():
    assert {name.split(".")[1] for name in GRAPH} == set(HEIGHT)
    upward = []
    for name, others in GRAPH.items():
        own = name.split(".")[1]
        parts = {other: other.partition(".")[2].partition(".")[0] for other in others}
        upward += [
            (name, other)
            for other, part in parts.items()
            if part != own and HEIGHT.get(part, 99) >= HEIGHT[own]
        ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def test_the_commands_and_examples_use_only_public_modules():
    files = [*(ROOT / "cli").glob("*.py"), *(ROOT / "examples").glob("*.py")]
    used = {name for path in files for name in imports(path)}
    public = {"mmreplay", *(f"mmreplay.{name}" for name in mmreplay._MODULES)}
    assert "mmreplay" in used and used <= public | {"mmreplay.formats"}  # which only lists the formats


def nodes(path, *kinds):
    return (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds))


def is_own(node):
    return ast.unparse(node.value) in ("self", "cls", "super()")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(path):
    yield from (node.name for node in nodes(path, ast.FunctionDef, ast.ClassDef))
    yield from (node.id for node in nodes(path, ast.Name) if isinstance(node.ctx, ast.Store))
    yield from (n.attr for n in nodes(path, ast.Attribute) if isinstance(n.ctx, ast.Store) and is_own(n))


def test_no_file_reaches_for_what_is_private_to_another():
    """Names that no file of ours defines are those of the libraries that the drop-ins stand in for."""
    defined = {path: set(filter(is_private, names_defined_in(path))) for path in MODULES.values()}
    ours, reaches = set().union(*defined.values()) - {"_reopen", "_replace"}, []
    for name, path in MODULES.items():
        used = {node.attr for node in nodes(path, ast.Attribute) if not is_own(node)}
        for node in nodes(path, ast.ImportFrom):
            used |= {alias.name for alias in node.names if f"{node.module}.{alias.name}" not in MODULES}
        reaches += [(name, member) for member in sorted(used & ours - defined[path])]
    assert reaches == []


def test_the_layers_above_the_buffer_leave_the_parts_of_the_engine_alone():
    """Other things have a `reader` too, but theirs is a function."""
    reaches = []
    for name, path in MODULES.items():
        if HEIGHT.get(name.partition(".")[2].partition(".")[0], 0) > HEIGHT["buffer"]:
            called = {ast.unparse(node.func) for node in nodes(path, ast.Call)}
            parts = (n for n in nodes(path, ast.Attribute) if n.attr in ("reader", "committer", "guards"))
            reaches += [(name, text) for text in map(ast.unparse, parts) if text not in called]
    assert reaches == []


def test_nothing_replaces_a_function_of_ours_at_run_time():
    methods = {
        member.name
        for path in MODULES.values()
        for kind in nodes(path, ast.ClassDef, ast.Module)
        for member in kind.body
        if isinstance(member, ast.FunctionDef) and not member.decorator_list
    }
    data = {
        node.target.id for path in MODULES.values() for node in nodes(path, ast.AnnAssign) if node.simple
    } | {
        node.attr
        for path in MODULES.values()
        for node in nodes(path, ast.Attribute)
        if is_own(node) and isinstance(node.ctx, ast.Store)
    }
    patches = [
        (name, ast.unparse(node))
        for name, path in MODULES.items()
        for node in nodes(path, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and node.attr in methods - data
    ]
    assert patches == []


def test_only_kernels_know_numba_and_raw_addresses():
    unsafe = ("numba", "llvmlite", "ctypes", "mmreplay.kernels.addresses", "mmreplay.kernels.native")
    for name, path in MODULES.items():
        if not name.startswith("mmreplay.kernels"):
            used = [node.module for node in nodes(path, ast.ImportFrom)]
            used += [alias.name for node in nodes(path, ast.Import) for alias in node.names]
            assert not [module for module in used if module.startswith(unsafe)], name
            assert not {node.attr for node in nodes(path, ast.Attribute)} & {"pointer", "ctypes"}, name


def test_only_public_modules_lie_at_the_top():
    loose = {path.stem for path in (ROOT / "mmreplay").glob("*.py")}
    assert loose <= {"__init__", "errors", *mmreplay._MODULES}
