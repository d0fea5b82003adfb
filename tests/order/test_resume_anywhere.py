"""Any order, front, stopping point and new layout resumes exactly, or is refused."""

import contextlib
from itertools import islice

from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncloader as al
from asyncloader.errors import StateError
from tests.loader.support import FRONTS, Gate, flat
from tests.order.orders import ORDERS, flattened, loader_of, through_json
from tests.pipeline.support import Driver, numbers

# How batches reach the consumer. In those that are "late", one batch waits at a gate.
ROUTES = ["loader", "late loader", "map", "filter", "late map", "nested late map"]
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
    sharing=st.sampled_from(["own", "first", 0, 1]),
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
            assert order != "shuffled" or route not in ("loader", "map"), "any state should serve"
        else:
            world_size, batch_size, uneven = new or old
            padding = (world_size - 1) * batch_size if uneven == "pad" else 0
            assert set(numbers(seen)) == set(expected := numbers(flat(whole)))
            assert len(numbers(seen)) <= len(expected) + padding
