"""The count of what a reader has done."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Tally:
    bytes_read: int = 0
    chunks_decoded: int = 0

    def take(self) -> tuple[int, int]:
        """The two counts, which then start again."""
        counts = self.bytes_read, self.chunks_decoded
        self.bytes_read = self.chunks_decoded = 0
        return counts
