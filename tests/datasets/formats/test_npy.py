import io
import pickle
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from asyncloader.datasets import NpyDataset
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, LoaderError, MissingFileError
from tests.datasets.support import read, read_all

SAVERS = [np.savez, np.savez_compressed]


def npy_bytes(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, **options)
    return stream.getvalue()


def claiming(shape):
    stream = io.BytesIO()
    header = {"descr": "<i8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(8)


@given(
    st.sampled_from(["u1", "<i2", ">i4", ">f8", "<f2", ">c8", "?", ">U3", "S2"]),
    st.tuples(st.integers(1, 9), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from("CF"),
    st.sampled_from([None, *SAVERS]),
    st.data(),
)
def test_any_layout_reads_as_numpy_reads_it(tmp_path_factory, dtype, shape, order, save, data):
    shape = (shape[0], *shape[1])
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order)
    path = tmp_path_factory.mktemp("any") / "a.npz"
    save(path, odd=array) if save else path.write_bytes(npy_bytes(array))
    indices = data.draw(st.lists(st.integers(0, len(array) - 1), min_size=1, max_size=6))
    rows = array[indices].tolist()
    dataset = pickle.loads(pickle.dumps(NpyDataset(path)))
    assert read(dataset, indices) == ([{"odd": row} for row in rows] if save else rows)
    assert (dataset.schema is None) == (array.dtype.kind in "SU")


@pytest.mark.parametrize("save", [None, *SAVERS])
@pytest.mark.parametrize("name", ["pos", "位置"])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_gives_dicts(tmp_path, name, save):
    dtype = np.dtype([("id", "u1"), (name, ">f4", (2,)), ("more", [("n", "<i8")])], align=True)
    array = np.array([(i, (i, -i), (10 * i,)) for i in range(5)], dtype)
    path = tmp_path / "a.npz"
    save(path, a=array) if save else path.write_bytes(npy_bytes(array))
    rows = [{"id": i, name: [i, -i], "more": {"n": 10 * i}} for i in range(5)]
    assert read_all(NpyDataset(path)) == ([{"a": row} for row in rows] if save else rows)


def test_a_glob_is_read_in_natural_order_and_a_list_in_its_own(tmp_path):
    for number, rows in ((10, [4, 5, 6]), (2, [2, 3]), (3, []), (1, [1])):
        np.save(tmp_path / f"part{number}.npy", np.array(rows, ">i2" if number == 2 else "<i2"))
    dataset = NpyDataset(tmp_path / "part*.npy")
    assert read_all(dataset) == [1, 2, 3, 4, 5, 6]
    assert read(dataset, [5, 0, 3, 1, 4, 5]) == [6, 1, 4, 2, 5, 6]
    assert readers_of(dataset).locate(3) == str(tmp_path / "part10.npy")
    assert read_all(NpyDataset([tmp_path / "part2.npy", tmp_path / "part1.npy"])) == [2, 3, 1]


def test_members_are_matched_by_name_and_text_of_any_width_joins(tmp_path):
    np.savez(tmp_path / "1.npz", n=[1], word=["a"])
    np.savez_compressed(tmp_path / "2.npz", word=["longer"], n=[2])
    rows = [{"n": 1, "word": "a"}, {"n": 2, "word": "longer"}]
    assert read_all(NpyDataset(tmp_path / "*.npz")) == rows


def test_a_name_with_brackets_is_no_glob_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a[1].npy", [7])
    dataset = NpyDataset("a[1].npy")
    monkeypatch.chdir("/")
    assert read_all(dataset) == [7]


@pytest.mark.parametrize("save", SAVERS)
def test_members_of_an_npz_can_be_read_by_many_threads_at_once(tmp_path, save):
    x = np.arange(4000).reshape(500, 8)
    save(tmp_path / "a.npz", x=x, y=-x)
    dataset = NpyDataset(tmp_path / "a.npz")
    batches = [np.random.default_rng(n).integers(500, size=1 + n % 9) for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for indices, batch in zip(batches, pool.map(dataset.get_batch, batches), strict=True):
            assert np.array_equal(batch["x"], x[indices])
            assert np.array_equal(batch["y"], -x[indices])


def test_a_stored_member_is_not_loaded(tmp_path):
    array = np.arange(2**21).reshape(-1, 16)
    np.savez(tmp_path / "a.npz", x=array)
    tracemalloc.start()
    try:
        dataset = NpyDataset(tmp_path / "a.npz")
        batch = dataset.get_batch(range(0, 100_000, 1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(batch["x"], array[:100_000:1000])
    assert peak < array.nbytes / 20
    assert "read in place" in repr(dataset)


def test_a_compressed_member_is_inflated_once(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(3))
    dataset = NpyDataset(tmp_path / "a.npz")
    (tmp_path / "a.npz").unlink()
    assert read(dataset, [2]) == [{"x": 2}]
    assert "inflated into memory" in repr(dataset)


def test_a_file_larger_than_memory_opens_at_once(tmp_path):
    path, header = tmp_path / "sparse.npy", claiming((2**27, 2**10))[:-8]
    with path.open("wb") as file:
        file.write(header)
        file.seek(len(header) + 2**40 - 8)
        file.write(np.int64(7).tobytes())
    assert NpyDataset(path).get_batch([0, 5, -1])[:, -1].tolist() == [0, 0, 7]
    path.unlink()


GOOD = npy_bytes(np.arange(10))
BAD = {
    "only 72 follow": GOOD[:-8],
    "header that is damaged": GOOD[:20],
    "damaged, cut short": GOOD.replace(b"'shape'", b"'shape("),
    "version 9.0": GOOD[:6] + b"\x09" + GOOD[7:],
    "goes on after": GOOD + GOOD,
    "needs 8000000000000000 bytes": claiming((10**15,)),
    "impossible": claiming((-1, -1)),
    "pickled Python objects": npy_bytes(np.array([{}, {}])),
    "single value": npy_bytes(np.array(1)),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "a pickle": pickle.dumps([1]),
    "starts with b'1,2": b"1,2,3\n",
}


@pytest.mark.parametrize("words", BAD)
@pytest.mark.parametrize("packing", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_bad_file_is_named_with_its_fault(tmp_path, words, packing):
    path = tmp_path / "bad.npy"
    if packing is None:
        path.write_bytes(BAD[words])
    else:
        with zipfile.ZipFile(path, "w", packing) as archive:
            archive.writestr("x.npy", BAD[words])
    with pytest.raises(DataError, match=rf"bad\.npy.*{words}"):
        NpyDataset(path)


@pytest.mark.parametrize("save", [np.save, *SAVERS])
def test_no_cut_or_flipped_byte_escapes_as_a_foreign_error(tmp_path, save):
    stream, path = io.BytesIO(), tmp_path / "a"
    save(stream, np.arange(4))
    good = stream.getvalue()
    for at in range(len(good)):
        path.write_bytes(good[:at])
        with pytest.raises(DataError):
            NpyDataset(path)
        path.write_bytes(good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :])
        try:
            assert len(read_all(NpyDataset(path))) == 4
        except DataError as error:
            assert str(path) in str(error)


def test_members_of_unequal_length_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(3), y=np.arange(2))
    with pytest.raises(DataError, match='"x" has 3 rows but field "y" has 2'):
        NpyDataset(tmp_path / "a.npz")


def test_files_that_differ_are_both_named(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    np.save(tmp_path / "b.npy", np.ones((2, 4)))
    np.savez(tmp_path / "c.npz", x=np.ones((2, 3)))
    with pytest.raises(DataError, match=r"\[3\] in .*a\.npy.*\[4\] in .*b\.npy"):
        NpyDataset(tmp_path / "*.npy")
    with pytest.raises(DataError, match=r'a\.npy.*c\.npz. holds field "x"'):
        NpyDataset(tmp_path / "[ac].*")


def test_bad_paths_are_explained(tmp_path):
    for paths in (tmp_path / "no.npy", [tmp_path / "no.npy"], tmp_path / "no*.npy"):
        with pytest.raises(MissingFileError, match=r"no\*?\.npy"):
            NpyDataset(paths)
    for paths, words in ((tmp_path, "folder"), ([], "empty"), (3, "str or a Path")):
        with pytest.raises(LoaderError, match=words):
            NpyDataset(paths)


@pytest.mark.filterwarnings("ignore:Reading `.npy` or `.npz` file required additional header")
def test_public_files_read_as_numpy_reads_them(public_data):
    paths = sorted((public_data / "npyio").glob("*.npy"))
    assert len(paths) > 20
    for path in paths:
        expected = np.load(path)
        if expected.ndim == 0:
            with pytest.raises(DataError, match="single value"):
                NpyDataset(path)
        else:
            batch = NpyDataset(path).get_batch(range(len(expected)))
            np.testing.assert_array_equal(batch, expected, strict=True)
    with pytest.raises(DataError, match=r"has 6 rows but .* has 2"):
        NpyDataset(public_data / "npyio/data_float64_corder.npz")
