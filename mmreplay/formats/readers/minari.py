"""Minari datasets, in HDF5, Arrow or Parquet."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import documents, folders, hdf5, images
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.readers import minari_arrow
from mmreplay.formats.reading import blamed, check_size, discrete, row_bytes
from mmreplay.formats.source import Source, with_endings
from mmreplay.schema import trees

_MAIN, _METADATA = "main_data.hdf5", "metadata.json"
_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_Stored = tuple[dict[str, Any], dict[str, Any]]  # an episode's arrays and attributes


def matches(path: Path) -> bool:
    # Taken for a Parquet log, an episode's row of padding would become a step.
    if _is_in_episode(path):
        return True
    if path.is_file() and path.name not in (_MAIN, _METADATA):
        if not hdf5.single_file(path):
            return False
        with hdf5.opened(path) as file:
            return hdf5.has(file, "episode_0")
    folder = _data_folder(path)
    if (folder / _MAIN).is_file():
        return True
    try:
        return not {"minari_version", "data_format"}.isdisjoint(_document(folder / _METADATA).values)
    except (OSError, DatasetError):
        is_described = (folder / _METADATA).is_file() and bool(_parts(folder / "0"))
        return is_described or _is_in_episode(folder / "0")


def _is_in_episode(path: Path) -> bool:
    """Whether it is the folder of one episode in Arrow or Parquet, or a file of that."""
    folder = (path.parent if path.is_file() else path).absolute()
    if not (folder.name.isdigit() and (folder / _METADATA).is_file() and _parts(folder)):
        return False
    return "total_steps" in _document(folder / _METADATA).values


def _data_folder(path: Path) -> Path:
    if path.is_file():
        return path.parent
    if (path / "data").is_dir():
        return path / "data"
    # Minari's root holds namespaces, and those hold the datasets.
    below = folders.find(path, lambda folder: (folder / "data" / _METADATA).is_file(), 3)
    return folders.only(below, _METADATA) / "data" if below else path


def _parts(folder: Path) -> list[Path]:
    files = {file.stem: file for suffix in ("arrow", "parquet") for file in folder.glob(f"part-*.{suffix}")}
    return [files[name] for name in hdf5.numbered(files, "part-")]


def _document(path: Path) -> Document:
    name = f"{path.parent.name}/{path.name}"
    check_size(name, path.stat().st_size)
    return documents.parse(path.read_bytes(), name)


@contextlib.contextmanager
def read(path: Path, *, choice: Choice, ending: str | None = None) -> Iterator[Source]:
    if _is_in_episode(path):
        raise DatasetError("it is one episode of a Minari dataset; give the folder that holds data/")
    folder = _data_folder(path)
    main = path if path.is_file() and path.name != _METADATA else folder / _MAIN
    is_described = main.name == _MAIN and (folder / _METADATA).is_file()
    metadata = _document(folder / _METADATA) if is_described else Document({}, main.name)
    storage = metadata.get("data_format", str, "hdf5")
    if storage in ("arrow", "parquet"):
        numbers = [int(name) for name in hdf5.numbered((entry.name for entry in folder.iterdir()), "")]
        source = _source(metadata, numbers, lambda number: _from_arrow(folder / str(number)), choice)
        yield with_endings(source, ending)
    elif storage != "hdf5":
        raise DatasetError(f"data_format in {metadata.name} is {storage!r}, not hdf5, arrow or parquet")
    elif not main.is_file():
        cause = f"{_MAIN}, and {metadata.name} names no other data_format" if is_described else _METADATA
        raise DatasetError(f"it lacks {cause}")
    else:
        with hdf5.opened(main) as file:
            numbers = [int(name.removeprefix("episode_")) for name in hdf5.numbered(file, "episode_")]
            if "total_episodes" not in metadata.values:  # up to 0.4, the metadata were the file's attributes
                metadata.values = hdf5.attributes(file) | metadata.values
            source = _source(
                metadata, numbers, lambda number: _from_hdf5(hdf5.member(file, f"episode_{number}")), choice
            )
            yield with_endings(source, ending)


def _from_hdf5(group: Any) -> _Stored:
    attributes = trees.nested((name.split("/"), value) for name, value in hdf5.attributes(group).items())
    return hdf5.arrays(group), attributes


def _from_arrow(folder: Path) -> _Stored:
    if not (files := _parts(folder)):
        raise DatasetError(f"episode {folder.name} lacks its data file")
    arrays = minari_arrow.arrays(files)
    about = _document(folder / _METADATA) if (folder / _METADATA).is_file() else Document({}, folder.name)
    rows = episodic.steps_of(arrays, f"episode {folder.name}")
    # The last row is padding, unless the episode came without its final observation.
    steps = about.get("total_steps", int, max(rows - 1, 0))
    if steps not in (rows - 1, rows):
        raise DatasetError(
            f"{about.name} declares {steps} steps in total_steps, but its table has {rows} rows"
        )
    for array in trees.leaves({name: arrays.get(name) for name in _FIELDS[1:]}):
        array.rows = steps
    return arrays, about.values


def _source(
    metadata: Document, numbers: list[int], stored: Callable[[int], _Stored], choice: Choice
) -> Source:
    gap = next((i for i, number in enumerate(numbers) if i != number), len(numbers))
    if gap < max(len(numbers), total := metadata.get("total_episodes", int, 0)):
        raise DatasetError(
            f"episode {gap} is missing" + f"; total_episodes in {metadata.name} is {total}" * bool(total)
        )
    notes, declared = [], {}
    for field, key in (("obs", "observation_space"), ("action", "action_space")):
        if metadata.values.get(key) is not None:
            declared[field] = _space(metadata.member(key))
        else:  # building the environment would run code that the dataset names
            notes.append(f"it declares no {key}, so that was taken from the arrays, without bounds")
    source = episodic.source(
        lambda: (_episode(f"episode {number}", *stored(number), declared) for number in numbers),
        notes,
        declared=declared,
        final_extras=True,
        choice=choice,
    )
    for key, count in (("total_episodes", len(numbers)), ("total_steps", source.total)):
        if (stated := metadata.get(key, int, count)) != count and choice.episodes is None:
            notes.append(f"its {key} is {stated}, but it holds {count}")
    return replace(source, info={"minari": metadata.values})


def _space(given: Document) -> Any:
    from gymnasium import spaces

    kind = given.get("type", str)
    if kind == "Dict":
        members = given.member("subspaces")
        return spaces.Dict([(key, _space(members.member(key))) for key in members.values])
    if kind == "Tuple":
        return spaces.Tuple([_space(member) for member in given.members("subspaces")])
    try:
        return _leaf_space(given, kind)
    except DatasetError:
        raise
    except (AssertionError, OverflowError, TypeError, ValueError) as error:  # Gymnasium's and numpy's checks
        raise DatasetError(f"{given.name} is malformed: {error!s:.200}") from None


def _leaf_space(given: Document, kind: str) -> Any:
    from gymnasium import spaces

    if kind == "Text":
        longest, shortest = given.get("max_length", int), given.get("min_length", int)
        return spaces.Text(longest, min_length=shortest, charset=given.get("charset", str))
    if kind == "MultiBinary":
        is_shape = isinstance(given.values.get("n"), list)
        n = given.each("n", int) if is_shape else given.get("n", int)
        row_bytes(given.name, np.atleast_1d(n).tolist(), np.int8)
        return spaces.MultiBinary(n)
    if kind == "Discrete":
        dtype = given.get("dtype", np.dtype, np.dtype(np.int64))
        return discrete(given.get("n", int), dtype, given.get("start", int, 0))
    if kind == "MultiDiscrete":
        dtype = given.get("dtype", np.dtype, np.dtype(np.int64))
        return spaces.MultiDiscrete(given.get("nvec", list), dtype, start=given.get("start", list, None))
    if kind != "Box":
        raise DatasetError(f"{given.name} is a {kind} space, which a store cannot hold")
    shape, dtype = tuple(given.each("shape", int)), given.get("dtype", np.dtype)
    row_bytes(given.name, shape, dtype)
    low, high = (np.array(given.get(bound, object), dtype) for bound in ("low", "high"))
    return spaces.Box(
        np.broadcast_to(low, shape).copy(), np.broadcast_to(high, shape).copy(), shape, dtype.type
    )


def _episode(
    name: str, arrays: dict[str, Any], attributes: dict[str, Any], declared: dict[str, Any]
) -> Episode:
    if absent := [key for key in _FIELDS if key not in arrays]:
        raise DatasetError(f"{name} lacks {absent[0]}")
    obs, action, reward, terminated, truncated = (arrays.pop(key) for key in _FIELDS)
    return Episode(
        name,
        episodic.steps_of(action, name),
        _fitted(obs, declared.get("obs"), f"the observations of {name}"),
        _fitted(action, declared.get("action"), f"the actions of {name}"),
        episodic.scalar(reward),
        terminated=episodic.scalar(terminated),
        truncated=episodic.scalar(truncated),
        extras=arrays,
        info=attributes,
    )


def _fitted(stored: Any, space: Any, name: str) -> Any:
    """The arrays, nested and shaped as the space says."""
    from gymnasium import spaces

    if space is None:
        if not isinstance(stored, dict):
            return stored
        if stored and stored.keys() == {f"_index_{i}" for i in range(len(stored))}:
            return tuple(_fitted(stored[f"_index_{i}"], None, name) for i in range(len(stored)))
        return {key: _fitted(member, None, name) for key, member in stored.items()}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        if not isinstance(stored, Array):
            raise DatasetError(f"{name} have a group where their space has a {type(space).__name__}")
        return _fitted_array(stored, space)
    if isinstance(space, spaces.Dict):
        fitted: Any = {key: _fitted(_member(stored, key, name), each, name) for key, each in space.items()}
    else:
        prefix = "_index_" if isinstance(stored, dict) and "_index_0" in stored else ""
        fitted = tuple(
            _fitted(_member(stored, f"{prefix}{i}", name), each, name) for i, each in enumerate(space)
        )
    if len(trees.leaves(fitted)) != len(trees.leaves(stored)):
        raise DatasetError(f"{name} have members that their space lacks")
    return fitted


def _member(stored: Any, key: str, name: str) -> Any:
    # HDF5 makes nested groups of a key that has a slash.
    for part in [key] if isinstance(stored, dict) and key in stored else key.split("/"):
        if not isinstance(stored, dict) or part not in stored:
            raise DatasetError(f"{name} lack {key!r}, which their space has")
        stored = stored[part]
    return stored


def _fitted_array(array: Array, space: Any) -> Array:
    shape = space.shape or ()
    if space.dtype == np.uint8 and len(shape) in (2, 3):
        # The jpeg_encoding flag is absent or wrong in some versions. Frames of one length form a matrix.
        is_matrix = isinstance(array, hdf5.Array) and array.dtype == np.uint8 and len(array.shape) == 1
        if array.kind == "bytes" or is_matrix:
            return Array(array.name, array.rows, shape, np.uint8, _jpeg_frames(array, shape))
    if array.kind != ("text" if space.shape is None else "number"):
        raise DatasetError(f"{array.name} does not hold the values of a {type(space).__name__} space")
    is_flat = min(len(array.shape), len(shape)) <= 1 and math.prod(array.shape) == math.prod(shape)
    if array.shape != shape and not is_flat:
        raise DatasetError(f"{array.name} has rows of shape {array.shape}, but its space has {shape}")
    array.shape = shape
    return array


def _jpeg_frames(encoded: Array, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    for data in (bytes(encoded.take(1)[0]) for _ in range(encoded.rows)):
        if not data.startswith(b"\xff\xd8"):
            raise DatasetError(f"{encoded.name} holds neither JPEG images nor arrays of shape {shape}")
        with blamed(encoded.name):
            frame = images.kept(data, shape, np.uint8)
        yield frame
