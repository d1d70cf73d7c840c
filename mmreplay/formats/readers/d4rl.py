"""D4RL's flat HDF5 files, and those of d3rlpy: flat in 1.x, and a set of arrays an episode in 2.x."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import hdf5
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.reading import discrete_for, option, row_bytes, slices
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import arguments, trees
from mmreplay.system.markup import counted, worded

_ENDS = ("flags", "timeouts", "terminals", "jumps", "none")
_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_JUMP = 0.5  # in one step, AntMaze's ant moves less than this
_UNUSUAL = 5  # times the median step, beyond which a step looks like a reset
_LONGEST = 1000  # the time limit of D4RL's tasks that can terminate
_METADATA_BYTES = 4096  # larger arrays are a policy's weights


def matches(path: Path) -> bool:
    if not hdf5.single_file(path):
        return False
    with hdf5.opened(path) as file:
        return _is_by_episode(file) or sum(hdf5.has(file, name) for name in _FIELDS) >= 2


def _is_by_episode(file: Any) -> bool:
    return hdf5.has(file, "num_episodes") and hdf5.has(file, "columns")


@contextlib.contextmanager
def read(
    path: Path, *, episode_end: str | None = None, max_episode_steps: int | None = None
) -> Iterator[Source]:
    if episode_end is not None:
        arguments.one_of("episode_end", episode_end, _ENDS)
    if max_episode_steps is not None:
        max_episode_steps = arguments.whole("max_episode_steps", max_episode_steps, 1)
    with hdf5.opened(path) as file:
        if not _is_by_episode(file):
            yield _flat(file, episode_end, max_episode_steps)
        elif episode_end or max_episode_steps:
            given = option("episode_end" if episode_end else "max_episode_steps")
            raise DatasetError(f"d3rlpy 2 stores its episodes apart, so {given} does not apply")
        else:
            source = episodic.source(lambda: _d3rlpy_episodes(file), [])
            yield replace(source, info={"d3rlpy": {"version": _small(file, "version")}})


def _small(file: Any, name: str) -> Any:
    return hdf5.Array(hdf5.member(file, name)).whole(_METADATA_BYTES)


def _d3rlpy_episodes(file: Any) -> Iterator[Episode]:
    def column(name: str) -> Any:
        """The members of a tuple are numbered."""
        names = list(
            itertools.takewhile(lambda n: hdf5.has(file, n), (f"{name}_{i}" for i in itertools.count()))
        )
        return tuple(map(column, names)) or hdf5.arrays(hdf5.member(file, name))

    about = Document({key: _small(file, key) for key in ("columns", "num_episodes")}, "the file")
    others = set(about.each("columns", str)) - {"observations", "actions", "rewards", "terminated"}
    for number in range(about.get("num_episodes", int)):
        name, action = f"episode {number}", column(f"actions_{number}")
        terminated = bool(_small(file, f"terminated_{number}"))
        yield Episode(
            name,
            episodic.steps_of(action, name),
            column(f"observations_{number}"),
            action,
            episodic.scalar(column(f"rewards_{number}")),
            terminated=terminated,
            truncated=not terminated,
            extras={key: hdf5.arrays(hdf5.member(file, f"{key}_{number}")) for key in sorted(others)},
        )


def _flat(file: Any, episode_end: str | None, limit: int | None) -> Source:
    notes: list[str] = []
    is_d3rlpy = hdf5.has(file, "episode_terminals")
    for name in ("observations", "actions", "terminals"):
        hdf5.member(file, name)
    source = episodic.source(lambda: [_whole_file(file, is_d3rlpy)], notes)
    whole = _whole_file(file, is_d3rlpy)
    if whole.reward is None:
        notes.append("it has no rewards")
    if is_d3rlpy:
        rule = episode_end or "timeouts"
        if (
            isinstance(whole.action, Array)
            and hdf5.has(file, "discrete_action")
            and _small(file, "discrete_action")
        ):
            source.action_space = discrete_for(whole.action.blocks(), source.action_space)
    else:
        rule = episode_end or _likely_rule(file, whole, limit, notes)
        if rule == "timeouts" and whole.truncated is False and not limit:
            raise DatasetError(f"it has no timeouts to end episodes at; give {option('max_episode_steps')}")
    is_vector = isinstance(whole.obs, hdf5.Array) and len(whole.obs.shape) == 1
    if rule == "jumps" and not is_vector:
        raise DatasetError("jumps are found in observations that are vectors starting with x and y")
    steps, is_paired = source.steps, whole.next_obs is not None
    if not (episode_end or is_d3rlpy or is_paired) and is_vector and (rule == "timeouts" or _is_maze(whole)):
        steps = _with_maze_resets(steps, notes)
    steps = _split(steps, rule, limit, is_d3rlpy, is_paired, notes)
    return replace(source, steps=steps, info={"d3rlpy" if is_d3rlpy else "d4rl": _metadata(file, notes)})


def _whole_file(file: Any, is_d3rlpy: bool) -> Episode:
    """All rows as one episode, which `_split` then cuts."""
    rest = {key: value for key, value in hdf5.arrays(file).items() if not _is_metadata(key, value)}
    obs, action, reward, next_obs, terminals = (rest.pop(name, None) for name in _FIELDS[:5])
    timeouts = rest.pop("episode_terminals" if is_d3rlpy else "timeouts", None)
    if terminals is None:
        raise DatasetError("terminals must have one flag a step")
    rows = episodic.steps_of(action, "the file")
    for array in trees.leaves(obs):  # one more would pass for a final observation, which this format lacks
        if array.rows == rows + 1:
            raise DatasetError(f"{array.name} has {counted(array.rows, 'row')}, where {rows:,} are expected")
    return Episode(
        "the file",
        rows,
        obs,
        action,
        reward and episodic.scalar(reward),
        next_obs,
        episodic.scalar(terminals),
        False if timeouts is None else episodic.scalar(timeouts),
        rest,
    )


def _is_metadata(key: str, value: Any) -> bool:
    return key == "metadata" or (isinstance(value, hdf5.Array) and value.rows < 0)


def _metadata(file: Any, notes: list[str]) -> dict[str, Any]:
    found = {key: value for key, value in hdf5.arrays(file).items() if _is_metadata(key, value)}
    values = {trees.name(path): array.whole(_METADATA_BYTES) for path, array in trees.items(found)}
    if large := [name for name, value in values.items() if value is None]:
        notes.append(f"skipped the large arrays {', '.join(large)}, which are not per step")
    kept = {name.removeprefix("metadata/"): value for name, value in values.items() if value is not None}
    return hdf5.attributes(file) | kept


def _has_goal(whole: Episode) -> bool:
    return isinstance(infos := whole.extras.get("infos"), dict) and "goal" in infos


def _is_maze(whole: Episode, sizes: tuple[int, ...] = (4, 29)) -> bool:
    """The observations of maze2d have 4 numbers and AntMaze's 29, of which the first two are x and y."""
    return _has_goal(whole) and episodic.shapes(whole.obs) in [(size,) for size in sizes]


