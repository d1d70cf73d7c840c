"""A compressed numpy archive with an array for each column."""

import zipfile
from pathlib import Path

import numpy as np

from mmreplay.formats.stored import Stored
from mmreplay.formats.to_columns import note_infos, table
from mmreplay.formats.writing import Progress


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> tuple[int, int]:
    """A zip file takes one member at a time, so the store is read once for each."""
    chosen, total = table(stored), len(stored)
    done, size = 0, sum(column.size for column in chosen)
    with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for column in chosen:
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": (total, *column.shape)}
                np.lib.format.write_array_header_1_0(member, header)
                for rows, batch in stored.batches([column.path]):
                    member.write(column.fixed(batch).tobytes())
                    done += (rows.stop - rows.start) * column.size
                    if progress:
                        progress(done // size, total)
    note_infos(stored)
    return total, len(stored.runs)
