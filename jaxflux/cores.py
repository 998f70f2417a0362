"""How many CPU cores this process may keep busy."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available_cores() -> int:
    """Those that it may run on, but no more than its container's quota pays for."""
    return min(os.process_cpu_count() or 1, _own_quota())


@functools.cache
def _own_quota() -> int:
    return quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def quota(membership: Path, mounted: Path) -> int:
    """The least CPU quota of Linux's control groups that hold a process, in whole cores."""
    return max(1, math.floor(min(_quotas(membership, mounted), default=2**31)))


def _quotas(membership: Path, mounted: Path) -> Iterator[float]:
    for line in membership.read_text().splitlines() if os.access(membership, os.R_OK) else ():
        _, controllers, own = line.split(":", 2)
        # The second version of control groups names no controllers.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in PurePosixPath(own), *PurePosixPath(own).parents:
            folder = mounted / controllers / group.relative_to("/")
            # A container sees only some of the groups, and "max" or -1 is no limit.
            with contextlib.suppress(OSError, ValueError):
                time, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if time > 0:
                    yield time / period
