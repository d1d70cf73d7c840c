"""Arrays nested in dicts and tuples, as batches are. None stands for a part that is left out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmreplay.schema.fields import FieldPath

Batch = dict[str, Any]


def items(tree: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Each leaf with the keys and positions that lead to it. Dict and Tuple spaces count as nests too."""
    if isinstance(tree, Mapping):
        for key, member in tree.items():
            yield from items(member, (*path, key))
    elif isinstance(members := getattr(tree, "spaces", tree), tuple):
        for position, member in enumerate(members):
            yield from items(member, (*path, position))
    elif tree is not None:
        yield path, tree


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in items(tree)]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """The same nest of `function(leaf, *the others' leaves)`."""
    if isinstance(tree, Mapping):
        return {key: map(function, member, *(other[key] for other in others)) for key, member in tree.items()}
    if isinstance(members := getattr(tree, "spaces", tree), tuple):
        return tuple(
            map(function, member, *(other[i] for other in others)) for i, member in enumerate(members)
        )
    return None if tree is None else function(tree, *others)


def take(tree: Any, index: Any) -> Any:
    """The same nest of `leaf[index]`."""
    return map(lambda array: array[index], tree)


def nested(pairs: Iterable[tuple[Sequence[Any], Any]]) -> dict[Any, Any]:
    """Dicts within dicts, with each leaf at its path."""
    nest: dict[Any, Any] = {}
    for (*parents, last), leaf in pairs:
        level = nest
        for key in parents:
            level = level.setdefault(key, {})
        level[last] = leaf
    return nest


def name(path: FieldPath) -> str:
    return "/".join(str(key) for key in path)


def look_up(batch: Any, path: FieldPath) -> Any:
    for key in path:
        if type(batch) is not dict and not isinstance(batch, Mapping | tuple | list):  # the first is quicker
            raise KeyError(key)
        batch = batch[key]  # type: ignore[index]
    return batch
