import pickle
import threading
import traceback

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.datasets import open_files
from tests.datasets.formats import megatron_files
from tests.datasets.io.compressors import COMPRESS
from tests.datasets.io.remote.hub import REPOSITORY, TOKEN, Hub
from tests.datasets.io.remote.support import MIB, noise, saved, whole
from tests.datasets.io.test_every_source import FORMATS
from tests.datasets.support import read


@pytest.fixture
def hub(server, monkeypatch):
    """The library's own defaults also point at it, so that no request can go elsewhere."""
    import huggingface_hub
    from huggingface_hub import constants

    with Hub(server) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_another_token")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        huggingface_hub.close_session()
        hub.shutdown()


def opened(hub, path, **options):
    return open_files(REPOSITORY + path, storage_options=hub.options, **options)


def parquet(*numbers):
    return saved(lambda buffer: pq.write_table(pa.table({"n": numbers}), buffer))


PARTS = [f"data/part-{n}.bin" for n in range(11)]
ODD = "data/deep/a b#%41é.bin"


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/data/part-3.bin", PARTS[3:4]),
        (f"/{ODD}", [ODD]),
        ("/data/*.bin", PARTS),
        ("/data/part-{9..10}.bin", PARTS[9:]),
        ("/**/a*.bin", [ODD]),
        ("/data/", [ODD, *PARTS]),
        ("/data", [ODD, *PARTS]),
        ("", [ODD, *PARTS, "small.txt"]),
    ],
)
def test_files_folders_globs_and_braces_are_found_over_several_pages(hub, path, names):
    hub.push({name: name.encode() for name in [*PARTS, ODD, "small.txt", ".gitattributes"]})
    files = opened(hub, path)
    assert [file.path for file in files] == [f"{REPOSITORY}/{name}" for name in names]
    assert [whole(file).decode() for file in files] == names


@pytest.mark.parametrize("written", ["v1", "refs/convert/parquet", "refs/pr/3", "team%2Fdraft"])
def test_a_revision_follows_the_name(hub, written):
    hub.push({"a/b.bin": b"main"})
    commit = hub.push({"a/b.bin": b"other"}, written.replace("%2F", "/"))
    for path in (f"@{written}/a/b.bin", f"@{written}", f"@{commit}/a/*"):
        assert [(whole(file), file.version) for file in opened(hub, path)] == [(b"other", commit)]


def test_a_push_changes_neither_a_dataset_nor_its_pickle_nor_what_the_cache_gives(hub, tmp_path):
    hub.push({"a.bin": b"old"})
    options = {"storage_options": hub.options, "cache": tmp_path}
    made = [al.datasets.FileDataset(f"{REPOSITORY}/{p}", **options) for p in ("a.bin", "*.bin")]
    made.append(al.datasets.FileDataset(f"{REPOSITORY}/a.bin", storage_options=hub.options))
    hub.push({"a.bin": b"new"})
    assert [d[0] for d in [*pickle.loads(pickle.dumps(made)), *made]] == [b"old"] * 6
    assert al.datasets.FileDataset(f"{REPOSITORY}/a.bin", **options)[0] == b"new"


def test_worker_processes_read_the_pinned_commit(hub):
    hub.push({"rows.npy": saved(np.save, np.arange(8))})
    rows = al.datasets.NpyDataset(f"{REPOSITORY}/rows.npy", storage_options=hub.options)
    hub.push({"rows.npy": saved(np.save, -np.arange(8))})
    with al.DataLoader(rows, 4, transform=int, num_workers=1, executor="process") as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(8))


def test_a_file_that_another_links_to_comes_from_the_same_commit(hub):
    def hdf5(value):
        def write(buffer):
            with h5py.File(buffer, "w") as file:
                file["x"] = value

        return saved(write)

    link = hdf5(h5py.ExternalLink("b.h5", "x"))
    old, new = ({"a.h5": link, "b.h5": hdf5([number])} for number in (1, 2))
    hub.push(old)
    hub.storage.fault = lambda request: hub.push(new) and None
    assert al.datasets.HDF5Dataset(f"{REPOSITORY}/a.h5", "x", storage_options=hub.options)[0] == 1


@pytest.mark.parametrize("name", FORMATS)
def test_row_formats_are_read(hub, name):
    _, content, options, rows = FORMATS[name]
    hub.push({"data": content})
    dataset = al.datasets.open(f"{REPOSITORY}/data", storage_options=hub.options, **options)
    assert read(dataset, [3, 0]) == [rows[3], rows[0]]


def test_a_saved_folder_and_megatrons_pairs_are_read(hub, tmp_path):
    import datasets

    datasets.Dataset.from_dict({"n": [1, 2]}).save_to_disk(tmp_path / "saved")
    megatron_files.write(tmp_path / "corpus")
    local = (path for path in tmp_path.rglob("*") if path.is_file())
    hub.push({str(path.relative_to(tmp_path)): path.read_bytes() for path in local})
    table = al.datasets.ArrowDataset(f"{REPOSITORY}/saved", storage_options=hub.options)
    assert [table[n]["n"] for n in range(2)] == [1, 2]
    corpus = al.datasets.MegatronDataset(f"{REPOSITORY}/corpus", storage_options=hub.options)
    assert read(corpus, [1, 0]) == read(al.datasets.MegatronDataset(tmp_path / "corpus"), [1, 0])


