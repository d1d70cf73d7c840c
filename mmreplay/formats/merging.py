"""Makes the steps of several stores fit one, so that each keeps its meaning."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Text

from mmreplay.errors import SchemaError
from mmreplay.formats.columns import filled
from mmreplay.formats.reading import as_space, option, text_space
from mmreplay.formats.stored import Stored
from mmreplay.layout.codecs import KEPT, is_encoding
from mmreplay.media.decoding import decoded
from mmreplay.media.groups import holds_frames
from mmreplay.schema import spaces, trees
from mmreplay.schema.fields import GROUPS, FieldPath
from mmreplay.schema.trees import Batch, look_up

_Leaves = dict[FieldPath, Any]
_BY_FIELD = {"names": "numbers would get the wrong names", "depth": "codes would mean the wrong distances"}


class Merge:
    """The `spaces` and `info` of the merged store, and `notes` on how it differs from its sources."""

    def __init__(self, stores: list[Stored]) -> None:
        self.notes: list[str] = []
        self._stores = stores
        nests = [{group: stored.spaces.get(group) for group in GROUPS} for stored in stores]
        self._texts = [self._texts_in_infos(stored) for stored in stores]
        for nest, texts in zip(nests, self._texts, strict=True):
            added = {
                key: text_space(max(map(len, each), default=0), set().union(*each))
                for key, each in texts.items()
            }
            nest["extras"] = {**(nest["extras"] or {}), **added} or None
        self.spaces = self._common_spaces(nests)
        self.info: dict[str, Any] = {}
        for stored in stores:
            self.info |= {key: value for key, value in stored.store_info.items() if key not in self.info}
        self._task_fields = [path for path, space in trees.items(self.spaces) if _names_tasks(path, space)]
        self._task_numbers = self._merge_tasks()
        settled = {*self._merge_labels(), *(["tasks"] if self._task_numbers else [])}
        differing = {
            key
            for stored in stores
            for key, value in stored.store_info.items()
            if key not in settled and repr(value) != repr(self.info[key])
        }
        if differing:
            self.notes.append(
                f"the sources' info differs in {', '.join(sorted(differing))}; the earliest is kept"
            )

    def _merge_labels(self) -> Iterator[str]:
        """Keeps `fps`, `names` and `depth` true of every step, and yields the keys that it has settled."""
        infos = [stored.store_info for stored in self._stores]
        rates = [info.get("fps") for info in infos]
        if not self._is_shared("info['fps']", rates, "steps would get the wrong rate"):
            del self.info["fps"]
        yield "fps"
        for key, harm in _BY_FIELD.items():
            tables: list[Any] = [info[key] if isinstance(info.get(key), dict) else {} for info in infos]
            if any(tables):
                self.info[key] = {}
                for name in {name: None for table in tables for name in table}:
                    given = [table.get(name) for table in tables]
                    # Depth codes are no use without their scale, and a source that has none holds no codes.
                    if self._is_shared(f"info[{key!r}][{name!r}]", given, harm, name, key == "depth"):
                        self.info[key][name] = given[0]
                yield key

    def _is_shared(
        self, label: str, given: list[Any], harm: str, field: str = "", is_vital: bool = False
    ) -> bool:
        """Whether all sources have a label alike. It notes one that some lack, and raises if they differ."""
        (path, first), *others = [
            (stored.buffer.path, value)
            for stored, value in zip(self._stores, given, strict=True)
            if value is not None or is_vital
        ] or [("", None)]
        for other, value in others:
            if value != first:
                groups = {trees.name(each): each[0] for each, _ in trees.items(self.spaces)}
                can_drop = groups.pop(field, None) and "obs" in groups.values()
                drop = f"{option('drop', shlex.quote(field))} leaves the field out, or " if can_drop else ""
                raise SchemaError(
                    f"{path} and {other} cannot be merged: {label} is {first!r:.300} in the first and "
                    f"{value!r:.300} in the second, so {harm}. If both mean the same, open one with mode "
                    f'"a" and set its {label} to the other\'s. Otherwise {drop}`torch.Dataset([...])` and '
                    "`offline.mix` draw from the stores as they are"
                )
        if first is not None and None in given:
            self.notes.append(f"left out {label}, since not all sources state it")
            return False
        return True

    def codecs(self) -> dict[str, str]:
        """The first store's. Where encodings differ, each store's frames stay as they are."""
        table = {"": self._stores[0].engine.manifest.compression}
        for path, _ in trees.items(self.spaces):
            own = [stored.codec(path) for stored in self._stores]
            if codec := KEPT if len(set(own)) > 1 and any(map(is_encoding, own)) else own[0]:
                table[trees.name(path)] = codec
        return table

    def _texts_in_infos(self, stored: Stored) -> dict[str, list[str]]:
        """Each episode's text, for the extras that only other stores have.

        An import puts a text in the episodes' infos if it happens to change within none of them.
        """
        keys = {
            key
            for other in self._stores
            for key, space in other.spaces.get("extras", {}).items()
            if isinstance(space, Text) and key not in stored.spaces.get("extras", {})
        }
        if not keys or "imported" not in stored.store_info:
            return {}
        infos = [stored.episode_info(row) for row in range(len(stored.table["id"]))]
        texts = {key: [isinstance(info, dict) and info.get(key) for info in infos] for key in sorted(keys)}
        return {key: each for key, each in texts.items() if all(isinstance(text, str) for text in each)}  # type: ignore[misc]

    def _common_spaces(self, nests: list[Batch]) -> Batch:
        leaves, widened = [dict(trees.items(nest)) for nest in nests], _Leaves()
        for path in leaves[0]:
            given = [each.get(path) for each in leaves]
            if (wide := _widened(self._stores, path, given)) is not None:
                described = [spaces.describe(each, "") for each in (wide, *given)]
                if any(each != described[0] for each in described):
                    widened[path] = wide
                    self.notes.append(f"widened {trees.name(path)}, whose space an import had only inferred")
        nests = [{g: as_space(each) for g, each in filled(nest, widened).items()} for nest in nests]
        for stored, nest in zip(self._stores, nests, strict=True):
            for group in GROUPS:
                first, own = (
                    None if n[group] is None else spaces.describe(n[group], group) for n in (nests[0], nest)
                )
                if difference := spaces.difference(first, own, group):
                    paths = f"{self._stores[0].buffer.path} and {stored.buffer.path}"
                    difference = difference.replace(" in the store,", " in the first,")
                    raise SchemaError(f"{paths} cannot be merged: {difference}{_advice(nests)}")
        self._widened = widened
        return nests[0]

    def _merge_tasks(self) -> list[dict[int, int]]:
        """For each store, the new number of each of its tasks. The first store's stay as they are."""
        given = [stored.store_info.get("tasks", {}) for stored in self._stores]
        if not self._task_fields or all(table == given[0] for table in given):
            return []
        tables = list(map(_by_number, given))
        merged, by_text, numbers, free = dict[str, Any](), dict[str, int](), list[dict[int, int]](), 0
        for stored, table in zip(self._stores, tables, strict=True):
            # A number that its own table lacks must not come to name another store's task.
            used = set(map(int, table))
            for _, batch in stored.batches(self._task_fields):
                used.update(*(np.unique(look_up(batch, path)).tolist() for path in self._task_fields))
            own = {}
            for old in sorted(used):
                text = repr(table[str(old)]) if str(old) in table else None
                own[old] = new = old if not numbers or old < 0 else by_text.get(text or "", free)
                free = max(free, new + 1)
                if text is not None:
                    merged[str(new)] = table[str(old)]
                    by_text.setdefault(text, new)
            numbers.append(own)
        for path in self._task_fields:
            space = look_up(self.spaces, path)
            if free - 1 > (space.start + space.n - 1 if isinstance(space, Discrete) else space.high.min()):
                raise SchemaError(f"the sources' {free:,} tasks do not fit the space of {trees.name(path)}")
        is_list = isinstance(given[0], list)
        self.info["tasks"] = [merged.get(str(number)) for number in range(free)] if is_list else merged
        if any(old != new for own in numbers for old, new in own.items()):
            names = ", ".join(map(trees.name, self._task_fields))
            self.notes.append(f"renumbered {names}, to index the merged info['tasks']")
        return numbers

    def translation(self, source: int, stored: Stored) -> Callable[[Batch], Batch]:
        """For the batches of `stored`, which has some episodes of that source."""
        texts = {key: np.array(each, object) for key, each in self._texts[source].items()}
        numbers = self._task_numbers[source] if self._task_numbers else {}
        olds, news = np.array(list(numbers), np.int64), np.array(list(numbers.values()), np.int64)

        def translate(batch: Batch) -> Batch:
            for key, each in texts.items():
                batch.setdefault("extras", {})[key] = each[stored.runs["row"][batch["episode"]]]
            changed = {}
            for path, values in trees.items(batch):
                field = ("obs", *path[1:]) if path[0] == "next_obs" else path
                if numbers and field in self._task_fields:
                    # An unknown next_obs holds a zero, which need not be a task.
                    changed[path] = news[np.searchsorted(olds, values).clip(0, len(olds) - 1)]
                elif isinstance(space := self._widened.get(field), Box):
                    if holds_frames(values):
                        own = look_up(stored.spaces, field)
                        values = decoded(values, own.shape, own.dtype)
                    changed[path] = _exactly(
                        values, space.dtype, f"{trees.name(path)} of {stored.buffer.path}"
                    )
            return filled(batch, changed)

        return translate


