"""Windows over a stream: n-step transitions and sequences.

A window becomes rows, and a row is a pair of ids. Its *origin* gives `obs` and the action. Its *outcome*
gives the reward, the flags and `next_obs`. Either may be -1, for padding and where Dreamer's episodes meet.
"""

from typing import NamedTuple

from mmreplay.kernels.addresses import NULL, Address, CFunction, Pointer, Struct, struct
from mmreplay.kernels.compiling import Routine, inline, inner, kernel
from mmreplay.kernels.native import (
    accessor,
    below,
    get,
    get_address,
    load,
    load_u8,
    load_u32,
    put,
    random_bits,
)
from mmreplay.kernels.reading.ahead import locate_all
from mmreplay.kernels.reading.frames import WorkspaceState, workspace_at
from mmreplay.kernels.reading.items import MOST_TILE
from mmreplay.kernels.reading.limits import LimitsState, admits, floor_of, limits_at
from mmreplay.kernels.reading.live import ViewState, id_at_rank, view_at
from mmreplay.kernels.reading.steps import (
    ask_for_window,
    count_adjacent,
    is_live,
    predecessor,
    row_of,
    successor,
    usual_distance,
)
from mmreplay.layout.rows import FLAGS, HAS_NEXT_OBS, IS_LAST, PREVIOUS, STEPS, TERMINATED, TIME, WRITTEN

# Kinds of window. Any live step starts a LOOKUP; a TRANSITION must also know where it leads.
# The order counts: those up to TRANSITION make one row, and those from WITHIN on are sequences.
LOOKUP, TRANSITION, WITHIN, PAD, CROSS = range(5)
_AHEAD, _SEQUENCES_AHEAD = 8, 4  # windows whose later steps are asked for before their turn


class Rule(NamedTuple):
    """Which windows a call asks for."""

    kind: int
    length: int = 1
    stride: int = 1
    observations: int = 0  # Dreamer's layout

    @property
    def rows(self) -> int:
        return self.length if self.kind >= WITHIN else 1

    def shape(self, count: int) -> tuple[int, ...]:
        """The leading axes of a batch of so many windows."""
        return (count, self.length) if self.kind >= WITHIN else (count,)

    def could_fit(self, steps: int) -> bool:
        """False if so few steps surely hold no such window."""
        return self.kind not in (WITHIN, CROSS) or self.length <= steps * (1 + self.observations)


@struct
class WindowsState(Struct):
    """The windows of a batch. Its arrays are of int64."""

    kind: int
    length: int
    gamma: float
    starts: Address  # for each window, its first id
    counts: Address  # and how many steps it has, if it is a transition
    origins: Address  # for each row
    outcomes: Address
    follow: CFunction  # `follow_tile`, if only the starts are known yet
    seed: int  # or -1. Then not even those are, and it draws them uniformly
    has_unfit: int  # it has met one that is not eligible


windows_at = accessor(WindowsState)


@inline
def _transition(
    view: ViewState, step: int, row: Address, length: int, guesses: Address
) -> tuple[int, int, int]:
    """The last step of an n-step window, its flags, and how many steps there are.

    Unless `guesses` is NULL, it is the window's part of what `_guess_steps` wrote, and its ids are put right.
    """
    count = 1
    while count < length and not load_u8(row + FLAGS) & (TERMINATED | IS_LAST):
        following = get(guesses, count) if guesses else -1
        later = get_address(guesses, MOST_TILE + count) if following > step else NULL
        if not (
            later and load_u32(later + PREVIOUS) == following - step and load_u8(later + FLAGS) & WRITTEN
        ):
            following, later = successor(view, step, row)
        if following < 0 or load_u32(later + TIME) == 0:
            break
        if guesses:
            put(guesses, count, following)
        step, row, count = following, later, count + 1
    return step, load_u8(row + FLAGS), count


@inline
def _guess_steps(view: ViewState, workspace: WorkspaceState, length: int) -> None:
    """Writes to `walked` the steps of the tile's windows, if streams take even turns, and their rows."""
    origins, rows, walked = workspace.origins, workspace.rows, workspace.walked
    for index in range(workspace.count):
        step, row = get(origins, index), get_address(rows, index)
        distance = usual_distance(row) if row else 0
        for position in range(index * length, (index + 1) * length):
            put(walked, position, step if is_live(view, step) else -1)
            step += distance
    locate_all(view, STEPS, walked, workspace.count * length, walked + 8 * MOST_TILE)
    workspace.walk = length


@inner
def _sequence(
    view: ViewState,
    limits: LimitsState,
    step: int,
    row: Address,
    kind: int,
    length: int,
    observations: int,
    origins: Address,
    outcomes: Address,
) -> bool:
    """Whether a sequence may start here. Writes its rows, unless `origins` is NULL."""
    arrival = -1
    if observations and load_u32(row + TIME):
        arrival = predecessor(view, step, row)
        if arrival < floor_of(limits, step):
            return False
    count = 0
    while step >= 0:
        adjacent, row = count_adjacent(view, step, row, length - count - 1)
        if origins:
            for offset in range(adjacent + 1):
                put(origins, count + offset, step + offset)
                put(outcomes, count + offset, step + offset - observations)
            put(outcomes, count, arrival if observations else step)
        count, step = count + adjacent + 1, step + adjacent
        if count == length:
            break
        flags, arrival = load_u8(row + FLAGS), step
        step, row = successor(view, step, row)
        if step >= 0 and load_u32(row + TIME):
            continue
        if observations and flags & (HAS_NEXT_OBS | TERMINATED):
            if origins:
                put(origins, count, -1)
                put(outcomes, count, arrival)
            count += 1
        if kind != CROSS or count == length or (step >= 0 and not admits(view, limits, step, row)):
            break
        arrival = -1
    for padding in range(count, length if origins else 0):
        put(origins, padding, -1)
        put(outcomes, padding, -1)
    return count == length or kind == PAD


