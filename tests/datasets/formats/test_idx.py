import gzip

import numpy as np
import pytest

from asyncloader.datasets import IDXDataset
from asyncloader.errors import DataError, MissingFileError
from tests.datasets.support import idx_bytes, read_all

GOOD = idx_bytes(np.arange(6, dtype="u1").reshape(3, 2))


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize(("name", "pack"), [("a.gz", bytes), ("a.idx", gzip.compress)])
def test_every_type_is_read_whatever_the_name_says(tmp_path, dtype, name, pack):
    array = (np.arange(24).reshape(4, 3, 2) * 5).astype(dtype)
    (tmp_path / name).write_bytes(pack(idx_bytes(array)))
    dataset = IDXDataset(tmp_path / name)
    assert dataset.schema.dtype == array.dtype
    assert read_all(dataset) == array.tolist()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty|inside its IDX header"),
        (GOOD[:7], "inside its IDX header"),
        (GOOD[:-1], "needs 6 bytes, but only 5"),
        (GOOD + b"\0", "goes on after"),
        (b"\0\0\x08\x03" + b"\x01" * 4 + b"\0\xff\xff\xff" + b"\0\0\1\0", "header is wrong"),
        (b"\0\0\x08\x04" + bytes(4) + b"\xff" * 12, "is impossible"),
        (b"\0\0\x08\x00\x01", "0 axes"),
        (b"\0\0\x0a\x01\0\0\0\0", "not an IDX file"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x93NUMPY\x01\x00", "NpyDataset"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, pack, content, words):
    (tmp_path / "bad").write_bytes(pack(content))
    with pytest.raises(DataError, match=f"/bad'.*({words})"):
        IDXDataset(tmp_path / "bad")


def test_a_cut_or_damaged_gzip_file_is_refused(tmp_path):
    packed = gzip.compress(GOOD)
    damaged = packed[:-8] + bytes(4) + packed[-4:]
    for content in (damaged, *(packed[:cut] for cut in range(2, len(packed)))):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(DataError, match="truncated or damaged gzip"):
            IDXDataset(tmp_path / "bad")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(MissingFileError, match="nothing"):
        IDXDataset(tmp_path / "nothing")


def test_public_files_hold_their_known_values(public_data):
    assert read_all(IDXDataset(public_data / "idx2numpy/correct.idx")) == [10, 11, 12]
    images = IDXDataset(public_data / "mnist/t10k-images-idx3-ubyte.gz").get_batch(range(10_000))
    assert (images.shape, images.sum()) == ((10_000, 28, 28), 264_923_200)
