"""Reads a CSV column's cells as numbers, flags, arrays or text."""

import functools
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import option
from mmreplay.formats.tables.table_survey import EXACT, Cells

_WORDS: dict[str, bool | None] = dict.fromkeys(("", "na", "n/a", "#n/a", "<na>", "null", "none"))
_WORDS |= dict.fromkeys(("true", "np.true_", "yes", "wahr", "vrai", "verdadero"), True)
_WORDS |= dict.fromkeys(("false", "np.false_", "no", "falsch", "faux", "falso"), False)
_NUMBER = r"([-+]?\d{1,99})|([-+]?(?:\d++MARK?\d*+|MARK\d++)(?:e[-+]?\d++)?)|[-+]?(?:inf|infinity|nan)"
_NUMBERS = {mark: re.compile(_NUMBER.replace("MARK", f"[{mark}]")) for mark in ".,"}
# Lines of numbers that cannot overflow, which numpy reads much faster than the loop does.
_PLAIN = re.compile(r"(?:-?[0-9]{1,15}(?:\.[0-9]++(?:e[-+][0-9]{2})?)?\n)++")
_FRACTION = re.compile(r"[-+]?(?:\d+(\.)|(?![1-9]\d{0,2},\d{3}$)\d+(,))\d+(?:[eE]\S+)?")
_DATE = re.compile(r"\d+[-/:]\d|\d+\.\d+\.\d{4}")
_NEARLY_NUMBER = re.compile(r"\[[\[\s]*[-+.]?\d.*|(?=\W*\d)[\W\d]++(?:e[-+]?\d+)?", re.DOTALL)
_SCALAR_CALL = re.compile(r"(?:(?:np|numpy)\.\w+|tensor|array)\(([^(),\[]*)(?:, *\w+=[^()]*)?\)")
_ARRAY_CALL = re.compile(r"(?:np\.)?(?:array|tensor)\((\[.*\])(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)
_TOKEN = re.compile(r"[^\s,;\[\]]+")


def decimal_mark(cells: Iterable[str]) -> str:
    """A comma only if no number has a point, and some number's comma cannot separate thousands."""
    marks = {match[1] or match[2] for match in map(_FRACTION.fullmatch, cells) if match}
    return "," if marks == {","} else "."


def read(
    columns: dict[str, Sequence[str]], lines: Sequence[int], decimal: str, name: str, as_text: bool
) -> Cells:
    """All cells that are not empty must be words, or numbers of one shape."""
    texts = columns[name]
    joined = "\n".join(texts) + "\n"
    if not as_text and decimal == "." and joined.count("\n") == len(texts) and _PLAIN.fullmatch(joined):
        return Cells(np.array(texts, float if "." in joined else np.int64), np.zeros(len(texts), bool))

    def cell(row: int) -> str:
        return f"line {lines[row]} has {texts[row]!r:.60}"

    numbers: list[Any] = []
    rows: list[int] = []
    kind = None
    for row, text in enumerate(() if as_text else texts):
        try:
            shape, found = _parsed(text.lower().replace("\N{MINUS SIGN}", "-"), decimal)
        except ValueError as problem:
            raise DatasetError(f"{cell(row)}{problem}") from None
        if found == [None]:
            continue
        if rows and shape != kind:
            raise DatasetError(f"{cell(row)}, but {cell(rows[0])}; mend the cell, or delete the line")
        kind = shape
        numbers += found
        rows.append(row)
    if kind is None and (rows or as_text):
        return Cells(np.array(texts, object), np.array([not text for text in texts]))
    types = set(map(type, numbers))
    dtype: Any = float if float in types else bool if types <= {bool} else np.int64
    if dtype is np.int64 and min(numbers) >= 0 and max(numbers) >= 2**63:
        dtype = np.uint64
    for i, number in enumerate(numbers if int in types else ()):
        if type(number) is int and abs(number) > EXACT:
            top = 2**64 if dtype is np.uint64 else 2**63
            if float(number) != number if dtype is float else not -(2**63) <= number < top:
                raise DatasetError(f"{cell(rows[i * len(rows) // len(numbers)])}, which would be rounded")
    values = np.array(numbers, dtype)
    return Cells.at(rows, values.reshape(-1, *kind or ()), len(texts))


def _scalar(text: str, decimal: str) -> Any:
    """A number, a flag, None for an empty cell, or else the text."""
    if not (match := _NUMBERS[decimal].fullmatch(text)):
        return _WORDS.get(text, text)
    number = int(text) if match[1] else float(text.replace(",", "."))
    if match[2] and math.isinf(number):
        raise ValueError(", which is too large for float64; scale it")
    return number


def _parsed(text: str, decimal: str) -> tuple[tuple[int, ...] | None, list[Any]]:
    """The shape and numbers of a cell, as JSON, Python, numpy or PyTorch print them. Words have no shape."""
    if not isinstance(value := _scalar(text, decimal), str):
        return (), [value]
    bare = _SCALAR_CALL.sub(r"\1", match[1] if (match := _ARRAY_CALL.fullmatch(text)) else text)
    if "," in bare:  # without one, (1.5) is an accountant's negative number
        bare = bare.replace("(", "[").replace(")", "]")
    if bare.startswith("[") or bare != text:
        is_mixed = re.search(r"\d,\d", bare) and re.search(r";|\d,?\s+[-+\d]", bare)
        if is_mixed and decimal == ",":  # something else separates the numbers, so those are decimal commas
            bare, is_mixed = re.sub(r"(?<=\d),(?=\d)", ".", bare), None
        numbers = [_scalar(token, ".") for token in _TOKEN.findall(bare)]
        if numbers and not is_mixed and all(isinstance(number, int | float) for number in numbers):
            if (shape := _shape(_TOKEN.sub("0", bare))) is not None:
                return shape, numbers
    if _NEARLY_NUMBER.fullmatch(bare) and not _DATE.match(bare):
        other = "," if decimal == "." else "."
        fix = f", or give {option('decimal', other)} if that is the decimal mark" * (other in text)
        raise ValueError(f"; write numbers like -1234{decimal}5 and arrays in full, like [1, 2]{fix}")
    return None, []


@functools.lru_cache(64)
def _shape(zeros: str) -> tuple[int, ...] | None:
    """Of an array whose numbers are all written 0. None if it is ragged or no array."""
    listed = re.sub(r"(?<=[0\]])\s*[,;]?\s*(?=[0\[])", ",", re.sub(r",\s*\]", "]", zeros))
    try:
        return np.array(json.loads(listed)).shape
    except (ValueError, RecursionError):
        return None
