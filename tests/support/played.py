"""Stores with every kind of episode, and a slow, obvious reading of them, for `copy` and `export`."""

import numpy as np
from gymnasium import spaces

import mmreplay
from mmreplay.schema import trees

NUMBER = spaces.Box(-(2**62), 2**62, (), np.int64)
NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-1, 1, (2, 3), np.float64), spaces.Discrete(5, start=-2)]),
    eye=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    keys=spaces.MultiBinary(3),
    order=spaces.Text(6),
)
FIELDS = ("obs", "next_obs", "terminated", "truncated", "is_last", "has_next_obs", "t")


def play(buffer, steps, seed=0, streams=3, has_finals=False):
    """Adds interleaved episodes that are terminated, truncated, ended without a flag, cut or left open.

    With `has_finals`, only terminated steps may lack their `next_obs`.
    """
    rng, extras = np.random.default_rng(seed), spaces.Dict(buffer.extras)
    observations, actions = buffer.observation_space, buffer.action_space
    for space in (observations, actions, extras):
        space.seed(seed)
    current = {}
    for _ in range(steps):
        stream, ending = int(rng.integers(streams)), rng.integers(30)
        obs = current.pop(stream) if stream in current else observations.sample()
        next_obs = observations.sample()
        action, reward = actions.sample(), rng.integers(-3, 4)
        is_unknown = rng.random() < (0.3 if ending < 4 else 0.02) and not (has_finals and ending)
        step = buffer.add(
            obs,
            action,
            reward,
            None if is_unknown else next_obs,
            ending == 0,
            ending == 1,
            is_last=ending < 3,
            extras=extras.sample() or None,
            stream=stream,
            priority=rng.random() * 5,
        )
        if ending == 3:
            buffer.end_episode(stream)
        if ending > 3:
            current[stream] = next_obs
        if rng.random() < 0.1:
            buffer.set_episode_info(int(buffer.get(step, fields=("episode",))["episode"]), {"seed": step})
    buffer.flush()
    return buffer.path


def episodes(path):
    """Each episode's arrays by name, its info and its ending."""
    with mmreplay.open(path) as buffer:
        found = []
        for episode, ending in zip(buffer.episodes, buffer.episodes.table()["ending"], strict=True):
            batch = buffer.get(episode.ids) | buffer.get(episode.ids, fields=FIELDS)
            del batch["is_cut"]  # the ending says that
            batch["id"], batch["priority"] = None, buffer.priorities(episode.ids)
            found.append((named(batch), episode.info, str(ending)))
        return found


def named(nest):
    return {trees.name(path): np.asarray(values) for path, values in trees.items(nest)}


def joined(path):
    """All episodes' arrays end to end, with `episode` counting from 0."""
    parts = [{"episode": np.full(len(e["t"]), n), **e} for n, (e, _, _) in enumerate(episodes(path))]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0] if key != "priority"}


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for key, values in wanted.items():
        assert found[key].shape == values.shape, key
        assert found[key].dtype == values.dtype or values.dtype.kind in "OU", key
        np.testing.assert_array_equal(found[key], values, key)
