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
    "kernels",
    "storage",
    "sampling",
    "mirrors",
    "buffer",
    "training",
    "formats maintenance offline reporting torch",
    "compat plot ray",
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer.split()}
# Jupyter asks the buffer itself for its table.
EXCEPTIONS = {("mmreplay.buffer.replay", "mmreplay.reporting.summary")}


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


GRAPH = {
    name: {other for other in imports(path) if (name, other) not in EXCEPTIONS}
    for name, path in MODULES.items()
    if name != "mmreplay"
}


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
    assert "mmreplay" in used and used <= {"mmreplay", *(f"mmreplay.{name}" for name in mmreplay._MODULES)}
