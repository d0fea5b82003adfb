"""Iteration with `num_workers > 0`."""

from typing import Any

from asyncloader.errors import OptionError
from asyncloader.torch._position import Position


class Workers:
    def __init__(self, loader: Any) -> None:
        raise OptionError("asyncloader.torch.DataLoader needs num_workers=0.")

    def begin(self, position: Position) -> None: ...

    def next(self) -> Any: ...

    def close(self) -> None: ...
