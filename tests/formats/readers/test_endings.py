"""In every format, each reward can be drawn unless the source says that its episode was truncated.

A writer takes episodes and saves whatever its format can hold of them. It gives the path, and whether it
recorded truncation.
"""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import test_dqn_replay as dqn
import test_rlds as rlds
import zarr

import mmreplay
from mmreplay.errors import SchemaError
from mmreplay.formats import FORMATS

h5py = pytest.importorskip("h5py")


@dataclass
class Played:
    obs: np.ndarray  # with the final one
    reward: np.ndarray
    is_truncated: bool

    def columns(self, **names):
        """One row a step, under the given names."""
        done = np.arange(len(self.reward)) == len(self.reward) - 1
        fields = dict(obs=self.obs[:-1], next_obs=self.obs[1:], action=self.obs[:-1] / 8, reward=self.reward)
        fields |= dict(
            done=done, terminated=done & (not self.is_truncated), truncated=done & self.is_truncated
        )
        fields["episode"] = np.full(len(done), int(self.obs[0, 0]))
        return {name: fields[field] for field, name in names.items()}

    def rows(self):
        """One row an observation, with the reward on arriving there."""
        is_first = np.arange(len(self.obs)) == 0
        is_last = is_first[::-1]
        flags = dict(is_first=is_first, is_last=is_last, is_terminal=is_last & (not self.is_truncated))
        return dict(observation=self.obs, action=self.obs / 8, reward=np.r_[0, self.reward], **flags)


def play(seed):
    """No reward repeats, and one episode's last is 0."""
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, 2, *rng.integers(2, 7, 4)])
    rewards = np.arange(lengths.sum(), dtype=np.float32) - (lengths[0] - 1)
    return [
        Played(
            np.float32(100 * number + np.arange(len(part) + 1))[:, None].repeat(2, 1), part, number % 3 == 2
        )
        for number, part in enumerate(np.split(rewards, lengths.cumsum()[:-1]))
    ]


def joined(parts):
    parts = list(parts)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def named(*fields, **renamed):
    return {field: field for field in fields} | renamed


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def frame(columns):
    return pd.DataFrame({name: v.tolist() if v.ndim > 1 else v for name, v in columns.items()})


def minari(folder, episodes, flags):
    names = named(
        obs="observations",
        action="actions",
        reward="rewards",
        terminated="terminations",
        truncated="truncations",
    )
    arrays = {
        f"episode_{number}/{name}": values & flags if values.dtype == bool else values
        for number, episode in enumerate(episodes)
        for name, values in episode.columns(**names).items()
    }
    return save_hdf5(folder / "main_data.hdf5", arrays), flags


def d4rl(folder, episodes, more):
    names = named(obs="observations", action="actions", reward="rewards", terminated="terminals", **more)
    return save_hdf5(folder / "data.hdf5", joined(each.columns(**names) for each in episodes)), True


def robomimic(folder, episodes, more):
    names = named(obs="obs/x", action="actions", reward="rewards", **more)
    arrays = {
        f"data/demo_{number}/{name}": values
        for number, episode in enumerate(episodes)
        for name, values in episode.columns(**names).items()
    }
    return save_hdf5(folder / "demo.hdf5", arrays), False


def lerobot(folder, episodes, more):
    names = named("action", obs="observation.state", reward="next.reward", **more)
    (folder / "meta").mkdir()
    for number, episode in enumerate(episodes):
        frame(episode.columns(**names)).to_parquet(folder / f"{number}.parquet")
    info = {"codebase_version": "v2.1", "data_path": "{episode_index}.parquet", "features": {}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"episode_index": number}) for number in range(len(episodes)))
    (folder / "meta/episodes.jsonl").write_text("\n".join(lines))
    return folder, "truncated" in more


def diffusion_policy(folder, episodes, more):
    group = zarr.open_group(folder, mode="w", zarr_format=2)
    for name, values in joined(
        each.columns(**named("obs", "action", "reward", *more)) for each in episodes
    ).items():
        group.create_array(f"data/{name}", data=values, config={"write_empty_chunks": True})
    group.create_array("meta/episode_ends", data=np.cumsum([len(each.reward) for each in episodes]))
    return folder, "truncated" in more


