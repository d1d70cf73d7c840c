"""Each sampler draws with the probabilities that it promises. All draws are seeded."""

import numpy as np
import pytest
from frequencies import assert_frequencies, draws
from model import Model, play
from scipy import stats

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Irregular play earns the warnings.


@pytest.fixture
def played(make):
    """A wrapped buffer of three irregular streams with uneven priorities, and its twin."""
    buffer, model = make(capacity=150), Model(150)
    play(buffer, model, 400, streams=3, irregular=0.1, ending=0.1)
    priorities = np.random.default_rng(0).uniform(0.2, 10, 150)
    buffer.update_priorities(model.ids(), priorities)
    model.update_priorities(model.ids(), priorities)
    return buffer, model


def test_the_check_notices_a_bias_of_a_fifth():
    masses = np.repeat([1.0, 1.2], 75)
    drawn = np.random.default_rng(0).choice(150, 200 * 256, p=masses / masses.sum())
    assert_frequencies(drawn, range(150), masses)
    with pytest.raises(AssertionError):
        assert_frequencies(drawn, range(150))


def test_uniform_draws_are_uniform_over_the_live_steps(make, fill):
    buffer = make(capacity=100)
    fill(buffer, 257, episode_length=7)
    assert_frequencies(draws(buffer.sample, 256), range(157, 257))


def test_uniform_draws_are_independent_and_with_replacement(make, fill):
    buffer = make()
    fill(buffer, 8)
    ids = draws(buffer.sample, 2, rounds=2000)
    assert_frequencies(ids[:, 0] * 8 + ids[:, 1], range(64))
    assert_frequencies(ids[0::2, 0] * 8 + ids[1::2, 0], range(64))


@pytest.mark.parametrize("alpha", [0.0, 0.6, 1.0])
@pytest.mark.parametrize(("size", "rounds"), [(1, 3000), (256, 100)])
def test_prioritized_draws_follow_priority_to_the_alpha(make, fill, alpha, size, rounds):
    buffer = make(capacity=20, alpha=alpha)
    fill(buffer, 33)
    priorities = np.arange(1.0, 21)
    buffer.update_priorities(buffer.ids(), priorities)
    drawn = draws(buffer.sample, size, rounds=rounds, prioritized=True)
    assert_frequencies(drawn, range(13, 33), (priorities + 1e-6) ** alpha)


def test_a_zero_priority_keeps_a_small_chance(make, fill):
    buffer = make(alpha=1.0)
    fill(buffer, 3)
    buffer.update_priorities([0, 1, 2], [0, 1e-6, 4e-6])
    assert_frequencies(draws(buffer.sample, 64, prioritized=True), range(3), [1, 2, 5])


def test_prioritized_batches_are_stratified(make, fill):
    buffer = make(alpha=1.0)
    fill(buffer, 50)
    priorities = np.arange(1.0, 51)
    buffer.update_priorities(buffer.ids(), priorities)
    for ids in draws(buffer.sample, 500, rounds=20, prioritized=True):
        assert np.abs(np.bincount(ids, minlength=50) - 500 * priorities / priorities.sum()).max() < 2


def test_new_steps_are_drawn_at_the_largest_priority_so_far(make, fill):
    buffer = make(capacity=12, alpha=1.0)
    fill(buffer, 10)
    buffer.sample(1, prioritized=True)
    buffer.update_priorities([0, 9], [5.0, 2.0])
    fill(buffer, 6)
    assert_frequencies(draws(buffer.sample, 64, prioritized=True), range(4, 16), [1] * 5 + [2] + [5] * 6)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_ineligible_windows_do_not_favour_their_neighbours(played, n_step, prioritized):
    buffer, model = played
    eligible = model.drawable(n_step)
    assert len(eligible) < len(buffer)
    drawn = draws(buffer.sample, 256, n_step=n_step, gamma=0.9, prioritized=prioritized)
    assert_frequencies(drawn, eligible, model.masses(eligible) if prioritized else None)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("layout", ["transitions", "observations"])
