"""The sharded buffer's draws, packing, ledger and placement, on real stores but without a cluster."""

from types import SimpleNamespace

import numpy as np
import pytest
from frequencies import assert_frequencies
from gymnasium.spaces import Box, Dict, Discrete, Text
from model import assert_same

from mmreplay.buffer.intake import Intake
from mmreplay.sampling.memory import BatchMemory

pytest.importorskip("ray")

import mmreplay
from mmreplay.kernels.reading.windows import PAD, TRANSITION, WITHIN, Rule
from mmreplay.ray import ShardUnavailable
from mmreplay.ray.sharded import race
from mmreplay.ray.sharded.ledger import Ledger
from mmreplay.ray.sharded.placing import Found, choose, look
from mmreplay.ray.sharded.race import Collector
from mmreplay.ray.sharded.shard import Shard
from mmreplay.ray.sharded.wire import pack, unpack
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.requests import Request
from mmreplay.schema import trees

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # random observations cut every episode


class Local:
    """Shards in this process, called as a handle calls the actors."""

    def __init__(self, root, count, spaces):
        self.actors, self.numbers = [Shard(root, number, None) for number in range(count)], range(count)
        self.manifest = [shard.create(spaces, {})[0] for shard in self.actors][0]
        self.stores, self.trips = [shard._buffer for shard in self.actors], 0
        self.collector = Collector(self)

    def ask(self, method, requests, skips):
        self.trips += 1
        return {shard: getattr(self.actors[shard], method)(*given) for shard, given in requests.items()}

    def note_tops(self, tops):
        pass

    def draw(self, rule, count, seed, fields=("id",), added=(), observations=False, windows=()):
        request = Request((fields, added, False, observations, windows), rule, 1.0)
        parts = self.collector.collect(request, count, seed, skips=False)
        plan = Plan(self.manifest.layout, BatchMemory(), *request.keys)
        return race.merge(parts, plan, rule.shape(count), 0.6 * 0.4, None)


@pytest.fixture
def local(tmp_path):
    made = []

    def make(count, spaces=None):
        made.append(Local(tmp_path, count, spaces or (Box(0, 1e9, ()), Discrete(2))))
        return made[-1]

    yield make
    for store in made[0].stores:
        store.close()


def add_episodes(store, lengths):
    for length in lengths:
        t = np.arange(length)
        store.extend(t, t % 2, t, t + 1, t == length - 1, t < 0)


def uneven(local, episodes, length):
    """Shards with uneven priorities, and the ids and masses of the starts of `length` steps."""
    shards, rng, starts, masses = local(len(episodes)), np.random.default_rng(0), [], []
    for number, (store, lengths) in enumerate(zip(shards.stores, episodes, strict=True)):
        add_episodes(store, lengths)
        priorities = rng.uniform(1, 4, len(store)) * 3**number
        store.update_priorities(store.ids(), priorities)
        fits = np.array([t + length <= n for n in lengths for t in range(n)], bool)
        starts.append(number << 48 | store.ids()[fits])
        masses.append((priorities[fits] + 1e-6) ** 0.6)
    return shards, np.concatenate(starts), np.concatenate(masses)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    "episodes",
    [
        pytest.param([[40], [3] * 30 + [8], [], [6, 2, 2]], id="common"),
        pytest.param([[6], [4] * 300 + [5, 7], [4] * 50], id="rare"),
    ],
)
def test_draws_are_exact_whatever_share_of_each_shard_is_eligible(local, episodes, prioritized):
    shards, starts, masses = uneven(local, episodes, 5)
    added = ("weight",) * prioritized
    drawn = np.stack([shards.draw(Rule(WITHIN, 5), 16, seed, added=added)["id"][:, 0] for seed in range(500)])
    for rows in (drawn, drawn[:, :3], drawn[:, -3:]):
        assert_frequencies(rows, starts, masses if prioritized else None)


def test_weights_are_normalised_over_the_whole_batch(local):
    shards, ids, masses = uneven(local, [[30], [5], [9]], 1)
    batch = shards.draw(Rule(TRANSITION), 64, 0, added=("weight",))
    weights = (masses[ids.searchsorted(batch["id"])] / masses.sum()) ** -0.4
    np.testing.assert_allclose(batch["weight"], weights / weights.max(), rtol=1e-6)


