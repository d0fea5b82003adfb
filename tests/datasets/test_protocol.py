"""What a user's format gets from `RowDataset` and `BlockDataset`."""

import bz2
import gzip
import itertools
import lzma
import pickle
import weakref
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import asyncloader as al
from asyncloader.datasets import ArrayDataset, BlockDataset, Field, Mix, RowDataset, open_files
from asyncloader.datasets._blocks._cache import CACHE_BYTES
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, OptionError, OptionTypeError, UsageError
from tests.datasets.io.remote.support import QUICK
from tests.datasets.support import open_under, read, read_all

RECORD = np.dtype([("wave", "<f4", 128), ("label", "<i8")])
NUMBER = Field((), "int64")
FILES, EACH = 12, 10
ALL = list(range(FILES * EACH))


class Waves(BlockDataset):
    """Each file holds a row count and then records, compressed or not."""

    def __init__(self, paths, **storage):
        self.files, sizes = open_files(paths, **storage), []
        for file in self.files:
            with file.open(decompress=True) as stream:
                sizes.append(int.from_bytes(stream.read(8), "little"))
        fields = {"wave": Field((128,), "float32"), "label": Field((), "int64")}
        super().__init__(sizes, fields, files=self.files)

    def read_block(self, block, out):
        file = self.files[block]
        with file.open(decompress=True) as stream:
            data = stream.read()[8:]
        if len(data) != len(out["label"]) * RECORD.itemsize:
            raise DataError(f"{file.path!r} does not match its row count.")
        for name in RECORD.names:
            out[name][:] = np.frombuffer(data, RECORD)[name]


class WaveRows(RowDataset):
    """The same files. Plain ones are read in place, and compressed ones through `Waves`."""

    def __init__(self, paths, **storage):
        self.waves = Waves(paths, **storage)
        self.is_plain = self.waves.files[0].size == 8 + EACH * RECORD.itemsize
        blocks = None if self.is_plain else self.waves.blocks
        super().__init__(len(self.waves), self.waves.schema, files=self.waves.files, blocks=blocks)

    def read_rows(self, indices, out):
        if not self.is_plain:
            return self.waves.read_rows(indices, out)
        for number in np.unique(indices // EACH):
            places = np.flatnonzero(indices // EACH == number)
            records = np.empty(len(places), RECORD)
            self.waves.files[number].gather(indices[places] % EACH, records, offset=8)
            for name in RECORD.names:
                out[name][places] = records[name]
        return None

    def locate(self, index):
        return f"{self.waves.files[index // EACH].path}, record {index % EACH}"


class Custom(BlockDataset):
    """Calls `fill(block, out)`, and counts the calls."""

    def __init__(self, fill, sizes=(2, 2), fields=NUMBER, **options):
        self.fill, self.decoded = fill, Counter()
        super().__init__(sizes, fields, **options)

    def read_block(self, block, out):
        self.decoded[block] += 1
        return self.fill(block, out)


class Doubles(RowDataset):
    def __init__(self, length=10, fields=NUMBER, **options):
        super().__init__(length, fields, **options)

    def read_rows(self, indices, out):
        out[:] = 2 * indices


def contents(number):
    records = np.empty(EACH, RECORD)
    records["label"] = np.arange(EACH) + number * EACH
    records["wave"] = records["label"][:, None] + np.arange(128) / 128
    return EACH.to_bytes(8, "little") + records.tobytes()


def write(folder, pack=gzip.compress):
    for number in range(FILES):
        (folder / f"{number}.waves").write_bytes(pack(contents(number)))
    return folder / "*.waves"


def labels(batches):
    found = []
    for batch in batches:
        assert (batch["wave"] == batch["label"][:, None] + np.arange(128) / 128).all()
        found += batch["label"].tolist()
    return found


def epoch(dataset, **options):
    with al.DataLoader(dataset, 7, **options) as loader:
        return labels(loader)


@pytest.fixture(params=["blocks", "rows", "rows over blocks"])
def waves(request, tmp_path):
    paths = write(tmp_path, bytes if request.param == "rows" else gzip.compress)
    return Waves(paths) if request.param == "blocks" else WaveRows(paths)


def test_every_reader_agrees_and_batches_take_the_fast_path(waves, tmp_path):
    assert [sample["label"] for sample in read(waves, [119, 0, 35, 0])] == [119, 0, 35, 0]
    assert waves.schema == {"wave": Field((128,), "float32"), "label": NUMBER}
    readers = readers_of(waves)
    assert (readers.rowwise, readers.unsafe, readers.in_memory) == (True, (), False)
    assert epoch(waves) == ALL
    assert open_under(tmp_path) == 0


def test_check_dataset_passes(waves):
    al.testing.check_dataset(waves)


@pytest.mark.parametrize("kind", [Waves, WaveRows])
@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, bz2.compress, lzma.compress, pa.Codec("zstd").compress]
)
def test_files_may_be_compressed_and_remote(kind, pack, server, tmp_path):
    server.files = {f"{number}.waves": bytes(pack(contents(number))) for number in range(FILES)}
    remote = kind(f"{server.url}/{{0..{FILES - 1}}}.waves", storage_options=QUICK)
    assert epoch(kind(write(tmp_path, pack))) == epoch(remote) == ALL


