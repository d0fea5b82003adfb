import pytest

import asyncloader as al
from asyncloader.collate import Pad

SAMPLES = [
    {"prompt": [1, 2, 3], "answer": [4], "id": 0},
    {"prompt": [5], "answer": [6, 7], "id": 1},
]


@pytest.mark.parametrize("through_loader", [False, True])
def test_each_field_has_its_own_side_lengths_and_mask(through_loader):
    pad = Pad(
        {"answer": -1}, side={"prompt": "left"}, mask={"prompt": True}, lengths={"answer": True}
    )
    (batch,) = al.DataLoader(SAMPLES, 2, collate_fn=pad) if through_loader else [pad(SAMPLES)]
    assert [part.tolist() for part in batch["prompt"]] == [
        [[1, 2, 3], [0, 0, 5]],
        [[True, True, True], [False, False, True]],
    ]
    assert [part.tolist() for part in batch["answer"]] == [[[4, -1], [6, 7]], [1, 2]]
    assert batch["id"].tolist() == [0, 1]


def test_a_field_that_is_not_named_stays_an_array():
    batch = Pad(side="left", mask={"prompt": True})(SAMPLES)
    assert batch["answer"].tolist() == [[0, 4], [6, 7]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"side": {"prompt": "up"}}, "side must be"),
        ({"mask": {"prompt": "yes"}}, "mask must be"),
        ({"lengths": {"promt": True}}, r"Pad\(lengths=\) names .*'promt'"),
        ({"mask": {"id": True}, "fields": ["prompt", "answer"]}, "fields= leaves out"),
    ],
)
def test_a_wrong_field_or_value_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Pad(**options)(SAMPLES)
