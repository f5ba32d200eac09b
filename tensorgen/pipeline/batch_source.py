"""The protocols for where a loader's batches come from: its own workers, or a server."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

from tensorgen.faults import Fault
from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan import checkpoint
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.tasks import Mode


class BatchSequence(Protocol):
    """A series of batches that can be fetched by position: a loader's epochs, or one segment of a full pass."""

    batch_spec: BatchSpec

    def fetch(self, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        """Return the batch at `position`. With `prefetch`, prefetch those after it. With `with_ids`, it has its ids."""


class FullPassSegments(NamedTuple):
    """A full pass that is ready to be read, as `BatchSource.full_pass` returns it."""

    #: The number of samples in all the segments.
    total: int
    #: The files and samples that were left out beforehand.
    left_out: list[Fault]
    #: The batches of each segment in turn. Closing it releases whatever the pass has started.
    sequences: Generator[BatchSequence]


class BatchSource(BatchSequence, Protocol):
    """The provider of a loader's batches, which hides whether they are made locally or by a server.

    `LocalBatchSource` and `RemoteBatchSource` implement it. As a `BatchSequence`, it is the loader's epochs. Any thread
    may ask it for a batch, or close it.
    """

    #: The epoch whose rest it gives in place of that epoch's last batches, since it has resumed it with other sizes.
    resized: checkpoint.ResizedEpoch | None

    @property
    def pids(self) -> list[int]:
        """The process ids of the live local workers."""

    def describe(self) -> dict[str, Any]:
        """The entries of a checkpoint that are the same at every step."""

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> Position:
        """Prepare to give the samples that follow `state`, and return their position. Raises if it does not fit.

        `seed` replaces the source's own, unless it is None.
        """

    def full_pass(self, mode: Mode) -> FullPassSegments:
        """Prepare to read every sample once, in file order, apart from the epochs."""

    def drain(self) -> None:
        """Empty the statistics queue."""

    def take_counters(self) -> tuple[int, dict[str, float]]:
        """Return the number of worker restarts, and the workers' seconds by phase, since the last call."""

    def require_open(self) -> None: ...

    def close(self) -> None: ...
