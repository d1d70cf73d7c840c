"""What the readers of Arrow and Parquet files share."""

from typing import Any

from mmreplay.system.optional import require


def parquet_file(source: Any, buffer_bytes: int = 1 << 20) -> Any:
    """It reads a column in pieces of that size rather than whole, and tests the pages' checksums."""
    return require("pyarrow.parquet", "arrow").ParquetFile(
        source, buffer_size=buffer_bytes, pre_buffer=False, page_checksum_verification=True
    )


def is_list(kind: Any) -> bool:
    types = require("pyarrow", "arrow").types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_number(kind: Any) -> bool:
    types = require("pyarrow", "arrow").types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))
