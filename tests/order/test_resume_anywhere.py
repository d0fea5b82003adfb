"""Any order, front, stopping point and new layout resumes exactly, or is refused."""

import contextlib
import json
import warnings
from collections import Counter
from itertools import count, islice

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.errors import StateError
from tests.loader.support import FRONTS, Gate, flat
from tests.order.orders import ORDERS, flattened, loader_of, through_json
from tests.pipeline.support import Driver, numbers

# How batches reach the consumer. In those that are "late", one batch waits at a gate.
ROUTES = ["loader", "late loader", "map", "filter", "late map", "nested late map"]
COMPUTED = ["sequential", "shuffled", "weighted", "by length", "blocks", "mix", "mix of blocks"]
PLAIN = ("plain", "plain")
# The world size, the batch size and `uneven`.
layouts = st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from(["exact", "pad"]))


def keep(samples):
    return [sample for sample in samples if sample % 4]


def job(front, order, route, layout, gates=None):
    """What each rank iterates over."""
    world_size, batch_size, uneven = layout
    for rank in range(world_size):
        gate, shard = gates[rank] if gates else int, al.Shard(rank, world_size, uneven)
        late = {"in_order": False, "num_workers": 2, "transform": gate}
        options = late if route == "late loader" else {}
        source = loader_of(order, batch_size, front.loader, shard=shard, **options)
        if route == "nested late map":
            source = al.Pipeline(source)
        if route == "filter":
            source = al.Pipeline(source).map(keep).filter(len)
        elif route.endswith("map"):
            wait = lambda batch, gate=gate: list(map(gate, batch))  # noqa: E731
            source = al.Pipeline(source).map(wait, concurrency=2, in_order=route == "map")
        yield front.own(source)


def handed_out(states, sharing, fresh):
    """The state that each new rank gets."""
    for rank, blank in enumerate(fresh):
        if sharing == "own":
            yield states[rank % len(states)]
        elif sharing == "all":
            yield states[::-1]
        elif sharing == "first":
            yield states[0]
        else:  # as torch.distributed.checkpoint does: the fresh keys, each from any rank
            for number, (*path, key) in enumerate(flattened(blank), sharing):
                target, value = blank, states[number % len(states)]
                for step in path:
                    target, value = target[step], value[step]
                target[key] = value[key]
            yield blank


@settings(max_examples=200)
@given(
    order=st.sampled_from(list(ORDERS)),
    route=st.sampled_from(ROUTES),
    fronts=st.tuples(st.sampled_from(FRONTS), st.sampled_from(FRONTS)),
    old=layouts,
    new=st.none() | layouts,
    stop=st.integers(0, 20),
    waiting=st.tuples(*[st.integers(0, 4)] * 3),
    sharing=st.sampled_from(["own", "first", "all", 0, 1]),
)
@example("blocks", "loader", PLAIN, (2, 2, "pad"), (3, 2, "pad"), 3, (0, 0, 0), 0)
@example("sequential", "late loader", PLAIN, (2, 2, "exact"), None, 3, (4, 0, 0), 0)
@example("sequential", "late map", PLAIN, (1, 2, "pad"), (1, 3, "pad"), 3, (0, 0, 0), "own")
@example("sequential", "filter", PLAIN, (2, 1, "exact"), None, 3, (0, 0, 0), "first")
@example("sequential", "filter", PLAIN, (2, 1, "exact"), (2, 3, "exact"), 3, (0, 0, 0), "own")
def test_a_resume_is_exact_or_refused(order, route, fronts, old, new, stop, waiting, sharing):
    with Driver(fronts[0]) as front, contextlib.ExitStack() as stack:
        in_order = "filter" if route == "filter" else "loader"
        whole = [front.take(source) for source in job(front, order, in_order, (*old[:2], "exact"))]
        stop %= min(map(len, whole)) - 1
        gates = [
            stack.enter_context(Gate(own[step % len(own)][0] if "late" in route else None))
            for own, step in zip(whole, waiting, strict=False)
        ]
        seen, states = [], []
        for source in job(front, order, route, old, gates):
            batches = front.iter(source)
            seen += islice(batches, stop)
            states.append(through_json(source.state_dict()))
            del batches
    with Driver(fronts[1]) as front:
        sources = list(job(front, order, route, new or old))
        fresh = [source.state_dict() for source in sources]
        try:
            for source, state in zip(sources, handed_out(states, sharing, fresh), strict=True):
                source.load_state_dict(state)
                seen += front.take(source)
        except StateError:
            assert new or (sharing != "own" and old[0] > 1), "a rank's own state was refused"
            if sharing == "all" and not route.endswith("late map"):
                assert new, "the same layout was refused"
                assert order not in COMPUTED or order == "by length", (
                    "the list should serve any layout"
                )
            assert order != "shuffled" or route not in ("loader", "map"), "any state should serve"
        else:
            world_size, batch_size, uneven = new or old
            padding = (world_size - 1) * batch_size if uneven == "pad" else 0
            assert set(numbers(seen)) == set(expected := numbers(flat(whole)))
            assert len(numbers(seen)) <= len(expected) + padding


