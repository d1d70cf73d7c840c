"""HTML in which users' text stays text: every string but an `Html` is escaped, wherever it goes."""

import base64
import html
import re
from collections.abc import Iterable, Sequence
from typing import Any


class Html(str):
    """Markup that is ready for the page."""


def visible(text: str, longest: int) -> str:
    """Spells out the characters that would be hidden or would reorder the line, and shortens the middle."""
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-(longest // 2 - 1) :]}"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escape(value: object) -> str:
    return value if isinstance(value, Html) else html.escape(visible(str(value), 2000))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. The attribute `class` is written `class_`."""
    start = "".join(f' {key.rstrip("_")}="{_escape(value)}"' for key, value in attributes.items())
    end = "" if name == "img" else f"</{name}>"
    return Html(f"<{name}{start}>{''.join(map(_escape, children))}{end}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """The first cell of each row is its heading."""
    head = [tag("thead", tag("tr", *(tag("th", title) for title in header)))] if header else []
    body = (tag("tr", tag("th", first), *(tag("td", cell) for cell in rest)) for first, *rest in rows)
    return tag("table", *head, tag("tbody", *body))


def image(data: bytes, kind: str, description: str, **attributes: object) -> Html:
    source = Html(f"data:image/{kind};base64,{base64.b64encode(data).decode()}")
    return tag("img", src=source, alt=description, **attributes)


def number(value: Any) -> str:
    if value is None or value != value:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def worded(count: Any, text: str) -> str:
    """Puts the count in place of `{}`, and of each `[one|several]` keeps the side that fits it."""
    return re.sub(r"\[([^][|]*)\|([^][|]*)]", r"\1" if count == 1 else r"\2", text).replace(
        "{}", f"{int(count):,}", 1
    )
