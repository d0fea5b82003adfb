"""The dataset that the arguments name, and the Python that opens it."""

from argparse import Namespace
from typing import Any

from asyncloader import datasets
from asyncloader._errors import OptionError
from asyncloader.datasets._io import _paths

_FLAGS = ("keys", "columns", "seq_len", "stored_dtype", "size")


def dataset(arguments: Namespace) -> Any:
    return datasets.open(_one_or_all(arguments.paths), **_options(arguments))


def python(arguments: Namespace) -> str:
    """The call, without what may be secret: a URL's signature and the store's settings."""
    paths = [_paths.shown(path) if _paths.is_url(path) else path for path in arguments.paths]
    options = [
        f"{name}={'...' if name == 'storage_options' else repr(value)}"
        for name, value in _options(arguments).items()
    ]
    return f"al.datasets.open({', '.join([repr(_one_or_all(paths)), *options])})"


def _one_or_all(paths: list[str]) -> str | list[str]:
    """In a list, a folder would be refused."""
    return paths[0] if len(paths) == 1 else paths


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in arguments.option:
        if name in options:
            raise OptionError(f"{name} is given twice.")
        options[name] = value
    return options
