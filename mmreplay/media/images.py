"""Image files as arrays."""

import contextlib
import io
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.media import jpeg
from mmreplay.system.optional import require

# Pillow knows others, but some are decoded by running a program (EPS) or are rarely looked at for bugs.
_FORMATS = ("JPEG", "PNG", "JPEG2000", "WEBP", "AVIF", "BMP", "GIF", "TIFF")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL ")


def decode(data: bytes, out: np.ndarray) -> None:
    """Fills `out`, which is (height, width) or (height, width, channels). Raises DatasetError."""
    if out.ndim not in (2, 3):
        raise DatasetError(f"an image cannot have the shape {out.shape}")
    if data.startswith(_JPEG_XL):
        library = require("imagecodecs", "jpegxl")
        try:
            library.jpegxl_decode(data, out=out.squeeze(), numthreads=1)  # any other size is refused
        except (library.JpegxlError, ValueError) as error:
            raise DatasetError(f"an image is damaged: {error}") from error
        return
    # libjpeg-turbo also refuses harmless oddities. Pillow gives the same pixels, more slowly, or the cause.
    with contextlib.suppress(ValueError):
        if out.dtype == np.uint8:
            return jpeg.decode_file(data, out.reshape(*out.shape[:2], -1))
    out[...] = _by_pillow(data, out.shape, out.dtype)


def _by_pillow(data: bytes, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    channels = shape[2] if len(shape) == 3 else 1
    with _open(data) as image:
        if (image.height, image.width) != shape[:2]:
            raise DatasetError(
                f"an image is {image.height} high and {image.width} wide, where {shape} is declared"
            )
        try:
            if image.format == "PNG":  # decoding alone skips the checksums of its pixels
                _open(data).verify()
            pixels = np.asarray(_widened(image, channels))
        except (OSError, SyntaxError, ValueError) as error:
            raise DatasetError(f"an image is damaged: {error}") from error
        if image.format == "PNG" and data[24] == 16 and pixels.itemsize == 1:
            raise DatasetError("an image is a PNG of 16-bit colours, of which Pillow reads only 8 bits")
    if pixels.size != shape[0] * shape[1] * channels:
        raise DatasetError(f"an image has the shape {pixels.shape}, where {shape} is declared")
    with np.errstate(all="ignore"):
        result = pixels.astype(dtype, copy=False)
    if result is not pixels and not np.array_equal(result, pixels, equal_nan=True):
        raise DatasetError(f"an image has {pixels.dtype} values that {np.dtype(dtype)} cannot hold")
    return result.reshape(shape)


def describe(data: bytes) -> tuple[tuple[int, int, int], np.dtype]:
    """The (height, width, channels) and the dtype that a picture's header declares."""
    with _open(data) as image:
        channels = 3 if image.mode == "P" else len(image.getbands())
        wide = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
        return (image.height, image.width, channels), np.dtype(wide.get(image.mode, "uint8"))


def kind(data: bytes) -> str:
    """The name of a file's format, such as "png"."""
    return "jpegxl" if data.startswith(_JPEG_XL) else str(_open(data).format).lower()


def _open(data: bytes) -> Any:
    pillow = require("PIL.Image", "images")
    pillow.init()
    try:
        return pillow.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in pillow.OPEN])
    except pillow.DecompressionBombError as error:
        raise DatasetError(f"an image declares too large a size: {error}") from error
    except OSError as error:
        raise DatasetError(f"an image is damaged, or in none of the formats {', '.join(_FORMATS)}") from error


def _widened(image: Any, channels: int) -> Any:
    """Encoders save space with palettes and greys. Only conversions that lose nothing are made."""
    if channels in _MODES and image.mode == "1":
        return image.convert(_MODES[channels])
    if channels in (3, 4) and image.mode in ("P", "L"):
        return image.convert(_MODES[channels])
    return image.convert("RGB") if image.mode == "P" else image
