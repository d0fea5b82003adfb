import gzip
import io
import os
import pickle
import random
import shutil
import subprocess
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import TarDataset
from asyncloader.datasets._blocks import _cache as _blocks
from asyncloader.datasets._formats.tar import index as _tar_index
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError, OptionError, OptionTypeError
from tests.datasets.formats.tar_files import COMPRESS, entry, pairs, sample, tar_bytes, write
from tests.datasets.support import open_under, read, read_all

every_codec = pytest.mark.parametrize("codec", COMPRESS)
both_ways = pytest.mark.parametrize("codec", ["plain", "gzip"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shard.tar"


def by_webdataset(path):
    rules = pytest.importorskip("webdataset.tariterators")
    with path.open("rb") as stream:
        samples = list(
            rules.group_by_keys(rules.tar_file_expander([{"url": "", "stream": stream}]))
        )
    return [{name: value for name, value in each.items() if name != "__url__"} for each in samples]


@pytest.mark.parametrize(("name", "count"), [("sample.tgz", 90), ("mpdata.tar", 100)])
def test_public_shards_give_what_webdataset_gives(public_data, name, count):
    path = public_data / "webdataset" / name
    samples = read_all(TarDataset(path))
    assert len(samples) == count
    assert samples == by_webdataset(path)


@given(st.lists(st.sampled_from(["a", "B", ".", "/", "__", " ", "é"]), min_size=1, max_size=9))
def test_names_split_as_in_webdataset(parts):
    rules = pytest.importorskip("webdataset.tariterators")
    name = "".join(parts)
    expected = rules.base_plus_ext(name)
    if not name.startswith("__") and "/._" not in name:
        split = _tar_index.split_name(name.encode())
        assert (tuple(part.decode() for part in split) if split else (None, None)) == expected


def test_dots_case_and_meta_files_follow_webdataset(path):
    keys = ["v1.0/a", "./b", "__c/d", "e/__f__/g", "__/h", "UPPER"]
    ignored = ["__meta__/x.jpg", "__a.b__", "____/y.jpg", "README", "v1.0/LICENSE", ".hidden.jpg"]
    write(path, [*ignored, *(f"{key}.{field}" for key in keys for field in ("JPG", "seg.png"))])
    samples = read_all(TarDataset(path))
    assert [each["__key__"] for each in samples] == keys
    assert samples[0].keys() == {"__key__", "jpg", "seg.png"}
    assert samples == by_webdataset(path)


@every_codec
def test_compression_is_told_by_content_and_any_order_can_be_read(path, codec):
    dataset = TarDataset(write(path, pairs(range(5)), codec))
    assert read(dataset, [4, 0, 4, 2]) == [sample(n) for n in (4, 0, 4, 2)]
    assert dataset[-1] == sample(4)
    assert repr(dataset) == f"TarDataset(5 samples, fields=['cls', 'jpg'], 1 {codec} shard)"
    assert (readers_of(dataset).blocks.nbytes > 0) == (codec != "plain")


@every_codec
def test_members_larger_than_a_read_and_empty_ones_are_whole(path, codec):
    contents = [random.Random(0).randbytes(600_000), b"", bytes(900_000), b"x" * 512]
    write(path, [(f"{n}.bin", content) for n, content in enumerate(contents)], codec)
    assert [each["bin"] for each in read_all(TarDataset(path))] == contents


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "xz"])
def test_streams_joined_by_a_parallel_compressor_are_all_read(path, codec):
    data = tar_bytes(pairs(range(9)))
    parts = [COMPRESS[codec](data[start : start + 3000]) for start in range(0, len(data), 3000)]
    path.write_bytes(b"".join(parts) + bytes(8))
    assert read_all(TarDataset(path)) == [sample(n) for n in range(9)]


@both_ways
def test_members_of_a_sample_need_not_be_adjacent(path, codec):
    write(path, [f"{n}.{field}" for field in ("jpg", "cls") for n in range(40)], codec)
    assert read_all(TarDataset(path)) == [sample(n) for n in range(40)]


