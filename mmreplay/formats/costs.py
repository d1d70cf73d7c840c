"""What the encoded pictures of a new store cost to read."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import engine_of, opening
from mmreplay.media import decoding, images
from mmreplay.media.groups import IMAGE

_TRIED = 5  # frames of each field


def of_cameras(path: Path) -> list[dict[str, Any]]:
    """For each encoded field: its codec, the distance between its key frames, and a frame's CPU time."""
    cameras = []
    with opening.open(path) as buffer:
        engine = engine_of(buffer)
        ids = np.random.default_rng(0).integers(len(buffer), size=_TRIED)
        for field in (placement.field for placement in engine.manifest.layout.encoded):
            frames, seconds = engine.frames(ids, field.path), []
            for row in range(_TRIED):
                began = time.thread_time()
                decoding.decoded(frames[row : row + 1], field.shape, field.dtype)
                seconds.append(time.thread_time() - began)
            packets = [packet for frame in frames for packet in frame.group.packets]
            codec = frames[0].group.settings.codec
            cameras.append(
                {
                    "field": field.name,
                    "codec": images.kind(packets[0].data) if codec == IMAGE else codec,
                    "key_interval": round(len(packets) / sum(packet.is_key for packet in packets)),
                    "milliseconds": 1000 * float(np.mean(seconds[1:])),  # the first also loads the decoder
                }
            )
    return cameras
