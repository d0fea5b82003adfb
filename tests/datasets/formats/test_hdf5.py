import asyncio
import os
import pickle
import resource
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import HDF5Dataset
from asyncloader.datasets._blocks import _cache as _blocks
from asyncloader.datasets._formats.hdf5 import file as _h5
from asyncloader.datasets._formats.hdf5 import filters as _h5_filters
from asyncloader.datasets._formats.hdf5 import table as _h5_table
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError
from tests.datasets.support import open_under, plain, read, read_all

IN_PLACE, DECODED, H5PY = "read in place", "decoded by chunk", "read through h5py"
GZIP = {"compression": "gzip"}
LAYOUTS = {
    "contiguous": (IN_PLACE, {}),
    "plain chunks": (IN_PLACE, {"chunks": (4, 5, 3), "maxshape": (None, 5, 3)}),
    "split rows": (DECODED, {"chunks": (4, 2, 2)}),
    "gzip": (DECODED, {"chunks": (4, 5, 3), **GZIP}),
    "gzip, split rows": (DECODED, {"chunks": (7, 2, 3), "shuffle": True, **GZIP}),
    "shuffle alone": (DECODED, {"chunks": (4, 5, 3), "shuffle": True}),
    "checksum": (DECODED, {"chunks": (1, 5, 3), "fletcher32": True}),
    "all three": (DECODED, {"chunks": (4, 5, 1), "shuffle": True, "fletcher32": True, **GZIP}),
    "wide chunks": (DECODED, {"chunks": (64, 8, 4), "maxshape": (None,) * 3, **GZIP}),
    "grows sideways": (H5PY, {"chunks": (4, 2, 2), "maxshape": (23, None, 3), **GZIP}),
    "lzf": (H5PY, {"chunks": (4, 5, 3), "compression": "lzf"}),
}