def test_shards_of_mixed_kinds_may_be_empty_or_repeat_keys(tmp_path):
    shards = {"plain": [0, 1], "gzip": [0, 2], "bzip2": [], "xz": [3]}
    paths = [write(tmp_path / codec, pairs(keys), codec) for codec, keys in shards.items()]
    dataset = TarDataset([*paths, write(tmp_path / "last", pairs([4]))])
    assert read(dataset, [5, 3, 0, 4, 2, 1]) == [sample(n) for n in (4, 2, 0, 3, 0, 1)]
    assert readers_of(dataset).blocks.bounds.tolist() == [0, 2, 4, 4, 5, 6]
    assert readers_of(dataset).locate(4) == f"{paths[3]}, key '3'"


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_and_foreign_names_survive_each_format(path, format):
    keys = ["d" * 120 + "/" + "e" * 80, "f" * 96, "写真/ñandú", "latin-\udce9", "BZh91AY&SY"][::-1]
    if format != tarfile.USTAR_FORMAT:
        keys.append("long" * 200)
    write(path, [entry("folder.d", tarfile.DIRTYPE), *pairs(keys)], format=format)
    assert read_all(TarDataset(path)) == [sample(key) for key in keys]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar command")
def test_a_folder_packed_by_the_tar_command_is_read(tmp_path, path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ["a.jpg", "a.cls", "b" * 150 + ".jpg"]:
        (folder / name).write_text(name)
    os.link(folder / "a.cls", folder / ("b" * 150 + ".cls"))
    subprocess.run(["tar", "-cf", path, "-C", folder, "."], check=True)
    samples = sorted(read_all(TarDataset(path)), key=lambda each: each["__key__"])
    assert [(each["__key__"], each["cls"]) for each in samples] == [
        ("./a", b"a.cls"),
        ("./" + "b" * 150, b"a.cls"),
    ]


@both_ways
def test_hard_links_give_their_targets_bytes(path, codec):
    links = [("b.cls", "a.cls"), ("c.cls", "b.cls"), ("d.cls", "t" * 200)]
    links = [entry(name, tarfile.LNKTYPE, target) for name, target in links]
    write(path, [("a.cls", b"1"), ("t" * 200, b"2"), *links], codec)
    assert [each["cls"] for each in read_all(TarDataset(path))] == [b"1", b"1", b"1", b"2"]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_without_data_is_never_followed(tmp_path, path, kind):
    (tmp_path / "outside").write_text("other")
    write(path, ["a.cls", entry("a.jpg", kind, str(tmp_path / "outside"))])
    with pytest.raises(DataError, match=r"'a\.jpg' is a link to .*--dereference"):
        TarDataset(path)
    assert read_all(TarDataset(path, "cls")) == [sample("a", ["cls"])]


def test_what_macos_adds_is_left_out(path):
    litter = ["._x", "x/._a.jpg", "x/._a.cls", "x/.DS_Store", "__MACOSX/x/._a.jpg"]
    assert read_all(TarDataset(write(path, [*litter, *pairs(["x/a"])]))) == [sample("x/a")]


def test_nothing_is_unpickled_or_extracted(tmp_path, path):
    content = pickle.dumps([1, 2])
    assert TarDataset(write(path, [("./a.pyd", content)]))[0]["pyd"] == content
    assert list(tmp_path.iterdir()) == [path]


def test_an_unusual_sample_is_named_with_its_members_and_fields(path):
    write(path, ["take 2.0.wav", "take 1.wav", "take 3.wav"])
    with pytest.raises(DataError) as caught:
        TarDataset(path)
    for part in [str(path), "'take 2'", "['0.wav']", "['take 2.0.wav']", "['wav']", "fields="]:
        assert part in str(caught.value)


def test_fields_choose_members_and_incomplete_samples_go_only_on_request(path):
    write(path, ["README.md", "0.jpg", "0.cls", "0.txt", "1.PNG", "1.cls", "2.jpg"])
    with pytest.raises(DataError, match=r"\['README.md'\], and lacks \['cls', 'jpg;png'\]"):
        TarDataset(path, ["jpg;png", "cls"])
    dataset = TarDataset(path, ["__key__", "JPG;png", "cls"], skip_incomplete=True)
    assert dataset.fields == ("jpg", "cls")
    assert read_all(dataset) == [sample(0), {**sample(1), "jpg": b"1.PNG"}]
    with pytest.raises(DataError, match="holds no sample"):
        TarDataset(path, "wav", skip_incomplete=True)


@pytest.mark.parametrize("again", ["0.jpg", "0.JPG", "0.__key__"])
def test_a_field_given_twice_is_refused_unless_left_out(path, again):
    write(path, [*pairs([0, 1]), again])
    with pytest.raises(DataError, match=rf"fields \['cls', 'jpg'\].* member '{again}' gives it"):
        TarDataset(path)
    assert len(TarDataset(path, "cls")) == 2


def test_shards_must_agree_in_their_fields(tmp_path):
    paths = [write(tmp_path / "a.tar", pairs([0])), write(tmp_path / "b.tar", ["1.jpg"])]
    with pytest.raises(DataError, match=r"b\.tar', the sample '1' has the fields \['jpg'\]"):
        TarDataset(paths)
    assert len(TarDataset(paths, "jpg")) == 2


@pytest.mark.parametrize("fields", [[], ["jpg", "JPG;png"], "__key__", 3, [b"jpg"], {"a", "b"}])
def test_bad_fields_are_refused(path, fields):
    with pytest.raises((OptionError, OptionTypeError), match="fields must"):
        TarDataset(path, fields)


def test_skipping_needs_fields(path):
    with pytest.raises(OptionError, match="needs fields"):
        TarDataset(path, skip_incomplete=True)


def test_a_cut_anywhere_before_the_end_marker_is_an_error(path):
    data = tar_bytes(["0.cls", "1.cls", "é.cls"])
    for size in range(512, 4096 + 512, 64):
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=r"shard\.tar' is truncated .* member '[01é]\.cls'"):
            TarDataset(path)


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "xz"])
def test_a_cut_or_a_flipped_bit_in_compressed_data_is_an_error(path, codec):
    data = COMPRESS[codec](
        tar_bytes([(f"{n}.x", random.Random(n).randbytes(99)) for n in range(9)])
    )
    for place in [*range(16, len(data), 97), len(data) - 2]:
        flipped = data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]
        for damaged in (data[:place], flipped):
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=r"shard\.tar"):
                TarDataset(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:1024] + b"9" + data[1025:], "byte 1024 has the wrong checksum"),
        (lambda data: data[:1024] + bytes(512) + data[1536:], "data follows the end marker"),
        (lambda data: data + data, "joined with `cat`"),
        (lambda data: data[:1024] + bytes(2 << 20), "unfinished download"),
        (lambda data: data.replace(b" path=", b" path:"), "pax header is malformed"),
        (lambda data: data[:3072] + bytes(2048), "byte 3072 is blank"),
    ],
)
@both_ways
def test_damage_never_shortens_the_dataset(path, codec, damage, cause):
    path.write_bytes(COMPRESS[codec](damage(tar_bytes(["0.cls", "1.cls", "é.cls"]))))
    with pytest.raises(DataError, match=rf"shard\.tar' .* member '[01é]\.cls': .*{cause}"):
        TarDataset(path)


