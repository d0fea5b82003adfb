"""The C extension and the NumPy code give the same bits."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader._kernels import gather
from asyncloader._util.permutation import Permutation
from tests import ROOT

PAIRS = [pair[:2] for pair in pytest.importorskip("asyncloader._kernels._native").PAIRS[1:]]
STORED = sorted({source for source, _ in PAIRS})
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]


def without_the_extension():
    return mock.patch.object(gather, "native", None)


@contextlib.contextmanager
def overflowing():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


@st.composite
def arrays(draw, dtypes, min_rank=0):
    """Random bits, so NaNs and subnormals too, at any alignment and with any distance of rows."""
    dtype = np.dtype(draw(dtypes))
    sizes = st.sampled_from([0, 1, 2, 3, 3, 7, 8, 31, 33, 65])
    shape = (draw(st.integers(1, 9)), *draw(st.lists(sizes, min_size=min_rank, max_size=3)))
    offset, step = draw(st.sampled_from([0, 0, 1, 3])), draw(st.sampled_from([1, 1, 2, -1]))
    whole = (shape[0] * abs(step), *shape[1:])
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    data = bytearray(rng.bytes(offset + int(np.prod(whole)) * dtype.itemsize + 1))
    array = np.ndarray(whole, dtype, data, offset)[::step]
    return array[..., ::-1] if draw(st.integers(0, 9)) == 0 else array


def indices_into(data, array):
    chosen = data.draw(st.lists(st.integers(0, len(array) - 1), max_size=40))
    return np.array(chosen, np.int64)[:: data.draw(st.sampled_from([1, -1, 2]))]


@settings(max_examples=300)
@given(arrays(st.sampled_from([*STORED, "bool", "int64", "c16", "M8[s]", "S5", ">i4"])), st.data())
def test_take_equals_indexing(array, data):
    indices = indices_into(data, array)
    for path in (contextlib.nullcontext, without_the_extension):
        out = np.zeros((len(indices), *array.shape[1:]), array.dtype)
        with path():
            gather.take(array, indices, out)
        assert out.tobytes() == array[indices].tobytes()


@pytest.mark.parametrize("width", [1024, 1031, 70_001])
@pytest.mark.parametrize("offset", [0, 5])
def test_a_large_result_is_whole_and_its_neighbours_untouched(width, offset):
    rng = np.random.default_rng(0)
    array, indices = (
        rng.integers(1, 256, (8, width), np.uint8),
        rng.integers(0, 8, 2**21 // width + 1),
    )
    memory = np.zeros(len(indices) * width + 100, np.uint8)
    out = memory[offset : offset + len(indices) * width].reshape(-1, width)
    gather.take(array, indices, out)
    assert np.array_equal(out, array[indices]) and np.count_nonzero(memory) == out.size


@pytest.mark.parametrize("path", [contextlib.nullcontext, without_the_extension])
@pytest.mark.parametrize("wrong", [4, -1, 2**63 - 1, -(2**63)])
def test_a_bad_index_is_refused(path, wrong):
    indices = np.array([0, 1, wrong, 3])
    with path(), pytest.raises(IndexError, match=f"Index {wrong} is not one of 4 rows"):
        gather.take(np.ones((4, 3000), np.uint8), indices, np.empty((4, 3000), np.uint8))


def test_an_output_of_the_wrong_size_is_refused():
    kernel = gather.cast_kernel(np.dtype("uint8"), np.dtype("float32"))
    with pytest.raises(ValueError, match="out has 20 bytes, for 2 rows of 3 values"):
        kernel(np.ones((4, 3), np.uint8), np.array([0, 1]), np.empty(5, np.float32))


@settings(max_examples=300)
@given(st.sampled_from(PAIRS), st.data())
def test_a_cast_equals_numpys(pair, data):
    array, dtype = data.draw(arrays(st.just(pair[0]))), np.dtype(pair[1])
    indices = data.draw(st.none() | st.just(indices_into(data, array)))
    with overflowing():
        expected = (array if indices is None else array[indices]).astype(dtype)
    out = np.zeros(expected.shape, dtype)
    if gather.cast_kernel(array.dtype, dtype)(array, indices, out):
        assert out.tobytes() == expected.tobytes()
    else:
        assert array.strides[-1] < 0 and not out.any()


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_rounding_to_16_bits_equals_numpys_around_every_value(dtype):
    with overflowing():
        exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32).view(np.uint32)
        halfway = exact[:-1] // 2 + exact[1:] // 2
        values = np.concatenate([exact, halfway - 1, halfway, halfway + 1]).view(np.float32)
        expected = values.astype(dtype)
    out = np.empty_like(expected)
    assert gather.cast_kernel(values.dtype, out.dtype)(values, None, out)
    assert np.array_equal(out.view(np.uint16), expected.view(np.uint16))


@settings(max_examples=300)
@given(arrays(st.sampled_from(STORED), min_rank=1), st.data())
def test_a_loader_gives_the_same_bits_on_both_paths(array, data):
    axis = data.draw(st.integers(1, array.ndim - 1))
    count = data.draw(st.sampled_from([1, max(1, array.shape[axis])]))
    constants = st.lists(st.floats(-4, 4), min_size=count, max_size=count)
    mean, std = data.draw(constants), np.abs(data.draw(constants)) + 0.01
    normalize = al.transforms.Normalize(
        mean, std, axis=axis, dtype=data.draw(st.sampled_from(FLOATS))
    )
    options = {
        "batch_size": data.draw(st.integers(1, 5)),
        "dtype": data.draw(st.sampled_from([None, *FLOATS])),
        "prefetch": data.draw(st.sampled_from([None, 1])),
        "batch_transform": data.draw(st.sampled_from([[normalize], [normalize, np.copy]])),
    }
    dataset = al.datasets.Subset(array, range(len(array))[::-1])

    def epoch():
        with (
            overflowing(),
            al.DataLoader(dataset, shuffle=True, num_workers=0, **options) as loader,
        ):
            return [(batch.dtype, batch.shape, batch.tobytes()) for batch in loader]

    with without_the_extension():
        expected = epoch()
    assert epoch() == expected


@given(st.integers(4097, 2**28) | st.integers(4097, 70_000), st.integers(0, 2**32), st.data())
def test_the_shuffle_is_the_same_on_both_paths(size, seed, data):
    start = data.draw(st.sampled_from([0, size // 2, size - 1000]))
    with without_the_extension():
        expected = Permutation(size, seed, 1).take(start, start + 3000)
    assert np.array_equal(Permutation(size, seed, 1).take(start, start + 3000), expected)


@settings(max_examples=200)
@given(arrays(st.sampled_from([*STORED, "bool", "c16", ">i4"]), min_rank=1), st.data())
def test_samples_stack_the_same_on_both_paths(array, data):
    odd = [array[0].astype("int8", order="F") if array.dtype == bool else array[0].tolist()]
    samples = [*array, *data.draw(st.sampled_from([[], odd, [array[0].T], [array[0, :1]]]))]

    def collated():
        try:
            with overflowing(), al.DataLoader(samples, 20, num_workers=0) as loader:
                (batch,) = loader
        except al.errors.CollateError as error:
            return str(error)
        return batch.dtype, batch.shape, batch.tobytes()

    with without_the_extension():
        expected = collated()
    assert collated() == expected


@pytest.mark.parametrize("path", [contextlib.nullcontext, without_the_extension])
def test_ranges_of_several_files_are_read_and_checked_together(tmp_path, path):
    for name in "ab":
        (tmp_path / name).write_bytes(name.encode() + b"0123456789")
    first, second = al.datasets.open_files(tmp_path / "*")
    requests = [(first, [3, 0, 11], [4, 2, 0]), (second, [0], [11])]
    with path():
        assert first._read_together(requests) == [b"2345", b"a0", b"", b"b0123456789"]
        with pytest.raises(al.errors.DataError, match="bytes 9 to 14 are needed"):
            first._read_together([(first, [9], [5])])
        os.utime(second.path, ns=(1, 1))
        with pytest.raises(al.errors.DataError, match="b' was rewritten"):
            first._read_together(requests)


def test_stats_say_which_kernel_ran():
    def kernel(dtype):
        with al.DataLoader(np.ones((4, 2), np.uint8), 2, dtype=dtype) as loader:
            list(loader)
            assert loader.stats().kernel in str(loader.stats())
            return loader.stats().kernel

    assert kernel("float32") == f"native ({gather.native.INSTRUCTIONS})"
    assert kernel("float64") == f"{kernel(None)}, and NumPy to convert the data"
    with without_the_extension():
        assert kernel("float32") == "NumPy"


def test_a_mapped_array_whose_file_is_shortened_is_an_error(sync, tmp_path):
    np.zeros((64, mmap.PAGESIZE), np.uint8).tofile(path := tmp_path / "rows.bin")
    rows = np.memmap(path, np.uint8, "r", shape=(64, mmap.PAGESIZE))
    loader = sync.loader(rows, 8)
    path.write_bytes(b"")
    with pytest.raises(al.errors.DataError, match="shortened"):
        sync.take(loader)


def test_a_file_that_is_shortened_during_a_gather_is_an_error(tmp_path, monkeypatch):
    np.save(path := tmp_path / "rows.npy", np.zeros((64, mmap.PAGESIZE), np.uint8))
    dataset = al.datasets.NpyDataset(path)
    take = gather.take
    monkeypatch.setattr(gather, "take", lambda *work: (path.write_bytes(b""), take(*work)))
    with pytest.raises(al.errors.DataError, match=r"rows\.npy' went from \d+ to 0 bytes"):
        dataset.get_batch([60, 61, 62])


def test_another_bus_error_still_ends_the_process(tmp_path):
    code = (
        "import sys, numpy as np, asyncloader as al;"
        "rows = np.memmap(sys.argv[1], np.uint8, 'w+', shape=2**16); al.DataLoader(rows);"
        "open(sys.argv[1], 'w').close(); rows.sum()"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "rows"], cwd=ROOT, timeout=60)
    assert done.returncode == -signal.SIGBUS


def test_channels_without_values_are_normalised():
    normalize = al.transforms.Normalize([0, 1], [2, 3])
    (batch,) = al.DataLoader(np.zeros((3, 2, 0), np.uint8), 3, batch_transform=normalize)
    assert (batch.shape, batch.dtype) == ((3, 2, 0), np.float32)
