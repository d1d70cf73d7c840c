"""`copy` merges, filters and splits by episode, and changes nothing else."""

import json
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from played import NESTED, NUMBER, assert_same, episodes, play

import mmreplay
from mmreplay_cli.main import main


def assert_copied(dest, *sources):
    wanted = [episode for source in sources for episode in episodes(source)]
    for (found, found_info, found_ending), (arrays, info, ending) in zip(episodes(dest), wanted, strict=True):
        assert_same(found, {**arrays, "t": arrays["t"] - arrays["t"][0]})
        assert found_info == ({**info, "has_start": False} if arrays["t"][0] else info)
        assert found_ending == ending.replace("open", "cut")


def returns(path):
    with mmreplay.open(path) as buffer:
        return buffer.episodes.table()["return"].tolist()


@pytest.fixture
def scored(make):
    """Makes a store with an episode for each return. The nth has n % 4 + 1 steps."""

    def scored(values):
        buffer = make()
        for number, value in enumerate(values):
            steps = np.arange(number % 4 + 1)
            last = steps == steps[-1]
            buffer.extend(steps, steps, np.where(last, value, 0), steps + 1, last, last & False)
        return buffer.path

    return scored


@pytest.mark.parametrize("piece_bytes", [1, 30_000, 1 << 23])
def test_a_copy_keeps_everything_about_interleaved_episodes(make, tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    buffer = make(NESTED, spaces.MultiDiscrete([3, 4]), extras={"cost": NUMBER}, capacity=200, alpha=0.9)
    buffer.info["game"] = {"level": 3}
    source = play(buffer, 260)
    buffer.update_priorities(buffer.ids()[::7], buffer.ids()[::7] * 0.5)
    buffer.flush()
    report = mmreplay.copy(source, tmp_path / "copy")
    assert_copied(tmp_path / "copy", source)
    assert (report["steps"], report["episodes"]) == (200, len(buffer.episodes))
    assert any("lack their start" in note for note in report["notes"])
    with mmreplay.open(tmp_path / "copy") as copy:
        assert (copy.info, copy.alpha, copy.observation_space) == ({"game": {"level": 3}}, 0.9, NESTED)
    assert mmreplay.verify(tmp_path / "copy")["ok"]


def test_merging_keeps_the_order_of_sources_and_of_their_writers(make, fill, tmp_path):
    shared, plain, empty = make(writers=3), make(), make()
    with mmreplay.open(play(shared, 100), "a") as second:
        play(second, 100, seed=1)
    fill(plain, 50, 20)  # its last episode is open, and the next source starts on that `next_obs`
    following = make()
    following.add(50, 0, 0, 51, True, False)
    plain.info, following.info = {"a": 1}, {"a": 2, "b": 3}
    plain.flush(), following.flush()
    sources, calls = [shared.path, empty.path, plain.path, following.path, shared.path], []
    report = mmreplay.copy(sources, tmp_path / "all", progress=lambda *counts: calls.append(counts))
    assert_copied(tmp_path / "all", *sources)
    assert calls == sorted(calls) and calls[-1] == (451, 451)
    assert "the sources' info differs in a; the earliest is kept" in report["notes"]
    with mmreplay.open(tmp_path / "all") as merged:
        assert merged.info == {"a": 1, "b": 3}


def test_an_episode_with_a_hole_becomes_marked_fragments(make, fill, tiny_files, tmp_path):
    with make() as buffer:
        fill(buffer, 30, 30)
    (buffer.path / "0/action/c.2").unlink()
    assert mmreplay.verify(buffer.path, repair=True)["lost"] == [[8, 12]]
    mmreplay.copy(buffer.path, tmp_path / "copy")
    found = [(arrays["obs"].tolist(), *rest) for arrays, *rest in episodes(tmp_path / "copy")]
    assert found == [(list(range(8)), {}, "cut"), (list(range(12, 30)), {"has_start": False}, "terminated")]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_return": 3}, [5, 3, 9, 3]),
        ({"max_return": 0}, [-1, 0]),
        ({"min_return": 0, "max_return": 3}, [3, 0, 3]),
        ({"min_length": 3}, [3, 9, 3]),
        ({"max_length": 1}, [5, 0]),
        ({"top": 0.25}, [5, 9]),
        ({"top": 0.01}, [9]),
        ({"top": 0.5, "max_return": 4}, [3, 3]),
    ],
)
def test_filters_choose_whole_episodes(scored, tmp_path, options, kept):
    mmreplay.copy(scored([5, -1, 3, 9, 0, np.nan, 3]), tmp_path / "copy", **options)
    assert returns(tmp_path / "copy") == kept


