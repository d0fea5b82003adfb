"""SlidingWindows must give what slicing each file's array gives."""

import itertools
import pickle

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import asyncloader as al
from asyncloader import datasets
from asyncloader.datasets import Field, SlidingWindows
from asyncloader.errors import CollateError, DataError, OptionError, OptionTypeError
from tests.datasets.blocks.blocked import Blocked
from tests.datasets.formats import megatron_files, tar_files

PARTS = np.split(np.arange(60), [17, 19, 20, 45])


def sliced(parts, size, stride=1):
    return [p[n : n + size].tolist() for p in parts for n in range(0, len(p) - size + 1, stride)]


def delivered(dataset, batch_size=7, **options):
    with al.DataLoader(dataset, batch_size, **options) as loader:
        return [window for batch in loader for window in batch.tolist()]


def saved(folder, parts, suffix, write):
    paths = [folder / f"{n}.{suffix}" for n in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        write(path, part)
    return paths


def npy(folder, parts):
    return datasets.NpyDataset(saved(folder, parts, "npy", np.save))


def hdf5(folder, parts):
    def write(path, part):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=part, chunks=(min(4, len(part)),), compression="gzip")

    return datasets.HDF5Dataset(saved(folder, parts, "h5", write), "x")


def parquet(folder, parts):
    def write(path, part):
        pq.write_table(pa.table({"x": part}), path, row_group_size=5)

    return datasets.ParquetDataset(saved(folder, parts, "parquet", write))


def csv(folder, parts):
    def write(path, part):
        np.savetxt(path, part, "%d", header="x", comments="")

    return datasets.CSVDataset(saved(folder, parts, "csv.gz", write))


def tar(folder, parts):
    def write(path, part):
        tar_files.write(path, [(f"{n}.x", b"%d" % n) for n in part])

    return datasets.TarDataset(saved(folder, parts, "tar", write)).map(lambda row: int(row["x"]))


