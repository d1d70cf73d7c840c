"""`mmreplay.report`: one HTML page that needs no other file, no script and no network."""

import os
from pathlib import Path
from typing import Any

from mmreplay.buffer import BufferView
from mmreplay.errors import StoreExistsError
from mmreplay.reporting import checks, sections, svg
from mmreplay.reporting.listing import Listing
from mmreplay.reporting.reading import Progress, opened
from mmreplay.schema.arguments import is_address, local_path
from mmreplay.storage import checkpoints
from mmreplay.system import disk, drafts
from mmreplay.system.markup import tag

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
code { font-size: 13px; white-space: pre-wrap }
.quiet, dt, thead th { color: #5b6678; font-size: 13px }
.card { background: white; border: 1px solid #dde2ea; border-radius: 8px }
.card { padding: 12px 14px; min-width: 0 }
.tiles, .plots, #examples { display: grid; gap: 10px }
.tiles { margin: 16px 0 0; grid-template-columns: repeat(auto-fit, minmax(140px, 1fr)) }
dd { margin: 0; font-size: 22px; font-weight: 600 }
nav { display: flex; flex-wrap: wrap; gap: 4px 18px; margin-top: 14px; font-size: 14px }
a { color: #1f5da6; text-decoration: none }
.plots { grid-template-columns: repeat(auto-fill, minmax(min(100%, 260px), 1fr)) }
#examples h2 { margin-bottom: 0 }
#examples .plots { grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)) }
#plots .plots { grid-template-columns: repeat(auto-fit, minmax(min(100%, 260px), 350px)) }
ul.card { margin: 0; padding-block: 4px; list-style: none }
li { display: grid; grid-template-columns: 76px 140px minmax(0, 1fr); gap: 0 12px; align-items: baseline }
li { padding: 5px 0 }
li code { display: block; margin: 4px 0; padding: 2px 8px; border-radius: 4px; background: #f4f6f9 }
li + li, tbody tr + tr, thead + tbody { border-top: 1px solid #e8ebf0 }
.badge { border-radius: 10px; padding: 2px 8px; text-align: center; font-size: 12px; font-weight: 600 }
.badge { background: #e3edf9; color: #173f6b; white-space: nowrap }
.ok .badge { background: #dff3e4; color: #17622f }
.warning .badge, .warned { background: #ffe3c2; color: #8a3d00 }
.scroll { overflow: auto; padding-block: 0 6px }
@media screen { .scroll:has(.strip) { max-height: 85vh } }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 6px 14px 6px 0; text-align: left; vertical-align: top }
thead th { position: sticky; top: 0; padding-top: 12px; background: white }
tbody th { min-width: 9em; font-weight: 600 }
#fields td, #episodes td, thead th { white-space: nowrap }
#fields tr > :nth-child(n+6), #tasks tr > :nth-child(n+2) { text-align: right }
#fields .element { padding-left: 14px; font-weight: 400; color: #5b6678 }
#tasks tbody th { font-weight: 400 }
#episodes tbody th { min-width: 0; white-space: nowrap }
.name { display: flex; gap: 3px 8px; align-items: start }
tr:has(.strip) .name { flex-direction: column }
.task { min-width: 11em; white-space: normal }
.strip { display: block; min-width: 480px; max-width: 100%; margin-bottom: 2px }
#store th { width: 25% }
@media (max-width: 700px) {
  li { grid-template-columns: 76px minmax(0, 1fr) }
  li div { grid-column: 1 / -1 }
}
"""

_Path = str | os.PathLike[str]


def report(
    path: _Path | BufferView, dest: _Path | None = None, *, progress: Progress = None
) -> dict[str, Any]:
    """Writes a page of plots and health checks, by default beside the store.

    Args:
        path: The store, in a folder or in S3, or a buffer or a view.
        dest: The page. An earlier report there is replaced.
        progress: Called with the work done and its total.

    Returns:
        `path`, `page`, `steps`, `episodes`, `ok`, and `checks`. Those are as from `health`, with the
        `commands` that view and delete their episodes.

    Raises:
        FileExistsError: Something other than a report is at `dest`.
    """
    with opened(path) as buffer:
        path = buffer.path if isinstance(path, BufferView) else path
        location = str(buffer.path) if is_address(path) else os.path.abspath(local_path(path))
        name = Path(location).name
        # S3 and checkpoints cannot be changed, so they get no page beside them and no command to delete.
        is_writable = not (is_address(path) or checkpoints.is_one(Path(location)))
        default = f"{location if is_writable else name}.html"
        page = Path(os.path.abspath(local_path(default if dest is None else dest)))
        _is_earlier_report(page)  # to refuse before the long read
        listing, survey = Listing(buffer, buffer.episodes), sections.Survey(buffer)
        # The plots are the last tenth of the work.
        reading = progress and (lambda done, total: progress(9 * done, 10 * total))
        found = checks.run(buffer, listing.episodes, reading, listing.strips.watch, survey.watch)
        found = {key: checks.with_commands(check, location, is_writable) for key, check in found.items()}
        body = sections.body(buffer, location, listing, survey, found)
        if progress:
            progress(1, 1)
    title = tag("title", f"{name}: mmreplay report")
    content = f"{_START}{_HEAD}{svg.STYLE}</style>{title}</head>\n{tag('body', body)}</html>\n".encode()
    if _is_earlier_report(page):
        disk.publish(page.resolve(), [content])
    else:
        with drafts.drafting(page) as draft:
            draft.write_bytes(content)
    return {
        "path": location,
        "page": str(page),
        "steps": int(listing.rows["length"].sum()),
        "episodes": len(listing.episodes),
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
