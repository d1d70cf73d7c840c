"""ManiSkill's trajectories, of versions 2 and 3: an HDF5 file, and a JSON file of the same name."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import documents, hdf5
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.reading import MOST_INFO_VALUES, note_once
from mmreplay.formats.source import Source, with_endings
from mmreplay.schema import trees
from mmreplay.system.markup import worded


def matches(path: Path) -> bool:
    if not (file := hdf5.single_file(_data(path))):
        return False
    with hdf5.opened(file) as root:
        return bool(hdf5.numbered([next(iter(root), "")], "traj_"))


@contextlib.contextmanager
def read(path: Path, *, choice: Choice, ending: str | None = None) -> Iterator[Source]:
    with hdf5.opened(_data(path)) as root:
        names, beside = hdf5.numbered(root, "traj_"), Path(root.filename).with_suffix(".json")
        notes = [f"skipped {name}, which is no trajectory" for name in sorted(set(root) - set(names))]
        about, listed = Document({}, beside.name), dict[str, Document]()
        if beside.exists():
            about = documents.read(beside.parent, beside.name)
            for each in about.members("episodes"):
                if listed.setdefault(name := f"traj_{each.get('episode_id', int)}", each) is not each:
                    raise DatasetError(f"{each.name} repeats the episode_id of {name}")
            if absent := len(listed.keys() - set(names)):
                notes.append(beside.name + worded(absent, " lists {} episode[|s] that the HDF5 file lacks"))
        if unlisted := len(set(names) - listed.keys()):
            cause = "does not list them" if beside.exists() else "is missing"
            notes.append(
                worded(unlisted, "{} [episode lacks its seed|episodes lack their seeds] and settings")
                + f", since {beside.name} {cause}"
            )
        source = episodic.source(
            lambda: (_episode(root, name, listed.get(name), notes) for name in names),
            notes,
            final_extras=True,
            choice=choice,
        )
        info = {"maniskill": {key: value for key, value in about.values.items() if key != "episodes"}}
        yield with_endings(replace(source, info=info | _rate(about)), ending)


def _data(path: Path) -> Path:
    return path.with_suffix(".h5") if path.suffix == ".json" and path.with_suffix(".h5").exists() else path


def _rate(about: Document) -> dict[str, Any]:
    """It is recorded only where the environment was made with one, in a place that depends on the version."""
    for last in ((), ("sim_cfg",), ("sim_config",)):
        settings = about
        for key in ("env_info", "env_kwargs", *last):
            settings = Document(settings.get(key, dict, {}), f"{key} in {about.name}")
        if (rate := settings.get("control_freq", int, 0)) > 0:
            return {"fps": rate}
    return {}


def _episode(root: Any, name: str, listed: Document | None, notes: list[str]) -> Episode:
    group = hdf5.member(root, name)
    rest, info = hdf5.arrays(group), {"name": name, **(listed.values if listed else {})}
    action = rest.pop("actions", None)
    rows = episodic.steps_of(action, name)
    if listed and (declared := listed.get("elapsed_steps", int, rows)) != rows:
        raise DatasetError(
            f"{listed.name} declares {declared:,} steps, but {name} has {rows:,} actions; "
            "if the JSON file belongs to another recording, move it away"
        )
    if not trees.leaves(obs := rest.pop("obs", None)) and rows:
        if not trees.leaves(obs := rest.pop("env_states", None)):
            raise DatasetError(
                f"{name} has neither obs nor env_states; ManiSkill's replay_trajectory adds them"
            )
        note_once(notes, "it has no observations, so the simulator's states stand for them")
    if "env_init_state" in rest:
        info["env_init_state"] = rest.pop("env_init_state").whole(8 * MOST_INFO_VALUES)
    # Version 2 has no flags for endings, and its environments are done when they succeed.
    done = "terminated" not in rest and "success" in rest
    reward, terminated, truncated = (
        episodic.scalar(rest.pop(key)) if key in rest else None
        for key in ("rewards", "terminated", "truncated")
    )
    episode = Episode(
        name, rows, obs, action, reward, None, terminated or False, truncated or False, rest, info
    )
    return replace(episode, done=hdf5.arrays(hdf5.member(group, "success"))) if done else episode
