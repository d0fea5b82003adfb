"""Resuming from the list of all ranks' states. The property is in test_resume_anywhere.py."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import asyncloader as al
from asyncloader._order.state_packing import pack, unpack
from asyncloader.errors import StateError
from tests.datasets.blocks.blocked import Blocked
from tests.loader.support import Gate, flat
from tests.order.orders import LENGTH, flattened, loader_of, through_json

# Never regenerate it. It was saved by `stored_example`.
STORED = json.loads(Path(__file__).with_name("states_v3.json").read_text())


def job(order, ranks, size=2, uneven="exact", **options):
    shards = (al.Shard(rank, ranks, uneven) for rank in range(ranks))
    return [loader_of(order, size, shard=shard, **options) for shard in shards]


def run(loaders, steps=None, states=None):
    """Each rank's samples of so many steps, and the states after them."""
    seen, saved = [], []
    for loader in loaders:
        with loader:
            if states:
                loader.load_state_dict(states)
            seen.append(flat(batch.tolist() for batch in islice(loader, steps)))
            saved.append(through_json(loader.state_dict()))
    return seen, saved


def overtaken(order, ranks, steps=3, **options):
    """As `run`, with in_order=False and each rank's first batch held back."""
    seen, saved = [], []
    for rank, (first, *_) in enumerate(run(job(order, ranks), 1)[0]):
        with Gate(first) as gate:
            transform = [gate, options.get("transform", int)]
            late = {"in_order": False, "num_workers": 2, "transform": transform}
            loader = job(order, ranks, **late)[rank]
            seen.append(flat(batch.tolist() for batch in islice(loader, steps)))
            saved.append(through_json(loader.state_dict()))
        loader.close()
    return seen, saved


def with_draw(sample):
    return int(sample) * 1000 + int(al.rng().bit_generator.random_raw()) % 1000


def edited(state, **details):
    whole = unpack(state, 3)
    kept = {key: whole[key] for key in whole.keys() - state.keys()}
    return state | {"version": pack(kept | details, whole["version"])}


def test_a_list_needs_each_rank_of_one_job_once():
    states, others = run(job("blocks", 3), 2)[1], run(job("blocks", 2), 2)[1]
    reseeded = [al.DataLoader(range(48), 2, seed=s, shard=al.Shard(s, 2)) for s in (0, 1)]
    old = {**unpack(states[1]), "version": 1}
    loader = job("blocks", 2)[0]
    fresh = loader.state_dict()
    for given, message in [
        ([], "empty"),
        (states[:2], "lacks rank 2. It needs one state from each of the 3 ranks"),
        (states[1:2], "lacks ranks 0, 2"),
        ([*states, states[1]], "has rank 1 more than once"),
        ([states[0]] * 3, "has rank 0 more than once and lacks ranks 1, 2"),
        ([states[0], others[1]], "State 1 of the list, of rank 1, belongs to another job.*is 2"),
        ([*states[:2], run(job("blocks", 3, 4), 1)[1][2]], "rank 2.*batch_size is 4 there and 2"),
        ([*states[:2], run(job("shuffled", 3), 2)[1][2]], "rank 2 is refused.*another order"),
        ([other.state_dict() for other in reseeded], "rank 0 is refused.*seed"),
        ([states[0], None], "State 1 of the list is refused.*not a NoneType"),
        ([states[0], old], "State 1 of the list has version 1"),
        ([edited(states[0], saved_by={"rank": "0"})], "State 0 of the list is damaged"),
        ([*states[:2], states[2] | {"epoch": 2}], "rank 0 after 2 .* rank 2 after 2 .* epoch 2"),
        ([*states[:2], states[2] | {"position": 13}], "different steps"),
    ]:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(given)
        assert loader.state_dict() == fresh


@pytest.mark.parametrize("order", ["sampler", "stateful sampler", "chunks"])
def test_an_order_that_is_read_in_turn_needs_one_step(order):
    (before, states), later = run(job(order, 2), 2), run(job(order, 2), 3)[1]
    after, _ = run(job(order, 3, 4), None, states)
    assert sorted(flat(before + after)) == list(range(LENGTH))
    with pytest.raises(StateError, match=r"rank 0 after 2 batches.*rank 1 after 3 batches"):
        run(job(order, 3), None, [later[1], states[0]])
    with pytest.raises(StateError, match="Rank 0 had delivered batches out of order"):
        run(job(order, 3), None, overtaken(order, 2)[1])