def test_the_top_fraction_is_exact_and_spans_the_sources(scored, tmp_path):
    mmreplay.copy([scored(range(0, 100, 2)), scored(range(1, 100, 2))], tmp_path / "top", top=0.07)
    assert returns(tmp_path / "top") == [94, 96, 98, 93, 95, 97, 99]


@pytest.mark.parametrize("options", [{"top": 0.3}, {"min_return": -15}, {"max_length": 10}])
def test_filters_never_take_a_fragment_for_a_good_episode(make, tmp_path, options):
    buffer = make(capacity=59)
    for length, ends in [(20, True), (20, True), (3, False), (10, True), (20, True), (2, False)]:
        steps = np.arange(length)
        last = (steps == length - 1) & ends
        buffer.extend(steps, steps % 4, -np.ones(length), steps + 1, last, last & False)
    assert returns(buffer.path) == [-4, -20, -3, -10, -20, -2]
    mmreplay.copy(buffer.path, tmp_path / "plain")  # in which `t` no longer shows the lost start
    for source, name in (buffer.path, "best"), (tmp_path / "plain", "again"):
        report = mmreplay.copy(source, tmp_path / name, **options)
        assert returns(tmp_path / name) == [-10]
        assert "3 episodes lack their start or end, which the filters need" in report["notes"]


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_no_flipped_bit_reaches_a_copy_or_an_export(make, tmp_path, monkeypatch, compression):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 64)
    picture = spaces.Box(0, 255, (16, 16), np.uint8)
    with make(picture, extras={"cost": NUMBER}, compression=compression) as buffer:
        source = play(buffer, 40)
    mmreplay.copy(source, tmp_path / "sound")
    refused = set()
    for number, path in enumerate(sorted(source.glob("0/*/c.*"))):
        data = path.read_bytes()
        for at in (0, 8, 20):
            path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            try:
                mmreplay.copy(source, dest := tmp_path / f"copy{number}-{at}")
            except mmreplay.CorruptError:
                refused.add(path.parent.name)
                assert not dest.exists()
                if path.parent.name != "priority":
                    with pytest.raises(mmreplay.CorruptError):
                        mmreplay.export(source, tmp_path / "out.npz", format="npz")
            else:
                assert_copied(dest, tmp_path / "sound")
        path.write_bytes(data)
    assert refused == {path.parent.name for path in source.glob("0/*/c.*")}


def test_a_split_is_disjoint_complete_and_set_by_its_seed(scored, tmp_path):
    source, held_out = scored(range(40)), []
    for name, seed in enumerate([1, 1, 2]):
        train, test = tmp_path / f"train{name}", tmp_path / f"test{name}"
        report = mmreplay.copy(source, train, validation=test, validation_fraction=0.25, seed=seed)
        assert (report["episodes"], report["validation"]["episodes"]) == (30, 10)
        assert sorted(returns(train) + returns(test)) == list(range(40))
        held_out.append(returns(test))
    assert held_out[0] == held_out[1] != held_out[2]
    assert held_out[0] == [2, 9, 16, 18, 19, 27, 28, 31, 36, 39]  # in every release


def test_atari_frames_stay_exact_and_small(make, atari_play, tmp_path, disk_bytes):
    with make(*atari_play[:2], compression="none") as buffer:
        for step in atari_play[2]:
            buffer.add(*step)
    mmreplay.copy(buffer.path, tmp_path / "packed", compression="zstd")
    mmreplay.copy(tmp_path / "packed", tmp_path / "again")
    assert_copied(tmp_path / "again", buffer.path)
    assert mmreplay.inspect(tmp_path / "again")["compression"] == "zstd"
    assert disk_bytes(tmp_path / "again") < 600 * 84 * 84


def test_one_long_episode_takes_little_memory(make, fill, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 1 << 18)
    buffer, rows = make(spaces.Box(0, 255, (2000,), np.uint8)), np.zeros((1000, 2000), np.uint8)
    for stream in [0, 1] * 10:
        buffer.extend(rows, rows[:, 0], rows[:, 0], rows, rows[:, 0], rows[:, 0], stream=stream)
    mmreplay.copy(buffer.path, tmp_path / "warm", compression="none")
    tracemalloc.start()
    report = mmreplay.copy(buffer.path, tmp_path / "copy", compression="none")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report["steps"], report["episodes"]) == (20_000, 2) and peak < 8e6


def test_steps_added_meanwhile_are_left_out(make, fill, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 640)
    fill(buffer := make(), 95, 10)
    mmreplay.copy(buffer.path, tmp_path / "copy", progress=lambda *_: fill(buffer, 7, 10))
    assert np.concatenate([e["obs"] for e, _, _ in episodes(tmp_path / "copy")]).tolist() == list(range(95))


