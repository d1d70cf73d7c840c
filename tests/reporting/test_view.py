"""What `view` gives Rerun is what the store holds, as Rerun's own reader sees it."""

import io
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from PIL import Image
from rerun.chunk import RrdReader

import mmreplay
from mmreplay import plot
from mmreplay_cli.main import main

TASK = "![x](https://example.com/x.png) **pour**"


def read_back(path):
    """By a recording's name, and by the first layout: for each entity and component, the values by time."""
    reader, found = RrdReader(path), {}
    for store in (*reader.recordings(), reader.blueprints()[0]):
        columns = defaultdict(dict)
        for chunk in reader.stream(store=store):
            for row in chunk.to_record_batch().to_pylist():
                for component, value in row.items():
                    if ":" in component and value is not None:
                        columns[chunk.entity_path, component.partition(":")[2]][row.get("t")] = value
        found[columns["/__properties", "name"].get(None, ["layout"])[0]] = columns
    return found


def in_order(values):
    return [values[time] for time in sorted(values)]


def views(layout):
    return {
        in_order(layout[entity, "space_origin"])[0][0]: in_order(values)[0][0]
        for (entity, component), values in list(layout.items())
        if component == "class_identifier"
    }


def test_a_robots_cameras_curves_and_task_share_a_timeline_beside_a_live_writer(make, tmp_path):
    rng, ramp = np.random.default_rng(0), np.linspace(0, 200, 256)[:, None, None]
    obs = {
        "wrist": rng.integers(0, 256, (13, 3, 16, 20), np.uint8),
        "top": (ramp + np.arange(13)[:, None, None, None] * 4 + np.zeros((256, 3))).astype(np.uint8),
        "depth": rng.integers(0, 5000, (13, 16, 20, 1), np.uint16),
        "joint state": rng.normal(size=(13, 2)),
    }
    boxes = {k: spaces.Box(0, 255 if v.itemsize == 1 else 9999, v.shape[1:], v.dtype) for k, v in obs.items()}
    buffer = make(spaces.Dict(boxes), extras={"note": spaces.Text(5)})
    buffer.info["names"] = {"obs/joint state": ["hip", "knee"]}
    for step in range(12):  # two streams take turns, and neither has ended
        now, then = ({k: v[min(at, 12)] for k, v in obs.items()} for at in (step, step + 2))
        extras = {"note": f"n{step}"}
        buffer.add(now, step % 4, step, then, False, False, stream=step % 2, priority=step + 1, extras=extras)
    buffer.set_episode_info(1, {"task": TASK})
    buffer.flush()

    result = CliRunner().invoke(main, ["view", str(buffer.path), "--episodes=1", f"--save={tmp_path}/a.rrd"])
    assert (result.exit_code, result.stdout) == (0, f"Wrote episode 1 to {tmp_path}/a.rrd\n")
    found = read_back(tmp_path / "a.rrd")
    assert list(found) == ["episode 1", "layout"]
    seen, steps = found["episode 1"], np.arange(1, 12, 2)
    assert seen["/task", "text"] == {None: [f"episode 1, 6 steps: {TASK}"]}
    assert seen["/task", "media_type"] == {None: ["text/plain"]}
    assert seen["/obs/joint\\ state", "names"] == {None: ["hip", "knee"]}
    assert seen["/obs/joint\\ state", "scalars"] == dict(enumerate(obs["joint state"][steps].tolist()))
    for entity, values in (("/action", steps % 4), ("/reward", steps), ("/priority", steps + 1)):
        assert seen[entity, "scalars"] == dict(enumerate(values[:, None].tolist()))
    assert seen["/extras/note", "text"] == {t: [f"n{step}"] for t, step in enumerate(steps)}
    for t, step in enumerate(steps):
        assert bytes(seen["/obs/wrist", "buffer"][t][0]) == obs["wrist"][step].transpose(1, 2, 0).tobytes()
        assert bytes(seen["/obs/depth", "buffer"][t][0]) == obs["depth"][step].tobytes()
        large = np.asarray(Image.open(io.BytesIO(bytes(seen["/obs/top", "blob"][t][0]))), float)
        assert np.abs(large - obs["top"][step]).mean() < 1
    assert views(found["layout"]) == {
        **dict.fromkeys(["/obs/wrist", "/obs/top", "/obs/depth"], "2D"),
        **dict.fromkeys(["/obs/joint\\ state", "/action", "/reward", "/priority"], "TimeSeries"),
        **dict.fromkeys(["/task", "/extras/note"], "TextDocument"),
    }


