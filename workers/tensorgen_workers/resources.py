"""How many cores and how much memory this process may really use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores(ranks: int = 1) -> int:
    """The cores in the affinity mask, or fewer under a control group's quota.

    With several `ranks` on the node, it is one rank's share of what their launcher may use. So a rank that has been
    bound to cores of its own keeps them all.
    """
    own = _affinity(0)
    cores = len(own)
    if ranks > 1:
        cores = len(own | _affinity(os.getppid()))
        allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
        if allocated.isdecimal():  # SLURM's own daemon is not confined to the job's cores.
            cores = min(cores, int(allocated))
    for group in _control_groups("cpu"):
        # Version 2 keeps both numbers in one file, and version 1 in two.
        limit = _numbers_in(group / "cpu.max") or [
            *_numbers_in(group / "cpu.cfs_quota_us"),
            *_numbers_in(group / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and min(limit) > 0:
            quota, period = limit
            cores = min(cores, math.ceil(quota / period))
    return max(min(cores // ranks, len(own)), 1)


def usable_memory() -> int:
    """The machine's bytes of memory, or fewer under a control group's limit."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups("memory"):
        limits += _numbers_in(group / "memory.max") + _numbers_in(group / "memory.limit_in_bytes")
    return min(limits)


def _affinity(pid: int) -> set[int]:
    """The cores on which a process may run, or all where the system does not say."""
    if hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            return set(os.sched_getaffinity(pid))
    return set(range(os.cpu_count() or 1))


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and their ancestors, in either version."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in group, *group.parents:
                yield _CGROUPS / controllers / folder


def _numbers_in(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # Absent, or "max".
        return []
