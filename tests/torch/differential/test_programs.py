"""Random programs see no difference between our class and torch's."""

import pytest

from asyncloader.torch import DataLoader
from tests.torch.differential.programs import Program, random_program, seeds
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


@pytest.mark.parametrize(
    ("start_method", "dataset"), [("spawn", "batch_reader"), ("forkserver", "uneven_stream")]
)
def test_other_start_methods_give_torchs_results(start_method, dataset):
    """These start slowly, so one program for each has most features, and workers that persist."""
    program = Program(
        seed=len(dataset),
        dataset=dataset,
        fields=("permuted", "text", "grad_mode"),
        sample_draws=("gauss", "numpy", "torch"),
        bad_samples=(7,),
        tells_worker=True,
        tells_calls=True,
        worker_init="tag_dataset",
        start_method=start_method,
        options={"batch_size": 2, "num_workers": 2, "persistent_workers": True},
        trains=True,
        moves=(("set_grad", False), *2 * [("start", "a"), ("finish", "a")]),
    )
    seen = check(program, DataLoader)
    assert sum(entry[0] == "batch" for entry in seen if isinstance(entry, tuple)) > 4


@pytest.mark.parametrize("seed", seeds(24))
def test_a_resumed_run_equals_torchs_unbroken_one(seed):
    check_resume(resumable_program(seed), DataLoader, asynchronous=seed % 4 == 3)