def test_depth_is_in_metres_where_the_info_has_its_scale(make, tmp_path):
    codes = np.resize(np.uint16([0, 1365, 4095]), (16, 18, 1))
    scale = {"depth_min": 0.5, "depth_max": 7.5, "shift": 0.5}
    scales = {"log": scale | {"use_log": True}, "linear": scale | {"use_log": False}, "odd": "far"}
    buffer = make(spaces.Dict(dict.fromkeys(scales, spaces.Box(0, 4095, codes.shape, np.uint16))))
    buffer.info["depth"] = {f"obs/{name}": each for name, each in scales.items()}
    buffer.add(dict.fromkeys(scales, codes), 0, 0, None, True, False)
    plot.view(buffer, save=tmp_path / "a.rrd")
    seen = read_back(tmp_path / "a.rrd")["episode 0"]
    for name, middle in (("log", 1.5), ("linear", 0.5 + 7 / 3)):
        metres = np.frombuffer(bytes(seen[f"/obs/{name}", "buffer"][0][0]), np.float32)
        assert metres[:3] == pytest.approx([0.5, middle, 7.5]) and seen[f"/obs/{name}", "meter"][0] == [1]
    assert bytes(seen["/obs/odd", "buffer"][0][0]) == codes.tobytes()


def test_atari_shows_the_newest_frame_of_each_episode_of_a_view(make, atari_play, tmp_path):
    buffer = make(*atari_play[:2], frame_stack=4)
    for step in atari_play[2]:
        buffer.add(*step)
    assert plot.view(buffer.select(newest=105), save=tmp_path / "a.rrd") == [1, 2]
    found = read_back(tmp_path / "a.rrd")
    frames = found["episode 1"]["/obs", "buffer"]
    assert {t: bytes(blob) for t, (blob,) in frames.items()} == {
        t: atari_play[2][250 + t][0][-1].tobytes() for t in range(245, 250)
    }
    assert len(found["episode 2"]["/obs", "buffer"]) == 100 and "/priority" not in views(found["layout"])


def test_bad_arguments_are_named_and_no_file_is_replaced(make, fill, tmp_path):
    buffer, taken = make(), tmp_path / "taken.rrd"
    taken.write_text("mine")
    with pytest.raises(mmreplay.NotEnoughData, match="no episode"):
        plot.view(buffer)
    fill(buffer, 3)
    for error, message, options in [
        (KeyError, "no live episode has the id 7", {"episodes": [0, 7]}),
        (ValueError, "must end in .rrd", {"save": tmp_path / "film.mp4"}),
        (FileExistsError, "already exists", {"save": taken}),
    ]:
        with pytest.raises(error, match=message):
            plot.view(buffer, **options)
    assert taken.read_text() == "mine"


def test_without_a_screen_the_real_viewer_fails_clearly_and_leaves_nothing(make, fill, tmp_path, monkeypatch):
    buffer, home = make(), tmp_path / "home"
    fill(buffer, 3)
    home.mkdir()
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "WAYLAND_SOCKET"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(home))
    loopback = Path(__file__).parents[1] / "loopback.py"
    command = [sys.executable, loopback, "-m", "mmreplay_cli", "view", buffer.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    if done.stderr.startswith("Skipped"):
        pytest.skip(done.stderr)
    assert done.returncode == 1 and "DISPLAY" in done.stderr and "save a file" in done.stderr
    assert list(home.iterdir()) == []


def test_the_viewer_is_kept_on_loopback_without_analytics_or_updates(make, fill, monkeypatch):
    seen, start = {}, subprocess.Popen

    def run(command, env, **options):
        settings = json.loads(Path(env["XDG_DATA_HOME"], "rerun", "app.ron").read_text())
        seen.update(env, command=command, settings=settings["app"])
        return start(["true"], **options)

    monkeypatch.setattr(subprocess, "Popen", run)
    monkeypatch.setenv("FORCE_RERUN_ANALYTICS", "1")
    fill(buffer := make(), 60, 2)
    assert plot.view(buffer) == [0, 3, 6, 10, 13, 16, 19, 23, 26, 29]
    assert {"--bind=127.0.0.1", "--hide-welcome-screen"} <= set(seen["command"])
    assert seen["CI"] and "FORCE_RERUN_ANALYTICS" not in seen and seen["HOME"] != str(Path.home())
    assert "check_for_updates_on_startup:false" in seen["settings"]
