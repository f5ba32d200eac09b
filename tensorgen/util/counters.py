"""The count of what a reader has done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

#: What a job's time goes to.
OPEN, READ, DECODE, TRANSFORM, HANDOVER = PHASES = "open", "read", "decode", "transform", "handover"


@dataclass(slots=True)
class ReadCounters:
    bytes_read: int = 0
    chunks_decoded: int = 0
    #: How many more bytes were decoded than read. It only grows.
    inflation: int = 0
    #: Begins a stage, and gives the one to go back to. Unless the job is being profiled, it costs next to nothing.
    enter_phase: Callable[[str], str] = str

    def take(self) -> tuple[int, int]:
        """The first two counts, which then start again."""
        counts = self.bytes_read, self.chunks_decoded
        self.bytes_read = self.chunks_decoded = 0
        return counts
