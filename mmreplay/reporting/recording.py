"""Episodes as files for Rerun: a recording for each, and a layout that suits the store's fields."""

import math
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episode
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import pictures
from mmreplay.reporting.reading import (
    Progress,
    fetch,
    leaves,
    live_ids,
    priorities,
    priorities_vary,
    rate,
    short_name,
    task,
)
from mmreplay.schema.trees import look_up
from mmreplay.system.markup import counted, visible
from mmreplay.system.optional import require

_TIMELINE = "t"
_FPS = 15  # where the store has none
_MOST_CURVES = 64  # of a field
_MOST_PLOTS = 5  # one above the other; the rest are tabs
_LEAST_JPEG = 1 << 17  # values of a frame; raw frames of that size would fill the viewer's memory


def _metres(leaf: Leaf, scales: Any) -> np.ndarray | None:
    """The depth of each 12-bit code, if the store's info, which can hold anything, has the field's scale."""
    try:
        scale = scales[leaf.name]
        low, high, shift = (float(scale[key]) for key in ("depth_min", "depth_max", "shift"))
        spread, shift = (np.geomspace, shift) if scale["use_log"] else (np.linspace, 0)
        table = spread(low + shift, high + shift, 4096) - shift
    except (LookupError, TypeError, ValueError):
        return None
    return table.astype(np.float32) if leaf.dtype == np.uint16 else None


class Recorder:
    def __init__(self, buffer: BufferView) -> None:
        self._rr, self._buffer, self._fields = require("rerun", "view"), buffer, leaves(buffer)
        self._has_priorities = priorities_vary(buffer)
        self._metres = {leaf.path: _metres(leaf, buffer.info.get("depth")) for leaf in self._fields}

    def write(self, episodes: list[Episode], folder: Path, progress: Progress) -> list[Path]:
        """Gives a file for each episode."""
        name, files = visible(Path(self._buffer.path).name, 60), []
        done, total = 0, sum(map(len, episodes))
        for episode in episodes:
            # A stream of our own, so that the caller's recording, if any, stays as it is.
            stream = self._rr.RecordingStream(name, recording_id=f"episode {episode.id} {uuid.uuid4()}")
            files.append(folder / f"episode-{episode.id}.rrd")
            stream.save(files[-1])
            try:
                stream.send_blueprint(self._layout(len(episodes)))
                for steps in self._log(stream, episode):
                    done += steps
                    if progress:
                        progress(done, total)
                stream.flush()
            finally:
                stream.disconnect()
        return files

    def _entity(self, leaf: Leaf) -> str:
        return self._rr.new_entity_path([str(key) or " " for key in leaf.path])

    def _log(self, stream: Any, episode: Episode) -> Iterator[int]:
        rr, title = self._rr, f"episode {episode.id}"
        stream.send_recording_name(title)
        words = f"{title}, {counted(len(episode), 'step')}" + (f": {text}" if (text := task(episode)) else "")
        stream.log("task", self._text(words), static=True)
        for leaf in self._fields:
            if not (leaf.is_text or leaf.is_image):
                numbers = range(min(math.prod(leaf.shape), _MOST_CURVES))
                names = [visible(short_name(leaf, index) or str(leaf.path[-1]), 60) for index in numbers]
                stream.log(self._entity(leaf), rr.SeriesLines(names=names), static=True)
        paths = [leaf.path for leaf in self._fields]
        for batch in fetch(self._buffer, live_ids(episode), self._fields, *paths, "id", "t"):
            times = batch["t"]
            for leaf in self._fields:
                entity, values = self._entity(leaf), look_up(batch, leaf.path)
                if leaf.is_text or leaf.is_image:
                    shown = map(self._text, values) if leaf.is_text else self._images(leaf, values)
                    for time, each in zip(times.tolist(), shown, strict=True):
                        stream.set_time(_TIMELINE, sequence=time)
                        stream.log(entity, each)
                else:
                    self._curves(stream, entity, times, values)
            for places, values in priorities(self._buffer, batch["id"]) if self._has_priorities else ():
                self._curves(stream, "priority", times[places], values)
            yield len(times)

    def _text(self, text: str) -> Any:
        """Not as Markdown, which can load a picture from anywhere."""
        return self._rr.TextDocument(visible(text, 2000), media_type="text/plain")

    def _curves(self, stream: Any, entity: str, times: np.ndarray, values: np.ndarray) -> None:
        numbers = values.reshape(len(values), -1)[:, :_MOST_CURVES].astype(np.float64)
        columns = self._rr.Scalars.columns(scalars=numbers.ravel()).partition([numbers.shape[1]] * len(times))
        stream.send_columns(entity, [self._rr.TimeColumn(_TIMELINE, sequence=times)], columns)

    def _images(self, leaf: Leaf, values: np.ndarray) -> Iterator[Any]:
        rr, frames = self._rr, pictures.without_alpha(pictures.newest(values, leaf))
        is_grey = frames.shape[3] == 1
        if is_grey and leaf.dtype.itemsize > 1:
            if (metres := self._metres[leaf.path]) is None:
                return (rr.DepthImage(frame[..., 0]) for frame in frames)
            return (rr.DepthImage(metres.take(frame[..., 0], mode="clip"), meter=1.0) for frame in frames)
        if not pictures.is_photo(leaf):
            frames, is_grey = pictures.in_colour(frames, leaf), False
        images = (rr.Image(frame, "L" if is_grey else "RGB") for frame in frames)
        return (image.compress(90) for image in images) if frames[0].size >= _LEAST_JPEG else images

    def _layout(self, episodes: int) -> Any:
        """The task on top, the cameras on the left, and the curves on the right."""
        parts = require("rerun.blueprint", "view")

        def view(leaf: Leaf) -> Any:
            kind = parts.Spatial2DView if leaf.is_image else parts.TimeSeriesView
            is_cut = not (leaf.is_image or leaf.is_text) and math.prod(leaf.shape) > _MOST_CURVES
            name = visible(leaf.name, 60) + f" (the first {_MOST_CURVES})" * is_cut
            return (parts.TextDocumentView if leaf.is_text else kind)(origin=self._entity(leaf), name=name)

        cameras = [view(leaf) for leaf in self._fields if leaf.is_image]
        others = [leaf for leaf in self._fields if not leaf.is_image]
        plots = [view(leaf) for leaf in others if leaf.group != "extras"]
        plots += [parts.TimeSeriesView(origin="/priority", name="priority")] if self._has_priorities else []
        shown = min(len(plots), _MOST_PLOTS) - 1  # the last place holds the tabs
        plots += [view(leaf) for leaf in others if leaf.group == "extras"]
        columns = [parts.Grid(*cameras)] if cameras else []
        columns += [parts.Vertical(*plots[:shown], parts.Tabs(*plots[shown:], active_tab=0))] if plots else []
        heading = parts.TextDocumentView(origin="/task", name="task", titlebar=False)
        return parts.Blueprint(
            parts.Vertical(heading, parts.Horizontal(*columns), row_shares=[1, 16]),
            parts.BlueprintPanel(state="expanded" if episodes > 1 else "collapsed"),  # it lists the episodes
            parts.SelectionPanel(state="collapsed"),
            parts.TimePanel(
                state="collapsed", timeline=_TIMELINE, loop_mode="all", fps=rate(self._buffer) or _FPS
            ),
        )
