"""What a folder holds, for `open`."""

import os
import re
from pathlib import Path
from typing import Any

from asyncloader._codecs.images import formats as image_formats
from asyncloader._util import filenames, folders
from asyncloader._util.progress import Progress
from asyncloader.datasets._formats import cifar, mnist
from asyncloader.datasets._formats.tables.search import is_json
from asyncloader.datasets._io.local import LocalFile
from asyncloader.datasets._open import media, sniff, zarr_stores
from asyncloader.datasets._open.sniff import Kind

# Often there is one of these for each image, and opening them all would be slow.
NOTES = (".txt", ".md", ".xml", ".html", ".yaml", ".yml")


def named_datasets(root: str) -> dict[type, dict[str, Any]]:
    """The MNIST and CIFAR datasets in `root`, each with the arguments that its files call for."""
    found: dict[type, dict[str, Any]] = {}
    for train in (True, False):
        for dataset in (*mnist.present(Path(root), train), *cifar.present(Path(root), train)):
            found.setdefault(dataset, {"train": train})
    return found


def is_zarr_store(root: str, has_keys: bool) -> bool:
    """Other data that is kept beside the arrays comes first, unless `keys` chooses among those."""
    if not zarr_stores.is_folder(root):
        return False
    others = set(map(_kind, zarr_stores.other_files(root))) - {None, *media.KINDS}
    return "HDF5" not in others if has_keys else not others


def files_by_kind(root: str) -> dict[Kind | None, list[str]]:
    """The files at any depth, in natural order, apart from hidden ones and the system's own."""
    found: dict[Kind | None, list[str]] = {}
    with Progress("Finding files") as bar:
        for path in bar.each(folders.files_below(root)):
            found.setdefault(_kind(path), []).append(path)
    recordings = {kind: found.pop(kind) for kind in media.KINDS if kind in found}
    arrow = found.pop("Arrow", [])  # It is often a copy or a cache, so it comes last.
    if shards := _json_shards(found):
        found.setdefault("JSONL", []).extend(shards)
    if arrow and not any(found):
        found["Arrow"] = arrow
    found.update(recordings.items())
    return {
        kind: paths if kind in ("image", *media.KINDS) else sorted(paths, key=filenames.natural)
        for kind, paths in found.items()
    }


def _json_shards(found: dict[Kind | None, list[str]]) -> list[str]:
    """The other .json files that hold samples. Most are notes, such as labels beside images."""
    paths = [p for p in found.get(None, ()) if is_json(p) and os.path.isfile(p)]
    shards = found.get("JSONL", [])
    if not any(found):
        shards = [p for p in paths if os.path.getsize(p) and sniff.is_json_array(LocalFile(p))]
    # A shard of one line shows what it is only by a name like those of the others.
    patterns = set(map(_without_numbers, shards))
    return [path for path in paths if _without_numbers(path) in patterns]


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(path))


def _kind(path: str) -> Kind | None:
    extension = path[path.rfind(".") :].lower()
    if extension in image_formats.EXTENSIONS:
        return "image"
    if (kind := media.by_name(path)) and extension != ".webm":
        return kind
    if sniff.has_megatron_index(path):
        return "Megatron"
    if extension in NOTES or not os.path.isfile(path) or not os.path.getsize(path):
        return sniff.by_name(path)
    file = LocalFile(path)
    return media.kind_of(file) or sniff.kind_of(file)