def tfds(folder, episodes, kind):
    records = []
    for each in episodes:
        rows = len(each.reward) + (kind == "final row")
        fields = {"observation": each.obs[:rows], "reward": np.r_[each.reward, 0.0][:rows]}
        has_flags = kind != "no flags"
        records.append(rlds.episode(rows, 1, has_flags and not each.is_truncated, has_flags, **fields))
        if kind == "real last row":
            records[-1]["steps/action"] = np.ones(rows, int)
    return rlds.write(folder, records), kind != "no flags"


def dqn_replay(folder, episodes, marks_ends):
    ring = dqn.Ring(folder / "run", 100, marks_ends=marks_ends)
    for each in episodes:
        columns = each.columns(**named("reward", "done", "truncated"))
        for reward, done, truncated in zip(*columns.values(), strict=True):
            ring.add(np.ones((3, 2), np.uint8), 1, reward, done and not (truncated and marks_ends), done)
    ring.checkpoint()
    return ring.folder, marks_ends


def dreamerv3(folder, episodes, _):
    rows = joined(each.rows() for each in episodes)
    np.savez(folder / f"20240101T000000-a-b-{len(rows['reward'])}.npz", **rows)
    return folder, True


def exorl(folder, episodes, _):
    for number, each in enumerate(episodes):
        rows = each.rows()
        arrays = {key: rows[key] for key in ("observation", "action", "reward")}
        np.savez(
            folder / f"episode_{number}_{len(each.reward)}.npz", **arrays, discount=1.0 - rows["is_terminal"]
        )
    return folder, True


def ogbench(folder, episodes, _):
    names = named(obs="observations", next_obs="next_observations", action="actions", reward="rewards")
    names |= named(done="terminals", terminated="masks")
    np.savez(folder / "task.npz", **joined(each.columns(**names) for each in episodes))
    return folder, False


def log(episodes, more):
    return frame(joined(each.columns(**named("obs", "action", "reward", *more)) for each in episodes))


def csv(folder, episodes, more):
    log(episodes, more).to_csv(folder / "log.csv", index=False)
    return folder / "log.csv", "truncated" in more


def parquet(folder, episodes, more):
    log(episodes, more).to_parquet(folder / "log.parquet")
    return folder / "log.parquet", "truncated" in more


def exported_npz(folder, episodes, more):
    path, has_truncation = parquet(folder, episodes, more)
    mmreplay.import_dataset(path, folder / "store")
    mmreplay.export(folder / "store", folder / "steps.npz", format="npz")
    return folder / "steps.npz", has_truncation


def maniskill(folder, episodes, flags):
    arrays = {
        f"traj_{number}/{name}": values
        for number, each in enumerate(episodes)
        for name, values in (
            each.columns(action="actions", reward="rewards", **flags) | {"obs": each.obs}
        ).items()
    }
    return save_hdf5(folder / "trajectory.h5", arrays), "truncated" in flags


def imitation(folder, episodes, _):
    arrays = joined(each.columns(action="acts", reward="rews") | {"obs": each.obs} for each in episodes)
    ends = np.cumsum([len(each.reward) for each in episodes])
    np.savez(folder / "rollouts.npz", **arrays, terminal=np.ones(len(ends), bool), indices=ends[:-1])
    return folder / "rollouts.npz", False


def stable_baselines(folder, episodes, _):
    arrays = joined(
        each.columns(obs="obs", action="actions", reward="rewards", done="episode_starts")
        for each in episodes
    )
    np.savez(folder / "expert.npz", **arrays | {"episode_starts": np.roll(arrays["episode_starts"], 1)})
    return folder / "expert.npz", False


LOGS = [["done"], ["episode"], ["done", "next_obs"], ["done", "truncated"], ["terminated", "truncated"]]
WRITERS = {
    minari: [True, False],
    d4rl: [
        {"truncated": "timeouts"},
        {"truncated": "timeouts", "next_obs": "next_observations"},
        {"done": "episode_terminals"},
    ],
    robomimic: [{}, {"done": "dones"}, {"terminated": "dones"}, {"next_obs": "next_obs/x"}],
    lerobot: [{}, {"done": "next.done"}, {"done": "next.done", "truncated": "next.truncated"}],
    diffusion_policy: [[], ["done"], ["terminated", "truncated"]],
    tfds: ["final row", "real last row", "no flags"],
    dqn_replay: [True, False],
    dreamerv3: [None],
    exorl: [None],
    ogbench: [None],
    maniskill: [{}, named("terminated", "truncated")],
    imitation: [None],
    stable_baselines: [None],
    csv: LOGS,
    parquet: LOGS,
    exported_npz: [["done", "truncated"]],
}


