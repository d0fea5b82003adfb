import builtins
import gzip
import struct
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from asyncloader import LoaderError, datasets
from tests.datasets.formats import tar_files
from tests.datasets.support import idx_bytes, open_under

ROWS = np.arange(12, dtype=np.uint8).reshape(3, 4)


def through(save):
    """NumPy adds an extension to a name, but not to a file."""

    def write(path):
        with path.open("wb") as file:
            save(file)

    return write


def holding(content):
    return lambda path: path.write_bytes(content)


def hdf5(path, keys=("x",), **options):
    with h5py.File(path, "w", **options) as file:
        for key in keys:
            file[key] = ROWS


def image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (5, 4)).save(path, "PNG")


def shard(path, codec="plain"):
    path.parent.mkdir(parents=True, exist_ok=True)
    return tar_files.write(path, tar_files.pairs(range(3)), codec)


def parquet(path):
    pq.write_table(pa.table({"a": [1, 2, 3]}), path)


def mnist(folder, labels, part="train"):
    folder.mkdir(parents=True, exist_ok=True)
    images = np.zeros((len(labels), 28, 28), np.uint8)
    (folder / f"{part}-images-idx3-ubyte").write_bytes(idx_bytes(images))
    (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(np.array(labels, np.uint8)))


def opened(path, **options):
    dataset = datasets.open(path, **options)
    return type(dataset).__name__, len(dataset)


FILES = {
    "npy": ("NpyDataset", through(lambda file: np.save(file, ROWS))),
    "npz": ("NpyDataset", through(lambda file: np.savez_compressed(file, x=ROWS))),
    "idx": ("IDXDataset", holding(idx_bytes(ROWS))),
    "idx.gz": ("IDXDataset", holding(gzip.compress(idx_bytes(ROWS)))),
    "hdf5": ("HDF5Dataset", hdf5),
    "hdf5 after a user block": ("HDF5Dataset", lambda path: hdf5(path, userblock_size=512)),
    "calibration": ("CalibrationDataset", lambda p: hdf5(p, [f"value/{n}/0" for n in range(3)])),
    "tar": ("TarDataset", shard),
    "tar.bz2": ("TarDataset", lambda path: shard(path, "bzip2")),
    "parquet": ("ParquetDataset", parquet),
}


