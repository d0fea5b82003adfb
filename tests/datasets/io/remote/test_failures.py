import asyncio
import itertools
import multiprocessing
import signal
import ssl
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from urllib.parse import parse_qs

import pytest
import trustme

import asyncloader as al
from asyncloader.datasets._io.opening import open_files
from asyncloader.datasets._io.remote import pacing
from asyncloader.errors import (
    DownloadError,
    MissingFileError,
    MissingPackageError,
    OptionError,
    OptionTypeError,
)
from tests.datasets.io.remote.support import MIB, QUICK, noise, s3_options, served, whole

DATA = noise(1000)


def many(server, count, options=QUICK):
    server.files = {str(n): b"%d" % n for n in range(count)}
    return al.datasets.FileDataset(f"{server.url}/{{0..{count - 1}}}", storage_options=options)


async def epoch(dataset):
    async with al.DataLoader(dataset, 32) as loader:
        return [data async for batch in loader for data in batch]


@pytest.mark.parametrize("fault", ["cut", "short", 408, 429, 500, 503])
def test_a_request_is_retried_with_its_body(server, fault):
    file = served(server, DATA)
    server.fail_next(fault, fault)
    assert file.read_ranges([100], [800]) == [DATA[100:900]]
    assert len(server.requests) == 3


def test_a_cut_off_file_is_retried_and_never_returned(server):
    server.files["a"] = DATA
    dataset = al.datasets.FileDataset(f"{server.url}/a", storage_options=QUICK)
    server.fail_next("cut")
    assert dataset[0] == DATA
    server.fault = lambda request: "cut"
    with pytest.raises(DownloadError, match="/a' in 11 attempts"):
        dataset[0]


def test_a_stalled_request_times_out_and_is_retried(server):
    options = {**QUICK, "client_options": {"read_timeout": "500ms"}}
    file, over = served(server, DATA, storage_options=options), threading.Event()
    server.fault = lambda request: (len(server.requests) > 1 or over.wait()) and None
    assert whole(file) == DATA
    over.set()


@pytest.mark.parametrize(
    ("status", "error"),
    [(400, DownloadError), (401, DownloadError), (403, DownloadError), (404, MissingFileError)],
)
def test_a_refusal_is_not_retried(server, status, error):
    dataset = many(server, 2)
    server.fault = lambda request: status
    with pytest.raises(error, match=f"/1': the server answered {status}"):
        dataset[1]
    assert len(server.requests) == 1


def test_throttling_that_outlasts_the_retries_names_their_setting(server):
    file = served(server, DATA)
    server.fault = lambda request: 429
    with pytest.raises(DownloadError, match=r"11 attempts.*429.*set retry_config"):
        whole(file)


def paged(server, faults):
    """Serve a listing of one object a page. `faults` has those to give for each page first."""

    def answer(request):
        page = int(parse_qs(request.query).get("continuation-token", [0])[0])
        pages.append(page)
        if faults.get(page):
            return faults[page].pop()
        more = f"<NextContinuationToken>{page + 1}</NextContinuationToken>" * (page < 5)
        return (
            f"<ListBucketResult>{more}<Contents><Key>d/{page}</Key><Size>1</Size>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
        ).encode()

    pages, server.fault = [], answer
    return pages


@pytest.mark.parametrize("backoff", [{}, {"base": 1, "init_backoff": timedelta(0)}])
@pytest.mark.parametrize("pattern", ["d/", "d/*"])
def test_a_listing_repeats_only_the_page_that_failed(server, pattern, backoff):
    pages, options = paged(server, {2: [429], 4: [503, 500]}), s3_options(server.url)
    options["retry_config"] = {"backoff": QUICK["retry_config"]["backoff"] | backoff}
    files = open_files(f"s3://b/{pattern}", storage_options=options)
    assert [file.path for file in files] == [f"s3://b/d/{n}" for n in range(6)]
    assert pages == [0, 1, 2, 2, 3, 4, 4, 4, 5]


def test_a_page_that_keeps_failing_ends_the_listing(server):
    pages = paged(server, {1: [503] * 99})
    with pytest.raises(DownloadError, match=r"'s3://b/d/' in 11 attempts.*503"):
        open_files("s3://b/d/", storage_options=s3_options(server.url))
    assert pages == [0] + [1] * 11


def test_delays_grow_to_a_cap_and_differ():
    first, second = (list(pacing.Retries({}).delays()) for _ in range(2))
    ceilings = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5, 5]
    assert all(top / 2 <= delay <= top for delay, top in zip(first, ceilings, strict=True))
    assert first != second


