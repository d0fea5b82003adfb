import numpy as np
import pytest
import torch

from asyncloader._util.layout import Field
from asyncloader.datasets import ArrayDataset, Dataset, Subset
from asyncloader.datasets._readers import is_indexed, readers_of
from asyncloader.errors import DataError, OptionTypeError
from tests.datasets.support import AsyncSquares, Squares, read, read_all


def readers(dataset):
    names = ("read_into", "get_batch", "get_items", "get_item")
    return [name for name in names if getattr(readers_of(dataset), name)]


class Everything:
    schema = {"x": np.empty((), "int64")}  # noqa: RUF012

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": index}

    def __getitems__(self, indices):
        return [{"x": index} for index in indices]

    def get_batch(self, indices):
        return {"x": indices.copy()}

    def read_into(self, indices, out):
        out["x"][:] = indices


def test_every_reader_of_a_users_class_is_found():
    dataset = Everything()
    reading = readers_of(dataset)
    assert readers(dataset) == ["read_into", "get_batch", "get_items", "get_item"]
    assert reading.schema == {"x": Field((), "int64")}
    assert reading.unsafe == (dataset,)
    assert not reading.in_memory
    assert read(dataset, [3, 1]) == [{"x": 3}, {"x": 1}]


def test_thread_safe_is_believed():
    dataset = Everything()
    dataset.thread_safe = True
    assert readers_of(dataset).unsafe == ()


def test_read_into_without_a_schema_is_not_used():
    dataset = Everything()
    dataset.schema = None
    assert readers(dataset) == ["get_batch", "get_items", "get_item"]


def test_a_bad_schema_names_its_field():
    dataset = Everything()
    dataset.schema = {"x": "int64"}
    with pytest.raises(OptionTypeError, match='field "x" needs the shape'):
        readers_of(dataset)


def test_mixed_readers_keep_the_colour_of_the_preferred_one():
    class Mixed(Squares):
        async def get_batch(self, indices):
            return indices * indices

    assert readers(Mixed()) == ["get_batch"]
    assert readers_of(Mixed()).is_async
    assert read(Mixed(), [3]) == [9]


def test_the_slicing_wrapper_is_bypassed():
    assert readers_of(Squares()).get_item.__func__ is Squares.__getitem__.__wrapped__
    assert readers_of(AsyncSquares()).is_async


def test_an_override_outdates_inherited_fast_paths():
    class Negated(Everything):
        def __getitem__(self, index):
            return {"x": -index}

    assert read(Negated(), [2]) == [{"x": -2}]


def test_a_subclass_that_adds_a_fast_path_keeps_the_slow_one():
    class Faster(Squares):
        def get_batch(self, indices):
            return indices * indices

    assert readers(Faster()) == ["get_batch", "get_item"]


def test_a_forwarding_wrapper_is_not_bypassed():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return "wrapped"

    safe = Everything()
    safe.thread_safe = True
    for inner in (safe, ArrayDataset(np.arange(4))):
        wrapper = Wrapper(inner)
        assert read(wrapper, [0]) == ["wrapped"]
        assert readers_of(wrapper).unsafe == (wrapper,)


class Negating:
    def __getitem__(self, index):
        return (-super().__getitem__(index)[0],)


class ByMixin(Negating, ArrayDataset):
    pass


class ByItem(ArrayDataset):
    def __getitem__(self, index):
        return (-super().__getitem__(index)[0],)


class ByBatch(ArrayDataset):
    def get_batch(self, indices):
        return (-super().get_batch(indices)[0],)


class ByFill(ArrayDataset):
    def read_into(self, indices, out):
        super().read_into(indices, out)
        np.negative(out[0], out=out[0])


@pytest.mark.parametrize("kind", [ByItem, ByMixin, ByBatch, ByFill])
def test_an_override_of_a_builtin_is_used_and_is_not_thread_safe(kind):
    dataset = kind(np.arange(4))
    assert read_all(dataset) == [(0,), (-1,), (-2,), (-3,)]
    assert read_all(dataset[2:] + dataset[:1]) == [(-2,), (-3,), (0,)]
    assert readers_of(dataset).unsafe == (dataset,)
    assert not readers_of(dataset).in_memory
    dataset.thread_safe = True
    assert readers_of(dataset).unsafe == ()


def test_a_subclass_that_overrides_nothing_keeps_the_fast_path():
    class Named(ArrayDataset):
        pass

    assert readers_of(Named(np.arange(3))).in_memory


def test_a_builtin_that_claims_more_than_it_holds_is_refused():
    class Longer(ArrayDataset):
        def __len__(self):
            return 9

    with pytest.raises(DataError, match="as 9 but holds 3"):
        readers_of(Longer(np.arange(3)))


def test_arrays_and_tensors_are_read_in_memory(tmp_path):
    array = np.arange(6).reshape(3, 2)
    np.save(tmp_path / "a.npy", array)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    cases = [
        (array, True),
        (torch.tensor(array), True),
        (mapped, False),
        (np.asarray(mapped), False),
    ]
    for dataset, in_memory in cases:
        reading = readers_of(dataset)
        assert reading.read_into
        assert (reading.in_memory, reading.unsafe) == (in_memory, ())
        assert reading.tensors == torch.is_tensor(dataset)
        assert read(dataset, [2, 0]) == [[4, 5], [0, 1]]


def test_array_subclasses_are_read_by_item():
    assert readers(np.ma.masked_array([1, 2], [0, 1])) == ["get_item"]
    assert readers(torch.eye(2).to_sparse()) == ["get_item"]


@pytest.mark.parametrize("dataset", [[1, 2], (1, 2), range(1, 3)])
def test_plain_sequences_are_thread_safe(dataset):
    assert readers_of(dataset).unsafe == ()
    assert read_all(dataset) == [1, 2]


def test_torch_views_share_the_turn_of_what_lies_beneath():
    first, second, data = Squares(), Squares(), torch.utils.data
    joined = data.ConcatDataset([data.Subset(first, [1]), data.Subset(first, [2]), second, [7]])
    assert readers_of(joined).unsafe == (first, second)
    assert read(data.Subset(AsyncSquares(), [3]), [0]) == [9]


def test_placeholders_of_base_classes_are_no_readers():
    class Stream(Dataset):
        def __len__(self):
            return 1

    class Batched(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def get_batch(self, indices):
            return indices + 1

    assert not is_indexed(Stream())
    assert readers(Batched()) == ["get_batch"]


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        ({"x": [1, 2]}, r"ArrayDataset\(\*\*columns\)"),
        ("train.npy", "NpyDataset"),
        (np.array(3), "single value"),
        (object(), "__len__"),
    ],
)
def test_lookalikes_are_refused_with_advice(dataset, advice):
    with pytest.raises(OptionTypeError, match=advice):
        Subset(dataset, [0])


def test_a_data_frame_is_refused_and_a_series_is_read_by_position():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [1, 2], "name": ["a", "b"]}, index=[1, 0])
    with pytest.raises(OptionTypeError, match="by column"):
        readers_of(frame)
    assert read_all(frame["x"]) == [1, 2]
    assert read_all(ArrayDataset(**frame)) == [{"x": 1, "name": "a"}, {"x": 2, "name": "b"}]
