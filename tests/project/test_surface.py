"""The public surface is the listed one, accepts every call of the released one, and is documented.

After adding something, `python tests/project/test_surface.py > tests/project/surface.txt` lists it anew.
tests/released/surface.txt is the list of 0.1.0, and never changes.
"""

import ast
import dataclasses
import hashlib
import importlib
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import click
import pytest

import mmreplay
from mmreplay.buffer.episodes import Episode, Episodes
from mmreplay.plot import Animation
from mmreplay.training.moments import Statistics
from mmreplay.training.prefetching import Prefetcher
from mmreplay_cli.main import main

ROOT = Path(__file__).parents[2]
LISTED, RELEASED = ROOT / "tests/project/surface.txt", ROOT / "tests/released/surface.txt"
# The released arguments that changed, each with the words in which the changelog explains it.
BREAKS = {
    "mmreplay.offline.hindsight: probability": "Its `probability` defaults to `None`",
    "mmreplay.compat.oakemu.PrioritizedExperienceReplayBuffer.sample_into: alpha": "honours `alpha`",
    "mmreplay.compat.sb3.ReplayBuffer: gamma": "`n_steps` above 1 needs `gamma`",
}
# Users make none of these. The first three have no public name either.
RETURNED = [Episodes, Episode, Prefetcher, mmreplay.ReplayBuffer, Animation, Statistics]
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__")


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


