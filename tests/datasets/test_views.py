import asyncio
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncloader.datasets import ArrayDataset, Concat, Dataset, Enumerate, NpyDataset, Subset
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import CollateError, LoaderError, SampleIndexError
from tests.datasets.support import AsyncSquares, Squares, read, read_all


class Batched(Dataset):
    def __len__(self):
        return 10

    def get_batch(self, indices):
        return indices * indices


class AsyncBatched(Batched):
    async def get_batch(self, indices):
        return indices * indices


class Listed:
    def __len__(self):
        return 10

    def __getitems__(self, indices):
        return [index * index for index in indices]


SQUARES = [index * index for index in range(10)]
LEAVES = [
    Squares(),
    AsyncSquares(),
    Batched(),
    AsyncBatched(),
    Listed(),
    SQUARES,
    np.array(SQUARES),
]


def negate(value):
    return -value


async def negate_later(value):
    return -value


@st.composite
def views(draw, depth=3):
    """A dataset, and the list of what it should hold."""
    step = (
        draw(st.sampled_from(["leaf", "slice", "pick", "join", "join", "map"])) if depth else "leaf"
    )
    if step == "leaf":
        return draw(st.sampled_from(LEAVES)), SQUARES
    dataset, values = draw(views(depth - 1))
    if step == "slice" or not values:
        part = draw(st.slices(len(values)))
        return Subset(dataset, part), values[part]
    if step == "pick":
        picks = draw(st.lists(st.integers(-len(values), len(values) - 1), max_size=8))
        return Subset(dataset, picks), [values[pick] for pick in picks]
    if step == "join":
        other, more = draw(views(depth - 1))
        return Concat([dataset, other]), values + more
    function = draw(st.sampled_from([negate, negate_later]))
    return Concat([dataset]).map(function), [-value for value in values]


@given(views(), st.data())
def test_views_of_any_kind_of_dataset_act_like_lists(view, data):
    dataset, values = view
    assert len(dataset) == len(values)
    if values:
        indices = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=8))
        assert read(dataset, indices) == [values[index] for index in indices]
        numbered = pickle.loads(pickle.dumps(Enumerate(dataset)))
        assert read(numbered, indices) == [(index, values[index]) for index in indices]


def test_views_keep_the_fast_path():
    base = ArrayDataset(x=np.arange(6))
    view = Enumerate(base[::-2] + Subset(base, [0]))
    assert readers_of(view).in_memory
    assert read(view, [3, 0]) == [(3, {"x": 0}), (0, {"x": 5})]