def test_requests_are_concurrent_up_to_a_bound(server):
    file = served(server, bytes(12 * MIB))
    server.fault = lambda request: server.wait_for(lambda: server.most_active >= 16)
    file.read_ranges(range(0, 12 * MIB, MIB // 4), [1] * 48)
    assert (server.most_active, len(server.requests)) == (16, 48)


async def test_throttling_narrows_the_window_and_loses_nothing(server):
    dataset, refused = many(server, 300), []

    def throttle(request):
        server.wait_for(lambda: server.most_active > 4)
        if server.active > 4:
            refused.append(request)
            return 503
        return None

    server.fault = throttle
    assert await epoch(dataset) == list(server.files.values())
    assert 0 < len(refused) < 100


def test_a_burst_of_refusals_halves_the_window_once_and_it_recovers():
    window = pacing.RequestLimiter()
    for entered in [window.enter() for _ in range(16)]:
        window.leave(entered, throttled=True)
    assert window.size == 8
    for _ in range(500):
        window.leave(window.enter(), throttled=False)
    assert window.size == 16


def test_one_missing_key_is_named_after_the_batches_before_it(server):
    dataset = many(server, 8)
    del server.files["5"]
    with al.DataLoader(dataset, 4) as loader:
        batches = iter(loader)
        assert next(batches) == [b"0", b"1", b"2", b"3"]
        with pytest.raises(MissingFileError, match="/5'"):
            next(batches)


def test_one_dataset_serves_successive_loops_and_a_spawned_child(server):
    dataset = many(server, 5)
    assert asyncio.run(epoch(dataset)) == asyncio.run(epoch(dataset)) == [*server.files.values()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert child.submit(dataset.get_batch, [3, 1]).result() == [b"3", b"1"]


_FORK = """
import os, signal, sys, asyncloader as al
dataset = al.datasets.FileDataset(sys.argv[1])
for _ in range(2):
    if os.fork() == 0:
        signal.alarm(30)
        try:
            print(dataset[0], flush=True)
        except al.LoaderError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    dataset[0]
"""


def test_a_forked_child_reads_unless_its_parent_did_and_then_says_so(server):
    server.files["a"] = b"abc"
    command = [sys.executable, "-c", _FORK, f"{server.url}/a"]
    before, after = subprocess.check_output(command, text=True).splitlines()
    assert before == "b'abc'"
    assert "forked" in after
    assert "'spawn'" in after


_FORK_IN_AN_EPOCH = """
import os, signal, sys, threading, asyncloader as al
dataset = al.datasets.FileDataset([sys.argv[1]] * 32)
threading.Thread(target=list, args=[al.DataLoader(dataset, 32)], daemon=True).start()
sys.stdin.read()
if os.fork() == 0:
    signal.alarm(30)
    try:
        with al.DataLoader(dataset, 4) as loader:
            list(loader)
    except al.LoaderError as error:
        print(error, flush=True)
    os._exit(0)
os._exit(os.wait()[1])
"""


def test_a_child_forked_while_all_requests_are_in_flight_does_not_wait_for_them(server):
    over = threading.Event()
    server.fault = lambda request: over.wait() and None
    command = [sys.executable, "-c", _FORK_IN_AN_EPOCH, f"{server.url}/a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        server.wait_for(lambda: server.active == 16)
        printed = child.communicate()[0]
    over.set()
    assert (b"was forked" in printed, child.returncode) == (True, 0)


_STUCK = """
import sys, threading, asyncloader as al
dataset = al.datasets.FileDataset([sys.argv[1]] * 4)
threading.Thread(target=dataset.get_batch, args=[range(4)], daemon=True).start()
sys.stdin.read()
"""


def test_requests_that_are_never_answered_do_not_hold_up_exit(server):
    over = threading.Event()
    server.fault = lambda request: over.wait() and None
    command = [sys.executable, "-c", _STUCK, f"{server.url}/a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        server.wait_for(lambda: server.active == 4)
        assert (child.communicate()[1], child.returncode) == (b"", 0)
    assert len(server.requests) == 4
    over.set()


_INTERRUPTED = """
import signal, sys, asyncloader as al
signal.signal(signal.SIGINT, signal.default_int_handler)
al.datasets.TarDataset(sys.argv[1], storage_options={"client_options": {"read_timeout": "1h"}})
"""


@pytest.mark.parametrize(("names", "answered", "stalled"), [("{0..1}", 2, 2), ("0", 0, 1)])
def test_ctrl_c_ends_a_process_that_waits_for_a_stalled_server(server, names, answered, stalled):
    over, count = threading.Event(), itertools.count()
    server.fault = lambda request: DATA if next(count) < answered else over.wait() and None
    command = [sys.executable, "-c", _INTERRUPTED, f"{server.url}/{names}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        try:
            server.wait_for(
                lambda: (len(server.requests) - answered, server.active) == (stalled,) * 2
            )
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            child.kill()
            over.set()


def test_https_needs_a_certificate_that_is_trusted(server):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server.tls, server.files["a"] = context, DATA
    url = server.url.replace("http", "https") + "/a"
    with pytest.raises(DownloadError, match=r"/a': .*InvalidCertificate"):
        open_files(url, storage_options=QUICK)
    options = {"client_options": {"root_certificate": authority.cert_pem.bytes()}}
    assert open_files(url, storage_options=options)[0].read_ranges([5], [9]) == [DATA[5:14]]


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("asyncloader.")}


async def test_closing_ends_connections_and_threads(server):
    before, dataset = our_threads(), many(server, 40)
    await epoch(dataset)
    server.wait_for(lambda: server.connections == 0)
    assert our_threads() <= before


async def test_closing_ends_a_long_back_off(server):
    hour = timedelta(hours=1)
    slow = {"backoff": {"init_backoff": hour, "max_backoff": hour}, "retry_timeout": 9 * hour}
    before, dataset = our_threads(), many(server, 4, {"retry_config": slow})
    server.fault = lambda request: 500
    async with al.DataLoader(dataset, 4) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.to_thread(server.wait_for, lambda: len(server.requests) == 4)
        waiting.cancel()
    assert our_threads() <= before


@pytest.mark.parametrize("fault", [400, 403, 404, 503, "cut"])
@pytest.mark.parametrize("kind", ["signed", "header", "s3"])
def test_secrets_stay_out_of_errors_reprs_and_the_cache(server, tmp_path, kind, fault):
    header = {"client_options": {"default_headers": {"Authorization": "Bearer dummy-token"}}}
    url, options = {
        "signed": (f"{server.url}/b/a?sig=dummy-signature", QUICK),
        "header": (f"{server.url}/b/a", {**QUICK, **header}),
        "s3": ("s3://b/a", s3_options(server.url)),
    }[kind]
    server.files["b/a"] = DATA
    dataset = al.datasets.FileDataset(url, storage_options=options, cache=tmp_path)
    assert dataset[0] == DATA
    server.fault = lambda request: fault
    with pytest.raises(al.LoaderError, match="b/a") as caught, al.DataLoader(dataset) as loader:
        list(loader)
    assert caught.value.__context__ is None
    stored = [(path, path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    assert "dummy" not in str([traceback.format_exception(caught.value), dataset, loader, stored])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"storage_options": "dummy-secret"}, OptionTypeError, "must be a dict, not a str"),
        ({"storage_options": {"client_options": 1}}, OptionTypeError, "client_options must be"),
        ({"storage_options": {"headers": "dummy-secret"}}, OptionError, "headers"),
        ({"storage_options": {"client_options": {"nope": "1"}}}, OptionError, "nope"),
        ({"storage_options": {"retry_config": {"tries": 1}}}, OptionError, "max_retries"),
        ({"storage_options": {"retry_config": {"retry_timeout": 1}}}, OptionTypeError, "timedelta"),
        ({"cache_bytes": 1 << 30}, OptionError, "with cache="),
        ({"cache": "folder", "cache_bytes": 10}, OptionError, "at least 4194304"),
        ({"cache": __file__}, OptionError, "local folder"),
        ({"cache": True}, OptionTypeError, "cache must be"),
    ],
)
def test_bad_options_are_refused(server, options, error, message):
    with pytest.raises(error, match=message) as caught:
        open_files(f"{server.url}/a", **options)
    assert "dummy" not in str(caught.value)
    assert server.requests == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://{}/a", "one of s3://"),
        ("http://user:dummy@{}/a", "holds a user name"),
        ("http://{}/*.npy?sig=dummy", "cannot be listed"),
        ("http://{}/{{0..9999999}}?sig=dummy", "more than 1,000,000"),
    ],
)
def test_bad_urls_are_refused(server, url, message):
    with pytest.raises(OptionError, match=message) as caught:
        open_files(url.format(server.url.removeprefix("http://")))
    assert "dummy" not in str(caught.value)


@pytest.mark.parametrize("dataset", [al.datasets.MNIST, al.datasets.CIFAR10])
def test_a_dataset_of_a_local_folder_says_so(server, dataset):
    with pytest.raises(OptionError, match=r"is a URL, but .* local folder"):
        dataset(f"{server.url}/a")


def test_the_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(MissingPackageError, match="pip install obstore"):
        open_files(f"{server.url}/a")
