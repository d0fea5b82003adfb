import collections
import dataclasses
import types
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytest
import torch

import asyncloader as al
from asyncloader._util import trees
from tests.placement.support import collate, identity, same


class Point(NamedTuple):
    x: object
    y: object


class Checked(collections.namedtuple("Checked", "x y")):
    def __new__(cls, x, y):
        return super().__new__(cls, int(x), int(y))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object

    def __post_init__(self):
        assert isinstance(self.x, int)


class Frozen(Mapping):
    def __init__(self, entries):
        self._entries = dict(entries)

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class ByKeyword(Frozen):
    def __init__(self, x, y=None):
        super().__init__({"x": x, "y": y})


class Attributes(dict):
    def __init__(self, *args, **entries):
        super().__init__(*args, **entries)
        self.__dict__ = self


class IntDict(collections.defaultdict):
    def __init__(self):
        super().__init__(int)


def tally(entries):
    made = IntDict()
    made.update(entries)
    return made


MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.Counter,
    collections.ChainMap,
    collections.UserDict,
    types.MappingProxyType,
    lambda entries: collections.defaultdict(list, entries),
    lambda entries: ByKeyword(**entries),
    Frozen,
    Attributes,
    tally,
]
ROUTES = [{}, {"batch_transform": identity}, {"dtype": "int64"}]


@pytest.mark.parametrize("options", ROUTES)
@pytest.mark.parametrize("make", MAPPINGS)
def test_a_mapping_keeps_its_type(make, options):
    samples = [make({"x": i, "y": -i}) for i in range(3)]
    batch = collate(samples, **options)
    assert type(batch) is type(samples[0])
    assert list(batch) == ["x", "y"]
    assert same(batch["x"], [0, 1, 2], "int64") and same(batch["y"], [0, -1, -2], "int64")
    assert getattr(batch, "x", batch["x"]) is batch["x"]
    assert getattr(batch, "default_factory", 0) is getattr(samples[0], "default_factory", 0)
    assert dict(samples[0]) == {"x": 0, "y": 0}


@pytest.mark.parametrize("options", ROUTES)
@pytest.mark.parametrize("kind", [Point, Checked, Record])
def test_a_record_keeps_its_type_without_its_checks_of_one_sample(kind, options):
    batch = collate([kind(i, -i) for i in range(3)], **options)
    assert type(batch) is kind
    assert same(batch.x, [0, 1, 2], "int64") and same(batch.y, [0, -1, -2], "int64")


@pytest.mark.parametrize("size", [1, 2])
def test_a_tuple_type_that_cannot_hold_arrays_becomes_a_tuple(size):
    _, shapes = collate([(torch.ones(3, 4), torch.Size([3, 4]))] * size)
    assert type(shapes) is tuple
    assert [part.tolist() for part in shapes] == [[3] * size, [4] * size]


def test_a_mapping_that_cannot_be_built_from_its_entries_becomes_a_dict():
    class Row(Frozen):
        def __init__(self, line):
            super().__init__({"x": int(line.strip())})

    batch = collate([Row("1"), Row("2")])
    assert type(batch) is dict and batch["x"].tolist() == [1, 2]


def test_keys_may_come_in_any_order():
    batch = collate([{"a": 1, "b": 2}, {"b": 20, "a": 10}, Frozen({"b": 200, "a": 100})])
    assert batch["a"].tolist() == [1, 10, 100] and batch["b"].tolist() == [2, 20, 200]


def test_branches_nest_and_may_be_empty():
    batch = collate([{"p": Point(i, (Record(i, "t"), (), {}))} for i in range(2)])
    record, *empty = batch["p"].y
    assert record.x.tolist() == [0, 1] and record.y == ["t", "t"] and empty == [(), {}]


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"batch_transform": identity}])
def test_what_collate_fn_returns_keeps_its_other_attributes(options):
    class Encoding(collections.UserDict):
        def __init__(self, entries, words):
            super().__init__(entries)
            self.words = words

    @dataclasses.dataclass
    class Batch:
        text: Encoding

        def __post_init__(self):
            self.count = len(self.text["ids"])

    made = []

    def gather(samples):
        made.append(Batch(Encoding({"ids": np.array(samples)}, ["a", "b"])))
        return made[0]

    batch = collate([4, 5], collate_fn=gather, **options)
    assert (batch.count, batch.text.words, batch.text["ids"].tolist()) == (2, ["a", "b"], [4, 5])
    assert made[0].text["ids"].flags.owndata


def nested(depth):
    value = 1
    for _ in range(depth):
        value = (value,)
    return value


@pytest.mark.parametrize("options", [{}, {"collate_fn": lambda samples: samples[0]}])
def test_nesting_has_a_limit(options):
    assert len(collate([nested(trees.MAX_DEPTH)], **options)) == 1
    circular = {}
    circular["a"] = circular["b"] = circular
    for sample in (nested(trees.MAX_DEPTH + 1), nested(900), circular):
        with pytest.raises(al.LoaderError, match="nested more than 32 levels"):
            collate([sample], **options)


@pytest.mark.parametrize(
    ("selector", "leaves"),
    [
        (0, [0, 1]),
        (-1, [3]),
        ("in", [0, 1]),
        ("in/y", [1]),
        ("in/0", [0]),
        (("in", "x"), [0]),
        ("a/b", [2]),
        ("7", [3]),
    ],
)
def test_a_field_is_selected_by_key_position_or_path(selector, leaves):
    _, structure = trees.flatten({"in": Point(1, 2), "a/b": 3, "7": 4})
    assert trees.select(structure, selector, "field") == leaves


def test_a_field_name_stays_text():
    assert trees.field_name(("a\x1b[2J", 0)) == r'field "a\x1b[2J/0"'
