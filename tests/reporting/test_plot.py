"""The plots show the numbers that are in the store."""

import io
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure
from PIL import Image

import mmreplay
from mmreplay import plot
from mmreplay.reporting import reading

pytestmark = pytest.mark.filterwarnings("error")
WHOLE_STORE = [plot.returns, plot.lengths, plot.actions, plot.priorities]


def act(buffer, actions, **options):
    steps, no = np.arange(len(actions)), np.zeros(len(actions), bool)
    return buffer.extend(steps, actions, np.zeros(len(actions)), steps + 1, no, no, **options)


def bars(axes):
    return {round(bar.get_center()[0], 6): bar.get_height() for bar in axes.patches}


def words(figure):
    """Also renders it, which is when bad text and bad ranges fail."""
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [
        text for axes in figure.axes for text in (axes.get_title("left"), *(t.get_text() for t in axes.texts))
    ]


def filmed(make, frames, space, **options):
    buffer, no = make(space, **options), np.zeros(len(frames) - 1, bool)
    buffer.extend(frames[:-1], no, no, frames[1:], no, no)
    return buffer


def test_returns_are_drawn_where_their_episodes_end(make, fill):
    buffer = make()
    fill(buffer, 63, 2)
    complete, incomplete, mean = plot.returns(buffer).axes[0].lines
    assert complete.get_xydata().tolist() == [[2 * e + 2, 4 * e + 1] for e in range(31)]
    assert incomplete.get_xydata().tolist() == [[63, 62]]
    np.testing.assert_allclose(mean.get_xydata(), [[2 * e + 2, 4 * (e - 2) + 1] for e in range(4, 31)])


def test_a_single_outlier_among_many_returns_stays_in_sight(make):
    buffer, steps, yes = make(), np.arange(9000), np.ones(9000, bool)
    rewards = np.zeros(9000)
    rewards[[17, 4321, 5000]] = np.nan, 77, np.inf
    buffer.extend(steps, steps % 4, rewards, -steps - 1, yes, ~yes)
    figure = plot.returns(buffer)
    assert figure.axes[0].collections[0].get_paths()[0].vertices[:, 1].max() == 77
    assert "2 not finite, left out" in words(figure)


def test_lengths_and_discrete_actions_are_counted_exactly(make, fill):
    buffer = make(action_space=spaces.Discrete(6, start=-1))
    fill(buffer, 23, 5)
    assert bars(plot.lengths(buffer).axes[0]) == {3: 1, 4: 0, 5: 4}
    assert bars(plot.actions(buffer).axes[0]) == {-1: 0, 0: 6, 1: 6, 2: 6, 3: 5, 4: 0}


def test_a_bar_too_low_to_see_gets_a_dot(make):
    buffer = make()
    act(buffer, [0] * 500 + [1] * 5 + [3])
    assert plot.actions(buffer).axes[0].collections[0].get_offsets().tolist() == [[3, 1]]


def test_continuous_actions_match_numpys_histogram_across_pieces(make, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1000)
    buffer = make(action_space=spaces.Box(-1, 1, (2,), np.float64))
    actions = np.random.default_rng(0).normal(0, [1, 0.1], (1000, 2))
    actions[5, 0] = np.nan
    act(buffer, actions)
    figure = plot.actions(buffer)
    for axes, column in zip(figure.axes, actions.T, strict=True):
        assert list(bars(axes).values()) == np.histogram(column[np.isfinite(column)], 40)[0].tolist()
    assert [[line.get_xdata()[0] for line in axes.lines] for axes in figure.axes] == [[-1, 1], []]
    assert words(figure) == ["action[0]", "1 not finite, left out", "action[1]"]


