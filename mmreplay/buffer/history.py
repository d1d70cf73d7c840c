"""Changes to an open buffer's past: checkpoints, going back to one, and evicting on request."""

import contextlib
from collections.abc import Callable, Sequence

from mmreplay.buffer.engine import Engine
from mmreplay.storage import checkpoints
from mmreplay.storage.locking import barring_writers
from mmreplay.storage.writing.writer import Writer
from mmreplay.system import anchors, interrupts


@interrupts.postponed()
def checkpoint(engine: Engine, name: str) -> None:
    engine.check_writable()
    engine.flush()
    checkpoints.make(engine.root, name)


@interrupts.postponed()
def delete_checkpoint(engine: Engine, name: str) -> None:
    engine.check_writable()
    checkpoints.delete(engine.root, name)


def checkpoint_names(engine: Engine) -> list[str]:
    engine.check_open()
    names = list(engine.cache.checkpoints) if engine.cache else checkpoints.names(engine.root)
    anchors.check(engine.root)
    return names


@interrupts.postponed()
def restore(engine: Engine, name: str) -> None:
    """Gives up the handle's locks, and replaces the store's generation."""
    engine.check_writable()
    checkpoints.find(engine.root, name)
    with engine.committer.alone() as current:
        checkpoints.restore(current, name)
        engine.committer.load_random()
        engine.info()


@interrupts.postponed()
def evict(engine: Engine, partitions: Sequence[int], how: Callable[[Writer], None]) -> None:
    """Applies `how` to a writer of each partition, and commits. It borrows those that it lacks."""
    engine.check_writable()
    root, committer = engine.root, engine.committer
    anchors.check(root)
    with engine.guards.committing, engine.guards.adding:
        own = committer.writer if committer.writer and committer.writer.number in partitions else None
        others = [number for number in partitions if own is None or number != own.number]
        bars = len(others) > 1  # so that a refusal comes before any change
        with barring_writers(root, others) if bars else contextlib.nullcontext():
            for number in others:
                borrowed = Writer(root, [number], committer.failure, to_add=False, has_barrier=bars)
                with contextlib.closing(borrowed):
                    how(borrowed)
        if own is not None:
            how(own)
    committer.commit()
