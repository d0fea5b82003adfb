import pytest


@pytest.fixture(scope="package", autouse=True)
def _one_thread_for_arithmetic():
    """The models are tiny, and idle OpenMP and BLAS threads spin on other tests' cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(before)
