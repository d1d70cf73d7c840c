"""Arrays nested in dicts and tuples, as batches are. None stands for a part that is left out."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmreplay.schema import FieldPath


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


def name(path: FieldPath) -> str:
    return "/".join(str(key) for key in path)