@both_ways
def test_another_kind_of_file_is_named(path, codec):
    path.write_bytes(COMPRESS[codec](b"<html>Not found</html>"))
    with pytest.raises(DataError, match=r"not a tar file\. It looks like a web page"):
        TarDataset(path)


def test_sparse_members_are_refused(path):
    in_pax = tarfile.TarInfo("a.bin")
    in_pax.pax_headers = {"GNU.sparse.major": "1"}
    for member in (in_pax, entry("a.bin", tarfile.GNUTYPE_SPARSE)):
        with pytest.raises(DataError, match=r"'a\.bin' is a sparse file"):
            TarDataset(write(path, [member]))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_of_nine_gigabytes_is_passed_in_a_plain_shard_and_is_a_bomb_in_gzip(path, format):
    huge = tarfile.TarInfo("a.bin")
    huge.size = 9 << 30
    with path.open("wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)  # a hole, which takes no room
        file.write(tar_bytes(["b.bin"]))
    assert TarDataset(path)[1] == sample("b", ["bin"])
    path.write_bytes(gzip.compress(huge.tobuf(format) + bytes(1 << 20)))
    with pytest.raises(DataError, match=r"more than 2147483648 bytes .*'a\.bin'"):
        TarDataset(path)


def test_the_limit_counts_all_members_of_a_shard(path):
    write(path, pairs(range(10)), "xz")
    assert len(TarDataset(path, max_unpacked_bytes=20 * 1024)) == 10
    with pytest.raises(DataError, match="raise max_unpacked_bytes"):
        TarDataset(path, max_unpacked_bytes=20 * 1024 - 1)


def test_an_enormous_name_is_refused(path):
    with pytest.raises(DataError, match="the limit is 1048576"):
        TarDataset(write(path, [("n" * (2 << 20), b"")], "gzip"))


@both_ways
def test_a_shard_that_changes_is_an_error_that_names_it(path, codec):
    dataset = TarDataset(write(path, pairs(range(30)), codec))
    write(path, pairs(range(3)), codec)
    with pytest.raises(DataError, match=r"shard\.tar.* after the dataset was made"):
        dataset[1]


@both_ways
def test_threads_and_copies_read_the_right_members(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(_blocks, "CACHE_BYTES", 4000)
    for shard in range(6):
        write(tmp_path / f"{shard}.tar", pairs(range(20 * shard, 20 * shard + 20)), codec)
    dataset = TarDataset(tmp_path / "*.tar")
    order = random.Random(0).choices(range(120), k=300)
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(reader.__getitem__, order)) == [sample(n) for n in order]


def test_the_index_takes_a_few_bytes_a_sample(tmp_path):
    paths = [write(tmp_path / "a.tar", pairs(range(1000, 2000)))] * 10
    TarDataset(paths[0])
    tracemalloc.start()
    try:
        dataset = TarDataset(paths)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    stated = 4 + 8 + 16 * 2  # the key, its bound, and two fields
    assert held / len(dataset) < 1.6 * stated


@both_ways
@pytest.mark.parametrize("shuffle", [True, "blocks"])
async def test_a_shuffled_epoch_gives_each_sample_once_and_closes_the_files(
    tmp_path, codec, shuffle
):
    for shard in range(4):
        write(tmp_path / f"s-{shard:02}.tar", pairs(range(9 * shard, 9 * shard + 9)), codec)
    dataset = TarDataset(tmp_path / "s-{00..03}.tar")
    async with al.DataLoader(dataset, 8, shuffle=shuffle) as loader:
        rows = [row async for b in loader for row in zip(b["__key__"], b["jpg"], strict=True)]
    stored = [(str(n), f"{n}.jpg".encode()) for n in range(36)]
    assert sorted(rows) == sorted(stored)
    assert rows != stored
    assert open_under(tmp_path) == 0


def test_an_error_in_a_transform_names_the_shard_and_the_key(path):
    dataset = TarDataset(write(path, [("a.cls", b"1"), ("b.cls", b"one")]))
    with (
        al.DataLoader(dataset, 2, transform=lambda each: int(each["cls"])) as loader,
        pytest.raises(ValueError, match=r"shard\.tar, key .*b"),
    ):
        list(loader)


def random_archive(rng):
    """Samples in any order, among links, folders and files of no sample."""
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    folders = ["", "./", "v1.0/", "_a/", "é\udce9/", "d" * 90 + "/"]
    folders += ["long/" * 70] * (format != tarfile.USTAR_FORMAT)
    keys = [f"{rng.choice(folders)}{number:09}" for number in range(rng.randint(1, 12))]
    names = [f"{key}.{field}" for key in keys for field in ("JPG", "seg.png")] + ["README", "v1.0"]
    rng.shuffle(names)
    buffer, targets = io.BytesIO(), []
    with tarfile.open(fileobj=buffer, mode="w", format=format, encoding="utf-8") as archive:
        for name in names:
            info = entry(name, tarfile.DIRTYPE if name == "v1.0" else tarfile.REGTYPE)
            if info.isreg() and targets and rng.random() < 0.2:
                info.type, info.linkname = tarfile.LNKTYPE, rng.choice(targets)
            elif info.isreg():
                info.size = rng.choice([0, 1, 511, 512, 513, 9000])
                targets += [name] * (format != tarfile.USTAR_FORMAT or len(name) < 90)
            info.mtime = rng.choice([1, rng.random() * 1e9])
            extras = [("atime", "1.5"), ("size", str(info.size)), ("comment", "\n12 size=999")]
            info.pax_headers = dict(rng.sample(extras, rng.randint(0, 2)))
            archive.addfile(info, io.BytesIO(rng.randbytes(info.size)))
    return buffer.getvalue()


def by_tarfile(data):
    samples = {}
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        for info in archive.getmembers():
            folder, slash, name = info.name.rpartition("/")
            if "." in name and not info.isdir():
                stem, field = name.split(".", 1)
                sample = samples.setdefault(key := folder + slash + stem, {"__key__": key})
                sample[field.lower()] = archive.extractfile(info).read()
        return list(samples.values()), archive.getmembers()


@pytest.mark.parametrize("seed", range(30))
def test_random_archives_give_what_tarfile_gives_and_damage_is_refused(path, seed):
    rng = random.Random(seed)
    data, compress = random_archive(rng), COMPRESS[rng.choice(["plain", "gzip"])]
    samples, infos = by_tarfile(data)
    path.write_bytes(compress(data))
    assert read_all(TarDataset(path)) == samples
    header = rng.choice([info.offset_data - 512 for info in infos if info.offset_data > 512])
    place = header + rng.choice([*range(148), *range(156, 512)])
    flipped = data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
    for damaged, cause in [
        (flipped, f"byte {header} has the wrong"),
        (data[:place], "ends before"),
    ]:
        path.write_bytes(compress(damaged))
        with pytest.raises(DataError, match=cause):
            TarDataset(path)
