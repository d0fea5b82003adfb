"""The contract's `gpu` fixture on the simulator, for each backend."""

import contextlib
import gc

import numpy as np

from asyncloader._placement.cuda import copy_stream, frameworks
from asyncloader.memory import _driver
from asyncloader.testing import _resource
from tests.placement.cuda import host_decoder
from tests.placement.cuda.simulator import DeviceArray, Simulator


@contextlib.contextmanager
def simulated(monkeypatch, mode="lazy", **options):
    """A simulator in the driver's place. No fault may be left on it at the end."""
    simulator = Simulator(mode, **options)
    monkeypatch.setattr(_driver, "_driver", simulator)
    # These live as long as the process, and would keep every test's memory.
    monkeypatch.setattr(copy_stream, "_spare_streams", {})
    monkeypatch.setattr(copy_stream, "_never_freed", [])
    host_decoder.install(monkeypatch)
    _resource._stream.cache_clear()
    yield simulator
    gc.collect()
    simulator.finish()
    assert simulator.excused or not simulator.faults, simulator.faults


class CupyRig:
    backend = "cupy"

    def __init__(self, simulator, monkeypatch):
        self.simulator = simulator

    def read(self, array):
        return self.read_later(array)()

    def read_later(self, array):
        return array.get_later()

    def address(self, array):
        return array.data.ptr

    def stream(self):
        return self.simulator.side_stream()

    def using(self, stream):
        return stream

    def is_on_device(self, array):
        return type(array) is DeviceArray


class TorchRig(CupyRig):
    backend = "torch"

    def __init__(self, simulator, monkeypatch):
        from tests.placement.cuda.torch_cuda import TorchCuda

        self.simulator = simulator
        self._cuda = TorchCuda(simulator, monkeypatch)

    def read_later(self, array):
        return self._cuda.get_later(array)

    def address(self, array):
        return array.data_ptr()

    def stream(self):
        return self._cuda.side_stream()

    def using(self, stream):
        return self._cuda.stream(stream)

    def is_on_device(self, array):
        return array.is_cuda or not array.numel()


class JaxRig:
    """JAX's CPU stands in for its GPU, so this shows only that JAX gets a copy of its own."""

    backend = "jax"

    def __init__(self, simulator, monkeypatch):
        import jax

        self.simulator = simulator
        self._array = jax.Array
        monkeypatch.setattr(frameworks, "_jax_device", lambda device: jax.devices("cpu")[0])
        monkeypatch.setattr(
            jax.numpy, "asarray", lambda array: jax.device_put(array.by_array_interface())
        )

    def read(self, array):
        return np.asarray(array)

    def is_on_device(self, array):
        ours = self.simulator.block_at(array.unsafe_buffer_pointer())
        return isinstance(array, self._array) and ours is None


RIGS = {rig.backend: rig for rig in (CupyRig, TorchRig, JaxRig)}
