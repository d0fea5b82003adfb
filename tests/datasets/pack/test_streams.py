"""A `Pack` over a stream of partitions."""

import itertools
import json
import zlib
from pathlib import Path

import pytest

import asyncloader as al
from asyncloader.datasets import JSONLStream, Pack
from asyncloader.datasets._pack import stream
from asyncloader.errors import DataError, OptionError, StateError
from tests.datasets.pack.support import (
    EOS,
    STRATEGIES,
    documents_of,
    listed,
    pieces_of,
    rows_of,
)

HERE = Path(__file__).parent
DOCUMENTS = [ids.tolist() for ids in documents_of(n * n % 23 for n in range(240))]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for number in range(4):
        lines = (json.dumps({"input_ids": ids}) + "\n" for ids in DOCUMENTS[number::4])
        (folder / f"{number}.jsonl").write_text("".join(lines))
    return str(folder / "*.jsonl")


def loader(rows, size=4, **options):
    return al.DataLoader(rows, size, shuffle="blocks", seed=1, **{"num_workers": 0, **options})


def load(rows, size=4, **options):
    with loader(rows, size, **options) as batches:
        return rows_of(batches)


@STRATEGIES
@pytest.mark.parametrize("window", [1, 7, 1000])
def test_a_pass_has_each_token_once(shards, strategy, window):
    rows = load(Pack(JSONLStream(shards), 16, strategy=strategy, window=window, eos_id=EOS))
    tokens = [token for ids in DOCUMENTS if ids for token in [*ids, EOS]]
    assert sorted(itertools.chain(*pieces_of(rows))) == sorted(tokens)


@STRATEGIES
def test_one_partition_gives_the_rows_of_the_indexed_pack(shards, strategy):
    documents, options = JSONLStream(shards, partitions=1), {"strategy": strategy, "window": 50}
    assert listed(Pack(documents, 16, **options)) == listed(Pack(list(documents), 16, **options))


@pytest.mark.parametrize(("strategy", "crc"), [("split", 3087228631), ("best_fit", 3176330957)])
def test_the_order_and_the_cursors_are_stored_data(shards, strategy, crc):
    rows = Pack(JSONLStream(shards), 16, strategy=strategy, window=20, length=400)
    with loader(rows) as saved:
        saved.load_state_dict(json.loads((HERE / f"{strategy}_v1.json").read_text()))
        rest = rows_of(saved)
    whole = load(rows)
    assert rest == whole[52:] and zlib.crc32(repr(whole).encode()) == crc


@STRATEGIES
@pytest.mark.parametrize("length", [None, 200])
def test_a_resume_is_exact_and_tokenises_nothing_before_its_window(shards, strategy, length):
    seen = []

    def tokenize(line):
        seen.append(line)
        return line["input_ids"]

    documents = JSONLStream(shards).map(tokenize)
    rows = Pack(documents, 16, strategy=strategy, window=5, length=length)
    with loader(rows, 3) as first:
        steps = [(rows_of([batch]), json.dumps(first.state_dict())) for batch in first]
    for step in range(0, len(steps) - 1, 6):
        with loader(rows, 3) as second:
            second.load_state_dict(json.loads(steps[step][1]))
            seen.clear()
            batches = iter(second)
            found = rows_of([next(batches)])
            assert len(seen) < 100
            assert found + rows_of(batches) == [r for own, _ in steps[step + 1 :] for r in own]


@STRATEGIES
def test_ranks_share_out_the_same_rows(shards, strategy):
    rows = Pack(JSONLStream(shards), 16, strategy=strategy, window=20, length=200)
    ranks = [load(rows, 2, shard=al.Shard(rank, 2), num_workers=None) for rank in range(2)]
    assert [*itertools.chain(*zip(*ranks, strict=True))] == load(rows)


def test_a_state_refuses_another_pack(shards):
    with loader(Pack(JSONLStream(shards), 16)) as first:
        next(iter(first))
        state = first.state_dict()
    for other in (Pack(JSONLStream(shards), 17), Pack(JSONLStream(shards), 16, eos_id=EOS)):
        with loader(other) as second, pytest.raises(StateError, match="packing"):
            second.load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"executor": "process", "num_workers": 1}])
def test_a_bad_document_is_named_or_skipped(tmp_path, options):
    lines = (json.dumps({"input_ids": ids}) for ids in ([2, 3], None, [4]))
    (tmp_path / "0.jsonl").write_text("\n".join(lines))
    rows = Pack(JSONLStream(tmp_path / "0.jsonl"), 4)
    with pytest.raises(DataError, match=r'(?s)"input_ids" is None.*line 2 of .*0\.jsonl'):
        load(rows, **options)
    assert sorted(pieces_of(load(rows, on_error=al.Skip(), **options))) == [[2, 3], [4]]


def test_what_cannot_be_packed_is_refused(shards, monkeypatch):
    with pytest.raises(OptionError, match="lengths is for indexed"):
        Pack(JSONLStream(shards), 16, lengths=[1])
    with pytest.raises(OptionError, match="Pass length= to Pack"):
        Pack(JSONLStream(shards, length=10), 16)
    monkeypatch.setattr(stream, "_MAX_EMPTY", 50)
    empty = JSONLStream(shards).map(lambda _: [])
    assert load(Pack(empty, 16)) == []
    with pytest.raises(DataError, match="empty documents in a row"):
        load(Pack(empty, 16, length=8))
