"""`journal/mirror.json`, which says which objects in S3 make up a store."""

import json
import re
from dataclasses import asdict, dataclass, field

from mmreplay.errors import CorruptError, SchemaError
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import CHECKPOINTS, NAME, Item, digest
from mmreplay.mirrors.s3.bucket import Bucket
from mmreplay.storage.format.manifest import JOURNAL

INDEX, _FORMAT = f"{JOURNAL}/mirror.json", 1
STAGED = re.compile(rf"{JOURNAL}/staged/[\w-]+", re.ASCII)
_MOST_BYTES = 1 << 32  # of an index or of one file


@dataclass(frozen=True)
class Index:
    store_id: str = ""
    restores: int = 0
    items: dict[str, Item] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # where each of the items is
    history: History = field(default_factory=History)
    serial: int = 0  # counts the writes, so that no two indexes have the same ETag
    retired: frozenset[tuple[str, str]] = frozenset()  # keys and digests that a sync may yet destroy
    digest: str = field(default="", compare=False)  # of the object that it was read from

    @classmethod
    def fetch(cls, bucket: Bucket) -> "Index | None":
        try:
            return cls._decode(bucket.get(INDEX, _MOST_BYTES), bucket.url)
        except FileNotFoundError:
            return None
        except SchemaError:
            raise
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise CorruptError(f"{bucket.url}/{INDEX} is damaged: {error}") from None

    @classmethod
    def _decode(cls, data: bytes, url: str) -> "Index":
        body, items, keys = json.loads(data), {}, {}
        if body["format"] > _FORMAT:
            raise SchemaError(f"{url} was written by a newer mmreplay; upgrade this one")
        for name, (key, size, checksum, stamp) in body["files"].items():
            if re.match(rf"({CHECKPOINTS}[^/]+/)?\d+\.", name):
                raise ValueError(f"it lists {name!r}, of a later generation")
            if not (NAME.fullmatch(name) and (key == name or STAGED.fullmatch(key))):
                raise ValueError(f"it lists {name!r}")
            if not (0 <= size <= _MOST_BYTES and re.fullmatch(r"[\w-]+", checksum, re.ASCII)):
                raise ValueError(f"its entry for {name} is nonsense")
            items[name], keys[name] = Item(int(size), checksum, str(stamp)), key
        history = History.from_json(body["history"]) if "history" in body else History()
        retired = frozenset((str(key), str(content)) for key, content in body.get("retired", []))
        serial = abs(int(body.get("serial", 0)))
        return cls(
            str(body["store"]), int(body["restores"]), items, keys, history, serial, retired, digest(data)
        )

    def encode(self) -> bytes:
        files = {name: [self.keys[name], i.size, i.digest, i.stamp] for name, i in self.items.items()}
        head = {"format": _FORMAT, "store": self.store_id, "restores": self.restores, "serial": self.serial}
        rest = {"retired": sorted(self.retired), "history": asdict(self.history)}
        return json.dumps({**head, "files": files, **rest}).encode()
