"""Dtypes by any of their names, and casts that refuse to overflow."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from asyncloader._util.trees import is_container
from asyncloader.errors import CastError, OptionError

DType = np.dtype[Any]
Array = NDArray[Any]

_SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "fp4_e2m1": "float4_e2m1fn",
}
# Names that torch and NumPy read differently, and what torch means by them.
_TORCH_NAMES = {"float": "float32", "int": "int32", "cfloat": "complex64"}


def parse(value: Any) -> DType:
    """The numeric dtype that a NumPy, ml_dtypes, JAX or torch dtype, or its name, stands for."""
    spelled = value
    if type(value).__module__ == "torch":
        spelled = str(value)
    if isinstance(spelled, str):
        name = spelled.removeprefix("torch.")
        if name.lower() == "fp4_e3m0":
            raise OptionError(
                "dtype FP4_E3M0 has no counterpart in NumPy or ml_dtypes. "
                "The 4-bit float that they have is FP4_E2M1 (float4_e2m1fn)."
            )
        if name != spelled:
            name = _TORCH_NAMES.get(name, name)
        elif (bare := name.lower()) in ("float", "int"):
            raise OptionError(
                f'dtype "{bare}" means 32 bits in torch and 64 in NumPy. '
                f'Say "{bare}32" or "{bare}64".'
            )
        # Type codes such as "U2" and "u2" differ by case; longer names do not.
        spelled = _SHORT_NAMES.get(name.lower(), name.lower()) if len(name) > 3 else name
    try:
        dtype: DType = np.dtype(spelled)
    except (TypeError, ValueError, SyntaxError):
        raise OptionError(
            f"dtype {value!r} is unknown. Give a NumPy, ml_dtypes or torch dtype, "
            'or a name such as "float32", "bfloat16" or "int64".'
        ) from None
    if category(dtype) == "other":
        raise OptionError(f"dtype {value!r} is not a numeric type.")
    return native(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_extended(dtype: DType) -> bool:
    """Whether ml_dtypes, not NumPy, defines it."""
    return bool(dtype.type.__module__ == "ml_dtypes")


@functools.lru_cache(maxsize=256)
def category(dtype: DType) -> str:
    """One of "floating", "integer", "boolean", "complex" and "other"."""
    if is_extended(dtype):
        if "complex" in dtype.name:
            return "complex"
        return "floating" if "float" in dtype.name else "integer"
    kinds = {"f": "floating", "i": "integer", "u": "integer", "b": "boolean", "c": "complex"}
    return kinds.get(dtype.kind, "other")


@functools.lru_cache(maxsize=256)
def _limits(dtype: DType) -> tuple[float, float]:
    if category(dtype) == "integer":
        whole = ml_dtypes.iinfo(dtype)
        return int(whole.min), int(whole.max)
    real = ml_dtypes.finfo(dtype)
    return float(real.min), float(real.max)


@functools.lru_cache(maxsize=256)
def can_overflow(source: DType, target: DType) -> bool:
    """Whether a cast from or to an integer type needs its values checked."""
    kinds = {category(source), category(target)}
    if "integer" not in kinds or not kinds <= {"integer", "floating"}:
        return False
    if category(source) == "floating":
        return True
    (low, high), (floor, ceiling) = _limits(source), _limits(target)
    return low < floor or high > ceiling


def wide_integer(low: int, high: int) -> DType | None:
    """int64 or else uint64, if it holds this range. NumPy itself would round to float64."""
    for dtype in map(np.dtype, ("int64", "uint64")):
        floor, ceiling = _limits(dtype)
        if floor <= low and high <= ceiling:
            return dtype
    return None


def from_list(values: Any) -> Array:
    """`np.array`, except that integers which no dtype holds stay objects, and are never rounded."""
    array = np.array(values)
    if array.dtype == np.float64 and array.size and array.max() >= 2**63:
        exact = np.array(values, object)
        if all(isinstance(value, int | np.integer) for value in exact.flat):
            return exact.astype(wide_integer(int(exact.min()), int(exact.max())) or object)
    return array


def check_fits(values: Array, target: DType, name: str, advice: str) -> None:
    """Raise `CastError` if one of `values` lies outside the range of `target`."""
    if values.size == 0:
        return
    floor, ceiling = _limits(target)
    if is_extended(values.dtype):
        values = values.astype(np.float32)  # exact; their own min and max warn of a NaN
    for value in (values.min().item(), values.max().item()):
        if not floor - 1 < value < ceiling + 1:
            raise CastError(
                f"{name} holds {value}, which does not fit in {target} "
                f"({floor} to {ceiling}). {advice}"
            )


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor. Never imports torch."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def from_tensor(tensor: Any) -> Array:
    """A NumPy view of a dense CPU tensor, also for bfloat16 and float8."""
    try:
        array: Array = tensor.numpy(force=True)
    except TypeError:
        dtype = parse(tensor.dtype)
        integers = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        array = tensor.detach().view(integers).numpy().view(dtype)
    return array


def to_tensor(array: Array) -> Any:
    """A torch view of an array, also for bfloat16 and float8. torch must be imported."""
    torch = sys.modules["torch"]
    if torch.is_inference_mode_enabled():
        # An evaluation that shares our thread must not make batches that refuse a backward pass.
        with torch.inference_mode(False):
            return to_tensor(array)
    if not is_extended(array.dtype):
        return torch.from_numpy(array)
    integers = array.view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(integers).view(getattr(torch, array.dtype.name))


def is_host_tensor(tensor: Any) -> bool:
    """Whether a tensor is dense and in host memory, so that NumPy can view it."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False  # it wraps other tensors, as a MaskedTensor does
    dense = tensor.layout == torch.strided
    return bool(tensor.is_cpu and dense and not tensor.is_nested and not tensor.is_quantized)


def is_channels_last(array: Array) -> bool:
    """Whether a batch of images or videos has axis 1 innermost, as `torch.channels_last` does."""
    if array.ndim not in (4, 5) or array.flags.c_contiguous:
        return False
    strides = channels_last(array.strides)
    return strides[-1] == array.itemsize and list(strides) == sorted(strides, reverse=True)


def channels_last(per_axis: Sequence[int]) -> tuple[int, ...]:
    """A shape or its strides, with axis 1 moved to the end."""
    return per_axis[0], *per_axis[2:], per_axis[1]


def channels_first(tensor: Any) -> Any:
    """A tensor on the same memory, with the last axis moved to axis 1."""
    return tensor.movedim(-1, 1).detach()  # autograd restricts a view made under no_grad


def in_torch(dtype: DType) -> bool:
    """Whether torch, which must be imported, has this dtype with one value to an element."""
    wide = dtype.name.startswith(("float", "bfloat")) or not is_extended(dtype)
    return category(dtype) != "other" and wide and hasattr(sys.modules["torch"], dtype.name)


def is_jax(value: object) -> bool:
    """Whether it is a JAX array. Never imports JAX."""
    array = getattr(sys.modules.get("jax"), "Array", None)
    return array is not None and isinstance(value, array)


def holds_arrays(items: list[Any]) -> bool:
    """Whether a list in a batch holds fields, as `[images, labels]` does, and not plain values."""
    return any(
        (hasattr(kind, "__dlpack__") or issubclass(kind, list) or is_container(kind))
        for kind in set(map(type, items))
    )
