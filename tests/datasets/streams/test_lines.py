"""What a stream makes of files and lines, good and bad."""

import bz2
import gzip
import importlib
import json
import lzma
import os
import random
import struct
import sys

import pytest

import asyncloader as al
from asyncloader.datasets import JSONLStream
from asyncloader.datasets._streams import lines
from asyncloader.errors import DataError
from tests.datasets.streams.support import ids, rank_loaders, rows, saved, write_shards

zstd = importlib.import_module(
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
)
CODECS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
TEXT = b"".join(b'{"id": %d}\n' % number for number in range(500))


def stream_of(folder, content, **options):
    (folder / "a.jsonl").write_bytes(content)
    return JSONLStream(folder / "a.jsonl", **options)


def test_values_are_those_of_json_loads(tmp_path):
    draw = random.Random(0)
    values = ["NaN", "-Infinity", "1e400", "-0", "-0.0", "1E5", "1e-400", r'"\ud800"', '"é\u2028"']
    values += [r'"\ud83d\ude00\u0000"', '{"a": 1, "b": [null], "a": 3}', "[" * 29 + "]" * 29]
    values += [
        str(sign * (2**bits + by))
        for sign in (1, -1)
        for bits in (63, 64, 200)
        for by in (-1, 0, 1)
    ]
    values += [
        repr(struct.unpack("d", draw.randbytes(8))[0]).replace("nan", "0") for _ in range(2000)
    ]
    values += [
        f"{draw.getrandbits(70)}.{draw.getrandbits(90)}e{draw.randint(-340, 300)}"
        for _ in range(2000)
    ]
    texts = [f'{{"value": {value}}}' for value in values]
    got = stream_of(tmp_path, "\n".join(texts).encode())
    assert list(map(repr, got)) == [repr(json.loads(text)) for text in texts]


def test_a_byte_order_mark_blank_lines_and_windows_line_ends_change_nothing(tmp_path):
    content = b'\xef\xbb\xbf{"id": 0}\r\n\r\n \t\n{"id": 1}  \r\n{"id": 2}'
    assert list(stream_of(tmp_path, content).map(ids)) == [0, 1, 2]


def test_lines_that_span_reads_come_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK", 7)
    assert list(stream_of(tmp_path, TEXT).map(ids)) == list(range(500))


def test_columns_choose_keys(tmp_path):
    stream = stream_of(tmp_path, b'{"a": 1, "b": 2, "c": 3}\n{"b": 4}\n', columns=["b", "a"])
    assert list(stream) == [{"b": 2, "a": 1}, {"b": 4, "a": None}]
    with pytest.raises(DataError, match=r"line 1 of .* none of the columns \['txt'\].*\['id'\]"):
        list(stream_of(tmp_path, TEXT, columns=["txt"]))


@pytest.mark.parametrize("codec", CODECS)
def test_joined_members_read_and_a_truncated_file_is_never_skipped(codec, tmp_path):
    data = CODECS[codec](TEXT[:999]) + CODECS[codec](TEXT[999:])
    assert list(stream_of(tmp_path, data).map(ids)) == list(range(500))
    with pytest.raises(DataError, match=r"a\.jsonl' is a truncated"):
        list(al.DataLoader(stream_of(tmp_path, data[:-5]), 8, on_error=al.Skip()))


def test_zstd_with_a_window_of_2_gib_reads(tmp_path):
    block = (len(TEXT) << 3 | 1).to_bytes(3, "little") + TEXT  # the last one, stored as it is
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + block
    assert list(stream_of(tmp_path, frame).map(ids)) == list(range(500))


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"id": 1,}', "is not a JSON object: .* at character"),
        (b'{"id": 1}\r{"id": 2}', "a carriage return alone"),
        (b"[1]", "another kind of value"),
        (b'{"id": "\xe9"}', "is not UTF-8 text at byte 9"),
        (b'{"id": ' + b"[" * 30 + b"]" * 30 + b"}", "nested more than 30"),
        (b'{"id": ' + b"[" * 400_000, "nested more than 30"),
        (b'{"id": "' + b"x" * (3 << 20) + b'"}', "longer than the limit"),
    ],
    ids=["syntax", "old mac", "array", "bytes", "deep", "very deep", "long"],
)
def test_a_bad_line_is_named_and_can_be_skipped(line, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 1 << 20)
    stream = stream_of(tmp_path, b'{"id": -1}\n\n' + line + b"\n" + TEXT + line).map(ids)
    batches = iter(al.DataLoader(stream, None))
    assert next(batches) == -1
    with pytest.raises(DataError, match=rf"line 3 of '.*a\.jsonl' .*{fault}"):
        next(batches)
    loader, resumed = (rank_loaders(stream, 3, 1, on_error=al.Skip())[0] for _ in range(2))
    steps = [(batch, saved(loader)) for batch in loader]
    assert rows(batch for batch, _ in steps) == list(range(-1, 500))
    listed = [(skip.file, skip.index) for skip in loader.stats().skipped]
    assert listed == [(str(tmp_path / "a.jsonl"), line) for line in (3, 504)]
    resumed.load_state_dict(steps[9][1])
    assert rows(resumed) == list(range(29, 500))


def test_a_line_past_the_limit_is_refused_before_its_end_is_read(tmp_path):
    endless = zstd.compress(b"x" * (32 << 20)) * 3 + b"this would be another error"
    with pytest.raises(DataError, match=r"line 1 of .* longer than the limit of 64 MiB"):
        list(stream_of(tmp_path, endless))


def test_open_partitions_may_outnumber_the_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = len(os.listdir("/dev/fd")) + 200
    for number in range(most):
        (tmp_path / f"{number}.jsonl").write_bytes(TEXT)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        with al.DataLoader(JSONLStream(tmp_path, partitions=most).map(ids), most) as loader:
            assert next(iter(loader)).tolist() == [0] * most
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_skipping_has_a_limit(tmp_path):
    stream = stream_of(tmp_path, b"bad\n" * 9, length=10)
    with pytest.raises(DataError, match="line 4") as caught:
        list(al.DataLoader(stream, on_error=al.Skip(3)))
    assert "max_errors=3" in "".join(caught.value.__notes__)


def test_an_endless_stream_without_rows_raises(tmp_path):
    with pytest.raises(DataError, match="have no lines"):
        list(stream_of(tmp_path, gzip.compress(b""), length=5))
    with pytest.raises(DataError, match="blank, filtered out or skipped"):
        list(stream_of(tmp_path, TEXT, length=5).filter(lambda row: False))


def test_remote_shards_resume_and_read_as_local_ones(server, tmp_path):
    write_shards(tmp_path, [30, 50, 20])
    server.files.update({file.name: file.read_bytes() for file in tmp_path.iterdir()})
    remote = JSONLStream(f"{server.url}/{{000..002}}.jsonl.gz").map(ids)
    local, loader = (
        rank_loaders(stream, 8, 1, shuffle=True)[0]
        for stream in (JSONLStream(tmp_path).map(ids), remote)
    )
    with loader:
        batches = iter(local)
        next(batches)
        loader.load_state_dict(saved(local))
        assert list(loader) == list(batches)


def test_a_file_that_has_changed_is_an_error(tmp_path):
    stream = stream_of(tmp_path, TEXT)
    (tmp_path / "a.jsonl").write_bytes(TEXT + TEXT)
    with pytest.raises(DataError, match=r"a\.jsonl' went from"):
        list(stream)
