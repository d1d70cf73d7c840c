"""Merged steps keep their meaning, and only spaces that nobody declared give way."""

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.schema.spaces import unbounded

INDEX = unbounded((), np.int64)


@pytest.fixture
def store(make):
    """A store of one episode with these extras, as an import leaves it."""

    def store(extras, kinds, episode_info=None, **info):
        steps = np.arange(len(next(iter(extras.values()), "ab")))
        last = steps == steps[-1]
        with make(extras=kinds) as buffer:
            buffer.extend(steps, steps % 4, steps, steps + 1, last, last & False, extras=extras or None)
            buffer.set_episode_info(0, episode_info or {})
            buffer.info = {"imported": {"format": "lerobot"}, **info}
        return buffer.path

    return store


def merged(sources, dest):
    notes = mmreplay.copy(sources, dest)["notes"]
    with mmreplay.open(dest) as buffer:
        extras = {key: values.tolist() for key, values in buffer.get(buffer.ids())["extras"].items()}
        return extras, buffer.extras, dict(buffer.info), notes


@pytest.mark.parametrize("name", ["task_index", "annotation.human.task"])
def test_each_step_still_names_its_own_task(store, tmp_path, name):
    sources = [
        store({name: [0, 1, 2]}, {name: INDEX}, tasks={"0": "open", "1": "close"}),
        store({name: [0, 2, 1]}, {name: INDEX}, tasks={"0": "stack", "1": "open", "2": "wipe"}),
        store({name: [0, 0]}, {name: INDEX}, tasks={}),
    ]
    extras, _, info, notes = merged(sources, tmp_path / "all")
    named = [info["tasks"].get(str(number)) for number in extras[name]]
    assert named == ["open", "close", None, "stack", "wipe", "open", None, None]
    assert extras[name] == [0, 1, 2, 3, 4, 0, 5, 5]
    assert notes == [f"renumbered extras/{name}, to index the merged info['tasks']"]


def test_tasks_in_a_list_are_renumbered_and_those_in_another_form_are_refused(store, tmp_path):
    def sources(*tables):
        return [store({"task_index": [0, 1]}, {"task_index": INDEX}, tasks=table) for table in tables]

    extras, _, info, _ = merged(sources(["open", "close"], ["wipe", "open"]), tmp_path / "all")
    assert [info["tasks"][number] for number in extras["task_index"]] == ["open", "close", "wipe", "open"]
    with pytest.raises(mmreplay.SchemaError, match="can be renumbered only"):
        mmreplay.copy(sources({"open": 0, "close": 1}, {"close": 0, "open": 1}), tmp_path / "by name")


def test_a_count_of_actions_that_an_import_inferred_widens(tmp_path):
    def d3rlpy(largest):
        with h5py.File(path := tmp_path / f"{largest}.h5", "w") as file:
            file.update(observations=np.zeros((2, 1)), actions=[0, largest], rewards=[0.0, 1.0])
            file.update(terminals=[0.0, 1.0], episode_terminals=[0.0, 1.0], discrete_action=True)
        mmreplay.import_dataset(path, path.with_suffix(""))
        return path.with_suffix("")

    mmreplay.copy([d3rlpy(1), d3rlpy(3)], tmp_path / "all")
    with mmreplay.open(tmp_path / "all") as buffer:
        assert buffer.action_space == spaces.Discrete(4)
        assert buffer.get(buffer.ids())["action"].tolist() == [0, 1, 0, 3]


def test_tasks_that_outgrow_their_space_are_refused(store, tmp_path):
    kinds = {"task_index": spaces.Discrete(1)}
    sources = [store({"task_index": [0]}, kinds, tasks={"0": task}) for task in "ab"]
    with pytest.raises(mmreplay.SchemaError, match="2 tasks do not fit"):
        mmreplay.copy(sources, tmp_path / "all")