def test_every_format_has_a_writer():
    assert {writer.__name__.replace("tfds", "rlds") for writer in WRITERS} == {
        name.partition(".")[2] for name in FORMATS.values()
    } - {"aloha"}  # which has no rewards


@pytest.mark.parametrize(
    ("seed", "writer", "variant"),
    [
        (seed, writer, variant)
        for writer, variants in WRITERS.items()
        for seed, variant in enumerate(variants)
    ],
)
def test_each_reward_can_be_drawn_unless_its_episode_was_truncated(tmp_path, imported, seed, writer, variant):
    (folder := tmp_path / "source").mkdir()
    path, has_truncation = writer(folder, episodes := play(seed), variant)
    buffer = imported(path)[1]
    assert list(map(len, buffer.episodes)) == [len(each.reward) for each in episodes]
    drawn = buffer.sample(2000, rng=np.random.default_rng(0))
    for each in episodes:
        is_truncated = has_truncation and each.is_truncated
        assert set(each.reward[: -1 if is_truncated else None]) <= set(drawn["reward"])
        if is_truncated:
            assert not drawn["terminated"][drawn["reward"] == each.reward[-1]].any()


@pytest.mark.parametrize(
    ("writer", "variant"),
    [
        (minari, False),
        (robomimic, {"done": "dones"}),
        (lerobot, {}),
        (diffusion_policy, ["done"]),
        (tfds, "no flags"),
        (csv, ["done"]),
        (parquet, ["episode"]),
    ],
)
def test_the_notes_say_what_was_assumed_and_an_option_says_otherwise(tmp_path, imported, writer, variant):
    (folder := tmp_path / "source").mkdir()
    path, _ = writer(folder, play(0), variant)
    for ending in (None, "terminated", "truncated", "unknown"):
        report, buffer = imported(path, ending=ending)
        batch = buffer.get(buffer.ids(), fields=("is_last", "terminated", "truncated"))
        assert batch["is_last"].sum() == 6
        for flag in ("terminated", "truncated"):
            assert (batch[flag] == batch["is_last"] & ((ending or "terminated") == flag)).all()
        assert any("--ending" in note for note in report["notes"]) == (ending is None)
    with pytest.raises(SchemaError, match="ending"):
        imported(path, ending="done")


@pytest.mark.parametrize("more", ["", ",t", ",truncated"])
def test_the_end_of_a_log_that_marks_no_ending_is_terminated(tmp_path, imported, more):
    rows = [f"{i},1,{i}" + {"": "", ",t": f",{i}", ",truncated": ",0"}[more] for i in range(3)]
    (tmp_path / "log.csv").write_text("\n".join([f"obs,action,reward{more}", *rows]))
    report, buffer = imported(tmp_path / "log.csv")
    assert set(buffer.sample(200, rng=np.random.default_rng(0))["reward"]) == {0, 1, 2}
    assert "--ending" in report["notes"][-1]


@pytest.mark.parametrize(
    ("writer", "variant"), [(d4rl, {"truncated": "timeouts"}), (csv, ["done"]), (csv, ["terminated"])]
)
def test_a_tail_whose_flags_deny_an_ending_is_cut_and_noted(tmp_path, imported, writer, variant):
    (folder := tmp_path / "source").mkdir()
    whole, tail = (Played(np.float32([[n], [n + 1], [n + 2]]), np.float32([n, n + 1]), False) for n in (0, 5))
    tail.columns = lambda **names: {key: v[:1] for key, v in Played.columns(tail, **names).items()}
    report, buffer = imported(writer(folder, [whole, tail], variant)[0])
    assert buffer.get(buffer.ids())["terminated"].tolist() == [False, True, False]
    assert "never draws 1 of the rewards" in report["notes"][-1]