def test_a_batch_does_not_depend_on_what_the_handle_remembers(local):
    shards, _, _ = uneven(local, [[30], [3] * 20 + [9]], 5)
    for seed in range(30):
        shards.stores[seed % 2].update_priorities(np.arange(30), np.full(30, 10.0 ** (seed * 7 % 9)))
        stale = shards.draw(Rule(WITHIN, 5), 32, seed, added=("weight",))
        shards.collector = Collector(shards)
        np.testing.assert_equal(shards.draw(Rule(WITHIN, 5), 32, seed, added=("weight",)), stale)


def test_a_draw_from_a_steady_buffer_takes_one_round_trip(local):
    shards, _, _ = uneven(local, [[300], [50], [120]], 1)
    for seed in range(100):
        shards.draw(Rule(TRANSITION), 32, seed)
    assert shards.trips == 101


def test_a_draw_says_why_nothing_is_eligible(local):
    shards = local(2)
    with pytest.raises(mmreplay.NotEnoughData, match="empty"):
        shards.draw(Rule(TRANSITION), 4, 0)
    for store in shards.stores:
        add_episodes(store, [3] * 10)
    with pytest.raises(mmreplay.NotEnoughData, match="no episode among the 60 steps"):
        shards.draw(Rule(WITHIN, 4), 4, 0)


def test_atari_steps_travel_as_one_frame_each_and_arrive_unchanged(local, atari_play):
    *spaces, steps = atari_play
    shards, columns = local(1, tuple(spaces)), [np.array(column) for column in zip(*steps, strict=True)]
    rows = Intake(shards.manifest.layout.schema, 0.6).rows(*columns, *[None] * 5, stream=0)
    pieces = pack(rows, shards.manifest.layout)
    assert sum(map(len, pieces)) < 600 * 84 * 84
    assert [a.tobytes() for a in unpack(pieces, BatchMemory()).arrays] == [a.tobytes() for a in rows.arrays]
    shards.actors[0].raise_top(1.0)
    shards.actors[0].add("client", 1, *pieces)
    for rule in (Rule(TRANSITION), Rule(PAD, 40)):
        batch = shards.draw(rule, 16, 0, fields=None)
        valid = batch["id"] >= 0
        for key, column in (("obs", columns[0]), ("next_obs", columns[3])):
            np.testing.assert_array_equal(batch[key][valid], column[batch["id"][valid]])
            assert not batch[key][~valid].any()
    for later in ((-1, 0), (0, 1, 5)):
        windows = {"obs": (-1, 0), "next_obs": later}
        batch = shards.draw(Rule(TRANSITION), 16, 0, windows=tuple(windows.items()))
        assert_same(batch, shards.stores[0].get(batch["id"], fields=["id"], windows=windows))


def test_a_step_that_is_gone_is_named_by_its_whole_id(local):
    shards = local(2)
    add_episodes(shards.stores[1], [3])
    with pytest.raises(KeyError, match=f"step {1 << 48 | 5} is not"):
        shards.actors[1].priorities(np.array([2, 5]))


def test_a_resumed_shard_waits_for_its_predecessor_to_end(local, tmp_path, monkeypatch):
    [predecessor] = local(1).stores
    add_episodes(predecessor, [3])
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: predecessor.close())
    monkeypatch.setattr("mmreplay.ray.sharded.shard.time", clock)
    shard = Shard(tmp_path, 0, None)
    _, random = shard.create((predecessor.observation_space, predecessor.action_space), {})
    assert shard.count() == (3, 3)
    shard.close(random)


def test_nested_steps_keep_their_bytes(local):
    space = Dict(a=Box(-1, 1, (3, 20, 20)), b=Box(0, 255, (20, 20, 4), np.uint8), c=Text(300), d=Discrete(9))
    shards, rng = local(1, (space, None)), np.random.default_rng(0)
    values = {
        "a": rng.choice(np.float32([0.0, -0.0, np.nan]), (41, 3, 1, 1)) * np.ones((20, 20), np.float32),
        "b": rng.integers(0, 2, (41, 1, 1, 4), np.uint8).repeat(20, 1).repeat(20, 2),
        "c": np.array([f"é{t // 2}" for t in range(41)], object),
        "d": np.arange(41) % 9,
    }
    obs, next_obs = (trees.map(lambda a, s=s: a[s], values) for s in (slice(40), slice(1, 41)))
    never = np.zeros(40, bool)
    step = obs, None, np.zeros(40), next_obs, never, never, *[None] * 5
    shards.actors[0].raise_top(1.0)
    shards.actors[0].add(
        "client",
        1,
        *pack(Intake(shards.manifest.layout.schema, 0.6).rows(*step, stream=0), shards.manifest.layout),
    )
    batch = shards.draw(Rule(TRANSITION), 100, 0, fields=None)
    for key, ids in (("obs", batch["id"]), ("next_obs", batch["id"] + 1)):
        assert batch[key]["c"].tolist() == values["c"][ids].tolist()
        assert all(batch[key][name].tobytes() == values[name][ids].tobytes() for name in "abd")


