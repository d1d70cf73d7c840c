"""D4RL's flat HDF5 file, in which only the flags say where episodes end."""

import functools
import json
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import FLAG, OWN, Column
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers import flat, hdf5
from mmreplay.formats.writers.common import need, note_infos
from mmreplay.formats.writing import Progress
from mmreplay.schema.trees import Batch
from mmreplay.system.optional import require

_NAMES = {"obs": "observations", "action": "actions", "reward": "rewards"}
_ASIDE = f"metadata/{OWN}"  # D4RL's readers expect no row for each step under `metadata`


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> None:
    chosen = [Column(name, (key,), need(stored, key, as_array=True)) for key, name in _NAMES.items()]
    if (shape := chosen[-1].shape) not in ((), (1,)):
        raise DatasetError(f"the format needs one reward a step, and the store's has the shape {shape}")
    total, runs = len(stored), stored.runs
    if known := stored.count("has_next_obs"):
        stored.note(total - known, "left out next_observations, since it is unknown at {} step[|s]")
    if known == total:
        chosen.append(Column("next_observations", ("next_obs",), chosen[0].space))
    chosen += [Column("terminals", ("terminated",), FLAG), Column("timeouts", ("timeouts",), FLAG)]
    chosen += hdf5.infos(stored)
    needs_mark = ~(runs["terminated"] | runs["truncated"])
    needs_mark[-1] &= runs["is_last"][-1]  # a file may end in mid-episode
    inside = 0

    def timeouts(batch: Batch) -> Batch:
        nonlocal inside
        inside += int(np.count_nonzero((batch["terminated"] | batch["truncated"]) & ~batch["is_end"]))
        return {"timeouts": batch["truncated"] | (batch["is_end"] & needs_mark[batch["episode"]])}

    def create(column: Column, rows: int) -> flat.Put:
        dataset = hdf5.create(file, column, rows, packs=column.name.startswith(_ASIDE))
        return functools.partial(hdf5.put, dataset, column)

    with require("h5py", "hdf5").File(draft, "x") as file:
        about = flat.write(stored, chosen, _ASIDE, create, progress, timeouts)
        file[_ASIDE].attrs[OWN] = json.dumps(about)
    stored.note(
        needs_mark.sum(),
        "set timeouts at the end of {} [episode that was|episodes that were] cut, open or had no flag",
    )
    stored.note(inside, "{} [step has|steps have] a flag in mid-episode, which readers may take for an end")
    note_infos(stored)
