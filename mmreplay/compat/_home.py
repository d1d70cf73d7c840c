"""Where a drop-in class keeps its files: the caller's path, or a temporary folder."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.compat import _saving
from mmreplay.errors import SchemaError, StoreExistsError
from mmreplay.schema.arguments import local_path
from mmreplay.system import disk
from mmreplay.system.temporary import Folder

Location = str | os.PathLike[str] | None


class Home:
    """`path` may not exist yet. A temporary one goes on `close`, on garbage collection and at exit."""

    def __init__(self, path: Location) -> None:
        self.is_temporary = path is None
        self._folder = None
        if path is None:
            self._folder = Folder()
            path = self._folder.path / "store"
        self.given, self.path = os.fspath(path), local_path(path)
        self.closers = self._folder.closers if self._folder else []  # run before a temporary folder goes

    def create(self, observation_space: Any, action_space: Any, **options: Any) -> ReplayBuffer:
        """Makes a store here with the options of `mmreplay.create`, or resumes one that matches."""
        if self.is_temporary:
            options["flush_seconds"] = None
        return self._keep(
            opening.create(self.path, observation_space, action_space, exist_ok=True, **options)
        )

    def open(self, mode: str = "a", checkpoint: str | None = None) -> ReplayBuffer:
        return self._keep(opening.open(self.path, mode, checkpoint=checkpoint))

    def _keep(self, buffer: ReplayBuffer) -> ReplayBuffer:
        engine = engine_of(buffer)
        # The libraries pass on neither resets nor lost lives, so their right loops look like wrong ones.
        engine.options.checks_loop = False
        self.closers[:] = [engine.close]
        if buffer.mode == "a":
            _saving.sweep(buffer.path)
        return buffer

    def make_folder(self, marker: str, owner: str, *others: str) -> None:
        """For files that are no store. Until the file `marker` is there, only `others` may be."""
        for folder in [*reversed(self.path.parents), self.path]:
            if not folder.exists():
                disk.make_folder(folder)
                self.sync(folder.parent)
        allowed = {marker + disk.UNFINISHED, "lost+found", *others}
        if not (self.path / marker).exists() and (
            not self.path.is_dir() or {*os.listdir(self.path)} - allowed
        ):
            raise StoreExistsError(f"{self.path} is not empty, and holds no {owner}")

    def sync(self, path: Any) -> None:
        """Nothing temporary needs to survive a power cut."""
        if not self.is_temporary:
            disk.sync(path)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.remove()
        for close in self.closers:
            close()


def check_settings(buffer: ReplayBuffer, capacity: int | None) -> None:
    """Refuses a store that was resized under a class, or lost an extra that the class keeps its rows in."""
    manifest = engine_of(buffer).manifest
    if manifest.settings.capacity != capacity:
        raise SchemaError(
            f"{buffer.path} was resized to {manifest.settings.capacity}, but this buffer needs {capacity}"
        )
    if (revision := manifest.layout.revision) and revision.created:
        kept = buffer.extras.keys() - manifest.layout.schema.optional
        if lost := [name for name, _ in revision.created["members"] if name not in kept]:
            raise SchemaError(
                f"the extras {lost} were dropped from {buffer.path}, but this buffer needs them"
            )


def check_matches(
    where: object,
    stored: Mapping[Any, Any],
    wanted: Mapping[Any, Any],
    holder: str = "store",
    label: Callable[[Any], str] = str,
) -> None:
    """Refuses with the first setting that differs."""
    for key in {**stored, **wanted}:
        if (before := stored.get(key, "absent")) != (now := wanted.get(key, "absent")):
            raise SchemaError(f"{where} does not match: {label(key)} is {before} in the {holder}, not {now}")
