"""A handle's random state: a key, and how many batches were drawn with it."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.schema import arguments
from mmreplay.storage.format.journal import Entry, Journal, decoding

_MASK = (1 << 63) - 1


@dataclass
class Randomness:
    key: int
    draws: int = 0

    @classmethod
    def seeded(cls, seed: int | None) -> "Randomness":
        entropy = (
            int.from_bytes(os.urandom(16)) if seed is None else arguments.whole("seed", seed, 0, 1 << 128)
        )
        return cls(int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]) & _MASK)

    @classmethod
    def load(cls, journal: Journal) -> "Randomness":
        body = journal.read()[-1].body
        with decoding(journal.path):
            return cls(int(body["key"]) & _MASK, int(body["draws"]))

    def entry(self) -> Entry:
        return Entry({"key": self.key, "draws": self.draws})

    def seed(self, rng: Any) -> int:
        """The seed of the next batch. Only a batch that was drawn counts, so the caller raises `draws`."""
        if rng is None:
            value = (self.key + self.draws) * 0x5851F42D4C957F2D & _MASK
            return (value ^ value >> 29) * 0x14057B7EF767814F & _MASK
        if not isinstance(rng, np.random.Generator):
            raise SchemaError(f"rng must be a numpy Generator, not {type(rng).__name__}")
        return int(rng.integers(_MASK))
