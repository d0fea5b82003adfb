"""The dataset that the arguments name, and the Python that opens it."""

import contextlib
import inspect
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from asyncloader import datasets
from asyncloader._util import filenames, threads
from asyncloader.datasets._readers import Readers, readers_of
from asyncloader.errors import OptionError

_FLAGS = (
    "keys",
    "columns",
    "split",
    "stream",
    "seq_len",
    "stored_dtype",
    "size",
    "frames",
    "sample_rate",
)
_CLOSING_SECONDS = 1.0


def dataset(arguments: Namespace) -> Any:
    return datasets.open(_one_or_all(arguments.paths), **_options(arguments))


def length(dataset: Any) -> int | None:
    return None if isinstance(dataset, datasets.JSONLStream) else len(dataset)


@contextlib.contextmanager
def open_readers(dataset: Any) -> Iterator[Readers]:
    """Give the dataset's blocking readers, and close their files afterwards."""
    readers = readers_of(dataset, plain=True)
    try:
        yield readers
    finally:
        threads.join(readers.release(), _CLOSING_SECONDS)


def python(arguments: Namespace) -> str:
    """The call that opens the dataset, without secrets: a URL's signature, a store's settings."""
    paths = [filenames.shown(path) if filenames.is_url(path) else path for path in arguments.paths]
    options = [
        f"{name}={'...' if name == 'storage_options' else repr(value)}"
        for name, value in _options(arguments).items()
    ]
    return f"al.datasets.open({', '.join([repr(_one_or_all(paths)), *options])})"


def flags_for(message: str) -> str:
    """A sentence that gives the flags for the Python arguments that an error names, if any."""
    classes = (getattr(datasets, name) for name in datasets.__all__)
    known = {name for kind in classes for name in inspect.signature(kind).parameters}
    mentions = re.findall(r"(?<= )(\w+)=|argument: '(\w+)'|\(paths, (\w+)\)", message)
    flags = [
        f"--{name.replace('_', '-')}" if name in _FLAGS else f"--option {name}=VALUE"
        for name in dict.fromkeys(map("".join, mentions))
        if name in known
    ]
    return f"As flags: {', '.join(flags)}." if flags else ""


def _one_or_all(paths: list[str]) -> str | list[str]:
    """In a list, a folder would be refused."""
    return paths[0] if len(paths) == 1 else paths


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in arguments.option:
        if name in options:
            raise OptionError(f"The option {name} is given twice.")
        options[name] = value
    return options
