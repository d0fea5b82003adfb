"""The kernel that casts and normalises on the GPU. It matches NumPy bit for bit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from asyncloader._util.dtypes import Array, DType

_PLAIN = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
# The C type that carries it, then: exponent bits, mantissa bits, and the codes of the largest
# finite value, of an overflow and of NaN.
_SMALL = {
    "float16": ("unsigned short", "5, 10, 0x7bff, 0x7c00, 0x7e00"),
    "bfloat16": ("unsigned short", "8, 7, 0x7f7f, 0x7f80, 0x7fc0"),
    "float8_e5m2": ("unsigned char", "5, 2, 0x7b, 0x7c, 0x7e"),
    "float8_e4m3fn": ("unsigned char", "4, 3, 0x7e, 0x7f, 0x7f"),
}
_WIDEN = {"float16": "from_half(x)", "bfloat16": "__uint_as_float((unsigned)x << 16)"}

# It includes no header, so NVRTC alone compiles it.
NUMBER_FORMATS = """
__device__ inline unsigned round_even(unsigned bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

template <int E, int M, unsigned LARGEST, unsigned TOO_LARGE, unsigned NOT_A_NUMBER>
__device__ inline unsigned narrow(float value) {
    const int rebias = 128 - (1 << (E - 1));
    const unsigned bits = __float_as_uint(value), size = bits & 0x7fffffff;
    const int exponent = (int)(size >> 23) - rebias;
    unsigned code = 0;
    if (size > 0x7f800000) {
        code = NOT_A_NUMBER;
    } else if (exponent > 0 || rebias == 0) {
        code = round_even(size - ((unsigned)rebias << 23), 23 - M);
        if (code > LARGEST) code = TOO_LARGE;
    } else if (exponent >= -M) {
        code = round_even((size & 0x7fffff) | 0x800000, 24 - M - exponent);
    }
    return code | (bits >> 31 << (E + M));
}

__device__ inline float from_half(unsigned half) {
    const unsigned size = half & 0x7fff, sign = half >> 15 << 31;
    if (size < 0x400) return __uint_as_float(sign | __float_as_uint(size / 16777216.0f));
    return __uint_as_float(sign | ((size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23)));
}
"""
_SOURCE = """
extern "C" __global__ void convert(
    %(target)s* __restrict__ out, const %(source)s* __restrict__ in, const %(work)s* constants,
    unsigned long long count, unsigned long long inner, unsigned long long channels
) {
    const unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
        const %(source)s x = in[i];
        %(value)s
        out[i] = %(store)s;
    }
}
"""
_AFFINE = """const unsigned c = channels == 1 ? 0
            : count >> 32 ? i / inner %% channels
            : (unsigned)i / (unsigned)inner %% (unsigned)channels;
        const %(rounded)s y = ((%(work)s)%(load)s - constants[c]) * constants[channels + c];"""


@dataclass(frozen=True, eq=False)
class Conversion:
    """From `source` to `target`, through `(x - shift) * scale` if there are constants."""

    source: DType
    target: DType
    constants: Array | None = None  # the shifts, then the scales, in the working precision
    rounded: str = "float32"  # the type that holds the normalised value before the last cast
    inner: int = 1

    @classmethod
    def cast(cls, source: DType, target: DType) -> "Conversion | None":
        """None if only the host can do it."""
        # The kernel narrows through float32, so it would round a wider value twice.
        wide = source.itemsize > 2 and source != np.float32
        if not _has_both(source, target) or (wide and target.name in _SMALL):
            return None
        return cls(source, target)

    @classmethod
    def affine(
        cls, source: DType, result: DType, target: DType, shift: Array, scale: Array, inner: int
    ) -> "Conversion | None":
        """Normalised to `result`, then cast to `target`. None if only the host can do it."""
        if result.name in _PLAIN:
            last_cast = cls.cast(result, target)
        else:
            last_cast = cls.cast(shift.dtype, target) if result == target else None
        if last_cast is None or not _has_both(source, target):
            return None
        return cls(source, target, np.concatenate([shift, scale]), last_cast.source.name, inner)

    @property
    def channels(self) -> int:
        return 1 if self.constants is None else len(self.constants) // 2

    @cached_property
    def code(self) -> str:
        """The CUDA source."""
        return NUMBER_FORMATS + _SOURCE % self.parts()

    def parts(self) -> dict[str, str]:
        """The C types, and the code that turns `x` into what is stored at `out[i]`."""
        source, target = self.source.name, self.target.name
        parts = {
            "source": _PLAIN.get(source) or _SMALL[source][0],
            "target": _PLAIN.get(target) or _SMALL[target][0],
            "work": "float" if self.constants is None else _PLAIN[self.constants.dtype.name],
            "rounded": _PLAIN[self.rounded],
            "load": _WIDEN.get(source, "x"),
        }
        value = f"const auto y = {parts['load']};" if self.constants is None else _AFFINE % parts
        store = f"({parts['target']})y"
        if target in _SMALL:
            store = f"narrow<{_SMALL[target][1]}>((float)y)"
        return parts | {"value": value, "store": store}


def _has_both(source: DType, target: DType) -> bool:
    readable = source.isnative and (source.name in _PLAIN or source.name in _WIDEN)
    return readable and (target.name in _PLAIN or target.name in _SMALL)