def _advice(nests: list[Batch]) -> str:
    """Names the fields that differ, if the stores could do without them."""
    described = [{path: spaces.describe(space, "") for path, space in trees.items(nest)} for nest in nests]
    paths = {path: None for each in described for path in each}
    odd = [path for path in paths if any(each.get(path) != described[0].get(path) for each in described)]
    if not odd or all(path in odd for path in paths if path[0] == "obs"):
        return ""
    names = " --drop ".join(shlex.quote(trees.name(path)) for path in odd)
    return f"; {option('drop', names)} leaves out what differs"


def _names_tasks(path: FieldPath, space: Any) -> bool:
    """Whether a field indexes `info["tasks"]`, as LeRobot's `task_index` and GR00T's annotations do."""
    is_named = path[-1] == "task_index" or str(path[-1]).startswith("annotation.")
    return is_named and isinstance(space, Box | Discrete) and np.issubdtype(space.dtype, np.integer)


def _by_number(tasks: Any) -> dict[str, Any]:
    if isinstance(tasks, list):
        return {str(number): task for number, task in enumerate(tasks)}
    if isinstance(tasks, dict) and all(map(str.isdecimal, tasks)):
        return tasks
    raise SchemaError(
        "the sources differ in info['tasks'], and their steps can be renumbered only if that is a list, "
        "or a dict whose keys are the tasks' numbers"
    )


