"""The real CUDA source of a kernel, compiled for the CPU."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

# A grid of 2 blocks of 3 threads, run one after another, so that every thread strides.
_SHIMS = """
#define __device__
#define __global__
struct Dim { unsigned x; };
static const Dim gridDim{2}, blockDim{3};
static thread_local Dim blockIdx, threadIdx;
static unsigned __float_as_uint(float f) { return __builtin_bit_cast(unsigned, f); }
static float __uint_as_float(unsigned u) { return __builtin_bit_cast(float, u); }
template <class... A> static void launch(void (*kernel)(A...), const unsigned long long* words) {
    struct Call { Call(void (*kernel)(A...), A... arguments) { kernel(arguments...); } };
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
            const unsigned long long* word = words;
            Call{kernel, __builtin_bit_cast(A, *word++)...};  // braces evaluate in order
        }
}
"""
_LAUNCHER = 'extern "C" void run{0}(const unsigned long long* w) {{ launch(k{0}::convert{0}, w); }}'


def joined(codes):
    """Many kernels as one source, since starting a compiler costs more than a kernel does."""
    return "".join(
        f"#define convert convert{number}\nnamespace k{number} {{{code}}}\n#undef convert\n"
        for number, code in enumerate(codes)
    )


def build(codes):
    """For each source, a function of the kernel's 64-bit arguments."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++ to run CUDA kernels on the CPU")
    source = _SHIMS + joined(codes) + "\n".join(map(_LAUNCHER.format, range(len(codes))))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        command = ["g++", "-xc++", "-", "-shared", "-fPIC", "-ffp-contract=off", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path)
    return [functools.partial(_call, library[f"run{number}"]) for number in range(len(codes))]


@functools.cache
def kernel(code):
    return build([code])[0]


def _call(function, *arguments):
    function((ctypes.c_uint64 * len(arguments))(*arguments))
