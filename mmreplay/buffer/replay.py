"""The replay buffer as its users see it. Arguments are checked here; the work is done below."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import changes, history
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.summary import summary_html
from mmreplay.buffer.views import BufferView
from mmreplay.errors import NotAStoreError
from mmreplay.kernels.adding.state import SKIPPED
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.schema.arguments import whole
from mmreplay.schema.fields import MAX_STREAMS
from mmreplay.storage.writing.writer import Writer
from mmreplay.system.markup import counted


class ReplayBuffer(BufferView):
    """An open store of steps on disk. `mmreplay.create` and `mmreplay.open` make one.

    Threads may share it. Pickled or forked, it arrives read-only.

    Besides the errors that each method names, any may raise:
        SchemaError: A value or an argument does not fit.
        PermissionError: The call writes, and the mode is "r".
        ValueError: The buffer is closed.
        CorruptError: A file is damaged or missing.
        OSError: The disk is full or failed, or the store was moved, deleted or replaced.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        weakref.finalize(self, engine.close_unasked)  # which also runs at exit

    # What it is

    def __repr__(self) -> str:
        state = "closed" if self._engine.is_closed else f"{counted(len(self), 'step')}, mode {self.mode!r}"
        return f"<ReplayBuffer at {str(self.path)!r}: {state}>"

    def _repr_html_(self) -> str:
        return summary_html(self._engine)

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self._engine
        place = (engine.cache.url, engine.cache.most_bytes) if engine.cache else (str(engine.root), 0)
        return _reopen, (*place, engine.manifest.store_id)

    # Adding

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        stream: int = 0,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
        is_cut: Any = None,
    ) -> int:
        """Stores one step, and returns its id.

        Args:
            obs: The observation. If it is not the stream's last `next_obs`, the episode is cut before it.
            action: None if the store has no actions.
            reward: None if the store has no rewards.
            next_obs: At an episode's end the final observation, not the reset's. None if it is unknown.
            terminated: Whether the task ended, so that no value follows.
            truncated: Whether the episode was stopped from outside, as by a time limit.
            extras: A dict with a value for each declared extra.
            stream: The number of the environment that the step comes from.
            priority: By default the largest so far.
            is_last: Whether the episode ends here. By default `terminated or truncated`.
            has_next_obs: False if `next_obs` is unknown. It then reads as zeros.
            is_cut: Whether the episode breaks off after this step, as on `end_episode`.

        Raises:
            SchemaError: A value does not fit its space. Nothing is stored.
            LockedError: The store already has as many writers as it allows.
            OSError: The disk is full. Add again once there is room.
        """
        engine = self._engine
        with engine.adding:
            writer = engine.committer.writer
            is_usual = extras is priority is is_last is has_next_obs is is_cut is None
            if writer and is_usual and type(stream) is int and 0 <= stream < MAX_STREAMS:
                if (
                    added := writer.add_plain((obs, action, reward, next_obs, terminated, truncated), stream)
                ) >= 0:
                    return added
            step = engine.intake.step(
                obs, action, reward, next_obs, terminated, truncated,
                extras, stream, priority, is_last, has_next_obs, is_cut,
            )  # fmt: skip
            return (engine.committer.writer or engine.writer_for_checked()).add(step)

    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        with self._engine.adding:
            rows = self._engine.intake.rows(*values, streams=streams, stream=stream, mask=mask)
            end = self._engine.append(rows)
        if mask is None:
            return np.arange(end - len(rows.flags), end)
        ids, kept = np.full(len(rows.flags), -1), rows.flags & SKIPPED == 0
        ids[kept] = np.arange(end - np.count_nonzero(kept), end)
        return ids

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the open episode of `stream`, if it has one, so that no window runs on into the next step.

        Raises:
            LockedError: The store already has as many writers as it allows.
        """
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        with self._engine.adding:
            self._engine.claim_writer().cut(stream)

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        """Sets an episode's `info`, which is saved with the next commit.

        Args:
            episode_id: As in a batch's key `episode`, or in `episodes`.
            info: Any JSON value.

        Raises:
            KeyError: There is no such episode.
        """
        self._engine.set_episode_info(self._id("episode_id", episode_id, 1 << 62), info)

    # Changing

    def update(self, ids: Any, values: Mapping[str, Any]) -> int:
        """Replaces values of stored steps, and returns how many ids were skipped because their step is gone.

        Every reader sees them at once, and they are durable from the next commit.

        Args:
            ids: Of any shape. The last of duplicates wins, and -1 is ignored.
            values: Nests like a batch, with the ids' shape in front: any of `action`, `reward` and `extras`,
                or of their members.

        Raises:
            SchemaError: A field, shape or dtype does not fit. Nothing is changed.
            LockedError: Another handle updates this store.
            OSError: The disk is full. Some values may be new; call it again once there is room.
        """
        return changes.update(self._engine, self._ids(ids), values)

    def add_extras(self, spaces: Mapping[str, Any]) -> None:
        """Adds extras. They read as zeros or empty text until they are updated, and `add` may leave them out.

        Args:
            spaces: The space of each, by name. An extra that already has this space stays as it is.

        Raises:
            SchemaError: An extra so named has another space.
            LockedError: Another handle has added steps, or owns the priorities or the updates.
        """
        changes.add_extras(self._engine, spaces)

    def drop_extras(self, names: str | Iterable[str]) -> None:
        """Removes the extras with these `names`, and frees their files.

        Raises:
            SchemaError: There is no such extra. Nothing is changed.
            LockedError: Another handle has added steps, or owns the priorities or the updates.
        """
        changes.drop_extras(self._engine, names)

    def delete(self, ids: Any) -> int:
        """Removes steps for good, and returns how many. The others keep their ids. `compact` frees the space.

        Deleting an episode's start or end trims it. Deleting its middle cuts it in two, and the later part
        gets a new id and a copy of the info.

        Args:
            ids: Of any shape. Those that are not live are passed over.

        Raises:
            LockedError: Another handle is adding steps to the partition of one of them.
        """
        return changes.delete(self._engine, self._ids(ids))

    def resize(self, capacity: int | None) -> None:
        """Sets how many of the newest steps are kept. A smaller `capacity` evicts at once; None keeps all.

        Raises:
            LockedError: Another handle has added steps, or owns the priorities or the updates.
        """
        changes.resize(self._engine, capacity)

    # Upkeep

    def flush(self) -> None:
        """Commits now: what was added or set so far will survive a power cut."""
        self._engine.flush()

    def clear(self) -> None:
        """Evicts every step. Ids go on counting, and new steps get the priority 1 again.

        Raises:
            LockedError: Another handle is adding steps.
        """
        history.evict(self._engine, self._engine.manifest.partitions, Writer.clear)

    def trim(self, before_id: int) -> None:
        """Evicts the steps below `before_id`, in that id's partition.

        Raises:
            LockedError: Another handle is adding steps to that partition.
        """
        before_id = self._id("before_id", before_id, (self.writers << PARTITION_SHIFT) - 1)
        history.evict(
            self._engine, [before_id >> PARTITION_SHIFT], lambda writer: writer.trim(before_id & STEP_MASK)
        )

    def checkpoint(self, name: str) -> None:
        """Keeps the steps, priorities, random state and infos as they are now. It copies almost nothing.

        Args:
            name: 1 to 100 ASCII letters, digits and `._-`, starting with a letter or digit.

        Raises:
            FileExistsError: The name is taken.
        """
        history.checkpoint(self._engine, name)

    def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`. What was added since is lost, and its ids are issued again.

        Raises:
            FileNotFoundError: There is no such checkpoint.
            LockedError: Another handle has added steps, or owns the priorities or the updates.
        """
        history.restore(self._engine, name)

    @property
    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first."""
        return history.checkpoint_names(self._engine)

    def delete_checkpoint(self, name: str) -> None:
        """Deletes the checkpoint `name`, and frees the files that nothing else uses.

        Raises:
            FileNotFoundError: There is no such checkpoint.
        """
        history.delete_checkpoint(self._engine, name)

    def close(self) -> None:
        """Commits and gives up the locks. Closing twice is harmless."""
        self._engine.close()


def _reopen(location: str, cache_bytes: int, store_id: str | None = None) -> ReplayBuffer:
    """Pickles name this function, as `mmreplay.buffer._reopen`."""
    engine = Engine.at(location, "r", None, None, cache_bytes)
    if store_id not in (None, engine.manifest.store_id):
        engine.close()
        raise NotAStoreError(f"{location} was replaced by another store since this buffer was pickled")
    return ReplayBuffer(engine)


_reopen.__module__ = "mmreplay.buffer"