def test_a_stream_reads_compressed_shards(hub):
    hub.push({f"{n}.jsonl.zst": COMPRESS[".zst"](b'{"n": %d}\n' % n) for n in range(5)})
    stream = al.datasets.JSONLStream(f"{REPOSITORY}/*.zst", storage_options=hub.options)
    with al.DataLoader(stream, 5) as loader:
        assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2, 3, 4]]


def test_open_reads_a_repository_of_tables_past_its_card(hub):
    hub.push({"README.md": b"# Card", "d/0.parquet": parquet(1, 2), "d/1.parquet": parquet(3)})
    table = al.datasets.open(REPOSITORY, storage_options=hub.options)
    assert [table[n]["n"] for n in range(len(table))] == [1, 2, 3]


def test_a_folder_of_several_splits_is_refused(hub):
    hub.push({"data/train-0.parquet": parquet(1), "data/test-0.parquet": parquet(2)})
    with pytest.raises(ValueError, match="several splits"):
        al.datasets.ParquetDataset(REPOSITORY, storage_options=hub.options)
    assert len(al.datasets.ParquetDataset(f"{REPOSITORY}/*/*", storage_options=hub.options)) == 2


def test_the_hub_is_asked_once_for_a_file_and_once_more_when_its_address_expires(hub):
    data = noise(4 * MIB)
    hub.push({"a.bin": data})
    (file,) = opened(hub, "/*.bin")
    starts = range(0, len(data), MIB // 2)
    for asked in (1, 2):
        for _ in range(2):
            assert file.read_ranges(starts, [9] * 8) == [data[at : at + 9] for at in starts]
            file.release()
        assert hub.count_of("resolve") == asked
        hub.signature += 1


def test_a_fresh_address_that_is_refused_is_an_error_without_its_signature(hub):
    hub.push({"a.bin": b"a"})
    hub.storage.fault = lambda request: 403
    with pytest.raises(OSError, match=r"owner/name/a\.bin.*403") as raised:
        opened(hub, "/a.bin")
    assert "secret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("from_environment", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, from_environment):
    hub.access = "private"
    hub.push({"large.bin": b"large", "small.bin": b"small"})
    if from_environment:
        monkeypatch.setenv("HF_TOKEN", hub.options.pop("token"))
    files = opened(hub, "/")
    assert list(map(whole, files)) == [b"large", b"small"]
    assert {request.authorization for request in hub.storage.requests} == {None}
    assert (TOKEN.encode() in pickle.dumps(files)) != from_environment


@pytest.mark.parametrize(
    ("access", "url", "error", "message"),
    [
        ("gated", "owner/name/a.bin", OSError, "'owner/name' is gated.*hf auth login"),
        ("private", "owner/name/a.bin", FileNotFoundError, "or it is private.*HF_TOKEN"),
        ("public", "owner/other/*", FileNotFoundError, "no dataset 'owner/other'"),
        ("public", "owner/name@v9/a.bin", FileNotFoundError, "no branch, tag or commit 'v9'"),
        ("public", "owner/name/b.bin", FileNotFoundError, r"no file '.*name/b\.bin'"),
        ("public", "owner/name/b/*", FileNotFoundError, "No file matches"),
        ("public", "owner/*/a.bin", ValueError, "not a repository's name"),
        ("public", "owner", ValueError, "not of the form"),
    ],
)
def test_a_refusal_names_its_cause_and_not_the_token(hub, access, url, error, message):
    hub.access = access
    hub.push({"a.bin": b"a"})
    with pytest.raises(error, match=message) as raised:
        open_files(f"hf://datasets/{url}", storage_options={"endpoint": hub.url})
    assert "hf_another" not in "".join(traceback.format_exception(raised.value))


def test_a_busy_hub_is_asked_again(hub):
    hub.push({"a.bin": b"a"})
    hub.statuses = [429, 503]
    (file,) = opened(hub, "/*")
    hub.statuses = [500, 429]
    assert whole(file) == b"a"
    hub.statuses = [502] * 11
    with pytest.raises(OSError, match="in 11 attempts: the server answered 502"):
        opened(hub, "/*")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": "hf_two\nlines"}, "ASCII text without spaces"),
        ({"client_options": {"default_headers": {"authorization": "x"}}}, "would also go"),
        ({"region": "eu-west-1"}, "region"),
    ],
)
def test_options_that_do_not_fit_the_hub_are_refused(hub, options, message):
    hub.push({"a.bin": b"a"})
    hub.options |= options
    with pytest.raises(ValueError, match=message):
        opened(hub, "/a.bin")


def test_a_token_is_not_shared_with_another_service(hub, server):
    with pytest.raises(ValueError, match="both to hf:// and to the other"):
        open_files([f"{server.url}/a", f"{REPOSITORY}/a"], storage_options=hub.options)
    assert not server.requests
