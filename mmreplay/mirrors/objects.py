"""A store in S3: its files under their own names, and an index that says which of them belong together.

Writing the index is the commit. No object that it lists is ever replaced: a file that has changed waits in
`journal/staged` until a new index lists it there, and only then takes its own name.
"""

import errno
import json
import re

from mmreplay.errors import CorruptError, NotAStoreError, SchemaError, StoreExistsError
from mmreplay.mirrors.bucket import Bucket
from mmreplay.mirrors.inventory import CHECKPOINTS, NAME, Inventory, Item, Tally, digest, each
from mmreplay.storage.manifest import JOURNAL, METADATA

_INDEX, _FORMAT = f"{JOURNAL}/mirror.json", 1
_STAGED = re.compile(rf"{JOURNAL}/staged/[\w-]+", re.ASCII)
_MOST_BYTES = 1 << 32  # of an index or of one file


class Objects(Inventory):
    """Without an index, the objects are taken for a closed store that another tool uploaded."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.location = bucket, bucket.url
        self.items, self.age = {}, 0
        self.keys: dict[str, str] = {}
        self.store_id: str | None = None
        try:
            self._index = bucket.get(_INDEX, _MOST_BYTES)
        except FileNotFoundError:
            self._index, self.is_checked = b"", False
            self._take_listing()
        else:
            self._take_index()

    def _take_index(self) -> None:
        try:
            index = json.loads(self._index)
            if index["format"] > _FORMAT:
                raise SchemaError(f"{self.location} was written by a newer mmreplay; upgrade this one")
            self.store_id, self.age = str(index["store"]), int(index["age"])
            for name, (key, size, checksum, stamp) in index["files"].items():
                if re.match(rf"({CHECKPOINTS}[^/]+/)?\d+\.", name):
                    raise ValueError(f"it lists {name!r}, of a later generation")
                if not (NAME.fullmatch(name) and (key == name or _STAGED.fullmatch(key))):
                    raise ValueError(f"it lists {name!r}")
                if not (0 <= size <= _MOST_BYTES and re.fullmatch(r"[\w-]+", checksum, re.ASCII)):
                    raise ValueError(f"its entry for {name} is nonsense")
                self.items[name], self.keys[name] = Item(int(size), checksum, str(stamp)), key
        except SchemaError:
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CorruptError(f"{self.location}/{_INDEX} is damaged: {error}") from None

    def _take_listing(self) -> None:
        listing = self.bucket.list()
        if METADATA not in listing:
            return
        try:
            content = json.loads(self.bucket.get(METADATA, listing[METADATA][0]))["attributes"]["mmreplay"]
            folders = {f"{folder}/": f"{number}/" for number, folder in enumerate(content["partitions"])}
            self.store_id, self.age = str(content["id"]), int(content["generation"])
        except (LookupError, RecursionError, TypeError, ValueError):
            raise NotAStoreError(
                f"{self.location} is not a store: mmreplay did not write its {METADATA}"
            ) from None
        for key, (size, tag) in listing.items():
            top = key[: key.find("/") + 1]
            if NAME.fullmatch(key) and (top in folders or not top[:1].isdigit()):
                name = folders.get(top, top) + key[len(top) :]
                self.items[name], self.keys[name] = (
                    Item(size, re.sub(r"[^\w-]", "", tag) or digest(key.encode())),
                    key,
                )

    def require_store(self) -> "Objects":
        if not self.items:
            cause = "its first sync has not finished" if self._index else f"it has no {METADATA}"
            raise NotAStoreError(f"{self.location} is not a store: {cause}")
        return self

    def read(self, name: str) -> bytes:
        item = self.items[name]
        if (data := self._checked(self.keys[name], item)) is not None:
            return data
        now = Objects(self.bucket)  # a sync may have moved it
        for other, candidate in now.items.items():
            if candidate.digest == item.digest and (data := now._checked(now.keys[other], item)) is not None:
                return data
        if now._index != self._index:
            raise OSError(errno.ESTALE, "a sync has replaced it meanwhile; open it again", self.location)
        raise CorruptError(f"{self.location}/{self.keys[name]} is missing or damaged")

    def _checked(self, key: str, item: Item) -> bytes | None:
        try:
            data = self.bucket.get(key, item.size)
        except FileNotFoundError:
            return None
        # An ETag need not be a checksum, so without an index only the size can be held against an object.
        return (
            data if len(data) == item.size and (not self.is_checked or digest(data) == item.digest) else None
        )

    # Writing

    def receive(self, origin: Inventory, store_id: str, force: bool, tally: Tally) -> None:
        listing = self.bucket.list()
        items = origin.items if origin.is_checked else _with_digests(origin)
        if self.store_id is None:
            if listing:
                raise StoreExistsError(f"{self.location} is neither empty nor a store")
            self._publish(store_id, 0, {}, {})  # from here on, what lies about is known to be ours
        in_use = set(self.keys.values())
        present = {key: tag for key, (_, tag) in listing.items()}
        for name, key in self.keys.items() if not force else ():
            if key in listing and listing[key][0] == self.items[name].size:
                present[key] = self.items[name].digest
        keys = {
            name: name
            if name not in in_use or present.get(name) == item.digest
            else f"{JOURNAL}/staged/{item.digest}"
            for name, item in items.items()
        }
        wanted = {key: name for name, key in keys.items() if present.get(key) != items[name].digest}
        # Each content is sent once, and copied within the bucket to its other names.
        holders = {tag: key for key, tag in present.items() if key not in wanted}
        sent = {}
        for key, name in sorted(wanted.items(), key=lambda pair: pair[0] == METADATA):
            if holders.setdefault(items[name].digest, key) == key:
                sent[key] = name
        tally.expect(sent.values())

        def send(key: str) -> None:
            if key not in sent:
                return self.bucket.copy(holders[items[wanted[key]].digest], key)
            self.bucket.put(key, origin.read(wanted[key]))
            tally.count(wanted[key])

        each(send, sorted(sent.keys() - {METADATA}))
        each(send, sorted(wanted.keys() - sent.keys() - {METADATA}))
        each(send, wanted.keys() & {METADATA})  # so that other tools see no store before it is whole
        self._publish(store_id, origin.age, items, keys)
        self._tidy(store_id, origin.age, items, keys, [*listing, *wanted])

    def _tidy(
        self, store_id: str, age: int, items: dict[str, Item], keys: dict[str, str], objects: list[str]
    ) -> None:
        """Leaves a plain Zarr hierarchy. Objects that are not of a store's kind are somebody else's."""
        each(lambda name: self.bucket.copy(keys[name], name), [name for name in keys if keys[name] != name])
        self._publish(store_id, age, items, {name: name for name in keys})
        dead = {key for key in objects if key not in keys and (NAME.fullmatch(key) or _STAGED.fullmatch(key))}
        each(self.bucket.delete, sorted(dead))

    def _publish(self, store_id: str, age: int, items: dict[str, Item], keys: dict[str, str]) -> None:
        files = {name: [keys[name], item.size, item.digest, item.stamp] for name, item in items.items()}
        index = json.dumps({"format": _FORMAT, "store": store_id, "age": age, "files": files}).encode()
        if index != self._index:
            self.bucket.put(_INDEX, index)
            self._index = index


def _with_digests(origin: Inventory) -> dict[str, Item]:
    """An index needs true checksums, which only the contents give."""
    items = dict(origin.items)
    each(lambda name: items.update({name: Item(items[name].size, digest(origin.read(name)))}), origin.items)
    return items
