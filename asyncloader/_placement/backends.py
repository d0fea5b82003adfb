"""Which dtypes each framework supports, and how to wrap a host array for it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncloader._util import dtypes
from asyncloader._util.dtypes import Array, DType
from asyncloader._util.exceptions import require
from asyncloader.errors import OptionError


def held_as(backend: str, dtype: DType, name: str) -> DType:
    """The dtype in which `backend` holds such values."""
    if backend == "jax":
        jax = require("jax", purpose='backend="jax"', install="jax")
        try:
            canonical: DType = jax.dtypes.canonicalize_dtype(dtype)
            _try_in_jax(canonical)
        except (TypeError, RuntimeError):
            raise OptionError(f'{name} is {dtype}, which backend="jax" does not have.') from None
        return canonical
    if backend == "torch":
        require("torch", purpose='backend="torch"', install="torch")
        if not dtypes.in_torch(dtype):
            raise OptionError(f'{name} is {dtype}, which backend="torch" does not have.')
    return dtype


@functools.cache
def _try_in_jax(dtype: DType) -> None:
    """JAX lists dtypes that its runtime refuses, so the only test is to try one."""
    if dtypes.is_extended(dtype) or dtype.type in (np.longdouble, np.clongdouble):
        jax = sys.modules["jax"]
        _to_jax(jax, jax.local_devices(backend="cpu")[0], np.zeros(1, dtype))


def jax_x64_enabled() -> bool:
    config = getattr(sys.modules.get("jax"), "config", None)
    return config is not None and bool(config.jax_enable_x64)


def on_host(backend: str) -> Callable[[Array], Any] | None:
    """The function that wraps a host array for the backend, without a copy. None for NumPy."""
    if backend == "torch":
        return dtypes.to_tensor
    if backend == "jax":
        jax = require("jax", purpose='backend="jax"', install="jax")
        return functools.partial(_to_jax, jax, jax.local_devices(backend="cpu")[0])
    return None


def _to_jax(jax: Any, cpu: Any, array: Array) -> Any:
    # JAX aliases an aligned array and keeps a reference to it, which holds the slab's lease.
    # Naming the device here, not to device_put, leaves the array free to move under jit.
    with jax.default_device(cpu):
        return jax.device_put(array).block_until_ready()
