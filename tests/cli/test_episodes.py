"""`mmreplay episodes`, and the info that `inspect` shows."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

from mmreplay_cli.main import main

INFOS = [
    {"task": "[bold]lift\n\x1b[2J", "seed": 10, "options": {"hard": True}},
    {"task": "007", "seed": 9, "model": "x" * 500},
    "only a text",
    {"task": "", "seed": "none"},
]


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def table(*arguments):
    header, *rows = (re.split(" {2,}", line) for line in run(*arguments).stdout.splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


@pytest.fixture
def path(make):
    buffer = make()
    for number, (length, reward) in enumerate([(2, 5), (10, np.nan), (1, -1.5), (3, 3)]):
        steps = np.arange(length)
        last = (steps == length - 1) & (number < 3)
        buffer.extend(steps, steps, np.full(length, reward), steps + 1, last & (number != 1), last)
        buffer.set_episode_info(number, INFOS[number])
    buffer.flush()
    return buffer.path


def test_the_table_has_a_line_for_each_episode_and_keeps_text_as_text(path):
    assert table("episodes", path) == {
        "id": ["0", "1", "2", "3"],
        "length": ["2", "10", "1", "3"],
        "return": ["10", "nan", "-1.5", "9"],
        "ending": ["terminated", "truncated", "terminated", "open"],
        "complete": ["true", "true", "true", "false"],
        "info/task": [r"[bold]lift\n\x1b[2J", "007", "-", '""'],
        "info/seed": ["10", "9", "-", "none"],
        "info/options/hard": ["true", "-", "-", "-"],
        "info/model": ["-", "x" * 57 + "...", "-", "-"],
        "info": ["-", "-", "only a text", "-"],
    }
    chosen = table("episodes", path, "--info", "model", "--episodes", "1-2")
    assert (list(chosen)[5:], chosen["info/model"]) == (["info/model"], ["x" * 500, "-"])
    assert list(table("episodes", path, "--info", "options"))[5:] == ["info/options/hard"]
    assert table("episodes", path, "--episodes", "0", "--episodes", "2")["id"] == ["0", "2"]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ("--sort length", [2, 0, 3, 1]),
        ("--sort return", [2, 3, 0, 1]),
        ("--sort return --reverse", [0, 3, 2, 1]),
        ("--sort ending --reverse --limit 3", [1, 0, 2]),
        ("--sort seed", [1, 0, 3, 2]),
        ("--sort info/task", [3, 1, 0, 2]),
    ],
)
def test_it_sorts_by_any_column(path, options, ids):
    assert table("episodes", path, *options.split())["id"] == list(map(str, ids))
    rows = json.loads(run("episodes", path, "--json", *options.split()).stdout)["episodes"]
    assert [(row["id"], row["info"]) for row in rows] == [(number, INFOS[number]) for number in ids]


def test_what_is_unknown_is_named(path):
    assert (
        "no column 'reward', only id, length, return"
        in run("episodes", path, "--sort", "reward", code=2).stderr
    )
    assert "no column 'info/tusk'" in run("episodes", path, "--info", "tusk", code=2).stderr
    assert "episode 7" in run("episodes", path, "--episodes", "7", code=1).stderr


def test_other_rewards_and_empty_stores(make):
    pair = spaces.Box(-9, 9, (2,))
    nested, none = make(reward_space=spaces.Dict({"a": pair})), make(reward_space=None)
    assert run("episodes", none.path).stdout == "id  length  ending  complete\n"
    for buffer, reward in (nested, {"a": [1, 2]}), (none, None):
        buffer.add(0, 0, reward, 1, True, False)
    assert table("episodes", nested.path, "--sort", "return/a/1")["return/a/1"] == ["2"]
    assert json.loads(run("episodes", nested.path, "--json").stdout)["episodes"][0]["return"] == {"a": [1, 2]}
    assert list(table("episodes", none.path)) == ["id", "length", "ending", "complete"]


def test_many_different_keys_do_not_make_as_many_columns(make):
    buffer = make()
    for number in range(50):
        buffer.add(0, 0, 0, 1, True, False)
        buffer.set_episode_info(number, {f"key{number}": 1, "common": 2})
    buffer.flush()
    result = run("episodes", buffer.path)
    assert result.stdout.split()[5] == "info/common" and "left out 39 infos" in result.stderr


def test_inspect_shows_the_info_in_rows(make):
    buffer = make()
    buffer.info = {
        "fps": 30,
        "names": {"action": ["hip", "knee"]},
        "tasks": {str(number): f"task {number}" for number in range(1000)},
        "imported": {"notes": ["a" * 150, "b" * 150]},
    }
    buffer.flush()
    lines = run("inspect", buffer.path).stdout.split("\n\n")[1].splitlines()
    rows = dict(re.split(" {2,}", line) for line in lines)
    assert re.fullmatch(r"0: task 0, 1: task 1, .{150,180}\.\.\. \(1,000 in all\)", rows.pop("tasks"))
    notes = {"imported/notes/0": "a" * 150, "imported/notes/1": "b" * 150}
    assert rows == {"info": "value", "fps": "30", "names/action": "hip, knee", **notes}
