"""Memory of a process tree, as Linux reports it."""

import contextlib
from pathlib import Path

import psutil


def tree_bytes(pid):
    """Return the anonymous and shared memory of `pid`, plus the private pages of its descendants.

    Mapped files are left out, since they are the page cache. So are the pages that a forked worker
    still shares with its parent.
    """
    total = _read(pid, "status", ("RssAnon:", "RssShmem:"))
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            total += _read(child.pid, "smaps_rollup", ("Private_Dirty:",))
    return total


def _read(pid, file, keys):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(keys))
