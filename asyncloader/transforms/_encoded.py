"""The fields of a sample that hold encoded files, for the transforms that decode them."""

import io
import os
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

import numpy as np

from asyncloader._codecs.undecodable import Undecodable
from asyncloader._util import dtypes, filenames, trees
from asyncloader._util.trees import Path, Structure
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError
from asyncloader.transforms._fields import Fields, as_list, refuse_batches


class EncodedFields:
    """A field holds a file's bytes, Hugging Face's `{bytes, path}`, or a path below `root`."""

    def __init__(
        self, owner: str, wanted: str, field: Fields, root: filenames.PathLike | None
    ) -> None:
        self._owner, self._wanted = owner, wanted
        self.fields = as_list(field)
        self._root = None if root is None else _folder(root)

    def map(self, sample: Any, decode: Callable[[int, BinaryIO], Any]) -> Any:
        """Replace each file with `decode(index in fields, a seekable stream)`."""
        refuse_batches(self._owner)
        shells: list[Any] = []
        leaves, structure = trees.flatten(sample, open_list=dtypes.holds_arrays, shells=shells)
        paths = structure.paths()
        values, built = dict(zip(paths, leaves, strict=True)), structure
        for index, field in enumerate(self.fields):
            chosen = [paths[n] for n in trees.select(structure, field, f"{self._owner}(field=)")]
            while chosen:
                path = chosen.pop(0)
                value = source = values[path]
                if chosen and chosen[0][:-1] == path[:-1] and _is_pair(structure, path[:-1]):
                    path = chosen.pop(0)[:-1]
                    value, built = values[*path, "bytes"], _with_leaf(built, path)
                    source = values[*path, "path"]
                    value = source if value is None else value
                name = trees.field_name(path)
                try:
                    with self._open(value, name) as file:
                        values[path] = decode(index, file)
                except Undecodable as error:
                    name += f" ({os.fspath(source)!r})" if _is_path(source) else ""
                    raise DataError(f"Cannot decode {name}: {error}.") from error.__cause__
        return built.build(map(values.get, paths if built is structure else built.paths()), shells)

    def _open(self, value: Any, name: str) -> BinaryIO:
        is_flat = isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (np.uint8, 1)
        if is_flat or isinstance(value, bytes | bytearray | memoryview):
            return io.BytesIO(bytes(value))
        if value is None:
            raise Undecodable("it is None")
        if self._root is None or not _is_path(value):
            raise OptionTypeError(
                f"{self._owner} needs the bytes of {self._wanted}, but {name} is of type "
                f"{type(value).__name__}. Choose them with field=, or give root= if it is a path."
            )
        # Only the normalised path is opened, so ".." cannot climb out through a link.
        path = os.path.normpath(os.path.join(self._root, value))
        if not path.startswith(os.path.join(self._root, "")):
            raise Undecodable(f"that path does not lie below the root, {self._root!r}")
        if not os.path.isfile(path):
            raise filenames.missing(path)
        return open(path, "rb")

    def details(self) -> list[str]:
        return [f"field={self.fields!r}"] + ([f"root={self._root!r}"] if self._root else [])


def _folder(root: filenames.PathLike) -> str:
    if filenames.is_url(name := filenames.text(root)):
        raise OptionError(
            f"{filenames.shown(name)!r} is a URL, but root must be a local folder. "
            "Read remote files with FileDataset."
        )
    if not os.path.isdir(name):
        raise MissingFileError(f"There is no folder {os.path.abspath(name)!r}.")
    return os.path.realpath(name) if os.pardir in name.split(os.sep) else os.path.abspath(name)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_pair(structure: Structure, path: Path) -> bool:
    """Whether the branch at `path` is how Hugging Face stores a file."""
    for key in path:
        structure = structure.children[structure.keys.index(key)]
    keys: set[Hashable] = set(structure.keys)
    return structure.kind is dict and keys == {"bytes", "path"}


def _with_leaf(structure: Structure, path: Path) -> Structure:
    """The structure with a leaf in place of the branch at `path`."""
    if not path:
        return trees.LEAF
    children, at = list(structure.children), structure.keys.index(path[0])
    children[at] = _with_leaf(children[at], path[1:])
    return structure._replace(children=tuple(children))