@pytest.mark.parametrize("name", ["data", "data.csv"])
@pytest.mark.parametrize("kind", FILES)
def test_content_decides_whatever_the_name(tmp_path, kind, name):
    expected, write = FILES[kind]
    write(tmp_path / name)
    assert opened(tmp_path / name) == opened(tmp_path) == (expected, 3)
    assert open_under(tmp_path) == 0


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.CSV", b"PAR1,b\n1,2\n3,4\n", "CSVDataset"),
        ("a.tsv", b"a\tb\n1\t2\n3\t4\n", "CSVDataset"),
        ("a.ndjson", b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}', "JSONLDataset"),
        ("a.json", b'{"a": 1, "b": 2}\r\n{"a": 3, "b": 4}\r\n', "JSONLDataset"),
    ],
)
def test_text_tables_are_told_apart(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert opened(tmp_path / name) == (expected, 2)
    assert datasets.open(tmp_path / name)[1]["b"] == 4


def test_token_files_need_a_window(tmp_path):
    ids = np.arange(9, dtype="<i4")
    llmc = struct.pack("<3i", 20240801, 7, 9).ljust(1024, b"\0")
    for name, header in [("llmc", llmc), ("mila", struct.pack("<Q", 9))]:
        (tmp_path / name).write_bytes(header + ids.tobytes())
        assert opened(tmp_path / name, seq_len=4) == ("TokenDataset", 2)
        with pytest.raises(TypeError, match=r"read by TokenDataset: missing .*seq_len"):
            datasets.open(tmp_path / name)
    np.save(tmp_path / "ids.npy", ids)
    ids.tofile(tmp_path / "raw")
    assert opened(tmp_path / "ids.npy", seq_len=4) == ("TokenDataset", 2)
    assert opened(tmp_path / "raw", seq_len=4, stored_dtype="int32") == ("TokenDataset", 2)


def test_globs_braces_lists_and_folders_name_many_files(tmp_path):
    paths = [shard(tmp_path / "deep" / f"{n}.tar") for n in (1, 2)]
    for name in ["README.md", "_SUCCESS", ".hidden.csv", "info.json"]:
        (tmp_path / name).write_text('{"samples": 6}\n' * name.endswith("json"))
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    for path in [
        tmp_path / "deep/*.tar",
        tmp_path / "deep/{1..2}.tar",
        paths,
        iter(paths),
        tmp_path,
    ]:
        assert opened(path) == ("TarDataset", 6)


def test_options_reach_the_dataset_and_wrong_ones_name_it(tmp_path):
    path = shard(tmp_path / "a.tar")
    assert datasets.open(path, fields="cls").fields == ("cls",)
    with pytest.raises(TypeError, match=r"read by TarDataset: .*'columns'.*\['fields'"):
        datasets.open(path, columns=["a"])


def test_a_folder_of_classes_is_an_image_folder(tmp_path):
    for name in ["test tube/a.png", "test tube/b", "train/c.PNG"]:
        image(tmp_path / name)
    dataset = datasets.open(tmp_path, size=(2, 2))
    assert (dataset.classes, len(dataset)) == (("test tube", "train"), 3)
    assert dataset[0][0].shape == (3, 2, 2)
    with pytest.raises(ValueError, match="is an image"):
        datasets.open(tmp_path / "train/c.PNG")


def test_mnist_and_fashion_mnist_are_told_by_labels_or_folder(tmp_path):
    mnist(tmp_path / "a", [9, 0, 0, 3, 0, 2, 7, 2, 5, 5])
    mnist(tmp_path / "b" / "FashionMNIST" / "raw", [1, 2])
    mnist(tmp_path / "c", [1, 2, 3])
    mnist(tmp_path / "c", [1], "t10k")
    assert opened(tmp_path / "a") == ("FashionMNIST", 10)
    assert opened(tmp_path / "b") == ("FashionMNIST", 2)
    assert opened(tmp_path / "c") == ("MNIST", 3)
    assert opened(tmp_path / "c", train=False) == ("MNIST", 1)
    mnist(tmp_path / "b" / "MNIST" / "raw", [1])
    with pytest.raises(ValueError, match="several kinds of data: MNIST; FashionMNIST"):
        datasets.open(tmp_path / "b")


def test_cifar_is_found_packed_or_not(tmp_path):
    members = [(f"cifar-100-binary/{name}.bin", bytes(2 * 3074)) for name in ("train", "test")]
    archive = tar_files.write(tmp_path / "cifar-100-binary.tar.gz", members, "gzip")
    for path in (archive, tmp_path, tmp_path / "cifar-100-binary"):
        assert opened(path) == ("CIFAR100", 2)


def test_several_kinds_are_listed(tmp_path):
    shard(tmp_path / "0.tar")
    parquet(tmp_path / "0.parquet")
    for path in (tmp_path, tmp_path / "0.*"):
        with pytest.raises(ValueError, match=r"1 Parquet file such as .*; 1 tar file such as"):
            datasets.open(path)


@pytest.mark.parametrize(
    ("write", "names"),
    [
        (shard, ["train-00.tar", "validation-00.tar"]),
        (shard, ["Training/0.tar", "test/0.tar"]),
        (image, ["train/cat/0.png", "val/cat/0.png"]),
    ],
)
def test_a_folder_of_splits_is_not_joined(tmp_path, write, names):
    for name in names:
        write(tmp_path / name)
    with pytest.raises(ValueError, match="several splits"):
        datasets.open(tmp_path)


def test_datasets_of_one_file_refuse_more(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(idx_bytes(ROWS))
    with pytest.raises(ValueError, match="IDXDataset reads one file, and there are 2"):
        datasets.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "seen"),
    [
        ("a.pkl", b"\x80\x04K\x01.", "a pickle, which is never loaded"),
        ("a.txt", b"Some prose.", "starts with b'Some pro'.*open knows"),
        ("a.tar", b"version https://git-lfs.github.com/spec/v1", "not a tar file.*git lfs pull"),
        ("a.tgz", b"\x1f\x8b\x08\0", "cut short"),
        ("a.npy", b"", "is empty"),
    ],
)
def test_a_file_that_fits_nothing_is_described(tmp_path, name, content, seen):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LoaderError, match=seen):
        datasets.open(tmp_path / name)


def test_a_damaged_file_in_a_folder_is_not_left_out(tmp_path):
    shard(tmp_path / "0.tar")
    (tmp_path / "1.tar").touch()
    with pytest.raises(ValueError, match=r"1\.tar' is empty"):
        datasets.open(tmp_path)


def test_a_folder_that_fits_nothing_is_described(tmp_path):
    (tmp_path / "a.mid").write_bytes(b"MThd")
    with pytest.raises(FileNotFoundError, match=r"1 with the extension '\.mid'"):
        datasets.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        datasets.open(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mnist", ("MNIST", 10_000)),
        ("mnist/t10k-labels-idx1-ubyte.gz", ("IDXDataset", 10_000)),
        ("webdataset/sample.tgz", ("TarDataset", 90)),
        ("npyio/data_int8_2x3_corder.npy", ("NpyDataset", 2)),
        ("parquet-testing/binary.parquet", ("ParquetDataset", 12)),
    ],
)
def test_public_files_find_their_datasets(public_data, name, expected):
    assert opened(public_data / name) == expected


def test_the_built_in_open_is_not_shadowed():
    scope = {}
    exec("from asyncloader.datasets import *", scope)
    assert "open" not in scope
    shadowed = {
        name
        for name, module in sys.modules.items()
        if name.startswith("asyncloader") and vars(module).get("open", open) is not builtins.open
    }
    assert shadowed == {"asyncloader.datasets", "asyncloader.datasets._open.choose"}
