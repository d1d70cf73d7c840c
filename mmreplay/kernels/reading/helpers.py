"""The kernels by which a large batch is shared out. Helpers sleep on a pipe, and never take the GIL."""

from mmreplay.kernels.addresses import NULL, Arrays, Pointer, offset_of
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import call, copy_bytes, fetch_add
from mmreplay.kernels.reading.frames import WorkspaceState, workspace_at
from mmreplay.kernels.reading.gather import JobState, job_at
from mmreplay.kernels.reading.items import ItemState
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.reading.windows import WindowsState

_IS_OPEN, _ACTIVE = offset_of(JobState, "is_open"), offset_of(JobState, "active")
_VIEW_BYTES = ViewState.dtype.itemsize


@kernel
def run_job(
    job_address: Pointer[JobState],
    workspace: Pointer[WorkspaceState],
    items: Pointer[ItemState],
    item_count: int,
    arrays: Arrays,
    windows: Pointer[WindowsState],
    total: int,
    tile: int,
    helpers: int,
    is_huge: bool,
) -> int:
    """Fills `arrays` with `total` rows, as `items` say, from the steps of `windows`.

    It writes the job, wakes so many `helpers`, and waits for those that came in time. It returns -1, or the
    start of a tile that stopped.
    """
    job = job_at(job_address)
    job.items, job.item_count, job.arrays, job.windows = items, item_count, arrays, windows
    job.total, job.tile, job.cursor, job.is_huge = total, tile, 0, is_huge
    if helpers:
        fetch_add(job_address + _IS_OPEN, 1)
        call(job.write, job.pipe_in, job.message, helpers, 0, 0, 0)
    start = call(job.fill_tiles, job_address, workspace, -1, 0, 0, 0)
    if helpers:
        # A helper counts itself active before it looks whether the job is open, so none outstays this.
        fetch_add(job_address + _IS_OPEN, -1)
        while fetch_add(job_address + _ACTIVE, 0):
            call(job.sched_yield, 0, 0, 0, 0, 0, 0)
    return start


@kernel
def resume_job(job_address: Pointer[JobState], workspace: Pointer[WorkspaceState], start: int) -> int:
    """Does the tile at `start` again, and then those that are left. Returns what `run_job` does."""
    return call(job_at(job_address).fill_tiles, job_address, workspace, start, 0, 0, 0)


@kernel
def serve_jobs(job_address: Pointer[JobState], workspace_address: Pointer[WorkspaceState]) -> None:
    """Runs in a helper thread until the job is stopping, and fills tiles for each byte from the pipe.

    It leaves a tile that met a stop in its workspace's `unfinished`, for the caller's thread.
    """
    job, workspace = job_at(job_address), workspace_at(workspace_address)
    while call(job.read, job.pipe_out, job.message + 8, 1, 0, 0, 0) and not job.is_stopping:
        fetch_add(job_address + _ACTIVE, 1)
        if fetch_add(job_address + _IS_OPEN, 0) and workspace.unfinished < 0:
            copy_bytes(workspace.own_view, job.main_view, _VIEW_BYTES)
            view = view_at(workspace.own_view)
            view.stop, view.wanted_end = 0, NULL  # the caller's thread was changing these meanwhile
            workspace.unfinished = call(job.fill_tiles, job_address, workspace_address, -1, 0, 0, 0)
        fetch_add(job_address + _ACTIVE, -1)
