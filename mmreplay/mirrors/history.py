"""The states that one copy of a store is known to have been in. A sync hands them on with the files."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mmreplay.storage.format.manifest import JOURNAL
from mmreplay.system import disk
from mmreplay.system.locks import Lock

_MOST_MARKS = 30_000  # a sync adds three, and one for each new checkpoint
_PATIENCE = 60.0  # for another sync to write the file


@dataclass(frozen=True)
class History:
    """A mark is a checksum of one subject of a state: the steps, priorities, infos or a checkpoint."""

    marks: tuple[str, ...] = ()  # oldest first
    was_received: bool = False  # whether a sync that keeps histories has written this copy
    # A source that cannot be written to keeps no history, so its mirror keeps its identity and marks.
    sender: str = ""
    sent: tuple[str, ...] = ()

    def after(self, marks: Iterable[str]) -> "History":
        newest_first = dict.fromkeys(reversed((*self.marks, *marks)))
        return replace(self, marks=tuple(reversed(newest_first))[-_MOST_MARKS:])

    @classmethod
    def from_json(cls, body: Any) -> "History":
        marks, sent = (tuple(map(str, body[key])) for key in ("marks", "sent"))
        return cls(marks, bool(body["was_received"]), str(body["sender"]), sent)

    @classmethod
    def read(cls, root: Path) -> "History":
        try:
            return cls.from_json(json.loads(_path(root).read_bytes()))
        except FileNotFoundError:
            return cls()
        except (LookupError, RecursionError, TypeError, ValueError):
            return cls(was_received=True)  # a damaged history proves nothing, and earns no trust


def update(root: Path, change: Callable[[History], History]) -> None:
    """Durably, since after a power cut the history must still know the state that a mirror was sent."""
    with Lock(root / JOURNAL / "history.lock", f"{root} is busy: another sync is stuck", _PATIENCE):
        disk.publish(_path(root), [json.dumps(asdict(change(History.read(root)))).encode()])


def _path(root: Path) -> Path:
    return root / JOURNAL / "history.json"