def is_error(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def own_members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("mmreplay")]
    names = {key for base in own for key in vars(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(names)


def function_of(value):
    """What users call when they call it, or None if they do not."""
    if inspect.isclass(value):
        return value.__init__ if "__init__" in own_members(value) and value not in RETURNED else None
    return value if inspect.isroutine(value) and not hasattr(value, "attrname") else None


def exported():
    for module in ["mmreplay", *(f"mmreplay.{name}" for name in mmreplay._MODULES)]:
        found = importlib.import_module(module)
        for name in found.__all__:
            yield module, name, getattr(found, name)


def public():
    """Every public name with its value, and after a class its members."""
    named = [(f"{module}.{name}", value) for module, name, value in exported()]
    for name, value in named + [(kind.__name__, kind) for kind in RETURNED[:3]]:
        yield name, value
        if inspect.isclass(value) and not is_error(value):
            for key in own_members(value):
                if not key.startswith("_") or key in PROTOCOLS:
                    yield f"{name}.{key}", getattr(value, key, None)


def flags(command):
    for parameter in command.params:
        words = "|".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
        choices = getattr(parameter.type, "choices", ())
        words += f" {'|'.join(choices)}" if choices else ""
        yield words if parameter.required else f"[{words}]"


def surface():
    for name, value in public():
        if is_error(value):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + (signature(function) if (function := function_of(value)) else "")
    for name, command in main.commands.items():
        yield f"$ mmreplay {name} {' '.join(flags(command))}"


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == LISTED.read_text().splitlines()


# The released surface


class Part(NamedTuple):
    """An argument, a flag, or a base of an error."""

    place: int | None = None  # among those that can be given by position
    is_required: bool = False
    default: str | None = None
    choices: frozenset = frozenset()  # none means any value

    def accepts(self, old):
        return (
            old.place in (None, self.place)
            and self.is_required <= old.is_required
            and old.default in (None, self.default)
            and (not self.choices or frozenset() < old.choices <= self.choices)
        )


def parts_of_call(text):
    found = ast.parse(f"def _{re.sub(r'<.*?>', lambda match: repr(match[0]), text)}: ...").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    places = [*range(len(found.args)), *[None] * len(found.kwonlyargs)]
    parts = {
        argument.arg: Part(place, default is None, default and ast.unparse(default))
        for argument, place, default in zip(found.args + found.kwonlyargs, places, defaults, strict=True)
    }
    return parts | {stars: Part() for stars, rest in (("*", found.vararg), ("**", found.kwarg)) if rest}


def parts_of_command(text):
    parts = {}
    for bracket, words, choices in re.findall(r"(\[?)(-[\w|-]+|[A-Z]+)(?: ([a-z][\w|-]*))?", text):
        place = None if words.startswith("-") else len(parts)
        part = Part(place, not bracket, choices=frozenset(filter(None, choices.split("|"))))
        parts |= dict.fromkeys(words.split("|"), part)
    return parts


def parsed(listing):
    """The parts of each name. That of a function ends in brackets, so that it cannot become an attribute."""
    names = {}
    for line in listing.splitlines():
        name, rest = re.fullmatch(r"(\$ mmreplay \w+|[\w.]+)(.*)", line).groups()
        if name.startswith("$"):
            names[name] = parts_of_command(rest)
        elif rest.startswith("("):
            names[f"{name}()"] = parts_of_call(rest)
        else:
            names[name] = dict.fromkeys(re.findall(r"\w+", rest), Part())
    return names


def breaks(old_listing, new_listing):
    """What a program that was written for the old list would stumble over."""
    news = parsed(new_listing)
    for name, old in parsed(old_listing).items():
        new, name = news.get(name), name.removesuffix("()")
        if new is None:
            yield name
            continue
        yield from (f"{name}: {key}" for key in old if key not in new or not new[key].accepts(old[key]))
        yield from (f"{name}: {key}" for key in new if key not in old and new[key].is_required)


def test_the_released_list_is_unchanged():
    digest = hashlib.sha256(RELEASED.read_text().encode()).hexdigest()
    assert digest == "68ca1f2b31faefc2359cc3d82c94079011740bb01da320854bfa1956712c5350"


def test_every_released_call_is_accepted_or_explained_in_the_changelog():
    assert sorted(breaks(RELEASED.read_text(), "\n".join(surface()))) == sorted(BREAKS)
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for words in BREAKS.values() if words not in changelog] == []


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("mmreplay.inspect(path)\n", "", ["mmreplay.inspect"]),
        ("ReplayBuffer.ids()", "ReplayBuffer.ids", ["mmreplay.ReplayBuffer.ids"]),
        ("inspect(path)", "inspect(store)", ["mmreplay.inspect: path", "mmreplay.inspect: store"]),
        ("inspect(path)", "inspect(path, *, depth)", ["mmreplay.inspect: depth"]),
        ("sample_fn, depth=2", "sample_fn, depth=3", ["mmreplay.prefetch: depth"]),
        ("sample_fn, depth=2", "sample_fn, *, depth=2", ["mmreplay.prefetch: depth"]),
        ("sample_fn, depth=2", "sample_fn, name=None, depth=2", ["mmreplay.prefetch: depth"]),
        ("shares=None, **options", "shares=None", ["mmreplay.offline.mix: **"]),
        ("LockedError: Error, OSError", "LockedError: Error", ["mmreplay.LockedError: OSError"]),
        (" [--force]", "", ["$ mmreplay sync: --force"]),
        ("[--force]", "--force", ["$ mmreplay sync: --force"]),
        ("PATH [DEST]", "PATH DEST", ["$ mmreplay report: DEST"]),
        ("zarr|npz|parquet", "zarr|parquet", ["$ mmreplay export: --format"]),
        ("sample_fn, depth=2", "sample_fn=None, depth=2, *, name=None", []),
        ("zarr|npz|parquet", "zarr|npz|parquet|csv [--quiet]", []),
    ],
)
def test_a_break_is_noticed_and_an_extension_is_not(before, after, expected):
    released = RELEASED.read_text()
    assert released.count(before) == 1
    assert list(breaks(released, released.replace(before, after))) == expected


# The docs


def read_pages():
    return {page.stem: page.read_text() for page in ROOT.glob("docs/*.md")}


def section(page, words):
    return "".join(part for part in re.split(r"^## ", page, flags=re.MULTILINE) if words in part)


