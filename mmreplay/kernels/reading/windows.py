"""Windows over a stream: n-step transitions and sequences.

A window becomes rows, and a row is a pair of ids. Its *origin* gives `obs` and the action. Its *outcome*
gives the reward, the flags and `next_obs`. Either may be -1, for padding and where Dreamer's episodes meet.
"""

from typing import NamedTuple

from mmreplay.kernels.addresses import NULL, Address, Pointer
from mmreplay.kernels.compiling import inner, kernel
from mmreplay.kernels.native import get, load, load_u8, load_u32, put
from mmreplay.kernels.reading.ahead import locate_all
from mmreplay.kernels.reading.limits import LimitsState, admits, floor_of, limits_at
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.reading.steps import is_live, predecessor, row_of, successor
from mmreplay.layout.rows import FLAGS, HAS_NEXT_OBS, IS_LAST, STEPS, TERMINATED, TIME

# Kinds of window. Any live step starts a LOOKUP; a TRANSITION must also know where it leads.
# The order counts: those up to TRANSITION make one row, and those from WITHIN on are sequences.
LOOKUP, TRANSITION, WITHIN, PAD, CROSS = range(5)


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


@inner
def _transition(view: ViewState, step: int, row: Address, length: int) -> tuple[int, int, int]:
    """The last step of an n-step window, its flags, and how many steps there are."""
    count = 1
    while count < length and not load_u8(row + FLAGS) & (TERMINATED | IS_LAST):
        following, following_row = successor(view, step)
        if following < 0 or load_u32(following_row + TIME) == 0:
            break
        step, row, count = following, following_row, count + 1
    return step, load_u8(row + FLAGS), count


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
        if origins:
            put(origins, count, step)
            put(outcomes, count, arrival if observations else step)
        count += 1
        if count == length:
            break
        flags, arrival = load_u8(row + FLAGS), step
        step, row = successor(view, step)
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


@kernel
def select_windows(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], were_drawn: bool, kind: int,
    length: int, stride: int, observations: int, candidates: Address, ahead: Address, scratch: Address,
    wanted: int, rows: int, done: int, count: int,
) -> int:  # fmt: skip
    """Appends the eligible candidates to `scratch`, and returns how many were looked at.

    `scratch` holds how many were kept, and then their first ids, their counts of steps, and the origins and
    the outcomes of `rows` rows for each. With no rows, it only finds out which are eligible.
    Candidates that `were_drawn` are known to be within the limits.
    """
    view, limits = view_at(view_address), limits_at(limits_address)
    kept, starts = load(scratch), scratch + 8
    counts, origins = starts + 8 * wanted, starts + 16 * wanted
    outcomes = origins + 8 * wanted * rows
    if not done:  # after a stop here, it starts again with nothing kept
        for index in range(count):
            put(ahead, index, get(candidates, index) if is_live(view, get(candidates, index)) else -1)
        view.touches = view.advised = 0
        locate_all(view, STEPS, ahead, count, ahead)
    while done < count and kept < wanted and not view.stop:
        step = get(candidates, done)
        row = row_of(view, step) if is_live(view, step) else NULL
        if not row or not (were_drawn or admits(view, limits, step, row)):
            is_eligible = False
        elif kind <= TRANSITION:
            outcome, flags, steps = _transition(view, step, row, length)
            is_eligible = kind == LOOKUP or flags & (HAS_NEXT_OBS | TERMINATED) != 0
            if rows:
                put(origins, kept, step)
                put(outcomes, kept, outcome)
                put(counts, kept, steps)
        else:
            offset = 8 * kept * rows
            is_eligible = (stride == 1 or load_u32(row + TIME) % stride == 0) and _sequence(
                view,
                limits,
                step,
                row,
                kind,
                length,
                observations,
                origins + offset if rows else NULL,
                outcomes + offset,
            )
        if view.stop:
            break
        if is_eligible:
            put(starts, kept, step)
            kept += 1
        done += 1
    put(scratch, 0, kept)
    return count if kept == wanted else done
