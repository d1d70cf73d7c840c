"""`mmreplay.torch.Dataset` with real loader workers and real ranks."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from model import assert_same, map_leaves

import mmreplay
from mmreplay import NotEnoughData, SchemaError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from mmreplay.torch import Dataset  # noqa: E402


@pytest.fixture
def buffer(make, fill):
    """The live ids are 7 to 103, so one of four readers has a step more than fits three batches of 8."""
    buffer = make(capacity=97)
    fill(buffer, 104, 10)
    return buffer


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_step_comes_once_an_epoch_in_an_order_that_torchs_seed_decides(buffer, workers, persistent):
    def run(seed):
        torch.manual_seed(seed)
        context = "fork" if workers else None
        options = {
            "num_workers": workers,
            "persistent_workers": persistent,
            "multiprocessing_context": context,
        }
        loader = DataLoader(Dataset(buffer, 8), batch_size=None, **options)
        return [tuple(joined(ids_of(loader))) for _ in range(2)]

    first, again, other = run(0), run(0), run(1)
    assert all(sorted(order) == list(range(7, 104)) for order in first + other)
    assert first == again and len(set(first + other)) == 4


RANKS = """
    import json, os, sys
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader
    from mmreplay.torch import Dataset

    def draw(buffer, batch, rng):
        return {**batch, "draws": [int(rng.integers(1 << 60)), *buffer.sample(20)["id"].tolist()]}

    def train(rank, dataset, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/group", 2), rank=rank, world_size=2)
        torch.manual_seed(0)  # the same in both ranks, as is usual
        epochs = []
        for context, persistent in (("fork", False), ("spawn", True)):
            options = {"multiprocessing_context": context, "persistent_workers": persistent}
            loader = DataLoader(dataset, batch_size=None, num_workers=2, **options)
            for _ in range(2):
                epochs.append([(batch["id"].tolist(), batch["draws"]) for batch in loader])
        gathered = [None, None]
        dist.all_gather_object(gathered, epochs)
        if rank == 0:
            print(json.dumps(gathered))
        dist.destroy_process_group()

    if __name__ == "__main__":
        dataset = Dataset(sys.argv[1], 8, batches="equal", transform=draw)  # before there is a group
        torch.multiprocessing.start_processes(train, (dataset, sys.argv[2]), 2, start_method="fork")
"""


def test_two_ranks_of_two_workers_share_each_epoch_and_no_random_stream(buffer, run_python, tmp_path):
    ranks = json.loads(run_python(RANKS, buffer.path, tmp_path))
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second) == 7
        assert sorted(joined(ids for ids, _ in first + second)) == list(range(7, 104))
    epochs = joined(ranks)
    assert len({tuple(joined(ids for ids, _ in epoch)) for epoch in epochs}) == 8
    draws = [draws for _, draws in joined(epochs)]
    assert len({numbers[0] for numbers in draws}) == len({tuple(numbers[1:]) for numbers in draws}) == 56


@pytest.mark.parametrize("size", [2, 3, 8, 100])
def test_equal_batches_keep_each_step_once_with_several_writers(make, size):
    buffer = make(writers=3)
    writers = [buffer, mmreplay.open(buffer.path, "a"), mmreplay.open(buffer.path, "a")]
    for writer, step in np.ndindex(3, 17):
        writers[writer].add(step, 0, 0, step + 1, False, False)
    ranks = [ids_of(Dataset(buffer, size, batches="equal", shard=(rank, 4))) for rank in range(4)]
    assert {len(batches) for batches in ranks} == {-(-15 // size)}
    assert all(1 <= len(ids) <= size for ids in joined(ranks))
    assert sorted(joined(joined(ranks))) == buffer.ids().tolist()
    for writer in writers:
        writer.close()


@pytest.mark.parametrize("count", [1, 5, 31])
def test_a_number_of_batches_gives_that_many_full_ones(buffer, count):
    dataset = Dataset(buffer, 8, batches=count, shard=(1, 2))
    batches = ids_of(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"))
    assert [len(set(ids)) for ids in batches] == [8] * count
    assert len(set(joined(batches))) >= min(8 * count, 48)
    assert set(joined(batches)) <= set(next(buffer.epoch(1000, shard=(1, 2)))["id"].tolist())


def test_too_few_steps_raise_in_every_rank_instead_of_hanging(buffer):
    for rank in range(2):
        with pytest.raises(NotEnoughData, match="larger batches"):
            list(Dataset(buffer, 1, batches="equal", shard=(rank, 2)))
        with pytest.raises(NotEnoughData, match="a batch of 64"):
            list(Dataset(buffer, 64, batches=3, shard=(rank, 2)))


def test_each_epoch_sees_the_newest_steps_also_through_a_pickle(buffer, fill):
    dataset = pickle.loads(pickle.dumps(Dataset(buffer, 50, shuffle=False, fields=iter(["id"]))))
    fill(buffer, 3)
    assert joined(ids_of(dataset)) == list(range(10, 107))


def test_batches_are_tensors_with_text_and_n_step_rewards(make):
    buffer = make(spaces.Dict({"task": spaces.Text(5), "x": spaces.Discrete(9)}))
    for x in range(2):
        buffer.add({"task": "go", "x": x}, 0, 2, {"task": "go", "x": x + 1}, False, False)
    [batch] = DataLoader(Dataset(buffer.path, 4, shuffle=False, n_step=2, gamma=0.5), batch_size=None)
    assert batch["obs"]["task"].tolist() == ["go", "go"]
    assert torch.equal(batch["reward"], torch.tensor([3.0, 2.0]))


@pytest.mark.parametrize(
    "options", [{"batches": "even"}, {"batches": 0}, {"shard": (2, 2)}, {"n_step": 2}, {"transform": 1}]
)
def test_bad_arguments_are_refused_before_a_worker_starts(buffer, options):
    with pytest.raises(SchemaError, match=next(iter(options))):
        Dataset(buffer, 8, **options)


def test_ranks_with_different_numbers_of_workers_still_share_each_step_once(make, fill):
    fill(buffer := make(capacity=300), 411)
    shards = [(0, 2, 0, 1), *((1, 2, worker, 3) for worker in range(3))]
    batches = [batch["id"].tolist() for shard in shards for batch in buffer.epoch(16, shard=shard)]
    assert sorted(joined(batches)) == buffer.ids().tolist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("batches", "length"), [(None, 3), ("equal", 3), (5, 5)])
def test_the_length_is_the_number_of_batches_with_any_workers(buffer, workers, batches, length):
    context = "fork" if workers else None
    dataset = Dataset(buffer, 33, batches=batches)  # by ids, each of two workers would have two batches
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context)
    assert len(loader) == len(found := ids_of(loader)) == length
    assert batches == 5 or sorted(joined(found)) == list(range(7, 104))


def test_the_length_follows_the_store(buffer):
    dataset = Dataset(buffer, 10)
    assert len(dataset) == 10
    buffer.trim(84)
    assert len(dataset) == len(ids_of(dataset)) == 2


def test_by_default_a_rank_that_lacks_a_batch_repeats_a_step(buffer):
    ranks = [ids_of(Dataset(buffer, 1, shard=(rank, 2))) for rank in range(2)]
    assert [len(batches) for batches in ranks] == [49, 49]
    assert set(joined(joined(ranks))) == set(range(7, 104))


@pytest.mark.parametrize("batches", [None, 4])
def test_with_gamma_no_rank_gets_a_step_whose_outcome_is_unknown(make, batches):
    buffer, steps = make(), np.arange(60)
    known = steps % 3 < 2
    buffer.extend(steps, steps % 4, steps, steps + 1, steps < 0, ~known, has_next_obs=known)
    datasets = [Dataset(buffer, 8, batches=batches, gamma=0.9, shard=(rank, 2)) for rank in range(2)]
    ranks = [ids_of(dataset) for dataset in datasets]
    assert len(ranks[0]) == len(ranks[1]) == len(datasets[0]) == (batches or 3)
    ids = joined(joined(ranks))
    assert known[ids].all() and (batches or sorted(ids) == steps[known].tolist())


def test_a_rank_passes_over_steps_that_are_evicted_meanwhile(buffer):
    batches = iter(Dataset(buffer, 8, shard=(0, 2)))
    seen = next(batches)["id"].tolist()
    buffer.trim(50)
    live = next(buffer.epoch(100, shard=(0, 2)))["id"].tolist()
    assert sorted(joined(ids_of(batches))) == sorted(set(live) - set(seen))


@pytest.fixture
def small(make):
    """Its 12 steps have the observations 1000 to 1011, in one episode."""
    small, t = make(), np.arange(12)
    small.extend(1000 + t, t % 4, t, 1001 + t, t == 11, t < 0)
    return small


def rows_of(batches, source):
    return joined(batch["id"][batch["source"] == source].tolist() for batch in batches)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_mixture_keeps_its_shares_and_goes_through_each_source(buffer, small, workers, context):
    for handle, task in ((buffer, "large"), (small, "small")):
        for episode in handle.episodes:
            handle.set_episode_info(episode.id, {"task": task})
    small.flush()  # for the handle that its path opens
    options = {"fields": ["id", "info/task"], "windows": {"obs": range(-1, 3)}}
    buffer = buffer.select(episodes=range(9))  # the steps 7 to 89
    dataset = Dataset([buffer, small.path], 8, shares=[3, 1], **options)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers, multiprocessing_context=context)
    batches = list(loader)
    assert len(batches) == len(loader) == 12  # for 83 + 12 steps
    for batch in batches:
        assert sorted(batch["source"].tolist()) == [0] * 6 + [1] * 2
        for number, source in enumerate((buffer, small)):
            rows = (batch["source"] == number).numpy()
            expected = source.get(batch["id"].numpy()[rows], **options)
            assert_same(
                map_leaves(lambda leaf, rows=rows: np.asarray(leaf)[rows], batch),
                expected | {"source": np.full(rows.sum(), number)},
            )
    assert len(set(rows_of(batches, 0))) == 72
    assert set(np.bincount(rows_of(batches, 1), minlength=12)) == {2}


def test_ranks_share_out_each_source_of_a_mixture(buffer, small):
    ranks = [list(Dataset((buffer, small), 6, shard=(rank, 2))) for rank in range(2)]
    assert [len(batches) for batches in ranks] == [10, 10]
    for source in (0, 1):
        first, second = (rows_of(batches, source) for batches in ranks)
        assert len(first) == len(second) == 30 and not set(first) & set(second)
    with pytest.raises(NotEnoughData, match="the 12 steps from"):
        for rank in range(13):
            list(Dataset([buffer, small], 6, shard=(rank, 13)))


def test_torchs_seed_decides_a_mixture_and_a_small_share_holds_on_average(buffer, small, make):
    def run(seed):
        torch.manual_seed(seed)
        return list(Dataset([buffer, small, make()], 4, shares=[19, 1, 0], batches=200, fields=["id"]))

    first = run(0)
    assert ids_of(first) == ids_of(run(0)) != ids_of(run(1))
    assert 20 < len(rows_of(first, 1)) < 60 and not rows_of(first, 2)


def test_a_mixtures_batches_stay_full_while_steps_are_evicted(buffer, small):
    def count(buffers, batch, rng):
        return batch | {"live": np.array([len(own) for own in buffers])}

    batches = iter(Dataset([buffer, small], 8, batches=9, transform=count))
    next(batches)
    buffer.trim(100)
    rest = list(batches)
    assert rest[0]["live"].tolist() == [4, 12]
    assert len(rows_of(rest, 0)) == 32 and set(rows_of(rest, 0)) == {100, 101, 102, 103}


def test_a_bad_mixture_is_refused_before_a_worker_starts(buffer, make):
    for sources, options, message in [
        ([], {}, "at least one"),
        ([buffer, 3], {}, "not 3"),
        (buffer, {"shares": [1]}, "needs a list"),
        ([buffer, buffer], {"shares": [1]}, "each of the 2"),
        ([buffer, buffer], {"batches": "equal"}, "repeats"),
        ([buffer, make(spaces.Box(0, 1, (3,)))], {}, "obs is int64"),
    ]:
        with pytest.raises(SchemaError, match=message):
            Dataset(sources, 8, **options)


def test_ranks_get_windows_of_their_own_steps(buffer):
    windows = {"obs": [-1, 0], "action": range(3)}
    for batch in Dataset(buffer, 16, shard=(1, 2), windows=windows):
        assert_same(map_leaves(np.asarray, batch), buffer.get(batch["id"], windows=windows))