@pytest.mark.parametrize("seed", range(3))
def test_the_ledger_knows_the_rows_of_each_last_batch(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("mmreplay.ray.sharded.ledger._SPARE_LINES", 5)
    rng, path, store, numbers = np.random.default_rng(seed), tmp_path / "adds", [], dict.fromkeys("abc", 1)
    ledger = Ledger(path, 0)
    for _ in range(200):
        client = str(rng.choice(list(numbers)))
        numbers[client] += store.count((client, numbers[client])) == 5
        missing = 5 - store.count(batch := (client, numbers[client]))
        ledger.begin(*batch, len(store), missing)
        fate = rng.choice(["lands", "full disk", "kill", "power cut"], p=[0.6, 0.1, 0.2, 0.1])
        store += [batch] * (missing if fate == "lands" else rng.integers(missing + 1))
        if fate == "full disk":
            ledger.stop_at(len(store))
        elif fate != "lands":
            if fate == "power cut":
                del store[max(0, len(store) - rng.integers(12)) :]
                path.write_bytes(path.read_bytes() + b'["a", 9')
            ledger = Ledger(path, len(store))
        for batch in numbers.items():
            assert ledger.landed(*batch).tolist() == [i for i, owner in enumerate(store) if owner == batch]


def seen(*numbers, marks=(("x", 3),), copy=0, has_steps=False):
    return Found(set(marks), {number: (f"store {number}", copy) for number in numbers}, has_steps)


def test_shards_are_spread_and_then_found_where_their_stores_lie(tmp_path):
    nothing = {"head": seen(marks=()), "a": seen(marks=()), "b": seen(marks=())}
    assert choose(tmp_path, 3, False, nothing, ["a", "b"])[0] == ["a", "b", "a"]
    assert choose(tmp_path, 3, True, {"a": seen(2), "b": seen(0, 1)}, ["a", "b"])[0] == ["b", "b", "a"]
    shared = {"a": seen(0, 1, 2), "b": seen(0, 1, 2)}
    assert choose(tmp_path, 3, True, shared, ["a", "b"])[0] == ["a", "b", "a"]
    half_made = {"a": seen(marks=()), "b": seen(0, marks=())}
    assert choose(tmp_path, 2, True, half_made, ["a", "b"])[0] == ["b", "a"]


@pytest.mark.parametrize(
    ("shards", "exist_ok", "found", "error", "message"),
    [
        (3, False, {"a": seen(0, 1, 2)}, FileExistsError, "exist_ok"),
        (4, True, {"a": seen(0, 1, 2)}, mmreplay.SchemaError, "shards is 3"),
        (3, True, {"a": seen(0, 2)}, ShardUnavailable, "shard 1"),
        (2, True, {"a": seen(0, marks=(), has_steps=True)}, ShardUnavailable, "shard 1"),
        (3, True, {"a": seen(0, 1, 2), "b": seen(1, copy=1)}, mmreplay.SchemaError, "different copies"),
        (
            3,
            True,
            {"a": seen(0, 2), "b": seen(1, marks=[("y", 3)])},
            mmreplay.SchemaError,
            "different buffers",
        ),
    ],
)
def test_doubtful_shards_are_refused(tmp_path, shards, exist_ok, found, error, message):
    with pytest.raises(error, match=message):
        choose(tmp_path, shards, exist_ok, found, list(found))


def test_an_ordinary_store_is_not_taken_for_shards(tmp_path):
    mmreplay.create(tmp_path, Discrete(2), None).close()
    with pytest.raises(FileExistsError, match="ordinary store"):
        look(tmp_path)
