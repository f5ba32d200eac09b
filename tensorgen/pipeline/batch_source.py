"""Where a loader's batches come from: its own workers, or a server."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

from tensorgen.faults import (
    Fault,
)
from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan import checkpoint
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.tasks import Mode


class BatchSequence(Protocol):
    """One order of batches."""

    batch_spec: BatchSpec

    def fetch(self, position: Position, *, ahead: bool, named: bool = False) -> LoadedBatch:
        """A batch. With `ahead`, those after it are made meanwhile. With `named`, it has its ids."""


class FullPassSegments(NamedTuple):
    """Every sample once: how many there are, what is not among them, and the courses that give them."""

    total: int
    failed: list[Fault]
    sequences: Generator[BatchSequence]


class BatchSource(BatchSequence, Protocol):
    """Any thread may ask it for a batch, or close it. As a course, it is the loader's epochs."""

    @property
    def pids(self) -> list[int]:
        """The live local workers."""

    def describe(self) -> dict[str, Any]:
        """The part of a state that is the same at every step."""

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> None:
        """Give the batches that a state was saved from, with another seed if there is one, or raise."""

    def full_pass(self, mode: Mode) -> FullPassSegments: ...

    def drain(self) -> None:
        """Empty the statistics queue."""

    def take_counters(self) -> tuple[int, dict[str, float]]:
        """The restarts and the workers' seconds since the last call."""

    def require_open(self) -> None: ...

    def close(self) -> None: ...
