"""The tasks of the batch job, and their results. Arrays of numbers travel as bytes, which pickle faster."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorgen.errors import Fault
from tensorgen.order.order import BatchIndices, Position
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.util.packing import ArrayPacking
from tensorgen.util.tree import Template
from tensorgen_workers.job import Slot, WorkerLoss

#: The cause for an output that is missing in a way that its field allows, and so has been made all the same.
VOID = "it is missing"


class BlockBufferRef(NamedTuple):
    """A buffer of `capacity` decoded rows, or samples, of each of some origins, and a `RowStatus` for each."""

    slot: Slot
    #: The number of the selection that they belong to.
    part: int
    origins: tuple[int, ...]
    capacity: int
    by_row: bool


class Mode(IntEnum):
    TRAIN = 0
    #: With no augmentation, and no sample standing in for another.
    WHOLE = 1
    #: The same, and a sample whose outputs fail is still delivered.
    PREDICT = 2


class RowStatus(IntEnum):
    SOUND = 0
    #: Decoding failed. A batch that needs the row reads it again, and so learns why.
    FAILED = 1
    DEADLY = 2


class CacheUse(IntEnum):
    NONE = 0
    WRITE = 1
    READ = 2


class DecodeTask(NamedTuple):
    """Fill one part of some rows of a shelf. The result is the bytes read and the chunks decoded."""

    shelf: BlockBufferRef
    #: Each is a first member, a number of members, and a first row of the shelf.
    runs: list[tuple[int, int, int]]
    part: int
    parts: int

    def __str__(self) -> str:
        return f"decoding the block at sample number {self.runs[0][0]}"


class BufferRows(NamedTuple):
    """Rows of a shelf, or the rows at which windows start, for some places of a piece. With no places, for all."""

    shelf: BlockBufferRef
    rows: bytes
    places: bytes | None


class CacheRequest(NamedTuple):
    shelf: BlockBufferRef
    #: The member in the shelf's first row, and a `CacheUse` for each place of a piece.
    first: int
    uses: bytes


class ComponentRows(NamedTuple):
    """What one selection gives to a batch. Origins that no draw covers are read from the files, or the cache."""

    part: int
    #: Its places in the batch, unless it has them all.
    places: bytes | None
    draws: list[BufferRows]
    cache: CacheRequest | None


class BatchTask(NamedTuple):
    """The result is `BatchResult`."""

    epoch: int
    batch: int
    #: These come with the task and not with the job, so that one job serves every client of a server.
    seed: int
    rank: int
    samples: bytes
    turns: bytes | None
    slot: Slot
    pieces: list[ComponentRows]
    mode: Mode
    #: Whether it is several batches as one. If any sample fails, that is refused whatever `on_error` says.
    bundle: bool

    @classmethod
    def of(
        cls,
        at: Position,
        settings: Settings,
        planned: BatchIndices,
        slot: Slot,
        pieces: list[ComponentRows],
        mode: Mode,
        bundle: bool = False,
    ) -> BatchTask:
        turns = None if planned.turns is None else planned.turns.tobytes()
        return cls(*at, settings.seed, settings.rank, planned.samples.tobytes(), turns, slot, pieces, mode, bundle)

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class SampleFailure(NamedTuple):
    sample: int
    #: None for the sample's own.
    file: str | None
    dataset: str | None
    cause: str
    death: WorkerLoss | None = None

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
    seen: bytes = b""
    contents: BatchContents | None = None
    failures: tuple[SampleFailure, ...] = ()
    #: Whether there is no batch, because of the first failure.
    refused: bool = False
