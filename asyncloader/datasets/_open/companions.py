"""Paths that are no data themselves, but lead to it: a saved folder, a store or a prefix."""

import contextlib
import os
from typing import Any

from asyncloader._util import filenames
from asyncloader.datasets._formats.megatron import pairs
from asyncloader.datasets._formats.tables import saved_folders
from asyncloader.datasets._open import zarr_stores
from asyncloader.datasets._open.sniff import Kind
from asyncloader.errors import LoaderError


def kind_of(paths: filenames.Paths, storage: dict[str, Any]) -> Kind | None:
    """By the files beside or below the first entry. The dataset checks the other entries."""
    for entry in filenames.entries(paths)[:1]:
        if os.path.isfile(entry + pairs.INDEX):
            return "Megatron"
        with contextlib.suppress(LoaderError):
            if saved_folders.is_saved(entry, **storage):
                return "Arrow"
        with contextlib.suppress(LoaderError):
            pairs.find_pairs(paths, **storage)
            return "Megatron"
        if (
            entry == paths
            and filenames.is_url(entry)
            and zarr_stores.is_remote_folder(entry, storage)
        ):
            return "Zarr"
    return None
