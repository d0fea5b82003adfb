"""Two real ranks stop, three go on, and the result is that of an unbroken run."""

import gzip
import json
from itertools import combinations

import pytest

from tests.loader.support import flat

pytest.importorskip("torch")

from tests.examples.trainers.jobs import finished, torchrun
from tests.order.torchrun_job import CASES, FILES, LINES, PARTITIONS, STOP, WINDOW

pytestmark = pytest.mark.timeout(600)

STREAMS = [name for name in CASES if "stream" in name or name in ("one pass", "best fit")]
PACKS = {"packed stream": 1, "best fit": 1, "mix of packed streams": 2}
REARRANGED = ["out of order", "blocks", "blocks out of order", "mix of blocks"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By case: each rank's record of the unbroken run, the stopped one and the resumed one."""
    folder = tmp_path_factory.mktemp("job")
    for file in range(2 * FILES):
        numbers = range(file * LINES, (file + 1) * LINES)
        lines = (json.dumps({"number": n, "text": "word " * (1 + n % 11)}) for n in numbers)
        path = folder / f"{'ab'[file // FILES]}-{file:02}.jsonl.gz"
        path.write_bytes(gzip.compress("\n".join(lines).encode()))
    legs = []
    for leg, ranks in ("stopped", 2), ("resumed", 3):
        finished(torchrun(ranks, "-m", "tests.order.torchrun_job", leg, folder))
        legs.append([json.loads((folder / f"{leg}_{r}.json").read_text()) for r in range(ranks)])
    by_case = {name: [[rank[name] for rank in leg] for leg in legs] for name in CASES}
    return {name: ([r["whole"] for r in a], a, b) for name, (a, b) in by_case.items()}


def steps(ranks):
    return [sorted(flat(step)) for step in zip(*(r["batches"] for r in ranks), strict=True)]


def samples(ranks):
    return sorted(flat(flat(rank["batches"] for rank in ranks)))


def documents(ranks):
    return {token for sample in samples(ranks) for token in sample[:-1]}


@pytest.mark.parametrize("name", CASES)
def test_the_samples_and_draws_are_those_of_an_unbroken_run(results, name):
    whole, before, after = results[name]
    assert [len(rank["batches"]) for rank in before] == [STOP] * 2
    assert samples(before + after) == samples(whole)
    assert len(steps(after)) == len(steps(whole)) - STOP > 0
    if name not in REARRANGED:
        assert steps(before) + steps(after) == steps(whole)
    elif "out of order" in name:
        assert whole[0]["batches"][STOP - 10][0] in samples(after), "it was in hand at the stop"


@pytest.mark.parametrize("name", STREAMS)
def test_no_rank_decompresses_or_tokenises_anothers_share(results, name):
    whole, _, after = results[name]
    for ranks in whole, after:
        for work in "opened", "tokenised":
            for one, other in combinations(ranks, 2):
                assert one[work]
                assert not set(one[work]) & set(other[work]), work


@pytest.mark.parametrize("name", STREAMS)
def test_a_resume_does_not_tokenise_what_came_before(results, name):
    _, before, after = results[name]
    again = documents(before) & set(flat(rank["tokenised"] for rank in after))
    windows = PACKS.get(name, 0) * PARTITIONS  # that were being packed at the stop
    assert len(again) <= windows * WINDOW < len(documents(before)) / 5
