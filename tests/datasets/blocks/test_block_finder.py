"""The table that finds a row's block."""

import numpy as np
import pytest

from asyncloader.datasets._blocks._finder import BlockFinder

SIZES = {
    "one row": [1],
    "equal": [1024] * 9,
    "equal but for a short last": [1000, 1000, 3],
    "equal but for a long last": [1000, 1000, 2500],
    "equal but for an empty last": [7, 7, 0],
    "a short one among them": [1000, 1000, 3, 1000],
    "empty ones": [0, 0, 500, 0, 0, 77, 1, 0],
    "many in one cell": [50_000, *[1] * 40, 50_000],
    "too many for a table": [3, 2] * 2500,
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("count", [0, 10, 300_000])
def test_each_row_is_found_in_its_block(sizes, count):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = np.random.default_rng(0).permutation(count) % len(owners)
    np.testing.assert_array_equal(BlockFinder(np.cumsum(sizes))(rows), owners[rows])


def test_the_largest_row_numbers_do_not_overflow():
    ends = np.array([5, 2**62, 2**63 - 1])
    rows = np.tile([4, 5, 2**62 - 1, 2**62, 2**63 - 2], 100)
    assert BlockFinder(ends)(rows).tolist() == [0, 1, 1, 2, 2] * 100
