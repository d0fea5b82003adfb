"""Functions for a loader's `collate_fn`."""

from asyncloader.collate._pack import pack_field, pack_fields
from asyncloader.collate._pad import Pad

__all__ = ["Pad", "pack_field", "pack_fields"]
