"""Reading a store in S3: its journals go to a temporary folder, and chunk files come when needed."""

import re
import tempfile

from mmreplay.errors import CorruptError, NotAStoreError
from mmreplay.mirrors.bucket import Bucket
from mmreplay.mirrors.inventory import CHECKPOINTS, prefix_of
from mmreplay.mirrors.objects import Objects
from mmreplay.storage import shards
from mmreplay.storage.manifest import SHARED_JOURNALS
from mmreplay.storage.mapping import Mapping
from mmreplay.temporary import Folder


class Cache:
    """A fetched file is mapped and unlinked at once. So the maps are the cache, and a kill frees it."""

    def __init__(self, url: str, checkpoint: str | None, most_bytes: int) -> None:
        if checkpoint is None and (found := re.fullmatch(rf"(.+)/{CHECKPOINTS}([^/]+)/?", url)):
            url, checkpoint = found[1], found[2]
        self.most_bytes, self._prefix = most_bytes, prefix_of(checkpoint)
        self._objects = objects = Objects(Bucket(url)).require_store()
        if checkpoint is not None and checkpoint not in objects.checkpoints():
            raise NotAStoreError(
                f"{url} has no checkpoint {checkpoint!r}; it has {objects.checkpoints() or 'none'}"
            )
        self.url = f"{objects.location}/{self._prefix}".rstrip("/")
        self.checkpoints = [] if checkpoint else objects.checkpoints()
        self.sizes = {name: item.size for name, item in objects.part(checkpoint).items()}
        self._folder = Folder()
        self.root = self._folder.path
        self._columns = objects.outline(self.root, checkpoint, SHARED_JOURNALS).layout.columns

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]:
        """A chunk's file, and whether it is sealed."""
        column = self._columns[number]
        name = f"{partition}/{column.name}/{column.key(chunk)}"
        if name not in self.sizes:
            raise CorruptError(f"{self.url}/{name} is missing")
        data = self._objects.read(self._prefix + name)
        if len(data) < (shards.index_bytes(column) if column.is_compressed else column.file_bytes):
            raise CorruptError(f"{self.url}/{name} is cut short")
        with tempfile.NamedTemporaryFile(dir=self.root) as file:
            file.write(data)
            file.flush()
            return Mapping(file.name), column.is_compressed

    def close(self) -> None:
        self._folder.remove()
