"""DreamerV3, ExORL, DrQ-v2, dreamerv3-torch and OGBench, each against a plain reading of its rows."""

import numpy as np
import pytest

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.readers import dreamerv3, exorl, ogbench
from mmreplay.schema import trees


@pytest.fixture(params=[1, 5, 10_000])
def any_pieces(request, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 64 * request.param)


def expect(buffer, **expected):
    batch = buffer.get(buffer.ids(), fields=tuple(expected))
    for key, values in expected.items():
        assert dict(trees.items(batch[key])).keys() == dict(trees.items(values)).keys()
        trees.map(
            lambda got, wanted: np.testing.assert_array_equal(got, wanted, strict=True), batch[key], values
        )


def matching(path):
    return [module for module in (dreamerv3, exorl, ogbench) if module.matches(path)]


def joined(parts):
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def dreamer_rows(rng, count, actions=("action",)):
    is_last = rng.random(count) < 0.2
    is_first = np.roll(is_last, 1) | (rng.random(count) < 0.1)  # some episodes break off
    rows = dict(vector=floats(rng, count, 2), reward=floats(rng, count), is_first=is_first, is_last=is_last)
    rows |= {"is_terminal": is_last & (rng.random(count) < 0.5), "dyn/deter": floats(rng, count, 8)}
    rows |= {"stepid": np.zeros((count, 20), np.uint8), "log/score": floats(rng, count)}
    return rows | {key: rng.integers(0, 9, count, np.int32) for key in actions}


def save_chunk(folder, time, uuid, successor, rows, start=0, stop=None):
    folder.mkdir(exist_ok=True)
    rows = {key: values[start:stop] for key, values in rows.items()}
    file = folder / f"20240101T{time:06}F000000-{uuid}-{successor}-{len(rows['reward'])}.npz"
    np.savez_compressed(file, **rows)
    return file


def expect_chains(buffer, chains, obs):
    at, offset, starts = [], 0, []
    for rows in chains:
        for row in range(len(rows["reward"]) - 1):
            if not rows["is_last"][row] and not rows["is_first"][row + 1]:
                starts.append(not at or at[-1] != offset + row - 1)
                at.append(offset + row)
        offset += len(rows["reward"])
    rows, at = joined(chains), np.array(at)
    expect(
        buffer,
        obs=trees.map(lambda key: rows[key][at], obs),
        next_obs=trees.map(lambda key: rows[key][at + 1], obs),
        action=rows["action"][at],
        reward=rows["reward"][at + 1],
        terminated=rows["is_terminal"][at + 1],
        truncated=(rows["is_last"] & ~rows["is_terminal"])[at + 1],
        is_first=np.array(starts),
    )
    fragments = [episode.info == {"has_start": False} for episode in buffer.episodes]
    assert fragments == (~rows["is_first"][at[starts]]).tolist()


def test_real_crafter_chunks_import_as_one_chain(real_data, imported):
    folder = real_data / "dreamerv3"
    assert matching(folder) == [dreamerv3]
    report, buffer = imported(folder, format="dreamerv3")
    assert (report["steps"], report["episodes"]) == (1_024 + 388 - 8 - 1, 9)
    assert list(buffer.episodes.table()["ending"][:8]) == ["terminated"] * 8
    assert "dyn/deter" in report["notes"][0]
    chunks = []
    for file in sorted(folder.iterdir()):
        with np.load(file) as arrays:
            chunks.append(dict(arrays))
    expect_chains(buffer, [joined(chunks)], {"image": "image", "player_pos": "player_pos"})


@pytest.mark.parametrize("seed", range(3))
def test_chunks_are_chained_by_name_and_not_by_time(tmp_path, imported, any_pieces, seed):
    rng = np.random.default_rng(seed)
    one, other = dreamer_rows(rng, 60), dreamer_rows(rng, 40)
    folder = tmp_path / "replay"
    save_chunk(folder, 1, "a", "0" * 22, one, 0, 11)  # saved again below, once it had grown
    save_chunk(folder, 1, "a", "b", one, 0, 30)
    save_chunk(folder, 2, "x", "y", other, 0, 20)
    save_chunk(folder, 5, "b", "c", one, 30, 31)
    save_chunk(folder, 4, "y", "absent", other, 20)
    save_chunk(folder, 3, "c", "0" * 22, one, 31)
    report, buffer = imported(tmp_path, format="dreamerv3")
    expect_chains(buffer, [one, other], "vector")
    assert list(buffer.extras) == ["log/score"]
    assert "skipped 1 .npz" in report["notes"][1]
    assert not any("cut episodes" in note for note in report["notes"])


