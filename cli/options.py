"""Arguments and options that several commands share."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import Any

import click

SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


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


COUNT = Count()
COMPRESSION = click.Choice(["auto", "lz4", "zstd", "none"])
SEED = click.IntRange(min=0)

# Whether the path is a usable store is the library's to say, and a fault rather than wrong usage.
path_argument = click.argument("path", type=click.Path(readable=False))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
capacity_option = click.option(
    "--capacity", type=COUNT, help="Keep only this many of the newest steps.  [default: keep all]"
)