def test_worker_processes_give_the_batches_that_threads_give(waves):
    expected = epoch(waves, shuffle=True)
    assert sorted(expected) == ALL != expected
    assert epoch(waves, shuffle=True, executor="process", num_workers=2) == expected


@pytest.mark.parametrize("kind", [Waves, WaveRows])
def test_a_block_shuffle_keeps_a_window_together_and_resumes_exactly(kind, tmp_path):
    def loader():
        dataset = kind(write(tmp_path))
        return al.DataLoader(dataset, 7, sampler=al.samplers.BlockShuffle(dataset, window=3))

    with loader() as whole:
        expected = labels(whole)
    assert sorted(expected) == ALL
    assert len({label // EACH for label in expected[: 3 * EACH]}) == 3
    with loader() as first:
        before = labels(itertools.islice(first, 5))
        state = first.state_dict()
    with loader() as second:
        second.load_state_dict(state)
        assert before + labels(second) == expected


@pytest.mark.filterwarnings("ignore:This block shuffle mixes only")
def test_data_larger_than_the_cache_is_decoded_once_when_shuffled_by_blocks():
    dataset = Custom(lambda block, out: out.fill(block), [20] * 200, nbytes=10 * CACHE_BYTES)
    with al.DataLoader(dataset, 16, shuffle="blocks", num_workers=0) as loader:
        assert Counter(np.concatenate(list(loader)).tolist()) == dict.fromkeys(range(200), 20)
    assert dataset.decoded == dict.fromkeys(range(200), 1)


def test_blocks_stay_cached_until_a_loader_closes_and_are_not_pickled():
    dataset = Custom(lambda block, out: out.fill(block), [50_000, 0, 50_000])
    holder = Doubles(len(dataset), blocks=dataset.blocks)
    assert [dataset[0], dataset[-1], dataset[1]] == [0, 2, 0]
    assert dataset.decoded == {0: 1, 2: 1}
    assert len(pickle.dumps(holder)) < 2000
    with al.DataLoader(holder, 100_000) as loader:
        list(loader)
    assert (dataset[0], dataset.decoded[0]) == (0, 2)


def test_skip_leaves_out_a_bad_file_and_names_the_places(tmp_path):
    paths = write(tmp_path)
    (tmp_path / "3.waves").write_bytes(gzip.compress(contents(3)[:-1]))
    with al.DataLoader(WaveRows(paths), 7, on_error=al.Skip()) as loader:
        assert labels(loader) == ALL[:30] + ALL[40:]
        places = [skipped.file for skipped in loader.stats().skipped]
    assert sorted(places) == [f"{tmp_path}/3.waves, record {n}" for n in range(EACH)]


def test_the_only_file_is_the_default_place(tmp_path):
    assert Waves(write(tmp_path)).locate(0) is None
    assert Waves(tmp_path / "3.waves").locate(0) == str(tmp_path / "3.waves")


def test_views_keep_the_fast_path_and_the_blocks(waves):
    views = [
        (waves[100:] + waves[:5], ALL[100:] + ALL[:5]),
        (al.datasets.Subset(waves, [77, 3]), [77, 3]),
        (Mix([waves, waves], [1, 1], length=4), [0, 0, 1, 1]),
    ]
    for view, expected in views:
        assert epoch(view) == expected
        assert readers_of(view).rowwise
        assert (readers_of(view).blocks is None) == (readers_of(waves).blocks is None)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_changing_a_sample_does_not_change_the_cache(shape):
    def fill(block, out):
        for row in range(2):
            out["tags"].reshape(-1)[row] = {"seen": [block]}
            out["tokens"][row] = np.arange(3)

    dataset = Custom(fill, fields={"tags": Field(shape, object), "tokens": Field((), object)})
    for _ in range(2):
        sample = dataset[3]
        tags = sample["tags"][0] if shape else sample["tags"]
        assert (tags, sample["tokens"].tolist()) == ({"seen": [1]}, [0, 1, 2])
        tags["seen"].clear()
        sample["tokens"][:] = 9
    assert (dataset.schema, dataset.decoded) == (None, {1: 1})


def test_many_scalar_fields_and_nested_ones_are_kept_apart():
    dtypes = ["uint8", "float64", "bfloat16", "int32", "U2"]

    def fill(block, out):
        for number, array in enumerate(out["scalars"]):
            array[:] = np.array([10 * block + number, 50 + number]).astype(array.dtype)
        out["pair"][:] = block

    fields = {"pair": Field((2,), "int8"), "scalars": tuple(Field((), d) for d in dtypes)}
    assert read(Custom(fill, fields=fields), [2, 1]) == [
        {"pair": [1, 1], "scalars": (10, 11, 12, 13, "14")},
        {"pair": [0, 0], "scalars": (50, 51, 52, 53, "54")},
    ]


def test_a_dataset_that_was_read_is_freed_by_its_last_reference(tmp_path, no_collector):
    dataset = WaveRows(write(tmp_path))
    assert dataset[0]["label"] == dataset.get_batch([0])["label"][0] == dataset[:1][0]["label"]
    assert dataset.schema
    references = [weakref.ref(dataset), weakref.ref(dataset.waves)]
    del dataset
    assert [reference() for reference in references] == [None, None]


def test_a_subclass_that_overrides_a_reader_is_honoured():
    class Noisy(Doubles):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    class Negative(Doubles):
        def get_batch(self, indices):
            return -super().get_batch(indices)

    class Shifted(ArrayDataset):
        def read_rows(self, indices, out):
            super().read_rows(indices, out)
            out[0][:] += 5

    assert read_all(Noisy(3)) == [1, 3, 5]
    assert read_all(Negative(3)) == [0, -2, -4]
    assert read_all(Shifted(np.arange(2))) == [(5,), (6,)]


def test_the_hooks_of_a_class_that_is_no_subclass_are_not_called():
    class Lookalike(list):
        read_rows = read_block = locate = release = pytest.fail
        blocks = 3

    with al.DataLoader(Lookalike([4, 5]), 2) as loader:
        assert next(iter(loader)).tolist() == [4, 5]


def test_a_subclass_may_use_any_name_that_is_not_public():
    dataset = Custom(lambda block, out: out.fill(block))
    ours = [name for name in dir(dataset) if name.startswith("_") and not name.endswith("__")]
    assert {name[:4] for name in ours} <= {"_al_", "_abc", "_is_"}  # The others are Python's.
    dataset.files = dataset.fields = dataset.length = dataset._length = dataset._cache = None
    assert read_all(dataset) == [0, 0, 1, 1]
    for name in ("blocks", "schema"):
        with pytest.raises(AttributeError, match=name):
            setattr(dataset, name, [])
    dataset.release = "2024"
    with pytest.raises(OptionTypeError, match=r"Custom\.release hides the method"):
        al.DataLoader(dataset)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Field(128, "float32"), OptionTypeError, r"such as \(128,\)"),
        (lambda: Field((), str), OptionError, "use object"),
        (lambda: Field((), "flaot32"), OptionError, "'flaot32' is unknown"),
        (lambda: Doubles(-1), OptionError, "length must be at least 0"),
        (lambda: Doubles(2.0), OptionTypeError, "length must be an integer"),
        (lambda: Doubles(fields={}), OptionError, "fields is empty"),
        (lambda: Doubles(fields=[NUMBER]), OptionTypeError, "a dict or tuple"),
        (lambda: Doubles(fields={"x": "int64"}), OptionTypeError, "field \"x\" is 'int64'"),
        (lambda: Doubles(fields=Field((-1,), "u1")), OptionError, "shape of the data"),
        (lambda: Doubles(fields=Field((None,), "u1")), OptionTypeError, "use object"),
        (lambda: Doubles(fields=Field((), ">i4")), OptionError, "Say 'int32'"),
        (lambda: Doubles(files=["a.bin"]), OptionTypeError, "open_files"),
        (lambda: Doubles(blocks=[5, 5]), OptionTypeError, "BlockDataset's blocks"),
        (lambda: Doubles(blocks=Custom(None).blocks), OptionError, "blocks holds 4 rows"),
        (lambda: Custom(None, 4), OptionTypeError, "block_sizes must list"),
        (lambda: Custom(None, [1, -1]), OptionError, r"block_sizes\[1\]"),
        (lambda: Custom(None, np.ones(2)), OptionTypeError, r"block_sizes\[0\]"),
        (lambda: Custom(None, nbytes=-1), OptionError, "nbytes"),
    ],
)
def test_a_wrong_argument_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_method_that_would_leave_the_batch_unwritten_is_an_error():
    class Async(Doubles):
        async def read_rows(self, indices, out):
            pass

    class Forgetful(Doubles):
        def __init__(self):
            pass

    with pytest.raises(OptionTypeError, match=r"Async\.read_rows cannot be `async def`"):
        Async()
    with pytest.raises(UsageError, match=r"Forgetful\.__init__ must call super"):
        al.DataLoader(Forgetful())
    with pytest.raises(UsageError, match=r"Custom\.read_block must write.*returned"):
        Custom(lambda block, out: np.zeros(2))[0]
    with pytest.raises(UsageError, match=r"Custom\.read_block must write.*replaced"):
        Custom(lambda block, out: out.update(x=np.zeros(2)), fields={"x": NUMBER})[0]


def test_a_dataset_may_be_empty():
    for dataset in (Doubles(0), Custom(None, []), Custom(None, [0, 0])):
        with al.DataLoader(dataset, shuffle=True) as loader:
            assert list(loader) == []
