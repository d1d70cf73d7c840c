"""Reads a CSV column's cells as numbers, flags, arrays or text, and keeps the reason where it cannot."""

import functools
import json
import re
from collections.abc import Sequence

import numpy as np

from mmreplay.formats.reading import option
from mmreplay.formats.table_survey import EXACT, Cells

_EMPTY = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}
_FLAGS = dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), "1")
_FLAGS |= dict.fromkeys(("false", "no", "falsch", "faux", "falso"), "0")
_INTEGER = r"[-+]?[0-9]{1,20}"
_NUMBER = r"[-+]?(?:(?:[0-9]++[.,]?[0-9]*+|[.,][0-9]++)(?:e[-+]?[0-9]++)?|inf(?:inity)?|nan)"
_IS_NUMBER = re.compile(_NUMBER)
_ALL_INTEGERS = re.compile(rf"(?:{_INTEGER}\n)*+")
_ALL_NUMBERS = re.compile(rf"(?:{_NUMBER}\n)*+")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_NEARLY_NUMBER = re.compile(r"[\W\de]*\d[\W\de]*")
_SCALAR_CALL = re.compile(r"(?:(?:np|numpy)\.\w+|tensor|array)\(([^(),\[]*)(?:, *\w+=[^()]*)?\)")
_ARRAY_CALL = re.compile(r"(?:np\.)?(?:array|tensor)\((\[.*\])(?:,\s*\w+=[^\[\]]*)?\)", re.DOTALL)
_TOKEN = re.compile(r"[^\s,;\[\]]+")
_COMMA_TOKEN = re.compile(r"[^\s,;\[\]]+(?:,[0-9][^\s,;\[\]]*)?")


class _Unreadable(Exception):
    """The arguments are a row and the rest of a sentence about its cell."""


