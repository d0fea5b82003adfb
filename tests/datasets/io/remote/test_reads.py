import gzip
import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets._io.opening import open_files
from asyncloader.errors import DataError, DownloadError, MissingFileError
from tests.datasets.io.remote.support import MIB, QUICK, noise, served, whole

DATA = noise(3 * MIB + 5)
PLACES = st.integers(0, len(DATA)) | st.sampled_from([0, MIB - 1, MIB, MIB + 1, len(DATA)])


@pytest.fixture(params=["local", "remote", "cached"])
def file(request, server, tmp_path):
    if request.param == "local":
        (tmp_path / "data.bin").write_bytes(DATA)
        return open_files(tmp_path / "data.bin")[0]
    return served(server, DATA, cache=tmp_path if request.param == "cached" else None)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(PLACES, PLACES).map(sorted), max_size=6))
def test_any_ranges_give_their_bytes(file, ranges):
    pieces = file.read_ranges([a for a, _ in ranges], [b - a for a, b in ranges])
    assert pieces == [DATA[a:b] for a, b in ranges]


@pytest.mark.parametrize(("start", "length"), [(-1, 2), (len(DATA), 1), (5, -1), (0, 2**62)])
def test_a_range_outside_the_file_is_refused(file, start, length):
    with pytest.raises(DataError, match=r"data\.bin' is truncated or damaged"):
        file.read_ranges([start], [length])


def test_a_stream_seeks_and_reads_like_a_file(file):
    with file.open() as stream:
        assert stream.read(10) == DATA[:10]
        assert stream.seek(-7, 2) == len(DATA) - 7
        assert (stream.read(100), stream.read(1)) == (DATA[-7:], b"")
        stream.seek(MIB - 3)
        assert (stream.read(), stream.tell()) == (DATA[MIB - 3 :], len(DATA))
        with pytest.raises(OSError, match="Invalid argument"):
            stream.seek(-len(DATA) - 1, 2)


def test_a_file_works_after_pickling_and_after_release(file):
    assert whole(file) == DATA
    copy = pickle.loads(pickle.dumps(file))
    file.release()
    assert whole(copy) == whole(file) == DATA


def test_near_ranges_share_a_request_and_far_ones_do_not(server):
    served(server, DATA).read_ranges([2 * MIB, 1000, 0, 500], [10] * 4)
    assert sorted(get.range for get in server.gets()) == [(0, 1010), (2 * MIB, 2 * MIB + 10)]


def test_a_long_range_is_split_among_requests(server):
    assert whole(served(server, DATA * 6)) == DATA * 6
    assert len(server.gets()) == 3


def test_a_stream_that_is_read_through_makes_few_requests(server):
    with served(server, gzip.compress(DATA, 0)).open() as stream:
        assert gzip.GzipFile(fileobj=stream).read() == DATA
    assert len(server.gets()) <= 6


@pytest.mark.parametrize("etag", ['"{}"', 'W/"{}"', None])
def test_a_rewritten_object_is_an_error(server, etag):
    server.etag = etag
    file = served(server, b"a" * 100)
    assert file.read_ranges([5], [1]) == [b"a"]
    server.files["data.bin"] = b"b" * 100
    if etag is None:
        server.modified = "Tue, 02 Jan 2024 00:00:00 GMT"
    with pytest.raises(DataError, match=r"data\.bin' was rewritten or replaced"):
        file.read_ranges([5], [1])


@pytest.mark.parametrize(
    ("now", "error", "message"),
    [
        (b"a" * 200, DataError, "went from 100 to 200 bytes"),
        (b"a" * 10, DataError, "was shortened"),
        (None, MissingFileError, "was removed"),
    ],
)
def test_a_resized_or_removed_object_is_an_error_at_once(server, now, error, message):
    file = served(server, b"a" * 100)
    server.files["data.bin"] = now
    with pytest.raises(error, match=message):
        file.read_ranges([50], [1])
    assert len(server.requests) == 1


def test_an_empty_object_is_a_sample_but_no_container(server):
    server.files["empty"] = b""
    assert al.datasets.FileDataset(f"{server.url}/empty")[0] == b""
    with pytest.raises(DataError, match="is empty"):
        open_files(f"{server.url}/empty")


def test_a_server_that_ignores_range_needs_a_cache_for_parts(server):
    server.ranges = False
    file = served(server, DATA * 3)
    with pytest.raises(DownloadError, match=r"ignores Range.*Pass cache="):
        file.read_ranges([MIB], [10])
    assert whole(file) == DATA * 3


def test_with_a_cache_an_object_without_ranges_is_fetched_once(server, tmp_path):
    server.ranges = False
    file = served(server, DATA, cache=tmp_path)
    server.fail_next(None, "cut")
    assert file.read_ranges([MIB + 5], [10]) == [DATA[MIB + 5 : MIB + 15]]
    server.requests.clear()
    assert whole(file) == DATA
    assert server.requests == []


def test_an_answer_without_a_length_is_refused_at_once(server):
    server.lengths, server.files["a"] = False, b"abc"
    with pytest.raises(DownloadError, match="Content-Length"):
        al.datasets.FileDataset(f"{server.url}/a", storage_options=QUICK)[0]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("written", "name", "query"),
    [
        ("a%20b%23%25.bin", "a b#%.bin", ""),
        ("é [1].bin", "é [1].bin", ""),
        ("a//b", "a//b", ""),
        ("a%2Fb#part", "a/b", ""),
        ("get?id=1&sig=x%2F*", "get", "id=1&sig=x%2F*"),
    ],
)
def test_a_web_address_reaches_the_server_as_meant(server, written, name, query):
    server.files[name] = b"abc"
    assert whole(open_files(f"{server.url}/{written}")[0]) == b"abc"
    assert {(request.method, request.query) for request in server.requests} == {("GET", query)}


@pytest.mark.parametrize("query", ["", "?sig=%2B+1"])
@pytest.mark.parametrize(
    "path",
    ["a%2Bb.bin", "a+b", "k%3D1/k=2", "%7e%41", "%c3%a9", "%C3%A9", "%FF%0A", "%5B[", "%252F"],
)
def test_the_escapes_of_a_path_are_sent_as_given(server, path, query):
    server.fault = lambda request: b"abc"
    assert whole(open_files(f"{server.url}/{path}{query}")[0]) == b"abc"
    assert {request.target for request in server.requests} == {f"/{path}{query}"}


def test_urls_with_one_query_share_their_connections(server):
    server.files = {str(n): b"%d" % n for n in range(40)}
    dataset = al.datasets.FileDataset(server.url + "/{0..39}?sig=1")
    assert list(dataset) == list(server.files.values())
    assert {request.query for request in server.requests} == {"sig=1"}
    assert server.accepted < 10


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_are_read_alike(server, scheme):
    options = {
        "gs": {"base_url": server.url, "bearer_token": "dummy"},
        "az": {"endpoint": server.url, "account_name": "dummy"},
    }[scheme]
    server.files["bucket/a"] = DATA
    options = {**options, **QUICK, "skip_signature": True}
    (file,) = open_files(f"{scheme}://bucket/a", storage_options=options)
    server.fail_next("cut", 503)
    assert file.read_ranges([7], [1000]) == [DATA[7:1007]]
