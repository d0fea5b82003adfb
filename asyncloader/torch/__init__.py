"""A `DataLoader` that replaces torch's and gives the same results, and its ties to the trainers.

This module imports torch, so it needs an import of its own: `import asyncloader.torch`.
"""

from asyncloader._util.exceptions import require as _require

_require("torch", purpose="asyncloader.torch", install="torch")

from asyncloader.torch._accelerate import prepare  # noqa: E402
from asyncloader.torch._loader import DataLoader  # noqa: E402
from asyncloader.torch._trainer import TrainerMixin  # noqa: E402

__all__ = ["DataLoader", "TrainerMixin", "prepare"]
