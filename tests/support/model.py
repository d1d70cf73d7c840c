"""The slow, obvious twin of the whole buffer, and random play to feed both.

The twin keeps every step ever added in a list and answers each question by looking through it.
It shares no code with mmreplay.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

DERIVED = ("episode", "stream", "t", "is_first")


def map_leaves(function, *trees):
    first = trees[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *members) for members in zip(*trees, strict=True))
    return function(*trees)


def zeros_like(tree):
    return map_leaves(lambda leaf: "" if isinstance(leaf, str) else np.zeros_like(leaf), tree)


def overlaid(old, new):
    """The old tree, with the members that the new one has in place of its own."""
    if isinstance(new, dict):
        return old | {key: overlaid(old[key], member) for key, member in new.items()}
    return new


def stack(rows):
    """Turns a list of like trees into one tree of arrays."""
    return map_leaves(
        lambda *leaves: np.array(leaves, object) if isinstance(leaves[0], str) else np.stack(leaves), *rows
    )


def bits(tree):
    """A form of the tree in which NaN equals itself and 0.0 differs from -0.0."""
    return map_leaves(lambda leaf: leaf if isinstance(leaf, str) else np.asarray(leaf).tobytes(), tree)


def assert_same(actual, expected, where="batch"):
    """Requires the same nesting, dtypes, shapes and bits."""
    if expected is None:
        assert actual is None, where
    elif isinstance(expected, dict):
        assert type(actual) is dict, where
        assert set(actual) == set(expected), f"{where}: keys {sorted(actual)}, not {sorted(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple):
        assert type(actual) is tuple and len(actual) == len(expected), where
        for index, member in enumerate(expected):
            assert_same(actual[index], member, f"{where}[{index}]")
    else:
        assert isinstance(actual, np.ndarray), f"{where} is a {type(actual)}"
        assert actual.dtype == expected.dtype, f"{where} is {actual.dtype}, not {expected.dtype}"
        assert actual.shape == expected.shape, f"{where} has shape {actual.shape}, not {expected.shape}"
        if expected.dtype == object:
            same = actual.tolist() == expected.tolist()
        else:
            same = actual.tobytes() == expected.tobytes()
        assert same, f"{where} is\n{actual}\nnot\n{expected}"


@dataclass(eq=False)
class Episode:
    id: int
    stream: int
    steps: list = field(default_factory=list, repr=False)
    ending: str = "open"
    info: dict = field(default_factory=dict)


@dataclass(eq=False)
class Step:
    id: int
    episode: Episode
    t: int
    obs: object
    action: object
    reward: object
    next_obs: object  # None where unknown
    terminated: bool
    truncated: bool
    is_last: bool
    extras: object
    priority: float
    is_deleted: bool = False

    @property
    def place(self):
        """Its index in its episode, which is less than `t` if earlier steps were deleted."""
        return self.t - self.episode.steps[0].t

    def row(self):
        row = {
            "obs": self.obs,
            "action": self.action,
            "reward": self.reward,
            "next_obs": zeros_like(self.obs) if self.next_obs is None else self.next_obs,
            "terminated": np.bool_(self.terminated),
            "truncated": np.bool_(self.truncated),
            "extras": self.extras,
            "id": np.int64(self.id),
            "episode": np.int64(self.episode.id),
            "stream": np.int64(self.episode.stream),
            "t": np.int64(self.t),
            "is_first": np.bool_(self.t == 0),
            "has_next_obs": np.bool_(self.next_obs is not None),
            "is_last": np.bool_(self.is_last),
        }
        return {key: value for key, value in row.items() if value is not None}

    @property
    def has_outcome(self):
        return self.next_obs is not None or self.terminated


class Model:
    def __init__(self, capacity=None, alpha=0.6):
        self.capacity = capacity
        self.alpha = alpha
        self.steps = []
        self.first = 0
        self.all_episodes = []
        self.largest_priority = 1.0
        self.reopened = False
        self.default_extras = {}  # the zeros of those that were added later

    def add(
        self,
        obs,
        action,
        reward,
        next_obs,
        terminated,
        truncated,
        *,
        extras=None,
        stream=0,
        priority=None,
        is_last=None,
    ):
        self._start_writing()
        episode = self._open_episode(stream)
        if episode is not None:
            promised = episode.steps[-1].next_obs
            if promised is not None and bits(promised) != bits(obs):
                episode.ending = "cut"
                episode = None
        if episode is None:
            episode = self._new_episode(stream)
        if is_last is None:
            is_last = terminated or truncated
        if is_last:
            episode.ending = "terminated" if terminated else "truncated"
        if priority is None:
            priority = self.largest_priority
        self.largest_priority = max(self.largest_priority, priority)
        extras = self.default_extras | (extras or {}) or None
        values = (obs, action, reward, next_obs, terminated, truncated, is_last, extras, priority)
        step = Step(len(self.steps), episode, episode.steps[-1].t + 1 if episode.steps else 0, *values)
        self.steps.append(step)
        episode.steps.append(step)
        if self.capacity is not None:
            self.trim(len(self.steps) - self.capacity)
        return step.id

    def _new_episode(self, stream):
        self.all_episodes.append(Episode(len(self.all_episodes), stream))
        return self.all_episodes[-1]

    def update(self, ids, rows):
        """`rows` has a tree of new values for each id."""
        live = self.ids()
        for id, row in zip(ids, rows, strict=True):
            for key in row if id in live else ():
                setattr(self.steps[id], key, overlaid(getattr(self.steps[id], key), row[key]))
        return sum(id != -1 and id not in live for id in ids)

    def add_extras(self, zeros):
        self.default_extras = self.default_extras | zeros
        for step in self.steps:
            step.extras = (step.extras or {}) | zeros
        self.resume()

    def drop_extras(self, names):
        def without(extras):
            return {name: value for name, value in extras.items() if name not in names}

        self.default_extras = without(self.default_extras)
        for step in self.steps:
            step.extras = without(step.extras) or None
        self.resume()

    def delete(self, ids):
        doomed = [self.steps[id] for id in self.ids() if id in ids]
        for step in doomed:
            step.is_deleted = True
        for episode in sorted({step.episode for step in doomed}, key=lambda episode: episode.id):
            steps, ending, episode.steps, episode.ending = episode.steps, episode.ending, [], "cut"
            runs = [list(run) for _, run in itertools.groupby(steps, lambda step: step.is_deleted)]
            for run in [run for run in runs if self._is_live(run[-1])]:
                part = self._new_episode(episode.stream) if episode.steps else episode
                part.steps, part.info = run, episode.info
                part.ending = ending if run[-1] is steps[-1] else "cut"
                for step in run:
                    step.episode = part
        return len(doomed)

    def resize(self, capacity):
        if capacity != self.capacity:
            self.capacity = capacity
            self.trim(len(self.steps) - (capacity or len(self.steps)))
            self.resume()

    def resume(self):
        """In a new generation an open episode goes on from its newest step, unless that was evicted."""
        for episode in self.all_episodes:
            if episode.ending == "open" and not self._live(episode):
                episode.ending = "cut"

    def end_episode(self, stream):
        self._start_writing()
        episode = self._open_episode(stream)
        if episode is not None:
            episode.ending = "cut"

    def trim(self, before_id):
        self.first = max(self.first, before_id)

    def clear(self):
        self.trim(len(self.steps))
        self.largest_priority = 1.0
        self._cut_open_episodes()

    def reopen(self):
        self.reopened = True

    def _start_writing(self):
        if self.reopened:
            self._cut_open_episodes()
        self.reopened = False

    def _cut_open_episodes(self):
        for episode in self.all_episodes:
            if episode.ending == "open":
                episode.ending = "cut"

    def _open_episode(self, stream):
        return next((e for e in self.all_episodes if e.stream == stream and e.ending == "open"), None)

    def ids(self):
        return [step.id for step in self.steps[self.first :] if not step.is_deleted]

    def _is_live(self, step):
        return step.id >= self.first and not step.is_deleted

    def update_priorities(self, ids, priorities):
        live = self.ids()
        for id, priority in dict(zip(ids, priorities, strict=True)).items():
            if id in live:
                self.steps[id].priority = priority
                self.largest_priority = max(self.largest_priority, priority)
        return sum(id != -1 and id not in live for id in ids)

    def priorities(self, ids):
        return np.array([self.steps[id].priority for id in ids], np.float64)

    def masses(self, ids):
        return (self.priorities(ids) + 1e-6) ** self.alpha

    def weights(self, ids, beta):
        weights = self.masses(ids) ** -beta
        return weights / weights.max()

    def window(self, id, n_step):
        start = self.steps[id]
        window = []
        for step in start.episode.steps[start.place : start.place + n_step]:
            window.append(step)
            if step.terminated:
                break
        return window

    def drawable(self, n_step=1):
        return [id for id in self.ids() if self.window(id, n_step)[-1].has_outcome]

    def transition(self, id, n_step=1, gamma=None):
        window = self.window(id, n_step)
        row, last = window[0].row(), window[-1].row()
        for key in ("next_obs", "terminated", "truncated", "has_next_obs", "is_last"):
            row[key] = last[key]
        if n_step > 1 and "reward" in row:
            total = sum(gamma**k * step.reward.astype(np.float64) for k, step in enumerate(window))
            dtype = row["reward"].dtype
            row["reward"] = total.astype(dtype if dtype.kind == "f" else np.float64)
        if gamma is not None:
            row["discount"] = np.float32(0 if window[-1].terminated else gamma ** len(window))
        return row

    def get(self, ids, n_step=1, gamma=None):
        """Every key that a reader can ask for, the derived ones too."""
        return stack([self.transition(id, n_step, gamma) for id in ids])

    def shift(self, id, offset):
        step = self.steps[id]
        live = self._live(step.episode)
        place = live.index(step) + offset
        return live[min(max(place, 0), len(live) - 1)].id, 0 <= place < len(live)

    def sequence_starts(self, length, boundary="within", stride=1, layout="transitions"):
        starts = []
        for step in filter(self._is_live, self.steps):
            if step.t % stride:
                continue
            if layout == "observations" and step.t > 0 and step is self._live(step.episode)[0]:
                continue
            if boundary == "pad" or len(self._places(step, boundary, layout)) >= length:
                starts.append(step.id)
        return starts

    def sequence(self, id, length, boundary="within", layout="transitions"):
        rows = [
            episode.steps[place].row() if layout == "transitions" else self._observation_row(episode, place)
            for episode, place in self._places(self.steps[id], boundary, layout)[:length]
        ]
        rows = [row | {"valid": np.True_} for row in rows]
        padding = zeros_like(rows[0]) | dict.fromkeys(("id", "episode", "stream", "t"), np.int64(-1))
        return stack(rows + [padding] * (length - len(rows)))

    def _places(self, start, boundary, layout):
        """The (episode, place) of every row that a sequence from this step could reach."""
        episodes = [start.episode]
        if boundary == "cross":
            later = [step for step in self.steps[start.id :] if step.episode.stream == start.episode.stream]
            episodes = dict.fromkeys(step.episode for step in itertools.takewhile(self._is_live, later))
        places = []
        for episode in episodes:
            has_final_row = layout == "observations" and episode.steps[-1].has_outcome
            places += [(episode, place) for place in range(len(episode.steps) + has_final_row)]
        return places[start.place :]

    def _observation_row(self, episode, place):
        before = episode.steps[place - 1].row() if place > 0 else zeros_like(episode.steps[0].row())
        t = episode.steps[0].t + place
        if place < len(episode.steps):
            row = episode.steps[place].row()
        else:
            row = zeros_like(before) | {"obs": before["next_obs"], "id": np.int64(-1), "t": np.int64(t)}
            row |= {"episode": before["episode"], "stream": before["stream"]}
        row |= {key: before[key] for key in ("reward", "terminated", "truncated") if key in before}
        last = episode.steps[-1]
        row["is_last"] = np.bool_(episode.ending != "open" and t == last.t + last.has_outcome)
        row["has_obs"] = np.bool_(t <= last.t or last.next_obs is not None)
        return {key: row[key] for key in row if key not in ("next_obs", "has_next_obs")}

    def _live(self, episode):
        return [step for step in episode.steps if self._is_live(step)]

    def episodes(self):
        """Each episode that has live steps, with their ids."""
        found = [(episode, [step.id for step in self._live(episode)]) for episode in self.all_episodes]
        return [(episode, ids) for episode, ids in found if ids]

    def table(self):
        table = {"id": [], "length": [], "return": [], "ending": [], "complete": []}
        for episode, ids in self.episodes():
            rewards = [self.steps[id].reward for id in ids]
            table["id"].append(episode.id)
            table["length"].append(len(ids))
            table["return"].append(np.nan if rewards[0] is None else sum(map(float, rewards)))
            table["ending"].append(episode.ending)
            table["complete"].append(len(ids) == episode.steps[-1].t + 1 and episode.steps[-1].is_last)
        return table


def assert_holds_the_steps(buffer, model):
    ids = model.ids()
    assert (len(buffer), buffer.total_added) == (len(ids), len(model.steps))
    assert_same(buffer.ids(), np.array(ids, np.int64), "ids")
    if ids:
        expected = model.get(ids)
        assert_same(buffer.get(ids, fields=list(expected)), expected)


class Player:
    """Random play in any spaces, with every irregularity that a caller's loop can have.

    `frames` is (k, axis) if observation arrays of two or more axes are to be stacks of k frames.
    """

    def __init__(self, observation_space, action_space, reward_space, extras=None, frames=None, seed=0):
        self.observation_space = observation_space
        self.action_space = action_space
        self.reward_space = reward_space
        self.extras = dict(extras or {})
        self.frames = frames
        self.rng = np.random.default_rng(seed)
        self.current = {}

    def step(self, stream=0, ending=0.15, irregular=0.0):
        """The arguments of one `add`; `irregular` is the chance of each kind of surprise."""
        chance = self.rng.random
        obs = self.current.pop(stream, None)
        if obs is None or chance() < irregular:
            obs = map_leaves(self._pad, self.draw(self.observation_space))
        next_obs = self.draw(self.observation_space)
        if chance() < irregular:
            next_obs = obs
        elif chance() >= irregular:
            next_obs = map_leaves(self._push, obs, next_obs)
        terminated, truncated = chance() < ending / 2, chance() < ending / 2
        is_last = terminated or truncated
        if chance() < (3 * irregular if is_last else irregular / 3):
            is_last = not is_last
        if not is_last or chance() < irregular:
            self.current[stream] = next_obs
        return {
            "obs": obs,
            "action": self.draw(self.action_space),
            "reward": self.reward(),
            "next_obs": None if chance() < irregular else next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "is_last": is_last,
            "extras": self.draw(spaces.Dict(self.extras)) or None,
        }

    def batch(self, steps):
        """The arguments of one `extend` or `add_vector`."""
        known = np.array([step["next_obs"] is not None for step in steps])
        # Rubbish in the rows marked unknown shows whether the buffer really ignores them.
        filled = [
            step if has else step | {"next_obs": self.draw(self.observation_space)}
            for step, has in zip(steps, known, strict=True)
        ]
        batch = stack(filled)
        if not known.any():
            batch["next_obs"] = None
        elif not known.all():
            batch["has_next_obs"] = known
        if np.array_equal(batch["is_last"], batch["terminated"] | batch["truncated"]):
            del batch["is_last"]
        return batch

    def draw(self, space):
        """Any value of the space's shape and dtype: bounds are not the buffer's business."""
        if space is None:
            return None
        if isinstance(space, spaces.Dict):
            return {key: self.draw(member) for key, member in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.draw(member) for member in space.spaces)
        if isinstance(space, spaces.Text):
            letters = 'ab "\n\0é字🙂'
            length = self.rng.integers(space.max_length + 1)
            return "".join(letters[index] for index in self.rng.integers(len(letters), size=length))
        if space.dtype == bool:
            return np.asarray(self.rng.random(space.shape) < 0.5)
        size = int(np.prod(space.shape))
        value = np.frombuffer(self.rng.bytes(size * space.dtype.itemsize), space.dtype).copy()
        if space.dtype.kind == "f":
            value[np.isnan(value)] = np.nan  # Signalling NaNs would make numpy itself warn.
        if size >= 256 and self.rng.random() < 0.7:
            value[self.rng.random(size) < 0.95] = value[0]  # Most images compress; the rest are noise.
        return value.reshape(space.shape)

    def reward(self):
        # Small whole numbers keep discounted sums exact in any order of addition.
        if self.reward_space is None:
            return None
        return np.asarray(self.rng.integers(-8, 9, self.reward_space.shape), self.reward_space.dtype)

    def _split(self, leaf):
        return np.split(leaf, *self.frames) if self.frames and np.ndim(leaf) >= 2 else None

    def _push(self, old, new):
        if (frames := self._split(old)) is None:
            return new
        return np.concatenate([*frames[1:], self._split(new)[0]], self.frames[1])

    def _pad(self, leaf):
        if (frames := self._split(leaf)) is None:
            return leaf
        padding = frames[0] if self.rng.random() < 0.5 else np.zeros_like(frames[0])
        return np.concatenate([padding] * (len(frames) - 1) + frames[:1], self.frames[1])


def play(buffer, model, count, *, streams=1, frames=None, seed=0, **chances):
    """Adds the same random steps to a buffer and its twin."""
    player = Player(
        buffer.observation_space, buffer.action_space, buffer.reward_space, buffer.extras, frames, seed
    )
    for stream in player.rng.integers(streams, size=count).tolist():
        step = player.step(stream, **chances)
        assert buffer.add(**step, stream=stream) == model.add(**step, stream=stream)
