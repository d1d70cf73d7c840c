"""The health checks are exact, and the page is whole, inert and fits its window."""

import html
import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import mmreplay
from mmreplay.reporting import reading
from mmreplay.reporting.panels import BLUE
from mmreplay_cli.report import report as command

HOSTILE = '"><script>document.title=1</script><img src=x>$\\bad{$位\u202e' + "w" * 90
VECTOR = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,))


def episode(seed, length=6):
    rng, last = np.random.default_rng(seed), np.arange(length) == length - 1
    obs = rng.normal(size=(length + 1, 3))
    steps = {"obs": obs[:-1], "action": rng.uniform(-1, 1, (length, 2)), "reward": rng.normal(size=length)}
    return {**steps, "next_obs": obs[1:], "terminated": last, "truncated": np.zeros(length, bool)}


@pytest.fixture
def store(make):
    def store(episodes):
        buffer = make(*VECTOR)
        for steps in episodes:
            buffer.extend(**steps)
            buffer.end_episode()
        return buffer

    return store


@pytest.fixture
def warned(monkeypatch):
    """The checks that fail. Pieces are a few steps long, so every finding spans several."""
    monkeypatch.setattr(reading, "PIECE_BYTES", 100)

    def warned(buffer, progress=None):
        found = mmreplay.health(buffer, progress=progress)
        return {name: check for name, check in found.items() if not check["ok"]}

    return warned


def test_healthy_empty_and_tiny_stores_get_no_warning(store, warned):
    for episodes in ([episode(seed) for seed in range(5)], [], [episode(0, 1)]):
        assert warned(store(episodes)) == {}


def test_values_that_are_not_finite_are_counted_once_even_in_a_final_observation(store, warned):
    first, second = episode(0), episode(1)
    first["obs"][2, :2] = second["reward"][1] = second["reward"][5] = np.nan
    second["next_obs"][5, 0] = -np.inf
    ((name, check),) = warned(store([first, second])).items()
    assert (name, check["episodes"]) == ("non_finite", [0, 1])
    assert [tuple(f.values()) for f in check["fields"]] == [
        ("obs", 1, 2),
        ("reward", 2, 7),
        ("next_obs", 1, 11),
    ]


@pytest.mark.parametrize("last, constant", [(0, ["obs/big", "obs/image", "obs/task"]), (1, None)])
def test_a_field_is_constant_only_if_no_step_differs(make, warned, last, constant):
    boxes = {"big": spaces.Box(0, 2**62, (), np.int64), "image": spaces.Box(0, 9, (16, 16), np.uint8)}
    buffer = make(spaces.Dict(**boxes, task=spaces.Text(3)), VECTOR[1], reward_space=None)
    for step in range(9):
        change, image = last * (step == 8), np.zeros((16, 16), np.uint8)
        image[15, 15] = change
        obs = {"big": 2**60 + change, "image": image, "task": "ab"[change]}
        buffer.add(obs, [step / 9, 1], None, None, False, False)
    assert warned(buffer).get("constant_fields", {}).get("fields") == constant
    found = mmreplay.health(buffer)
    assert found["constant_fields"]["elements"] == ["action[1]"]


@pytest.mark.parametrize("key, row", [("obs", 0), ("obs", 3), ("action", 5), ("reward", 0), ("next_obs", 5)])
def test_episodes_that_differ_in_one_bit_are_no_duplicates(store, warned, key, row):
    near = episode(0)
    near[key][row] = np.nextafter(np.float32(near[key][row]), np.float32(0))
    check = warned(store([episode(0), near, episode(1), episode(0), episode(0)]))["duplicate_episodes"]
    assert (check["count"], check["groups"]) == (2, [[0, 3, 4]])


@pytest.mark.filterwarnings("ignore:.*previous final observation")
def test_duplicates_among_interleaved_streams_and_writers_match_a_plain_comparison(make, warned):
    buffer, rng = make(spaces.Text(2), spaces.Discrete(2), writers=2), np.random.default_rng(0)
    with mmreplay.open(buffer.path, "a") as other:
        for _ in range(400):
            writer, end = (buffer, other)[rng.integers(2)], rng.random() < 0.4
            writer.add("ab"[rng.integers(2)], rng.integers(2), 0, None, end, False, stream=rng.integers(3))
    groups = defaultdict(list)
    for each in buffer.episodes:
        steps = buffer.get(each.ids, fields=["obs", "action", "terminated"])
        groups[repr([values.tolist() for values in steps.values()])].append(each.id)
    expected = sorted(ids for ids in groups.values() if len(ids) > 1)
    assert len(expected) > 5 and warned(buffer)["duplicate_episodes"]["groups"] == expected