@pytest.mark.parametrize(
    "values, drawn",
    [
        ([0.25, 0.25], 2),
        ([np.nan, np.inf], 0),
        ([-1.7e308, 1.7e308, -1e300, 1e300], 2),
        ([1e16, 1e16 + 2], 2),
        ([0, 5e-324], 2),
        ([-(2.0**39), 2.0**39], 2),
    ],
)
def test_extreme_values_are_drawn_or_counted_as_left_out(make, values, drawn):
    buffer = make(action_space=spaces.Box(-np.inf, np.inf, (), np.float64))
    act(buffer, values)
    figure = plot.actions(buffer)
    assert sum(bar.get_height() for bar in figure.axes[0].patches) == drawn
    assert any("left out" in text for text in words(figure)) == (drawn < len(values))


def test_widely_spread_priorities_get_a_logarithmic_axis(make):
    buffer = make()
    act(buffer, [0] * 5, priority=[0, 1e-4, 1e-4, 0.5, 100])
    figure = plot.priorities(buffer)
    (axes,) = figure.axes
    assert axes.get_xscale() == "log" and "1 step at 0, left out" in words(figure)
    assert [bar.get_height() for bar in axes.patches if bar.get_height()] == [2, 1, 1]


def test_every_kind_of_action_and_reward_gets_its_panels_and_names_stay_text(make):
    parts = [spaces.MultiDiscrete([2, 3], start=[5, 0]), spaces.MultiBinary(1), spaces.Text(4)]
    action_space = spaces.Dict({"$\\bad{$": spaces.Tuple(parts), "z\x1b": spaces.Box(0, 1, (), np.bool_)})
    buffer = make(action_space=action_space, reward_space=spaces.Dict(a=spaces.Box(0, 9, (2,))))
    buffer.add(0, {"$\\bad{$": ([6, 0], [1], "x"), "z\x1b": True}, {"a": [3, 4]}, 1, True, False)
    figure = plot.actions(buffer)
    assert words(figure) == [
        *(f"action/$\\bad{{$/{end}" for end in ("0[0]", "0[1]", "1[0]")),
        "action/z\\x1b",
    ]
    assert [bars(axes) for axes in figure.axes] == [{5: 0, 6: 1}, {0: 1, 1: 0, 2: 0}, *[{0: 0, 1: 1}] * 2]
    assert [axes.lines[0].get_ydata()[0] for axes in plot.returns(buffer).axes] == [3, 4]


def test_a_plot_says_why_it_has_nothing_to_show(make):
    assert all("The store is empty" in words(draw(make())) for draw in WHOLE_STORE)
    buffer = make(spaces.Text(3), None, reward_space=None)
    buffer.add("a", None, None, "b", True, False)
    assert "The store has no rewards" in words(plot.returns(buffer))
    assert "The store has no actions" in words(plot.actions(buffer))
    assert "The field is text" in words(plot.frames(buffer, 0))


def test_atari_frames_are_the_newest_of_each_stack(make, atari_play, tmp_path):
    buffer = make(*atari_play[:2])
    for step in atari_play[2]:
        buffer.add(*step)
    newest = np.array([step[0][-1] for step in atari_play[2][250:500]])
    figure = plot.frames(buffer, 1, count=4)
    for axes, t in zip(figure.axes, [0, 83, 166, 249], strict=True):
        assert axes.get_title() == f"t = {t}"
        assert (axes.images[0].get_array() == newest[t, ..., None]).all()
    film = plot.animation(buffer, buffer.episodes[1])
    assert film.frames.shape == (250, 84, 84, 3) and (film.frames == newest[..., None]).all()
    film.save(tmp_path / "film.gif")
    gif = Image.open(io.BytesIO((tmp_path / "film.gif").read_bytes()))
    gif.seek(gif.n_frames - 1)
    assert (np.asarray(gif.convert("L")) == newest[-1]).all()
    assert 'src="data:image/gif;base64,' in film._repr_html_()
    with pytest.raises(mmreplay.SchemaError, match="must end in .gif"):
        film.save(tmp_path / "film.mp4")


