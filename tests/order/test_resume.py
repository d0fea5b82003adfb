"""Saving a place and going on from it."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncloader as al
from tests.loader import kinds
from tests.loader.support import (
    Front,
    Gate,
    Log,
    chunks,
    draw,
    failing,
    flat,
    plain,
    saved,
    with_draw,
)

RESUMABLE = [*kinds.INDEXED, *kinds.RESUMABLE_STREAMS]


def build(front, kind, read=kinds.same, **options):
    options = {"shuffle": kind in kinds.INDEXED, "seed": 3, "transform": with_draw} | options
    return front.loader(kind(11, read), 3, **options)


@pytest.mark.parametrize("kind", RESUMABLE)
def test_a_state_from_any_batch_gives_what_was_still_to_come(front, kind):
    loader = build(front, kind)
    states, batches = [saved(loader)], []
    for _ in range(2):
        for batch in front.iter(loader):
            batches.append(plain(batch))
            states.append(saved(loader))
        assert saved(loader) == states[-1]
    for count in (0, 1, 3, 4, 6):
        resumed = build(front, kind)
        resumed.load_state_dict(states[count])
        assert resumed.position == divmod(count, 4)
        assert saved(resumed) == states[count]
        rest = front.take(resumed) + (front.take(resumed) if count < 4 else [])
        assert rest == batches[count:]
        assert resumed.position == (2, 0)


@pytest.mark.parametrize("kind", RESUMABLE)
@pytest.mark.parametrize("ending", ["break", "error", "close"])
def test_a_resume_reads_only_what_was_not_delivered(sync, kind, ending):
    whole = sync.take(build(sync, kind))
    loader = build(sync, kind, failing(whole[2][1][0], OSError))
    if ending == "error":
        sync.until_error(loader, OSError)
    else:
        sync.take(loader, 2)
    if ending == "close":
        loader.close()
    resumed = build(sync, kind, reads := Log())
    resumed.load_state_dict(saved(loader))
    assert sync.take(resumed) == whole[2:]
    assert sorted(reads) == sorted(index for index, _ in flat(whole[2:]))


@pytest.mark.parametrize("kind", RESUMABLE)
def test_a_loader_in_mid_loop_goes_back_to_its_own_state(front, kind):
    loader = build(front, kind)
    batches = front.iter(loader)
    next(batches)
    state = loader.state_dict()
    untouched = copy.deepcopy(state)
    second = plain(next(batches))
    for _ in range(2):
        loader.load_state_dict(state)
        assert front.take(loader, 1) == [second]
    assert state == untouched
    with pytest.raises(al.LoaderError, match="load_state_dict"):
        next(batches)


@pytest.mark.parametrize("kind", [kinds.Indexed, kinds.ResumableStream])
def test_set_epoch_keeps_a_restored_position_only_in_its_epoch(sync, kind):
    loader = build(sync, kind)
    epochs = [sync.take(loader) for _ in range(3)]
    loader.set_epoch(1)
    sync.take(loader, 2)
    state = saved(loader)
    for move, expected in [
        (lambda: loader.set_epoch(1), epochs[1][2:]),
        (lambda: loader.set_epoch(2), epochs[2]),
        (loader.reset, epochs[1]),
        (lambda: sync.run(loader.peek()), epochs[1][2:]),
    ]:
        loader.load_state_dict(state)
        move()
        assert sync.take(loader) == expected


def test_a_resumed_epoch_keeps_its_numbers_and_its_end(front):
    loader = front.loader(range(20), 2)
    front.take(loader, 2)
    state = saved(loader)
    loader.load_state_dict(state)
    assert front.take(loader.epoch(4)) == [(2, [4, 5]), (3, [6, 7])]
    assert loader.position == (1, 0)
    loader.load_state_dict(state)
    assert front.take(loader.epoch(2)) == []
    assert loader.position == (1, 0)


def test_the_state_stays_small(sync):
    loader = sync.loader(range(10**10), 1000, shuffle=True)
    sync.take(loader, 20)
    assert len(json.dumps(loader.state_dict())) < 500


layout = st.tuples(st.integers(1, 4), st.integers(1, 4), st.sampled_from([0, None, 3]))


@settings(max_examples=50)
@given(
    st.integers(1, 50),
    st.lists(st.tuples(layout, st.integers(1, 3)), min_size=1, max_size=3),
    layout,
    st.sampled_from(["shuffle", "sequence", "weighted"]),
    st.randoms(use_true_random=False),
)
def test_any_ranks_state_serves_any_layout(length, legs, final, order, chance):
    def loaders(world_size, batch_size, num_workers):
        options = {
            "shuffle": lambda: {"shuffle": True},
            "sequence": lambda: {"sampler": list(range(length))[::-1]},
            "weighted": lambda: {"sampler": al.samplers.Weighted(range(1, length + 1), length)},
        }[order]
        return [
            front.loader(
                kinds.Indexed(length, lambda index: (index, draw())),
                batch_size,
                shard=al.Shard(rank, world_size, "exact"),
                num_workers=num_workers,
                **options(),
            )
            for rank in range(world_size)
        ]

    def samples(loader, count=None):
        return [s for batch in front.take(loader, count) for s in zip(*batch, strict=True)]

    with Front("plain") as front:
        [whole] = loaders(1, 5, 0)
        whole.set_epoch(1)
        state, seen = saved(whole), []
        expected = samples(whole)
        for shape, steps in [*legs, (final, None)]:
            group = loaders(*shape)
            for loader in group:
                loader.load_state_dict(state)
                seen += samples(loader, steps)
            if len(seen) >= length or any(loader.position[0] == 2 for loader in group):
                for loader in group:
                    # A rank with no part in the last step ends the epoch before the others.
                    if loader.position[0] == 1:
                        loader.load_state_dict(saved(loader))
                        seen += samples(loader)
                break
            state = saved(chance.choice(group))
    assert sorted(seen) == sorted(expected)


@pytest.mark.parametrize("uneven", ["pad", "drop"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_resume_in_step_under_another_world_size(sync, uneven, drop_last):
    first = sync.loader(range(30), 2, shard=al.Shard(1, 2, uneven), drop_last=drop_last)
    sync.take(first, 2)
    shares = []
    for rank in range(3):
        loader = sync.loader(range(30), 3, shard=al.Shard(rank, 3, uneven), drop_last=drop_last)
        loader.load_state_dict(saved(first))
        shares.append(sync.take(loader))
    assert [share[0] for share in shares] == chunks(range(8, 17), 3)
    assert {len(share) for share in shares} == {2 if drop_last else 3}


class Countdown:
    """A sampler with a state of its own."""

    at = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.at in range(start + 1, 13):
            yield 12 - self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"sampler": Countdown(), "batch_size": 3},
        lambda: {"sampler": Countdown(), "batch_size": 2, "shard": al.Shard(1, 2)},
        lambda: {"batch_sampler": [[0], [5, 6, 7], [1, 2], [3], [4, 4]]},
        lambda: {"batch_sampler": chunks(range(12), 2), "shard": al.Shard(1, 2)},
        lambda: {"batch_sampler": al.samplers.ByLength(range(1, 13), max_tokens=24)},
        lambda: {"batch_size": None, "shuffle": True},
    ],
    ids=["stateful", "stateful shard", "batches", "batches shard", "by length", "unbatched"],
)
def test_every_order_resumes(front, options):
    def make():
        return front.loader(range(12), transform=with_draw, **options())

    loader = make()
    whole, following = front.take(loader), front.take(loader)
    for count in (1, 2, len(whole)):
        front.take(loader := make(), count)
        (resumed := make()).load_state_dict(saved(loader))
        if count < len(whole):
            assert front.take(resumed) == whole[count:]
        assert front.take(resumed) == following


def test_out_of_order_a_resume_fills_the_gaps(front):
    def make(read=kinds.same, batch_size=2):
        options = {"num_workers": 2, "in_order": False, "transform": with_draw}
        return front.loader(kinds.Indexed(20, read), batch_size, **options)

    whole = sorted(front.take(make()))
    with Gate(2) as gate:
        loader = make(gate)
        seen = front.take(loader, 4)
        state = saved(loader)
        with pytest.raises(ValueError, match="batch_size"):
            make(batch_size=3).load_state_dict(state)
        (loader := make(gate)).load_state_dict(state)
        seen += front.take(loader, 2)
    (resumed := make()).load_state_dict(saved(loader))
    assert resumed.position == (0, 6)
    assert sorted(seen + front.take(resumed)) == whole
    assert resumed.position == (1, 0)


@pytest.mark.parametrize("kind", kinds.RESUMABLE_STREAMS)
@pytest.mark.parametrize("uneven", ["pad", "drop", "exact"])
def test_a_sharded_stream_resumes_on_its_own_rank_only(sync, kind, uneven):
    def make(rank=2, world_size=3):
        shard = al.Shard(rank, world_size, uneven)
        return sync.loader(kind(20), 2, shard=shard, transform=with_draw)

    whole = sync.take(make())
    sync.take(loader := make(), 2)
    (resumed := make()).load_state_dict(saved(loader))
    assert sync.take(resumed) == whole[2:]
    for other, differs in [(make(rank=0), "rank"), (make(world_size=4), "world_size")]:
        with pytest.raises(ValueError, match=differs):
            other.load_state_dict(saved(loader))


@pytest.mark.parametrize(
    ("other", "differs"),
    [
        ({"seed": 1}, "seed"),
        ({"shuffle": False}, "order|shuffle"),
        ({"dataset": range(21)}, "length"),
        ({"shuffle": False, "sampler": al.samplers.Random(20, replacement=True)}, "order|sampler"),
        ({"shuffle": False, "dataset": kinds.ResumableStream(20)}, "order|stream|length"),
    ],
)
def test_a_state_from_another_loader_is_refused_by_name(other, differs):
    options = {"dataset": range(20), "batch_size": 2, "shuffle": True}
    with pytest.raises(al.LoaderError, match=differs):
        al.DataLoader(**options | other).load_state_dict(saved(al.DataLoader(**options)))


def test_a_damaged_state_is_refused_and_changes_nothing(sync):
    loader = sync.loader(range(20), 2, shuffle=True)
    batches = iter(loader)
    next(batches)
    state = saved(loader)
    damaged = [None, [], json.dumps(state), {}, state | {"version": 2}]
    damaged += [state | {key: junk} for key in state for junk in ("1", -1, 2**70, 1.5, [[]])]
    damaged += [state | {"position": 21}, state | {"done": [[0, 2**62]]}]
    for bad in damaged:
        with pytest.raises(al.LoaderError, match="state"):
            loader.load_state_dict(bad)
    assert saved(loader) == state
    assert len(list(batches)) == 9


class Counting:
    """Goes on from wherever it stands, as a reader of a log does."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        while self.at < 20:
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_state_saved_before_the_first_batch_rewinds_a_stream():
    with al.DataLoader(Counting(), 2) as loader:
        state = loader.state_dict()
        assert next(iter(loader)).tolist() == [0, 1]
        loader.load_state_dict(state)
        assert [value for batch in loader for value in batch.tolist()] == list(range(20))
