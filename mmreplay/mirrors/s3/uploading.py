"""Makes a store in S3 hold what an inventory lists, even while another sync tries the same.

Writing the index is the commit, and succeeds only if the index is still the one that the sync read. Before
that, a sync only adds objects: a file whose name is taken waits in `journal/staged`. After it, the sync
replaces and deletes just those objects that its index lists as retired, which no other sync will then use.
"""

from dataclasses import replace

from mmreplay.errors import StoreExistsError
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import NAME, Changed, Inventory
from mmreplay.mirrors.s3.index import INDEX, STAGED, Index
from mmreplay.mirrors.s3.objects import Objects
from mmreplay.mirrors.transfer import Tally, each
from mmreplay.storage.format.manifest import JOURNAL, METADATA


class Upload:
    def __init__(self, mirror: Objects, origin: Inventory, history: History, force: bool) -> None:
        self._mirror, self._bucket, self._origin = mirror, mirror.bucket, origin
        self._index, self._items = mirror.index or Index(), origin.items
        self._retired = self._index.retired  # by syncs that have not finished, and may still be running
        self._new = Index(origin.standing()[0].store_id, origin.restores, origin.items, history=history)
        listing = self._bucket.list()
        self._tags = {key: tag for key, (_, tag) in listing.items()}  # as this sync last knew them
        if Index.fetch(self._bucket) != mirror.index:
            raise self._overtaken()
        self._contents = self._digests(listing, force)

    def _digests(self, listing: dict[str, tuple[int, str]], force: bool) -> dict[str, str]:
        """By key: the object's ETag or, where that is no MD5, the digest that the index has for it."""
        contents = dict(self._tags)
        tags_are_digests = contents.pop(INDEX, None) == self._index.digest
        for name, key in self._mirror.keys.items():
            size, tag = listing.get(key, (-1, ""))
            has_parts = "-" in tag
            if size == self._mirror.items[name].size and not force and (has_parts or not tags_are_digests):
                contents[key] = self._mirror.items[name].digest
        return contents

    def run(self, tally: Tally) -> None:
        if self._mirror.store_id is None:
            if self._tags:
                raise StoreExistsError(f"{self._mirror.location} is neither empty nor a store")
            # From here on, what lies about is known to be ours.
            self._publish(Index(self._new.store_id, history=History(was_received=True)))
        keys = {name: self._first_key(name) for name in self._items}
        self._send({k: n for n, k in keys.items() if self._contents.get(k) != self._items[n].digest}, tally)
        # This leaves a plain Zarr hierarchy, but for a file that an overtaken sync may yet delete there.
        final = {name: key if self._is_retired(name) else name for name, key in keys.items()}
        moved = sorted(name for name in keys if keys[name] != final[name])
        # Objects that are not of a store's kind are somebody else's.
        dead = sorted(filter(NAME.fullmatch, self._contents.keys() - final.values()))
        retired = {(key, self._contents[key]) for key in (*moved, *dead) if key in self._contents}
        self._publish(replace(self._new, keys=keys, retired=self._retired | retired))
        each(lambda name: self._copy(keys[name], name), moved)
        each(self._delete, dead)
        self._publish(replace(self._new, keys=final))
        staged = sorted(filter(STAGED.fullmatch, self._contents.keys() - final.values()))
        each(lambda key: self._bucket.delete(key, self._tags[key]), staged)  # no later index lists them

    def _is_retired(self, name: str) -> bool:
        return (name, self._items[name].digest) in self._retired

    def _first_key(self, name: str) -> str:
        """Where a file is at the commit."""
        content, old_key = self._items[name].digest, self._mirror.keys.get(name)
        is_free = name not in self._contents and old_key != name
        if not self._is_retired(name) and (is_free or self._contents.get(name) == content):
            return name
        if old_key and STAGED.fullmatch(old_key) and self._contents.get(old_key) == content:
            return old_key
        # The number keeps these apart from the staged objects that an earlier commit is still deleting.
        return f"{JOURNAL}/staged/{content}-{self._index.serial}"

    def _send(self, wanted: dict[str, str], tally: Tally) -> None:
        """Each content is sent once, and copied within the bucket to its other keys."""
        holders = {content: key for key, content in self._contents.items() if key not in wanted}
        sent = {}
        for key, name in sorted(wanted.items(), key=lambda pair: pair[0] == METADATA):
            if holders.setdefault(self._items[name].digest, key) == key:
                sent[key] = name
        tally.expect(self._origin.size(sent.values()))

        def send(key: str) -> None:
            name = wanted[key]
            if key in sent:
                self._tags[key] = self._bucket.put(key, self._origin.read(name), self._tags.get(key))
                tally.count(self._items[name].size)
            else:
                self._copy(holders[self._items[name].digest], key)
            self._contents[key] = self._items[name].digest

        each(send, sorted(sent.keys() - {METADATA}))
        each(send, sorted(wanted.keys() - sent.keys() - {METADATA}))
        each(send, wanted.keys() & {METADATA})  # so that other tools see no store before it is whole

    def _copy(self, source: str, key: str) -> None:
        self._check_lead()
        self._tags[key] = self._bucket.copy(source, self._tags[source], key, self._tags.get(key))

    def _delete(self, key: str) -> None:
        self._check_lead()
        self._bucket.delete(key, self._tags[key])

    def _check_lead(self) -> None:
        """Stops a sync that others have overtaken, even where a server ignores the conditions of a copy."""
        if INDEX in self._tags and self._bucket.tag(INDEX) != self._tags[INDEX]:
            raise self._overtaken()

    def _overtaken(self) -> Changed:
        return Changed(f"another sync has written to {self._mirror.location} meanwhile")

    def _publish(self, index: Index) -> None:
        if replace(index, serial=self._index.serial) != self._index or [*index.items] != [*self._index.items]:
            index = replace(index, serial=self._index.serial + 1)
            self._tags[INDEX] = self._bucket.put(INDEX, index.encode(), self._tags.get(INDEX))
            self._index = index
