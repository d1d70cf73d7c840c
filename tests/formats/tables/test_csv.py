"""CSV logs: their spellings, their names, and the episodes in their rows."""

import csv
import gzip
import re

import numpy as np
import pandas as pd
import pytest

import mmreplay
from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats import reading
from mmreplay.schema import trees

FIELDS = ("obs", "action", "next_obs", "terminated", "truncated", "is_last", "has_next_obs", "episode")
CLEAN = """episode,obs_0,obs_1,action,reward,terminated,truncated,note
0,0.5,1.25,1,1.0,false,false,left
0,0.75,-1.5,0,2.5,true,false,café
1,1234.5,2.125,1,-1.0,false,false,up
1,0.25,3.5,0,0.5,false,true,down
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(params=[1, 900, reading.PIECE_BYTES], ids=["rows", "few-rows", "whole"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", request.param)


@pytest.fixture
def load(tmp_path, imported):
    def load(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        report, buffer = imported(tmp_path / name, **options)
        steps = buffer.get(buffer.ids()) | buffer.get(buffer.ids(), fields=FIELDS)
        return steps | {"notes": " ".join(report["notes"]), "buffer": buffer}

    return load


def contents(steps):
    arrays = {key: value for key, value in steps.items() if key not in ("notes", "buffer")}
    return {path: (array.dtype, array.tolist()) for path, array in trees.items(arrays)}


def endings(steps):
    return list(steps["buffer"].episodes.table()["ending"])


def test_a_clean_log_keeps_its_values_and_invents_no_final_observation(load):
    steps = load(CLEAN)
    assert steps["obs"].tolist() == [[0.5, 1.25], [0.75, -1.5], [1234.5, 2.125], [0.25, 3.5]]
    assert steps["next_obs"][[0, 2]].tolist() == [[0.75, -1.5], [0.25, 3.5]]
    assert steps["has_next_obs"].tolist() == [True, False, True, False]
    assert (steps["action"].dtype, steps["action"].tolist()) == (np.int64, [1, 0, 1, 0])
    assert steps["reward"].tolist() == [1, 2.5, -1, 0.5]
    assert steps["extras"]["note"].tolist() == ["left", "café", "up", "down"]
    assert endings(steps) == ["terminated", "truncated"]
    assert [episode.info for episode in steps["buffer"].episodes] == [{"episode": 0}, {"episode": 1}]


SPELLINGS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "German Excel": "sep=;\n" + GERMAN.replace("true", "WAHR").replace("false", "FALSCH").replace(",0;", ";"),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "titles": "Run 7, reward and action log\nexported,2024\n1,2\n\n" + CLEAN,
    "capitals": CLEAN.split("\n")[0].upper() + CLEAN[CLEAN.index("\n") :],
    "words": CLEAN.replace("obs_", "Obs "),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "1": CLEAN.replace("true", "1").replace("false", "0.0"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "savetxt": "# " + CLEAN,
    "savetxt with spaces": "# " + CLEAN.replace(",", " "),
    "row numbers": "#," + re.sub(r"\n(?=.)", "\n,", CLEAN),
    "numpy flags": CLEAN.replace("true", "np.True_").replace("false", "np.False_"),
    "flags in brackets": CLEAN.replace("true", "[ True]").replace("false", "array([False])"),
    "total": CLEAN + "Total,1236,5.375,2,3.0,,,\n",
    "subtotal": CLEAN.replace("café\n", "café\nSum:,1.25\n"),
    "repeated header": CLEAN.replace("\n1,0.25", "\n\ufeff" + CLEAN.split()[0] + "\n1,0.25"),
    "columns reversed": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
}
for label, cell in {
    "list": r'"[\1, \2]"',
    "numpy": r'"[ \1\n  \2]"',
    "tuple": r'"(\1, \2)"',
    "repr": r'"array([\1, \2], dtype=float32)"',
    "numpy scalars": r'"[np.float64(\1), np.float64(\2)]"',
    "tensor": r'''"tensor([\1, \2], device='cuda:0')"''',
}.items():
    SPELLINGS[label] = re.sub(r"(?m)(?<=^\d,)([^,]+),([^,]+)", cell, CLEAN.replace("obs_0,obs_1", "state"))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_store(load, spelling):
    assert contents(load(SPELLINGS[spelling], "log.txt")) == contents(load(CLEAN))


def test_options_settle_what_a_file_cannot(load):
    clean = contents(load(CLEAN))
    assert contents(load(CLEAN.encode("cp1252"), encoding="cp1252")) == clean
    assert contents(load(CLEAN.encode("utf-16"), encoding="utf-16")) == clean
    assert contents(load(CLEAN.encode("utf-8-sig"), encoding="utf-8")) == clean
    assert contents(load(gzip.compress(CLEAN.encode()), "log.csv.gz")) == clean
    assert contents(load(CLEAN.replace(",", ":"), delimiter=":")) == clean
    assert load("obs;action\n1,234;0\n", decimal=",")["obs"].tolist() == [1.234]
    assert load("obs;action\n[0,5 1,5];0\n", decimal=",")["obs"].tolist() == [[0.5, 1.5]]
    for wrong in ({"decimal": "x"}, {"delimiter": ";;"}, {"encoding": "no"}, {"columns": {"ob": "obs_0"}}):
        with pytest.raises(SchemaError):
            load(CLEAN, **wrong)


FAULTS = [
    (CLEAN.replace("0.75", ""), "line 3 has no value in the column 'obs_0'"),
    (CLEAN.replace("2.5", "n/a"), "line 3 has no value in the column 'reward'"),
    (CLEAN.replace("true,false,c", ",false,c"), "line 3 has no value in the column 'terminated'"),
    (CLEAN.replace("1.25,1", "1.25,"), "line 2 has no action"),
    (CLEAN.replace("1,0.25", ",0.25"), "line 5 has no 'episode'"),
    (CLEAN.replace("0.75", "#DIV/0!"), "line 3 has '#DIV/0!', but line 2 has"),
    (CLEAN.replace("1234.5", '"1,234.5"'), "line 4 has '1,234.5'; write numbers like"),
    (CLEAN.replace("1234.5", '"1,234"'), "line 4 has '1,234'; write numbers like"),
    (CLEAN.replace("-1.5", "(1.5)"), "line 3 has '(1.5)'"),
    (
        CLEAN.replace("true,false,c", "2,false,c"),
        "line 3 has neither true, false, 1 nor 0 in the column 'terminated'",
    ),
    (CLEAN.replace("0.75", "0,75"), "has 9 cells where the header has 8"),
    (CLEAN[:-16], "line 5 has 6 cells"),
    (CLEAN.replace("up", '"up'), "line 4 is no CSV"),
    (CLEAN + CLEAN.replace("obs_0,obs_1", "obs_1,obs_0"), "line 6 is a header with other columns"),
    ("episode,obs,action\n0,1,0\n1,2,0\n" * 2, "line 5 uses the id of an earlier episode"),
    ("episode,obs,action\ne1,1,0\ntotal,1,0\n", "line 3 begins with 'total'"),
    ("episode,obs,action\n0,1,0\nИтого,1,0\n", "line 3 begins with 'Итого'"),
    ("obs,action,reset\n1,0,1\n", "--column is_first=NAME"),
    ("prev_state,action,state\n1,0,2\n", "which of 'prev_state', 'state' hold obs"),
    ("obs,action_x,action_value\n1,0,2\n", "--column action=NAME"),
    (CLEAN.replace("obs_1", "OBS_0"), "two columns 'obs_0'"),
    (CLEAN.replace("note", "state"), "which of 'obs_0', 'obs_1' or 'state' hold obs; give --column obs=NAME"),
    (
        CLEAN.replace("action", "move"),
        "--column action=NAME (`columns=` in Python). The columns are 'episode'",
    ),
    (CLEAN.encode("cp1252"), "--encoding"),
    (CLEAN.encode("utf-16"), "--encoding"),
    (CLEAN.encode("utf-16-le"), "--encoding"),
    (gzip.compress(CLEAN.encode()), "must end in .gz"),
    ("", "no header"),
    ("obs,action\n", "no rows"),
    ("obs;action\n1,234;0\n", "or give --decimal ,"),
    ("obs;action\n[0,5 1,5];0\n", "--decimal"),
    ("obs,action\n[1 2],0\n[1 2 3],0\n", "line 3 has"),
    ("obs,action\n[1 2 ... 8 9],0\n", "arrays in full"),
    ("obs,action\n9007199254740993,0\n0.5,0\n", "9007199254740993"),
    ("obs,action\n1e999,0\n", "too large"),
    ("obs_x,obs_y,next_obs_x,next_obs_z,action\n1,2,3,4,0\n", "does not match obs"),
    ("t,obs,action\n0,1,0\n0,2,0\n1,3,0\n", "line 3 has 0 after 0 in the column 't'"),
    ("episode,obs,action,done\n0,1,0,1\n1,2,0,0\n0,3,0,0\n1,4,0,1\n", "line 4 uses the id"),
    ("obs,action,reward,done\n1,0,1,1\n2,,1,0\n3,0,1,1\n", "line 3 has no action"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message[:40] for _, message in FAULTS])
def test_what_is_unclear_gets_a_message_with_its_place(load, any_blocks, content, message):
    with pytest.raises(DatasetError, match=re.escape(message)):
        load(content)


def test_types_come_from_the_whole_file_and_numbers_stay_exact(load, any_blocks):
    rows = [f"{i},{2**63 + i * (i > 5) - (i <= 5)},00{i},{i}" for i in range(20)]
    steps = load("\n".join(["obs,action,code,gappy", *rows, "0.30000000000000004,1,x7,"]))
    assert steps["obs"].tolist() == [*range(20), 0.1 + 0.2]
    assert steps["action"].tolist() == [2**63 - 1] * 6 + [2**63 + i for i in range(6, 20)] + [1]
    assert "skipped the column 'code': line 22 has 'x7', but line" in steps["notes"]
    np.testing.assert_array_equal(steps["extras"]["gappy"], [*range(20), np.nan])
    assert "empty cells are NaN in the extras 'gappy'" in steps["notes"]
    assert steps["buffer"].reward_space is None


def test_plain_numbers_are_read_as_the_same_numbers_with_a_decimal_comma(load):
    rng = np.random.default_rng(0)
    numbers = (rng.normal(size=200) * 10.0 ** rng.integers(-30, 30, 200)).tolist()
    log = "obs;action\n" + "".join(f"{number!r};{i - 9}\n" for i, number in enumerate(numbers))
    assert load(log)["obs"].tolist() == numbers
    assert contents(load(log)) == contents(load(log.replace(".", ",")))


def test_words_for_nothing_stay_words_among_text(load, any_blocks):
    steps = load("env,obs,action,say\n0,1,0,None\n1,2,0,a\n0,3,0,\n")
    assert steps["extras"]["say"].tolist() == ["None", "", "a"]


@pytest.mark.parametrize("pattern", ["obs_{}", "Obs[{}]", "state{}", "observation.{}", "s{}"])
def test_numbered_columns_come_in_natural_order(load, pattern):
    numbers = sorted(map(str, range(12)))
    content = ",".join(map(pattern.format, numbers)) + ",action,action_prob\n" + ",".join(numbers) + ",1,0.5"
    for options in ({}, {"columns": {"obs": pattern.format("*")}}):
        steps = load(content, **options)
        assert steps["obs"].tolist() == [list(range(12))]
        assert list(steps["extras"]) == ["action_prob"]


def test_next_obs_is_matched_to_obs_by_name(load):
    content = "obs.y,obs.x,next_obs.x,next_obs.y,action\n1,2,4,3.5,0\n"
    assert load(content)["next_obs"].tolist() == [[3.5, 4]]
    assert load(content, columns={"obs": ["obs.x", "obs.y"]})["next_obs"].tolist() == [[4, 3.5]]


def test_columns_map_any_names(load):
    columns = {"obs": ["V", "pos"], "action": "Move", "reward": "gain", "terminated": "done"}
    steps = load("Title\npos,v,move,gain,done\n1,2,left,3,0\n4,5,right,6,1\n", columns=columns)
    assert (steps["obs"].tolist(), steps["action"].tolist()) == ([[2, 1], [5, 4]], ["left", "right"])
    assert steps["terminated"].tolist() == [False, True]


def test_done_alone_means_terminated_unless_the_option_says_otherwise(load):
    log = "obs,action,done\n1,0,0\n2,0,1\n3,0,0\n"
    assert load(log)["terminated"].tolist() == [False, True, False] and "--ending" in load(log)["notes"]
    assert load(log, ending="truncated")["truncated"].tolist() == [False, True, False]
    steps = load(log, ending="unknown")
    assert steps["is_last"][1] and not (steps["terminated"] | steps["truncated"]).any()
    assert endings(load("obs,action,done,timeout\n1,0,1,1\n2,0,1,0\n")) == ["truncated", "terminated"]
    assert endings(load("obs,action,reward,done,terminal\n1,0,1,1,0\n2,0,1,1,1\n")) == [
        "truncated",
        "terminated",
    ]


MARKS = {"done": "0101", "terminal": "0101", "is_last": "0101", "episode": "0011", "t": "0101"}


@pytest.mark.parametrize("name", [*MARKS, "episode_start", "is_first"])
def test_however_episodes_are_marked_their_last_rewards_are_drawn(load, any_blocks, name):
    rows = (f"{i},0,{i},{mark}" for i, mark in enumerate(MARKS.get(name, "1010")))
    steps = load("\n".join([f"obs,action,reward,{name}", *rows]))
    assert steps["episode"].tolist() == [0, 0, 1, 1] and "extras" not in steps
    assert set(steps["buffer"].sample(200, gamma=0.9)["reward"].tolist()) == {0, 1, 2, 3}


def test_a_flag_given_as_the_episode_is_refused(load):
    log = "obs,action,fresh\n1,0,1\n2,0,0\n3,0,1\n4,0,0\n"
    with pytest.raises(DatasetError, match="is_first=NAME"):
        load(log, columns={"episode": "fresh"})
    assert load(log, columns={"is_first": "fresh"})["episode"].tolist() == [0, 0, 1, 1]


def test_no_step_leads_into_an_appended_run(load, any_blocks):
    steps = load("state,action\nhall,left\nroom,up\n" * 2)
    assert (steps["obs"].tolist(), steps["episode"].tolist()) == (["hall", "room"] * 2, [0, 0, 1, 1])
    assert load(CLEAN * 2)["episode"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def walk(header, cell="{}"):
    """Episodes of five steps, whose first column is the state and whose second is the next state."""
    states = np.random.default_rng(0).random((6, 6))
    rows = (
        f"{cell.format(a)},{cell.format(b)},0"
        for each in states
        for a, b in zip(each, each[1:], strict=False)
    )
    return "\n".join([f"{header},action", *rows]), states


@pytest.mark.parametrize("cell", ["{}", "[{} 1]"])
@pytest.mark.parametrize("header", ["obs1,obs2", "state_before,state_after", "s,s'", "obs_x,obs_x_next"])
def test_the_next_state_is_next_obs(load, header, cell):
    log, states = walk(header, cell)
    steps = load(log)
    assert steps["obs"].size == steps["next_obs"].size == 30 * len(cell.split())
    assert steps["obs"].reshape(30, -1)[:, 0].tolist() == states[:, :-1].ravel().tolist()
    assert steps["next_obs"].reshape(30, -1)[:, 0].tolist() == states[:, 1:].ravel().tolist()


@pytest.mark.parametrize("cell", ["{}", "[{} 1]", "room {}"])
@pytest.mark.parametrize("header", ["obs_0,obs_1", "state_from,state_to", "obs/a,obs/b"])
def test_a_column_that_repeats_the_next_row_joins_obs_only_on_request(load, header, cell):
    (log, _), (first, second) = walk(header, cell), header.split(",")
    with pytest.raises(DatasetError, match=f"'{second}' repeats the next row's '{first}'.*--column obs="):
        load(log)
    assert len(load(log, columns={"obs": [first, second]})["action"]) == 30
    assert load(log, columns={"obs": first, "next_obs": second})["has_next_obs"].all()


def test_a_repeat_is_seen_across_blocks_and_interleaved_rows(load, any_blocks):
    steps = load("env,obs1,obs2,action\n0,1,2,0\n1,7,8,0\n0,2,3,0\n1,8,9,0\n")
    assert (steps["obs"].tolist(), steps["next_obs"].tolist()) == ([1, 2, 7, 8], [2, 3, 8, 9])


def test_columns_that_rest_or_agree_by_chance_are_one_observation(load):
    rng = np.random.default_rng(0)
    obs = np.column_stack([np.eye(2)[rng.integers(0, 2, 200)], np.zeros((200, 2)), np.arange(200) // 50])
    frame = pd.DataFrame(obs).add_prefix("obs_").assign(action=0)
    assert load(frame.to_csv(index=False))["obs"].tolist() == obs.tolist()


def test_what_a_policy_says_of_its_action_is_an_extra(load):
    steps = load(
        "obs,action_steer,action_gas,action_logprob,action_log_prob_0,action_mask\n1,0.1,0.2,-3,-2,1\n"
    )
    assert steps["action"].tolist() == [[0.1, 0.2]] and len(steps["extras"]) == 3


def test_a_cell_past_the_limit_is_refused_and_the_limit_stays(load):
    limit = csv.field_size_limit()
    with pytest.raises(DatasetError, match="line 2 .* use Parquet"):
        load(f"obs,action\n[{'1 ' * limit}],0\n")
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "content",
    [
        "episode,obs,action,reward,terminated\n0,1,0,1,0\n0,2,1,1,1\n0,3,,,\n1,4,0,1,1\n1,5,,,\n",
        "obs,next_obs,action,reward,terminated\n1,2,0,1,0\n2,,1,1,1\n3,,,,\n4,,0,1,1\n5,,,,\n",
        "obs,action,reward,terminated\n1,0.0,1,0\n2,1.0,1,0\n3,,,1\n4,0.0,1,0\n5,,,1\n",
    ],
)
def test_a_last_row_without_an_action_is_the_final_observation(load, any_blocks, content):
    steps = load(content)
    assert (steps["obs"].tolist(), steps["next_obs"].tolist()) == ([1, 2, 4], [2, 3, 5])
    assert steps["has_next_obs"].all() and steps["action"].dtype == np.int64
    assert endings(steps) == ["terminated", "terminated"]


def test_a_step_counter_reveals_restarts_and_missing_rows(load, any_blocks):
    steps = load("t,obs,action\n" + "".join(f"{t},{i},0\n" for i, t in enumerate([0, 1, 2, 0, 1, 3, 4])))
    assert steps["episode"].tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert endings(steps)[:2] == ["truncated", "cut"]


@pytest.mark.parametrize("labels", [["env_id"], ["env_id", "episode"], ["episode_id"]])
@pytest.mark.parametrize("has_finals", [False, True])
def test_interleaved_rows_return_to_their_episodes(load, any_blocks, labels, has_finals):
    rng, queues, expected = np.random.default_rng(0), [[], [], []], []
    for env, queue in enumerate(queues):
        for episode in range(4):
            ids = {"env_id": env, "episode": episode, "episode_id": f"e{env}-{episode}"}
            obs = [1000 * env + 100 * episode + t for t in range(rng.integers(1, 6))]
            queue += [ids | {"obs": o, "action": 1, "done": o == obs[-1], "say": f"é{o}"} for o in obs]
            queue += [ids | {"obs": obs[-1] + 1}] * has_finals
            expected.append(obs)
    turns = rng.permutation([env for env, queue in enumerate(queues) for _ in queue])
    frame = pd.DataFrame([queues[env].pop(0) for env in turns])
    steps = load(frame[[*labels, "obs", "action", "done", "say"]].to_csv())
    assert sorted(steps["obs"][episode.ids].tolist() for episode in steps["buffer"].episodes) == expected
    known = steps["has_next_obs"]
    assert (known == (has_finals | ~steps["is_last"])).all()
    assert (steps["next_obs"][known] == steps["obs"][known] + 1).all()
    assert steps["extras"]["say"].tolist() == [f"é{obs}" for obs in steps["obs"]]
    assert "grouped the interleaved rows" in steps["notes"]


def test_a_failed_import_leaves_no_store(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace("3.5", ""))
    with pytest.raises(DatasetError):
        mmreplay.import_dataset(tmp_path / "log.csv", tmp_path / "store")
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