def _likely_rule(file: Any, whole: Episode, limit: int | None, notes: list[str]) -> str:
    """Tells AntMaze's terminals, which mark being at the goal, from those that end an episode."""
    has_goal = _has_goal(whole)
    rewards = whole.reward if has_goal and whole.reward and not whole.reward.shape else None
    terminals = timeouts = repeats = first_repeat = 0
    before = np.zeros(1, bool)
    for rows in slices(whole.rows, 0):
        count = rows.stop - rows.start
        terminal, timeout = (
            episodic.flags(array, count) if isinstance(array, Array) else np.zeros(count, bool)
            for array in (whole.terminated, whole.truncated)
        )
        before = np.concatenate([before[-1:], terminal & ~timeout])
        repeated = np.flatnonzero(terminal & before[:-1])
        if len(repeated) and not repeats:
            first_repeat = rows.start + int(repeated[0])
        terminals, timeouts = terminals + int(terminal.sum()), timeouts + int(timeout.sum())
        repeats += len(repeated)
        if rewards and not np.array_equal(rewards.take(count), terminal):
            rewards = None
    has_runs = 0 < terminals <= 2 * repeats and terminals < whole.rows
    if whole.next_obs is not None:
        has_runs = has_runs and _continues(file, first_repeat)
    is_relabelled = terminals and rewards and whole.next_obs is None
    if (has_runs or is_relabelled) and (timeouts or limit):
        notes.append(
            "its terminals look like AntMaze's, which end nothing, so only time limits end episodes; "
            f"{option('episode_end', 'flags')} ends them at both"
        )
        return "timeouts"
    if has_runs:
        raise DatasetError(
            "its terminals come in runs and it has no timeouts, so its episodes are unclear; give "
            f"{option('max_episode_steps')}, or {option('episode_end')} as one of {', '.join(_ENDS)}"
        )
    if whole.truncated is False and not limit:
        if whole.next_obs is None and not _is_maze(whole, (4,)):  # maze2d is never reset
            _check_terminals_suffice(_whole_file(file, False), terminals)
        notes.append(f"it has no timeouts; if episodes had a time limit, give {option('max_episode_steps')}")
    if _is_maze(whole, (4,)):
        notes.append(
            "episodes end at its flags, though in maze2d these mark only a change of goal; "
            f"{option('episode_end', 'none')} keeps one trajectory"
        )
    elif repeats and whole.next_obs is None:
        notes.append(
            f"took {repeats:,} terminals that follow another for episodes of one step; "
            f"with {option('episode_end', 'timeouts')} terminals end nothing"
        )
    return "flags"


