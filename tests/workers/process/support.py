"""Hooks that work across processes, and ways to watch the workers."""

import os
import time

import psutil
import pytest

import asyncloader as al
from asyncloader._workers.process import forkserver
from tests.loader.support import eventually

WORKERS = {"executor": "process", "num_workers": 2}
both = pytest.mark.usefixtures("executor")  # runs a test with "fork" too


def processes(*arguments, **options):
    return al.DataLoader(*arguments, **WORKERS | options)


def children():
    """The living supervisors and workers, and what they started. Fork servers outlast a loader."""
    family = psutil.Process().children(recursive=True)
    return {member for member in family if not is_gone(member)} - servers()


def servers():
    pids = {server.pid for server in forkserver._servers}
    return {child for child in psutil.Process().children() if child.pid in pids}


def is_gone(process):
    """An orphan stays a zombie in a container that has no reaper."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class FileGate:
    """Holds the worker that reads one index, until it is opened."""

    def __init__(self, folder, index):
        self.index, self.reached, self.opened = index, folder / "reached", folder / "opened"

    def hook(self):
        """A closure, so that a worker need not import the tests."""
        wanted, reached, opened = self.index, self.reached, self.opened

        def read(index):
            if index == wanted and not opened.exists():
                reached.with_suffix(".new").write_text(str(os.getpid()))
                reached.with_suffix(".new").replace(reached)
                while not opened.exists():
                    time.sleep(0.005)
            return index

        return read

    def held_worker(self):
        eventually(self.reached.exists)
        return psutil.Process(int(self.reached.read_text()))

    def open(self):
        self.opened.touch()
