"""A loader's state as a file in a framework's checkpoint folder, one for each rank."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def write(folder: str, name: str, rank: int, state: dict[str, Any]) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(state, _path(folder, name, rank))


def read(folder: str, name: str, rank: int) -> Any:
    """The rank's state, or rank 0's if the job has grown since. None if there is neither."""
    from accelerate.utils import load  # torch.load with weights_only, which allows NumPy's arrays

    for path in _path(folder, name, rank), _path(folder, name, 0):
        if path.exists():
            return load(path)
    return None


def read_all(folder: str, name: str) -> Iterator[Any]:
    """The states of rank 0, rank 1 and so on, as far as their files are there."""
    for rank in itertools.count():
        if not _path(folder, name, rank).exists():
            return
        yield read(folder, name, rank)


def _path(folder: str, name: str, rank: int) -> Path:
    return Path(folder, f"asyncloader_{name}_rank_{rank}.pt")
