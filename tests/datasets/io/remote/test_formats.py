"""Tar shards and tables, over both servers."""

import io
import itertools
import json
import pickle
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncloader as al
from asyncloader.errors import DataError, DownloadError
from tests.datasets.io.remote.support import QUICK, noise


def payload(number):
    return noise(10_000, number)


def shard(numbers, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for number in numbers:
            info = tarfile.TarInfo(f"{number:04}.bin")
            info.size = len(payload(number))
            archive.addfile(info, io.BytesIO(payload(number)))
    return buffer.getvalue()


def table(numbers):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"bin": list(map(payload, numbers))}), buffer, row_group_size=5)
    return buffer.getvalue()


def cell(number):
    return f"#{payload(number).hex()}"


def csv(numbers):
    return "\n".join(["text", *map(cell, numbers)]).encode()


def jsonl(numbers):
    return "\n".join(json.dumps({"text": cell(number)}) for number in numbers).encode()


def payloads(batch):
    return batch["bin"] if "bin" in batch else [bytes.fromhex(text[1:]) for text in batch["text"]]


FORMATS = {
    "tar": (al.datasets.TarDataset, shard),
    "tar.gz": (al.datasets.TarDataset, lambda numbers: shard(numbers, "w:gz")),
    "parquet": (al.datasets.ParquetDataset, table),
    "csv": (al.datasets.CSVDataset, csv),
    "jsonl": (al.datasets.JSONLDataset, jsonl),
}
EXPECTED = list(map(payload, range(40)))
pytestmark = pytest.mark.parametrize("suffix", FORMATS)


def files(suffix, first=0):
    write = FORMATS[suffix][1]
    return {f"{n}.{suffix}": write(range(first + 20 * n, first + 20 * n + 20)) for n in range(2)}


def on_web(server, suffix, **options):
    url = f"{server.url}/{{0..1}}.{suffix}"
    return FORMATS[suffix][0](url, storage_options=QUICK, **options)


def epoch(dataset, **options):
    with al.DataLoader(dataset, 8, **options) as loader:
        return [data for batch in loader for data in payloads(batch)]


def test_a_glob_in_a_bucket_is_read_in_order_and_shuffled(bucket, suffix):
    for name, data in files(suffix).items():
        bucket.put(name, data)
    dataset = FORMATS[suffix][0](f"{bucket.url}/*.{suffix}", storage_options=bucket.options)
    assert epoch(pickle.loads(pickle.dumps(dataset))) == EXPECTED
    shuffled = epoch(dataset, shuffle="blocks")
    assert shuffled != EXPECTED
    assert sorted(shuffled) == sorted(EXPECTED)


def test_cut_off_and_throttled_answers_lose_nothing(server, suffix):
    server.files, turns = files(suffix), {}

    def fault(request):
        return next(turns.setdefault(request, itertools.cycle(["cut", 503, None])))

    server.fault = fault
    assert epoch(on_web(server, suffix)) == EXPECTED
    server.wait_for(lambda: server.connections == 0)


def test_a_second_run_asks_only_for_versions(server, tmp_path, suffix):
    server.files = files(suffix)
    epoch(on_web(server, suffix, cache=tmp_path))
    server.requests.clear()
    assert epoch(on_web(server, suffix, cache=tmp_path)) == EXPECTED
    assert [request.range for request in server.requests] == [(0, 1)] * 2


def test_a_replaced_file_is_an_error(server, suffix):
    server.files = files(suffix)
    dataset = on_web(server, suffix)
    server.files = files(suffix, first=100)
    with pytest.raises(DataError, match=f"0.{suffix}' .* after the dataset was made"):
        epoch(dataset)


def test_a_refused_read_is_not_taken_for_a_damaged_file(server, suffix):
    server.files = files(suffix)
    dataset = on_web(server, suffix)
    server.fault = lambda request: None if request.range == (0, 1) else 403
    with pytest.raises(DownloadError, match="403"):
        epoch(dataset)
    with pytest.raises(DownloadError, match="403"):
        on_web(server, suffix)