def test_dreamer_asks_which_keys_are_actions(tmp_path, imported):
    rows = dreamer_rows(np.random.default_rng(0), 20, ("move", "turn"))
    file = save_chunk(tmp_path, 1, "a", "b", rows)
    with pytest.raises(DatasetError, match="--column action="):
        imported(file, format="dreamerv3")
    buffer = imported(file, format="dreamerv3", columns={"action": ["move", "turn"]})[1]
    assert (list(buffer.action_space), buffer.observation_space.shape) == (["move", "turn"], (2,))


@pytest.mark.parametrize(
    "successor, change, cause",
    [
        ("a", {}, "circle"),
        ("c", {"vector": np.zeros((9, 2))}, "float64"),
        ("c", {"action": np.zeros(8, np.int32)}, "8 rows"),
    ],
)
def test_chunks_that_do_not_fit_are_refused(tmp_path, imported, successor, change, cause):
    rows = dreamer_rows(np.random.default_rng(0), 9)
    save_chunk(tmp_path, 1, "a", "b", rows)
    save_chunk(tmp_path, 2, "b", successor, rows | change)
    with pytest.raises(DatasetError, match=cause):
        imported(tmp_path, format="dreamerv3")


def exorl_rows(rng, steps, last_discount):
    discount = np.ones((steps + 1, 1), np.float32)
    discount[-1] = last_discount
    rows = dict(observation=floats(rng, steps + 1, 3), action=floats(rng, steps + 1, 2), discount=discount)
    return rows | dict(reward=floats(rng, steps + 1, 1), physics=rng.random((steps + 1, 2)))


def test_exorl_actions_and_rewards_come_from_the_next_row(tmp_path, imported, any_pieces):
    rng = np.random.default_rng(0)
    episodes = [exorl_rows(rng, 1 + index, index % 2) for index in range(12)]
    (tmp_path / "buffer").mkdir()
    for index, rows in enumerate(episodes):
        np.savez_compressed(tmp_path / "buffer" / f"episode_{index}_{1 + index}.npz", **rows)
    assert matching(tmp_path) == [exorl]
    buffer = imported(tmp_path, format="exorl")[1]
    before = joined([trees.map(lambda values: values[:-1], rows) for rows in episodes])
    after = joined([trees.map(lambda values: values[1:], rows) for rows in episodes])
    expect(
        buffer,
        obs=before["observation"],
        next_obs=after["observation"],
        action=after["action"],
        reward=after["reward"][:, 0],
        extras={"physics": before["physics"], "discount": after["discount"][:, 0]},
    )
    assert list(buffer.episodes.table()["ending"]) == ["terminated", "truncated"] * 6
    assert buffer.episodes[10].info == {"name": "episode_10_11"}


def test_drqv2_frames_are_stored_once(tmp_path, imported):
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (101, 3, 84, 84), np.uint8)
    stacks = frames[np.maximum(0, np.arange(101)[:, None] + [-2, -1, 0])].reshape(101, 9, 84, 84)
    np.savez(
        file := tmp_path / "20210101T000000_0_100.npz", **exorl_rows(rng, 100, 1) | {"observation": stacks}
    )
    buffer = imported(file, format="drqv2")[1]
    expect(buffer, obs=stacks[:-1], next_obs=stacks[1:])
    assert sum(entry.stat().st_blocks * 512 for entry in buffer.path.rglob("*")) < stacks.nbytes * 0.6


def test_dreamerv3_torch_ends_by_its_flag_and_not_its_discount(tmp_path, imported):
    rng = np.random.default_rng(0)
    rows = dict(
        image=floats(rng, 4, 2), state=floats(rng, 4), action=floats(rng, 4, 2), logprob=floats(rng, 4)
    )
    rows |= dict(reward=floats(rng, 4), discount=np.float32([1, 1, 1, 0]), is_first=np.arange(4) == 0)
    for name, is_terminal in (("a", False), ("b", True)):
        np.savez(tmp_path / f"20240101T000000-{name}-4.npz", **rows, is_terminal=[False] * 3 + [is_terminal])
    assert matching(tmp_path) == [exorl]
    buffer = imported(tmp_path, format="exorl")[1]
    assert list(buffer.episodes.table()["ending"]) == ["truncated", "terminated"]
    before, after = trees.map(lambda v: v[[0, 1, 2] * 2], rows), trees.map(lambda v: v[[1, 2, 3] * 2], rows)
    expect(
        buffer,
        obs={key: before[key] for key in ("image", "state")},
        action=after["action"],
        extras={key: after[key] for key in ("discount", "logprob")},
    )


