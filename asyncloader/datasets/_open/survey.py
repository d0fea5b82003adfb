"""What a folder holds, for `open`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncloader._util import filenames
from asyncloader.datasets import _image_search
from asyncloader.datasets._formats import cifar, mnist
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._open import sniff
from asyncloader.datasets._open.sniff import Kind
from asyncloader.errors import OptionError

# Often there is one of these for each image, and opening them all would be slow.
_NOTES = (".txt", ".md", ".xml", ".html", ".yaml", ".yml")
_SUMMARIES = ("_metadata", "_common_metadata")  # These are Parquet footers without rows.
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


def named_datasets(root: str) -> dict[type, dict[str, Any]]:
    """The MNIST and CIFAR datasets in `root`, each with the arguments that its files call for."""
    found: dict[type, dict[str, Any]] = {}
    for train in (True, False):
        for dataset in (*mnist.present(Path(root), train), *cifar.present(Path(root), train)):
            found.setdefault(dataset, {"train": train})
    return found


def files_by_kind(root: str) -> dict[Kind | None, list[str]]:
    """The files at any depth, in natural order, apart from hidden ones and the system's own."""
    found: dict[Kind | None, list[str]] = {}
    for path in _below(root):
        found.setdefault(_kind(path), []).append(path)
    if shards := _json_shards(found):
        found.setdefault("JSONL", []).extend(shards)
    return {
        kind: paths if kind == "image" else sorted(paths, key=filenames.natural)
        for kind, paths in found.items()
    }


def _json_shards(found: dict[Kind | None, list[str]]) -> list[str]:
    """The other .json files that hold samples. Most are notes, such as labels beside images."""
    paths = [p for p in found.get(None, ()) if sniff.is_json(p) and os.path.isfile(p)]
    shards = found.get("JSONL", [])
    if not any(found):
        shards = [p for p in paths if os.path.getsize(p) and sniff.is_json_array(LocalFile(p))]
    # A shard of one line shows what it is only by a name like those of the others.
    patterns = set(map(_without_numbers, shards))
    return [path for path in paths if _without_numbers(path) in patterns]


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(path))


def _below(root: str) -> Iterator[str]:
    pending, seen = [root], set[str]()
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        for entry in _image_search.visible_entries(folder):
            if _image_search.is_folder(entry):
                pending.append(entry.path)
            elif entry.name not in _SUMMARIES:
                yield entry.path


def _kind(path: str) -> Kind | None:
    extension = os.path.splitext(path)[1].lower()
    if extension in _image_search.EXTENSIONS:
        return "image"
    if extension in _NOTES or not os.path.isfile(path) or not os.path.getsize(path):
        return sniff.by_name(path)
    return sniff.kind_of(LocalFile(path))


def refuse_splits(root: str, kind: Kind, paths: list[str]) -> None:
    """Joining a training set and a test set would go unnoticed, and spoil every score."""
    names = {path[len(root) :].lstrip(os.sep) for path in paths}
    if kind == "image":  # A class may well be called "test tube".
        names = {name.partition(os.sep)[0] for name in names}
    find = _SPLIT.fullmatch if kind == "image" else _SPLIT.search
    splits = {match[1]: name for name in sorted(names) if (match := find(name.lower()))}
    if len(splits) > 1:
        raise OptionError(
            f"{root!r} seems to hold several splits, such as {sorted(splits.values())}. Open one "
            "of them, by its folder or a glob. To read them as one, give "
            f"{'the folder to ImageFolder' if kind == 'image' else 'a glob of them all'}."
        )
