"""What each framework can hold, and host arrays as its own."""

import functools
from collections.abc import Callable
from typing import Any

from asyncloader import _dtypes
from asyncloader._dtypes import Array, DType
from asyncloader._errors import OptionError, require


def held_as(backend: str, dtype: DType, name: str) -> DType:
    """The dtype in which `backend` holds such values."""
    if backend == "jax":
        jax = require("jax", purpose='backend="jax"', install="jax")
        canonical: DType = jax.dtypes.canonicalize_dtype(dtype)
        return canonical
    if backend == "torch":
        require("torch", purpose='backend="torch"', install="torch")
        if not _dtypes.in_torch(dtype):
            raise OptionError(f'{name} is {dtype}, which backend="torch" does not have.')
    return dtype


def on_host(backend: str) -> Callable[[Array], Any] | None:
    """The function that makes a host array the backend's, without a copy. None for NumPy."""
    if backend == "torch":
        return _dtypes.to_tensor
    if backend == "jax":
        jax = require("jax", purpose='backend="jax"', install="jax")
        return functools.partial(_to_jax, jax, jax.local_devices(backend="cpu")[0])
    return None


def _to_jax(jax: Any, cpu: Any, array: Array) -> Any:
    # JAX aliases an aligned array and keeps a reference to it, which holds the slab's lease.
    # Naming the device here, not to device_put, leaves the array free to move under jit.
    with jax.default_device(cpu):
        return jax.device_put(array).block_until_ready()
