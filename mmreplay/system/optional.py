"""Libraries that only some features need."""

import importlib
from typing import Any

from mmreplay.errors import MissingLibraryError

_PACKAGES = {
    "PIL": "Pillow",
    "rerun": "rerun-sdk",
    "stable_baselines3": "stable-baselines3",
    "torchrl": "'torchrl==0.15.*'",
}


def require(module: str, extra: str) -> Any:
    """The module, or an error with the line that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top = module.partition(".")[0]
        if error.name not in (top, module):
            raise
        package = _PACKAGES.get(top, top)
        raise MissingLibraryError(
            f"this needs {package}, which is in mmreplay's extra {extra!r}: pip install {package}", name=top
        ) from None
