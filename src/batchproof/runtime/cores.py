"""How many cores this process can keep busy."""

import math
import os
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Those that it may run on or, if fewer, its container's CPU limit, rounded up."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([visible or 1, *_cpu_limits()])


def limit_library_threads() -> None:
    """BLAS, Arrow and OpenMP count the node's cores, unless this is set before they load."""
    if _cpu_limits():
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))


def _cpu_limits() -> list[int]:
    """The limits of this process's control groups, and of the groups that hold them.

    A container may be shown its own group as the root, so some of these folders need not exist.
    """
    try:
        memberships = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:  # Only Linux has control groups.
        return []
    limits = []
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if limit := _read_limit([mount / folder / name for name in files]):
                limits.append(limit)
    return limits


def _read_limit(files: list[Path]) -> int | None:
    """The files hold a quota of CPU time, and its period. A quota of `max` or -1 is no limit."""
    try:
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
    except (OSError, ValueError):
        return None
    return math.ceil(quota / period) if quota > 0 else None
