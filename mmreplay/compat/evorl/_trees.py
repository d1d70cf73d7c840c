"""Pytrees, with or without JAX. Unlike JAX's, these also look inside unregistered dataclasses and dicts."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmreplay.compat._leaves import Keys, name_of


@functools.cache
def find_jax() -> Any:
    try:
        import jax.experimental
    except ImportError:
        return None
    return jax


class Node(NamedTuple):
    """The structure of a container. That of a leaf is None."""

    kind: Any  # a type, or JAX's description of a registered node
    names: tuple[Any, ...]
    children: tuple["Node | None", ...]
    factory: Any = None  # of a defaultdict


def flatten(tree: Any, leaves: list[Any]) -> Node | None:
    """Appends to `leaves`, and returns the structure."""
    kind = type(tree)
    if tree is None:
        return Node(kind, (), ())
    if hasattr(kind, "__array__") and not isinstance(tree, Mapping) and not dataclasses.is_dataclass(kind):
        leaves.append(tree)
        return None
    jax = find_jax()
    is_plain = kind in (dict, OrderedDict, defaultdict, list, tuple) or hasattr(kind, "_fields")
    if jax and not is_plain and not jax.tree_util.all_leaves([tree]):
        children, kind = jax.tree_util.tree_flatten(tree, is_leaf=lambda node: node is not tree)
        names = _registered_names(tree, children)
    elif (members := _members(tree)) is not None:
        names, children = tuple(members), members.values()
    else:
        leaves.append(tree)
        return None
    factory = tree.default_factory if kind is defaultdict else None
    return Node(kind, names, tuple(flatten(child, leaves) for child in children), factory)


def _members(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return {key: tree[key] for key in (tree if isinstance(tree, OrderedDict) else sorted(tree, key=str))}
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def _registered_names(tree: Any, children: list[Any]) -> tuple[Any, ...]:
    """EvoRL's dicts tell JAX no names, so the children are looked for among the members."""
    members, names = _members(tree) or {}, []
    for child in children:
        found = [name for name, member in members.items() if member is child and name not in names]
        if not found:
            return tuple(range(len(children)))
        names.append(found[0])
    return tuple(names)


def unflatten(node: Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind, children = node.kind, [unflatten(child, leaves) for child in node.children]
    if not isinstance(kind, type):
        return kind.unflatten(children)
    if kind is type(None):
        return None
    if issubclass(kind, tuple | list):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    members = dict(zip(node.names, children, strict=True))
    if issubclass(kind, Mapping):
        return defaultdict(node.factory, members) if kind is defaultdict else kind(members)  # type: ignore[call-arg]
    tree: Any = object.__new__(kind)  # its own constructor may check or convert a single row
    for name, child in members.items():
        object.__setattr__(tree, name, child)
    return tree


def paths(node: Node | None, keys: Keys = ()) -> Iterator[Keys]:
    if node is None:
        yield keys
        return
    for name, child in zip(node.names, node.children, strict=True):
        yield from paths(child, (*keys, name if type(name) in (str, int) else repr(name)))


def difference(spec: Node | None, given: Node | None, keys: Keys = ()) -> str | None:
    if spec is None or given is None:
        is_same = spec is given
    else:  # the names of a registered node are a guess, and JAX's description says it all
        is_same = spec.kind == given.kind and (not isinstance(spec.kind, type) or spec.names == given.names)
    if not is_same:
        return f"{name_of(keys)} is {_in_words(spec)} in the spec, not {_in_words(given)}"
    if spec is None or given is None:
        return None
    pairs = zip(spec.names, spec.children, given.children, strict=True)
    return next(filter(None, (difference(old, new, (*keys, name)) for name, old, new in pairs)), None)


def _in_words(node: Node | None) -> str:
    if node is None:
        return "an array"
    if node.kind is type(None):
        return "None"
    return f"a {getattr(node.kind, '__name__', node.kind)} of {list(node.names)}"