def with_draw(sample):
    return int(sample) * 1000 + int(al.rng().integers(1000))


def loaders(order, layout, *, in_order=True, before=()):
    ranks, size, uneven, drop_last = layout
    options = {"in_order": in_order, "num_workers": 2}
    if order == "by length":  # its batches are part of the order
        size = 3
    else:
        options["drop_last"] = drop_last
    for rank in range(ranks):
        transform = [with_draw, *before[rank : rank + 1]]
        shard = al.Shard(rank, ranks, uneven)
        yield loader_of(order, size, shard=shard, transform=transform, **options)


def rest_of(epoch, loader):
    return [batch.tolist() for batch in loader] if loader.position[0] == epoch else []


def at_call(gate):
    calls = count()
    return lambda sample: (gate(next(calls)), sample)[1]


unevens = st.sampled_from(["exact", "pad", "drop"])
tails = st.tuples(st.integers(1, 5), st.integers(1, 4), unevens, st.booleans())
# A layout, and for each rank the steps that it takes and the sample at which a batch is held up.
legs = st.tuples(
    tails,
    st.integers(0, 12).map(lambda n: [n] * 5)
    | st.lists(st.integers(0, 12), min_size=5, max_size=5),
    st.none() | st.lists(st.integers(0, 12), min_size=5, max_size=5),
)


