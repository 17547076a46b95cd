"""The cores and the memory that this process may use, and the one refusal of what does not fit. It needs no JAX."""

import contextlib
import math
import os
from pathlib import Path

from neuroevo.base.errors import UsageError


def _cgroup(*names: str) -> list[str]:
    """The words of the first of these control files that exists, in this process's own group or else the root."""
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip().lstrip("/")
        for path in (Path("/sys/fs/cgroup", group, name) for group in (own, "") for name in names):
            if path.exists():
                return path.read_text().split()
    return []


def cores() -> int:
    """The cores that this process may use, by affinity and cgroup quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdigit():
        count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def memory() -> int:
    """The bytes that this process may use: the machine's, or fewer under a cgroup's limit."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**40
    limits = [int(word) for word in _cgroup("memory.max", "memory/memory.limit_in_bytes") if word.isdigit()]
    return min([total, *limits])


def require_memory(needed: float, subject: str, mend: str, *, present: int | None = None) -> None:
    """Refuses `needed` bytes before they are allocated, if they exceed `present` (by default, `memory()`)."""
    present = memory() if present is None else present
    if needed > present:
        raise UsageError(
            f"{subject} needs about {needed / 1e9:,.1f} GB of memory, and there are {present / 1e9:,.1f} GB. {mend}"
        )
