"""The root `zarr.json`: what a store is, and which folders hold it."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mmreplay.errors import CorruptError, NotAStoreError, SchemaError
from mmreplay.layout import choices
from mmreplay.layout.codecs import COMPRESSIONS
from mmreplay.layout.columns import DELETIONS, REACH, UPDATES, Layout, known_features
from mmreplay.schema import arguments
from mmreplay.schema.fields import MAX_WRITERS
from mmreplay.storage.format.journal import Journal, decoding
from mmreplay.system import anchors, drafts

FORMAT = 1
METADATA = "zarr.json"
JOURNAL = "journal"
SHARED_JOURNALS = ("priorities", "notes", "random")
SPARE = "manifest"


@dataclass(frozen=True)
class Settings:
    """The arguments of `create`, of which only the capacity can change."""

    capacity: int | None
    alpha: float
    writers: int
    frame_stack: int | None
    compression: str
    flush_seconds: float | None

    @classmethod
    def checked(
        cls, capacity: Any, alpha: Any, writers: Any, frame_stack: Any, compression: Any, flush_seconds: Any
    ) -> "Settings":
        return cls(
            None if capacity is None else arguments.whole("capacity", capacity, 1),
            arguments.real("alpha", alpha, 0, 16),
            arguments.whole("writers", writers, 1, MAX_WRITERS),
            None if frame_stack is None else arguments.whole("frame_stack", frame_stack, 1, 1 << 16),
            choices.usual(compression),
            None if flush_seconds is None else arguments.real("flush_seconds", flush_seconds, 1e-6),
        )

    @property
    def partition_capacity(self) -> int | None:
        return None if self.capacity is None else -(-self.capacity // self.writers)


@dataclass(frozen=True)
class Manifest:
    """One generation of a store."""

    root: Path
    store_id: str
    generation: int  # no two generations share a path, so a reader never mixes their files
    settings: Settings
    compression: str  # now; `settings` has the one given at creation
    layout: Layout
    restores: int = 0  # how often it went back to a checkpoint, by which `sync` tells intent from mistake
    updated: tuple[int, ...] = ()  # the fields whose newest values may lie outside their columns
    has_deletions: bool = False
    folds: int = 0  # how often updates were written into the columns
    reach: int = 1  # how many files back from the end of a column a new step may find its frames

    @property
    def features(self) -> list[str]:
        """What a release must know to open the store."""
        uses = {UPDATES: self.updated or self.folds, DELETIONS: self.has_deletions, REACH: self.reach > 1}
        return sorted(self.layout.features + [feature for feature, is_used in uses.items() if is_used])

    @property
    def partitions(self) -> range:
        return range(self.settings.writers)

    def folder(self, partition: int) -> Path:
        return self.root / (f"{partition}.{self.generation}" if self.generation else str(partition))

    @property
    def spare_path(self) -> Path:
        """A second copy, from which a repair can restore the first."""
        return self.folder(0) / JOURNAL / SPARE

    def column_folder(self, partition: int, column: int) -> Path:
        return self.folder(partition) / self.layout.columns[column].name

    def journal(self, name: str, partition: int = 0) -> Journal:
        """Each partition has `commits`. The first also has the store's `priorities`, `notes` and `random`."""
        return Journal(self.folder(partition) / JOURNAL / name, zlib.crc32(self.store_id.encode()))

    def encode(self) -> bytes:
        content = {
            "format": FORMAT,
            "features": self.features,
            "id": self.store_id,
            "generation": self.generation,
            "restores": self.restores,
            "partitions": [self.folder(partition).name for partition in self.partitions],
            "settings": asdict(self.settings),
            "compression": self.compression,
            **self.layout.to_json(),
            **({"updated": self.updated} if self.updated else {}),
            **({"folds": self.folds} if self.folds else {}),
            **({"reach": self.reach} if self.reach > 1 else {}),
        }
        attributes = {"mmreplay": {**content, "checksum": _checksum(content)}}
        return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()

    @classmethod
    def read(cls, root: Path, spare: Path | None = None) -> "Manifest":
        """Reads the root's manifest, or a spare one. Raises NotAStoreError, CorruptError or SchemaError."""
        try:
            content = _read_content(root, spare or root / METADATA)
        finally:
            anchors.check(root)  # afterwards, so that what was read is surely this store's
        with decoding(root / METADATA):
            version, unknown = content["format"] + 0, sorted(set(content["features"]) - known_features())
        if version > FORMAT or unknown:
            need = f"has format {version}" if version > FORMAT else f"needs the features {unknown}"
            raise SchemaError(f"{root} {need}, which this mmreplay (format {FORMAT}) cannot read; upgrade it")
        with decoding(root / METADATA):
            if content.pop("checksum") != _checksum(content):
                raise CorruptError(f"{root / METADATA} is damaged: its checksum does not match")
            layout = Layout.from_json(content)
            fields = range(len(layout.placements))
            manifest = cls(
                root,
                str(content["id"]),
                arguments.whole("generation", content["generation"], 0),
                Settings.checked(**content["settings"]),
                arguments.one_of("compression", content["compression"], COMPRESSIONS),
                layout,
                arguments.whole("restores", content.get("restores", 0), 0),
                tuple(fields.index(number) for number in content.get("updated", ())),
                DELETIONS in content["features"],
                arguments.whole("folds", content.get("folds", 0), 0),
                arguments.whole("reach", content.get("reach", 1), 1),
            )
            if lacking := sorted(set(manifest.features) - set(content["features"])):
                raise ValueError(f"it uses the features {lacking} without naming them")
            return manifest


def _read_content(root: Path, path: Path) -> Any:
    if drafts.is_foreign(root):
        raise NotAStoreError(f"{root} is not a store: it is the draft of one that was never finished")
    is_partition = (root / JOURNAL / "commits").exists() if root.is_dir() else False
    looks_like_store = root.is_dir() and (root / JOURNAL / METADATA).exists() and not is_partition
    try:
        document = json.loads(path.read_bytes())
        if (document["zarr_format"], document["node_type"]) != (3, "group"):
            raise ValueError
        return document["attributes"]["mmreplay"]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        if looks_like_store and not is_unfinished(root):
            raise CorruptError(f"{path} is missing") from None
        if root.is_dir():
            cause = f"it has no {METADATA}"
        else:
            cause = "it is a file" if root.exists() else "it does not exist"
    except (LookupError, RecursionError, TypeError, ValueError):
        if looks_like_store:
            raise CorruptError(f"{path} is damaged: it is not a store's metadata") from None
        cause = f"its {METADATA} was not written by mmreplay"
    raise NotAStoreError(f"{root} is not an mmreplay store: {cause}")


def is_unfinished(root: Path) -> bool:
    """Whether a `create` began here and did not end. It writes this file first, and renames it last."""
    return (root / f"{METADATA}.new").exists()


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
