"""Timing the phases of a worker's work, for the profiler. The timings travel on the statistics queue."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from tensorgen.util.counters import HANDOVER, PHASES, Traffic
from tensorgen_workers.job import Context

TICK_SECONDS = 0.02


class TimeKey(NamedTuple):
    """The key under which a process reports the seconds it spent in one phase, in one tick of the monotonic clock."""

    pid: int
    tick: int
    phase: str


class WorkKey(NamedTuple):
    """The key under which a worker reports an amount of work, for the profiler."""

    #: The component and the source ids of the block buffer that was filled, or None for making batches.
    buffer: tuple[int, tuple[int, ...]] | None
    #: "bytes" that were decoded, or the "samples" that they were for.
    unit: str


class TrafficKey(NamedTuple):
    """The key under which a worker reports one of the totals in `Traffic`, for a task that ended in this tick."""

    total: str
    tick: int


def report_traffic(traffic: Traffic, context: Context) -> None:
    """Tell the profiler of a task's requests, if it made any."""
    tick = int(time.monotonic() / TICK_SECONDS)
    for total, amount in asdict(traffic).items():
        if amount:
            context.report(TrafficKey(total, tick), amount)


class Stopwatch:
    """A worker's timer, which divides its time among the phases. `BatchJob` uses one only while it is profiled."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase = HANDOVER
        self._phase_began = 0.0
        #: The process's CPU time when the last piece of work ended. None unless it is a worker process of its own.
        self._cpu_at_last_end: float | None = None

    def enter_phase(self, phase: str) -> str:
        """Charge the time from here on to `phase`, and return the phase that ends, for the caller to go back to."""
        now = time.monotonic()
        previous = self._phase
        self._seconds[previous] += now - self._phase_began
        self._phase, self._phase_began = phase, now
        return previous

    @contextlib.contextmanager
    def running(self, phase: str) -> Iterator[None]:
        """Time one piece of work, which starts in `phase`, and report its phases, spread over the ticks that it spans.

        The CPU time that a worker uses between two pieces of work goes on their messages, so it counts as handover.
        """
        cpu_between = time.process_time() - self._cpu_at_last_end if self._cpu_at_last_end is not None else 0.0
        self._seconds = dict.fromkeys(PHASES, 0.0) | {HANDOVER: cpu_between}
        self._phase, self._phase_began = phase, time.monotonic()
        began = self._phase_began - cpu_between
        yield
        self.enter_phase(HANDOVER)
        for tick in range(int(began / TICK_SECONDS), int(self._phase_began / TICK_SECONDS) + 1):
            overlap = min(self._phase_began, (tick + 1) * TICK_SECONDS) - max(began, tick * TICK_SECONDS)
            for name, seconds in self._seconds.items():
                if seconds and overlap > 0:
                    self._context.report(
                        TimeKey(os.getpid(), tick, name), seconds * overlap / (self._phase_began - began)
                    )
        self._cpu_at_last_end = time.process_time() if self._context.isolated else None
