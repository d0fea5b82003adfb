"""A signal handler may save a state, as on pre-emption."""

import sys

import numpy as np
import pytest

import asyncloader as al
from tests.loader import kinds
from tests.order.orders import through_json
from tests.pipeline.support import numbers


@pytest.mark.parametrize(
    "make",
    [
        lambda: al.DataLoader(np.arange(11), 3),
        lambda: al.DataLoader(kinds.ResumableStream(11), 3),
        lambda: al.Pipeline(range(11)).batch(3),
        lambda: al.Pipeline(al.DataLoader(range(11), None)).batch(3),
        lambda: al.Pipeline(range(11)).batch(2).flat_map(list).flat_map(lambda n: [n]).batch(3),
    ],
    ids=["array", "stream", "pipeline", "pipeline of a loader", "flat_map"],
)
@pytest.mark.parametrize("front", ["plain", "async"], indirect=True)
def test_a_state_from_any_moment_lies_between_two_batches(front, make):
    states, seen = {}, []

    def handler(frame, event, argument):
        """Python runs a signal's handler when a function begins, and when a built-in returns."""
        if event in ("call", "c_return") and "asyncloader" in frame.f_globals["__name__"]:
            state = through_json(source.state_dict())
            states[len(seen), repr(state)] = state

    with make() as source:
        batches = front.iter(source)
        sys.setprofile(handler)
        try:
            for batch in batches:
                seen.append(batch)
        finally:
            sys.setprofile(None)
    assert {count for count, _ in states} == set(range(5))
    for (count, _), state in states.items():
        with make() as resumed:
            resumed.load_state_dict(state)
            rest = numbers(front.take(resumed))
        # The batch that was being handed over may count as delivered.
        allowed = [list(range(3 * n, 11)) for n in (count, count + 1)]
        assert rest in allowed or (count >= 3 and rest == list(range(11)))
