"""Bytes, Hugging Face's pairs and paths, which all the decoding transforms take."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.errors import DataError, MissingFileError, OptionError
from asyncloader.transforms import DecodeImage
from tests.codecs.support import RED, encoded, flat, write

PNG, SHAPE = encoded(flat(), "PNG"), (3, 16, 24)


@pytest.fixture
def root(tmp_path):
    return write(tmp_path, ["photos/a/1.png", "photos2/2.png"]) / "photos"


def test_a_hugging_face_column_becomes_images(root):
    pairs = [{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": "a/1.png"}]
    pq.write_table(pa.table({"image": pairs, "label": [4, 5]}), root / "table.parquet")
    step = pickle.loads(pickle.dumps(DecodeImage(field="image", root=root)))
    with al.DataLoader(al.datasets.open(root / "table.parquet"), 2, transform=step) as loader:
        (batch,) = loader
    assert batch["image"][:, :, 0, 0].tolist() == [list(RED)] * 2
    assert batch["label"].tolist() == [4, 5]


def test_the_bytes_of_a_pair_can_be_named_alone():
    image = DecodeImage(field="image/bytes")({"image": {"path": "x", "bytes": PNG}})["image"]
    assert (image["path"], image["bytes"].shape) == ("x", SHAPE)


def test_each_pair_in_a_list_is_decoded():
    sample = {"views": [{"path": None, "bytes": PNG}] * 2, "label": 1}
    assert [view.shape for view in DecodeImage(field="views")(sample)["views"]] == [SHAPE] * 2


def test_a_path_may_be_written_in_any_way_that_stays_below_the_root(root):
    (root / "link.png").symlink_to("../photos2/2.png")
    for path in ["a/1.png", "./b/../a/1.png", root / "a/1.png", "link.png"]:
        assert DecodeImage(root=root)((path, 0))[0].shape == SHAPE


def test_a_path_that_leaves_the_root_is_refused(root):
    for path in ["../photos2/2.png", "a/../../photos2/2.png", f"{root}2/2.png"]:
        with pytest.raises(DataError, match=r"2\.png.*does not lie below the root"):
            DecodeImage(root=root)((path, 0))


def test_what_is_missing_or_damaged_is_named(root):
    write(root, {"cut.png": PNG[:40]})
    with pytest.raises(DataError, match=r"field 0 \('cut\.png'\): it is truncated"):
        DecodeImage(root=root)(("cut.png", 0))
    with pytest.raises(MissingFileError, match=r"photos/no\.png"):
        DecodeImage(root=root)(("no.png", 0))
    with pytest.raises(DataError, match='field "image": it is None'):
        DecodeImage(field="image")({"image": {"bytes": None, "path": None}})
    with pytest.raises(MissingFileError, match="no folder"):
        DecodeImage(root=root / "no")
    with pytest.raises(OptionError, match="must be a local folder"):
        DecodeImage(root="s3://bucket/photos")
    with pytest.raises(TypeError, match="give root="):
        DecodeImage(field="image")({"image": {"bytes": None, "path": "a/1.png"}})


def test_bad_bytes_are_named_by_the_path_beside_them():
    with pytest.raises(DataError, match=r"""field "image" \('cat\.png'\): """):
        DecodeImage(field="image")({"image": {"bytes": PNG[:30], "path": "cat.png"}})
