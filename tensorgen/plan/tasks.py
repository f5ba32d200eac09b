"""The tasks of the batch job, and their results. Arrays of numbers travel as bytes, which pickle faster."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorgen.faults import (
    Cause,
    Fault,
)
from tensorgen.order.order import BatchIndices, Position
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.util.packing import ArrayPacking
from tensorgen.util.tree import Template
from tensorgen_workers.job import Slot


class BlockBufferRef(NamedTuple):
    """A buffer of `capacity` decoded rows, or samples, of each of some origins, and a `RowStatus` for each."""

    slot: Slot
    #: The number of the selection that they belong to.
    component: int
    source_ids: tuple[int, ...]
    capacity: int
    by_row: bool


class Mode(IntEnum):
    TRAIN = 0
    #: With no augmentation, and no sample standing in for another.
    EVAL = 1
    #: The same, and a sample whose outputs fail is still delivered.
    PREDICT = 2


class RowStatus(IntEnum):
    OK = 0
    #: Decoding failed. A batch that needs the row reads it again, and so learns why.
    FAILED = 1
    FATAL = 2


class CacheUse(IntEnum):
    NONE = 0
    WRITE = 1
    READ = 2


class DecodeTask(NamedTuple):
    """Fill one part of some rows of a shelf. The result is the bytes read and the chunks decoded."""

    buffer: BlockBufferRef
    #: Each is a first member, a number of members, and a first row of the shelf.
    runs: list[tuple[int, int, int]]
    band: int
    band_count: int

    def __str__(self) -> str:
        return f"decoding the block at sample number {self.runs[0][0]}"


class BufferRows(NamedTuple):
    """Rows of a shelf, or the rows at which windows start, for some places of a piece. With no places, for all."""

    buffer: BlockBufferRef
    rows: bytes
    batch_rows: bytes | None


class CacheRequest(NamedTuple):
    buffer: BlockBufferRef
    #: The member in the shelf's first row, and a `CacheUse` for each place of a piece.
    first: int
    uses: bytes


class ComponentRows(NamedTuple):
    """What one selection gives to a batch. Origins that no draw covers are read from the files, or the cache."""

    component: int
    #: Its places in the batch, unless it has them all.
    batch_rows: bytes | None
    buffer_rows: list[BufferRows]
    cache: CacheRequest | None


class BatchTask(NamedTuple):
    """The result is `BatchResult`."""

    epoch: int
    batch: int
    #: These come with the task and not with the job, so that one job serves every client of a server.
    seed: int
    rank: int
    samples: bytes
    repeats: bytes | None
    slot: Slot
    components: list[ComponentRows]
    mode: Mode
    #: Whether it is several batches as one. If any sample fails, that is refused whatever `on_error` says.
    bundle: bool

    @classmethod
    def of(
        cls,
        at: Position,
        settings: Settings,
        indices: BatchIndices,
        slot: Slot,
        components: list[ComponentRows],
        mode: Mode,
        bundle: bool = False,
    ) -> BatchTask:
        repeats = None if indices.repeats is None else indices.repeats.tobytes()
        return cls(
            *at, settings.seed, settings.rank, indices.samples.tobytes(), repeats, slot, components, mode, bundle
        )

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class SampleFailure(NamedTuple):
    sample: int
    #: None for the sample's own.
    file: str | None
    dataset: str | None
    cause: Cause

    def fault(self, samples: Mixture) -> Fault:
        return samples.fault(self.sample, self.dataset, self.cause, self.file)


class BatchContents(NamedTuple):
    """What a batch turned out to be, where that does not follow from its plan."""

    template: Template
    packing: ArrayPacking
    samples: bytes
    #: The packed arrays, if they did not fit their slot.
    overflow: bytearray | None
    repeated: int
    #: Whether a user's function drew from its generator. It is not looked at in training.
    random: bool
    #: When predicting: the outputs that could not be made, by their leaves before any transform.
    unlabelled: tuple[tuple[int, SampleFailure], ...]


class BatchResult(NamedTuple):
    bytes_read: int
    chunks_decoded: int
    #: The samples' rows for the statistics.
    summary_rows: bytes = b""
    contents: BatchContents | None = None
    failures: tuple[SampleFailure, ...] = ()
    #: Whether there is no batch, because of the first failure.
    failed: bool = False
