"""Turns the values of encoded fields into groups before they are added, so that they never change later."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.kernels.adding.appender import Appender, Rows, Step
from mmreplay.kernels.adding.state import SKIPPED
from mmreplay.layout.codecs import KEPT
from mmreplay.layout.columns import Layout, Placement
from mmreplay.layout.rows import GROUP_ROW_BYTES, HAS_NEXT_OBS
from mmreplay.media import decoding, groups, jpeg
from mmreplay.media.groups import Frame, Group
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

    def frames(self, streams: np.ndarray, given: Any) -> list[Frame]:
        """Takes pixels or frames, each with its stream. What a stream has just had is encoded only once."""
        if all(isinstance(value, Frame) for value in given):
            distinct = {frame.group.data: frame.group for frame in given}  # bytes hash without a call
            unfit = {group for group in distinct.values() if not self._can_keep(group)}
            if not unfit:
                return list(given)
            given = self._decoded(given, unfit)
        last, new, values = dict[int, _Value](), list[_Value](), []
        for stream, pixels in zip(streams.tolist(), given, strict=True):
            if isinstance(pixels, Frame):
                values.append(_Value(None, pixels))
                continue
            pixels = pixels.reshape(-1).view(np.uint8)  # by bytes, since values would mix up 0.0 with -0.0
            before = last.get(stream) or self._last.get(stream)
            if before is None or not np.array_equal(before.pixels, pixels):
                new.append(before := _Value(pixels))
                last[stream] = before
            values.append(before)
        threads.do_all(self._encode, new, len(new) * self._field.size)
        if (len(self._last) + len(last)) * self._field.size > _MOST_REMEMBERED:
            self._last = {}
        self._last |= {stream: _Value(np.copy(value.pixels), value.frame) for stream, value in last.items()}
        return [value.frame for value in values]

    def _decoded(self, given: list[Frame], unfit: set[Group]) -> list[Any]:
        """With pixels in place of the frames of some groups."""
        frames = list({frame for frame in given if frame.group in unfit})
        values = decoding.decoded(groups.as_array(frames), self._field.shape, self._field.dtype)
        pixels = dict(zip(frames, values, strict=True))
        return [pixels.get(frame, frame) for frame in given]

    def _can_keep(self, group: Group) -> bool:
        is_wanted = not self._quality or jpeg.quality_of(group) <= self._quality
        return is_wanted and len(group.data) <= self._most_bytes

    def _encode(self, value: _Value) -> None:
        pixels = value.pixels.view(self._field.dtype).reshape(self._field.shape)
        value.frame = jpeg.encode(pixels, self._quality) if self._quality else None
        if value.frame is None or len(value.frame.group.data) > self._most_bytes:
            value.frame = groups.of_pixels(pixels)


class Encoder:
    """Puts tickets in place of values. They are good until the next call."""

    def __init__(self, layout: Layout, appender: Appender) -> None:
        self._appender, self._count = appender, len(layout.placements)
        self._fields = {n: _Field(p) for n, p in enumerate(layout.placements) if p.geometry.encoding}

    def rows(self, rows: Rows) -> Rows:
        arrays = list(rows.arrays)
        is_given = np.stack(
            [rows.flags & SKIPPED == 0, rows.flags & (SKIPPED | HAS_NEXT_OBS) == HAS_NEXT_OBS], 1
        )
        for number, field in self._fields.items():
            # Observations come first, and so only they have a `next_obs` this far on.
            own = arrays[number :: self._count]
            places, sides = np.nonzero(is_given[:, : len(own)])
            given = [own[side][row] for row, side in zip(places.tolist(), sides.tolist(), strict=True)]
            frames = field.frames(rows.streams[places], given)
            both = np.zeros((len(own), len(is_given), 4), np.int64)
            both[sides, places] = self._appender.tickets(
                number, [frame.group.data for frame in frames], [frame.index for frame in frames]
            )
            arrays[number :: self._count] = both
        return rows._replace(arrays=tuple(arrays))

    def step(self, step: Step) -> Step:
        arrays, flags, stream, priority = step
        rows = Rows(tuple(array[None] for array in arrays), np.array([flags]), np.array([stream]), None)
        return self.rows(rows).arrays, flags, stream, priority