@Routine
def follow_tile(
    workspace_address: Pointer[WorkspaceState], windows_address: Pointer[WindowsState], start: int
) -> int:
    """Does for the gather kernel's tile what `select_transitions` would, if all its starts are eligible.

    Mostly they are. Then each row of `steps` is fetched only once, and helpers share this work too.
    """
    workspace, windows = workspace_at(workspace_address), windows_at(windows_address)
    view, origins, count, length = (
        view_at(workspace.own_view),
        workspace.origins,
        workspace.count,
        windows.length,
    )
    needed = WRITTEN if windows.kind == LOOKUP else HAS_NEXT_OBS | TERMINATED
    for index in range(count):
        step = get(windows.starts, start + index)
        if windows.seed >= 0:
            step = id_at_rank(view, below(random_bits(windows.seed, start + index), view.total))
        put(origins, index, step if is_live(view, step) else -1)
    locate_all(view, STEPS, origins, count, workspace.rows)
    if length > 1 and count * length <= MOST_TILE and not view.stop:
        _guess_steps(view, workspace, length)
    for index in range(0 if view.stop else count):
        step, row = get(origins, index), get_address(workspace.rows, index)
        guesses = workspace.walked + 8 * index * length if workspace.walk else NULL
        outcome, flags, steps = _transition(view, step, row, length, guesses) if row else (-1, 0, 0)
        if view.stop:
            break
        if not (flags & needed and load_u8(row + FLAGS) & WRITTEN):
            windows.has_unfit = 1
            break
        put(workspace.outcomes, index, outcome)
        put(workspace.counts, index, steps)
    return 0


@inline
def _ask_for_starts(view: ViewState, candidates: Address, count: int, ahead: Address) -> None:
    for index in range(count):
        put(ahead, index, get(candidates, index) if is_live(view, get(candidates, index)) else -1)
    view.touches = view.advised = 0
    locate_all(view, STEPS, ahead, count, ahead)


@kernel
def select_transitions(
    view_address: Pointer[ViewState], kind: int, length: int, candidates: Address, ahead: Address,
    scratch: Address, wanted: int, rows: int, done: int, count: int,
) -> int:  # fmt: skip
    """Appends the eligible candidates to `scratch`, and returns how many were looked at.

    `scratch` holds how many were kept, and then their first ids, their counts of steps, and the origins and
    the outcomes of `rows` rows for each. With no rows, it only finds out which are eligible.
    The candidates that are live must be within the reader's limits.
    """
    view, kept, starts = view_at(view_address), load(scratch), scratch + 8
    counts, origins = starts + 8 * wanted, starts + 16 * wanted
    outcomes = origins + 8 * wanted * rows
    if not done:  # after a stop here, it starts again with nothing kept
        _ask_for_starts(view, candidates, count, ahead)
    while done < count and kept < wanted and not view.stop:
        if length > 1 and done + _AHEAD < count and is_live(view, get(candidates, done + _AHEAD)):
            ask_for_window(view, STEPS, get(candidates, done + _AHEAD), 1, length)
        step = get(candidates, done)
        row = row_of(view, step) if is_live(view, step) else NULL
        outcome, flags, steps = _transition(view, step, row, length, NULL) if row else (-1, 0, 0)
        if view.stop:
            break
        if row and (kind == LOOKUP or flags & (HAS_NEXT_OBS | TERMINATED)):
            put(starts, kept, step)
            if rows:
                put(origins, kept, step)
                put(outcomes, kept, outcome)
                put(counts, kept, steps)
            kept += 1
        done += 1
    put(scratch, 0, kept)
    return count if kept == wanted else done


@kernel
def select_sequences(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], kind: int, length: int,
    stride: int, observations: int, candidates: Address, ahead: Address, scratch: Address, wanted: int,
    rows: int, done: int, count: int,
) -> int:  # fmt: skip
    """Like `select_transitions`."""
    view, limits = view_at(view_address), limits_at(limits_address)
    kept, starts = load(scratch), scratch + 8
    origins = starts + 16 * wanted
    outcomes = origins + 8 * wanted * rows
    if not done:
        _ask_for_starts(view, candidates, count, ahead)
    asked = done
    while done < count and kept < wanted and not view.stop:
        while asked < min(count, done + min(_SEQUENCES_AHEAD, wanted - kept)):
            if stride == 1 and is_live(view, get(candidates, asked)):
                ask_for_window(view, STEPS, get(candidates, asked), 1, length)
            asked += 1
        step, offset = get(candidates, done), 8 * kept * rows
        row = row_of(view, step) if is_live(view, step) else NULL
        is_eligible = False
        if row and (stride == 1 or load_u32(row + TIME) % stride == 0):
            if stride > 1:  # most candidates start no sequence, so none was asked for ahead
                ask_for_window(view, STEPS, step, 1, length)
            written = origins + offset if rows else NULL
            is_eligible = _sequence(
                view, limits, step, row, kind, length, observations, written, outcomes + offset
            )
        if view.stop:
            break
        if is_eligible:
            put(starts, kept, step)
            kept += 1
        done += 1
    put(scratch, 0, kept)
    return count if kept == wanted else done
