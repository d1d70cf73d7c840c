"""Reading a store in S3: its journals go to a temporary folder, and chunk files come when needed."""

import tempfile

from mmreplay.errors import CorruptError
from mmreplay.kernels.mapping import Mapping
from mmreplay.mirrors.inventory import chunk_name, least_file_bytes
from mmreplay.mirrors.s3.objects import Objects
from mmreplay.storage.format.manifest import JOURNAL, SHARED_JOURNALS
from mmreplay.system.temporary import Folder


class Cache:
    """A fetched file is mapped and unlinked at once. So the maps are the cache, and a kill frees it."""

    def __init__(self, url: str, checkpoint: str | None, most_bytes: int) -> None:
        self._objects = objects = Objects.to_read(url, checkpoint)
        self.url, self.checkpoints, self.most_bytes = objects.location, objects.checkpoints, most_bytes
        self.sizes = {name: item.size for name, item in objects.parts[None].items()}
        self._folder = Folder()
        self.root = self._folder.path
        manifest, _ = objects.outline(self.root)
        for name in SHARED_JOURNALS:
            objects.fetch(f"0/{JOURNAL}/{name}", manifest.journal(name).path)
        self._columns = manifest.layout.columns

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]:
        """A chunk's file, and whether it is sealed."""
        column = self._columns[number]
        name = chunk_name(partition, column, chunk)
        if name not in self.sizes:
            raise CorruptError(f"{self.url}/{name} is missing")
        data = self._objects.read(name)
        if len(data) < least_file_bytes(column):
            raise CorruptError(f"{self.url}/{name} is cut short")
        with tempfile.NamedTemporaryFile(dir=self.root) as file:
            file.write(data)
            file.flush()
            return Mapping(file.name), column.is_compressed

    def close(self) -> None:
        self._folder.remove()
