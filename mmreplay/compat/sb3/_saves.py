"""The model that owns a buffer: its settings, what its saves record, and where a loaded buffer goes on."""

import hashlib
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from mmreplay.compat import _loading
from mmreplay.compat._home import Home, Location
from mmreplay.compat._loading import Origin
from mmreplay.compat._ring import Ring
from mmreplay.errors import LockedError, NotAStoreError, SchemaError
from mmreplay.schema.arguments import local_path, real, whole
from mmreplay.storage.format.manifest import METADATA

ORIGIN = "_mmreplay_origin"  # an attribute of the model, which `model.save` keeps with all the others
_PREFIX = "sb3-"
_REPLACED = "sb3-replaced"


def calling_model(method: str) -> Any:
    """The model whose method is making or loading a buffer, if any. It passes the buffer no reference."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), OffPolicyAlgorithm):
            return frame.f_locals["self"]
    return None


def n_step_settings(model: Any, n_steps: int, gamma: float | None) -> tuple[int, float]:
    """Stable-Baselines3 passes neither of the model's own to a custom class, so they are read from it."""
    n_steps = whole("n_steps", n_steps, 1)
    if model is not None:
        is_given = n_steps > 1 or "n_steps" in model.replay_buffer_kwargs
        if not is_given or model.num_timesteps:  # a saved model must load, whatever it was given
            n_steps, gamma = n_steps if is_given else model.n_steps, model.gamma if gamma is None else gamma
        elif model.n_steps not in (1, n_steps):
            raise SchemaError(f"n_steps is {model.n_steps} in the model, but {n_steps} in its buffer")
    if gamma is None and n_steps > 1:
        raise SchemaError("n_steps above 1 needs gamma: put the agent's own in replay_buffer_kwargs too")
    return n_steps, 0.99 if gamma is None else real("gamma", gamma, 0.0)


def path_for(model: Any, path: str | os.PathLike[str]) -> Location:
    """The path that a loaded model names may now mean another folder, or hold another run's store."""
    origin, is_vacant = getattr(model, ORIGIN, None), not (local_path(path) / METADATA).exists()
    is_saved_path = origin is not None and origin["given"] == os.fspath(path)
    if origin and is_saved_path and (found := _loading.find(origin)):
        return found
    if is_saved_path or (origin is None and model.num_timesteps and is_vacant):
        place = (
            f"at {local_path(path)}" if is_vacant else f"in a temporary folder, as {path} is another run's"
        )
        warnings.warn(
            f"the loaded model's replay buffer was not found, so it starts empty {place}; "
            "replay_buffer_kwargs of load can name its path",
            stacklevel=6,
        )
        return path if is_vacant else None
    return path


def checkpoint(ring: Ring, origin: Origin, limit: int) -> str:
    """Names a checkpoint of the steps as they are, and deletes the oldest of its kind beyond `limit`."""
    buffer, held = ring.buffer, [origin[key] for key in ("id", "state", "changes")]
    digest = hashlib.sha256(repr(held).encode()).hexdigest()
    # The digest keeps a pickle from finding other steps under its name, as in a store made anew.
    if (name := f"{_PREFIX}saved-{ring.end}-{digest[:12]}") not in buffer.checkpoints:
        buffer.checkpoint(name)
    others = [other for other in buffer.checkpoints if other.startswith(_PREFIX) and other != name]
    for other in others[::-1][limit - 1 :]:
        buffer.delete_checkpoint(other)
    return name


def read(path: Path, name: str) -> Ring:
    try:
        return Ring.open(Home(path), "r", name)
    except NotAStoreError as error:
        raise NotAStoreError(
            f"this saved replay buffer keeps its steps in the checkpoint {name!r} of a store, but {error}"
        ) from None


def go_on(loaded: Ring, origin: Origin | None, own: Ring | None) -> Ring:
    """The ring that continues the loaded steps. `own` is that of the model which loaded them."""
    if own is None:
        if origin is None and loaded.home.is_temporary:
            return loaded
        return _loading.detached(loaded, "load it with load_replay_buffer, into a model that has a path")
    if own.engine.is_closed:
        own = Ring.open(Home(own.home.path))
    try:
        _loading.check_fits(own, loaded)
        own.claim()
    except (LockedError, SchemaError) as error:
        return _loading.detached(loaded, error)
    if not _loading.is_unchanged(own, origin):
        if own.size:
            if _REPLACED in own.buffer.checkpoints:
                own.buffer.delete_checkpoint(_REPLACED)
            own.buffer.checkpoint(_REPLACED)
            warnings.warn(
                f"{own.home.path} goes back to the replay buffer that was loaded; "
                f"what it held until now is kept as the checkpoint {_REPLACED!r}",
                stacklevel=4,
            )
        _loading.replace(own, loaded)
    own.is_resumed = True
    return own
