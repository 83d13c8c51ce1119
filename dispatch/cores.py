"""How many cores and how much memory this process is meant to use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The least that its affinity, its container's quota and OMP_NUM_THREADS allow."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([affinity, *quotas(Path("/")), *_openmp_limit()])


def _openmp_limit() -> Iterator[int]:
    """The variable belongs to other libraries, so a value that makes no sense is passed over, as they do."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        yield int(outermost)


def quotas(root: Path) -> Iterator[int]:
    """In whole cores, for each of Linux's control groups that the process is in, of either version."""
    for group in _groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no limit is written as "max" or as -1
                quota, period = (int(word) for name in files for word in (group / name).read_bytes().split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def memory_limits(root: Path) -> Iterator[int]:
    """Yields the bytes that each of those groups allows."""
    for group in _groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no limit is written as "max", or as a huge number
                yield int((group / name).read_bytes())


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of its groups and of all above them. A container may see only its own, at the top."""
    with contextlib.suppress(OSError, ValueError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(group.lstrip("/"))
                for mount in {controllers, controller if controllers else ""}:
                    yield from (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents))
