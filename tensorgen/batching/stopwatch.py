"""Timing a job's stages for the profiler. The figures travel on the statistics queue."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from tensorgen.util.counters import HANDOVER, PHASES
from tensorgen_workers.job import Context

TICK_SECONDS = 0.02


class TimeKey(NamedTuple):
    """The key of the seconds that a process gave to a stage, in one tick of the monotonic clock."""

    pid: int
    tick: int
    phase: str


class WorkKey(NamedTuple):
    """The key of how many "bytes" were decoded, or "samples" they were for, on a shelf or, with None, in batches."""

    buffer: tuple[int, tuple[int, ...]] | None
    unit: str


class Stopwatch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase = HANDOVER
        self._since = 0.0
        self._rested: float | None = None

    def enter_phase(self, phase: str) -> str:
        now, last = time.monotonic(), self._phase
        self._seconds[last] += now - self._since
        self._phase, self._since = phase, now
        return last

    @contextlib.contextmanager
    def running(self, phase: str) -> Iterator[None]:
        """Time one piece of work. The CPU that a worker uses between two goes to their messages."""
        between = time.process_time() - self._rested if self._rested is not None else 0.0
        self._seconds = dict.fromkeys(PHASES, 0.0) | {HANDOVER: between}
        self._phase, self._since = phase, time.monotonic()
        began = self._since - between
        yield
        self.enter_phase(HANDOVER)
        for tick in range(int(began / TICK_SECONDS), int(self._since / TICK_SECONDS) + 1):
            overlap = min(self._since, (tick + 1) * TICK_SECONDS) - max(began, tick * TICK_SECONDS)
            for name, seconds in self._seconds.items():
                if seconds and overlap > 0:
                    self._context.report(TimeKey(os.getpid(), tick, name), seconds * overlap / (self._since - began))
        self._rested = time.process_time() if self._context.isolated else None
