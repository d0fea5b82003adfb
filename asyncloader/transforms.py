"""Functions for a loader's `transform` and `batch_transform`."""

from asyncloader._normalize import Normalize

__all__ = ["Normalize"]
