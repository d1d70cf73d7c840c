"""Plots of a buffer or a view, and its episodes in Rerun. They read in bounded memory.

Each plot needs matplotlib, and makes a figure that pyplot does not know of, so nothing piles up and no window
opens. It shows in Jupyter and has `savefig`. To draw elsewhere, pass an empty figure or subfigure as
`figure`.
"""

import functools
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.buffer import BufferView, engine_of
from mmreplay.buffer.episodes import Episode, id_of
from mmreplay.errors import GoneError, NotEnoughData, SchemaError
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import figures, panels, pictures, viewer
from mmreplay.reporting.reading import leaves
from mmreplay.schema.arguments import local_path, real, whole
from mmreplay.schema.fields import FieldPath
from mmreplay.system import markup
from mmreplay.system.optional import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Animation", "actions", "animation", "frames", "lengths", "priorities", "returns", "view"]


def returns(buffer: BufferView, *, figure: Any = None) -> "Figure":
    """Each episode's return against the steps so far, with a running mean of the complete episodes.

    It reads `buffer`, and draws in `figure`, an empty figure or subfigure, or else in a new one.
    """
    _prepare(buffer)
    return _arrange(panels.returns(buffer, buffer.episodes.table()), figure)


def lengths(buffer: BufferView, *, figure: Any = None) -> "Figure":
    """A histogram of the episodes' lengths.

    It reads `buffer`, and draws in `figure`, an empty figure or subfigure, or else in a new one.
    """
    _prepare(buffer)
    return _arrange(panels.lengths(buffer.episodes.table()), figure)


def actions(buffer: BufferView, *, figure: Any = None) -> "Figure":
    """A histogram for each number in the action. A bound that the actions cross is a dashed line.

    It reads `buffer`, and draws in `figure`, an empty figure or subfigure, or else in a new one.
    """
    _prepare(buffer)
    return _arrange(panels.actions(buffer), figure)


def priorities(buffer: BufferView, *, figure: Any = None) -> "Figure":
    """A histogram of the steps' priorities.

    It reads `buffer`, and draws in `figure`, an empty figure or subfigure, or else in a new one.
    """
    _prepare(buffer)
    return _arrange(panels.priorities(buffer), figure)


def frames(
    buffer: BufferView,
    episode: Episode | int,
    *,
    field: str | FieldPath | None = None,
    count: int = 8,
    figure: Any = None,
) -> "Figure":
    """A strip of `count` frames, evenly spread over an episode. A field that is no image gives curves.

    Args:
        episode: An id, or a member of `buffer.episodes`.
        field: A path as in `fields`. By default the first observation that is an image.
        figure: An empty figure or subfigure to draw in.

    Raises:
        KeyError: The episode has no live step.
    """
    _prepare(buffer)
    leaf, count, ids = _field(buffer, field), whole("count", count, 1, 256), _ids(buffer, episode)
    if not pictures.has_rows(leaf):
        return _arrange([panels.curves(buffer, leaf, ids)], figure)
    times, images = pictures.pictures(buffer, leaf, pictures.evenly(ids, count))
    height = 0.3 + 1.4 * np.clip(images.shape[1] / images.shape[2], 0.25, 2)
    figure, cells = _grid(len(images), 8, (1.4, height), figure)
    for axes, time, image in zip(cells, times, images, strict=True):
        axes.imshow(image)
        axes.set_title(f"t = {time:,}", fontsize=9)
        axes.set_axis_off()
    return figure


