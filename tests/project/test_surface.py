"""surface.txt lists all that is public. A line of it may be extended by optional arguments, but never go.

After adding something, `python tests/project/test_surface.py` writes the list anew.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import click

import mmreplay
from mmreplay.buffer.episodes import Episode, Episodes
from mmreplay.plot import Animation
from mmreplay.training.moments import Statistics
from mmreplay.training.prefetching import Prefetcher
from mmreplay_cli.main import main

# Users make none of these. The first three have no public name either.
RETURNED = [Episodes, Episode, Prefetcher, mmreplay.ReplayBuffer, Animation, Statistics]
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__")


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("mmreplay")]
        members = {key: member for kind in reversed(own) for key, member in vars(kind).items()}
        if dataclasses.is_dataclass(value):
            members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
        yield name + (signature(value.__init__) if "__init__" in members and value not in RETURNED else "")
        for key in sorted(key for key in members if not key.startswith("_") or key in PROTOCOLS):
            member = getattr(value, key, None)
            yield f"{name}.{key}" + (
                signature(member) if inspect.isroutine(member) and not hasattr(member, "attrname") else ""
            )


def flags(command):
    for parameter in command.params:
        words = "|".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
        choices = getattr(parameter.type, "choices", ())
        words += f" {'|'.join(choices)}" if choices else ""
        yield words if parameter.required else f"[{words}]"


def surface():
    for module in map(
        importlib.import_module, ["mmreplay", *(f"mmreplay.{name}" for name in mmreplay._MODULES)]
    ):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED[:3]:
        yield from describe(kind.__name__, kind)
    for name, command in main.commands.items():
        yield f"$ mmreplay {name} {' '.join(flags(command))}"


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == (Path(__file__).parent / "surface.txt").read_text().splitlines()


def test_the_docs_name_every_public_name_and_flag():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    modules = [mmreplay, *(importlib.import_module(f"mmreplay.{name}") for name in mmreplay._MODULES)]
    names = [name for module in modules for name in module.__all__]
    names += [name for name in vars(mmreplay.ReplayBuffer) if not name.startswith("_")]
    names += [
        flag for command in main.commands.values() for p in command.params for flag in p.opts if "--" in flag
    ]
    assert [name for name in names if name not in docs] == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
