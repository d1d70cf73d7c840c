"""Views and the index of episodes, against twins that look at every step."""

import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from children import wait_for_sealing
from frequencies import assert_frequencies, draws
from gymnasium import spaces

import mmreplay
from mmreplay import NotEnoughData, SchemaError, offline
from mmreplay.buffer import engine_of
from mmreplay.errors import ReadOnlyError
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.sampling.index import Index
from mmreplay.system import disk

PATTERNS = ("alone", "turns", "masked", "random", "stretches")


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """A few hundred steps then cross every size of segment, and no shift or sequence waits for the index."""
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 32)
    monkeypatch.setattr("mmreplay.sampling.index.SIZES", (128, 32, 8))
    monkeypatch.setattr("mmreplay.sampling.index._AT_ONCE", 50)
    monkeypatch.setattr("mmreplay.sampling.index._STEPS_A_RUN", 1)
    monkeypatch.setattr("mmreplay.sampling.shifting._LEAST_COST", 50)
    monkeypatch.setattr("mmreplay.sampling.draw._LEAST_WASTE", 0)
    monkeypatch.setattr("mmreplay.sampling.draw._EPISODE_COST", 0)


class Player:
    """Adds steps to four streams, or to one, which end or are cut at random."""

    def __init__(self, buffer, pattern, seed=0, ending=0.06):
        self.buffer, self.pattern, self.ending = buffer, pattern, ending
        self.rng, self.turn = np.random.default_rng(seed), 0

    def stream(self):
        self.turn += 1 + (self.pattern == "masked" and self.rng.random() < 0.1)
        if self.pattern == "random":
            return int(self.rng.choice(4, p=[0.5, 0.3, 0.15, 0.05]))
        return {"alone": 0, "stretches": self.turn // 37 % 4}.get(self.pattern, self.turn % 4)

    def play(self, count):
        for _ in range(count):
            stream, luck = self.stream(), self.rng.random() / self.ending
            self.buffer.add(0, 0, self.rng.integers(9), 0, luck < 0.5, 0.5 < luck < 0.8, stream=stream)
            if 0.8 < luck < 1:
                self.buffer.end_episode(stream)
        return self


@pytest.fixture
def played(make):
    def played(pattern, steps, ending=0.06, **options):
        buffer = make(**options)
        engine_of(buffer).options.checks_loop = False
        return buffer, Player(buffer, pattern, ending=ending).play(steps)

    return played


def steps_of(buffer, ids=None):
    engine, ids = engine_of(buffer), buffer.ids() if ids is None else ids
    plan = engine.plan(("id", "episode", "stream", "t", "reward", "terminated", "is_last"), ("was_cut",))
    return engine.read(engine.reader.get, plan, Rule(LOOKUP), ids, 1.0, None)


def assert_episodes(view, ids):
    steps, episodes = steps_of(view, ids), view.episodes
    table = episodes.table()
    assert table["id"].tolist() == sorted(set(steps["episode"].tolist()))
    for row, episode in enumerate(episodes):
        own = {key: values[steps["episode"] == episode.id] for key, values in steps.items()}
        last = {key: values[-1] for key, values in own.items()}
        ended = "terminated" if last["terminated"] else "truncated"
        assert episode.ids.tolist() == own["id"].tolist()
        assert (table["length"][row], table["return"][row]) == (len(own["id"]), own["reward"].sum())
        assert table["ending"][row] == (ended if last["is_last"] else "cut" if last["was_cut"] else "open")
        assert table["complete"][row] == (last["is_last"] and len(own["id"]) == last["t"] + 1)


def assert_shifts(view, ids):
    steps, rng = steps_of(view, ids), np.random.default_rng(len(ids))
    offsets = rng.choice([-(10**9), 10**9, 0, *range(-40, 40, 3)], len(ids))
    moved, valid = view.shift(ids, offsets)
    for episode in np.unique(steps["episode"]):
        rows = np.flatnonzero(steps["episode"] == episode)
        wanted = np.arange(len(rows)) + offsets[rows]
        assert moved[rows].tolist() == ids[rows][wanted.clip(0, len(rows) - 1)].tolist()
        assert valid[rows].tolist() == ((wanted >= 0) & (wanted < len(rows))).tolist()


def assert_view(view, ids):
    """Everything that reads it gives just these steps."""
    assert (view.ids().tolist(), len(view)) == (ids.tolist(), len(ids))
    assert_episodes(view, ids)
    if not len(ids):
        for prioritized in (False, True):
            with pytest.raises(NotEnoughData, match="no live step|is empty"):
                view.sample(1, prioritized=prioritized)
        return
    assert_shifts(view, ids)
    rounds = len(ids) // 8 + 1
    assert_frequencies(draws(view.sample, 128, rounds=rounds), ids) if len(ids) > 1 else None
    view.update_priorities(ids[::3], np.random.default_rng(len(ids)).uniform(0.5, 3, len(ids[::3])))
    masses = (view.priorities(ids) + 1e-6) ** view.alpha
    drawn = draws(view.sample, 128, rounds=rounds, prioritized=True)
    assert_frequencies(drawn, ids, masses) if len(ids) > 1 else None
    shares = [batch["id"] for n in range(3) for batch in view.epoch(50, shard=(n, 3), fields=["id"])]
    assert sorted(np.concatenate(shares).tolist()) == ids.tolist()


def views_of(buffer):
    """Views, each with a function from all live steps to its own."""
    episodes = buffer.episodes.table()["id"]
    some = np.union1d(episodes[::2], episodes[-3:])

    def among(key, values):
        return lambda steps: steps["id"][np.isin(steps[key], values)]

    return [
        (buffer, lambda steps: steps["id"]),
        (buffer.select(episodes=some), among("episode", some)),
        (buffer.select(streams=[0, 2]), among("stream", [0, 2])),
        (buffer.select(newest=150), lambda steps: steps["id"][-150:]),
        (buffer.select(streams=0, newest=150), lambda s: s["id"][-150:][s["stream"][-150:] == 0]),
        (buffer.select(streams=[0, 1]).select(newest=70), lambda steps: among("stream", [0, 1])(steps)[-70:]),
    ]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_views_have_just_their_steps_while_the_store_wraps(played, pattern):
    buffer, player = played(pattern, 330, capacity=400)
    views = views_of(buffer)
    for more in (0, 3, 90, 1, 170, 450):
        player.play(more)
        for view, own in views:
            assert_view(view, own(steps_of(buffer)))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_shifts_in_long_episodes_that_grow_and_lose_their_start(played, pattern):
    buffer, player = played(pattern, 700, ending=0.002, capacity=600)
    newest = buffer.select(newest=333)
    for more in (0, 0, 1, 5, 40, 300):
        player.play(more)
        assert_shifts(buffer, buffer.ids())
        assert_shifts(newest, buffer.ids()[-333:])
    assert len(engine_of(buffer).reader._shifter._runs)


@pytest.mark.parametrize("pattern", ["alone", "masked"])
def test_views_after_deletions_and_updates(played, pattern):
    buffer, player = played(pattern, 500, ending=0.03, capacity=600)
    views, rng = views_of(buffer), np.random.default_rng(0)
    of_episodes, _ = views.pop(1)
    chosen = of_episodes.ids()
    for share in (0.02, 0.1, 0.7):
        for view, _ in [*views, (of_episodes, None)]:
            view.sample(1, prioritized=True), view.sample(1), view.episodes
        buffer.update(ids := buffer.ids()[::5], {"reward": rng.integers(9, size=len(ids))})
        buffer.delete(buffer.ids()[rng.random(len(buffer)) < share])
        for view in (of_episodes, pickle.loads(pickle.dumps(of_episodes))):  # it keeps what follows a gap
            assert_view(view, np.intersect1d(chosen, buffer.ids()))
        for view, own in views:
            assert_view(view, own(steps_of(buffer)))
    player.play(150)
    buffer.update(buffer.ids(), {"reward": np.ones(len(buffer))})
    for view, own in views:
        assert_view(view, own(steps_of(buffer)))


def test_a_view_keeps_the_parts_of_an_episode_that_grew_after_it_was_chosen(played):
    buffer, player = played("alone", 20, ending=1e-9)
    buffer.delete([10])
    whole, first, second = (buffer.select(episodes=ids) for ids in ([0, 1], [0], [1]))
    player.play(20)
    buffer.delete([5, 30])
    ids = buffer.ids()
    for view, own in ((whole, ids), (first, ids[ids < 10]), (second, ids[ids > 10])):
        assert_view(view, own)


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_misses_no_step_beside_those_deleted_meanwhile(played, shuffle):
    buffer, _ = played("random", 400, ending=0.01)
    view = buffer.select(streams=[0, 1])
    epoch = view.epoch(50, shuffle=shuffle, fields=["id"])
    buffer.delete(buffer.ids()[::7])
    assert sorted(np.concatenate([batch["id"] for batch in epoch]).tolist()) == view.ids().tolist()


def test_a_view_follows_an_episode_whose_gap_was_evicted_unseen(played):
    buffer, player = played("alone", 300, ending=1e-9, capacity=300)
    view = buffer.select(episodes=[0])
    assert_view(view, buffer.ids())
    buffer.delete([5])
    player.play(20)
    buffer.flush()
    for own in (buffer, view):
        assert_view(own, np.arange(20, 320))


def test_views_outlast_new_extras_a_resize_and_a_compaction(played):
    buffer, _ = played("masked", 400)
    views = views_of(buffer)
    for change in (lambda: buffer.add_extras({"value": spaces.Discrete(3)}), lambda: buffer.resize(250)):
        change()
        for view, own in views:
            assert_view(view, own(steps_of(buffer)))
            assert view.sample(2)["extras"]["value"].tolist() == [0, 0]
    view, ids = pickle.loads(pickle.dumps(views[1][0])), views[1][0].ids()
    assert_view(view, ids)
    buffer.close()
    mmreplay.compact(buffer.path)
    assert_view(view, ids)


def test_views_of_several_writers(played):
    buffer, _ = played("masked", 300, writers=3)
    with mmreplay.open(buffer.path, "a") as other:
        engine_of(other).options.checks_loop = False
        player = Player(other, "random", 1).play(40)
        views, newest = views_of(buffer)[:3], buffer.select(newest=101)
        for more, shares in ((0, (61, 40)), (200, (51, 50))):
            player.play(more)
            steps = steps_of(buffer)
            for view, own in views:
                assert_view(view, own(steps))
            parts = [steps["id"][steps["id"] >> 48 == number] for number in (0, 1)]
            assert_view(newest, np.append(parts[0][-shares[0] :], parts[1][-shares[1] :]))


def starts_of(view, length, stride, **options):
    starts = []
    for step, time in zip(view.ids(), view.get(view.ids(), fields=["t"])["t"], strict=True):
        try:
            rows = view.get_sequences(step, length, fields=["id"], **options)["id"]
        except NotEnoughData:
            continue
        assert np.isin(rows[rows >= 0], view.ids()).all()
        starts += [step] * int(time % stride == 0)
    return np.array(starts)


@pytest.mark.parametrize(
    ("length", "stride", "options"),
    [
        (25, 1, {}),
        (12, 4, {"layout": "observations"}),
        (6, 20, {"boundary": "pad"}),
        (9, 11, {"boundary": "cross"}),
    ],
)
def test_sequences_stay_in_the_view_and_keep_their_shares_where_few_fit(played, length, stride, options):
    buffer, player = played("masked", 500, ending=0.08, capacity=600)
    views = [view for view, _ in views_of(buffer)[:3]] + [buffer.select(newest=450)]
    for more in (0, 30, 150):
        player.play(more)
        for view in views:
            starts = starts_of(view, length, stride, **options)
            buffer.update_priorities(starts, np.linspace(0.01, 0.03, len(starts)))
            for prioritized in (False, True):
                given = {"stride": stride, "prioritized": prioritized, "rounds": 60, **options}
                drawn = draws(view.sample_sequences, 32, length, **given)[..., 0]
                masses = (view.priorities(starts) + 1e-6) ** (view.alpha * prioritized)
                assert_frequencies(drawn, starts, masses)
    scope = engine_of(buffer).reader.scope
    assert scope._starts and scope._marked  # so both kinds of draw did come from the starts


def test_a_view_shows_no_step_outside_it(played):
    buffer, _ = played("alone", 100, ending=1e-9)
    view = buffer.select(newest=10)
    batch = view.get([90], fields=["reward"], windows={"reward": [-1, 0]})
    assert batch["valid"]["reward"].tolist() == [[False, True]]
    for read in (view.get, view.priorities, lambda ids: view.shift(ids, 1)):
        with pytest.raises(KeyError, match="step 89 is in the buffer, but not in this view"):
            read([95, 89])
    with pytest.raises(PermissionError, match="a view only reads"):
        view.extend([0], [0], [0], [0], [False], [False])
    assert (view.mode, repr(view)) == ("r", f"<view of {str(buffer.path)!r}: 10 steps>")
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        view.sample(1)


def test_unknown_episodes_and_empty_selections_are_refused(played, make):
    buffer, _ = played("turns", 100)
    first = buffer.select(episodes=buffer.episodes[0])
    for view, episodes in ((buffer, [0, 999]), (buffer, [-1]), (first, [1])):
        with pytest.raises(KeyError, match=f"episode {episodes[-1]} has no step here"):
            view.select(episodes=episodes)
    for view, options, words in [
        (buffer, {"episodes": []}, "empty"),
        (buffer, {"streams": set()}, "empty"),
        (buffer, {"newest": 0}, "at least 1"),
        (buffer, {"streams": [-1]}, "at least 0"),
        (buffer, {"episodes": [True, False]}, "integers"),
        (buffer, {"episodes": "0,1"}, "integers"),
        (buffer, {"episodes": played("alone", 1)[0].episodes}, "another store"),
        (first, {"streams": [0]}, "empty"),
        (buffer.select(streams=[1]), {"streams": [2]}, "empty"),
    ]:
        with pytest.raises(SchemaError, match=words):
            view.select(**options)
    for fraction in (0, 1, 10, "half"):
        with pytest.raises(SchemaError, match="fraction"):
            buffer.split(fraction)
    with pytest.raises(NotEnoughData, match="two episodes"):
        first.split(0.5)
    assert_view(buffer.select(streams=[7]), np.zeros(0, np.int64))
    assert_view(make().select(newest=5), np.zeros(0, np.int64))
    for read in (offline.statistics, lambda view: list(view.epoch(8))):
        with pytest.raises(NotEnoughData, match="the view has no live step"):
            read(buffer.select(streams=[7]))


def test_only_the_priorities_of_its_own_steps_change_through_a_view(make, fill):
    buffer = make()
    fill(buffer, 30, 10)
    buffer.info = {"tasks": ["open"]}
    view = buffer.select(episodes=[1])
    for change in (lambda: setattr(view, "info", {}), lambda: view.info.update(a=1), view.info.clear):
        with pytest.raises(ReadOnlyError, match="a view only reads"):
            change()
    view.info["tasks"].append("close")
    buffer.info["fps"] = 5
    assert view.info == buffer.info == {"tasks": ["open"], "fps": 5}
    assert view.update_priorities([[9, 10], [-1, 99]], [[2, 3], [4, 5]]) == 2
    newest = buffer.select(newest=2)
    fill(buffer, 1)
    assert newest.update_priorities([28, 29], [6, 7]) == newest.update_priorities(0, 8) == 1
    assert buffer.priorities([0, 9, 10, 28, 29]).tolist() == [1, 1, 3, 1, 7]


def episode_ids(view):
    return view.episodes.table()["id"].tolist()


def test_a_split_shares_out_whole_episodes_by_its_seed(make, fill):
    buffer = make()
    fill(buffer, 60, 3)
    train, validation = buffer.split(0.2)
    assert episode_ids(validation) == [1, 5, 14, 19]  # in every process and release
    assert sorted([*train.ids(), *validation.ids()]) == list(range(60))
    assert [len(view.episodes) for view in (*train.split(1e-9), *train.split(0.999))] == [15, 1, 1, 15]
    chosen = [episode_ids(buffer.split(0.2, seed=seed)[1]) for seed in range(150)]
    assert_frequencies(chosen, range(20))
    fill(buffer, 3, 3)
    assert len(train) + len(validation) == 60


@pytest.mark.parametrize("fraction", [0.1, 0.29, 1 / 3, 0.5, 0.8])
def test_an_episode_keeps_its_side_whichever_others_exist(make, fill, fraction):
    buffer, sides = make(capacity=900), {}

    def check(view):
        for side, part in enumerate(view.split(fraction, seed=3)):
            assert all(sides.setdefault(step, side) == side for step in part.ids().tolist())
        return len(part.episodes)

    fill(buffer, 300, 3)
    assert abs(check(buffer) - 100 * fraction) < (1 if fraction == 1 / 3 else 1e-9)
    for _ in range(9):  # it grows, and then evicts
        fill(buffer, 111, 3)
        assert abs(check(buffer) - len(buffer.episodes) * fraction) < 2
    check(buffer.select(episodes=episode_ids(buffer)[::3]))
    buffer.delete(buffer.ids()[1:300:3])  # which cuts a hundred episodes in two
    check(buffer)
    buffer.delete(buffer.ids()[:100:2])  # and leaves only the later parts of some
    buffer.close()
    mmreplay.compact(buffer.path)
    with mmreplay.open(buffer.path) as reopened:
        check(reopened)


def test_a_side_of_a_split_can_be_split_again_with_the_same_seed(make, fill):
    buffer = make()
    fill(buffer, 400, 1)
    train = buffer.split(0.25)[0]
    before = episode_ids(train.split(0.25)[1])
    assert 60 < len(before) < 90
    assert len(buffer.select(episodes=train.episodes).split(0.25)[1]) == 75
    fill(buffer, 400, 1)
    train = pickle.loads(pickle.dumps(buffer.split(0.25)[0].select(streams=[0])))
    assert [episode for episode in episode_ids(train.split(0.25)[1]) if episode < 400] == before


def test_a_few_episodes_give_two_sides_of_about_the_asked_sizes(make, fill):
    buffer = make()
    fill(buffer, 1, 1)
    for count in range(2, 14):
        fill(buffer, 1, 1)
        for fraction in (0.01, 0.1, 0.4, 0.5, 0.9):
            for seed in range(4):
                size = len(buffer.split(fraction, seed=seed)[1])
                assert 0 < size < count and abs(size - fraction * count) < 1.5


def test_a_seed_gives_the_same_batches_whatever_a_view_did_before(played):
    buffer, player = played("masked", 300, capacity=500)
    views = [view for view, _ in views_of(buffer)]
    for _ in range(12):
        player.play(23)
        for view in views:
            for prioritized in (False, True):
                options = {"prioritized": prioritized, "fields": ["id"]}
                found = [
                    [
                        own.sample(16, rng=np.random.default_rng(0), **options)["id"].tolist(),
                        own.sample_sequences(4, 5, stride=7, rng=np.random.default_rng(0), **options)[
                            "id"
                        ].tolist(),
                    ]
                    for own in (view, pickle.loads(pickle.dumps(view)))
                ]
                assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_view_works_after_a_fork_and_in_a_mixture(played):
    buffer, _ = played("turns", 200)
    views = buffer.split(0.5)
    batch = offline.mix(views, 64, fields=["id"])
    assert all(np.isin(batch["id"][batch["source"] == n], views[n].ids()).all() for n in (0, 1))
    ids = views[1].ids()
    if not (child := os.fork()):
        try:
            os._exit(int(not np.isin(views[1].sample(99)["id"], ids).all()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_plots_show_just_a_view(make, fill):
    buffer = make()
    fill(buffer, 60, 10)
    view = buffer.select(episodes=[1, 4])
    assert mmreplay.plot.returns(view).axes[0].dataLim.intervaly.tolist() == [145, 445]
    with pytest.raises(KeyError, match="no live episode has the id 0"):
        mmreplay.plot.frames(view, 0)


def test_after_a_restore_a_view_of_episodes_refuses_and_the_others_follow(played):
    buffer, player = played("turns", 150)
    buffer.checkpoint("early")
    player.play(200)
    whole, of_episodes, *others = views_of(buffer)
    for view, own in (whole, of_episodes, *others):
        assert_view(view, own(steps_of(buffer)))
    saved = pickle.dumps(of_episodes[0])
    buffer.restore("early")
    player.play(200)
    for view in (of_episodes[0], pickle.loads(saved), of_episodes[0]):
        with pytest.raises(KeyError, match="select or split again"):
            view.sample(1)
    for view, own in (whole, *others):
        assert_view(view, own(steps_of(buffer)))


@pytest.mark.parametrize("pattern", ["alone", "turns"])
def test_after_a_restore_an_old_episode_never_stands_for_a_new_one(played, pattern):
    buffer, player = played(pattern, 20)
    buffer.checkpoint("early")
    player.play(200)
    with mmreplay.open(buffer.path) as reader:
        stale = [own.episodes[-2] for own in (buffer, reader)]
        buffer.restore("early")
        player.play(400)
        for episode in stale:
            for use in (
                lambda episode: buffer.delete(episode.ids),
                lambda episode: episode.info,
                lambda episode: buffer.select(episodes=[episode]),
                lambda episode: mmreplay.plot.frames(buffer, episode),
            ):
                with pytest.raises(KeyError, match="take `episodes` again"):
                    use(episode)
    assert len(buffer) == 420


def test_an_episode_gives_no_ids_of_steps_that_are_gone(make, fill):
    buffer = make(capacity=30)
    fill(buffer, 30, 10)
    evicted, cut, whole = buffer.episodes
    fill(buffer, 1)
    buffer.delete([15])
    for episode in (evicted, cut):
        with pytest.raises(KeyError, match="evicted or deleted"):
            _ = episode.ids
    assert whole.ids.tolist() == list(range(20, 30))


def test_a_view_refuses_only_if_a_crash_lost_one_of_its_episodes(played, tmp_path):
    buffer, player = played("turns", 150)
    buffer.flush()
    wait_for_sealing(buffer)
    shutil.copytree(buffer.path, tmp_path / "survived")
    player.play(150)
    early, late = (buffer.select(episodes=buffer.episodes[row]) for row in (0, -1))
    ids, early, late = early.ids(), pickle.dumps(early), pickle.dumps(late)
    buffer.close()
    shutil.rmtree(buffer.path)
    (tmp_path / "survived").rename(buffer.path)
    with mmreplay.open(buffer.path, "a") as buffer:
        engine_of(buffer).options.checks_loop = False
        Player(buffer, "turns", seed=1).play(300)
    assert_view(pickle.loads(early), ids[ids < 150])
    with pytest.raises(KeyError, match="select or split again"):
        pickle.loads(late).ids()


def test_a_view_takes_no_memory_for_each_step(make, fill, monkeypatch):
    monkeypatch.undo()
    buffer = make()
    fill(buffer, 1 << 20, 1 << 14)
    buffer.split(0.5)[0].sample(1)
    tracemalloc.start()
    views = buffer.split(0.5)
    steps = [len(view) for view in views if view.sample(1)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert steps == [1 << 19, 1 << 19] and peak < len(buffer) // 2


@pytest.fixture
def steps_read(monkeypatch):
    counts, read = [], Index._read
    monkeypatch.setattr(Index, "_read", lambda self, a, b: counts.append(b - a) or read(self, a, b))
    return counts


def test_a_growing_store_is_not_read_again(played, steps_read):
    buffer, player = played("masked", 2000, capacity=2000)
    view = buffer.select(streams=[1])
    assert len(view) and sum(steps_read) == 2000
    for _ in range(128):
        player.play(1)
        assert view.sample(1) and buffer.episodes
    assert sum(steps_read) < 2000 + 128 * 16


def assert_reopened(path, steps_read, most):
    steps_read.clear()
    with mmreplay.open(path) as buffer:
        assert_episodes(buffer, buffer.ids())
    assert 0 < sum(steps_read) <= most


def test_a_new_handle_reads_only_the_steps_that_the_saved_index_lacks(played, steps_read, fingerprint):
    buffer, _ = played("masked", 1500, capacity=1000)
    buffer.close()
    before = fingerprint(buffer.path)
    assert_reopened(buffer.path, steps_read, 64)
    assert fingerprint(buffer.path) == before
    mmreplay.compact(buffer.path)
    assert_reopened(buffer.path, steps_read, 64)
    assert mmreplay.verify(buffer.path)["ok"]


def test_a_stale_torn_or_missing_index_gives_the_same_table(played, steps_read):
    buffer, player = played("turns", 300)
    buffer.checkpoint("early")
    player.play(300)
    buffer.close()
    file = buffer.path / "journal" / "episodes"
    stale = file.read_bytes()
    with mmreplay.open(buffer.path, "a") as buffer:
        buffer.restore("early")
        engine_of(buffer).options.checks_loop = False
        Player(buffer, "turns", seed=1).play(300)
    fresh = file.read_bytes()
    flipped = fresh[:-99] + bytes([fresh[-99] ^ 1]) + fresh[-98:]
    for content, most in ((fresh, 32), (stale, 400), (fresh[:-9], 600), (flipped, 600), (b"", 600)):
        file.write_bytes(content)
        assert_reopened(buffer.path, steps_read, most)
    file.unlink()
    assert_reopened(buffer.path, steps_read, 600)


def test_a_handle_that_closes_while_another_saves_the_index_leaves_that_alone(
    played, steps_read, monkeypatch
):
    buffer, _ = played("turns", 600)
    buffer.flush()
    other, rename, renamed = mmreplay.open(buffer.path, "a"), disk.rename, []

    def close_the_other_first(source, target):
        if target.name == "episodes":
            other.close()
            renamed.append(source.exists())
        rename(source, target)

    monkeypatch.setattr(disk, "rename", close_the_other_first)
    buffer.close()
    assert renamed == [True]
    assert_reopened(buffer.path, steps_read, 32)


def test_the_saved_index_follows_deletions_updates_and_restores(played, steps_read):
    buffer, _ = played("turns", 1000, ending=0.001)
    buffer.checkpoint("whole")
    buffer.close()
    for change in (
        lambda buffer: buffer.delete([10]),  # which renames an episode in every later segment
        lambda buffer: buffer.update([300], {"reward": [99]}),
        lambda buffer: buffer.restore("whole"),
    ):
        with mmreplay.open(buffer.path, "a") as writer:
            change(writer)
            assert_reopened(buffer.path, steps_read, 1000)
        assert_reopened(buffer.path, steps_read, 32)


def test_returns_nest_like_the_reward(make):
    space = spaces.Dict(b=spaces.Box(0, 9, (2, 3)), a=spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]))
    buffer, rng = make(reward_space=space), np.random.default_rng(0)
    rewards = {"b": rng.integers(9, size=(300, 2, 3)), "a": tuple(rng.integers(9, size=(2, 300)))}
    steps = np.arange(300)
    buffer.extend(
        steps, steps % 4, rewards, steps + 1000 * (steps % 100 == 99) + 1, steps % 100 == 99, steps < 0
    )
    returns = buffer.episodes.table()["return"]
    assert (returns["b"] == rewards["b"].reshape(3, 100, 2, 3).sum(1)).all()
    assert (np.array(returns["a"]) == np.reshape(rewards["a"], (2, 3, 100)).sum(2)).all()
