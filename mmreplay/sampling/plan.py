"""What a batch holds: its keys, how they nest, and which item of the gather kernel fills each array."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.kernels.reading import items
from mmreplay.layout.columns import Layout, Placement
from mmreplay.layout.rows import HAS_NEXT_OBS, IS_LAST, TERMINATED, TRUNCATED
from mmreplay.sampling.memory import LEAST_BATCH_BYTES, BatchMemory
from mmreplay.schema.fields import TEXT_FILL, Description, FieldPath
from mmreplay.schema.trees import Batch, look_up

_DERIVED = {
    "terminated": (items.FLAG, TERMINATED),
    "truncated": (items.FLAG, TRUNCATED),
    "id": (items.ID, 0),
    "episode": (items.EPISODE, 0),
    "stream": (items.STREAM, 0),
    "t": (items.TIME, 0),
    "has_next_obs": (items.FLAG, HAS_NEXT_OBS),
    "is_last": (items.FLAG, IS_LAST),
    "is_first": (items.IS_FIRST, 0),
    "valid": (items.VALID, 0),
    "was_cut": (items.WAS_CUT, 0),
    "is_cut": (items.IS_CUT, 0),
    "discount": (items.DISCOUNT, 0),
}
# In Dreamer's layout a row is an observation, and these keys speak of the row rather than of a step.
_OF_OBSERVATIONS = {"has_obs": (items.HAS_OBS, 0), "is_last": (items.IS_LAST_ROW, 0)}
_KEYS = (
    "obs", "action", "reward", "next_obs", "terminated", "truncated", "id", "extras",
    "episode", "stream", "t", "has_next_obs", "has_obs", "is_first", "is_last", "is_cut",
)  # fmt: skip
_ON_REQUEST = ("episode", "stream", "t", "is_first", "is_cut")
_OF_INFOS = ("info", "has_info")

Convert = Callable[[np.ndarray], np.ndarray]

Positions = dict[
    int, dict[bool, int]
]  # of outputs, by their field's number and by whether they are `next_obs`


@dataclass(frozen=True)
class Output:
    """One array of a batch."""

    path: FieldPath
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype
    convert: Convert | None = None  # from what the kernel fills to what the caller gets

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def size(self) -> int:
        """The bytes of one row."""
        return self.dtype.itemsize * math.prod(self.shape)


class Window(NamedTuple):
    """The outputs that have the same offsets, and so are gathered together."""

    offsets: np.ndarray
    of_outcome: bool  # they count from the last step of an n-step transition
    items: items.Items
    item_bytes: int  # for each offset
    encoded: Positions
    masks: list[int]  # the positions of its outputs under `valid`


class _Offsets(NamedTuple):
    steps: tuple[int, ...] = ()  # none for an output without a window
    of_outcome: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return (len(self.steps),) if self.steps else ()


class _Gather:
    """Collects what one run of the gather kernel is to fill."""

    def __init__(self) -> None:
        self._filled: dict[tuple[int, ...], list[int]] = {}  # by item, the positions of its outputs
        self.encoded: Positions = {}
        self.masks: list[int] = []
        self.size = 0

    def add(self, item: tuple[int, int], position: int, size: int, is_second: bool = False) -> None:
        self._filled.setdefault((*item, size), [-1, -1])[is_second] = position
        self.size += size

    def table(self) -> items.Items:
        return items.Items([(*item, *positions) for item, positions in self._filled.items()])


class Plan:
    """The outputs for `fields`, and for the keys in `added`, which the call's other arguments ask for.

    With `summed`, the reward is an n-step return. With `observations`, the batch has Dreamer's layout.
    `windows` has pairs of a field and its offsets. `infos` takes the path of a key of the episodes' infos,
    and gives what turns episodes into its values.
    """

    def __init__(
        self,
        stored: Layout,
        memory: BatchMemory,
        fields: tuple[Any, ...] | None,
        added: tuple[str, ...],
        summed: bool,
        observations: bool,
        windows: tuple[tuple[Any, tuple[int, ...]], ...] = (),
        infos: Callable[[str, str], Convert] | None = None,
    ) -> None:
        self._memory, self._is_summed = memory, summed
        self._arguments = fields, added, summed, observations, windows, infos
        self._spaces = {**stored.schema.spaces, "next_obs": stored.schema.spaces["obs"]}
        absent = ("next_obs", "has_next_obs", "is_cut") if observations else ("has_obs",)
        self._derived = _DERIVED | _OF_OBSERVATIONS if observations else _DERIVED
        keys = [
            key
            for key in dict.fromkeys((*_KEYS, *added))
            if key not in absent and self._spaces.get(key, True)
        ]
        known = [path for key in keys for path in _paths(self._spaces.get(key), (key,))]
        usual = [(key,) for key in keys if key not in _ON_REQUEST]
        wanted = usual if fields is None else [_of_info(field) or _find(field, known) for field in fields]
        self._windowed = self._find_windows(windows, [path for path in known if path[0] not in added])
        # A window over `obs` must not bring in the cameras that `fields` leaves out.
        wanted += [path for path in self._windowed if not _overlaps(path, wanted)]
        wanted += [(key,) for key in added]
        self._chosen = {path for path in known if _overlaps(path, wanted)}
        self._keys = [key for key in keys if (key,) in self._chosen]
        self._infos = {path: infos(*map(str, path)) for path in wanted if infos and path[0] in _OF_INFOS}
        for key in _OF_INFOS:
            if names := [path[1] for path in dict.fromkeys(wanted) if path[0] == key]:
                if infos is None:
                    raise SchemaError(f"there is no field '{key}/{names[0]}' here: episodes have no infos")
                self._add_group(key, names)
        if windows:
            self._add_group("valid", [name for name, _ in windows])

        self._find_items(stored)
        self._positions = {output.path: position for position, output in enumerate(self.outputs)}
        self.weight = self._positions.get(("weight",), -1)
        self.row_bytes = sum(output.size for output in self.outputs)
        converts = any(output.convert for output in self.outputs)
        self._is_flat = list(self._positions) == [(key,) for key in self._keys] and not converts
        self._shapes_for: tuple[int, ...] | None = None

    def _find_windows(
        self, windows: tuple[tuple[Any, tuple[int, ...]], ...], known: list[FieldPath]
    ) -> dict[FieldPath, tuple[Any, _Offsets]]:
        """By path, each window's name and offsets."""
        found: dict[FieldPath, tuple[Any, _Offsets]] = {}
        for name, steps in windows:
            if _of_info(name):
                raise SchemaError(f"{name!r} is the same all through an episode, so it takes no window")
            if (path := _find(name, known)) in found:
                raise SchemaError(f"windows names one field twice, as {found[path][0]!r} and {name!r}")
            found[path] = name, _Offsets(steps, self._is_summed and path[0] in ("next_obs", "has_next_obs"))
        return found

    def _offsets(self, path: FieldPath) -> _Offsets:
        """Those of the innermost window that holds a path."""
        while path and path not in self._windowed:
            path = path[:-1]
        return self._windowed[path][1] if path else _Offsets()

    def _add_group(self, key: str, names: list[Any]) -> None:
        """Adds a key that holds a dict of arrays which are not stored."""
        self._spaces[key] = {"type": "Dict", "members": [(name, None) for name in names]}
        self._chosen |= {(key, name) for name in names}
        self._keys.append(key)

    def adopt(self, stored: Layout) -> None:
        """Follows a store whose codecs or extras may have changed. Ctrl-C leaves no half of a plan."""
        vars(self).update(vars(Plan(stored, self._memory, *self._arguments)))

    def _find_items(self, stored: Layout) -> None:
        outputs: list[Output] = []
        gathers: defaultdict[_Offsets, _Gather] = defaultdict(_Gather)
        for key in self._keys:
            if key not in self._spaces:
                offsets, item = self._offsets((key,)), self._derived.get(key)
                is_float = not item or item[0] == items.DISCOUNT
                dtype = np.dtype(
                    "float32" if is_float else "int64" if item and item[0] <= items.TIME else "bool"
                )
                if item:
                    gathers[offsets].add(item, len(outputs), dtype.itemsize)
                outputs.append(Output((key,), offsets.axes, dtype))
            for number, placement, path in self._stored_under(stored, key):
                field, dtype, offsets = placement.field, placement.field.dtype, self._offsets(path)
                if key == "reward" and self._is_summed and not offsets.steps:
                    dtype = dtype if dtype.kind == "f" else np.dtype("float64")
                    gathers[offsets].add(
                        (items.RETURN, number), len(outputs), dtype.itemsize * math.prod(field.shape)
                    )
                elif placement.geometry.encoding:
                    gathers[offsets].encoded.setdefault(number, {})[key == "next_obs"] = len(outputs)
                else:
                    kind = _kind(placement, key)
                    is_second = kind == items.STACKED and key == "next_obs"
                    gathers[offsets].add((kind, number), len(outputs), field.size, is_second)
                outputs.append(
                    Output(path, offsets.axes + field.shape, dtype, _decode if field.is_text else None)
                )
        for path, convert in self._infos.items():
            gathers[_Offsets()].add((items.EPISODE, len(outputs)), len(outputs), 8)
            outputs.append(Output(path, (), np.dtype("int64"), convert))
        for name, offsets in self._windowed.values():
            gathers[offsets].masks.append(len(outputs))
            outputs.append(Output(("valid", name), offsets.axes, np.dtype(bool)))
        plain = gathers.pop(_Offsets(), _Gather())
        windows = [
            Window(np.array(steps, np.int64), of_outcome, own.table(), own.size, own.encoded, own.masks)
            for (steps, of_outcome), own in gathers.items()
        ]
        table = plain.table()
        # All at once, so that Ctrl-C leaves no half of a plan.
        self.outputs, self.windows, self.encoded = outputs, windows, plain.encoded
        self.items, self.item_bytes, self.layout = table, plain.size, stored

    def _stored_under(self, stored: Layout, key: str) -> Iterator[tuple[int, Placement, FieldPath]]:
        """The chosen fields below a key of the batch, each with its number and its path there."""
        for number, placement in enumerate(stored.placements):
            path = (key, *placement.field.path[1:])
            if placement.field.group == key.removeprefix("next_") and path in self._chosen:
                yield number, placement, path

    def _shapes(self, rows: tuple[int, ...]) -> list[tuple[tuple[int, ...], np.dtype]]:
        """Each output's shape and dtype. They are kept, since the next batch mostly has this size."""
        if rows != self._shapes_for:
            self._shapes_for = None
            self._known_shapes = [
                (rows[:1] if position == self.weight else rows + output.shape, output.dtype)
                for position, output in enumerate(self.outputs)
            ]
            is_large = self.row_bytes * math.prod(rows) >= LEAST_BATCH_BYTES
            self._makers = list(starmap(self._memory.maker, self._known_shapes)) if is_large else None
            self._shapes_for = rows
        return self._known_shapes

    def arrays(self, rows: tuple[int, ...], out: Batch | None) -> tuple[np.ndarray, ...]:
        """The memory for kernels to fill: fresh, or the caller's once it is checked."""
        shapes = self._shapes(rows)
        if out is None:
            return tuple(map(operator.call, self._makers) if self._makers else starmap(np.empty, shapes))
        arrays = []
        for output, (shape, dtype) in zip(self.outputs, shapes, strict=True):
            if output.convert:
                empty = output.convert(np.empty((0, *output.shape), dtype))
                _checked(out, output, rows + empty.shape[1:], empty.dtype)
            arrays.append(np.empty(shape, dtype) if output.convert else _checked(out, output, shape, dtype))
        if len({id(array) for array in arrays}) < len(arrays):
            raise SchemaError("out holds the same array under two keys")
        return tuple(arrays)

    def batch(self, arrays: tuple[np.ndarray, ...], out: Batch | None) -> Batch:
        """Nests filled arrays as the caller gets them, with their text and infos."""
        if self._is_flat:
            return dict(zip(self._keys, arrays)) if out is None else out  # noqa: B905 - strict= is slow
        values = [own.convert(a) if own.convert else a for own, a in zip(self.outputs, arrays, strict=True)]
        if out is None:
            return {key: self._nest(self._spaces.get(key), (key,), values) for key in self._keys}
        for output, value in zip(self.outputs, values, strict=True):
            if output.convert:  # checked again, since a new info may have widened its dtype
                _checked(out, output, value.shape, value.dtype)[...] = value
        return out

    def leading(self, out: Batch, size: int, count: int) -> Batch:
        """The first `count` rows of a caller's batch of `size`."""
        self.arrays((size,), out)
        values = [look_up(out, output.path)[:count] for output in self.outputs]
        return {key: self._nest(self._spaces.get(key), (key,), values) for key in self._keys}

    def _nest(self, space: Description | None, path: FieldPath, values: list[np.ndarray]) -> Any:
        if space is None or "members" not in space:
            return values[self._positions[path]]
        members = {
            key: self._nest(member, (*path, key), values)
            for key, member in space["members"]
            if (*path, key) in self._chosen
        }
        return members if space["type"] == "Dict" else tuple(members.get(key) for key, _ in space["members"])


