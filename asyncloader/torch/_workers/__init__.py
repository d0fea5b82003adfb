"""Iteration with `num_workers > 0`."""

from asyncloader.torch._workers.iteration import Workers

__all__ = ["Workers"]
