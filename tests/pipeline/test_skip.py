import pytest

import asyncloader as al


def invert(number):
    return 12 // (number % 4)


async def invert_async(number):
    return invert(number)


@pytest.mark.parametrize("function", [invert, invert_async])
async def test_a_failing_item_is_logged_and_dropped(function, caplog):
    async with al.Pipeline(range(6)).map(function, concurrency=3, on_error=al.Skip()) as items:
        assert [item async for item in items.batch(2)][1].tolist() == [4, 12]
    assert [message.split(":")[0] for message in caplog.messages] == [
        f"Skipped item {number} of the pipeline's source" for number in (0, 4)
    ]


@pytest.mark.parametrize("function", [invert, invert_async])
def test_one_more_than_the_limit_raises_at_its_place(function):
    seen = []
    with (
        al.Pipeline(range(100)).map(function, concurrency=8, on_error=al.Skip(2)) as items,
        pytest.raises(ZeroDivisionError) as caught,
    ):
        for item in items:
            seen.append(item)
    assert seen == [12, 6, 4] * 2
    assert "at item 8" in "".join(caught.value.__notes__)


def test_replacing_is_refused():
    with pytest.raises(ValueError, match="Leave out replace=True"):
        al.Pipeline([]).map(invert, on_error=al.Skip(replace=True))
