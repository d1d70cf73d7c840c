"""A camera of a LeRobot export: its video files, or its column of images."""

import io
import itertools
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import blamed, slices
from mmreplay.formats.writers import lerobot_meta as meta
from mmreplay.formats.writers.lerobot_features import DEPTH_BITS, Feature
from mmreplay.formats.writers.mp4 import ENCODERS, Form, Mp4, can_encode
from mmreplay.formats.writers.splicing import Piece, Splicer, delay_of
from mmreplay.media import video
from mmreplay.media.decoding import decoded
from mmreplay.media.groups import IMAGE, Frame, Group, as_array
from mmreplay.system.markup import worded
from mmreplay.system.optional import require

_TITLES = {"h264": "H.264", "hevc": "HEVC", "av1": "AV1", "vp9": "VP9", "mpeg4": "MPEG-4"}


def pixels(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Those of frames or of arrays, with the channels last."""
    if values.dtype == object:
        values = decoded(values, feature.shape, feature.dtype)
    return np.moveaxis(values, 1, -1) if feature.is_channels_first else values


def image_column(feature: Feature, values: np.ndarray) -> Any:
    """A JPEG or PNG file stays as it is, and anything else becomes a PNG."""
    arrow, files = require("pyarrow", "arrow"), []
    for row, value in enumerate(values):
        is_file = isinstance(value, Frame) and value.group.settings.codec == IMAGE
        data = value.group.packets[0].data if is_file and not value.group.settings.is_swapped else b""
        if not data.startswith((b"\xff\xd8", b"\x89PNG")):
            picture = pixels(feature, values[row : row + 1])[0]
            image = require("PIL.Image", "images").fromarray(
                picture[..., 0] if picture.shape[2] == 1 else picture
            )
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            data = file.getvalue()
        files.append({"bytes": data})
    return arrow.array(files, arrow.struct({"bytes": arrow.binary(), "path": arrow.string()}))


class Camera:
    """Copies each group of video whose frames all come in their order, and encodes the other frames."""

    def __init__(self, root: Path, feature: Feature, rate: Fraction) -> None:
        self._root, self._feature, self._rate = root, feature, rate
        self._is_depth = feature.picture[2] == 1
        self._file: Any = None
        self._forms: list[Form] = []  # of the files
        self._frames = 0  # in the last one
        self._splicer = Splicer()
        self._copied, self._encoded = 0, Counter[str]()

    def begin(self, first: Any) -> tuple[int, int]:
        """The numbers of the file and of its frame at which an episode with this first value starts."""
        if not self._splicer.goes_on(first):  # episodes may share a group, and then share a file
            self._settle()
            settings = first.group.settings if isinstance(first, Frame) and first.group.is_video else None
            form = self._forms[-1] if self._splicer.takes(first) else settings and self._form_of(first.group)
            self._splicer.settings, form = form and settings, form or self._own_form()
            self._splicer.delay = form.delay
            if self._forms[-1:] != [form] or self._file.size >= meta.VIDEO_MB << 20:
                self.close()
                path = meta.new_file(
                    self._root, meta.VIDEO_PATH, len(self._forms), video_key=self._feature.name
                )
                self._file, self._frames = Mp4(path, form, self._feature.picture, self._rate), 0
                self._forms.append(form)
        return len(self._forms) - 1, self._frames

    def _form_of(self, group: Group) -> Form | None:
        """That of a file which can take such groups, and other frames between them."""
        settings = group.settings
        if settings.codec not in ENCODERS or (self._is_depth and settings.codec != "hevc"):
            return None
        with blamed(f"the video of {self._feature.name} cannot be decoded"):
            form = Form(settings.codec, video.pixel_format(group), settings.colors, delay_of(group))
        return form if can_encode(form) else None

    def _own_form(self) -> Form:
        """For frames that come from no video that could be copied."""
        if self._is_depth:
            return Form("hevc", f"gray{DEPTH_BITS}le")
        chroma = "444" if any(side % 2 for side in self._feature.picture[:2]) else "420"
        return (
            Form("h264", f"yuv{chroma}p")
            if self._feature.dtype == np.uint8
            else Form("hevc", f"yuv{chroma}p10le")
        )

    def add(self, values: np.ndarray) -> None:
        self._frames += len(values)
        if self._splicer.settings:
            self._write(piece for frame in values for piece in self._splicer.add(frame))
        else:
            self._encode(values)

    def _write(self, pieces: Iterable[Piece]) -> None:
        for packets, frames in pieces:
            for frame in frames:
                if self._splicer.takes(frame):
                    self._recode(frame)
                else:
                    self._encode(as_array([frame]))
            if packets:
                self._file.copy(packets)
                self._copied += len(packets)

    def _recode(self, frame: Frame) -> None:
        """A way round through RGB would blur its colours, and could shift them against its neighbours'."""
        with video.decoder_for(frame.group, frame.index) as decoder:
            with blamed(f"the video of {self._feature.name} cannot be decoded"):
                planes = decoder.frame(frame.group, frame.index)
            self._file.encode(planes)
        self._encoded[self._file.form.codec] += 1

    def _settle(self) -> None:
        if self._file:
            self._write(self._splicer.flush())
            self._file.settle()

    def _encode(self, values: np.ndarray) -> None:
        parts = (pixels(self._feature, values[rows]) for rows in slices(len(values), self._feature.size))
        for picture in itertools.chain.from_iterable(parts):
            if self._is_depth and picture.max() >> DEPTH_BITS:
                raise DatasetError(f"{self._feature.name} holds {picture.max()}, and depth video has 12 bits")
            self._file.encode(picture)
            self._encoded[self._file.form.codec] += 1

    def finish(self, notes: list[str]) -> dict[str, Any]:
        """Returns the camera's `info` for info.json."""
        self._settle()
        self.close()
        name, (height, width, channels), form = self._feature.name, self._feature.picture, self._forms[0]
        if self._copied:
            notes.append(
                worded(
                    self._copied,
                    f"copied {{}} frame[|s] of {name} from [its|their] video, "
                    "without encoding [it|them] again",
                )
            )
        if len({each[:2] for each in self._forms}) > 1:
            kinds = ", ".join(
                dict.fromkeys(f"{_TITLES[each.codec]} {each.pixel_format}" for each in self._forms)
            )
            notes.append(f"the files of {name} differ in their codecs ({kinds}); info.json names the first")
        for codec, count in self._encoded.items():
            loss = "without loss" if self._is_depth else "which is lossy"
            notes.append(worded(count, f"encoded {{}} frame[|s] of {name} as {_TITLES[codec]}, {loss}"))
        about = self._feature.about
        if about.get("video.codec") != form.codec:  # the former encoder's settings would mislead LeRobot
            about = {k: v for k, v in about.items() if "depth" in k or k in ("video.shift", "video.use_log")}
        rate = int(self._rate) if self._rate.denominator == 1 else float(self._rate)
        found: dict[str, Any] = {"height": height, "width": width, "channels": channels, "fps": rate}
        found |= {"codec": form.codec, "pix_fmt": form.pixel_format}
        return about | {f"video.{key}": value for key, value in found.items()} | {"has_audio": False}

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
