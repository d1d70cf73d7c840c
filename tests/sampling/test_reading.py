"""What a batch holds, and the options that all readers share."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from model import Model, assert_same, map_leaves, play, stack

import mmreplay

SPACE = Dict(
    {
        "camera": Box(0, 255, (2, 16, 16), np.uint8),
        "goal": Box(0, 1, (3,)),
        "pair": Tuple((Discrete(3), Text(4))),
        "a/b": Discrete(3),
    }
)
FLAGS = {"terminated", "truncated", "has_next_obs", "is_last"}
KEYS = {"obs", "action", "reward", "next_obs", "id", "extras"} | FLAGS


def rng():
    return np.random.default_rng(3)


# Each reader, and the keys that its arguments add.
READERS = {
    "get": (lambda buffer, **more: buffer.get([[3, 5, 5], [59, 0, 17]], **more), set()),
    "sample": (lambda buffer, **more: buffer.sample(8, rng=rng(), **more), set()),
    "n-step": (
        lambda buffer, **more: buffer.sample(8, n_step=3, gamma=0.9, prioritized=True, rng=rng(), **more),
        {"discount", "weight"},
    ),
    "sequences": (
        lambda buffer, **more: buffer.sample_sequences(8, 9, boundary="pad", rng=rng(), **more),
        {"valid", "is_first"},
    ),
    "chosen sequences": (
        lambda buffer, **more: buffer.get_sequences([[3, 5], [0, 17]], 4, boundary="cross", **more),
        {"valid", "is_first"},
    ),
    "epoch": (lambda buffer, **more: next(buffer.epoch(8, seed=0, **more)), set()),
}
each_reader = pytest.mark.parametrize(("read", "added"), READERS.values(), ids=READERS)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    path, extras = tmp_path_factory.mktemp("reading") / "store", {"value": Box(0, 1, ())}
    model = Model()
    with mmreplay.create(path, SPACE, Discrete(4), extras=extras) as buffer:
        play(buffer, model, 60, streams=2, frames=(2, 0), irregular=0.1)
    with mmreplay.open(path) as buffer:
        yield buffer, model


@pytest.fixture
def buffer(played):
    return played[0]


def leaves(tree):
    found = []
    map_leaves(found.append, tree)
    return found


def spoil(batch):
    for leaf in leaves(batch):
        leaf[...] = "junk" if leaf.dtype == object else 1


@each_reader
def test_a_batch_is_a_plain_dict_of_fresh_arrays(buffer, read, added):
    batch = read(buffer)
    assert type(batch) is dict and set(batch) == KEYS | added | (
        {"is_cut"} if read is READERS["get"][0] else set()
    )
    assert all(type(leaf) is np.ndarray and leaf.flags.c_contiguous for leaf in leaves(batch))
    kept = map_leaves(np.copy, batch)
    spoil(read(buffer))
    assert_same(batch, kept)
    assert_same(read(buffer), kept)


@each_reader
def test_out_is_filled_in_place_and_entirely(buffer, read, added):
    expected, out = read(buffer), read(buffer)
    spoil(out)
    arrays = leaves(out)
    batch = read(buffer, out=out)
    assert_same(out, expected)
    assert set(map(id, leaves(batch))) == set(map(id, arrays))


@each_reader
def test_fields_gives_only_what_is_named(buffer, read, added):
    whole = read(buffer)
    fields = ["obs/goal", "next_obs/pair/1", ("next_obs", "a/b"), "extras/value", "reward"]
    expected = {key: whole[key] for key in added} | {
        "obs": {"goal": whole["obs"]["goal"]},
        "next_obs": {"pair": (None, whole["next_obs"]["pair"][1]), "a/b": whole["next_obs"]["a/b"]},
        "extras": whole["extras"],
        "reward": whole["reward"],
    }
    batch = read(buffer, fields=fields)
    assert_same(batch, expected)
    spoil(batch)
    assert_same(read(buffer, fields=fields, out=batch), expected)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda goal: goal[:-1].copy(),
        lambda goal: goal.astype(np.float64),
        lambda goal: np.broadcast_to(goal, goal.shape),
        lambda goal: goal.tolist(),
        lambda goal: None,
    ],
    ids=["short", "dtype", "read-only", "list", "none"],
)
def test_an_out_that_does_not_fit_is_refused_by_name(buffer, wrong):
    out = buffer.sample(8)
    out["obs"]["goal"] = wrong(out["obs"]["goal"])
    with pytest.raises(mmreplay.SchemaError, match="goal"):
        buffer.sample(8, out=out)


def test_a_strided_out_is_filled_or_refused_but_never_overrun(buffer):
    memory = np.full((4, 2), -7.5, np.float32)
    try:
        buffer.get([0, 1, 2, 3], fields=["reward"], out={"reward": memory[:, 0]})
    except mmreplay.SchemaError as error:
        assert "reward" in str(error)
    else:
        assert_same(memory[:, 0], buffer.get([0, 1, 2, 3])["reward"])
    assert (memory[:, 1] == -7.5).all()


def test_the_ids_of_out_may_be_the_ids_to_get(played):
    buffer, model = played
    out = buffer.sample(3)
    out["id"][:] = [9, 4, 30]
    assert_same(buffer.get(out["id"], out=out), {key: model.get([9, 4, 30])[key] for key in KEYS})


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 3)])
def test_get_takes_ids_of_any_shape(played, shape):
    buffer, model = played
    ids = np.full(shape, 7, np.int32)
    row = model.get([7], 2, 0.5)
    expected = map_leaves(lambda leaf: np.broadcast_to(leaf[0, ...], shape + leaf.shape[1:]), row)
    assert_same(buffer.get(ids, n_step=2, gamma=0.5, fields=list(model.get([7]))), expected)


@pytest.mark.parametrize("layout", ["transitions", "observations"])
@pytest.mark.parametrize("boundary", ["within", "pad", "cross"])
def test_get_sequences_takes_just_the_starts_that_can_be_drawn(make, boundary, layout):
    buffer, model = make(SPACE, capacity=50), Model(50)
    play(buffer, model, 70, streams=2, frames=(2, 0), irregular=0.05)
    starts = model.sequence_starts(3, boundary, 1, layout)
    expected = stack([model.sequence(start, 3, boundary, layout) for start in starts])
    options = {"boundary": boundary, "layout": layout, "fields": [key for key in expected if key != "valid"]}
    assert_same(buffer.get_sequences(starts, 3, **options), expected)
    assert_same(buffer.get_sequences(starts[0], 3, **options), map_leaves(lambda leaf: leaf[0], expected))
    for start in set(model.ids()) - set(starts):
        cause = "too few steps" if start in model.sequence_starts(1, boundary, 1, layout) else "is gone"
        with pytest.raises(mmreplay.NotEnoughData, match=f"at step {start}: .*{cause}"):
            buffer.get_sequences([starts[0], start], 3, **options)
    for start in (-1, 19, 70):
        with pytest.raises(KeyError, match=f"step {start} is not"):
            buffer.get_sequences([starts[0], start], 3, **options)


def test_a_large_batch_is_as_right_as_a_small_one(played):
    buffer, model = played
    batch = buffer.sample(5000, n_step=3, gamma=0.5)
    rows = model.get(model.ids(), 3, 0.5)
    assert_same(batch, {key: map_leaves(lambda leaf: leaf[batch["id"]], rows[key]) for key in batch})


def test_shift_clamps_the_largest_offsets(make, fill):
    buffer = make()
    fill(buffer, 30, episode_length=10)
    ids, valid = buffer.shift(15, [np.iinfo(np.int64).min, -5, 0, 4, np.iinfo(np.int64).max])
    assert ids.tolist() == [10, 10, 15, 19, 19]
    assert valid.tolist() == [False, True, True, True, False]


def test_the_observations_layout_is_dreamers(make):
    buffer = make()
    buffer.extend([10, 11], [1, 2], [0.5, 1.5], [11, 12], [False, True], [False, False])
    buffer.add(20, 3, 2.5, 21, False, False)
    batch = buffer.sample_sequences(1, 5, boundary="cross", layout="observations")
    assert {key: value[0].tolist() for key, value in batch.items()} == {
        "obs": [10, 11, 12, 20, 21],
        "action": [1, 2, 0, 3, 0],
        "reward": [0, 0.5, 1.5, 0, 2.5],
        "terminated": [False, False, True, False, False],
        "truncated": [False] * 5,
        "id": [0, 1, -1, 2, -1],
        "is_first": [True, False, False, True, False],
        "is_last": [False, False, True, False, False],
        "has_obs": [True] * 5,
        "valid": [True] * 5,
    }


def test_dreamers_last_rows_are_marked_however_the_episode_stopped(make):
    buffer = make()
    buffer.add(10, 1, 1.0, 11, False, False)  # cut by the next obs
    buffer.add(20, 1, 1.0, None, False, True)
    buffer.add(30, 1, 1.0, None, True, False)
    buffer.add(40, 1, 1.0, None, False, False)
    buffer.end_episode()
    buffer.add(50, 1, 1.0, 51, False, False)
    buffer.end_episode()
    batch = buffer.sample_sequences(1, 8, boundary="cross", layout="observations")
    assert batch["obs"][0].tolist() == [10, 11, 20, 30, 0, 40, 50, 51]
    assert batch["has_obs"][0].tolist() == [1, 1, 1, 1, 0, 1, 1, 1]
    assert batch["is_first"][0].tolist() == [1, 0, 1, 1, 0, 1, 1, 0]
    assert batch["is_last"][0].tolist() == [0, 1, 1, 0, 1, 1, 0, 1]


@each_reader
def test_an_unknown_next_obs_is_marked_without_asking(played, read, added):
    buffer, model = played
    batch = read(buffer)
    assert (batch["has_next_obs"] | ~batch["next_obs"]["goal"].any(-1)).all()
    n_step, live = 3 if "discount" in added else 1, batch["id"] >= 0
    assert_same(batch["has_next_obs"][live], model.get(batch["id"][live], n_step, 0.9)["has_next_obs"])


@pytest.mark.parametrize("n_step", [1, 3])
def test_an_epoch_with_gamma_has_the_steps_that_sample_draws_in_full_batches(played, n_step):
    buffer, model = played
    batches = [batch["id"].tolist() for batch in buffer.epoch(8, n_step=n_step, gamma=0.9)]
    drawn = np.unique(buffer.sample(3000, n_step=n_step, gamma=0.9, rng=rng())["id"]).tolist()
    assert sorted(id for ids in batches for id in ids) == drawn == model.drawable(n_step) != model.ids()
    assert {len(ids) for ids in batches[:-1]} == {8}


@pytest.mark.parametrize("size", [1000, 15_000])
def test_a_long_epoch_with_gamma_has_full_batches(make, size):
    buffer, steps = make(), np.arange(30_000)
    known = steps % 3 > 0
    buffer.extend(steps, steps % 4, steps, steps + 1, steps < 0, ~known, has_next_obs=known)
    batches = [batch["id"] for batch in buffer.epoch(size, gamma=0.9)]
    assert_same(np.sort(np.concatenate(batches)), steps[known])
    assert {len(ids) for ids in batches[:-1]} == {size}


def test_what_get_gives_can_be_extended_without_a_change(played, make):
    (buffer, model), copy = played, make(SPACE, extras={"value": Box(0, 1, ())})
    for step in model.steps:
        is_unended = step is step.episode.steps[-1] and not step.is_last
        expected = is_unended and (step.episode.ending == "cut" or step.next_obs is None)
        assert buffer.get(step.id, fields=["is_cut"])["is_cut"] == expected
    for episode in buffer.episodes:
        steps = buffer.get(episode.ids)
        del steps["id"]
        ids = copy.extend(**steps)
        assert_same(copy.get(ids), steps | {"id": ids})
    assert copy.episodes.table()["length"].tolist() == buffer.episodes.table()["length"].tolist()


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize("has_next_obs", [False, True])
def test_copied_episodes_stay_apart_where_their_observations_would_join_them(make, size, has_next_obs):
    buffer, copy, zeros = make(), make(), np.zeros(3, int)
    for stream, ending in [(0, "cut"), (0, "deleted"), (0, "last"), (1, "open"), (2, "cut")]:
        ends = np.array([False, False, ending == "last"])
        ids = buffer.extend(zeros, zeros, zeros, zeros if has_next_obs else None, ends, ends, stream=stream)
        if ending == "deleted":
            buffer.delete(ids[1])
        if ending in ("cut", "deleted"):
            buffer.end_episode(stream)
    for steps in buffer.epoch(size, shuffle=False) if size > 1 else map(buffer.get, buffer.ids()):
        del steps["id"]
        (copy.extend if size > 1 else copy.add)(**steps)
    copy.close()
    with mmreplay.open(copy.path) as reopened:
        table = reopened.episodes.table()
    # An open episode with a known next_obs may go on, as when a copy follows a live store.
    assert table["length"].tolist() == [3, 1, 1, 3, *([6] if has_next_obs else [3, 3])]
    assert table["ending"].tolist() == ["cut"] * 3 + ["terminated"] + ["cut"] * (2 - has_next_obs)
    assert mmreplay.verify(copy.path)["ok"]


def test_the_ids_of_padded_sequences_can_be_updated_as_they_are(make, fill):
    buffer = make()
    fill(buffer, 3)
    ids = buffer.sample_sequences(50, 5, boundary="pad")["id"]
    assert buffer.update_priorities(ids, np.where(ids < 0, 9.0, 0.5)) == 0
    fill(buffer, 1)
    assert buffer.priorities([[0, 1], [2, 3]]).tolist() == [[0.5, 0.5], [0.5, 1]]


def test_a_given_generator_leaves_the_buffers_own_alone(make, fill):
    first, second = make(seed=1), make(seed=1)
    for buffer in (first, second):
        fill(buffer, 100)
    first.sample(5, rng=rng())
    first.sample_sequences(5, 2, prioritized=True, rng=rng())
    list(first.epoch(50, rng=rng()))
    assert_same(first.sample(20), second.sample(20))


def test_an_epoch_is_of_the_steps_that_were_live_at_the_call(make, fill):
    buffer = make(capacity=10)
    assert list(buffer.epoch(4)) == []
    fill(buffer, 10)
    epoch = buffer.epoch(4, shuffle=False)
    fill(buffer, 3)
    assert [id for batch in epoch for id in batch["id"]] == list(range(3, 10))


def test_each_epoch_has_a_new_order_unless_seeded(buffer):
    def order(**options):
        return [id for batch in buffer.epoch(16, fields=["id"], **options) for id in batch["id"]]

    assert order() != order()
    assert order(seed=4) == order(seed=4) != order(seed=5)


def test_a_short_last_batch_is_a_leading_slice_of_out(make, fill):
    buffer = make()
    fill(buffer, 10)
    out = buffer.sample(4)
    seen = []
    for batch in buffer.epoch(4, shuffle=False, out=out):
        seen.append(batch["obs"].tolist())
        assert np.shares_memory(batch["obs"], out["obs"][:1])
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_episodes_is_a_snapshot_sequence(make, fill):
    buffer = make()
    fill(buffer, 7, episode_length=3)
    episodes = buffer.episodes
    fill(buffer, 7, episode_length=3)
    assert [episode.ids.tolist() for episode in episodes] == [[0, 1, 2], [3, 4, 5], [6]]
    assert episodes.table()["ending"].tolist() == ["terminated", "terminated", "open"]
    assert (episodes[-1].id, [episode.id for episode in episodes[1:]]) == (2, [1, 2])
    with pytest.raises(IndexError):
        episodes[3]


@pytest.mark.parametrize("width", [2, 2000])
@pytest.mark.parametrize("stop", range(4))
def test_a_first_deletion_in_the_middle_of_a_batch_begins_it_again(make, monkeypatch, width, stop):
    writer, obs, no = make(Box(0, 99, (width,)), None), np.arange(51.0).repeat(width), np.zeros(50, bool)
    writer.extend(obs.reshape(51, -1)[:-1], None, np.ones(50), obs.reshape(51, -1)[1:], no, no)
    writer.flush()
    with mmreplay.open(writer.path) as reader:
        resolve, stops = reader._reader.view.resolve, []

        def delete_and_resolve(progress):
            stops.append(len(stops) == stop and writer.delete([20]))
            resolve(progress)

        monkeypatch.setattr(reader._reader.view, "resolve", delete_and_resolve)
        interrupted, later = (reader.sample(200, n_step=3, gamma=1.0, rng=rng()) for _ in range(2))
    assert sum(stops) == 1
    np.testing.assert_equal(interrupted, later)
