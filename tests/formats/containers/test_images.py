import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mmreplay.errors import DatasetError
from mmreplay.formats.containers.images import decode

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def encoded(image, format="PNG"):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format)
    return file.getvalue()


def png(width, height, depth, rows):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


@pytest.mark.parametrize("format", ["PNG", "JPEG2000", "BMP", "TIFF"])
def test_lossless_pictures_come_back_exactly(format):
    assert np.array_equal(decode(encoded(PIXELS, format), (6, 9, 3), np.uint8), PIXELS)


def test_depth_maps_keep_sixteen_bits_and_palettes_give_their_colours():
    depth = PIXELS[..., 0].astype(np.uint16) * 257
    assert np.array_equal(decode(encoded(depth), (6, 9, 1), np.uint16), depth[..., None])
    few = Image.fromarray(PIXELS).quantize(4)
    assert np.array_equal(decode(encoded(few), (6, 9, 3), np.uint8), np.asarray(few.convert("RGB")))


@pytest.mark.parametrize(
    ("data", "shape", "cause"),
    [
        (png(9000, 9000, 8, b""), (6, 9, 3), "9000 high"),
        (png(90000, 90000, 8, b""), (6, 9, 3), "too large"),
        (png(1, 1, 16, bytes(7)), (1, 1, 3), "16-bit"),
        (encoded(PIXELS), (6, 9), "has the shape"),
        (encoded(PIXELS, "JPEG")[:-30], (6, 9, 3), "damaged"),
        (encoded(PIXELS)[:-16] + bytes(4) + encoded(PIXELS)[-12:], (6, 9, 3), "damaged"),
        (encoded(PIXELS, "EPS"), (6, 9, 3), "none of the formats"),
        (encoded(np.full((2, 2), 300, np.uint16)), (2, 2), "cannot hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_that_cannot_be_read_exactly_is_refused(data, shape, cause):
    with pytest.raises(DatasetError, match=cause):
        decode(data, shape, np.uint8)