@pytest.mark.parametrize(
    "space, inside, outside",
    [
        (
            spaces.Box(np.float32([-1, 0]), np.float32([1, 5])),
            [[-1, 0], [1, 5]],
            [[1.0000001, 1], [0, -1e-30]],
        ),
        (spaces.Discrete(3, start=-1), [-1, 1], [-2, 2]),
        (spaces.MultiDiscrete([2, 4], start=[1, 0]), [[1, 0], [2, 3]], [[0, 0], [3, 4]]),
        (spaces.MultiBinary(2), [[0, 1], [1, 0]], [[2, 0], [0, -1]]),
    ],
)
def test_an_action_on_a_bound_is_inside_and_one_beyond_is_not(make, warned, space, inside, outside):
    buffer = make(action_space=spaces.Dict(arm=space))
    for step, action in enumerate(inside + outside):
        assert ("actions_out_of_bounds" in warned(buffer)) == (step > 2)
        buffer.add(step, {"arm": action}, step, step + 1, False, False)
    assert warned(buffer)["actions_out_of_bounds"]["fields"] == [
        {"field": "action/arm", "steps": 2, "first_id": 2}
    ]


@pytest.mark.parametrize("cut, total, many", [(1, 2, False), (2, 20, False), (2, 19, True)])
def test_cuts_are_many_above_a_tenth(store, warned, cut, total, many):
    episodes = [episode(seed) for seed in range(total)]
    for steps in episodes[:cut]:
        steps["terminated"][:] = False
    assert list(warned(store(episodes))) == ["many_cuts"] * many


def test_a_writer_that_evicts_meanwhile_causes_no_false_warning(make, fill, warned):
    buffer = make(capacity=60)
    fill(buffer, 63, 5)
    assert warned(buffer, lambda *_: fill(buffer, 7, 5)) == {}


def cells(page, heading):
    row = re.search(f"<tr><th>{heading}</th>(.*?)</tr>", page)[1]
    return re.findall("<td>(.*?)</td>", row)


def test_the_page_lands_beside_an_untouched_store_with_pooled_statistics(store, fingerprint):
    buffer = store([episode(seed) for seed in range(4)])
    obs = buffer.get(buffer.ids())["obs"].astype(float)
    buffer.close()
    before, calls = fingerprint(buffer.path), []
    result = mmreplay.report(f"{buffer.path}/", progress=lambda *call: calls.append(call))
    assert (result["page"], result["steps"], result["episodes"]) == (f"{buffer.path}.html", 24, 4)
    assert result["ok"] and calls[-1][0] == calls[-1][1] and fingerprint(buffer.path) == before
    figures = [f"{figure:.4g}" for figure in (obs.mean(), obs.std(), obs.min(), obs.max())]
    page = buffer.path.with_suffix(".html").read_text("utf-8")
    assert cells(page, "obs") == ["float32", "3", "Box, -9 to 9", "", *figures]


@pytest.mark.filterwarnings("error")
def test_odd_stores_get_a_page(make):
    bare = make(spaces.Text(3), None, reward_space=None)
    bare.add("a", None, None, None, True, False)
    huge = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    wild = make(huge, spaces.Text(2), reward_space=spaces.Tuple([huge]), extras={"e": huge})
    wild.add([1e308, -1e308], "x", ([np.nan, 1],), [0, 0], True, False, extras={"e": [np.nan] * 2})
    for buffer, text in [(make(), "<dd>0</dd>"), (bare, "has no actions"), (wild, "<td>1e+308</td>")]:
        with open(mmreplay.report(buffer.path)["page"], encoding="utf-8") as page:
            assert text in page.read()


def test_only_an_earlier_report_is_replaced(store, tmp_path):
    page, notes = tmp_path / "new" / "page.html", tmp_path / "notes.html"
    notes.write_text("<!doctype html>mine")
    first, second = store([]), store([])
    mmreplay.report(first.path, page)
    mmreplay.report(second.path, page)
    assert second.path.name in page.read_text("utf-8") and list(page.parent.iterdir()) == [page]
    for taken in (notes, page.parent, first.path / "zarr.json"):
        with pytest.raises(FileExistsError, match="no earlier report"):
            mmreplay.report(first.path, taken)
    assert notes.read_text() == "<!doctype html>mine"