def numbers(dtype="i4", shape=(23, 5, 3)):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def write(path, data, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        file.create_dataset("x", data=data, **options)
    return path


def as_sample(value):
    """A row from h5py, with dicts for compounds and lists for arrays."""
    if getattr(getattr(value, "dtype", None), "names", None):
        return {name: as_sample(value[name]) for name in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [as_sample(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def listed(value):
    return [listed(item) for item in value] if isinstance(value, list) else plain(value)


def assert_like_h5py(path, key="x", way=None):
    dataset = HDF5Dataset(path, key)
    with h5py.File(path) as file:
        wanted = [as_sample(row) for row in file[key][...]]
    assert len(dataset) == len(wanted)
    order = np.random.default_rng(1).integers(0, len(wanted), 2 * len(wanted)).tolist()
    for indices in (order, range(len(wanted))):
        assert listed(read(dataset, indices)) == [wanted[index] for index in indices]
    assert way is None or repr(dataset).endswith(f", {way})")
    return dataset


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x55
    path.write_bytes(data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest", "userblock_size": 1024}])
@pytest.mark.parametrize("dtype", ["u1", ">i2", "f2", ">f8", ">c8", "?"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_what_h5py_gives(path, layout, dtype, file_options):
    way, options = LAYOUTS[layout]
    is_listed = h5py.version.hdf5_version_tuple >= (2,) or not file_options
    write(path, numbers(dtype), file_options, **options)
    dataset = assert_like_h5py(path, way=way if is_listed else None)
    assert dataset[0].dtype == dataset.schema.dtype == np.dtype(dtype).newbyteorder("=")


@settings(max_examples=60)
@given(st.data())
def test_any_chunking_of_partly_written_data(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple))
    options = {
        "chunks": tuple(data.draw(st.integers(1, side)) for side in shape),
        "maxshape": tuple(data.draw(st.sampled_from([side, side + 7, None])) for side in shape),
        "compression": data.draw(st.sampled_from([None, "gzip"])),
        "shuffle": data.draw(st.booleans()),
        "fletcher32": data.draw(st.booleans()),
    }
    written = tuple(slice(data.draw(st.sampled_from([None, side // 2]))) for side in shape)
    path = tmp_path_factory.mktemp("chunks") / "data.h5"
    with h5py.File(path, "w", libver=data.draw(st.sampled_from(["earliest", "latest"]))) as file:
        dataset = file.create_dataset("x", shape, ">i4", fillvalue=-7, **options)
        dataset[written] = numbers("i4", shape)[written]
    assert_like_h5py(path)


RECORD = np.dtype([("id", "i2"), ("at", "f4", (2,)), ("inner", [("on", "?"), ("tag", "S3")])])
RECORDS = np.array([(n, (n, -n), (n % 2, b"t%d" % n)) for n in range(9)], RECORD)
TEXTS = np.array(["", "naïve", "b" * 300, *"abcdef"], h5py.string_dtype())
RAGGED = np.fromiter(map(np.arange, range(9)), h5py.vlen_dtype("i8"))
TYPES = {
    "compound": RECORDS,
    "compound, swapped": RECORDS.astype(RECORD.newbyteorder(">")),
    "compound, one swapped array": RECORDS[["id", "at"]].astype([("id", "i2"), ("at", ">f4", 2)]),
    "compound, padded": RECORDS[["id", "at"]].astype(
        np.dtype([("id", "i2"), ("at", "f4", 2)], align=True)
    ),
    "compound, two axes": np.stack([RECORDS, RECORDS[::-1]], 1),
    "compound with text": np.array(list(enumerate(TEXTS)), [("n", "i4"), ("s", TEXTS.dtype)]),
    "enum": np.arange(9).astype(h5py.enum_dtype({"cat": 0, "dog": 1}, ">i2")),
    "fixed text": np.array([b"", b"abc", *[b"x y"] * 7]),
    "text": TEXTS,
    "text, two axes": np.stack([TEXTS, TEXTS[::-1]], 1),
    "ragged": RAGGED,
    "dates": np.arange(9).astype("M8[D]").astype(h5py.opaque_dtype(np.dtype("M8[D]"))),
    "opaque": np.frombuffer(bytes(range(27)), "V3"),
}


@pytest.mark.parametrize("options", [{}, {"chunks": True}, {"chunks": True, "shuffle": 1, **GZIP}])
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_gives_what_h5py_gives(path, kind, options):
    data = TYPES[kind]
    options = {**options, "chunks": (4, *data.shape[1:])} if options else options
    dataset = assert_like_h5py(write(path, data, **options))
    assert listed(read_all(pickle.loads(pickle.dumps(dataset)))) == listed(read_all(dataset))


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 1), "shuffle": True, **GZIP}])
def test_an_array_type_adds_axes(path, options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (9, 2), np.dtype((">i2", (3,))), **options)
        file["x"][...] = numbers("i2", (9, 2, 3))
    assert assert_like_h5py(path)[0].shape == (2, 3)


def create(file, data, stored=None, configure=lambda plist: None):
    """A dataset with settings that only h5py's low level has."""
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    configure(plist)
    stored = stored or h5py.h5t.py_create(data.dtype)
    made = h5py.h5d.create(file.id, b"x", stored, h5py.h5s.create_simple(data.shape), plist)
    h5py.Dataset(made)[...] = data


@pytest.mark.parametrize("chunked", [False, True])
def test_unusual_precision_is_converted(path, chunked):
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(10)
    stored.set_offset(3)
    with h5py.File(path, "w") as file:
        create(file, np.arange(-9, 9), stored, lambda plist: chunked and plist.set_chunk((4,)))
    assert read_all(assert_like_h5py(path, way=H5PY)) == list(range(-9, 9))


def test_compact_and_scale_offset_go_through_h5py(path):
    assert_like_h5py(write(path, numbers("f4") / 7, scaleoffset=2), way=H5PY)
    with h5py.File(path, "w") as file:
        create(file, numbers(), configure=lambda plist: plist.set_layout(h5py.h5d.COMPACT))
    assert_like_h5py(path, way=H5PY)


def test_filters_in_netcdfs_order(path):
    def configure(plist):
        plist.set_chunk((4, 5, 3))
        plist.set_fletcher32()
        plist.set_shuffle()
        plist.set_deflate(1)

    with h5py.File(path, "w") as file:
        create(file, numbers("f8"), configure=configure)
    assert_like_h5py(path, way=DECODED)


@pytest.mark.parametrize("byte", [0, 255])
def test_checksums_that_are_zero_or_wrap(path, byte):
    data = np.full((2, 70_001), byte, "u1")
    assert_like_h5py(write(path, data, chunks=(1, 70_000), fletcher32=True), way=DECODED)


def test_filter_masks_skip_filters(path):
    data = numbers("i4", (16,))
    shuffled = data.view("u1").reshape(4, 4, 4).transpose(0, 2, 1)
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("x", (16,), "i4", chunks=(4,), shuffle=True, **GZIP).id
        stored.write_direct_chunk((0,), zlib.compress(shuffled[0].tobytes()), 0b00)
        stored.write_direct_chunk((4,), zlib.compress(data[4:8].tobytes()), 0b01)
        stored.write_direct_chunk((8,), shuffled[2].tobytes(), 0b10)
        stored.write_direct_chunk((12,), data[12:].tobytes(), 0b11)
    assert read_all(assert_like_h5py(path, way=DECODED)) == data.tolist()


def test_data_that_was_never_written_is_its_fill_value(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", (3,), "f4", fillvalue=1.5)
    assert read_all(HDF5Dataset(path, "x")) == [1.5] * 3


def test_rows_and_files_may_be_empty(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", np.zeros((n, 0), "f4")) for n in (0, 2, 0)]
    assert read_all(HDF5Dataset(paths, "x")) == [[], []]
    assert len(HDF5Dataset(write(paths[0], np.zeros(0), maxshape=(None,), **GZIP), "x")) == 0


def test_a_tall_chunk_is_cut_into_blocks(path, monkeypatch):
    monkeypatch.setattr(_h5_table, "_MAX_BLOCK_BYTES", 4 * 60)
    dataset = assert_like_h5py(write(path, numbers(), chunks=(10, 2, 3), **GZIP))
    assert readers_of(dataset).blocks.bounds.tolist() == [0, 4, 8, 10, 14, 18, 20, 23]


def test_changing_a_sample_does_not_change_the_cache(path):
    dataset = HDF5Dataset(write(path, RAGGED, chunks=(4,)), "x")
    dataset[3][:] = -1
    assert dataset[3].tolist() == [0, 1, 2]


def test_ragged_rows_can_be_padded(path):
    dataset = HDF5Dataset(write(path, RAGGED[1:4]), "x")
    with al.DataLoader(dataset, 3, collate_fn=al.collate.Pad(-1)) as loader:
        assert [batch.tolist() for batch in loader] == [[[0, -1, -1], [0, 1, -1], [0, 1, 2]]]


# Keys and files


def write_shards(folder, count=4, rows=30):
    """Row i holds i under every key, in a layout that changes from file to file."""
    layouts = [{}, {"chunks": (4, 6), **GZIP}, {"chunks": (7, 6)}, {"compression": "lzf"}]
    for number in range(count):
        ids = np.arange(number * rows, (number + 1) * rows)
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            x = ids[:, None].repeat(6, 1).astype("<>"[number % 2] + "f4")
            file.create_dataset("g/x", data=x, **layouts[number % 4])
            file.create_dataset("y", data=ids, chunks=(min(rows, 9),), compression="lzf")
            file["z"] = ids.astype("i2")
            file["name"] = np.array([b"%d" % n for n in ids])
            file["version"] = 3
    return str(folder / "part*.h5")


def test_keys_shape_the_sample(tmp_path):
    shards = write_shards(tmp_path)
    assert read_all(HDF5Dataset(shards, "/y")) == list(range(120))
    assert HDF5Dataset(shards, ["y"])[5] == (5,)
    order = np.random.default_rng(0).permutation(120).tolist()
    assert read(HDF5Dataset(shards, ["z", "g/x", "name", "y"]), order) == [
        (n, [n] * 6, b"%d" % n, n) for n in order
    ]
    named = HDF5Dataset(shards, {"image": "g/x", "label": "y"})
    assert read(named, order) == [{"image": [n] * 6, "label": n} for n in order]
    assert readers_of(named).locate(61) == str(tmp_path / "part2.h5")


def test_compounds_of_different_widths_join(tmp_path):
    rows = [[(b"a", b"long one")], [(b"the other", b"b")]]
    dtypes = [[("p", "S1"), ("q", "S8")], [("p", "S9"), ("q", "S1")]]
    for options in ({}, GZIP):
        paths = [
            write(tmp_path / f"{n}.h5", np.array(rows[n], dtypes[n]), **options) for n in (0, 1)
        ]
        assert read_all(HDF5Dataset(paths, "x")) == [{"p": p, "q": q} for [(p, q)] in rows]


def test_keys_may_be_left_out_where_that_is_clear(path, tmp_path):
    assert HDF5Dataset(write(path, np.arange(4)))[3] == 3
    assert set(HDF5Dataset(write_shards(tmp_path))[0]) == {"g/x", "y", "z", "name"}
    with h5py.File(path, "a") as file:
        file["other"] = np.zeros((5, 2))
    with pytest.raises(OptionError, match=r"not clear.*'other' \(5, 2\), 'x' \(4,\)"):
        HDF5Dataset(path)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ("labels", OptionError, r"part0\.h5' has no dataset 'labels'.*'g/x' \(30, 6\), 'name'"),
        ("g", OptionError, r"a group.*'g/x'"),
        ("y/deeper", OptionError, "has no dataset"),
        ("version", DataError, "no first axis"),
        ([], OptionError, "empty"),
        ({"y", "z"}, OptionTypeError, "keys must be"),
        (["y", 0], OptionTypeError, "keys must be"),
        (b"y", OptionTypeError, "keys must be"),
    ],
)
def test_wrong_keys_are_explained(tmp_path, keys, error, message):
    with pytest.raises(error, match=message):
        HDF5Dataset(write_shards(tmp_path, 1), keys)
    assert open_under(tmp_path) == 0


def test_keys_and_files_must_agree(path, tmp_path):
    other = write(tmp_path / "other.h5", np.zeros((4, 2), "f4"))
    with h5py.File(write(path, np.zeros((4, 3), "f4")), "a") as file:
        file["y"] = np.arange(5)
    with pytest.raises(DataError, match="'x' has 4 rows but 'y' has 5"):
        HDF5Dataset(path, ["x", "y"])
    with pytest.raises(DataError, match=r"float32\[3\] in .*data.h5' but float32\[2\] in .*other"):
        HDF5Dataset([path, other], "x")


def test_hundreds_of_files_keep_few_open(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    dataset = HDF5Dataset(write_shards(tmp_path, 200, 7), ["y", "z"])
    assert open_under(tmp_path) == 0
    batches = np.random.default_rng(0).permutation(1400).reshape(-1, 50)
    with ThreadPoolExecutor(4) as pool:
        for indices, (y, z) in zip(batches, pool.map(dataset.get_batch, batches), strict=True):
            assert y.tolist() == z.tolist() == indices.tolist()
    assert 0 < open_under(tmp_path) <= 64 // 4 + 64 // 16 + 4


def test_a_missing_filter_is_named(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (4,), "i4", compression=40_000, allow_unknown_filter=True)
    with pytest.raises(DataError, match=r"filter 40000.*hdf5plugin"):
        HDF5Dataset(path, "x")


def test_too_many_chunks_are_refused_at_once(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (10**12,), "u1", chunks=(1,))
    with pytest.raises(DataError, match="1000000000000 chunks"):
        HDF5Dataset(path, "x")


# Other files


def write_virtual(path, pieces, shape=(20, 6), dtype="f4"):
    layout = h5py.VirtualLayout(shape, dtype)
    for here, name, there in pieces:
        source = h5py.VirtualSource(name, "g/x", (30, 6), "f4")
        layout[here] = source if there is None else source[there]
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("x", layout)
    return path


def test_a_virtual_dataset_is_read_from_its_sources(tmp_path):
    write_shards(tmp_path)
    pieces = [(np.s_[30 + 11 * n : 41 + 11 * n], f"part{n}.h5", np.s_[5:16]) for n in range(4)]
    path = write_virtual(tmp_path / "part3.h5", [*pieces, (np.s_[:30], ".", None)], (74, 6))
    assert_like_h5py(path, way=f"{DECODED} and {IN_PLACE} and {H5PY}")
    layout = h5py.VirtualLayout((25, 6), "f4")
    layout[:] = h5py.VirtualSource("part3.h5", "x", (74, 6))[35:60]
    with h5py.File(tmp_path / "nested.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_like_h5py(tmp_path / "nested.h5")


@pytest.mark.parametrize(
    ("pieces", "dtype", "message"),
    [
        ([(np.s_[:10], "part0.h5", np.s_[:10])], "f4", "no source for row 10"),
        ([(np.s_[10:], "part0.h5", np.s_[:10])], "f4", "no source for row 0"),
        ([(np.s_[:], "part0.h5", np.s_[:20])] * 2, "f4", "two sources for row 0"),
        ([(np.s_[::2], "part0.h5", np.s_[:10])], "f4", "a run of whole rows"),
        ([(np.s_[:, :3], "part0.h5", np.s_[:20, :3])], "f4", "a run of whole rows"),
        ([(np.s_[:], "part0.h5", np.s_[:20])], "f8", r"needs 20 rows of float64\[6\]"),
        ([(np.s_[:], "short.h5", np.s_[:20])], "f4", r"needs 20 rows.*float32\[3, 6\]"),
        ([(np.s_[:], "gone.h5", np.s_[:20])], "f4", r"gone\.h5', which does not exist"),
        ([(np.s_[:], "../up.h5", np.s_[:20])], "f4", "outside the folders"),
    ],
)
def test_other_virtual_datasets_are_refused(path, tmp_path, pieces, dtype, message):
    write_shards(tmp_path, 1)
    with h5py.File(tmp_path / "short.h5", "w") as file:
        file["g/x"] = np.zeros((3, 6), "f4")
    with pytest.raises(al.LoaderError, match=rf"'/x' in .*data\.h5.*{message}"):
        HDF5Dataset(write_virtual(path, pieces, dtype=dtype), "x")
    assert open_under(tmp_path) == 0


def test_a_virtual_dataset_that_grows_is_refused(path):
    layout = h5py.VirtualLayout((1,), "i8", maxshape=(None,))
    source = h5py.VirtualSource("a.h5", "x", (1,), maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(DataError, match="grows with its sources"):
        HDF5Dataset(path, "x")


def test_external_links_are_followed_within_the_folder(tmp_path):
    (folder := tmp_path / "set" / "parts").mkdir(parents=True)
    write_shards(folder, 2)
    outside, path = write(tmp_path / "outside.h5", np.arange(3)), folder.parent / "index.h5"
    with h5py.File(path, "w") as file:
        file["group"] = h5py.ExternalLink("parts/part1.h5", "/g")
        file["soft"] = h5py.SoftLink("/group/x")
        file["moved"] = h5py.ExternalLink(str(tmp_path / "old" / "index.h5"), "soft")
        file["outside"] = h5py.ExternalLink(str(outside), "x")
        file["loop"] = h5py.ExternalLink("index.h5", "loop")
        file["gone"] = h5py.ExternalLink("gone.h5", "x")
        file["wrong"] = h5py.ExternalLink("parts/part1.h5", "w")
        file.create_dataset("raw", (8,), "u1", external=[(str(outside), 0, 8)])
    for key in ("group/x", "soft", "moved"):
        dataset = assert_like_h5py(path, key, DECODED)
        assert readers_of(dataset).locate(0) == str(folder / "part1.h5")
    for key, error, message in [
        ("outside", DataError, "outside the folders"),
        ("loop", DataError, "loop of external links"),
        ("gone", MissingFileError, "does not exist"),
        ("wrong", DataError, r"no dataset 'w', which 'wrong' of '/' in .*index\.h5"),
        ("raw", DataError, "external storage"),
    ]:
        with pytest.raises(error, match=message):
            HDF5Dataset(path, key)


# Damage


@pytest.mark.parametrize(
    ("options", "at"),
    [
        (GZIP, 9),
        (GZIP, -1),
        ({"fletcher32": True}, 9),
        ({"fletcher32": True, **GZIP}, -1),
        ({"fletcher32": True, "compression": "lzf"}, 9),
    ],
)
def test_a_corrupt_chunk_names_its_rows_and_spares_the_rest(path, options, at):
    with h5py.File(write(path, numbers(), chunks=(4, 5, 3), **options)) as file:
        chunk = file["x"].id.get_chunk_info_by_coord((8, 0, 0))
    flip(path, chunk.byte_offset + at % chunk.size)
    dataset = HDF5Dataset(path, "x")
    batches, message = [], r"'/x' in .*data\.h5' is damaged at rows 8 to 11"
    with al.DataLoader(dataset, 4) as loader, pytest.raises(DataError, match=message):
        batches.extend(loader)
    assert np.array_equal(np.concatenate(batches), numbers()[:8])
    assert np.array_equal(dataset.get_batch(range(12, 23)), numbers()[12:])


@pytest.mark.parametrize("size", [12, 17, 10**7])
def test_a_chunk_of_the_wrong_size_is_an_error(path, size):
    with h5py.File(path, "w") as file:
        stored = file.create_dataset("x", (4,), "i4", chunks=(4,), **GZIP).id
        stored.write_direct_chunk((0,), zlib.compress(bytes(size)))
    with pytest.raises(DataError, match="damaged at rows 0 to 3"):
        HDF5Dataset(path, "x")[0]


@pytest.mark.parametrize("layout", ["contiguous", "plain chunks", "gzip"])
def test_an_address_past_the_end_is_refused(path, layout):
    with h5py.File(write(path, numbers(), **LAYOUTS[layout][1])) as file:
        offset = file["x"].id.get_offset() or file["x"].id.get_chunk_info(1).byte_offset
    data = path.read_bytes()
    old, new = (number.to_bytes(8, "little") for number in (offset, len(data) - 8))
    if layout == "contiguous":  # its size follows it
        old, new = (address + numbers().nbytes.to_bytes(8, "little") for address in (old, new))
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))
    with pytest.raises(DataError, match=r"data\.h5.*damaged"):
        HDF5Dataset(path, "x")


@pytest.mark.parametrize("layout", ["contiguous", "plain chunks", "gzip", "lzf"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 2100), "went from"),
        (lambda path: os.utime(path, ns=(0, 0)), "rewritten or replaced"),
        (os.remove, "was removed"),
    ],
)
def test_a_changed_file_is_an_error(path, layout, change, message):
    dataset = HDF5Dataset(write(path, numbers(), **LAYOUTS[layout][1]), "x")
    dataset.get_batch([0, 1, 2])
    change(path)
    with pytest.raises(al.LoaderError, match=rf"data\.h5.*{message}"):
        dataset.get_batch([20, 21, 22])


def test_a_truncated_file_is_refused(path):
    os.truncate(write(path, numbers()), path.stat().st_size - 1)
    with pytest.raises(DataError, match=r"data\.h5.*truncated"):
        HDF5Dataset(path, "x")


# Through the loader


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
async def test_threads_read_the_right_rows_off_the_loop(tmp_path, monkeypatch, shuffle):
    dataset, threads = HDF5Dataset(write_shards(tmp_path, 8), ["g/x", "y", "z"]), set()
    assert dataset[7][1] == 7
    reading = _h5.H5File.reading

    def watched(file):
        threads.add(threading.current_thread())
        return reading(file)

    monkeypatch.setattr(_h5.H5File, "reading", watched)
    async with al.DataLoader(dataset, 16, shuffle=shuffle, num_workers=4) as loader:
        x, y, z = map(np.concatenate, zip(*[batch async for batch in loader], strict=True))
    assert x[:, 5].tolist() == y.tolist() == z.tolist()
    assert sorted(y) == list(range(240))
    assert (y.tolist() != list(range(240))) == bool(shuffle)
    assert threads and threading.current_thread() not in threads
    assert open_under(tmp_path) == 0


async def test_gzip_is_read_while_another_thread_holds_h5pys_lock(path):
    data = numbers(shape=(24, 5))
    dataset = HDF5Dataset(write(path, data, chunks=(4, 5), shuffle=True, **GZIP), "x")
    with h5py._objects.phil:
        async with al.DataLoader(dataset, 24) as loader:
            batch = await asyncio.wait_for(anext(aiter(loader)), 30)
    assert np.array_equal(batch, data)


def test_blocks_decode_each_chunk_once_and_a_full_shuffle_warns(path, monkeypatch):
    monkeypatch.setattr(_blocks, "CACHE_BYTES", 64_000)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=numbers("f8", (8000, 8)), chunks=(20, 8), **GZIP)
        file.create_dataset("y", data=np.arange(8000), chunks=(999,), **GZIP)
    decoded, undo = [], _h5_filters.undo
    monkeypatch.setattr(_h5_filters, "undo", lambda *args: decoded.append(undo(*args)))

    def epoch(shuffle):
        decoded.clear()
        with al.DataLoader(HDF5Dataset(path, ["x", "y"]), 16, shuffle=shuffle) as loader:
            assert sorted(n for _, y in loader for n in y) == list(range(8000))
        return len(decoded)

    assert epoch("blocks") <= 1.2 * (400 + 9)
    with pytest.warns(UserWarning, match="blocks"):
        assert epoch(True) > 3 * 400


def test_public_files_give_what_h5py_gives(public_data):
    checked = refused = 0
    for path in [*public_data.glob("h5py/*.h5"), *public_data.glob("pyfive/*.hdf5")]:
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            keys = [name for name in names if isinstance(file[name], h5py.Dataset)]
        if not keys:
            with pytest.raises(OptionError, match="no dataset with rows"):
                HDF5Dataset(path)
        for key in keys:
            if path.name == "references.hdf5" and "ref" in key:
                with pytest.raises(DataError, match="holds references"):
                    HDF5Dataset(path, key)
                refused += 1
            else:
                assert_like_h5py(path, key)
                checked += 1
    assert checked > 40 and refused == 4


@pytest.mark.parametrize("layout", ["contiguous", "plain chunks", "gzip", "lzf"])
def test_a_file_that_is_open_for_writing_gives_its_latest_rows(tmp_path, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("x", data=numbers(), **LAYOUTS[layout][1])
        file.flush()
        stored[:4] = 100
        first = HDF5Dataset(tmp_path / "a.h5")
        second = HDF5Dataset(tmp_path / "a.h5")
        assert read_all(first) == read_all(second) == stored[:].tolist()
        assert first[3].min() == 100


@pytest.mark.parametrize("at_once", [2, 99])
@pytest.mark.parametrize(("shift", "value"), [(0, 4), (0, 400), (16, 2**64 - 9)])
def test_a_chunk_listed_twice_or_outside_the_data_is_refused(
    path, monkeypatch, at_once, shift, value
):
    monkeypatch.setattr("asyncloader.datasets._formats.hdf5.parts._LISTED_AT_ONCE", at_once)
    with h5py.File(path, "w", libver="earliest") as file:
        dataset = file.create_dataset("x", data=np.arange(20), chunks=(4,), **GZIP)
        offset = dataset.id.get_chunk_info(2).byte_offset
    assert read_all(HDF5Dataset(path)) == list(range(20))
    data = bytearray(path.read_bytes())
    at = data.index(np.array([8, 0, offset], "<u8").tobytes()) + shift  # its first row, and offset
    data[at : at + 8] = value.to_bytes(8, "little")
    path.write_bytes(data)
    with pytest.raises(DataError, match="impossible chunk"):
        HDF5Dataset(path)
