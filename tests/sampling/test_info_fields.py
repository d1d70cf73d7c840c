"""`fields=["info/<key>"]` gives what `episode.info[key]` does."""

import json

import numpy as np
import pytest
from model import assert_same

import mmreplay


@pytest.fixture
def described(make, fill):
    """Makes a store with an episode of two steps for each info."""

    def described(*infos):
        buffer = make()
        fill(buffer, 2 * len(infos), episode_length=2)
        for episode, info in enumerate(infos):
            buffer.set_episode_info(episode, info)
        return buffer

    return described


def objects(*values):
    return np.fromiter(values, object)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["pick", "é/🙂"], objects("pick", "é/🙂", "")),
        ([True, False], np.array([True, False, False])),
        ([0, 2**62 + 1], np.array([0, 2**62 + 1, -1])),
        ([1, 0.5], np.array([1, 0.5, np.nan])),
        ([True, 2], np.array([1, 2, -1])),
        ([[1, 2], [0.5, 3]], np.array([[1, 2], [0.5, 3], [np.nan, np.nan]])),
        ([[1, 2], [3]], objects([1, 2], [3], None)),
        ([[1, [2]], ["a"]], objects([1, [2]], ["a"], None)),
        ([1, "1"], objects(1, "1", None)),
        (["1", {"a": 1}], objects("1", {"a": 1}, None)),
        ([2**63 + 1, -1], objects(2**63 + 1, -1, None)),
    ],
)
def test_the_dtype_holds_every_episodes_value(described, values, expected):
    for lacking in ({}, {"a/b": None}, ["a/b"]):
        buffer = described(*({"a/b": value} for value in values), lacking)
        for episode in (2, 0, 1):  # one at a time, so that a batch's own values cannot decide
            batch = buffer.get([2 * episode, 2 * episode + 1], fields=["info/a/b", ("has_info", "a/b")])
            rows = {"info": {"a/b": expected[[episode] * 2]}, "has_info": {"a/b": np.full(2, episode < 2)}}
            assert_same(batch, rows)


def test_every_call_takes_it(described):
    buffer = described({"task": "a", "n": 1}, {"task": "b", "n": 2})
    fields = ["id", "info/task", "info/n"]
    sampled = buffer.sample(9, fields=fields, windows={"obs": [0, 1]}, n_step=2, gamma=0.5)
    padded = buffer.get_sequences([0, 3], 3, boundary="pad", fields=fields)
    out = buffer.sample(3, fields=fields)
    *_, short = buffer.epoch(3, fields=fields, out=out)
    assert np.shares_memory(short["info"]["n"], out["info"]["n"]) and (padded["id"] == -1).any()
    for batch in (sampled, padded, short, buffer.get(2, fields=fields), buffer.get([], fields=fields)):
        episodes = batch["id"].ravel() // 2
        expected = {"task": objects("a", "b", "")[episodes], "n": np.array([1, 2, -1])[episodes]}
        assert_same(batch["info"], {key: own.reshape(batch["id"].shape) for key, own in expected.items()})


def test_changes_are_followed_here_and_in_other_handles(described, fill):
    def scores(handle):
        return handle.get(handle.ids()[::2], fields=["info/score"])["info"]["score"].tolist()

    buffer = described({"score": 1}, {"score": 2})
    buffer.checkpoint("early")
    with mmreplay.open(buffer.path) as reader:
        assert scores(buffer) == scores(reader) == [1, 2]
        out = buffer.get([0], fields=["info/score"])
        fill(buffer, 2, episode_length=2)
        buffer.set_episode_info(2, {"score": 3})
        buffer.set_episode_info(0, {"score": 0.5})
        with pytest.raises(mmreplay.SchemaError, match="info/score must be an array of float64"):
            buffer.get([0], fields=["info/score"], out=out)
        assert scores(buffer) == [0.5, 2, 3]
        buffer.flush()
        assert scores(reader) == [0.5, 2, 3]
        buffer.restore("early")
        fill(buffer, 2, episode_length=2)  # it has the id of the episode that scored 3
        for handle in (buffer, reader):
            np.testing.assert_array_equal(scores(handle), [1, 2, np.nan])


def test_both_parts_of_an_episode_keep_it_after_a_deletion(make, fill):
    fill(buffer := make(), 5)
    buffer.set_episode_info(0, {"task": "a"})
    assert buffer.get(0, fields=("info/task",))["info"]["task"] == "a"
    buffer.delete([2])
    assert buffer.get([0, 4], fields=("info/task",))["info"]["task"].tolist() == ["a", "a"]


def test_each_writers_episodes_have_their_own(make, fill):
    first = make(writers=2)
    with mmreplay.open(first.path, "a") as second:
        for number, writer in enumerate((first, second)):
            writer.add(0, 0, 0, 1, True, False)
            writer.set_episode_info(number << 48, {"writer": number})
    assert first.get([1 << 48, 0], fields=["info/writer"])["info"]["writer"].tolist() == [1, 0]


def test_a_batch_does_not_share_its_values_with_the_next(described):
    buffer = described({"tags": ["a"]})
    buffer.get([0], fields=["info/tags"])["info"]["tags"][0].append("b")
    assert buffer.get([0], fields=["info/tags"])["info"]["tags"][0] == ["a"]


def test_an_info_is_parsed_once(described, monkeypatch):
    buffer, parsed, loads = described(*({"n": n} for n in range(50))), [], json.loads
    buffer.flush()
    buffer.sample(8, fields=["info/n"])
    buffer.set_episode_info(7, {"n": 70})
    monkeypatch.setattr("json.loads", lambda text: parsed.append(text) or loads(text))
    for _ in range(3):
        buffer.get(buffer.ids(), fields=["info/n"])
    assert parsed == ['{"n": 70}']


def test_an_unknown_key_is_refused_until_an_episode_has_it(described):
    buffer = described({"task": "a"}, {"success": True})
    with pytest.raises(mmreplay.SchemaError, match="key 'tsak'; there are 'success', 'task'"):
        buffer.sample(1, fields=["info/tsak"])
    for field in ("info", ("info", "a", "b"), ("info", 0)):
        with pytest.raises(mmreplay.SchemaError, match="as 'info/task'"):
            buffer.sample(1, fields=[field])
    buffer.set_episode_info(0, {"tsak": "a"})
    assert buffer.get(0, fields=["info/tsak"])["info"]["tsak"] == "a"


def test_statistics_leave_out_the_episodes_that_lack_the_key(make, fill):
    buffer = make()
    fill(buffer, 30, 10)
    for episode, level in ((0, 2), (2, 4)):
        buffer.set_episode_info(episode, {"level": level})
    level = mmreplay.offline.statistics(buffer, fields=["info/level"])["info"]["level"]
    assert (level.count, level.mean, level.min) == (20, 3, 2)
    with pytest.raises(mmreplay.SchemaError, match="takes no window"):
        buffer.sample(1, windows={"info/level": [0]})