def _widened(stores: list[Stored], path: FieldPath, given: list[Any]) -> Any:
    """A space that holds a field of all the stores, or None if they declare what it is."""
    inferred = [
        space for stored, space in zip(stores, given, strict=True) if _is_inferred(stored, path, space)
    ]
    declared = [space for space in given if not any(space is other for other in inferred)]
    if not inferred or any(space != declared[0] for space in declared):
        return None
    if all(isinstance(space, Text) for space in given):
        characters = set[str]().union(*(space.character_set for space in given))
        return text_space(max(space.max_length for space in given), characters)
    if all(isinstance(space, Discrete) and space.start == 0 for space in given):
        widest = max([*declared, *inferred], key=lambda space: space.n)
        return widest if not declared or widest is declared[0] else None
    if declared or not all(isinstance(space, Box) and space.shape == given[0].shape for space in given):
        return None
    # Bytes beside floats may be pixels on two scales. Only a CSV file leaves the kind of number open.
    kinds = {
        space.dtype.kind
        for stored, space in zip(stores, given, strict=True)
        if stored.store_info["imported"].get("format") != "csv"
    }
    dtype = np.result_type(*(space.dtype for space in given))
    return spaces.unbounded(given[0].shape, dtype) if kinds <= {dtype.kind} else None


def _is_inferred(stored: Stored, path: FieldPath, space: Any) -> bool:
    """A store does not record this, but imports and `write_dataset` give such spaces a telling form."""
    info = stored.store_info
    minari, key = info.get("minari"), {"obs": "observation_space", "action": "action_space"}.get(str(path[0]))
    if isinstance(minari, dict) and minari.get(key):
        return False
    if isinstance(space, Text):
        return space.min_length == 0
    is_imported = isinstance(info.get("imported"), dict)
    if isinstance(space, Discrete):  # d3rlpy's files say that actions are discrete, but not how many exist
        return is_imported and "d3rlpy" in info and path == ("action",)
    return is_imported and isinstance(space, Box) and space == spaces.unbounded(space.shape, space.dtype)


def _exactly(values: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    cast = values.astype(dtype, copy=False)
    if values.dtype.kind in "iu" and cast.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            rounded = values[cast.astype(values.dtype) != values]
        if len(rounded):
            raise SchemaError(f"{name} holds {rounded[0]}, which would be rounded among the others' floats")
    return cast
