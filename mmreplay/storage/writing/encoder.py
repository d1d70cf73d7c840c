"""Turns the values of encoded fields into groups before they are added, so that they never change later."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.kernels.adding.appender import Rows, Step, ticket
from mmreplay.kernels.adding.state import SKIPPED
from mmreplay.layout.codecs import KEPT
from mmreplay.layout.columns import Layout, Placement
from mmreplay.layout.rows import GROUP_ROW_BYTES, HAS_NEXT_OBS
from mmreplay.media import decoding, groups, jpeg
from mmreplay.media.groups import Frame
from mmreplay.system import threads

_MOST_REMEMBERED = 256 << 20  # bytes of one field's last values; forgetting one only costs encoding it again


@dataclass
class _Value:
    pixels: Any  # as flat bytes, or None if it came encoded
    frame: Any = None  # once that is made


class _Field:
    def __init__(self, placement: Placement) -> None:
        self._field, geometry = placement.field, placement.geometry
        self._quality = 0 if geometry.encoding == KEPT else int(geometry.encoding.partition(":")[2])
        self._most_bytes = geometry.margin // 2 * GROUP_ROW_BYTES
        self._last: dict[int, _Value] = {}  # of each stream

    def frames(self, given: list[tuple[int, Any]]) -> list[Frame]:
        """Takes each stream with its pixels or its frame. What a stream has just had is encoded only once."""
        field, last, new, values = self._field, dict[int, _Value](), list[_Value](), []
        for stream, pixels in self._with_unfit_decoded(given):
            if isinstance(pixels, Frame):
                values.append(_Value(None, pixels))
                continue
            pixels = pixels.reshape(-1).view(np.uint8)  # by bytes, since values would mix up 0.0 with -0.0
            before = last.get(stream) or self._last.get(stream)
            if before is None or not np.array_equal(before.pixels, pixels):
                new.append(before := _Value(pixels))
                last[stream] = before
            values.append(before)
        threads.do_all(self._encode, new, len(new) * field.size)
        if (len(self._last) + len(last)) * field.size > _MOST_REMEMBERED:
            self._last = {}
        self._last |= {stream: _Value(np.copy(value.pixels), value.frame) for stream, value in last.items()}
        return [value.frame for value in values]

    def _with_unfit_decoded(self, given: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
        unfit = dict.fromkeys(f for _, f in given if isinstance(f, Frame) and not self._can_keep(f))
        if unfit:
            values = decoding.decoded(groups.as_array(list(unfit)), self._field.shape, self._field.dtype)
            unfit = dict(zip(unfit, values, strict=True))
        return [(stream, unfit.get(f, f) if isinstance(f, Frame) else f) for stream, f in given]

    def _can_keep(self, frame: Frame) -> bool:
        is_wanted = not self._quality or jpeg.quality_of(frame.group) <= self._quality
        return is_wanted and len(frame.group.data) <= self._most_bytes

    def _encode(self, value: _Value) -> None:
        pixels = value.pixels.view(self._field.dtype).reshape(self._field.shape)
        value.frame = jpeg.encode(pixels, self._quality) if self._quality else None
        if value.frame is None or len(value.frame.group.data) > self._most_bytes:
            value.frame = groups.of_pixels(pixels)


class Encoder:
    """Puts tickets in place of values. They are good until the next call."""

    def __init__(self, layout: Layout) -> None:
        self._count = len(layout.placements)
        self._fields = {n: _Field(p) for n, p in enumerate(layout.placements) if p.geometry.encoding}
        self._held: list[Frame] = []

    def rows(self, rows: Rows) -> Rows:
        arrays, flags, streams = list(rows.arrays), rows.flags.tolist(), rows.streams.tolist()
        self._held = []
        for number, field in self._fields.items():
            # Observations come first, and so only they have a `next_obs` this far on.
            own = arrays[number :: self._count]
            places = [
                (side, row)
                for row, flag in enumerate(flags)
                for side in range(0 if flag & SKIPPED else len(own) if flag & HAS_NEXT_OBS else 1)
            ]
            frames = field.frames([(streams[row], own[side][row]) for side, row in places])
            self._held += frames
            tickets = np.zeros((len(own), len(flags), 4), np.int64)
            for place, frame in zip(places, frames, strict=True):
                tickets[place] = ticket(frame.group.data, frame.index)
            arrays[number :: self._count] = tickets
        return rows._replace(arrays=tuple(arrays))

    def step(self, step: Step) -> Step:
        arrays, flags, stream, priority = step
        rows = Rows(tuple(array[None] for array in arrays), np.array([flags]), np.array([stream]), None)
        return self.rows(rows).arrays, flags, stream, priority