class Animation:
    """Plays in Jupyter. `frames` is uint8, of shape [frame, row, column, RGB]."""

    def __init__(self, frames: np.ndarray, fps: float) -> None:
        self.frames, self._fps = frames, fps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a GIF. Raises SchemaError unless `path` ends in `.gif`."""
        if Path(path).suffix.lower() != ".gif":
            raise SchemaError(f"an animation is saved as a GIF, so {path} must end in .gif")
        local_path(path).write_bytes(self._gif())

    def _gif(self) -> bytes:
        return pictures.encoded(self.frames, "GIF", duration=round(1000 / self._fps), loop=0)

    def _repr_html_(self) -> str:
        width = self.frames.shape[2] * max(1, 256 // max(self.frames.shape[1:3]))
        return str(
            markup.image(self._gif(), "gif", "An episode", width=width, style="image-rendering:pixelated")
        )


def animation(
    buffer: BufferView,
    episode: Episode | int,
    *,
    field: str | FieldPath | None = None,
    count: int = 300,
    fps: float = 15,
) -> Animation:
    """An episode of `buffer`, at `fps` frames a second. One of more than `count` steps is thinned evenly.

    `episode` and `field` are as for `frames`. Raises SchemaError if the field is no image.
    """
    _prepare(buffer)
    leaf, count, fps = _field(buffer, field), whole("count", count, 1), real("fps", fps, 0.1, 50)
    if not pictures.has_rows(leaf):
        raise SchemaError(
            f"{leaf.name} is no image, so it cannot be animated; plot.frames draws it as curves"
        )
    return Animation(pictures.pictures(buffer, leaf, pictures.evenly(_ids(buffer, episode), count))[1], fps)


def view(
    buffer: BufferView,
    episodes: Iterable[Episode | int] | None = None,
    *,
    save: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[int]:
    """Shows episodes of `buffer` in a window of the Rerun viewer, and returns their ids once it is closed.

    Args:
        episodes: Ids, or members of `buffer.episodes`. By default ten, spread evenly.
        save: A new file ending in `.rrd`, which is written instead.
        progress: Called with the steps that were read and their total.

    Raises:
        KeyError: An episode has no live step.
        NotEnoughData: There is no episode to show.
        FileExistsError: `save` exists.
    """
    _prepare(buffer, "rerun", "view")
    if save is not None and Path(save).suffix != ".rrd":
        raise SchemaError(f"Rerun knows a recording by its name, so {save} must end in .rrd")
    if episodes is None:
        live = buffer.episodes
        chosen = [live[row] for row in pictures.evenly(np.arange(len(live)), 10).tolist()]
    else:
        chosen = _episodes(buffer, episodes if isinstance(episodes, Iterable) else [episodes])
    if not chosen:
        raise NotEnoughData("there is no episode to show")
    viewer.show(buffer, chosen, None if save is None else local_path(save), progress)
    return [episode.id for episode in chosen]


def _prepare(buffer: BufferView, library: str = "matplotlib.figure", extra: str = "plot") -> None:
    """Fails before the long read rather than after it."""
    require(library, extra)
    if not isinstance(buffer, BufferView):
        raise SchemaError(f"expected a buffer from mmreplay.open, or a view, not {type(buffer).__name__}")
    engine_of(buffer).check_open()


def _field(buffer: BufferView, field: str | FieldPath | None) -> Leaf:
    if field is None:
        return max(leaves(buffer, "obs"), key=lambda f: (f.is_image, pictures.has_rows(f), not f.is_text))
    known = leaves(buffer)
    for leaf in known:
        if field in (leaf.name, leaf.path):
            return leaf
    raise SchemaError(f"there is no field {field!r}; the fields are {', '.join(f.name for f in known):.500}")


def _episodes(buffer: BufferView, wanted: Iterable[Episode | int]) -> list[Episode]:
    engine, live, found = engine_of(buffer), buffer.episodes, {}
    ids = live.table()["id"]
    for each in wanted:
        id = id_of(each, engine) if isinstance(each, Episode) else whole("episode", each, 0, 1 << 62)
        row = int(np.searchsorted(ids, id))
        if row == len(ids) or ids[row] != id:
            raise GoneError(f"no live episode has the id {id}")
        found[id] = live[row]
    return list(found.values())


def _ids(buffer: BufferView, episode: Episode | int) -> np.ndarray:
    return _episodes(buffer, [episode])[0].ids


def _arrange(parts: list[panels.Panel], figure: Any) -> "Figure":
    figure, cells = _grid(len(parts), 3, (6.4, 3.4) if len(parts) == 1 else (3.4, 2.4), figure)
    for panel, axes in zip(parts, cells, strict=True):
        figures.draw(panel, axes)
    return figure


def _grid(count: int, columns: int, cell: tuple[float, float], figure: Any) -> tuple[Any, list[Any]]:
    columns, rows = min(count, columns), -(-count // columns)
    if figure is None:
        size = columns * cell[0], rows * cell[1]
        figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
        figure._repr_png_ = functools.partial(_png, figure)  # Jupyter knows figures only once pyplot has run
    elif not hasattr(figure, "add_subplot"):
        raise SchemaError(f"figure must be a matplotlib Figure or SubFigure, not {type(figure).__name__}")
    grid = figure.add_gridspec(rows, columns)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