def test_a_writer_that_overtakes_the_copy_is_named_with_a_way_out(make, fill, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 640)
    fill(buffer := make(capacity=100), 100, 10)
    buffer.checkpoint("NAME")
    with pytest.raises(mmreplay.DatasetError, match=r"a writer evicted .* checkpoint") as caught:
        mmreplay.copy(buffer.path, tmp_path / "copy", progress=lambda *_: fill(buffer, 50, 10))
    assert list(tmp_path.iterdir()) == [buffer.path]
    folder = str(caught.value).split(", ")[-1]
    assert mmreplay.copy(folder, tmp_path / "copy", progress=lambda *_: fill(buffer, 50, 10))["steps"] == 100


def test_a_restore_meanwhile_is_refused_since_ids_change_their_meaning(make, fill, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 640)
    fill(buffer := make(), 10, 10)
    buffer.checkpoint("early")
    fill(buffer, 90, 10)

    def go_back(*_):
        buffer.restore("early")
        fill(buffer, 90, 7)

    with pytest.raises(mmreplay.DatasetError, match="restored"):
        mmreplay.copy(buffer.path, tmp_path / "copy", progress=go_back)


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        ({"action_space": spaces.Discrete(5)}, {}, "action has n 4 in the first, not 5"),
        ({"reward_space": None}, {}, "reward is Box in the first, not None"),
        ({"extras": {"cost": NUMBER}}, {}, "extras is None in the first"),
        ({}, {"min_return": 100}, "none of the sources' 2 episodes"),
        ({}, {"min_return": np.nan}, "min_return must be finite"),
        ({}, {"top": 0}, "top must be above 0"),
        ({}, {"validation_fraction": 0.5}, "needs `validation`"),
        ({}, {"validation": "copy/test"}, "must lie apart"),
        ({}, {"validation": "test", "validation_fraction": 1}, "below 1"),
        ({}, {"validation": "test", "max_length": 1}, "one episode cannot be split"),
        ({}, {"validation": "store0"}, "already exists"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(
    scored, make, tmp_path, monkeypatch, other, options, cause
):
    monkeypatch.chdir(tmp_path)
    sources = [scored([1, 2]), make(**other).path]
    with pytest.raises(mmreplay.Error, match=cause):
        mmreplay.copy(sources, "copy", **options)
    assert sorted(tmp_path.iterdir()) == sources


@pytest.mark.parametrize("space", [None, spaces.Box(0, 1, (2,)), spaces.Dict(a=NUMBER)])
def test_returns_need_one_reward_a_step(make, tmp_path, space):
    buffer = make(reward_space=space)
    buffer.add(0, 0, None if space is None else space.sample(), 1, True, False)
    with pytest.raises(mmreplay.SchemaError, match="by their return"):
        mmreplay.copy(buffer.path, tmp_path / "copy", top=0.5)
    mmreplay.copy(buffer.path, tmp_path / "copy", min_length=1)
    assert_copied(tmp_path / "copy", buffer.path)


def test_the_command_merges_filters_and_splits(scored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scored(range(-5, 5)), scored(range(5, 15))

    def run(line, code=0):
        result = CliRunner().invoke(main, ["copy", *line.split()], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    lines = run("store0 store1 train --min-return -1 --validation test --validation-fraction 0.25").stdout
    assert "in 12 episodes\ntest: " in lines and "note: left out 4 of 20 episodes" in lines
    assert sorted(returns("train") + returns("test")) == list(range(-1, 15))
    report = json.loads(run("store1 top --top 0.1 --json").stdout)
    assert report == {"steps": 2, "episodes": 1, "validation": None, "notes": ["left out 9 of 10 episodes"]}
    assert "already exists" in run("store0 store1", 1).stderr
    assert "not an mmreplay store" in run("absent new", 1).stderr
    for wrong in ("store0", "store0 new --top 2", "store0 new --validation-fraction 0.5"):
        run(wrong, 2)


def test_an_s3_address_is_no_destination(make, fill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(buffer := make(), 6, 2)
    for call in (
        lambda: mmreplay.copy(buffer.path, "s3://a/b", validation="s3://a/c"),
        lambda: mmreplay.export(buffer.path, "s3://a/b", format="npz"),
        lambda: mmreplay.report(buffer.path, "s3://a/b.html"),
    ):
        with pytest.raises(mmreplay.SchemaError, match="not a local path"):
            call()
    assert not (tmp_path / "s3:").exists()
