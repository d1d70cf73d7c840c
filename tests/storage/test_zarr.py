"""Stock zarr-python and tensorstore read a closed store, in a process without mmreplay."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple
from model import Model, assert_same, play

import mmreplay

# Reads every array with both libraries, and saves each store's arrays and live ranges as one .npz.
READER = """
import sys
sys.modules["mmreplay"] = None  # Any import of it now fails.

from pathlib import Path
import numpy as np, tensorstore, zarr

for store in Path(sys.argv[1]).iterdir():
    root = zarr.open_group(store, mode="r")
    (partition,) = root.attrs["mmreplay"]["partitions"]
    field = root.attrs["mmreplay"]["fields"][0]
    list(root.members(max_depth=None))  # This warns of any file that is no part of the hierarchy.
    found = {"geometry": [field["stack"], field["lease"]]}
    for name, array in root[partition].members(max_depth=None):
        if isinstance(array, zarr.Array):
            spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / partition / name)}}
            ours, theirs = array[...], tensorstore.open(spec, read=True).result().read().result()
            assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
            found[name] = ours
            found[name + ":live"] = [array.attrs["first"], array.attrs["end"]]
    folders = {file.parent.name for file in (store / partition).rglob("c.*")}
    assert folders <= set(found), f"{store}: {folders - set(found)} are no Zarr arrays"
    np.savez(Path(sys.argv[2], store.name), **found)
"""

CODECS = ["lz4", "zstd", "none"]
HISTORIES = ["fresh", "evicted", "resumed", "compacted"]
FRAMES = Box(0, 255, (4, 16, 16), np.uint8)
NESTED = Dict({"a/b": Text(3), "zarr.json": Tuple((MultiBinary(2), Box(0, 1, (16, 16), np.float16)))})


def record(path, space, compression="auto", history="fresh", steps=45, frames=(4, 0), **options):
    capacity = None if history == "fresh" else 22
    model = Model(capacity)
    options |= {"capacity": capacity, "compression": "lz4" if history == "compacted" else compression}
    for seed in range(2 if history == "resumed" else 1):
        with mmreplay.create(path, space, Discrete(4), exist_ok=True, **options) as buffer:
            play(buffer, model, steps, streams=2, frames=frames, seed=seed, irregular=0.05)
        model.reopen()
    if history == "compacted":
        mmreplay.compact(path, compression)
    return model


@pytest.fixture(scope="module")
def stores(tmp_path_factory, atari_play):
    """Maps a name to the twin of a store, and to what the stock readers found in that store."""
    folder, dumps = tmp_path_factory.mktemp("stores"), tmp_path_factory.mktemp("dumps")
    models = {"atari": Model(), "noise": Model(), "empty": record(folder / "empty", FRAMES, steps=0)}

    observation_space, action_space, steps = atari_play
    with mmreplay.create(folder / "atari", observation_space, action_space) as buffer:
        for step in steps:
            assert buffer.add(*step) == models["atari"].add(*step)

    with mmreplay.create(folder / "noise", FRAMES, Discrete(4)) as buffer:
        frames = np.random.default_rng(0).integers(0, 256, (44, 16, 16), np.uint8)
        for t in range(40):
            step = (frames[t : t + 4], np.int64(1), np.float32(t), frames[t + 1 : t + 5], False, False)
            assert buffer.add(*step) == models["noise"].add(*step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmreplay.layout.planning.MAX_ROWS", 8)
        patch.setattr("mmreplay.layout.planning.BLOCK_FRAMES", 2)
        for codec, history in itertools.product(CODECS, HISTORIES):
            models[f"{codec}-{history}"] = record(folder / f"{codec}-{history}", FRAMES, codec, history)
        models["vector"] = record(folder / "vector", Box(0, 1, (3,), np.float64), history="evicted")
        models["nested"] = record(folder / "nested", NESTED, frames=None, extras={"view": FRAMES})

    command = [sys.executable, "-W", "error::UserWarning", "-c", READER, folder, dumps]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    found = {}
    for name, model in models.items():
        with np.load(dumps / f"{name}.npz") as arrays:
            found[name] = model, dict(arrays)
    return found


def live(arrays, name):
    return arrays[name][slice(*arrays[f"{name}:live"])]


STACKED = ["atari", "noise", *map("-".join, itertools.product(CODECS, HISTORIES))]


@pytest.mark.parametrize("name", [*STACKED, "vector", "nested"])
def test_columns_are_indexed_by_step(stores, name):
    model, arrays = stores[name]
    expected = model.get(model.ids())
    for column in ("action", "reward"):
        assert_same(live(arrays, column), expected[column], column)
    word, _, t, episode = live(arrays, "steps")[:, :4].T.astype(np.int64)
    found = {"stream": word >> 8, "t": t, "episode": episode}
    for bit, flag in enumerate(("terminated", "truncated", "is_last", "has_next_obs")):
        found[flag] = word >> bit & 1 == 1
    assert_same(found, {key: expected[key] for key in found})


@pytest.mark.parametrize("name", [*STACKED, "vector"])
def test_observations_can_be_put_together_from_their_frames(stores, name):
    model, arrays = stores[name]
    depth, lease = arrays["geometry"]

    def observation(row):
        rows = [row]
        while len(rows) < depth:
            rows.append(rows[-1] - 1 if rows[-1] % lease else arrays["obs-link"][rows[-1] // lease])
        first, end = arrays["obs:live"]
        assert first <= min(rows) and max(rows) < end
        return arrays["obs"][rows[::-1]] if depth > 1 else arrays["obs"][row]

    for id, (newest, _, advance) in zip(model.ids(), live(arrays, "steps")[:, 5:8].tolist(), strict=True):
        assert_same(observation(newest), model.steps[id].obs, f"obs {id}")
        if model.steps[id].next_obs is not None:
            assert_same(observation(newest + advance), model.steps[id].next_obs, f"next_obs {id}")


def test_an_empty_store_has_arrays_without_rows(stores):
    _, arrays = stores["empty"]
    assert (arrays["reward"].shape, arrays["obs"].shape) == ((0,), (0, 16, 16))