def _kind(placement: Placement, key: str) -> int:
    geometry = placement.geometry
    if not geometry.framed:
        return items.OF_OUTCOME if key == "reward" else items.OF_ORIGIN
    if geometry.stack > 1 or geometry.codec != "none":
        return items.STACKED
    return items.NEXT_REFERENCED if key == "next_obs" else items.REFERENCED


def _paths(space: Description | None, path: FieldPath) -> Iterator[FieldPath]:
    yield path
    for key, member in space.get("members", ()) if space else ():
        yield from _paths(member, (*path, key))


def _overlaps(path: FieldPath, others: Iterable[FieldPath]) -> bool:
    return any(path[: len(other)] == other or other[: len(path)] == path for other in others)


def _of_info(field: Any) -> FieldPath | None:
    """The path of a field such as "info/task". The key may hold slashes."""
    path = tuple(field.split("/", 1)) if isinstance(field, str) else field
    if not isinstance(path, tuple) or not path or path[0] not in _OF_INFOS:
        return None
    if len(path) != 2 or not isinstance(path[1], str):
        raise SchemaError(f"name one key of the episodes' infos, as '{path[0]}/task', not {field!r}")
    return path


def _find(field: Any, known: list[FieldPath]) -> FieldPath:
    if isinstance(field, tuple):
        found = [path for path in known if path == field]
    else:
        found = [path for path in known if "/".join(map(str, path)) == field]
    if len(found) > 1:
        raise SchemaError(f"the field {field!r} is ambiguous; give it as one of the tuples {found}")
    if not found:
        names = ", ".join("/".join(map(str, path)) for path in known)
        raise SchemaError(f"there is no field {field!r} here; there are {names:.400}")
    return found[0]


def _checked(out: Batch, output: Output, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    try:
        array = look_up(out, output.path)
    except (LookupError, TypeError):
        raise SchemaError(f"out has no {output.name}") from None
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        given = (
            f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        )
        raise SchemaError(f"out's {output.name} must be an array of {dtype} with shape {shape}, not {given}")
    if not ((flags := array.flags).c_contiguous and flags.writeable):
        raise SchemaError(f"out's {output.name} must be C-contiguous and writable")
    return array


def _decode(encoded: np.ndarray) -> np.ndarray:
    texts = np.empty(encoded.shape[:-1], object)
    for index in np.ndindex(texts.shape):
        data = encoded[index].tobytes()
        # Padding reads as zeros. Real text never does: even four bytes a character cannot all be zero.
        texts[index] = data.rstrip(TEXT_FILL).decode("utf-8", "surrogatepass") if any(data) else ""
    return texts
