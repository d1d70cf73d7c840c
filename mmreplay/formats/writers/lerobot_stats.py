"""The statistics that LeRobot normalises with, for an episode or for all of them."""

from typing import Any

import numpy as np

from mmreplay.formats.writers.lerobot_features import DEPTH_BITS, Feature
from mmreplay.training.moments import Moments

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_PIXELS = 48  # of each side of a picture that are looked at, at least
_MOST_VALUES = 4096  # of a step that each get figures of their own. More are pooled


def spacing(steps: int) -> int:
    """One picture in so many is looked at, since decoding them all would take longer than the export."""
    return max(1, min(16, steps // 500))


class Stats:
    def __init__(self, feature: Feature) -> None:
        self._feature, self._steps, self._scale = feature, 0, 1
        self._shape = feature.shape if 1 < np.prod(feature.shape) <= _MOST_VALUES else (1,)
        if feature.is_picture:
            self._shape = (feature.picture[2], 1, 1)
            is_colour = feature.dtype == np.uint8 or feature.picture[2] == 3
            self._scale = np.iinfo(feature.dtype).max if is_colour else 1
        self._moments = Moments(self._shape, list(QUANTILES.values()))

    def add(self, values: np.ndarray, steps: int) -> None:
        """Pictures have their channels last, and stand for so many steps."""
        if self._feature.is_picture:
            stride = max(1, min(values.shape[1:3]) // _PIXELS)
            values = values[:, ::stride, ::stride]
        if self._feature.depth:
            values = _distances(values, self._feature)
        self._moments.add(values.reshape(-1, *self._shape))
        self._steps += steps

    def result(self) -> dict[str, Any]:
        found: Any = self._moments.result()
        figures = {key: getattr(found, key) for key in ("min", "max", "mean", "std")}
        figures |= dict(zip(QUANTILES, found.quantiles, strict=True))
        return {key: (each / self._scale).tolist() for key, each in figures.items()} | {
            "count": [self._steps]
        }


def _distances(codes: np.ndarray, feature: Feature) -> np.ndarray:
    """Depth video holds 12-bit codes, which LeRobot turns into lengths before it normalises them."""
    near, far, shift = (feature.depth[key] for key in ("depth_min", "depth_max", "shift"))
    if feature.depth["use_log"]:
        metres = np.geomspace(near + shift, far + shift, 1 << DEPTH_BITS) - shift
    else:
        metres = np.linspace(near, far, 1 << DEPTH_BITS)
    return np.asarray(metres.take(codes, mode="clip") * (1 if feature.about["depth_unit"] == "m" else 1000))
