"""Sound data passes the checks that compare episodes, and each planted fault is named."""

import base64
import io
import itertools
import json
import re
import shlex
from pathlib import Path

import av
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from PIL import Image

import mmreplay
from mmreplay.reporting import motion, reading
from mmreplay.reporting.outliers import Runs
from mmreplay_cli.main import main

COMPARING = ("frozen_cameras", "blank_cameras", "idle_episodes", "spikes", "odd_lengths")
JOINTS = spaces.Box(-np.inf, np.inf, (4,))
NAMES = ["<b>hip", "$\\bad{$", "wrist", "gripper"]
CAMERAS = {"top": spaces.Box(0, 255, (24, 32, 3), np.uint8), "depth": spaces.Box(0, 9, (24, 32))}


def demonstration(seed, length=None):
    """Three joints swing, a gripper in other units closes once, and two cameras see a bar follow the hip."""
    rng = np.random.default_rng(seed)
    length = length or int(rng.integers(50, 70))
    time = np.arange(length)[:, None]
    swing = np.sin(time / rng.uniform(6, 9, 3) + rng.uniform(0, 6, 3))
    action = np.column_stack([swing, 100.0 * (time > rng.integers(20, 40))])
    bar = np.exp(-((np.arange(32) - 16 - 12 * swing[:, :1]) ** 2) / 9)[:, None].repeat(24, 1)
    top = 30 + 200 * bar[..., None] + rng.integers(0, 4, (length, 24, 32, 3))
    state = action + rng.normal(0, 1e-3, action.shape)
    return {"top": top.astype(np.uint8), "depth": 2 - bar, "state": state, "action": action}


