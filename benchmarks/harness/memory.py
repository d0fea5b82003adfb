"""Memory of a process tree, as Linux reports it."""

import contextlib
from pathlib import Path

import psutil


def tree_bytes(pid):
    """Return the anonymous and shared memory of `pid`, plus what its descendants add to that.

    Mapped files are left out, since they are the page cache. So are the pages that a forked worker
    still shares with `pid`. Pages shared within a newly started program count once.
    """
    total = _read(pid, "status", ("RssAnon:", "RssShmem:"))
    root = psutil.Process(pid)
    for child in root.children(recursive=True):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
            key = "Private_Dirty:" if child.cmdline() == root.cmdline() else "Pss_Anon:"
            total += _read(child.pid, "smaps_rollup", (key,))
    return total


def _read(pid, file, keys):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(keys))