@pytest.mark.parametrize(
    "shape, stack, expected",
    [
        ((16, 20), None, lambda x: x[..., None]),
        ((16, 20, 1), None, lambda x: x),
        ((16, 20, 3), None, lambda x: x),
        ((16, 20, 4), None, lambda x: x[..., 3:]),
        ((3, 16, 20), None, lambda x: x.transpose(1, 2, 0)),
        ((3, 16, 20), 3, lambda x: x[2, ..., None]),
        ((9, 16, 20), 3, lambda x: x[6:].transpose(1, 2, 0)),
        ((4, 16, 20, 3), None, lambda x: x[3]),
        ((4, 16, 20, 1), None, lambda x: x[3]),
        ((7, 7, 3), None, lambda x: x),
    ],
)
def test_each_image_layout_is_understood(make, shape, stack, expected):
    frames = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    buffer = filmed(make, frames, spaces.Box(0, 255, shape, np.uint8), frame_stack=stack)
    assert (plot.animation(buffer, 0).frames[0] == expected(frames[0])).all()


def test_float_frames_share_one_scale_and_nan_is_magenta(make):
    frames = np.broadcast_to(np.array([-2.0, 0, 8, 0])[:, None, None], (4, 16, 16)).copy()
    frames[1, 0, 0] = np.nan
    shown = plot.animation(filmed(make, frames, spaces.Box(-9, 9, (16, 16))), 0).frames
    assert shown[:, 5, 5, 0].tolist() == [0, 51, 255] and shown[1, 0, 0].tolist() == [255, 0, 255]


def test_vectors_are_drawn_as_curves_in_the_callers_figure(make):
    values, figure = np.arange(12.0).reshape(6, 2), Figure()
    buffer = filmed(make, values, spaces.Box(0, 99, (2,)))
    assert plot.frames(buffer, 0, figure=figure) is figure
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == values[:-1].T.tolist()


def test_bad_arguments_are_named(make, fill):
    buffer, other = make(), make()
    fill(buffer, 3), fill(other, 3)
    for error, message, call in [
        (KeyError, "no live episode has the id 7", lambda: plot.frames(buffer, 7)),
        (ValueError, "another store", lambda: plot.frames(buffer, other.episodes[0])),
        (ValueError, "the fields are obs, action", lambda: plot.frames(buffer, 0, field="camera")),
        (ValueError, "obs is no image", lambda: plot.animation(buffer, 0)),
        (ValueError, "count must be at least 1", lambda: plot.frames(buffer, 0, count=0)),
        (ValueError, "expected a buffer", lambda: plot.returns(buffer.path)),
        (ValueError, "not Axes", lambda: plot.returns(buffer, figure=Figure().add_subplot())),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_steps_that_were_just_evicted_are_passed_over(make, fill):
    buffer = make(capacity=7)
    ids = fill(buffer, 10)
    batches = reading.fetch(buffer, ids, [], "id")
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == list(range(3, 10))


def test_a_million_steps_are_plotted_without_being_held(make, fill):
    buffer = make()
    fill(buffer, 10)
    plot.actions(buffer), plot.priorities(buffer)  # so that imports and the tree's start are not counted
    fill(buffer, 1_000_000, 1000)
    buffer.priorities([0])
    for draw in (plot.actions, plot.priorities):
        tracemalloc.start()
        figure = draw(buffer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(bars(figure.axes[0]).values()) == len(buffer) and peak < 4 * len(buffer)


def test_numbers_that_vary_are_plotted_before_constant_ones(make):
    wide, values = spaces.Box(-9, 9, (30,)), np.zeros((6, 30), np.float32)
    values[:, 3], values[5, 27], values[:, 29] = np.nan, 1, np.arange(6)
    buffer, ends = make(wide, wide, reward_space=wide), np.arange(5) == 1
    buffer.extend(values[:-1], values[1:], values[1:], values[1:], ends, ends)
    for figure, name in ((plot.actions(buffer), "action"), (plot.returns(buffer), "Returns of reward")):
        titles = [axes.get_title("left") for axes in figure.axes]
        assert titles == [f"{name}[{index}]" for index in (27, 29, *range(22))]
    [axes] = plot.frames(buffer, 1).axes
    assert [text.get_text() for text in axes.get_legend().texts] == [f"[{i}]" for i in (29, *range(7))]
    assert axes.lines[0].get_ydata().tolist() == [2, 3, 4]
