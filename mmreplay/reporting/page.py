"""`mmreplay.report`: one HTML page that needs no other file, no script and no network."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.buffer import opening
from mmreplay.errors import StoreExistsError
from mmreplay.reporting import checks, sections
from mmreplay.schema.arguments import is_address, local_path
from mmreplay.system import disk, drafts
from mmreplay.system.markup import tag
from mmreplay.system.optional import require

# An earlier report is known by this start.
_START = '<!doctype html>\n<html lang="en"><head><meta name="generator" content="mmreplay">'
_HEAD = """
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<style>
* { box-sizing: border-box }
body { margin: 0; background: #f4f6f9; color: #1b2533; font: 15px/1.45 system-ui, sans-serif }
main { max-width: 1120px; margin: auto; padding: 28px 16px 48px; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px }
h2 { margin: 30px 0 10px; font-size: 18px }
h3 { margin: 0 0 8px; font-size: 14px }
p { margin: 4px 0 }
code { font-size: 13px }
.quiet, figcaption, dt, thead th { color: #5b6678; font-size: 13px }
.card, .plots img { background: white; border: 1px solid #dde2ea; border-radius: 8px }
.card { padding: 12px 14px; min-width: 0 }
.tiles, .plots, .strip { display: grid; gap: 10px }
.tiles { margin: 16px 0 0; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)) }
dd { margin: 0; font-size: 22px; font-weight: 600 }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(100%, 260px), 1fr)) }
.plots img, .strip img { display: block; width: 100% }
.strip { grid-template-columns: repeat(8, minmax(0, 1fr)); gap: 6px }
.strip img { image-rendering: pixelated; max-height: 220px; object-fit: contain }
#examples { display: grid; gap: 10px; grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr)) }
#examples h2, #examples .strips { grid-column: 1 / -1; margin-bottom: 0 }
#examples .plots img { max-width: 540px; border: 0 }
#plots .plots, #examples .plots { grid-template-columns: repeat(auto-fit, minmax(min(100%, 260px), 1fr)) }
#plots img { max-width: 440px }
figure { margin: 0; text-align: center }
ul.card { margin: 0; padding-block: 4px; list-style: none }
li { display: grid; grid-template-columns: 76px 190px 1fr; gap: 0 12px; padding: 6px 0; align-items: center }
li + li, tbody tr + tr, thead + tbody { border-top: 1px solid #e8ebf0 }
.badge { border-radius: 10px; padding: 2px 0; text-align: center; font-size: 12px; font-weight: 600 }
.ok .badge { background: #dff3e4; color: #17622f }
.warning .badge { background: #ffe3c2; color: #8a3d00 }
.scroll { overflow-x: auto; padding-block: 6px }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 6px 14px 6px 0; text-align: left; vertical-align: top }
tbody th { min-width: 9em; font-weight: 600 }
#fields td, thead th { white-space: nowrap }
#fields tr > :nth-child(n+5) { text-align: right }
#fields .element { padding-left: 14px; font-weight: 400; color: #5b6678 }
#store th { width: 25% }
@media (max-width: 700px) {
  .strip { grid-template-columns: repeat(4, minmax(0, 1fr)) }
  li { grid-template-columns: 76px 1fr }
  li p { grid-column: 1 / -1 }
}
</style>
"""

_Path = str | os.PathLike[str]


def report(
    path: _Path, dest: _Path | None = None, *, progress: Callable[[int, int], None] | None = None
) -> dict[str, Any]:
    """Writes a page of plots and health checks, by default beside the store.

    Args:
        path: The store, in a folder or in S3.
        dest: The page. An earlier report there is replaced.
        progress: Called with the work done and its total.

    Returns:
        `path`, `page`, `steps`, `episodes`, `ok`, and `checks`, each with `ok`, a `message` and details.

    Raises:
        FileExistsError: Something other than a report is at `dest`.
    """
    require("matplotlib.figure", "plot")
    with opening.open(path) as buffer:
        location = str(buffer.path) if is_address(path) else os.path.abspath(local_path(path))
        name = Path(location).name
        default = f"{name if is_address(path) else location}.html"
        page = Path(os.path.abspath(local_path(default if dest is None else dest)))
        _is_earlier_report(page)  # to refuse before the long read
        episodes = buffer.episodes
        table = episodes.table()
        steps, done = int(table["length"].sum()), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(min(done, 2 * steps), 2 * steps)

        found = checks.run(buffer, table, advance)
        body = sections.body(buffer, location, episodes, found)
        advance(steps)  # the statistics and plots read about as much again
    title = tag("title", f"{name}: mmreplay report")
    content = f"{_START}{_HEAD}{title}</head>\n{tag('body', body)}</html>\n".encode()
    if _is_earlier_report(page):
        disk.publish(page.resolve(), [content])
    else:
        with drafts.drafting(page) as draft:
            draft.write_bytes(content)
    return {
        "path": location,
        "page": str(page),
        "steps": steps,
        "episodes": len(table["id"]),
        "ok": all(check["ok"] for check in found.values()),
        "checks": found,
    }


def _is_earlier_report(page: Path) -> bool:
    """False if the path is free. It raises if anything else is there."""
    if not page.exists():
        return False
    if page.is_file():
        with page.open("rb") as file:
            if file.read(len(_START)) == _START.encode():
                return True
    raise StoreExistsError(f"{page} exists and is no earlier report, so it stays; name another file")