def test_inferred_texts_widen_wherever_the_import_put_them(store, tmp_path):
    def text(*texts):
        return {"say": spaces.Text(max(map(len, texts)), min_length=0, charset="".join(set("".join(texts))))}

    sources = [
        store({}, None, {"say": "stay put"}),
        store({"say": ["go", "no"]}, text("go", "no")),
        store({"say": ["öffne die Tür", ""]}, text("öffne die Tür")),
    ]
    extras, kinds, _, _ = merged(sources, tmp_path / "all")
    assert extras["say"] == ["stay put", "stay put", "go", "no", "öffne die Tür", ""]
    assert all(said in kinds["say"] for said in extras["say"])


def test_logs_whose_numbers_happened_to_be_whole_merge_exactly_or_not_at_all(store, tmp_path):
    def log(value):
        kinds = {"cost": unbounded((), np.asarray(value).dtype)}
        return store({"cost": [value]}, kinds, imported={"format": "csv"})

    assert merged([log(3), log(0.5), log(True)], tmp_path / "all")[0] == {"cost": [3, 0.5, 1]}
    with pytest.raises(mmreplay.SchemaError, match="would be rounded"):
        mmreplay.copy([log(0.5), log(2**53 + 1)], tmp_path / "rounded")


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        ("a", [spaces.Text(3), spaces.Text(5)]),
        (1, [spaces.Box(0, 1, (), np.float32), spaces.Box(0, 1, (), np.float64)]),
        (1, [unbounded((), np.uint8), unbounded((), np.float32)]),
    ],
)
def test_spaces_that_mean_something_else_are_refused(store, tmp_path, value, kinds):
    with pytest.raises(mmreplay.SchemaError, match="cannot be merged: extras/x has"):
        mmreplay.copy([store({"x": [value]}, {"x": kind}) for kind in kinds], tmp_path / "all")


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("fps", 30, 50),
        ("names", {"extras/x": ["hip", "knee"]}, {"extras/x": ["knee", "hip"]}),
        ("depth", {"extras/x": {"depth_max": 1}}, {"extras/x": {"depth_max": 9}}),
        ("depth", {"extras/x": {"depth_max": 1}}, {}),
    ],
)
def test_labels_that_differ_are_refused_with_ways_out_that_work(store, tmp_path, key, first, second):
    kinds = {"x": unbounded((2,), np.int64)}
    sources = [store({"x": [[0, 1]]}, kinds, **{key: value}) for value in (first, second)]
    with pytest.raises(mmreplay.SchemaError, match=rf"cannot be merged: info\['{key}'\]") as refusal:
        mmreplay.copy(sources, tmp_path / "all")
    assert ("--drop extras/x" in str(refusal.value)) == (key != "fps")
    if key != "fps":
        assert mmreplay.copy(sources, tmp_path / "less", drop="extras/x")["notes"] == []
    with mmreplay.open(sources[1], "a") as buffer:
        buffer.info[key] = first
    _, _, info, notes = merged(sources, tmp_path / "all")
    assert (info[key], notes) == (first, [])


def test_a_users_own_values_under_the_keys_of_labels_are_copied_as_they_are(store, tmp_path):
    info = merged([store({"x": [0]}, {"x": INDEX}, depth=0, names=[])], tmp_path / "copy")[2]
    assert (info["depth"], info["names"]) == (0, [])
    sources = [
        store({"x": [0]}, {"x": INDEX}, depth=own) for own in ({"extras/x": {"depth_max": 1}}, "metres")
    ]
    with pytest.raises(mmreplay.SchemaError, match="cannot be merged"):
        mmreplay.copy(sources, tmp_path / "both")


def test_a_merge_keeps_only_the_labels_that_all_sources_state(store, tmp_path):
    def source(**info):
        return store({"x": [0], "y": [0]}, {"x": INDEX, "y": INDEX}, **info)

    names = {"extras/x": ["hip"]}
    sources = [source(fps=30, names=names | {"extras/y": ["knee"]}), source(fps=30.0, names=names)]
    _, _, info, notes = merged(sources, tmp_path / "two")
    assert (info["fps"], info["names"]) == (30, names)
    assert notes == ["left out info['names']['extras/y'], since not all sources state it"]
    _, _, info, _ = merged([source(), *sources], tmp_path / "three")
    assert "fps" not in info and not info["names"]
