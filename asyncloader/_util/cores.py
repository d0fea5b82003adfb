"""How many cores this process may really use."""

import functools
import math
import os
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Respects the affinity mask and the cgroup quota, which `os.cpu_count()` ignores."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas()]))


def own_cores() -> int:
    """This rank's share of the usable cores."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1))


@functools.cache
def _quotas() -> list[int]:
    groups = [line[4:] for line in _words(_MEMBERSHIP) if line.startswith("0::/")]
    own = PurePosixPath(groups[0] if groups else ".")
    limits = [_words(_CGROUPS / group / "cpu.max") for group in (own, *own.parents)]
    limits.append(
        [w for n in ("quota", "period") for w in _words(_CGROUPS / f"cpu/cpu.cfs_{n}_us")]
    )
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdecimal()
    ]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
