"""MushroomRL's array backends and spaces, in numpy's terms."""

from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import as_array

Shape = tuple[int, ...]


class Backend:
    """What an agent computes with. The released MushroomRL has no `agent_info`, so None means numpy."""

    def __init__(self, agent_info: Any) -> None:
        name = "numpy" if agent_info is None else getattr(agent_info, "backend_name", None)
        name = name or getattr(agent_info, "backend", None)
        if name not in ("numpy", "torch"):
            raise AssertionError(f"the agent's backend must be 'numpy' or 'torch', not {name!r}")
        self._is_torch, self._device = name == "torch", getattr(agent_info, "device", None)

    def draw(self, high: int, count: int) -> np.ndarray:
        """Integers below `high`, from the library's global generator."""
        if not self._is_torch:
            return np.random.randint(0, high, (count,))
        import torch

        return torch.randint(0, high, (count,), device="cpu").numpy()

    def narrow(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float32) if self._is_torch and array.dtype == np.float64 else array

    def give(self, array: np.ndarray) -> Any:
        """The array as the agent wants it. The two may share memory."""
        if not self._is_torch:
            return array
        import torch

        tensor = torch.from_numpy(self.narrow(array))
        return tensor if self._device is None else tensor.to(self._device)


def take(name: str, value: Any, shape: Shape) -> np.ndarray:
    """An array, a tensor or a list of either, as an array of that shape. Axes of length 1 may differ."""
    array = value if type(value) is np.ndarray else as_array(name, _without_tensors(value))
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(length for length in shape if length != 1):
        raise SchemaError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return array.reshape(shape)


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(item) for item in value]
    return value.detach().cpu().numpy() if hasattr(value, "detach") else value


def numpy_dtype(dtype: Any) -> np.dtype:
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        raise SchemaError(f"{dtype!r} is not a data type that numpy has") from None


def layout(space: Any) -> tuple[Shape, np.dtype]:
    """Released spaces have no `data_type`, and get the defaults of the dev branch."""
    dtype = getattr(space, "data_type", np.int64 if hasattr(space, "n") else np.float64)
    return tuple(map(int, space.shape)), numpy_dtype(dtype)
