"""The cores and the memory that this process may use, and the one refusal of what does not fit. It needs no JAX."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from neuroevo.base.errors import UsageError

PROC_CGROUP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of all above it, since the limit of each of them holds."""
    for line in _read(PROC_CGROUP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree, and version 1 several
            own, root = Path(group.lstrip("/")), CGROUPS / (controllers and controller)
            yield from (root / each for each in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def cores() -> int:
    """The cores that this process may use, by affinity and cgroup quotas."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = " ".join(_read(group / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def memory() -> int:
    """The bytes that this process may use: the machine's, or fewer under a cgroup's limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40
    names = "memory.max", "memory.limit_in_bytes"
    limits = [_read(group / name).strip() for group in _cgroups("memory") for name in names]
    return min([total, *(int(limit) for limit in limits if limit.isdigit())])


def require_memory(needed: float, subject: str, mend: str, *, present: int | None = None) -> None:
    """Refuses `needed` bytes before they are allocated, if they exceed `present` (by default, `memory()`)."""
    present = memory() if present is None else present
    if needed > present:
        raise UsageError(
            f"{subject} needs about {needed / 1e9:,.1f} GB of memory, and there are {present / 1e9:,.1f} GB. {mend}"
        )