@pytest.mark.parametrize("order", ["stream", "files"])
def test_a_users_stream_takes_its_own_state_from_the_list(order):
    before, states = run(job(order, 2), 2)
    assert sorted(flat(before + run(job(order, 2), None, states[::-1])[0])) == list(range(LENGTH))
    with pytest.raises(StateError, match="saved by 2 ranks, and this job has 3"):
        run(job(order, 3), None, states)
    with pytest.raises(StateError, match="another layout") as caught:
        run(job(order, 3), None, states[0])
    assert "as a list" not in str(caught.value)


def test_a_single_state_that_is_refused_names_the_list():
    late = overtaken("shuffled", 2)[1][0]
    cases = [(order, 3, run(job(order, 2), 2)[1][0]) for order in ("blocks", "mix of blocks")]
    for order, ranks, state in [*cases, ("shuffled", 3, late), ("shuffled", 2, late)]:
        with pytest.raises(StateError, match=r"load_state_dict\(\[state, ...\]\)"):
            job(order, ranks)[0].load_state_dict(state)


@pytest.mark.parametrize(("order", "ranks"), [("shuffled", 3), ("blocks", 2)])
def test_where_one_state_serves_the_list_means_the_same(order, ranks):
    states = run(job(order, 2), 2)[1]
    merged = run(job(order, ranks, 3), 2, states)
    assert merged == run(job(order, ranks, 3), 2, states[0])
    assert merged[1][0]["version"].startswith("2:")


@pytest.mark.parametrize("order", ["blocks", "mix of blocks"])
def test_after_a_merge_one_state_serves_the_new_ranks_again(order):
    states = run(job(order, 2), 2)[1]
    begun, middle = run(job(order, 3), 2, states)
    rest, ended = run(job(order, 3), None, states)
    resumed, _ = run(job(order, 3), None, middle[1])
    assert [first + second for first, second in zip(begun, resumed, strict=True)] == rest
    assert flattened(middle[0]).keys() == flattened(job(order, 3)[0].state_dict()).keys()
    # Only a mixture's passes span epochs. Otherwise the next one is as if nothing had happened.
    unbroken = job(order, 2 if order == "mix of blocks" else 3)
    following = run(unbroken, None, run(unbroken)[1])[0]
    assert sorted(flat(run(job(order, 3), None, ended[0])[0])) == sorted(flat(following))
    assert ended[0]["version"][0] == ("3" if order == "mix of blocks" else "2")


@pytest.mark.parametrize(("old", "new"), [(2, 3), (8, 3), (1, 8)])
def test_the_new_ranks_go_on_reading_by_blocks(old, new):
    def loaders(ranks):
        for rank in range(ranks):
            data = Blocked([20] * 400, row_bytes=2**20)  # the cache holds little over two windows
            sampler = al.samplers.BlockShuffle(data, window=4)
            yield al.DataLoader(data, 10, sampler=sampler, shard=al.Shard(rank, ranks, "exact"))

    before, states = run(loaders(old), 400 // old)
    after, _ = run(resumed := list(loaders(new)), None, states)
    assert sorted(flat(before + after)) == list(range(8000))
    decoded = sum(len(loader.dataset.decoder.log) for loader in resumed)
    assert 200 <= decoded <= 200 + 4 * (old + new)


def test_a_change_of_weights_comes_at_its_step_on_the_new_ranks():
    def loaders(ranks, change=120):
        parts = [Blocked([10] * 30), np.arange(1000, 1300)]
        mix = al.datasets.Mix(parts, {0: [1, 0], change: [0, 1]}, 240)
        shards = (al.Shard(rank, ranks) for rank in range(ranks))
        return [al.DataLoader(mix, 2, shuffle="blocks", shard=shard) for shard in shards]

    states = run(loaders(2, change=200), 15)[1]
    after, ended = run(loaders(3), None, states)
    assert [[n >= 1000 for n in own] for own in after] == [[False] * 20 + [True] * 40] * 3
    # Now the ranks have samples from all over the epoch, so its weights are settled.
    with pytest.raises(StateError, match="position 120"):
        run(loaders(3, change=200), None, run(loaders(3), 1, states)[1])
    assert ended[0]["epoch"] == 1


def bad_sevens(sample):
    if sample % 7 == 0:
        raise ValueError(sample)
    return with_draw(sample)


@pytest.mark.filterwarnings("ignore:.*[Ss]kipp")
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("replace", "uneven"), [(False, "exact"), (True, "pad")])
def test_skip_leaves_out_or_replaces_the_same_samples(replace, uneven, size):
    def loaders(ranks):
        skip = al.Skip(replace=replace, max_errors=100)
        return job("blocks", ranks, size, uneven, transform=bad_sevens, on_error=skip)

    first, states = run(loaders(2), 3)  # with batches of 1, those that are skipped make ranks drift
    second, states = run(loaders(3), 2, states)
    third, _ = run(loaders(1), None, states)
    assert Counter(flat(first + second + third)) == Counter(flat(run(loaders(2))[0]))


