"""The objects under one S3 prefix. Credentials and the endpoint come from the usual AWS settings."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from mmreplay.errors import NotAStoreError, SchemaError
from mmreplay.mirrors.inventory import Changed
from mmreplay.system.optional import require

SCHEME = "s3://"
_LOST_A_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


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

    # Each write names the ETag that it expects to find, or None for no object, and returns the new one.

    def put(self, key: str, data: bytes, tag: str | None) -> str:
        return self._write("put_object", key, tag, Body=data)["ETag"].strip('"')

    def copy(self, source: str, source_tag: str, key: str, tag: str | None) -> str:
        origin = {"CopySource": self._address(source), "CopySourceIfMatch": f'"{source_tag}"'}
        return self._write("copy_object", key, tag, **origin)["CopyObjectResult"]["ETag"].strip('"')

    def delete(self, key: str, tag: str) -> None:
        with contextlib.suppress(Changed):  # then it is gone, or is another object now
            self._write("delete_object", key, tag)

    def _write(self, method: str, key: str, tag: str | None, **arguments: Any) -> Any:
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": f'"{tag}"'}
        with self._asking(key) as client:
            try:
                return client.call_s3(method, **self._address(key), **condition, **arguments)
            except OSError as error:
                if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") not in _LOST_A_RACE:
                    raise
        raise Changed(f"another sync has written to {self.url} meanwhile")

    def _address(self, key: str) -> dict[str, str]:
        bucket, _, folder = f"{self._prefix}/".partition("/")
        return {"Bucket": bucket, "Key": folder + key}
