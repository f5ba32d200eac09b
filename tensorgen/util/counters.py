"""The count of what a reader has done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

#: What a job's time goes to.
OPEN, READ, DECODE, TRANSFORM, HANDOVER = PHASES = "open", "read", "decode", "transform", "handover"


def _untimed(phase: str) -> str:
    return phase


@dataclass(slots=True)
class Traffic:
    """The running totals of some requests to a store."""

    requests: int = 0
    fetched_bytes: int = 0
    #: The bytes that the disk cache gave instead.
    cached_bytes: int = 0
    #: The sum of the requests' own times, and how long their task waited for them.
    request_seconds: float = 0.0
    wait_seconds: float = 0.0

    def add_request(self, size: int, seconds: float) -> None:
        self.requests += 1
        self.fetched_bytes += size
        self.request_seconds += seconds


@dataclass(slots=True)
class ReadCounters:
    """The running totals of one job's readers, and the hook by which they tell the profiler their phase."""

    bytes_read: int = 0
    chunks_decoded: int = 0
    #: How many more bytes were decoded than read. It only grows.
    bytes_gained: int = 0
    #: Begins a phase, and gives the one to go back to. Unless the job is being profiled, it does nothing.
    enter_phase: Callable[[str], str] = _untimed

    def take(self) -> tuple[int, int]:
        """The bytes read and the chunks decoded since the last call."""
        counts = self.bytes_read, self.chunks_decoded
        self.bytes_read = self.chunks_decoded = 0
        return counts
