"""Arguments and options that several commands share."""

from __future__ import annotations

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import click

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
MOST_EPISODES = 10**7  # that ranges may spell out, so that a slip of the finger does not fill the memory


class Compression(click.ParamType):
    """A codec, or several with commas between, each of which may have `FIELD=` before it."""

    name = "[field=]codec,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        parts = [part.rpartition("=") for part in value.split(",")]
        table = {field.strip(): codec.strip() for field, _, codec in parts}
        for codec in table.values():
            if not re.fullmatch("auto|lz4|zstd|none|kept|jpeg(:([1-9][0-9]?|100))?", codec):
                self.fail(
                    f"{codec!r} is not one of auto, lz4, zstd, none, jpeg, and jpeg:1 to jpeg:100", param, ctx
                )
        return table[""] if list(table) == [""] else table


class Count(click.ParamType):
    """A positive whole number, typed as 1000000, 1_000_000, 1e6 or 1M."""

    name = "count"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d[\d_]{0,40}(?:\.\d{1,20})?(?:e\+?\d\d?)?)([kmg]?)", str(value).lower())
        # A Fraction, because a float would round large counts and make 1.1M fractional.
        count = Fraction(match[1].replace("_", "")) * SUFFIXES[match[2]] if match else Fraction(0)
        if count < 1 or count.denominator != 1:
            self.fail(f"{value!r} is not a positive whole number such as 1000000, 1e6 or 1M", param, ctx)
        if count >= 2**63:
            self.fail(f"{value!r} is too large", param, ctx)
        return int(count)


class Ranges(click.ParamType):
    """Numbers and ranges that include both ends, typed as 0,3-9. It gives a list of ranges."""

    name = "list"

    def __init__(self, noun: str) -> None:
        self._noun = noun

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        ranges = []
        for part in str(value).strip().removesuffix(",").split(","):
            match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[-\u2013]\s*([0-9]{1,18})\s*)?", part)
            if not match:
                self.fail(f"{value!r} is not a list of {self._noun} such as 0,3-9", param, ctx)
            ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
            if not ranges[-1]:
                self.fail(f"the range {part.strip()} runs backwards", param, ctx)
        return ranges


class EpisodeList(Ranges):
    """It gives each number once, in order."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        ranges = super().convert(value, param, ctx)
        if sum(map(len, ranges)) > MOST_EPISODES:
            self.fail(f"{value!r} has more than the limit of {MOST_EPISODES:,} episodes", param, ctx)
        return sorted(set[int]().union(*ranges))


COUNT = Count()
EPISODES = EpisodeList("episodes")
COMPRESSION = Compression()
SEED = click.IntRange(min=0)

# Whether the path is a usable store is the library's to say, and a fault rather than wrong usage.
path_argument = click.argument("path", type=click.Path(readable=False))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
capacity_option = click.option(
    "--capacity", type=COUNT, help="Keep only this many of the newest steps.  [default: keep all]"
)


def list_option(*names: str, kind: Ranges = EPISODES, help: str) -> Any:
    """Its lists add up if it is given several times. Click would silently keep only the last."""

    def parse(ctx: click.Context, param: click.Parameter, lists: tuple[str, ...]) -> list[Any] | None:
        typed = ",".join(each.strip().removesuffix(",") for each in lists)
        return kind.convert(typed, param, ctx) if lists else None

    return click.option(*names, multiple=True, callback=parse, metavar="LIST", help=help)


def _renames(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, _, new = map(str.strip, pair.partition("="))
        if not old or not new:
            raise click.BadParameter(f"{pair!r} is not of the form OLD=NEW")
        if renames.setdefault(old, new) != new:
            raise click.BadParameter(f"{old!r} is given two new names")
    return renames


def choice_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options `episodes`, `drop` and `rename`."""
    options = (
        list_option("--episodes", help="Take only these episodes, as in 0,3-9."),
        click.option(
            "--drop", multiple=True, metavar="FIELD", help="Leave out a field, as in obs/wrist. Repeatable."
        ),
        click.option(
            "--rename",
            multiple=True,
            callback=_renames,
            metavar="OLD=NEW",
            help="Give a field a new name. Repeatable.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command