def _check_terminals_suffice(whole: Episode, terminals: int) -> None:
    """Without timeouts or next observations, a reset at a time limit would pass for a step."""
    sign = _sign_of_resets(whole) if terminals else "no terminals either"
    if sign:
        raise DatasetError(
            f"it has no timeouts, and {sign}, so its episodes are unclear; give the time limit as "
            f"{option('max_episode_steps')}, or {option('episode_end', 'terminals')} if there was none"
        )


def _sign_of_resets(whole: Episode) -> str | None:
    assert isinstance(whole.terminated, Array)
    arrays = [array for array in trees.leaves(whole.obs) if array.kind == "number"]
    size = sum(row_bytes(array.name, array.shape, float) for array in arrays)
    start, before = 0, None  # the open episode's first row, and the row before this piece
    for rows in slices(whole.rows, size):
        count = rows.stop - rows.start
        ends = episodic.flags(whole.terminated, count)
        starts = np.r_[start, rows.start + 1 + np.flatnonzero(ends)]
        if (is_long := np.diff(starts, append=rows.stop) > _LONGEST).any():
            return f"no terminal within {_LONGEST:,} rows of row {starts[is_long][0]:,}"
        obs = np.hstack([np.zeros((count, 0)), *(array.take(count).reshape(count, -1) for array in arrays)])
        moves = np.linalg.norm(np.diff(obs, axis=0, prepend=obs[:1] if before is None else before), axis=1)
        moves[starts[starts < rows.stop][int(start < rows.start) :] - rows.start] = 0
        if (jumps := _is_unusual(moves)).any():
            return f"its observation jumps at row {rows.start + np.argmax(jumps):,} as if it was reset"
        start, before = int(starts[-1]), obs[-1:]
    return None


def _is_unusual(moves: np.ndarray) -> np.ndarray:
    moving = moves[moves > 0]
    return np.asarray(moves > _UNUSUAL * (np.median(moving) if len(moving) else 0))


def _xy_moves(piece: Steps) -> np.ndarray:
    return np.asarray(np.linalg.norm(piece.next_obs[:, :2].astype(float) - piece.obs[:, :2], axis=1))


def _with_maze_resets(pieces: Iterable[Steps], notes: list[str]) -> Iterator[Steps]:
    """The timeouts of AntMaze v0 are out of step with its resets, which show as jumps in position."""
    found = 0
    for piece in pieces:
        moves = _xy_moves(piece)
        resets = (moves > _JUMP) & _is_unusual(moves) & ~piece.truncated
        piece.truncated |= resets
        found += int(resets.sum())
        yield piece
    if found:
        notes.append(
            worded(found, "truncated episodes at {} jump[|s] in position that [has|have] no timeout")
        )


def _continues(file: Any, row: int) -> bool:
    """Whether a row starts from the next observation of the row before it."""
    left, right = (hdf5.arrays(hdf5.member(file, name)) for name in ("next_observations", "observations"))
    return all(trees.leaves(trees.map(lambda a, b: np.array_equal(a.row(row - 1), b.row(row)), left, right)))


def _split(
    pieces: Iterable[Steps], rule: str, limit: int | None, is_d3rlpy: bool, is_paired: bool, notes: list[str]
) -> Iterator[Steps]:
    length = 0  # of the open episode
    for piece in pieces:
        ends = np.zeros(len(piece), bool)
        if rule in ("flags", "terminals"):
            ends |= piece.terminated
        if rule in ("flags", "timeouts"):
            ends |= piece.truncated
        if rule == "jumps":
            ends |= _xy_moves(piece) > _JUMP
            piece.truncated |= ends & ~piece.terminated
        if is_d3rlpy:  # its episode_terminals mark both kinds of ending
            piece.truncated &= ~piece.terminated
        if limit:
            rows = np.arange(len(piece))
            starts = np.maximum.accumulate(np.r_[-length, np.where(ends, rows + 1, -length)[:-1]])
            expired = ((rows + 1 - starts) % limit == 0) & ~ends
            piece.truncated |= expired
            ends |= expired
        length = int(np.argmax(ends[::-1])) if ends.any() else length + len(piece)
        if not is_paired:
            piece.has_next_obs &= ~ends
        yield replace(piece, is_last=ends)
    if length and rule != "none":
        notes.append(
            worded(length, "the last [row has|{} rows have] no ending, and [is|are] kept as a cut episode")
        )