class CellReader:
    """Follows one pass over a file, since what a comma means shows only in the whole of it."""

    def __init__(self, decimal: str | None) -> None:
        self._decimal = decimal
        self._doubts: dict[str, str] = {}
        self._numeric: set[str] = set()
        self._words: dict[str, str] = {}  # each column's first cell that is no number
        self._marks: dict[str, dict[str, str]] = {".": {}, ",": {}}  # and its first with each mark
        self._is_comma_sure = decimal == ","

    def read(self, name: str, cells: Sequence[str], lines: np.ndarray, as_text: bool) -> Cells:
        texts = [cell.strip() for cell in cells]
        if not as_text:
            try:
                if (numbers := self._numbers(name, texts, lines)) is not None:
                    return numbers
            except _Unreadable as error:
                row, problem = error.args
                self._doubts.setdefault(name, f"{_cell(texts, lines, row)}{problem}")
        return Cells(np.array(texts, object), np.array([not text for text in texts]))

    def doubts(self) -> dict[str, str]:
        doubts = dict(self._doubts)
        for name in self._numeric & set(self._words):
            fix = "mend the cell, or delete the line if it is no step"
            doubts.setdefault(name, f"{self._words[name]} among numbers; {fix}")
        points, commas = ({k: v for k, v in self._marks[mark].items() if k not in doubts} for mark in ".,")
        for name, comma in commas.items():
            if points:
                both = f"{comma}, but {points.get(name) or next(iter(points.values()))}"
                doubts[name] = f"{both}; use one decimal mark, and no thousands separators"
            elif not self._is_comma_sure:
                fix = f"give {option('decimal', ',')} if it is a decimal comma, or else remove it"
                doubts[name] = f"{comma}, whose comma could separate thousands; {fix}"
        return doubts

    def _numbers(self, name: str, texts: list[str], lines: np.ndarray) -> Cells | None:
        """None if the cells are words."""
        is_empty, is_flags = np.zeros(len(texts), bool), False
        shape: tuple[int, ...] = ()
        tokens, rows = "\n".join(texts).lower().split("\n"), list(range(len(texts)))
        if len(tokens) != len(texts) or not _ALL_NUMBERS.fullmatch("\n".join(tokens) + "\n"):
            if (parsed := self._tokens(name, texts, lines, is_empty)) is None:
                return None
            tokens, rows, shape, is_flags = parsed
        if not tokens:
            return Cells(None, is_empty)
        self._numeric.add(name)
        numbers = self._converted(name, tokens, rows, texts, lines)
        values = np.zeros((len(texts), *shape), bool if is_flags else numbers.dtype)
        values[~is_empty] = numbers.reshape(-1, *shape)
        return Cells(values, is_empty)

    def _tokens(
        self, name: str, texts: list[str], lines: np.ndarray, is_empty: np.ndarray
    ) -> tuple[list[str], list[int], tuple[int, ...], bool] | None:
        """Each number and its row, the cells' shape, and whether all are flags. Fills in `is_empty`."""
        tokens: list[str] = []
        rows: list[int] = []
        shape, is_flags, word = None, True, None
        for row, text in enumerate(texts):
            text = text.lower().replace("\N{MINUS SIGN}", "-")
            if text in _EMPTY:
                is_empty[row] = True
                continue
            found, its_shape = ([text], ()) if text in _FLAGS else self._split(text, row)
            is_flags = is_flags and all(token in _FLAGS for token in found)
            found = [_FLAGS.get(token, token) for token in found]
            if not found or not all(map(_IS_NUMBER.fullmatch, found)):
                if text.startswith("[") and "..." in found:
                    raise _Unreadable(row, ", an array that was printed without its middle; log it as a list")
                if _NEARLY_NUMBER.fullmatch(text) and not re.match(r"\d+[-/:]\d|\d+\.\d+\.\d{4}", text):
                    raise _Unreadable(row, "; write numbers like -1234.5, and arrays like [1, 2]")
                word = row if word is None else word
                continue
            if shape not in (None, its_shape):
                raise _Unreadable(row, f", of the shape {its_shape} after {shape}; give all rows one shape")
            shape = its_shape
            tokens += found
            rows += [row] * len(found)
        if word is None:
            return tokens, rows, shape or (), is_flags
        self._words.setdefault(name, _cell(texts, lines, word))
        if tokens:
            self._numeric.add(name)
        return None

    def _split(self, text: str, row: int) -> tuple[list[str], tuple[int, ...]]:
        """The words of a cell that may hold an array as JSON, Python, numpy or PyTorch print it."""
        if "(" in text:
            text = _SCALAR_CALL.sub(r"\1", match[1] if (match := _ARRAY_CALL.fullmatch(text)) else text)
            if "," in text:  # without one, (1.5) is an accountant's negative number
                text = text.replace("(", "[").replace(")", "]")
        if not text.startswith("["):
            return [text], ()
        token = _TOKEN
        if re.search(r"\d,\d", text) and re.search(r";|\d,?\s+[-+\d]", text):
            if self._decimal != ",":
                raise _Unreadable(row, f"; if those are decimal commas, give {option('decimal', ',')}")
            token = _COMMA_TOKEN
        shape = _shape(token.sub("0", text))
        return ([], ()) if shape is None else (token.findall(text), shape)

    def _converted(
        self, name: str, tokens: list[str], rows: list[int], texts: list[str], lines: np.ndarray
    ) -> np.ndarray:
        joined = "\n".join(tokens) + "\n"
        if _ALL_INTEGERS.fullmatch(joined):
            integers = list(map(int, tokens))
            for dtype in (np.int64, np.uint64):
                if np.iinfo(dtype).min <= min(integers) and max(integers) <= np.iinfo(dtype).max:
                    return np.array(integers, dtype)
        for mark, firsts in self._marks.items():
            if mark in joined and name not in firsts:
                row = rows[joined.count("\n", 0, joined.index(mark))]
                if self._decimal not in (None, mark):
                    fix = f"remove thousands separators, or give {option('decimal', mark)}"
                    raise _Unreadable(row, f", but the decimal mark is {self._decimal!r}; {fix}")
                firsts[name] = _cell(texts, lines, row)
        if "," in joined:
            self._is_comma_sure |= any(
                "," in each and not _MAYBE_THOUSANDS.fullmatch(each) for each in tokens
            )
            tokens = joined.replace(",", ".").split()
        numbers = np.array(list(map(float, tokens)))
        for i in np.flatnonzero(np.abs(numbers) >= EXACT).tolist():
            digits = tokens[i].lstrip("+-")
            if np.isinf(numbers[i]) and "inf" not in digits:
                raise _Unreadable(rows[i], ", which is too large for float64; scale it")
            if digits.isdigit() and int(digits) != abs(float(numbers[i])):
                raise _Unreadable(
                    rows[i], ", which would be rounded among floats; write it as a float if it may be"
                )
        return numbers


def _cell(texts: list[str], lines: np.ndarray, row: int) -> str:
    return f"line {lines[row]} has {texts[row][:60]!r}"


@functools.lru_cache(64)
def _shape(zeros: str) -> tuple[int, ...] | None:
    """Of an array whose numbers are all written 0. None if it is ragged or no array."""
    listed = re.sub(r"(?<=[0\]])\s*[,;]?\s*(?=[0\[])", ",", re.sub(r",\s*\]", "]", zeros))
    try:
        return np.array(json.loads(listed)).shape
    except (ValueError, RecursionError):
        return None
