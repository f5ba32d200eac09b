"""Measuring how much CPU time some processes use, and how long they are kept from a core."""

from __future__ import annotations

import time
from typing import NamedTuple

import psutil

# A machine whose cores are idle for less than this share of their time has none to spare.
_LEAST_IDLE_SHARE = 0.1


class CpuUse(NamedTuple):
    """The seconds that a `CpuMeter` has counted."""

    #: For each process, with the meter's own first.
    running: list[float]
    #: How long the workers together were ready to run, and had no core.
    queued: float


class _CpuTimes(NamedTuple):
    """The system's counters at one moment."""

    moment: float
    running: list[float]
    #: None where the system does not count it.
    queued: float | None
    idle: float


class CpuMeter:
    """A meter of the CPU time of this process and its workers. It counts from its making."""

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self._start = self._read()

    def used(self) -> CpuUse:
        start, end = self._start, self._read()
        running = [max(now - then, 0) for now, then in zip(end.running, start.running, strict=True)]
        if start.queued is not None and end.queued is not None:
            return CpuUse(running, max(end.queued - start.queued, 0))
        # Without that count, a worker that does not run on a full machine is taken to lack a core.
        seconds = end.moment - start.moment
        is_full = end.idle - start.idle < _LEAST_IDLE_SHARE * seconds * (psutil.cpu_count() or 1)
        return CpuUse(running, max(len(self.pids) * seconds - sum(running[1:]), 0) if is_full else 0)

    def _read(self) -> _CpuTimes:
        running = [time.process_time(), *map(_running_seconds, self.pids)]
        return _CpuTimes(time.monotonic(), running, _queued_seconds(self.pids), psutil.cpu_times().idle)


def _running_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:  # It has been replaced.
        return 0.0
    return float(times.user + times.system)


def _queued_seconds(pids: list[int]) -> float | None:
    """Return how long the processes' main threads have stood in the scheduler's queues, which only Linux tells."""
    nanoseconds = 0
    try:
        for pid in pids:
            with open(f"/proc/{pid}/schedstat", encoding="ascii") as file:
                nanoseconds += int(file.read().split()[1])
    except (OSError, ValueError, IndexError):
        return None
    return nanoseconds / 1e9
