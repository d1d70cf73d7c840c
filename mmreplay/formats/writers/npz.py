"""A compressed numpy archive with an array for each column."""

import json
import zipfile
from pathlib import Path

import numpy as np

from mmreplay.formats.columns import step_columns
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers.common import description, note_infos
from mmreplay.formats.writing import Progress

_COMMENT_BYTES = 0xFFFF  # the zip format's limit


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> None:
    """A zip file takes one member at a time, so the store is read once for each."""
    chosen, total = step_columns(stored.spaces), len(stored)
    done, size = 0, sum(column.size for column in chosen)
    with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        # As the archive's comment, it stays out of the way of programs that go through all the arrays.
        about = json.dumps(description(stored, chosen)).encode()
        if len(about) <= _COMMENT_BYTES:
            archive.comment = about
        else:
            stored.notes.append("left out the spaces' bounds and the store's info, which take too much room")
        for column in chosen:
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": (total, *column.shape)}
                np.lib.format.write_array_header_1_0(member, header)
                for rows, batch in stored.batches([column.path]):
                    member.write(column.fixed(column.values(batch)).tobytes())
                    done += (rows.stop - rows.start) * column.size
                    if progress:
                        progress(done // size, total)
    note_infos(stored)
