"""Wrapping device memory as CuPy, torch and JAX arrays, by a protocol that is safe for each."""

import sys
from typing import Any

import numpy as np

from asyncloader._placement.cuda.leases import handle_of
from asyncloader._util import dtypes
from asyncloader._util.dtypes import DType
from asyncloader._util.exceptions import require
from asyncloader._util.layout import Field
from asyncloader.errors import DeviceError, OptionError
from asyncloader.memory import Buffer
from asyncloader.memory._driver import Driver, cuda
from asyncloader.memory._torch import check_torch_sees

_DLPACK_MANAGED = 13


def check_sees(backend: str, device: int) -> None:
    """Raise `DeviceError` unless the framework can use this GPU."""
    if backend == "torch":
        check_torch_sees(device)
    elif backend == "jax":
        _jax_device(device)


def check_holds(backend: str, dtype: DType, name: str) -> None:
    """Raise `OptionError` unless the framework can hold this dtype on a GPU."""
    if not dtypes.is_extended(dtype):
        return
    if backend == "cupy" and not (dtype.name == "bfloat16" and cuda().has_bfloat16()):
        raise OptionError(
            f'{name} is {dtype}, which this CuPy does not have. Pass backend="torch" or "jax".'
        )
    if not dtype.name.startswith(("bfloat16", "float8")):
        raise OptionError(f"{name} is {dtype}, which a GPU packs. Choose 8 bits or more.")


def current_streams(driver: Driver, device: int) -> dict[int, object]:
    """This thread's streams in CuPy and in torch, since a batch may be passed between them."""
    streams = [driver.current_stream(device)]
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(device))
    return {handle_of(stream): stream for stream in streams}


def view_of(
    driver: Driver, backend: str, ptr: int, field: Field, owner: object, device: int
) -> Any:
    """A CuPy or torch array that keeps `owner` alive."""
    if backend == "cupy":
        return driver.view(ptr, field, owner, device)
    torch = sys.modules["torch"]
    dtype = getattr(torch, field.dtype.name)
    if not field.nbytes:
        return torch.empty(field.shape, dtype=dtype, device=f"cuda:{device}")
    view = driver.view(ptr, _dlpack_field(field), owner, device)
    if _is_managed(view):
        return torch.as_tensor(view, device=f"cuda:{device}").view(dtype)
    # The copy has ended, so there is no stream to order against.
    return torch.from_dlpack(view.__dlpack__(stream=-1)).view(dtype)


def torch_view(buffer: Buffer, offset: int, field: Field) -> Any:
    """A tensor on a `TorchMemory` buffer, which torch's allocator then tracks as its own."""
    torch, slab = sys.modules["torch"], buffer.owner
    # Slices of one tensor would share a version counter, and an in-place change to one field
    # would make autograd refuse another.
    tensor = torch.empty(0, dtype=getattr(torch, field.dtype.name), device=slab.device)
    start = (buffer.ptr - slab.data_ptr() + offset) // field.dtype.itemsize
    return tensor.set_(slab.untyped_storage(), start, field.shape)


def copied_to_jax(driver: Driver, ptr: int, field: Field, device: int) -> Any:
    """A finished copy in XLA's own memory.

    JAX on a GPU lets go of an imported buffer without waiting for the kernels that read it, and
    cannot donate one.
    """
    jax = sys.modules["jax"]
    if not field.nbytes:
        return jax.device_put(np.empty(field.shape, field.dtype), _jax_device(device))
    ours = driver.view(ptr, _dlpack_field(field), None, device)
    view = jax.numpy.asarray(ours) if _is_managed(ours) else jax.dlpack.from_dlpack(ours)
    extended = dtypes.is_extended(field.dtype)
    array = jax.lax.bitcast_convert_type(view, field.dtype) if extended else jax.numpy.copy(view)
    return array.block_until_ready()


def _is_managed(view: Any) -> bool:
    """torch and JAX refuse managed memory by DLPack, but take it by the CUDA array interface."""
    return bool(view.__dlpack_device__()[0] == _DLPACK_MANAGED)


def _dlpack_field(field: Field) -> Field:
    """DLPack cannot name all of ml_dtypes' types, so they are passed as integers."""
    if dtypes.is_extended(field.dtype):
        return Field(field.shape, f"i{field.dtype.itemsize}")
    return field


def _jax_device(device: int) -> Any:
    jax = require("jax", purpose='backend="jax"', install="jax")
    try:
        return next(d for d in jax.local_devices(backend="gpu") if d.local_hardware_id == device)
    except (RuntimeError, StopIteration) as error:
        raise DeviceError(
            f"JAX cannot use cuda:{device}. Run: pip install 'jax[cuda13]' (or 'jax[cuda12]'), "
            'or pass backend="cupy".'
        ) from error
