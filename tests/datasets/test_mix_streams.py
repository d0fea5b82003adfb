"""Mixtures of streams. A row's id is `SPAN * source + 1000 * file + line`."""

import gzip
import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.datasets import JSONLStream, Mix, Pack
from tests.datasets.test_mix import SPAN, epochs, state_after
from tests.datasets.test_mix_schedule import check_shares, in_turn, rows, schedules
from tests.loader.support import flat

pytestmark = pytest.mark.filterwarnings("ignore:The stream has .* which . ranks cannot")
seeded = settings(max_examples=10, derandomize=True, deadline=None)
FILES = 64
LINES = (3, 80, 15)  # in each file of each source


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("source") for _ in LINES]
    for (source, folder), file in itertools.product(enumerate(folders), range(FILES)):
        lines = (f'{{"id": {SPAN * source + 1000 * file + n}}}\n' for n in range(LINES[source]))
        (folder / f"{file:02}.jsonl").write_text("".join(lines))
    return folders


def id_of(row):
    return row["id"]


def tokens_of(row):
    """Each source has a token of its own, and documents of very different lengths."""
    source = row["id"] // SPAN
    return [source + 1] * ((2, 70, 9)[source] + row["id"] % 3)


def streams(folders, partitions=4):
    return [JSONLStream(folder, partitions=partitions) for folder in folders]


def mix_of(folders, weights, length=100, partitions=4):
    return Mix([stream.map(id_of) for stream in streams(folders, partitions)], weights, length)


def packed(folders, weights, length, **options):
    return Mix([Pack(s.map(tokens_of), 16, **options) for s in streams(folders)], weights, length)


def shards(ranks):
    return [al.Shard(rank, ranks, uneven="exact") for rank in range(ranks)]


def together(mix, count, ranks, batch_size, state=None, **options):
    runs = [epochs(mix, count, batch_size, state, shard=s, **options) for s in shards(ranks)]
    return list(zip(*runs, strict=True))


@pytest.mark.parametrize("partitions", [1, 10, 64])
@pytest.mark.parametrize("weights", [[1, 1, 0], [900, 99, 1], [2, 1, 1]])
def test_shares_hold_over_any_stretch_whatever_the_partitions(folders, partitions, weights):
    samples = flat(epochs(mix_of(folders, weights, 1001, partitions), 3, 500))
    check_shares(samples, {0: weights}, 6)


@pytest.mark.parametrize("weights", [[1, 1, 0], [2, 1, 1], [12, 3, 1]])
def test_a_period_that_divides_the_partitions_keeps_no_source_from_any_of_them(folders, weights):
    sources = np.array(list(mix_of(folders, weights, 16 * 400, 16))).reshape(400, 16) // SPAN
    for source, weight in enumerate(weights):
        assert (sources == source).sum(axis=0) == pytest.approx(400 * weight / sum(weights), abs=6)


@seeded
@given(schedules, st.integers(1, 7))
def test_each_source_goes_on_in_its_partition_through_changes(folders, schedule, partitions):
    mix = mix_of(folders, schedule, 100, partitions)
    run = epochs(mix, 3, shuffle=True)
    check_shares(flat(run), schedule, 12)
    for source in range(3):
        (alone,) = epochs(mix_of(folders, np.eye(3)[source], 310, partitions), shuffle=True)
        for number in range(partitions):
            own = [s for epoch in run for s in epoch[number::partitions] if s // SPAN == source]
            assert own == alone[number::partitions][: len(own)]


@seeded
@given(schedules, st.integers(2, 5), st.integers(1, 9), st.booleans())
def test_the_global_order_ignores_the_world_size(folders, schedule, ranks, size, shuffle):
    mix = mix_of(folders, schedule, 103)
    run = together(mix, 2, ranks, size, shuffle=shuffle)
    assert list(map(in_turn, run)) == epochs(mix, 2, shuffle=shuffle)


@seeded
@given(schedules, st.integers(0, 1), st.integers(1, 6), st.integers(1, 3), rows, st.integers(0, 9))
def test_a_resume_with_new_weights_is_exact(folders, schedule, epoch, steps, ranks, new, delay):
    reached = 100 * epoch + 5 * ranks * steps
    changed = {at: row for at, row in schedule.items() if at < reached} | {reached + delay: new}
    before, after = mix_of(folders, schedule), mix_of(folders, changed)
    unbroken = epochs(after, 3, shuffle=True)
    unbroken[epoch][: reached % 100] = []
    for shard in shards(ranks):
        _, state = state_after(steps, before, 5, epoch, shuffle=True, shard=shard)
        run = epochs(after, 3 - epoch, 5, state, shuffle=True, shard=shard)
        assert run == [samples[shard.rank :: ranks] for samples in unbroken[epoch:]]


@seeded
@given(schedules, st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), rows)
def test_the_states_of_all_ranks_resume_on_other_ranks(folders, schedule, old, new, steps, row):
    reached = 100 + 5 * old * steps
    changed = {at: row for at, row in schedule.items() if at < reached} | {reached: row}
    before, after = mix_of(folders, schedule), mix_of(folders, changed)
    states = [state_after(steps, before, 5, 1, shuffle=True, shard=s)[1] for s in shards(old)]
    _, second, third = epochs(after, 3, shuffle=True)
    rest, following = together(after, 2, new, 3, states, shuffle=True)
    first = reached - 100
    assert list(rest) == [second[first + (rank - first) % new :: new] for rank in range(new)]
    assert in_turn(following) == third


def test_a_state_whose_past_weights_differ_is_refused(folders):
    _, state = state_after(3, mix_of(folders, {0: [1, 1, 1], 9: [1, 0, 1]}), 5)
    with pytest.raises(al.LoaderError, match=r"from position 9, weights is \[0.5, 0.0, 0.5\] th"):
        epochs(mix_of(folders, [1, 1, 1]), state=state)