@pytest.mark.parametrize(("boundary", "stride"), [("within", 1), ("within", 2), ("pad", 3), ("cross", 2)])
def test_sequence_starts_are_spread_over_the_eligible_steps(played, boundary, stride, layout, prioritized):
    buffer, model = played
    options = {"boundary": boundary, "stride": stride, "layout": layout}
    eligible = model.sequence_starts(4, **options)
    drawn = draws(buffer.sample_sequences, 256, 4, rounds=100, prioritized=prioritized, **options)
    assert_frequencies(drawn[..., 0], eligible, model.masses(eligible) if prioritized else None)


@pytest.mark.parametrize("prioritized", [False, True])
def test_five_eligible_steps_in_fifty_thousand_are_found_and_drawn_fairly(make, fill, prioritized):
    buffer = make(alpha=1.0)
    eligible, priorities = [0, 7, 20_000, 20_001, 49_999], [0.01, 0.02, 0.03, 0.04, 0.05]
    fill(buffer, 50_000, has_next_obs=np.isin(np.arange(50_000), eligible))
    buffer.update_priorities(eligible, priorities)
    drawn = draws(buffer.sample, 64, rounds=30, prioritized=prioritized)
    assert_frequencies(drawn, eligible, priorities if prioritized else None)


@pytest.mark.parametrize("prioritized", [False, True])
def test_the_one_long_episode_among_thousands_is_found_and_drawn_fairly(make, fill, prioritized):
    buffer = make(alpha=1.0)
    fill(buffer, 20_000, episode_length=2)
    fill(buffer, 10, episode_length=10, priority=np.arange(1, 11) / 100)
    fill(buffer, 20_000, episode_length=2)
    drawn = draws(buffer.sample_sequences, 64, 7, rounds=30, prioritized=prioritized)
    assert_frequencies(drawn[..., 0], range(20_000, 20_004), [1, 2, 3, 4] if prioritized else None)


@pytest.mark.parametrize("count", [5, 12])
def test_a_shuffled_epoch_puts_any_step_anywhere(make, fill, count):
    buffer = make()
    fill(buffer, count)
    orders = np.stack([next(buffer.epoch(count, seed=seed, fields=["id"]))["id"] for seed in range(1500)])
    assert_frequencies(orders * count + np.arange(count), range(count**2))
    pairs = [a * count + b for a in range(count) for b in range(count) if a != b]
    assert_frequencies(orders[:, 0] * count + orders[:, 1], pairs)


@pytest.mark.parametrize("count", [4097, 9000, 16384, 70_001])
def test_a_long_epoch_has_each_step_once_and_neighbours_are_unrelated(make, fill, count):
    fill(buffer := make(), count)
    for size in (7, 5000, 10**6):
        order = np.concatenate([batch["id"] for batch in buffer.epoch(size, seed=size, fields=["id"])])
        np.testing.assert_array_equal(np.sort(order), np.arange(count))
        for values in (order * 16 // count, order % 16):
            pairs = np.bincount(values[:-1] * 16 + values[1:], minlength=256)
            assert stats.chisquare(pairs).pvalue > 1e-4


@pytest.mark.parametrize(("streams", "shards"), [(4, 4), (16, 2), (6, 3), (64, 8)])
def test_each_shard_of_an_epoch_has_its_share_of_every_stream(make, streams, shards):
    buffer, zeros = make(), np.zeros(streams, int)
    for _ in range(400):
        buffer.add_vector(zeros, zeros, zeros, zeros, zeros, zeros)
    for shard in range(shards):
        (batch,) = buffer.epoch(10**6, shard=(shard, shards), fields=["stream"])
        assert len(batch["stream"]) == 400 * streams // shards
        assert stats.chisquare(np.bincount(batch["stream"], minlength=streams)).pvalue > 1e-4