def has_code(text, pattern):
    """Whether the pattern is in an example or between backticks, and is no part of a longer name."""
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    return any(re.search(rf"(?<![\w-]){pattern}(?![\w-])", piece) for piece in code)


def entry(name, value):
    """A function's name is not enough, since many are common words. It must come with its first argument."""
    if (function := function_of(value)) is None:
        return name
    first = re.match(r"\((\w+|\*|\))", signature(function))[0]
    return name + re.escape(first)


def undocumented(pages):
    for module, name, value in exported():
        if module.startswith("mmreplay.compat"):  # the originals' docs have their calls and Atari forms
            is_there = has_code(section(pages["compat"], module), name.removesuffix("_Atari"))
        else:
            is_there = has_code(pages["scaling" if module == "mmreplay.ray" else "api"], entry(name, value))
        if not is_there:
            yield f"{module}.{name}"
    for kind in (mmreplay.ReplayBuffer, mmreplay.Pace):
        for name in (name for name in own_members(kind) if not name.startswith("_")):
            member = getattr(kind, name)
            if not has_code(pages["api"], entry(name, member) if function_of(member) else rf"buffer\.{name}"):
                yield f"{kind.__name__}.{name}"
    for name, command in main.commands.items():
        text = pages["cli"].split(f"\n## {name}\n")[1].split("\n## ")[0]
        options = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        yield from (f"{name} {flag}" for flag in options if not has_code(text, flag))


def test_the_reference_has_every_public_name_and_flag():
    assert list(undocumented(read_pages())) == []


@pytest.mark.parametrize(
    ("page", "removed", "name"),
    [
        ("api", "`copy(sources", "mmreplay.copy"),
        ("api", "`priorities(ids", "ReplayBuffer.priorities"),
        ("api", "`priorities(buffer", "mmreplay.plot.priorities"),
        ("api", "`buffer.capacity", "ReplayBuffer.capacity"),
        ("compat", "`Buffer", "mmreplay.compat.xuance.Buffer"),
        ("cli", "`--envs", "record --envs"),
    ],
)
def test_a_missing_entry_is_noticed_though_its_word_is_common(page, removed, name):
    pages = read_pages()
    pages[page] = pages[page].replace(removed, "`gone")
    assert list(undocumented(pages)) == [name]


# The docstrings


def unexplained(name, value):
    """A class's docstring may speak for its constructor."""
    function = function_of(value)
    own = (
        [value.__doc__, function.__doc__ if function else None] if inspect.isclass(value) else [value.__doc__]
    )
    text = "\n".join(filter(None, own))
    if not text:
        yield f"{name} has no docstring"
    elif function:
        # As code, or at the head of an entry under Args. A common word in a sentence does not count.
        marked = " ".join(re.findall(r"`[^`]+`|^ +[\w*]+(?:, [\w*]+)*:", text, re.MULTILINE))
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        if missing := sorted(arguments - set(re.findall(r"\w+", marked))):
            yield f"{name} does not explain {', '.join(missing)}"


def test_every_public_callable_explains_its_arguments():
    """Drop-ins and Python's protocols are explained by what they follow."""
    callables = [(name, value) for name, value in public() if inspect.isclass(value) or function_of(value)]
    ours = [(name, value) for name, value in callables if not re.search(r"\.compat\.|__$", name)]
    assert [complaint for name, value in ours for complaint in unexplained(name, value)] == []


def test_an_argument_that_is_only_a_word_in_a_sentence_is_not_explained():
    def load(path, mode, seed, *fields):
        """Reads the `fields` at a path.

        Args:
            mode, seed: As usual.
        """

    assert list(unexplained("load", load)) == ["load does not explain path"]
    assert list(unexplained("bare", lambda: None)) == ["bare has no docstring"]


if __name__ == "__main__":
    print(*surface(), sep="\n")
