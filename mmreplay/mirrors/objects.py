"""A store in S3: its files under their own names, and an index that says which of them belong together.

Writing the index is the commit. No object that it lists is ever replaced: a file that has changed waits in
`journal/staged` until a new index lists it there, and only then takes its own name.
"""

import contextlib
import errno
import json
import re

from mmreplay.errors import CorruptError, LockedError, NotAStoreError, SchemaError, StoreExistsError
from mmreplay.mirrors.bucket import Bucket
from mmreplay.mirrors.inventory import CHECKPOINTS, NAME, Inventory, Item, Tally, digest, each, prefix_of
from mmreplay.storage.manifest import JOURNAL, METADATA

_INDEX, _FORMAT = f"{JOURNAL}/mirror.json", 1
_STAGED = re.compile(rf"{JOURNAL}/staged/[\w-]+", re.ASCII)
_MOST_BYTES = 1 << 32  # of an index or of one file


class Objects(Inventory):
    """Without an index, the objects are taken for a closed store that another tool uploaded."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.location = bucket, bucket.url
        self.items, self.restores = {}, 0
        self.keys: dict[str, str] = {}
        self.store_id: str | None = None
        self._index = self._fetch_index()
        self.is_checked = bool(self._index)
        if self._index:
            self._take_index()
        else:
            self._take_listing()

    def _fetch_index(self) -> bytes:
        try:
            return self.bucket.get(_INDEX, _MOST_BYTES)
        except FileNotFoundError:
            return b""

    def _take_index(self) -> None:
        try:
            index = json.loads(self._index)
            if index["format"] > _FORMAT:
                raise SchemaError(f"{self.location} was written by a newer mmreplay; upgrade this one")
            self.store_id, self.restores = str(index["store"]), int(index["restores"])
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
            self.store_id, self.restores = str(content["id"]), int(content.get("restores", 0))
        except (LookupError, RecursionError, TypeError, ValueError):
            raise NotAStoreError(
                f"{self.location} is not a store: mmreplay did not write its {METADATA}"
            ) from None
        for key, (size, tag) in listing.items():
            top = key[: key.find("/") + 1]
            if NAME.fullmatch(key) and (top in folders or not top[:1].isdigit()):
                name = folders.get(top, top) + key[len(top) :]
                self.items[name], self.keys[name] = Item(size, _plain(tag) or digest(key.encode())), key

    @classmethod
    def to_read(cls, url: str, checkpoint: str | None = None) -> "Objects":
        """A store, or one of its checkpoints, which the address may name too."""
        if checkpoint is None and (found := re.fullmatch(rf"(.+)/{CHECKPOINTS}([^/]+)/?", url)):
            url, checkpoint = found[1], found[2]
        objects = cls(Bucket(url))
        if not objects.items:
            cause = "its first sync has not finished" if objects._index else f"it has no {METADATA}"
            raise NotAStoreError(f"{objects.location} is not a store: {cause}")
        if checkpoint is not None:
            objects._narrow_to(checkpoint)
        return objects

    def _narrow_to(self, checkpoint: str) -> None:
        if checkpoint not in (names := self.checkpoints()):
            raise NotAStoreError(
                f"{self.location} has no checkpoint {checkpoint!r}; it has {names or 'none'}"
            )
        self.items, self.restores = self.part(checkpoint), 0
        self.keys = {name: self.keys[prefix_of(checkpoint) + name] for name in self.items}
        self.location += f"/{CHECKPOINTS}{checkpoint}"

    def read(self, name: str) -> bytes:
        item = self.items[name]
        if (data := self._checked(self.keys[name], item)) is not None:
            return data
        now = Objects(self.bucket)  # a sync may have moved it
        for other, candidate in now.items.items():
            if candidate.digest == item.digest and (data := now._checked(now.keys[other], item)) is not None:
                return data
        if now._index != self._index or (not self.is_checked and self.keys[name] in now.keys.values()):
            raise OSError(errno.ESTALE, "it has been replaced meanwhile; open it again", self.location)
        raise CorruptError(f"{self.bucket.url}/{self.keys[name]} is missing or damaged")

    def _checked(self, key: str, item: Item) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            data = self.bucket.get(key, item.size)
            if digest(data) == item.digest:
                return data
            # An ETag need not be a checksum, but it changes when the object does.
            if (
                not self.is_checked
                and len(data) == item.size
                and _plain(self.bucket.tag(key)) in ("", item.digest)
            ):
                return data
        return None

    # Writing

    def receive(self, origin: Inventory, store_id: str, force: bool, tally: Tally) -> None:
        listing = self.bucket.list()
        items = origin.items if origin.is_checked else _with_digests(origin)
        if self.store_id is None:
            if listing:
                raise StoreExistsError(f"{self.location} is neither empty nor a store")
            self._publish(store_id, 0, {}, {})  # from here on, what lies about is known to be ours
        present, in_use = self._contents(listing, force), set(self.keys.values())
        keys = {name: name for name in items}
        for name in in_use & items.keys():
            if present.get(name) != items[name].digest:
                keys[name] = f"{JOURNAL}/staged/{items[name].digest}"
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
        self._publish(store_id, origin.restores, items, keys)
        self._tidy(store_id, origin.restores, items, keys, [*listing, *wanted])

    def _contents(self, listing: dict[str, tuple[int, str]], force: bool) -> dict[str, str]:
        """Each object's digest. The index is believed only where the ETag cannot tell."""
        contents = {key: tag for key, (_, tag) in listing.items()}
        tags_are_digests = contents.get(_INDEX) == digest(self._index)
        for name, key in self.keys.items():
            size, tag = listing.get(key, (-1, ""))
            has_parts = "-" in tag
            if size == self.items[name].size and not force and (has_parts or not tags_are_digests):
                contents[key] = self.items[name].digest
        return contents

    def _tidy(
        self, store_id: str, restores: int, items: dict[str, Item], keys: dict[str, str], objects: list[str]
    ) -> None:
        """Leaves a plain Zarr hierarchy. Objects that are not of a store's kind are somebody else's."""
        each(lambda name: self.bucket.copy(keys[name], name), [name for name in keys if keys[name] != name])
        self._publish(store_id, restores, items, {name: name for name in keys})
        dead = {key for key in objects if key not in keys and (NAME.fullmatch(key) or _STAGED.fullmatch(key))}
        each(self.bucket.delete, sorted(dead))

    def _publish(self, store_id: str, restores: int, items: dict[str, Item], keys: dict[str, str]) -> None:
        files = {name: [keys[name], item.size, item.digest, item.stamp] for name, item in items.items()}
        index = json.dumps(
            {"format": _FORMAT, "store": store_id, "restores": restores, "files": files}
        ).encode()
        if index == self._index:
            return
        if (
            self._fetch_index() != self._index
        ):  # no lock, but a job that was thought dead may still be sending
            raise LockedError(f"another sync has written to {self.location} meanwhile; run one at a time")
        self.bucket.put(_INDEX, index)
        self._index = index


def _plain(tag: str) -> str:
    """An ETag that is safe as a file's name."""
    return re.sub(r"[^\w-]", "", tag)


def _with_digests(origin: Inventory) -> dict[str, Item]:
    """An index needs true checksums, which only the contents give."""
    items = dict(origin.items)
    each(lambda name: items.update({name: Item(items[name].size, digest(origin.read(name)))}), origin.items)
    return items
