"""Functions for a loader's `collate_fn`."""

from asyncloader._pad import Pad

__all__ = ["Pad"]
