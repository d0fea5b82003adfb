"""Random programs see no difference between our class and torch's."""

import pytest

from asyncloader.torch import DataLoader
from tests.torch.differential.programs import random_program, seeds
from tests.torch.differential.resuming import check_resume, resumable_program
from tests.torch.differential.running import check

# Torch's iterator fails in `__del__` if it refused `prefetch_factor=0`.
pytestmark = pytest.mark.filterwarnings(
    "ignore:(?s).*_MultiProcessingDataLoaderIter.__del__:pytest.PytestUnraisableExceptionWarning"
)


@pytest.mark.parametrize("seed", seeds(40))
def test_for_gives_torchs_results(seed):
    check(random_program(seed), DataLoader)


@pytest.mark.parametrize("seed", seeds(12))
def test_async_for_gives_torchs_results(seed):
    check(random_program(1_000_000 + seed), DataLoader, asynchronous=True)


@pytest.mark.parametrize(("start_method", "seed"), [("spawn", 1), ("forkserver", 2)])
def test_other_start_methods_give_torchs_results(start_method, seed):
    seen = check(random_program(seed, start_method, doubtful=False), DataLoader)
    assert sum(entry[0] == "batch" for entry in seen if isinstance(entry, tuple)) > 2


@pytest.mark.parametrize("seed", seeds(24))
def test_a_resumed_run_equals_torchs_unbroken_one(seed):
    check_resume(resumable_program(seed), DataLoader, asynchronous=seed % 4 == 3)