def test_a_saved_example_gives_the_rows_that_it_always_gave(folders):
    example = json.loads(Path(__file__).with_name("mix_stream_state.json").read_text())
    mix = mix_of(folders, {0: [1, 1, 0], 17: [3, 2, 5], 40: [1, 0, 6]}, 22)
    assert epochs(mix, 2, 3, example["state"], shuffle=True, seed=7) == example["rest"]


@pytest.mark.parametrize("kind", ["stream", "indexed"])
@pytest.mark.parametrize("strategy", ["split", "best_fit"])
def test_over_packed_rows_weights_count_tokens_and_rows_collate(folders, kind, strategy):
    weights = {0: [6, 3, 1], 200: [1, 1, 2]}
    mix = packed(folders, weights, 200, strategy=strategy)
    if kind == "indexed":
        documents = (list(map(tokens_of, stream)) for stream in streams(folders))
        mix = Mix((Pack(own, 16, strategy=strategy) for own in documents), weights, 200)
    with al.DataLoader(mix, 8, shuffle=True) as loader:
        for row in weights.values():
            batches = list(loader)
            ids = np.concatenate([batch["input_ids"] for batch in batches])
            filled = ids.ravel() if strategy == "split" else ids[:, 0]  # best_fit pads its rows
            shares = np.bincount(filled)[1:] / len(filled)
            assert shares == pytest.approx(np.divide(row, sum(row)), abs=0.015)
    for batch in batches:
        starts = np.flatnonzero(batch["position_ids"] == 0)
        assert batch["cu_seq_lens_q"].tolist() == [*starts, 8 * 16]
        assert batch["max_length_k"] == np.diff(batch["cu_seq_lens_k"]).max()
        assert batch["use_cache"] is False
        assert set(batch["labels"].ravel()[starts]) == {-100}


@pytest.mark.parametrize("strategy", ["split", "best_fit"])
def test_packed_rows_resume_in_worker_processes(folders, strategy):
    mix = packed(folders, {0: [1, 1, 1], 30: [1, 5, 0]}, 60, strategy=strategy, window=5)
    with al.DataLoader(mix, 6, shuffle=True) as loader:
        run = [(batch["position_ids"].tolist(), loader.state_dict()) for batch in loader]
    with al.DataLoader(mix, 6, shuffle=True, executor="process", num_workers=2) as loader:
        loader.load_state_dict(json.loads(json.dumps(run[3][1])))
        assert [batch["position_ids"].tolist() for batch in loader] == [ids for ids, _ in run[4:]]


def test_a_pack_of_a_mixture_joins_documents_of_all_streams(folders):
    rows = Pack(Mix(streams(folders), [1, 0, 1], 8).map(tokens_of), 64, length=8)
    assert [set(row["input_ids"]) for row in rows] == [{1, 3}] * 8


def test_rows_that_are_filtered_out_or_skipped_leave_the_shares_alone(folders, tmp_path):
    for file in range(4):
        (tmp_path / f"{file}.jsonl.gz").write_bytes(gzip.compress(b'{"id": 2}\nbroken\n' * 50))
    mix = Mix(streams([tmp_path, folders[1]]), [1, 3], 80).map(id_of).filter(lambda n: n % 2 == 0)
    (samples,) = epochs(mix, on_error=al.Skip(100))
    assert Counter(sample // SPAN for sample in samples) == {0: 20, 1: 60}
    assert not any(sample % 2 for sample in samples)


def test_a_stream_of_weight_0_is_never_read(folders, tmp_path):
    (tmp_path / "0.jsonl").write_text("broken\n")
    assert len(epochs(mix_of([folders[0], tmp_path], [1, 0], 9, 1))[0]) == 9


def test_one_stream_given_twice_is_shuffled_apart(folders):
    (stream,) = streams(folders[:1], 1)
    (samples,) = epochs(Mix([stream, stream], [1, 1], 40).map(id_of), shuffle=True)
    assert samples[::2] != samples[1::2]


def test_it_can_be_iterated_and_pickled(folders):
    mix = mix_of(folders, {0: [2, 1, 1], 9: [0, 0, 1]}, 30)
    assert [list(pickle.loads(pickle.dumps(mix)))] == epochs(mix)
    assert (mix.weights, len(mix.datasets)) == ((0.5, 0.25, 0.25), 3)
    assert repr(mix).startswith("Mix(30 samples, weights 0.5, 0.25, 0.25, 1 change from 9 on, of")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b, c: Mix([a, a], [1, 1]), "needs length="),
        (lambda a, b, c: Mix([a, a], [1, 1], 0), "length must be at least 1"),
        (lambda a, b, c: Mix([a, b], [1, 1], 9), r"have \[4, 2\].*partitions=2 to each"),
        (lambda a, b, c: Mix([[1], a], [1, 1], 9), r"\[1\] is a stream .*\[0\] \(list\) is not"),
        (lambda a, b, c: Mix([a, c], [1, 1], 9), r"datasets\[1\] is a mixture itself"),
        (lambda a, b, c: Mix(a, [1], 9), "list of datasets"),
        (lambda a, b, c: Mix([a], [1, 1], 9), "each of 1 datasets"),
        (lambda a, b, c: Pack(c, 8, length=9), "Pack each stream"),
    ],
)
def test_what_cannot_be_mixed_is_refused(folders, make, message):
    four, two = (JSONLStream(folders[0], partitions=count) for count in (4, 2))
    with pytest.raises(al.LoaderError, match=message):
        make(four, two, Mix([four, four], {0: [1, 1], 5: [1, 2]}, 9))
