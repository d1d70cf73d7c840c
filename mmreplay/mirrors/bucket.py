"""The objects under one S3 prefix. Credentials and the endpoint come from the usual AWS settings."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from mmreplay.errors import NotAStoreError, SchemaError
from mmreplay.optional import require

SCHEME = "s3://"


def _connect() -> Any:
    return require("s3fs", "s3").S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._prefix = self.url.removeprefix(SCHEME)
        if not url.startswith(SCHEME) or {"", ".", ".."} & set(self._prefix.split("/")) or "?" in url:
            raise SchemaError(f"{url} is neither a folder nor an address of the form {SCHEME}bucket/prefix")
        self._client: tuple[int, Any] = 0, None

    @contextlib.contextmanager
    def _asking(self, key: str) -> Iterator[Any]:
        if self._client[0] != os.getpid():  # a client's connections and thread do not survive a fork
            self._client = os.getpid(), _connect()
        try:
            yield self._client[1]
        except Exception as error:  # botocore's own errors are no OSError, and none names the object
            code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
            code = errno.ENOENT if isinstance(error, FileNotFoundError) else code
            raise OSError(code, str(error) or type(error).__name__, f"{self.url}/{key}") from error

    def list(self) -> dict[str, tuple[int, str]]:
        """Each object's size and ETag. That is the MD5 of its content, unless it has parts or uses KMS."""
        try:
            with self._asking("") as client:
                found = client.find(f"{self._prefix}/", detail=True)
        except FileNotFoundError:
            raise NotAStoreError(f"the bucket of {self.url} does not exist") from None
        return {
            name.removeprefix(f"{self._prefix}/"): (entry["size"], entry.get("ETag", "").strip('"'))
            for name, entry in found.items()
            if name.startswith(f"{self._prefix}/") and not name.endswith("/")
        }

    def tag(self, key: str) -> str:
        with self._asking(key) as client:
            return client.info(f"{self._prefix}/{key}").get("ETag", "").strip('"')

    def get(self, key: str, most: int) -> bytes:
        """At most one byte more than `most`, whatever the object's size."""
        with self._asking(key) as client:
            return client.cat_file(f"{self._prefix}/{key}", start=0, end=most + 1)

    def put(self, key: str, data: bytes) -> None:
        with self._asking(key) as client:
            client.pipe_file(f"{self._prefix}/{key}", data)

    def copy(self, source: str, key: str) -> None:
        with self._asking(key) as client:
            bucket, _, folder = f"{self._prefix}/".partition("/")
            # s3fs's own copy first asks for the object's size, to split those above 5 GB.
            client.call_s3(
                "copy_object",
                Bucket=bucket,
                Key=folder + key,
                CopySource={"Bucket": bucket, "Key": folder + source},
            )

    def delete(self, key: str) -> None:
        with self._asking(key) as client:
            client.rm_file(f"{self._prefix}/{key}")
