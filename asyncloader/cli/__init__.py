"""The `asyncloader` command."""

from asyncloader.cli._main import main

__all__ = ["main"]
