"""The tasks that the trainer's process sends to the workers, and the results that come back.

Arrays of numbers travel as bytes, which pickle faster. They are 64-bit integers unless a comment says otherwise.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorgen.faults import Cause, Fault
from tensorgen.order.order import BatchIndices, Position
from tensorgen.plan.chunk_sharing import ChunkCacheRef
from tensorgen.ragged import RaggedArray
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.util.arrays import DType, Integers
from tensorgen.util.packing import ArrayPacking
from tensorgen.util.tree import Template
from tensorgen_workers.job import Slot


class BlockBufferRef(NamedTuple):
    """A reference to a block buffer or a row cache, by which a worker finds its arrays.

    The memory holds `capacity` decoded entries from each of some value sources, and a `RowStatus` for each entry.
    """

    slot: Slot
    #: The component of the mixture whose samples it holds.
    component: int
    source_ids: tuple[int, ...]
    capacity: int
    #: Whether an entry is a stored row, as in a block buffer, or a whole sample, as in a row cache.
    by_row: bool


class Mode(IntEnum):
    """What batches are made for, which decides on augmentation and on what becomes of a sample that fails."""

    TRAIN = 0
    #: With no augmentation, and no sample standing in for another.
    EVAL = 1
    #: As `EVAL`, and a sample whose outputs fail is still delivered.
    PREDICT = 2


class RowStatus(IntEnum):
    """How the decoding of a row went. The worker that decodes it notes this in the block buffer, for batches to see."""

    OK = 0
    #: Decoding failed. A batch that needs the row reads it again, and so learns why.
    FAILED = 1
    #: Decoding it killed or stalled the workers that tried, so it is not read again.
    FATAL = 2


class CacheUse(IntEnum):
    """What a worker does with the row cache for one sample of a batch. `RowCache` decides it."""

    #: Read the sample from its sources: it is outside the cache's range, or another task is writing it.
    NONE = 0
    #: Read it from its sources, and copy it into the cache.
    WRITE = 1
    #: Take it from the cache.
    READ = 2


class DecodeTask(NamedTuple):
    """A task that decodes some blocks, or one band of them, into a block buffer.

    Its result is the number of bytes read and of chunks decoded.
    """

    buffer: BlockBufferRef
    #: For each run of samples: its first selected index, its number of samples, and its first row in the buffer.
    runs: list[tuple[int, int, int]]
    #: Which band this task decodes, of the `band_count` that the runs are divided into.
    band: int
    band_count: int

    def __str__(self) -> str:
        return f"decoding the block at sample number {self.runs[0][0]}"


class BufferRows(NamedTuple):
    """The rows that a batch copies from one block buffer."""

    buffer: BlockBufferRef
    #: Each sample's row in the buffer or, for windows, the row at which it starts.
    rows: bytes
    #: Which of the component's samples in this batch they are for. None for all of them.
    batch_rows: bytes | None


class CacheRequest(NamedTuple):
    """A worker's instructions for the row cache, for the samples that one component gives to a batch."""

    buffer: BlockBufferRef
    #: The selected index of the sample in the cache's first row.
    first: int
    #: A `CacheUse` for each sample, one byte each.
    uses: bytes


class RaggedCacheRequest(NamedTuple):
    """A worker's instructions for the ragged cache, for one source and one component's samples in a batch."""

    slot: Slot
    source_id: int
    #: Whether the values of the other samples should come back with the result.
    wants_values: bool
    #: The samples that the cache has: their type, and each one's batch row, first byte and shape.
    dtype: DType | None = None
    batch_rows: bytes = b""
    offsets: bytes = b""
    shapes: bytes = b""


class ValuesToCache(NamedTuple):
    """One source's values for some samples, which a worker sends for the ragged cache."""

    component: int
    source_id: int
    selected: Integers
    values: RaggedArray


class ComponentRows(NamedTuple):
    """The rows of a batch that one component fills, and where a worker finds their values.

    Sources that `buffer_rows` do not cover are read from the files, or from the cache.
    """

    component: int
    #: None if it fills the whole batch.
    batch_rows: bytes | None
    buffer_rows: list[BufferRows]
    cache: CacheRequest | None
    ragged_caches: tuple[RaggedCacheRequest, ...] = ()
    #: For a pool, the samples' selected indices in that.
    selected: bytes | None = None


class BatchTask(NamedTuple):
    """A task that makes one batch, or a bundle of consecutive batches, in `slot`. Its result is a `BatchResult`."""

    epoch: int
    batch: int
    #: These come with the task and not with the job, so that one job serves every client of a server.
    seed: int
    rank: int
    #: Each sample's number in the mixture.
    samples: bytes
    #: In a mix, for each sample, how often its component had been used up before.
    repeats: bytes | None
    slot: Slot
    components: list[ComponentRows]
    mode: Mode
    #: Several make a bundle. If any sample fails, so does the bundle, whatever `on_error` says.
    batches: int
    chunk_cache: ChunkCacheRef | None

    @classmethod
    def of(
        cls,
        position: Position,
        settings: Settings,
        indices: BatchIndices,
        slot: Slot,
        components: list[ComponentRows],
        mode: Mode,
        chunk_cache: ChunkCacheRef | None,
        batches: int = 1,
    ) -> BatchTask:
        repeats = None if indices.repeats is None else indices.repeats.tobytes()
        samples = indices.samples.tobytes()
        return cls(
            *position, settings.seed, settings.rank, samples, repeats, slot, components, mode, batches, chunk_cache
        )

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class SampleFailure(NamedTuple):
    """A worker's report of why a sample failed. The trainer's process, which knows the ids, makes a `Fault` of it."""

    #: Its number in the mixture.
    sample: int
    #: The file at fault, or None if that is the sample's own file.
    file: str | None
    dataset: str | None
    cause: Cause

    def fault(self, mixture: Mixture) -> Fault:
        return mixture.fault(self.sample, self.dataset, self.cause, self.file)


class BatchContents(NamedTuple):
    """A description of a batch that does not follow from its plan: after transforms, padding or failed samples."""

    template: Template
    packing: ArrayPacking
    #: The numbers of the samples that it really holds.
    samples: bytes
    #: The packed arrays, if they did not fit their slot.
    overflow: bytearray | None
    #: How many of its samples replace ones that failed.
    repeated: int
    #: Whether a transform drew from its generator. This is not checked in training.
    drew_randomly: bool
    #: When predicting: the outputs that could not be made, by their leaves before any transform.
    unlabelled: tuple[tuple[int, SampleFailure], ...]


class BatchResult(NamedTuple):
    """A worker's answer to a `BatchTask`. The batch's arrays are not in it, but in the task's slot, if they fit."""

    bytes_read: int
    chunks_decoded: int
    #: A summary row of 64-bit floats for each sample.
    summary_rows: bytes = b""
    #: None if the batch is just as it was planned.
    contents: BatchContents | None = None
    failures: tuple[SampleFailure, ...] = ()
    #: Whether there is no batch, because of the first of `failures` or because a bundle had a failure.
    failed: bool = False
    to_cache: tuple[ValuesToCache, ...] = ()
    #: What messages call the user's functions that gave two results for one sample.
    unrepeatable: tuple[str, ...] = ()
