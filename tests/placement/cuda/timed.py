"""A simulated GPU for benchmarks, on which work takes real time. It finds no races.

It stands in for CuPy, so the real `Driver` runs on it. A stream is the time at which its work will
have ended, and waiting is a sleep until then. Calls release the GIL where CuPy 14 does.
"""

import contextlib
import ctypes
import functools
import mmap
import sys
import time
from collections import Counter
from time import perf_counter
from types import SimpleNamespace

import numpy as np

from asyncloader.memory import _driver
from tests.placement.cuda import host_decoder

COPY_RATE = 41.4e9  # bytes a second, as measured on an H100
KERNEL_RATE = 400e9  # elements a second
LATENCY = 8e-6  # seconds that any copy or kernel adds
_ALWAYS_MOVED = 1 << 20  # bytes or elements
_CALL_BYTES = 64 << 10  # clearing these takes about as long as a CUDA call


class _Memory:
    def __init__(self, ptr, nbytes, owner, device_id):
        self.owner = owner
        self.__array_interface__ = {"data": (ptr, False), "shape": (nbytes,), "typestr": "|u1"}


class TimedGpu:
    """`cupy` has the part of CuPy that the loader and the benchmarks call.

    A GPU copies without the host's cores, which this cannot. So while `moves_data` is false, large
    copies and kernels take their time but leave their targets as they were.
    """

    def __init__(self):
        self.moves_data = True
        self.calls = Counter()  # those that release the GIL
        self._ends = {0: 0.0}  # by stream
        self._blocks = {}
        scratch = ctypes.create_string_buffer(_CALL_BYTES)
        self._without_gil = functools.partial(ctypes.memset, scratch, 0, _CALL_BYTES)
        gpu, default_stream = self, SimpleNamespace(ptr=0)

        class Event:
            def __init__(self, block=False, disable_timing=False):
                gpu._call("eventCreate")
                self.ptr = SimpleNamespace(time=0.0)

            @property
            def done(self):
                return perf_counter() >= self.ptr.time

            def synchronize(self):
                gpu._wait("eventSynchronize", self.ptr.time)

            def __del__(self):
                gpu._call("eventDestroy")

        runtime = SimpleNamespace(
            CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
            hostAllocPortable=1,
            memcpyDefault=4,
            getDeviceCount=lambda: 1,
            getDevice=lambda: 0,
            getDeviceProperties=lambda device: {"name": b"a simulated GPU"},
            setDevice=lambda device: None,
            hostAlloc=lambda nbytes, flags: self._allocate(nbytes),
            malloc=self._allocate,
            freeHost=self._blocks.pop,
            free=self._blocks.pop,
            hostRegister=lambda ptr, nbytes, flags: self._call("hostRegister"),
            hostUnregister=lambda ptr: self._call("hostUnregister"),
            memcpyAsync=self._copy,
            eventRecord=self._record,
            eventElapsedTime=lambda start, end: (end.time - start.time) * 1e3,
            deviceSynchronize=lambda: self._wait("deviceSynchronize", max(self._ends.values())),
        )
        contexts = SimpleNamespace(
            ctxGetCurrent=lambda: self._call("ctxGetCurrent") or 1,
            ctxSetCurrent=lambda context: self._call("ctxSetCurrent"),
        )
        self.cupy = SimpleNamespace(
            __version__="14.simulated",
            asnumpy=np.asarray,
            ndarray=lambda shape, dtype, memory: np.ndarray(shape, dtype, np.asarray(memory)),
            cuda=SimpleNamespace(
                runtime=runtime,
                driver=contexts,
                Event=Event,
                Stream=self._stream,
                get_current_stream=lambda device: default_stream,
                UnownedMemory=_Memory,
                MemoryPointer=lambda memory, offset: memory,
            ),
        )

    def install(self, patch):
        """Put it in the driver's place, with a `pytest.MonkeyPatch`."""
        with patch.context() as briefly:
            briefly.setitem(sys.modules, "cupy", self.cupy)
            driver = _driver.Driver()
        driver.load, driver._exchange_capture_mode = self._load, None
        patch.setattr(_driver, "_driver", driver)
        host_decoder.install(patch, host_decoder.HostDecoder)

    def install_in_torch(self, patch):
        """Make tensors on "cuda" tensors on the CPU, where the model's kernels then run too."""
        import torch

        host_empty = torch.empty

        def empty(*size, device=None, **options):
            if not str(device).startswith("cuda"):
                return host_empty(*size, device=device, **options)
            spare = np.empty(size[0] + 256, np.uint8)  # a slab, aligned as on a GPU
            return torch.from_numpy(spare[-spare.ctypes.data % 256 :][: size[0]])

        patch.setattr(torch, "empty", empty)
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "default_stream", lambda device: None)
        patch.setattr(torch.cuda, "ExternalStream", lambda handle, device: None)
        patch.setattr(torch.cuda, "stream", contextlib.nullcontext)

    def _call(self, name):
        self.calls[name] += 1
        self._without_gil()

    def _wait(self, name, until):
        self._call(name)
        if (left := until - perf_counter()) > 0:
            time.sleep(left)

    def _allocate(self, nbytes):
        self._call("malloc")
        pages = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
        self._blocks[pages.ctypes.data] = pages
        return pages.ctypes.data

    def _stream(self, non_blocking):
        self._ends[handle := 0x1000 + len(self._ends)] = 0.0
        return SimpleNamespace(ptr=handle)

    def _enqueue(self, handle, seconds):
        self._ends[handle] = max(self._ends[handle], perf_counter()) + LATENCY + seconds

    def _copy(self, target, source, nbytes, kind, handle):
        if self.moves_data or nbytes <= _ALWAYS_MOVED:
            self.calls["memcpyAsync"] += 1
            ctypes.memmove(target, source, nbytes)
        else:
            self._call("memcpyAsync")
        self._enqueue(handle, nbytes / COPY_RATE)

    def _record(self, event, handle):
        self._call("eventRecord")
        event.time = max(self._ends[handle], perf_counter())

    def _load(self, code, device):
        from tests.placement.cuda import host_kernels

        run = host_kernels.kernel(code)

        def launch(grid, block, arguments, stream):
            self._call("launchKernel")
            if self.moves_data or arguments[3] <= _ALWAYS_MOVED:
                run(*map(int, arguments))
            self._enqueue(stream.ptr, int(arguments[3]) / KERNEL_RATE)

        return launch
