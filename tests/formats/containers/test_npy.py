"""The streaming reader gives what numpy gives, and refuses what is damaged."""

import gzip
import io
import zipfile

import numpy as np
import pytest

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import npy


def encoded(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def declaring(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue() + bytes(64)


@pytest.fixture(params=["gzip", "gzip without ISA-L", "gzip in members", "zip", "deflated zip"])
def read(request, tmp_path, monkeypatch):
    if "without" in request.param:
        monkeypatch.setattr(npy, "gzip", gzip)

    def in_two_reads(array):
        return np.concatenate([array.take(1), array.take(array.rows - 1)])

    def read(data):
        file = tmp_path / "data"
        if "gzip" in request.param:
            parts = [data[:20], b"", data[20:]] if "members" in request.param else [data]
            file.write_bytes(b"".join(map(gzip.compress, parts)))
            with npy.in_gzip(file) as array:
                return in_two_reads(array)
        method = zipfile.ZIP_DEFLATED if "deflated" in request.param else zipfile.ZIP_STORED
        with zipfile.ZipFile(file, "w", method) as archive:
            archive.writestr("x.npy", data)
        with npy.in_zip(file) as arrays:
            return in_two_reads(arrays["x"])

    return read


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_rows_equal_numpys(read, version):
    values = np.random.default_rng(0).integers(0, 3, (9_000, 4, 3))
    for array in (values, values.astype(">f4"), np.asfortranarray(values), values[:, 0, 0] > 0):
        np.testing.assert_array_equal(read(encoded(array, version)), array)


@pytest.mark.parametrize(
    "data, cause",
    [
        (declaring((10**12, 4)), "declares"),
        (declaring((2, 10**12)), "declares"),
        (declaring((-2, 4)), "declares"),
        (declaring((5, 4)), "cut short"),
        (declaring((3, 4)), "more data"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header"),
        (declaring((4, 4)).replace(b"}", b"("), "damaged header"),
        (b"not an array at all", "not .npy"),
        (encoded(np.array([{}, {}])), "pickled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_cause(read, data, cause):
    with pytest.raises(DatasetError, match=cause):
        read(data)


def test_a_changed_byte_in_a_zip_member_fails_its_checksum(tmp_path):
    np.savez(file := tmp_path / "x.npz", x=np.zeros(100_000, np.uint8))
    data = bytearray(file.read_bytes())
    data[50_000] = 1
    file.write_bytes(data)
    with npy.in_zip(file) as arrays, pytest.raises(DatasetError, match=r"x in x\.npz is damaged"):
        arrays["x"].take(100_000)
