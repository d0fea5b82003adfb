"""The name of a CPU or a GPU."""

from dataclasses import dataclass

from asyncloader._util import checks
from asyncloader.errors import OptionError


@dataclass(frozen=True, slots=True)
class Device:
    """`Device("cpu")` or `Device("cuda", 1)`. It is only a name: the GPU need not exist."""

    type: str
    index: int | None = None

    def __post_init__(self) -> None:
        if self.type not in ("cpu", "cuda"):
            raise OptionError(
                f'A device type is "cpu" or "cuda", not {self.type!r}. '
                'The number goes apart, as in Device("cuda", 1).'
            )
        if self.index is None:
            return
        if self.type == "cpu":
            raise OptionError(f'The CPU has no index, but got {self.index!r}. Use Device("cpu").')
        object.__setattr__(self, "index", checks.integer("index", self.index))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"