async def test_peek_and_worker_processes_draw_as_the_loop_does():
    states = overtaken("blocks", 2)[1]
    (expected,), _ = run(job("blocks", 1, 5, transform=with_draw), None, states)
    workers = {"executor": "process", "num_workers": 1}
    async with job("blocks", 1, 5, transform=with_draw, **workers)[0] as loader:
        loader.load_state_dict(states)
        assert (await loader.peek(12)).tolist() == expected[:12]
        assert flat([batch.tolist() async for batch in loader]) == expected


@pytest.mark.parametrize(
    "details",
    [
        {"remainder": []},
        {"remainder": [[0, 9], [5, 40]]},
        {"remainder": [[20, 60]]},
        {"remainder": [[0, 3]]},
        {"remainder": [[0.0, 40]]},
        {"remainder": 7},
        {"parts": 0},
        {"parts": -1},
    ],
)
def test_a_damaged_remainder_is_refused(details):
    states = run(job("blocks", 3), 1, run(job("blocks", 2), 2)[1])[1]
    states = [edited(state, **details) for state in states]
    for given, ranks in (states[0], 3), (states, 2):
        with pytest.raises(StateError, match="damaged"):
            job("blocks", ranks)[0].load_state_dict(given)


def stored_example(order):
    states = run(job(order, 3), 1, overtaken(order, 2)[1])[1]
    return {"states": states, "rest": stored_rest(order, states)}


def stored_rest(order, states):
    """What follows on the three ranks that saved, and then for two epochs on four."""
    same, other = (job(order, ranks, transform=with_draw) for ranks in (3, 4))
    return [run(same, None, states[0])[0], run(other, None, states)[0], run(other)[0]]


@pytest.mark.parametrize("order", ["shuffled", "by length", "blocks", "mix of blocks"])
def test_a_stored_state_of_version_3_gives_what_it_always_gave(order):
    states = STORED[order]["states"]
    assert states[0]["version"].startswith("3:")
    assert stored_rest(order, states) == STORED[order]["rest"]


def test_a_pipeline_passes_the_list_to_its_loader():
    def pipelines(ranks):
        return [
            al.Pipeline(al.Pipeline(loader).map(np.negative)) for loader in job("blocks", ranks)
        ]

    before, states = run(pipelines(2), 2)
    between, states = run(pipelines(3), 2, states)
    after, _ = run(pipelines(3), None, states[0])
    assert sorted(-n for n in flat(before + between + after)) == list(range(LENGTH))
    with pytest.raises(StateError, match="its source is no loader"):
        al.Pipeline([1]).load_state_dict([al.Pipeline([1]).state_dict()])


@pytest.mark.parametrize("order", ["blocks", "mix of blocks"])
def test_a_list_may_be_loaded_before_a_framework_gives_the_shard(order):
    before, states = run(job(order, 2), 2)
    loaders = [loader_of(order) for _ in range(3)]
    for rank, loader in enumerate(loaders):
        loader.load_state_dict(states)
        loader._prepare(shard=al.Shard(rank, 3, "exact"))
    assert sorted(flat(before + run(loaders)[0])) == sorted(flat(run(job(order, 2))[0]))
