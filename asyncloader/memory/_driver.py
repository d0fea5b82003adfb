"""Every call that we make to CUDA, through CuPy. The tests put a simulator in its place."""

import contextlib
import ctypes
import importlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from asyncloader._util.layout import Field
from asyncloader.errors import DeviceError, MissingPackageError, OutOfMemory

Kind = Literal["pinned", "device", "managed"]

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable, which CuPy does not name
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_THREADS_PER_BLOCK = 256
_MAX_BLOCKS = 8192


class _Event:
    """The use of a CuPy event, which is recorded again only when nothing refers to this."""

    __slots__ = ("_spare", "event")

    def __init__(self, event: Any, spare: list[Any]) -> None:
        self.event = event
        self._spare = spare

    def __del__(self) -> None:
        # Another finalizer of the same garbage collection may still wait for this. See `wait`.
        event, self.event = self.event, None
        self._spare.append(event)


class Driver:
    """Streams are objects with a `ptr`. Calls that touch a device need `on` or `select` first.

    CuPy releases the GIL in nearly every call, even to make an event or to ask for the context, and
    getting it back from a busy thread takes 5 ms. So the calls for each batch are kept few.
    """

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            raise MissingPackageError(
                f"A GPU needs CuPy, which cannot be imported ({error}). Run: pip install "
                "cupy-cuda13x, or cupy-cuda12x if nvidia-smi shows CUDA 12."
            ) from error
        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        self._kernels: dict[tuple[int, str], Any] = {}
        self._events: list[Any] = []  # held, or a garbage collection would destroy those in use
        self._spare_events: defaultdict[int, list[Any]] = defaultdict(list)  # by device
        self._exchange_capture_mode: Any = None
        with contextlib.suppress(OSError):  # CuPy does not wrap this call
            library = ctypes.PyDLL("libcuda.so.1")
            self._exchange_capture_mode = library.cuThreadExchangeStreamCaptureMode

    def device_count(self) -> int:
        try:
            return int(self._runtime.getDeviceCount())
        except self._runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"No CUDA GPU can be used ({error}). Check that nvidia-smi shows a card and a "
                "driver as new as CuPy's CUDA, and that CUDA_VISIBLE_DEVICES does not hide it; "
                'or pass device="cpu".'
            ) from error

    def current_device(self) -> int:
        return int(self._runtime.getDevice())

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        """Make `device` current on this thread, and keep out of other threads' graph captures."""
        # Restoring the context, not the device: selecting device 0 again on a new thread would
        # cost every rank a context there.
        previous = self._cupy.cuda.driver.ctxGetCurrent()
        self._runtime.setDevice(device)
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        if exchange := self._exchange_capture_mode:
            exchange(ctypes.byref(mode))
        try:
            yield
        finally:
            if exchange:
                exchange(ctypes.byref(mode))
            if previous:
                self._cupy.cuda.driver.ctxSetCurrent(previous)

    def select(self, device: int) -> None:
        """As `on`, but for good, so only for our own threads. It keeps the GIL."""
        self._runtime.setDevice(device)
        if exchange := self._exchange_capture_mode:
            exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))

    def allocate(self, kind: Kind, nbytes: int) -> int:
        runtime = self._runtime
        try:
            if kind == "pinned":
                return int(runtime.hostAlloc(nbytes, runtime.hostAllocPortable))
            return int((runtime.malloc if kind == "device" else runtime.mallocManaged)(nbytes))
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise OutOfMemory(str(error)) from error
            raise

    def free(self, kind: Kind, ptr: int) -> None:
        (self._runtime.freeHost if kind == "pinned" else self._runtime.free)(ptr)

    def register(self, ptr: int, nbytes: int) -> None:
        """Page-lock host memory where it lies, for every GPU."""
        try:
            self._runtime.hostRegister(ptr, nbytes, _REGISTER_PORTABLE)
        except self._runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise OutOfMemory(str(error)) from error
            raise DeviceError(
                f"CUDA cannot pin shared memory in place ({error}). Pass "
                "memory=al.memory.Pooled(al.memory.SharedMemory()), which is not pinned."
            ) from error

    def unregister(self, ptr: int) -> None:
        self._runtime.hostUnregister(ptr)

    def stream(self) -> Any:
        """A stream that does not synchronise with stream 0, where frameworks run by default."""
        return self._cupy.cuda.Stream(non_blocking=True)

    def current_stream(self, device: int) -> Any:
        """CuPy's, on this thread."""
        return self._cupy.cuda.get_current_stream(device)

    def copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        """Queue a copy between any two kinds of memory."""
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream.ptr)

    def compile(self, code: str, capability: str) -> bytes:
        """Machine code for a compute capability such as "90". Needs NVRTC, but no driver."""
        # Not RawKernel: it compiles with -ftz=true, and tiny values would differ from the CPU's.
        nvrtc = self._cupy.cuda.nvrtc
        with contextlib.suppress(ImportError, RuntimeError):  # CuPy 13 looks only in a toolkit
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc")
        try:
            program = nvrtc.createProgram(code, "asyncloader.cu", [], [])
        except RuntimeError as error:
            raise DeviceError(
                f"Converting on the GPU needs NVRTC ({error}). Run: pip install cuda-pathfinder "
                "'nvidia-cuda-nvrtc<14', with nvidia-cuda-nvrtc-cu12 as the latter for CUDA 12."
            ) from error
        try:
            nvrtc.compileProgram(program, [f"-arch=sm_{capability}", "--fmad=false"])
            return bytes(nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise DeviceError(f"NVRTC cannot compile for sm_{capability}: {log}") from error
        finally:
            nvrtc.destroyProgram(program)

    def load(self, code: str, device: int) -> Any:
        """The kernel `convert` of this source, ready to launch."""
        if (device, code) not in self._kernels:
            module = self._cupy.cuda.Module()
            module.load(self.compile(code, self._cupy.cuda.Device(device).compute_capability))
            self._kernels.setdefault((device, code), module.get_function("convert"))
        return self._kernels[device, code]

    def launch(self, kernel: Any, arguments: tuple[int, ...], count: int, stream: Any) -> None:
        """Queue a kernel of 64-bit arguments, whose threads stride over `count` elements."""
        blocks = min(_MAX_BLOCKS, -(-count // _THREADS_PER_BLOCK))
        kernel((blocks,), (_THREADS_PER_BLOCK,), tuple(map(np.uint64, arguments)), stream=stream)

    def record(self, stream_handle: int) -> Any:
        """An event that completes after the work now queued on a stream."""
        spare = self._spare_events[self._runtime.getDevice()]
        try:
            event = spare.pop()
        except IndexError:
            event = self._cupy.cuda.Event(block=True, disable_timing=True)  # waiting must not spin
            self._events.append(event)
        self._runtime.eventRecord(event.ptr, stream_handle)
        return _Event(event, spare)

    def is_done(self, event: Any) -> bool:
        """A CUDA error reads as False, so never loop on this. `wait` raises it."""
        return event.event is not None and bool(event.event.done)

    def wait(self, event: Any) -> None:
        if event.event is None:
            self.synchronize()
        elif not event.event.done:  # asking keeps the GIL
            event.event.synchronize()

    def synchronize(self) -> None:
        self._runtime.deviceSynchronize()

    def has_bfloat16(self) -> bool:
        return int(self._cupy.__version__.split(".")[0]) >= 14

    def view(self, ptr: int, field: Field, owner: object, device: int) -> Any:
        """A CuPy array on device memory. `owner` lives until the last view or export dies."""
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(ptr, field.nbytes, owner, device_id=device)
        return self._cupy.ndarray(field.shape, field.dtype, cuda.MemoryPointer(memory, 0))


_driver: Driver | None = None


def cuda() -> Driver:
    """The driver. The first call imports CuPy."""
    global _driver
    if _driver is None:
        _driver = Driver()
    return _driver


def current_device() -> int:
    """The caller's current GPU. torch selects one lazily, so it is asked first."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return cuda().current_device()
