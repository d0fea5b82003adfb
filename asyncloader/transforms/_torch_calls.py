"""Settings for the torch calls of one thread: their random generator and their number of cores."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from asyncloader._util.rng import TRANSFORM, RngScope, current_scope

_TAKE_A_GENERATOR = frozenset(
    getattr(owner, name)
    for owner, names in {
        torch: "rand randn randint randperm randint_like normal bernoulli binomial multinomial "
        "poisson _sample_dirichlet _standard_gamma",
        torch.Tensor: "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ "
        "multinomial normal_ random_ uniform_",
    }.items()
    for name in names.split()
)
# These take a generator only in recent releases of torch, so an empty tensor is filled instead.
_FILLS: dict[Any, str] = {torch.rand_like: "uniform_", torch.randn_like: "normal_"}

# OpenMP keeps this count for each thread. torch.set_num_threads would also change it for every
# thread that starts later, the model's among them.
_set_openmp_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


class _OwnGenerator(torch.overrides.TorchFunctionMode):
    def __init__(self, seed: int, global_draws: set[str] | None) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._global_draws = global_draws

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FILLS and kwargs.get("generator") is None:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            empty = torch.empty_like(*args, **options)
            getattr(empty.detach(), _FILLS[func])(generator=self._generator)
            return empty
        if func in _TAKE_A_GENERATOR:
            if not any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
                kwargs = kwargs | {"generator": self._generator}
        elif self._global_draws is not None:
            before = torch.get_rng_state()
            result = func(*args, **kwargs)
            if not before.equal(torch.get_rng_state()):
                self._global_draws.add(getattr(func, "__name__", repr(func)))
            return result
        return func(*args, **kwargs)


@contextlib.contextmanager
def seeded(seed: int, global_draws: set[str] | None) -> Iterator[None]:
    """Make this thread's draws from torch and from `al.rng()` depend on `seed` alone.

    `global_draws` collects the names of the functions during which torch's global generator moved.
    """
    token = current_scope.set(RngScope(seed, 0, (TRANSFORM, 0), 0))
    try:
        with _OwnGenerator(seed, global_draws):
            yield
    finally:
        current_scope.reset(token)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch's arithmetic on this thread, as it is in a worker process.

    The loader's threads already fill the cores, and a sum rounds differently when it is split.
    """
    before = torch.get_num_threads()  # a thread's first call sets the count, so it must come first
    if before == 1 or _set_openmp_threads is None:
        yield
        return
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(before)
