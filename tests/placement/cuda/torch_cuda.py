"""`torch.cuda` on the simulator, for a CPU build of torch.

Tensors are CPU tensors on simulated device memory. The allocator follows torch's documented rule:
a block is reused at once on the stream that allocated it, unless `record_stream` named others,
whose work up to the moment of the free must finish first. It ignores memory that is not its own.
"""

import contextlib
import ctypes
import weakref
from collections import deque
from types import SimpleNamespace

import torch

from asyncloader._util import dtypes
from asyncloader.errors import OutOfMemory
from tests.placement.cuda.simulator import ThreadState


class TorchStream:
    def __init__(self, stream):
        self.simulated = stream
        self.cuda_stream, self.device_index = stream.ptr, stream.device


class TorchCuda:
    def __init__(self, simulator, monkeypatch):
        self._simulator = simulator
        self._thread = ThreadState()  # torch's current stream is not CuPy's
        self._blocks = {}
        self._idle = deque()
        self._host_empty = torch.empty
        for name, value in {
            "is_initialized": lambda: True,
            "device_count": simulator.device_count,
            "current_device": simulator.current_device,
            "current_stream": self.current_stream,
            "default_stream": lambda device=None: self._external(0, device),
            "ExternalStream": self._external,
            "Stream": TorchStream,
            "stream": self.stream,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch, "empty", self._empty)
        monkeypatch.setattr(
            torch, "as_tensor", lambda array, device: torch.from_numpy(array.by_array_interface())
        )
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(self._is_cuda))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: self._record(t, s))

    def current_stream(self, device=None):
        index = self._index(device)
        entered = [stream for stream in self._thread.streams if stream.simulated.device == index]
        return entered[-1] if entered else self._external(0, index)

    def side_stream(self):
        return TorchStream(self._simulator.side_stream())

    @contextlib.contextmanager
    def stream(self, stream):
        self._thread.streams.append(stream)
        try:
            yield
        finally:
            self._thread.streams.pop()

    def get_later(self, tensor):
        """Queue a kernel that reads it on torch's current stream. See `Simulator.read`."""
        ptr, dtype = tensor.data_ptr(), dtypes.parse(tensor.dtype)
        stream = self.current_stream(self._simulator.block_at(ptr).device if ptr else None)
        return self._simulator.read(ptr, tuple(tensor.shape), dtype, stream.simulated)

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self._simulator.current_device() if index is None else index

    def _external(self, handle, device=None):
        return TorchStream(self._simulator.find_stream(handle, self._index(device)))

    def _is_cuda(self, tensor):
        block = self._simulator.block_at(tensor.data_ptr())
        return block is not None and block.kind != "pinned"

    def _record(self, tensor, stream):
        if block := self._blocks.get(tensor.untyped_storage().data_ptr()):
            block.users.add(stream.simulated)

    def _empty(self, *size, device=None, dtype=None, **options):
        if not str(device).startswith("cuda"):
            return self._host_empty(*size, dtype=dtype, device=device, **options)
        tensor = self._host_empty(*size, dtype=dtype, device="meta", **options)
        if not tensor.nbytes:
            return self._host_empty(*size, dtype=dtype)
        block = self._block(tensor.nbytes, self.current_stream(device).simulated)
        memory = (ctypes.c_uint8 * block.nbytes).from_address(block.ptr)
        weakref.finalize(memory, self._free, block).atexit = False
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    def _block(self, nbytes, stream):
        simulator = self._simulator
        with simulator.exclusive():
            for block in list(self._idle):
                fits = (block.nbytes, block.stream) == (nbytes, stream)
                if fits and all(map(simulator.is_done, block.events)):
                    self._idle.remove(block)
                    return block
        try:
            with simulator.on(stream.device):
                ptr = simulator.allocate("device", nbytes)
        except OutOfMemory as error:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.") from error
        self._blocks[ptr] = SimpleNamespace(ptr=ptr, nbytes=nbytes, stream=stream, users=set())
        return self._blocks[ptr]

    def _free(self, block):
        block.events = [self._simulator.mark(user) for user in block.users - {block.stream}]
        block.users = set()
        self._idle.append(block)
