"""Memory from torch's own allocator."""

import contextlib
from typing import Any

from asyncloader._util.exceptions import require
from asyncloader.errors import DeviceError, OutOfMemory
from asyncloader.memory._resolve import resolve_device
from asyncloader.memory._resource import Buffer, OwnedMemory, check_request


class TorchMemory(OwnedMemory):
    """Memory from torch's own allocator: the default for torch on a GPU.

    It shares one pool with the model, so it needs no `Pooled`.
    """

    def __init__(self, device: Any = "cuda") -> None:
        self._torch = require("torch", purpose="TorchMemory", install="torch")
        self.device = resolve_device(device)
        self.host_accessible = self.device.type == "cpu"
        self.device_accessible = not self.host_accessible
        if self.device_accessible:
            check_torch_sees(self.device.index or 0)
        self._live = set()

    def allocate(self, nbytes: int, *, alignment: int = 256, stream: Any = None) -> Buffer:
        nbytes, alignment = check_request(nbytes, alignment)
        torch, device = self._torch, str(self.device)
        size = max(1, nbytes) + (0 if self.device_accessible and alignment <= 256 else alignment)
        # torch reuses a block without waiting only on the stream that it was allocated on.
        on_stream = contextlib.nullcontext()
        if stream is not None and self.device_accessible:
            on_stream = torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr, device))
        try:
            with on_stream:
                tensor = torch.empty(min(size, 1 << 62), dtype=torch.uint8, device=device)
        except RuntimeError as error:
            if self.device_accessible and not isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            raise OutOfMemory(
                f"torch cannot allocate {nbytes:,} bytes on {device}. Lower batch_size or "
                "prefetch, or keep fewer batches."
            ) from error
        base = tensor.data_ptr()
        buffer = Buffer(base + -base % alignment, nbytes, tensor)
        self._live.add(buffer)
        return buffer

    def __repr__(self) -> str:
        return f"TorchMemory('{self.device}')"


def check_torch_sees(device: int) -> None:
    """Raise `DeviceError` unless torch can use this GPU."""
    torch = require("torch", purpose='backend="torch"', install="torch")
    if device >= torch.cuda.device_count():
        raise DeviceError(
            f"torch {torch.__version__} cannot use cuda:{device}. Install a CUDA build of torch, "
            'or pass backend="cupy".'
        )
