"""A `DataLoader` that replaces torch's by a change of one import, and gives the same results."""

from asyncloader._util.exceptions import require as _require

_require("torch", purpose="asyncloader.torch", install="torch")

from asyncloader.torch._accelerate import prepare  # noqa: E402
from asyncloader.torch._loader import DataLoader  # noqa: E402
from asyncloader.torch._trainer import TrainerMixin  # noqa: E402

__all__ = ["DataLoader", "TrainerMixin", "prepare"]
