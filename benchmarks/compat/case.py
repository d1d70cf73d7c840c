"""What each library's file of rounds yields."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Case:
    """A round stores a step and samples a batch. `original` is None where the library cannot be installed."""

    name: str
    workload: str
    ours: Callable[[], object]
    original: Callable[[], object] | None