@settings(max_examples=60)
@given(order=st.sampled_from(COMPUTED), legs=st.lists(legs, min_size=1, max_size=3), final=tails)
def test_the_layout_can_change_again_and_again(order, legs, final):
    """Each sample comes once, with the draw that it has in an unbroken run on the first layout."""
    states, seen, padding, dropped = None, [], 0, 0
    first = legs[0][0]
    for layout, stops, held in legs:
        with contextlib.ExitStack() as stack:
            gates = [at_call(stack.enter_context(Gate(call))) for call in held or ()]
            twins = loaders(order, layout, in_order=not held)
            job = loaders(order, layout, in_order=not held, before=gates)
            if not seen and order != "mix of blocks":
                first = layout
            saved = []
            for twin, loader, stop in zip(twins, job, stops, strict=False):
                if states:
                    twin.load_state_dict(states)
                    loader.load_state_dict(states[::-1])
                steps = len(rest_of(0, twin))
                batches = iter(loader)
                taken = min(stop, max(0, steps - 1) if held else steps)
                seen += flat(batch.tolist() for batch in islice(batches, taken))
                saved.append(through_json(loader.state_dict()))
                del batches
        states = saved
        most = tail_of(order, layout)
        padding, dropped = padding + most[0], max(dropped, most[1])

    steps, later = set(), []
    for loader in loaders(order, final):
        loader.load_state_dict(states)
        batches = rest_of(0, loader)
        steps.add(len(batches))
        seen += flat(batches)
        later += flat(rest_of(1, loader))
    assert max(steps) - min(steps) <= (final[2] == "exact") or final == layout
    unbroken = list(loaders(order, (*first[:2], "exact", False)))
    padding, dropped = padding + tail_of(order, final)[0], max(dropped, tail_of(order, final)[1])
    expected = Counter(flat(flat(rest_of(0, loader) for loader in unbroken)))
    assert (Counter(seen) - expected).total() <= padding
    assert (expected - Counter(seen)).total() <= dropped
    if not dropped:
        assert {n // 1000 for n in seen} == {n // 1000 for n in expected}
    if order == "mix of blocks":  # its passes span epochs, so the next must fit this one
        expected = Counter(flat(flat(rest_of(1, loader) for loader in unbroken)))
        assert (Counter(later) - expected).total() <= tail_of(order, final)[0]
        assert (expected - Counter(later)).total() <= tail_of(order, final)[1]


def tail_of(order, layout):
    """The most samples that the end of an epoch repeats, and the most that it leaves out."""
    ranks, size, uneven, drop_last = layout
    if drop_last and order != "by length":
        return 0, ranks * size - 1
    most = (ranks - 1) * (3 if order == "by length" else 1)
    return most * (uneven == "pad"), most * (uneven == "drop")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Files of unequal lengths, with a bad line in each."""
    folder = tmp_path_factory.mktemp("shards")
    for file in range(7):
        lines = [json.dumps({"n": 100 * file + line}) for line in range(3 + 2 * file)]
        lines.insert(file, "{")
        (folder / f"{file}.jsonl").write_text("\n".join(lines))
    return folder


def tokens(row):
    return [row["n"]] * (1 + row["n"] % 5)


def stream_of(kind, folder, length):
    def documents(files, **options):
        return al.datasets.JSONLStream(folder / files, partitions=3, **options).map(tokens)

    def packed(files, **options):
        return al.datasets.Pack(documents(files), 4, window=3, **options)

    if kind == "documents":
        return documents("*.jsonl", length=length)
    if kind == "mix":
        weights = {0: [2, 1], 40: [1, 3]}
        return al.datasets.Mix([packed("{0..2}.jsonl"), packed("{3..6}.jsonl")], weights, length)
    return packed("*.jsonl", strategy=kind, length=length)


def ids_of(row):
    return tuple(row["input_ids"].tolist() if isinstance(row, dict) else row)


def ids_and_draw(row):
    return *ids_of(row), int(al.rng().integers(10**9))


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["documents", "split", "best_fit", "mix"]),
    length=st.sampled_from([None, 31]),
    shuffle=st.booleans(),
    legs=st.lists(st.tuples(tails, st.integers(0, 5)), min_size=1, max_size=3),
    final=tails,
)
def test_a_stream_of_partitions_can_change_its_layout_too(
    shards, kind, length, shuffle, legs, final
):
    length = 31 if kind == "mix" else length
    transform = ids_and_draw if length else ids_of  # late in one pass, draws depend on the ranks
    options = {"shuffle": shuffle, "transform": transform, "collate_fn": list}

    def job(ranks, size, uneven, drop_last):
        for rank in range(ranks):
            shard = al.Shard(rank, ranks, uneven if length else "exact")
            skip = al.Skip(replace=shard.uneven != "exact", max_errors=1000)
            tail = {"shard": shard, "drop_last": drop_last and bool(length), "on_error": skip}
            stream = stream_of(kind, shards, length)
            with al.DataLoader(stream, size, **tail, **options) as loader:
                yield loader

    def taken(epoch, loader, steps=None):
        return list(islice(loader, steps)) if loader.position[0] == epoch else []

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot share out")
        (expected,) = [[flat(taken(e, one)) for e in (0, 1)] for one in job(1, 4, "exact", False)]
        states, seen, later, steps = None, [], [], set()
        for layout, stop in [*legs, (final, None)]:
            saved = []
            for loader in job(*layout):
                if states:
                    loader.load_state_dict(states[::-1])
                seen += flat(batches := taken(0, loader, stop))
                saved.append(through_json(loader.state_dict()))
                if stop is None:
                    steps.add(len(batches))
                    later += flat(taken(1, loader))
            states = saved
    ends = [tail_of(kind, layout) for layout, _ in [*legs, (final, None)]] if length else [(0, 0)]
    for got, wanted in zip((seen, later), expected, strict=True):
        assert (Counter(got) - Counter(wanted)).total() <= max(padding for padding, _ in ends)
        assert (Counter(wanted) - Counter(got)).total() <= max(dropped for _, dropped in ends)
    assert len(steps) == 1 or final[2] == "exact" or not length