def robot(make, episodes, interleaved=False):
    buffer = make(spaces.Dict(**CAMERAS, state=JOINTS), JOINTS, reward_space=None)
    buffer.info.update(fps=10, names={"action": NAMES, "obs/state": NAMES})
    parts = []
    for number, steps in enumerate(episodes):
        length = len(steps["action"])
        cuts = [0, 1, 2, length // 2 + 1, length] if interleaved else [0, length]
        parts += [(place, number, np.arange(*cuts[place : place + 2])) for place in range(len(cuts) - 1)]
    for _, number, at in sorted(parts):
        obs = dict(episodes[number])
        action = obs.pop("action")
        later = np.minimum(at + 1, len(action) - 1)
        now, then = ({key: values[index] for key, values in obs.items()} for index in (at, later))
        buffer.extend(now, action[at], None, then, at == later, np.zeros(len(at), bool), stream=number)
    return buffer


def faulty():
    episodes = [demonstration(seed, 3 if seed == 9 else 400 if seed == 10 else None) for seed in range(14)]
    episodes[1]["top"][20:45] = episodes[1]["top"][20]
    episodes[2]["depth"][:] = episodes[2]["depth"][0]
    episodes[3]["top"][:] = np.random.default_rng(0).integers(0, 8, episodes[3]["top"].shape) + [0, 135, 0]
    episodes[4]["depth"][-30:] = 0
    for key, values in episodes[5].items():
        values[:] = values[0] + (key == "state") * np.random.default_rng(0).normal(0, 1e-3, values.shape)
    episodes[6]["action"][17, 1] = 300
    episodes[7]["state"][30:32, 2] -= 200
    episodes[8]["action"][0, 3] = -9000
    episodes[11]["action"][5:7, 3] = episodes[11]["state"][5:7, 3] = 100  # a tap of the gripper is sound
    return episodes


def named(source):
    found = mmreplay.health(source)
    return {name: found[name]["episodes"] for name in COMPARING if name in found and not found[name]["ok"]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("interleaved, piece_bytes", [(False, 1 << 22), (True, 30_000)])
def test_each_planted_fault_is_named_with_its_place(make, monkeypatch, interleaved, piece_bytes):
    monkeypatch.setattr(reading, "PIECE_BYTES", piece_bytes)
    episodes = faulty()
    found = mmreplay.health(robot(make, episodes, interleaved))
    assert {name: [tuple(each.values()) for each in found[name]["found"]] for name in COMPARING} == {
        "frozen_cameras": [(1, "obs/top", 25), (2, "obs/depth", len(episodes[2]["top"]))],
        "blank_cameras": [(3, "obs/top", len(episodes[3]["top"])), (4, "obs/depth", 30)],
        "idle_episodes": [(5,)],
        "spikes": [(6, "action[$\\bad{$]", 17), (7, "obs/state[wrist]", 31), (8, "action[gripper]", 0)],
        "odd_lengths": [(9, 3), (10, 400)],
    }


def test_the_printed_commands_delete_what_the_list_flags(make, tmp_path):
    buffer = robot(make, faulty())
    buffer.close()
    path = str(buffer.path.rename(tmp_path / "Ann's  $HOME #1"))

    def flagged(*more):
        result = CliRunner().invoke(main, ["episodes", path, "--flagged", "--json", *more])
        return {row["id"]: row["flagged"] for row in json.loads(result.stdout)["episodes"]}

    assert list(flagged()) == list(range(1, 11))
    assert flagged("--episodes=0,5,9") == {5: "idle_episodes", 9: "odd_lengths"}
    for line in CliRunner().invoke(main, ["report", path]).stdout.splitlines():
        if line.split()[:2] == ["mmreplay", "delete"]:
            assert CliRunner().invoke(main, [*shlex.split(line)[1:], "--yes"]).exit_code == 0
    assert flagged() == {}


def test_sound_demonstrations_pass(make):
    assert all(
        check["ok"] for check in mmreplay.health(robot(make, [*map(demonstration, range(30))])).values()
    )


def test_an_episode_that_is_open_or_partly_evicted_is_not_too_short(make, fill):
    buffer = make(capacity=204)
    fill(buffer, 402, 50)
    assert buffer.episodes.table()["length"].tolist() == [2, 50, 50, 50, 50, 2] and named(buffer) == {}


def test_the_steps_that_are_passed_over_hold_no_spike():
    rng = np.random.default_rng(0)
    piece = reading.Piece({}, np.sort(rng.geometric(0.02, 2000)))
    columns, scale = rng.standard_t(2, (2, 2000)), np.array([[4], [6]])
    columns[rng.random(columns.shape) < 0.05] = np.nan
    spikes = np.flatnonzero((motion._excursions(piece, columns, np.arange(2000)) > scale).any(axis=0))
    looked_at = motion._leaps(piece, columns, scale)
    assert len(spikes) > 50 and set(spikes) <= set(looked_at) and len(looked_at) < 1200


def test_runs_across_pieces_match_a_plain_count():
    rng = np.random.default_rng(0)
    rows, marks, runs = np.sort(rng.integers(0, 30, 600)), rng.random(600) < 0.8, Runs(30)
    for at in np.split(np.arange(600), np.unique(rng.integers(1, 600, 150))):
        runs.add(reading.Piece({}, rows[at]), marks[at])
    texts = ("".join(".x"[mark] for mark in marks[rows == row].tolist()) for row in range(30))
    assert runs.longest.tolist() == [max(map(len, text.split("."))) for text in texts]


@pytest.mark.parametrize("frozen", [False, True])
def test_atari_passes_with_its_still_screens_unless_it_hangs(make, atari_play, frozen):
    buffer, stacks = make(*atari_play[:2]), np.array([step[0] for step in atari_play[2]])
    stacks[20:30] = stacks[20]  # a pause as after a lost life
    if frozen:
        stacks[340:400] = stacks[340]
    for at in np.arange(600).reshape(6, 100):
        buffer.extend(stacks[at], at % 18, at % 2, stacks[np.minimum(at + 1, at[-1])], at == at[-1], at < 0)
    assert named(buffer) == ({"frozen_cameras": [3]} if frozen else {})


@pytest.mark.parametrize("name", ["minari", "d4rl", "rlds", "diffusion_policy", "dreamerv3", "lerobot"])
def test_real_datasets_pass(name, real_data, tmp_path, no_syncs):
    mmreplay.import_dataset(real_data / name, tmp_path / "store")
    assert named(tmp_path / "store") == {}


def test_a_freeze_is_found_in_real_footage_after_a_lossy_codec(make, real_data):
    with av.open(real_data / "cameras" / "so100_wrist.mp4") as video:
        decoded = itertools.islice(video.decode(video=0), 500)
        frames = np.array([frame.to_ndarray(width=96, height=72, format="rgb24") for frame in decoded])
    frames[200:300] = frames[200]
    with av.open(file := io.BytesIO(), "w", "mp4") as video:
        stream = video.add_stream("libx264", 30, {"g": "4", "b": "300k"}, width=96, height=72)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as video:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    assert (frames[210:290] != frames[211:291]).any(axis=(1, 2, 3)).sum() > 1
    buffer = make(spaces.Box(0, 255, frames.shape[1:], np.uint8))
    for at in np.arange(500).reshape(5, -1):
        buffer.extend(frames[at], at % 4, at % 2, frames[np.minimum(at + 1, at[-1])], at == at[-1], at < 0)
    assert named(buffer) == {"frozen_cameras": [2]}


def section(page, name):
    return re.search(f'<section id="{name}">(.*?)</section>', page)[1]


@pytest.mark.filterwarnings("error")
def test_the_page_shows_tasks_joints_and_strips_with_the_bad_episodes_first(make, monkeypatch, tmp_path):
    monkeypatch.setattr("mmreplay.reporting.listing._MOST_STRIPS", 6)
    episodes = [*map(demonstration, range(9))]
    episodes[6]["top"][:] = 0
    buffer = robot(make, episodes)
    for number in range(8):
        buffer.set_episode_info(number, {"task": ["<i>wipe</i>", "pour", "pour"][number % 3]})
    result = mmreplay.report(buffer, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")

    assert [shlex.split(line) for line in result["checks"]["blank_cameras"]["commands"]] == [
        ["mmreplay", verb, str(buffer.path), "--episodes", "6"] for verb in ("view", "delete")
    ]
    assert result["checks"]["blank_cameras"]["commands"][1] in section(page, "health")
    assert re.findall("<th>([^<]*|<i>no task</i>)</th><td>(\\d+)", section(page, "tasks")) == [
        ("pour", "5"),
        ("&lt;i&gt;wipe&lt;/i&gt;", "3"),
        ("<i>no task</i>", "1"),
    ]
    assert "&lt;b&gt;hip" in section(page, "fields") and "<b>action[wrist]</b>" in section(page, "actions")
    assert "<b>Priorities</b>" not in page and "<b>Returns</b>" not in page
    strips = re.findall('base64,([^"]*)" alt="obs/top in episode (\\d+)"', section(page, "episodes"))
    assert [int(number) for _, number in strips] == [6, 0, 4, 8]
    for data, number in strips:  # the first was read on its own, and the others along with the checks
        strip, frames = Image.open(io.BytesIO(base64.b64decode(data))), episodes[int(number)]["top"]
        for left, frame in ((0, frames[0]), (strip.width - 112, frames[-1])):
            shown = strip.crop((left, 0, left + 112, strip.height)).resize((32, 24), Image.Resampling.BOX)
            assert np.abs(np.asarray(shown, float) - frame).mean() < 4


def test_the_report_of_a_view_judges_and_shows_only_its_episodes(make):
    buffer = robot(make, faulty())
    result = mmreplay.report(buffer.select(episodes=[0, 6, 11, 12, 13]))
    page = Path(result["page"]).read_text("utf-8")
    assert {name: c["episodes"] for name, c in result["checks"].items() if not c["ok"]} == {"spikes": [6]}
    assert re.findall('alt="obs/top in episode (\\d+)"', page) == ["6", "0", "11", "12", "13"]
    assert f"a selection of its {len(buffer):,} steps" in page


def test_the_page_says_where_pictures_are_lossy_and_shows_priorities_that_differ(make):
    buffer = make(CAMERAS["top"], compression="jpeg")
    frames, no = demonstration(0)["top"], np.zeros(9, bool)
    buffer.extend(frames[:9], no, no, frames[1:10], no, no, priority=np.arange(9) + 1)
    page = Path(mmreplay.report(buffer)["page"]).read_text("utf-8")
    assert "jpeg:90, lossy" in section(page, "fields") and "<b>Priorities</b>" in page
