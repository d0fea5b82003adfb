"""Each command, with --stream."""

import gzip

import pytest

import asyncloader as al

LINES = b"".join(b'{"text": "abc", "n": %d}\n' % n for n in range(5))


@pytest.fixture
def shards(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(LINES))
    return tmp_path


def test_inspect_describes_the_first_rows(cli, shards):
    report = cli("inspect", shards, "--stream", "--json").json
    assert (report["dataset"], report["length"], report["samples_read"]) == (
        "JSONLStream",
        None,
        15,
    )
    assert {f["name"]: f["dtypes"] for f in report["fields"]} == {"text": ["str"], "n": ["int"]}
    code, out, _ = cli("inspect", shards, "--stream")
    assert (code, "3 partitions" in out) == (0, True)
    assert len(list(eval(report["python"], {"al": al}))) == 15


def test_check_lists_bad_lines_and_goes_on_after_a_cut_file(cli, shards):
    assert cli("check", shards, "--stream") == (0, "JSONLStream: 15 samples, none bad\n", "")
    (shards / "1.jsonl.gz").write_bytes(gzip.compress(LINES)[:-5])
    (shards / "2.jsonl.gz").write_bytes(gzip.compress(LINES + b"oops\n" + LINES))
    result = cli("check", shards, "--stream", "--json")
    cut, line = result.json["bad"]
    assert (result.code, result.json["length"], cut["index"], line["index"]) == (1, 17, 5, 11)
    assert "1.jsonl.gz' is a truncated" in cut["error"]
    assert f"line 6 of '{shards}/2.jsonl.gz'" in line["error"]


def test_bench_counts_the_rows_of_short_batches(cli, shards):
    arguments = ("bench", shards, "--stream", "--seconds", 0.05, "--batch-size", 4)
    report = cli(*arguments, "--json").json
    assert (report["length"], report["samples"]) == (None, report["stats"]["items"])
    assert report["bytes_per_second"] / report["samples_per_second"] == pytest.approx(11)
    assert cli(*arguments).out.startswith("JSONLStream: samples not counted, batch_size=4")


def test_bench_refuses_a_stream_without_rows(cli, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n")
    code, _, err = cli("bench", tmp_path, "--stream")
    assert (code, "has no samples" in err) == (2, True)