class Raw(datasets.RowDataset):
    def __init__(self, folder, parts):
        self.files = datasets.open_files(saved(folder, parts, "raw", lambda p, a: a.tofile(p)))
        self.ends = np.cumsum([file.size // 8 for file in self.files])
        super().__init__(int(self.ends[-1]), Field((), "int64"), files=self.files)

    def read_rows(self, indices, out):
        out[:] = np.concatenate([np.fromfile(file.path, "int64") for file in self.files])[indices]

    def locate(self, index):
        return f"row {index} of {self.files[self.ends.searchsorted(index, 'right')].path}"


class Items:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class AsyncItems(Items):
    async def __getitem__(self, index):
        return self.rows[index]


class Batches(Items):
    """It reuses its buffer, as the loader allows."""

    def get_batch(self, indices):
        self.buffer = getattr(self, "buffer", np.empty(1000, "int64"))
        return np.take(self.rows, indices, out=self.buffer[: len(indices)])


def joined(kind, join=datasets.Concat):
    return lambda folder, parts: join([kind(part) for part in parts])


SOURCES = {make.__name__: make for make in (npy, hdf5, parquet, csv, tar, Raw)}
SOURCES |= {kind.__name__: joined(kind) for kind in (np.array, Items, AsyncItems, Batches)}
SOURCES["torch"] = joined(torch.tensor, torch.utils.data.ConcatDataset)


@pytest.mark.parametrize("source", SOURCES)
def test_windows_equal_slices_of_each_file(tmp_path, source):
    rows = SOURCES[source](tmp_path, PARTS)
    for size, stride in [(1, 1), (2, 1), (3, 2), (4, 9), (17, 3), (25, 100)]:
        windows = SlidingWindows(rows, size, stride)
        for shuffle in (False, "blocks" if source in ("hdf5", "parquet", "csv") else True):
            with al.DataLoader(windows, 7, shuffle=shuffle) as loader:
                got = [w for b in loader for w in (b["x"] if type(b) is dict else b).tolist()]
            assert (sorted(got) if shuffle else got) == sliced(PARTS, size, stride)


@pytest.mark.parametrize(
    "chosen", [slice(5, 50), slice(3, None, 4), slice(None, None, -1), [0, 1, 2, 50, 51, 3, -1, -2]]
)
def test_a_subset_keeps_the_ends_of_files(tmp_path, chosen):
    runs = itertools.groupby(np.arange(60)[chosen], lambda row: sum(row >= p[0] for p in PARTS))
    expected = sliced([np.array(list(run)) for _, run in runs], 2)
    windows = SlidingWindows(datasets.Subset(hdf5(tmp_path, PARTS), chosen), 2)
    assert delivered(windows) == expected
    assert sorted(delivered(windows, shuffle="blocks")) == sorted(expected)


def test_a_file_that_is_listed_twice_is_two_series_or_refused(tmp_path):
    npy(tmp_path, PARTS), parquet(tmp_path, PARTS), megatron_files.write(tmp_path / "corpus")
    twice = datasets.NpyDataset([tmp_path / "0.npy"] * 2)
    assert delivered(SlidingWindows(twice, 5)) == sliced(PARTS[:1] * 2, 5)
    corpus = datasets.MegatronDataset([tmp_path / "corpus"] * 2)
    assert len(SlidingWindows(corpus, 2)) == len(corpus) - 2
    with pytest.raises(OptionError, match=r"0\.parquet' 2 times"):
        SlidingWindows(datasets.ParquetDataset([tmp_path / "0.parquet"] * 2), 5)


def test_each_field_gains_an_axis():
    x, names = np.arange(60.0).reshape(10, 2, 3), list("abcdefghij")
    numeric = SlidingWindows(datasets.ArrayDataset(x=torch.tensor(x), y=torch.arange(10)), 4, 3)
    assert numeric.schema == {"x": Field((4, 2, 3), "float64"), "y": Field((4,), "int64")}
    assert torch.equal(numeric.get_batch([2, 0])["x"], torch.tensor(np.stack([x[6:], x[:4]])))
    assert torch.equal(pickle.loads(pickle.dumps(numeric))[-1]["y"], torch.arange(6, 10))
    al.testing.check_dataset(numeric)
    for rows in (datasets.ArrayDataset(x, names), list(zip(x, names, strict=True))):
        values, text = SlidingWindows(rows, 3)[1]
        assert (values.tolist(), text) == (x[1:4].tolist(), ["b", "c", "d"])


@pytest.mark.parametrize("executor", ["thread", "process", "fork"])
def test_workers_resume_a_block_shuffle(tmp_path, executor):
    windows = SlidingWindows(hdf5(tmp_path, PARTS), 6)
    whole = delivered(windows, shuffle="blocks", seed=1)
    with al.DataLoader(windows, 7, shuffle="blocks", seed=1) as loader:
        head = next(iter(loader)).tolist()
        state = loader.state_dict()
    options = {"shuffle": "blocks", "seed": 1, "executor": executor, "num_workers": 2}
    with al.DataLoader(windows, 7, **options) as loader:
        loader.load_state_dict(state)
        assert head + [window for batch in loader for window in batch.tolist()] == whole


def test_skip_leaves_out_the_windows_that_touch_a_bad_block():
    def fail(blocks):
        if 2 in blocks:
            raise DataError("bad block")

    rows = Blocked([5] * 6)
    rows.decoder.before = fail
    got = delivered(SlidingWindows(rows, 3), on_error=al.Skip(7))
    assert got == sliced([np.arange(10), np.arange(15, 30)], 3)


def test_a_block_shuffle_decodes_a_block_only_for_the_blocks_whose_windows_reach_it():
    rows = Blocked([50] * 200, row_bytes=30_000)  # The cache cannot hold them all.
    got = delivered(SlidingWindows(rows, 10), 64, shuffle="blocks")
    assert sorted(got) == sliced([np.arange(10_000)], 10)
    assert rows.cache._capacity < len(rows) and len(rows.decoder.log) <= 2 * 200


def test_what_cannot_give_windows_is_refused(tmp_path):
    class Unlocated(Raw):
        locate = datasets.RowDataset.locate

    for rows, arguments, cause in [
        (np.arange(5), [0], "size"),
        (np.arange(5), [2, 0], "stride"),
        (np.arange(5), [6], "it has only 5 rows"),
        (npy(tmp_path, PARTS), [26], "longest of its files has only 25"),
        (datasets.FileDataset(tmp_path / "*.npy"), [2], "longest of its files has only 1"),
        (Unlocated(tmp_path, PARTS), [2], "Define locate"),
        (datasets.Mix(PARTS[:2], [1, 1]), [2], "Mix"),
    ]:
        with pytest.raises(OptionError, match=cause):
            SlidingWindows(rows, *arguments)
    with pytest.raises(OptionTypeError, match="not an indexed dataset"):
        SlidingWindows(iter(PARTS), 2)
    with pytest.raises(CollateError, match=r"row 1 .* row 2"):
        SlidingWindows(PARTS, 2)[1]
    assert len(SlidingWindows([], 3)) == 0


def test_a_part_of_a_random_split_is_refused_also_through_views():
    rows = datasets.ArrayDataset(np.arange(60))
    part, _ = rows.split([0.9, 0.1])
    for view in (part, part[:40], part.map(abs), rows + part, pickle.loads(pickle.dumps(part))):
        with pytest.raises(OptionError, match=r"split\(\) draws its rows at random.*slices"):
            SlidingWindows(view, 5)
    assert [len(part) for part in SlidingWindows(rows, 11).split([0.8, 0.2])] == [40, 10]
