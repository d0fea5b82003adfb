"""Any chain of steps gives what plain generators give, however it is stopped and resumed."""

import itertools

from hypothesis import given, seed, settings
from hypothesis import strategies as st

import asyncloader as al
from tests.loader.support import saved
from tests.pipeline import chains
from tests.pipeline.support import FRONTS, AsyncStream, Driver, Stream, numbers

SOURCES = {
    "range": range,
    "stream": Stream,
    "async stream": AsyncStream,
    "loader": lambda n: al.DataLoader(list(range(n)), None),
}


def keys(state):
    return {key: keys(value) for key, value in state.items()} if isinstance(state, dict) else None


@seed(17)
@settings(max_examples=200)
@given(
    front=st.sampled_from(FRONTS),
    source=st.sampled_from(list(SOURCES)),
    length=st.integers(1, 24),
    names=st.lists(st.sampled_from(list(chains.STEPS)), min_size=1, max_size=4).map(chains.settled),
    nested=st.integers(0, 8),
    slack=st.none() | st.integers(0, 3),
    stops=st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=5),
)
def test_a_chain_equals_its_generators(front, source, length, names, nested, slack, stops):
    limit = None if slack is None else chains.least_limit(names) + slack
    unordered = "unordered map" in names

    def build():
        pipeline = al.Pipeline(SOURCES[source](length), limit)
        if unordered or nested > len(names):
            return chains.chain(pipeline, names)
        inner = chains.chain(pipeline, names[:nested])
        return chains.chain(al.Pipeline(inner, limit), names[nested:])

    expected, seen = chains.expected(range(length), names), []
    with Driver(front) as driver:
        pipeline = driver.own(build())
        fresh = keys(saved(pipeline))
        for count, afresh in stops:
            if len(seen) + count >= len(expected):
                break
            items = driver.iter(pipeline)
            seen += itertools.islice(items, count)
            state = saved(pipeline)
            assert keys(state) == fresh
            pipeline = driver.own(build()) if afresh else pipeline
            pipeline.load_state_dict(state)
        seen += driver.iter(pipeline)
    arrange = sorted if unordered else list
    assert arrange(map(numbers, seen)) == arrange(map(numbers, expected))
