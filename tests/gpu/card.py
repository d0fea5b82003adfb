"""Slow kernels on a real GPU. Nothing here synchronises unless it says so: that hides races."""

import cupy
import ml_dtypes
import numpy as np
import pytest

import asyncloader as al

SOURCE = r"""
extern "C" __global__ void late_copy(char* out, const char* in, long long count, long long nanos) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
    while (now - start < nanos);
    for (long long i = threadIdx.x; i < count; i += blockDim.x) out[i] = in[i];
}
"""


class Card:
    def __init__(self):
        self._kernel = cupy.RawKernel(SOURCE, "late_copy")
        self._arena = cupy.zeros(64 << 20, np.uint8)
        self.spin(cupy.cuda.Stream.null, 0)
        cupy.cuda.runtime.deviceSynchronize()

    def rig(self, backend):
        try:
            al.DataLoader([0], device="cuda", backend=backend)
        except al.LoaderError as error:
            pytest.skip(str(error))
        cupy.cuda.runtime.deviceSynchronize()
        self._used = 0
        return {"cupy": CuPy, "torch": Torch, "jax": Jax}[backend](self)

    def spin(self, stream, seconds, out=0, source=0, nbytes=0):
        arguments = np.array([out, source, nbytes, seconds * 1e9], np.int64)
        with stream:
            self._kernel((1,), (256,), tuple(arguments))

    def read_later(self, stream, address, nbytes, dtype):
        out = self._arena[self._used : self._used + nbytes]
        self._used += nbytes
        self.spin(stream, 0.008, out.data.ptr, address, nbytes)

        def result():
            cupy.cuda.runtime.deviceSynchronize()
            return out.get().view(dtype)

        return result


class CuPy:
    backend = "cupy"

    def __init__(self, card):
        self.card = card

    def read(self, array):
        return array.get()

    def read_later(self, array):
        stream = cupy.cuda.get_current_stream()
        return self.card.read_later(stream, array.data.ptr, array.nbytes, array.dtype)

    def address(self, array):
        return array.data.ptr

    def stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def is_on_device(self, array):
        return isinstance(array, cupy.ndarray)


class Torch:
    backend = "torch"

    def __init__(self, card):
        import torch

        self.card, self.torch = card, torch

    def _dtype(self, tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        return np.dtype(getattr(ml_dtypes, name, name))

    def read(self, tensor):
        carrier = getattr(self.torch, f"int{8 * tensor.element_size()}")
        return tensor.view(carrier).cpu().numpy().view(self._dtype(tensor))

    def read_later(self, tensor):
        current = self.torch.cuda.current_stream()
        stream = cupy.cuda.Stream.null
        if current.cuda_stream:
            stream = _as_cupy_stream(current)
        return self.card.read_later(stream, tensor.data_ptr(), tensor.nbytes, self._dtype(tensor))

    def address(self, tensor):
        return tensor.data_ptr()

    def stream(self):
        return self.torch.cuda.Stream()

    def using(self, stream):
        return self.torch.cuda.stream(stream)

    def is_on_device(self, tensor):
        return isinstance(tensor, self.torch.Tensor) and tensor.is_cuda


def _as_cupy_stream(stream):
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.cuda_stream)


class Jax:
    backend = "jax"

    def __init__(self, card):
        import jax

        self.jax = jax
        self._busy = jax.numpy.eye(4096)

        def late(busy, array):
            for _ in range(24):
                busy = busy @ busy
            return array + (busy[0, 0] - 1).astype(array.dtype)

        self._late = jax.jit(late)

    def read(self, array):
        return np.asarray(array)

    def read_later(self, array):
        result = self._late(self._busy, array)
        return lambda: np.asarray(result)

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def is_on_device(self, array):
        return isinstance(array, self.jax.Array) and array.device.platform == "gpu"
