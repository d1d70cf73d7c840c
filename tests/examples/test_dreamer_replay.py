"""examples/dreamer_replay.py, against plain lists of the rows that Dreamer's driver gives a replay."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from children import Child
from gymnasium.spaces import Box

import mmreplay

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "dreamer_replay.py"))
LENGTH = 5


def replay_at(path, capacity=1000):
    number = Box(0, 1e9, ())
    latents = {"dyn/deter": Box(0, 1e9, (600,))}
    return EXAMPLE["Replay"](path, {"n": number}, {"move": number}, latents, length=LENGTH, capacity=capacity)


def rows(first):
    """`n` counts the rows. Episodes terminate, are truncated and are abandoned, in turn."""
    numbers = itertools.count(first)
    for length, ending in itertools.cycle(
        [(7, "terminal"), (3, "truncated"), (4, "abandoned"), (9, "terminal")]
    ):
        for t, n in zip(range(length), numbers, strict=False):
            is_final = t == length - 1
            yield {
                "n": np.float32(n),
                "move": np.float32(0 if is_final else n + 1),
                "reward": np.float32(n / 2 if t else 0),
                "dyn/deter": np.full(600, 0 if is_final else n, np.float32),
                "is_first": t == 0,
                "is_last": is_final and ending != "abandoned",
                "is_terminal": is_final and ending == "terminal",
                "log/score": 1.0,
            }


def dreamers(played, first):
    """The sequence that Dreamer's own replay gives from a row on."""
    window = [played[n] for n in range(first, first + LENGTH)]
    sequence = {key: np.array([row[key] for row in window]) for key in window[0] if key != "log/score"}
    sequence["is_last"][:-1] |= sequence["is_first"][1:]
    sequence["is_first"][0] = True
    return sequence


def play(replay, count):
    played = {}
    for pair in itertools.islice(zip(rows(0), rows(10_000), strict=True), count):
        for worker, row in enumerate(pair):
            replay.add(row, worker)
            played[int(row["n"])] = row
    return played


def assert_dreamers(batch, played):
    for number, first in enumerate(batch["n"][:, 0]):
        for key, expected in dreamers(played, int(first)).items():
            end = -1 if key == "is_last" else None  # Dreamer cannot see that its last row was abandoned
            np.testing.assert_array_equal(batch[key][number][:end], expected[:end], key, strict=True)


def test_training_takes_the_fresh_sequences_once_and_then_any(tmp_path, no_syncs):
    replay = replay_at(tmp_path)
    played = play(replay, 47)
    waiting = len(replay.fresh)
    assert_dreamers(replay.sample(8, "report"), played)
    batch = replay.sample(waiting + 300)
    assert_dreamers(batch, played)
    assert not replay.fresh

    fresh = batch["n"][:waiting].astype(int)
    assert (np.diff(fresh[:, -1] % 10_000) >= 0).all()  # in the order in which they were played
    assert len(np.unique(fresh)) == fresh.size
    for n in set(range(fresh[fresh < 10_000].max())) - set(fresh.ravel()):
        assert played[n + 1]["is_first"]  # only an episode's last row can fall between two
    assert fresh[fresh < 10_000].max() >= 47 - LENGTH - 1
    assert len(set(batch["n"][waiting:, 0])) > 60
    replay.buffer.close()


def test_latents_come_back_and_what_was_evicted_is_passed_over(tmp_path, no_syncs):
    replay = replay_at(tmp_path, capacity=40)
    played = play(replay, 60)
    old = replay.sample(30)
    assert_dreamers(old, played)
    for row in itertools.islice(rows(20_000), 12):
        replay.add(row, 2)
        played[int(row["n"])] = row
    replay.update({"stepid": old["stepid"][:, 1:], "dyn/deter": 3 * old["dyn/deter"][:, 1:]})
    for n in np.unique(old["n"][:, 1:]).astype(int):
        played[n]["dyn/deter"] *= 3
    batch = replay.sample(100)
    assert_dreamers(batch, played)
    assert (batch["dyn/deter"][..., 0] > batch["n"]).any()
    replay.buffer.close()


def train(say, path):
    """Round r writes r into the latents of every row that it draws."""
    replay, playing = replay_at(path, 10**6), rows(0)
    for turn in itertools.count(1):
        for row in itertools.islice(playing, 8):
            replay.add(row | {"dyn/deter": np.zeros(600, np.float32)})
        batch = replay.sample(4)
        replay.update({"stepid": batch["stepid"], "dyn/deter": np.full_like(batch["dyn/deter"], turn)})
        say("added", len(replay))
        if turn % 5 == 0:
            replay.save()
            say("saved", replay.buffer.get(replay.buffer.ids())["extras"]["dyn/deter"][:, 0].tolist())
        if turn == 22:
            say("ready")


def test_it_resumes_after_a_kill_with_whole_latents_as_new_as_the_last_save(tmp_path):
    with Child(train, tmp_path) as child:
        child.wait_for("ready")
    assert child.exit == -9
    replay, saved = replay_at(tmp_path, 10**6), np.array(child.said("saved")[-1])
    assert len(replay) >= child.said("added")[-1]
    latents = replay.buffer.get(replay.buffer.ids())["extras"]["dyn/deter"]
    assert (latents == latents[:, :1]).all()
    assert (latents[: len(saved), 0] >= saved).all() and saved.max() >= 20

    for row in itertools.islice(rows(10**6), 6):
        replay.add(row)
    assert replay.sample(1)["n"].tolist() == [[10**6 + t for t in range(LENGTH)]]
    batch = replay.sample(5000)
    is_resume = np.diff(batch["n"]) > 1
    assert is_resume.any() and batch["is_first"][:, 1:][is_resume].all()
    assert batch["is_last"][:, :-1][is_resume].all()
    replay.buffer.close()


def test_the_file_runs_and_goes_on_where_it_stopped(tmp_path, no_syncs, capsys):
    for _ in range(2):
        EXAMPLE["main"](tmp_path, "3")
    counts = [int(line.split()[2]) for line in capsys.readouterr().out.splitlines()]
    assert 0 == counts[0] < counts[1] == counts[2] < counts[3]
    with mmreplay.open(tmp_path) as buffer:
        steps = buffer.get(buffer.ids())
    is_written = steps["extras"]["deter"].any(1)
    assert is_written.mean() > 0.7
    assert steps["extras"]["deter"][is_written] == pytest.approx(np.tanh(steps["obs"]["vector"][is_written]))
