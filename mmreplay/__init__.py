"""Replay buffers on disk: memory-mapped Zarr arrays with a small journal.

The names in `__all__` and in `_MODULES` are the public API. They load on first use, because importing
numba takes longer than a command's `--help` may.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from mmreplay.errors import CorruptError, DatasetError, Error, LockedError, NotEnoughData, SchemaError

if TYPE_CHECKING:
    from mmreplay.buffer import ReplayBuffer
    from mmreplay.buffer.opening import create, open
    from mmreplay.formats.copying import copy
    from mmreplay.formats.exporting import export
    from mmreplay.formats.importing import import_dataset
    from mmreplay.maintenance.compact import compact
    from mmreplay.maintenance.inspect import inspect
    from mmreplay.maintenance.verify import verify
    from mmreplay.mirrors.syncing import sync
    from mmreplay.reporting.checks import health
    from mmreplay.reporting.page import report
    from mmreplay.training.pacing import Pace
    from mmreplay.training.prefetching import prefetch
    from mmreplay.training.record import Record

__version__ = "0.2.0"

__all__ = [
    "CorruptError",
    "DatasetError",
    "Error",
    "LockedError",
    "NotEnoughData",
    "Pace",
    "Record",
    "ReplayBuffer",
    "SchemaError",
    "compact",
    "copy",
    "create",
    "export",
    "health",
    "import_dataset",
    "inspect",
    "open",
    "prefetch",
    "report",
    "sync",
    "verify",
]

# The public modules. Each lists its own names in `__all__`, and some need an optional library.
_MODULES = (
    "offline",
    "plot",
    "ray",
    "torch",
    "compat.evorl",
    "compat.mpcrl",
    "compat.mushroom",
    "compat.oakemu",
    "compat.sb3",
    "compat.torchrl",
    "compat.xuance",
)

_HOMES = {
    "Pace": "training.pacing",
    "Record": "training.record",
    "ReplayBuffer": "buffer",
    "compact": "maintenance.compact",
    "copy": "formats.copying",
    "create": "buffer.opening",
    "export": "formats.exporting",
    "health": "reporting.checks",
    "import_dataset": "formats.importing",
    "inspect": "maintenance.inspect",
    "open": "buffer.opening",
    "prefetch": "training.prefetching",
    "report": "reporting.page",
    "sync": "mirrors.syncing",
    "verify": "maintenance.verify",
}


def _offer_to_pickles(module: str, home: str, *names: str) -> None:
    """Users' pickles name the module in which a class was when they were written."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"mmreplay.{home}"), name)

    stand_in = sys.modules[f"mmreplay.{module}"] = types.ModuleType(f"mmreplay.{module}")
    vars(stand_in)["__getattr__"] = find


_offer_to_pickles("moments", "training.moments", "Statistics")
_offer_to_pickles("pacing", "training.pacing", "Pace")
_offer_to_pickles("record", "training.record", "Record", "_AtariRecord", "_SingleRecord", "_VectorRecord")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"mmreplay.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mmreplay' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"mmreplay.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
