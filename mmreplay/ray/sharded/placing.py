"""Starts each shard on the node where it belongs.

Beside the store `<i>` lies `<i>.json`, with the buffer's id and its number of shards. These marks are written
once every store exists. So any mark proves that a store which no node has is lost, rather than not made yet.
"""

import json
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mmreplay.buffer import opening
from mmreplay.errors import CorruptError, SchemaError, StoreExistsError
from mmreplay.ray.sharded.calls import Shards, unavailable
from mmreplay.ray.sharded.shard import Shard
from mmreplay.sampling.randomness import Randomness
from mmreplay.storage.format.manifest import METADATA, Manifest


class Found(NamedTuple):
    """What one node sees."""

    marks: set[tuple[str, int]]
    stores: dict[int, tuple[str, int]]  # what tells each from a copy
    has_unmarked_steps: bool


def start(
    root: Path, count: int, exist_ok: bool, timeout: float, spaces: tuple[Any, Any], options: dict[str, Any]
) -> tuple[list[Any], Manifest, Randomness]:
    """The actors, and the first one's manifest and random state. `spaces` and `options` go to `create`."""
    if not ray.is_initialized():
        ray.init()
    nodes, mark = _place(root, count, exist_ok)
    kind: Any = ray.remote(max_restarts=-1)(Shard)
    actors = [
        kind.options(**_pinned(node)).remote(root, number, options["flush_seconds"])
        for number, node in enumerate(nodes)
    ]
    shards = Shards(actors, max(timeout, 600.0))  # a first start compiles the kernels
    try:
        (manifest, random), *others = shards.ask("create", shards.each(spaces, options)).values()
        if any(other.layout.schema.spaces != manifest.layout.schema.spaces for other, _ in others):
            raise SchemaError(f"the shards at {root} differ in their extras; change them all in the same way")
        shards.ask("mark", shards.each(mark))
        shards.level()
    except BaseException:
        shards.kill()
        raise
    return actors, manifest, random


def _pinned(node: str) -> dict[str, Any]:
    """Ray's options. Taking no CPU lets a shard restart on a node that is full of tasks."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def look(root: Path) -> Found:
    if root.is_file() or (root / METADATA).exists():
        raise StoreExistsError(f"{root} is a file or an ordinary store, not the folder of a sharded buffer")
    marks, stores, has_unmarked_steps = set(), {}, False
    for path in root.glob("[0-9]*"):
        if path.stem.isdecimal() and path.suffix == ".json":
            try:
                mark = json.loads(path.read_bytes())
                marks.add((str(mark["buffer"]), int(mark["shards"])))
            except (LookupError, TypeError, ValueError):
                raise CorruptError(f"{path} is damaged: it is not the mark of a shard") from None
        elif path.name.isdecimal() and (path / METADATA).exists():
            stores[int(path.name)] = Manifest.read(path).store_id, path.stat().st_ino
            if not path.with_suffix(".json").exists():
                with opening.open(path) as buffer:
                    has_unmarked_steps |= buffer.total_added > 0
    return Found(marks, stores, has_unmarked_steps)


def _place(root: Path, shards: int, exist_ok: bool) -> tuple[list[str], str]:
    """The node of each shard, and the text of their marks."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    looks = {n["NodeID"]: ray.remote(look).options(**_pinned(n["NodeID"])).remote(root) for n in nodes}
    try:
        found = dict(zip(looks, ray.get(list(looks.values())), strict=True))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    # A head node without CPUs is meant to do no work.
    workers = [node["NodeID"] for node in nodes if node["Resources"].get("CPU")]
    return choose(root, shards, exist_ok, found, workers or list(found))


def choose(
    root: Path, shards: int, exist_ok: bool, found: dict[str, Found], workers: list[str]
) -> tuple[list[str], str]:
    marks = {mark for seen in found.values() for mark in seen.marks}
    numbers = {number for seen in found.values() for number in seen.stores}
    if (marks or numbers) and not exist_ok:
        raise StoreExistsError(f"{root} already holds shards; pass exist_ok=True to resume them")
    if len(marks) > 1:
        raise SchemaError(f"{root} holds shards of {len(marks)} different buffers on the cluster's nodes")
    name, stored = next(iter(marks), (uuid.uuid4().hex, max(shards, max(numbers, default=0) + 1)))
    if stored != shards:
        raise SchemaError(f"{root} does not match: shards is {stored} in the buffer, not {shards}")
    is_whole = bool(marks) or any(seen.has_unmarked_steps for seen in found.values())
    chosen: list[str] = []
    for shard in range(shards):
        homes = {node: seen.stores[shard] for node, seen in found.items() if shard in seen.stores}
        if not homes and is_whole:
            raise unavailable(shard, f"no node of the cluster has its store, {root / str(shard)}")
        if len(set(homes.values())) > 1:
            raise SchemaError(
                f"the nodes {list(homes)} have different copies of {root / str(shard)}; keep one"
            )
        candidates = [node for node in homes if node in workers] or list(homes) or workers
        chosen.append(min(candidates, key=Counter(chosen).__getitem__))
    return chosen, json.dumps({"buffer": name, "shards": shards})