def test_views_keep_the_file_and_the_unsafe_object(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    user = Squares()
    reading = readers_of(Enumerate((user + NpyDataset(tmp_path / "a.npy") + user)[9:]))
    assert [reading.locate(0), reading.locate(1)] == [None, str(tmp_path / "a.npy")]
    assert reading.unsafe == (user,)


def test_a_slice_of_a_huge_dataset_is_a_range():
    part = Squares(10**15)[5::2][1:]
    assert part.dataset.indices == range(5, 10**15, 2)
    assert part[0] == 49


async def test_an_async_dataset_slices_without_await():
    assert await AsyncSquares()[2:][1] == 9
    assert await AsyncBatched()[3] == 9


def test_a_batched_dataset_gains_indexing():
    assert list(Batched()) == SQUARES


def test_an_override_can_call_the_indexing_that_it_inherits():
    class Shifted(Batched):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    assert read(Shifted(), [3]) == [10]


def test_a_mask_selects():
    assert read_all(Subset([1, 2, 3], np.array([True, False, True]))) == [1, 3]


def test_a_subset_keeps_its_own_indices():
    indices = np.array([1, 2])
    subset = Subset(SQUARES, indices)
    indices[:] = 0
    assert read_all(subset) == [1, 4]


@pytest.mark.parametrize("indices", [[10], [-11], range(11), range(10, 0, -1), [True]])
def test_a_subset_out_of_range_is_refused_at_once(indices):
    with pytest.raises(SampleIndexError, match="10 samples"):
        Subset(Squares(), indices)


def test_unlike_parts_are_left_to_the_collate_step():
    joined = Concat([np.arange(2), np.array([0.5])])
    assert readers_of(joined).read_into is None
    assert read_all(joined) == [0, 1, 0.5]


def test_batches_of_unlike_shapes_name_both():
    with pytest.raises(CollateError, match=r"\(\) in one dataset but \(2,\)"):
        Concat([Batched(), np.ones((1, 2))]).get_batch([0, 10])


def test_a_list_can_be_added_on_either_side():
    assert read_all([7] + Squares(2) + [8]) == [7, 0, 1, 8]  # noqa: RUF005


def test_a_mapped_function_is_unsafe_unless_it_says_otherwise():
    def function(sample):
        return sample

    dataset = ArrayDataset(np.arange(3)).map(function)
    assert readers_of(dataset).unsafe == (function,)
    function.thread_safe = True
    assert readers_of(dataset).unsafe == ()


async def test_the_plain_half_of_an_async_map_stays_off_the_loop():
    class Where(Squares):
        def __getitem__(self, index):
            return threading.get_ident()

    assert await AsyncSquares().map(lambda _: threading.get_ident())[0] != threading.get_ident()
    assert -await Where().map(negate_later)[0] != threading.get_ident()


async def test_stop_iteration_in_a_mapped_function_does_not_hang():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(AsyncSquares().map(lambda _: next(iter(())))[0], 10)


def test_filter_gives_a_subset():
    assert Squares().filter(lambda sample: sample % 2).indices.tolist() == [1, 3, 5, 7, 9]
    assert len(Squares().filter(lambda _: False)) == 0
    assert len(Squares(0).filter(bool)) == 0


async def test_an_async_filter_is_awaited():
    assert (await AsyncSquares(99).filter(lambda sample: sample < 5)).indices.tolist() == [0, 1, 2]
    assert (await Squares(3).filter(negate_later)).indices.tolist() == [1, 2]


def test_an_error_in_a_filter_names_the_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        Squares().filter(lambda sample: 1 / (sample - 9))
    assert caught.value.__notes__ == ["In filter, at sample 3."]


@given(st.integers(0, 300), st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 9))
def test_a_split_deals_each_sample_once(length, weights, seed):
    fractions = [weight / sum(weights) for weight in weights]
    parts = Squares(length).split(fractions, seed=seed)
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(length))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * length) < 1


def test_a_split_depends_on_the_seed_and_never_changes():
    def held_out(seed):
        return Squares(20).split([16, 4], seed=seed)[1].indices.tolist()

    assert held_out(0) == [11, 14, 15, 19]
    assert held_out(1) != held_out(0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Squares().split([5, 4]), "add up to 9"),
        (lambda: Squares().split([0.5, 0.4]), "add up to 0.9"),
        (lambda: Squares().split([11, -1]), "0 or more"),
        (lambda: Squares().split([float("nan")]), "0 or more"),
        (lambda: Squares().split(0.8), "list of counts"),
        (lambda: Squares().map(3), "needs a function"),
        (lambda: Subset(Squares(), 3), r"range\(n\)"),
        (lambda: Concat([]), "at least one"),
        (lambda: Concat(Squares()), "list of datasets"),
        (lambda: Squares()[:].get_batch([0]), "sample by sample"),
    ],
)
def test_bad_arguments_are_explained(call, words):
    with pytest.raises(LoaderError, match=words):
        call()


def test_a_long_sum_looks_at_each_dataset_once():
    class Counted(Dataset):
        lengths = 0

        def __len__(self):
            Counted.lengths += 1
            return 2

        def __getitem__(self, index):
            return index

    total = Counted()
    for _ in range(199):
        total += Counted()
    assert Counted.lengths == 200
    assert (len(total), len(total.datasets), total[399]) == (400, 200, 1)
    assert [(total[:3] + total)[i] for i in range(6)] == [0, 1, 0, 0, 1, 0]