def test_pickled_arrays_are_skipped_or_refused(tmp_path, imported):
    rows, objects = exorl_rows(np.random.default_rng(0), 2, 1), np.array([{}, {}, {}])
    np.savez(file := tmp_path / "episode_0_2.npz", **rows, notes=objects)
    assert imported(file, format="exorl")[0]["notes"][0].endswith(": notes")
    np.savez(file, **rows | {"observation": objects})
    with pytest.raises(DatasetError, match="pickled"):
        imported(file, format="exorl")


def test_an_episode_file_that_is_cut_short_is_named(tmp_path, imported):
    for index in range(2):
        np.savez(file := tmp_path / f"episode_{index}_2.npz", **exorl_rows(np.random.default_rng(0), 2, 1))
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(DatasetError, match=r"episode_1_2\.npz is damaged"):
        imported(tmp_path, format="exorl")


def ogbench_rows(count, finals):
    rng = np.random.default_rng(count)
    rows = dict(observations=floats(rng, count, 3), actions=floats(rng, count, 2), qpos=floats(rng, count, 2))
    return rows | {"terminals": np.isin(np.arange(count), finals)}


@pytest.mark.parametrize("form", ["published", "compact", "transitions"])
def test_ogbench_final_rows_are_observations_and_no_steps(tmp_path, imported, any_pieces, form):
    rows = saved = ogbench_rows(16, [4, 6, 15])
    at, early = np.flatnonzero(~rows["terminals"]), np.roll(rows["terminals"], -1)
    if form == "compact":
        saved = rows | {
            "terminals": np.float32(rows["terminals"] | early),
            "valids": np.float32(~rows["terminals"]),
        }
    if form == "transitions":
        saved = {key: values[at] for key, values in (rows | {"terminals": early}).items()}
        saved["next_observations"] = rows["observations"][at + 1]
    np.savez_compressed(file := tmp_path / "maze-v0.npz", **saved)
    assert matching(file) == [ogbench]
    report, buffer = imported(file, format="ogbench")
    assert (report["episodes"], buffer.reward_space) == (3, None)
    expect(
        buffer,
        obs=rows["observations"][at],
        next_obs=rows["observations"][at + 1],
        action=rows["actions"][at],
    )
    expect(buffer, truncated=early[at], terminated=np.zeros(13, bool), extras={"qpos": rows["qpos"][at]})


def test_ogbench_shards_do_not_run_into_each_other(tmp_path, imported):
    for name, count in (("maze-v0-9", 5), ("maze-v0-10", 6), ("maze-v0-9-val", 8)):
        np.savez(tmp_path / f"{name}.npz", **ogbench_rows(count, [2, 5]))
    report, buffer = imported(tmp_path, format="ogbench")
    assert list(buffer.episodes.table()["ending"]) == ["truncated", "cut", "truncated", "truncated"]
    expect(buffer, has_next_obs=np.arange(8) != 3)
    assert "--split val" in report["notes"][0]
    assert imported(tmp_path, format="ogbench", split="val")[0]["steps"] == 6
    assert imported(tmp_path / "maze-v0-9-val.npz", format="ogbench")[0]["steps"] == 6
    assert imported(tmp_path / "maze-v0-9-val.npz", format="ogbench", split="train")[0]["steps"] == 4
    _, buffer = imported(tmp_path, format="ogbench", split="all")
    assert [episode.info["split"] for episode in buffer.episodes] == ["train"] * 4 + ["val"] * 3


def test_ogbench_datasets_in_one_folder_are_not_mixed(tmp_path, imported):
    for name in ("maze-v0", "maze-v1"):
        np.savez(tmp_path / f"{name}.npz", **ogbench_rows(3, [2]))
    with pytest.raises(DatasetError, match="several datasets"):
        imported(tmp_path, format="ogbench")


def test_other_files_do_not_match(tmp_path):
    np.savez(tmp_path / "d4rl.npz", **ogbench_rows(3, [2]), rewards=np.zeros(3))
    (tmp_path / "text.npz").write_text("no archive")
    assert [matching(path) for path in (tmp_path, *tmp_path.iterdir())] == [[]] * 3
