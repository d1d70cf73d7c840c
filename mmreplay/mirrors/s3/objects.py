"""A store in S3: its files under their own names, and an index that says which of them belong together."""

import contextlib
import errno
import json
import re

from mmreplay.errors import CorruptError, NotAStoreError
from mmreplay.mirrors.inventory import CHECKPOINTS, NAME, Inventory, Item, digest, prefix_of
from mmreplay.mirrors.s3.bucket import Bucket
from mmreplay.mirrors.s3.index import Index
from mmreplay.storage.format.manifest import METADATA


class Objects(Inventory):
    """Without an index, the objects are taken for a closed store that another tool uploaded."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket.url)
        self.bucket, self.index = bucket, Index.fetch(bucket)
        self.keys: dict[str, str] = {}
        self.store_id: str | None = None
        self.is_checked = self.index is not None
        if index := self.index:
            self.store_id, self.restores, self.history = index.store_id, index.restores, index.history
            self.items, self.keys = index.items, index.keys
            self.stamps = {item.stamp: item.digest for item in self.items.values() if item.stamp}
        else:
            self._take_listing()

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
            cause = "its first sync has not finished" if objects.index else f"it has no {METADATA}"
            raise NotAStoreError(f"{objects.location} is not a store: {cause}")
        if checkpoint is not None:
            objects._narrow_to(checkpoint)
        return objects

    def _narrow_to(self, checkpoint: str) -> None:
        if checkpoint not in (names := self.checkpoints):
            raise NotAStoreError(
                f"{self.location} has no checkpoint {checkpoint!r}; it has {names or 'none'}"
            )
        self.items, self.restores = self.parts[checkpoint], 0
        del self.parts  # which were cached for the whole store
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
        if now.index != self.index or (not self.is_checked and self.keys[name] in now.keys.values()):
            raise OSError(errno.ESTALE, "it has been replaced meanwhile; open it again", self.location)
        raise CorruptError(f"{self.bucket.url}/{self.keys[name]} is missing or damaged")

    def _checked(self, key: str, item: Item) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            data = self.bucket.get(key, item.size)
            if digest(data) == item.digest:
                return data
            # An ETag need not be a checksum, but it changes when the object does.
            is_plausible = not self.is_checked and len(data) == item.size
            if is_plausible and _plain(self.bucket.tag(key)) in ("", item.digest):
                return data
        return None

    def remember(self, marks: tuple[str, ...]) -> bool:
        return set(marks) <= set(self.history.marks)  # the sync that wrote the index has entered them


def _plain(tag: str) -> str:
    """An ETag that is safe as a file's name."""
    return re.sub(r"[^\w-]", "", tag)