def test_the_command_prints_the_checks(store, tmp_path):
    arguments = [str(store([episode(0), episode(0)]).path), str(tmp_path / "out.html")]
    plain, as_json = (CliRunner().invoke(command, arguments + flags) for flags in ([], ["--json"]))
    assert plain.exit_code == 0 and "warning  Repeats of an earlier episode: 1 of 2" in plain.stdout
    result = json.loads(as_json.stdout)
    assert not result["ok"] and result["checks"]["duplicate_episodes"]["groups"] == [[0, 1]]


def test_commands_for_many_episodes_have_only_arguments_and_the_message_says_so(store):
    check = mmreplay.report(store([episode(0, 1)] * 13))["checks"]["duplicate_episodes"]
    assert [line.split()[3:] for line in check["commands"]] == [
        ["--episodes", ",".join(map(str, range(1, end)))] for end in (11, 13)
    ]
    assert check["message"].endswith("The command to view them takes the first 10 of 12.")


def test_a_checkpoint_gets_no_page_inside_its_store_and_no_command_to_delete(store, tmp_path, monkeypatch):
    buffer = store([episode(0)] * 2)
    buffer.checkpoint("early")
    monkeypatch.chdir(tmp_path)
    with mmreplay.open(buffer.path, checkpoint="early") as early:
        result = mmreplay.report(early)
    assert Path(result["page"]).parent == tmp_path
    assert [line.split()[1] for line in result["checks"]["duplicate_episodes"]["commands"]] == ["view"]


@pytest.mark.filterwarnings("error")
def test_a_page_is_written_while_a_writer_evicts_and_after_deletions(make, fill):
    buffer = make(capacity=60)
    fill(buffer, 63, 5)
    buffer.set_episode_info(buffer.episodes[5].id, {"task": "pour"})
    buffer.delete(buffer.episodes[5].ids[2:3])
    assert cells(Path(mmreplay.report(buffer)["page"]).read_text("utf-8"), "pour")[:2] == ["2", "4"]
    assert mmreplay.report(buffer, progress=lambda *_: fill(buffer, 70, 5))["steps"] > 0


@pytest.mark.parametrize("most_kept", [0, 1 << 20])
def test_the_pages_bars_and_curves_lie_where_their_ticks_say(make, monkeypatch, most_kept):
    monkeypatch.setattr("mmreplay.reporting.sections._MOST_KEPT", most_kept)
    buffer = make(spaces.Box(-np.inf, np.inf, ()), spaces.Discrete(3))
    for obs, action in zip([10, 30, np.nan, 20, 50], [0, 2, 2, 2, 0], strict=True):
        buffer.add(obs, action, 0, None, False, False)
    page = Path(mmreplay.report(buffer)["page"]).read_text("utf-8")

    def drawn(title):
        plot = ElementTree.fromstring(re.search(f"<b>{title}</b>.*?(<svg.*?</svg>)", page)[1])
        heights = [int(height) for height in re.findall(r" (\d+)H", plot[0].get("d"))]
        ticks = [float(text.text) for text in plot.findall("text[@class='y']")]
        outline = next(path.get("d") for path in plot if BLUE in path.attrib.values())
        return outline, lambda y: round(np.polyval(np.polyfit(heights, ticks, 1), int(y)))

    outline, value = drawn("Actions")
    assert [value(top) for top in re.findall(r"V(\d+)H", outline)] == [2, 3]
    outline, value = drawn("obs")
    lines = [[value(y) for y in line.split()[1::2]] for line in re.findall("M(.*?)h0", outline)]
    assert lines == [[10, 30], [20, 50]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [(0, 5e-324), (-1e300, 1e300), (1e15, 1e15 + 1), (7, 7), (np.nan, np.inf)])
