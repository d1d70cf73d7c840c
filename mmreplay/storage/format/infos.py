"""The user's JSON, for the store and for its episodes. Commits save it in the journal `notes`."""

import json
import threading
from collections.abc import Callable, Container
from typing import Any

from mmreplay.errors import SchemaError
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.journal import Entry, Journal, SavedEntry, decoding
from mmreplay.storage.format.manifest import Manifest


def to_json(name: str, value: Any) -> str:
    """A value as JSON. Raises SchemaError for one that would not come back as it is."""
    try:
        text = json.dumps(value, default=_plain)
        _check_keys(value)
    except (RuntimeError, TypeError, ValueError) as error:  # the first if another thread changes it
        raise SchemaError(f"{name} must be JSON: {error}") from None
    return text


def _plain(value: Any) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("its keys must be strings")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        _check_keys(item)


class Infos:
    """What the journal holds, and over it what this handle has yet to save. Values are JSON text."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._info: dict[str, str] = {}
        self._episodes: dict[int, tuple[int, str]] = {}  # with the rollbacks that its partition had by then
        self._new_info: dict[str, str | None] = {}
        self._new_episodes: dict[int, tuple[int, str]] = {}
        self._journal: Journal | None = None
        self._manifest: Manifest | None = None  # by which the journal was last found
        self._status: object = None
        self._edition = object()
        self._has_written = False

    def _load(self, manifest: Manifest) -> Journal:
        if (
            self._journal is not None
            and manifest is self._manifest
            and self._journal.status() == self._status
        ):
            return self._journal  # as for most batches that hold infos, which spares building its path
        journal = manifest.journal("notes")
        status = journal.status()
        if self._journal is None or status != self._status:
            entries = journal.read()
            self._edition = object()
            self._info, self._episodes, self._has_written = {}, {}, False
            for entry in entries:
                self._apply(journal, entry)
            self._journal, self._status = journal, status
        self._manifest = manifest
        return self._journal

    def _apply(self, journal: Journal, entry: SavedEntry) -> None:
        with decoding(journal.path):
            for text in filter(lambda text: text is not None, entry.body.get("info", {}).values()):
                json.loads(text)  # here, where nonsense counts as damage
            self._info = _changed(self._info, entry.body.get("info", {}))
            self._episodes |= {
                int(key): (int(rollbacks), text) for key, rollbacks, text in entry.body.get("episodes", [])
            }

    def info(self, manifest: Manifest) -> dict[str, str]:
        """The store's info, with this handle's unsaved changes."""
        with self._guard:
            self._load(manifest)
            return _changed(self._info, self._new_info)

    def set_info(self, changes: dict[str, str | None]) -> None:
        """Keeps changes for the next save. None removes a key."""
        with self._guard:
            self._new_info |= changes

    def episode(self, manifest: Manifest, commit: Commit, episode_id: int) -> Any:
        """An episode's info. One that was set before its id was issued again does not count."""
        with self._guard:
            journal = self._load(manifest)
            text = self._text(commit, episode_id)
        with decoding(journal.path):
            return json.loads(text or "{}")

    def texts(self, manifest: Manifest, commits: list[Commit], episodes: list[int]) -> list[str | None]:
        """The same for many, as JSON or None. `commits` has each partition's. Padding, -1, has no info."""
        with self._guard:
            self._load(manifest)
            return [self._text(commits[episode >> PARTITION_SHIFT], episode) for episode in episodes]

    def _text(self, commit: Commit, episode_id: int) -> str | None:
        rollbacks, text = self._new_episodes.get(episode_id) or self._episodes.get(episode_id) or (0, None)
        later = commit.rollbacks[rollbacks:]
        return None if later and any(episode_id & STEP_MASK >= episode for _, episode in later) else text

    def edition(self, manifest: Manifest) -> object:
        """A value that differs once the info of a live episode may have been replaced."""
        with self._guard:
            self._load(manifest)
            return self._edition

    def described(self, manifest: Manifest) -> list[int]:
        """The episodes that were given an info, saved or not. Some may be gone."""
        with self._guard:
            self._load(manifest)
            return list(self._episodes | self._new_episodes)

    def set_episode(self, commit: Commit, episode_id: int, text: str) -> None:
        with self._guard:
            self._edition, self._new_episodes[episode_id] = object(), (len(commit.rollbacks), text)

    def saved_episodes(self, manifest: Manifest) -> dict[int, str]:
        with self._guard:
            self._load(manifest)
            return {episode: text for episode, (_, text) in self._episodes.items()}

    def needs_saving(self, *, closing: bool) -> bool:
        can_shrink = self._has_written and self._journal and (self._journal.has_changes or self._episodes)
        return bool(self._new_info or self._new_episodes or (closing and can_shrink))

    def save(self, manifest: Manifest, find_gone: Callable[[list[int]], list[int]], *, closing: bool) -> None:
        """Writes the unsaved changes. The caller holds the notes lock.

        `find_gone` picks from some episodes those that can never have a live step again.
        """
        with self._guard:
            journal = self._load(manifest)
            # Another handle's last append may be in the page cache alone, so the first write is a new file.
            whole = closing or journal.is_due() or not self._has_written
            info = self.info(manifest) if whole else self._new_info
            episodes = self._episodes | self._new_episodes if whole else self._new_episodes
            for episode in find_gone(list(episodes)) if whole and episodes else ():
                del episodes[episode]
            self._journal = None
            journal.write(_entry(dict(info), episodes), whole=whole)
            self._info = _changed(self._info, self._new_info)
            if whole:
                self._episodes = episodes
            else:
                self._episodes |= episodes
            self._new_info, self._new_episodes = {}, {}
            self._journal, self._status, self._has_written = journal, journal.status(), True

    def folded(self, manifest: Manifest, live: Container[int] | None = None) -> Entry:
        """All the infos, or of the episodes' only those of the `live` ones."""
        info = self.info(manifest)
        episodes = {key: saved for key, saved in self._episodes.items() if live is None or key in live}
        return _entry(dict(info), episodes)


def _changed(info: dict[str, str], changes: dict[str, str | None]) -> dict[str, str]:
    return {key: text for key, text in (info | changes).items() if text is not None}


def _entry(info: dict[str, str | None], episodes: dict[int, tuple[int, str]]) -> Entry:
    return Entry({"info": info, "episodes": [[key, *saved] for key, saved in episodes.items()]})
