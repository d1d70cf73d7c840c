"""An array whose rows are encoded pictures."""

from collections.abc import Iterable, Iterator

import numpy as np

from mmreplay.formats.containers import images
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.reading import blamed


def pictures(name: str, rows: int, encoded: Iterable[bytes], first: bytes, is_swapped: bool) -> Array:
    """All must be like `first`, which `encoded` gives again.

    `is_swapped` says that the first and the third channel changed places, as they do when OpenCV, which
    expects BGR, is given RGB to encode.
    """
    with blamed(name):
        shape, dtype = images.describe(first)

    def frames() -> Iterator[np.ndarray]:
        for row, data in enumerate(encoded):
            with blamed(f"row {row} of {name}"):
                frame = images.kept(data, shape, dtype, is_swapped and shape[2] >= 3)
            yield frame

    return Array(name, rows, shape, dtype, frames())