def test_extreme_values_stay_within_their_plots(make, values):
    box = spaces.Box(-np.inf, np.inf, (), np.float64)
    buffer = make(box, box, reward_space=box)
    for step in range(6):
        buffer.add(values[step % 2], values[step % 2], values[step // 3], None, step % 3 == 2, False)
    outlines = re.findall(' d="(.*?)"', Path(mmreplay.report(buffer)["page"]).read_text("utf-8"))
    places = [int(number) for number in re.findall(r"-?\d+", " ".join(outlines))]
    assert min(places) >= 0 and max(places) <= 5000


def test_the_table_for_jupyter_escapes_and_survives_closing(make):
    buffer = make(spaces.Dict({HOSTILE: spaces.Discrete(3)}), capacity=5000)
    buffer.info[HOSTILE] = [HOSTILE]
    shown = buffer._repr_html_()
    assert cells(shown, "steps") == ["0"] and cells(shown, "capacity") == ["5,000"]
    assert "&lt;script&gt;" in shown and not re.search("<script|<img|\u202e", shown)
    buffer.close()
    assert cells(buffer._repr_html_(), "state") == ["closed"]


def test_without_matplotlib_the_table_and_the_report_work_and_a_plot_says_what_to_install(store, run_python):
    program = """
        import sys

        class Absent:
            def find_spec(self, name, *_):
                if name == "matplotlib":
                    raise ModuleNotFoundError(name=name)

        sys.meta_path.insert(0, Absent())
        import mmreplay, mmreplay.plot

        buffer = mmreplay.open(sys.argv[1])
        with open(mmreplay.report(buffer)["page"], "rb") as page:
            print("<table>" in buffer._repr_html_(), b"<svg" in page.read())
        try:
            mmreplay.plot.returns(buffer)
        except mmreplay.Error as error:
            print(error)
    """
    output = run_python(program, store([episode(0)]).path)
    assert output.startswith("True True") and "pip install matplotlib" in output


# The report has no script, so a page around it does the measuring.
PROBE = """<!doctype html><pre></pre>
<iframe src="page.html" width="1280"></iframe><iframe src="page.html" width="360"></iframe>
<script>onload = () => document.querySelector("pre").textContent = JSON.stringify([0, 1].map(i => {
  const page = frames[i].document, all = selector => [...page.querySelectorAll(selector)];
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: all("img, svg").map(it => (it.naturalWidth ?? it.getBBox().width) > 0 && it.clientWidth > 40),
    frames: all(".strip").length,
    scripts: page.scripts.length,
    links: all("[src], [href]:not([href^='#'])").map(link => (link.src || link.href).slice(0, 5)),
    warnings: all("li.warning").map(item => item.id),
    text: page.body.innerText,
  };
}))</script>"""


def test_in_a_browser_the_page_is_whole_inert_and_fits_wide_and_narrow(make, atari_play, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs Chromium")
    buffer = make(spaces.Dict({HOSTILE: atari_play[0]}), spaces.Dict({HOSTILE: spaces.Discrete(3)}))
    buffer.info[HOSTILE] = HOSTILE
    for obs, action, _, next_obs, *ends in atari_play[2]:
        buffer.add({HOSTILE: obs}, {HOSTILE: action}, 0, {HOSTILE: next_obs}, *ends)
    buffer.set_episode_info(1, {"task": HOSTILE})
    buffer.close()
    mmreplay.report(buffer.path.rename(tmp_path / "<img src=y>&amp;"), tmp_path / "page.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom""".split()
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    arguments = [browser, *flags, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    wide, narrow = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    for seen in (wide, narrow):
        assert (seen["overflow"], seen["scripts"], set(seen["links"])) == (0, 0, {"data:"})
        assert seen["images"] == [True] * 5 and seen["frames"] == 3
        assert seen["warnings"] == ["actions_out_of_bounds", "constant_fields"]
        assert HOSTILE.replace("\u202e", "\\u202e") in seen["text"] and "<img src=y>&amp;" in seen["text"]


def test_the_plots_show_the_fields_and_actions_that_vary(make):
    buffer = make(spaces.Dict(dict.fromkeys("abcd", spaces.Discrete(9))), spaces.MultiDiscrete([3, 3]))
    for t in range(3):
        obs, next_obs = (dict.fromkeys("abc", 0) | {"d": at} for at in (t, t + 1))
        buffer.add(obs, [0, t], 0, next_obs, t == 2, False)
    page = Path(mmreplay.report(buffer.path)["page"]).read_text()
    assert [name for name in "abcd" if f"<b>obs/{name}</b>" in page] == ["a", "b", "d"]
    assert "<b>action[1]</b>" in page and "<b>action[0]</b>" not in page
