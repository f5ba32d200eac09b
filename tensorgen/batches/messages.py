"""The tasks of the batch job, and their results. Arrays of numbers travel as bytes, which pickle faster."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorgen.batches.packing import Packing
from tensorgen.samples.structure import Template
from tensorgen_workers.job import Death, Slot


class Shelf(NamedTuple):
    """A buffer of decoded samples: `capacity` rows of each of some sources, and a `Mark` for each row."""

    slot: Slot
    sources: tuple[int, ...]
    capacity: int


class Mark(IntEnum):
    SOUND = 0
    #: Decoding failed. A batch that needs the row reads it again, and so learns why.
    FAILED = 1
    DEADLY = 2


class CacheUse(IntEnum):
    NONE = 0
    WRITE = 1
    READ = 2


class Decode(NamedTuple):
    """Fill one part of some rows of a shelf. The result is the bytes read and the chunks decoded."""

    shelf: Shelf
    #: Each is a first sample, a number of samples, and a first row of the shelf.
    runs: list[tuple[int, int, int]]
    part: int
    parts: int

    def __str__(self) -> str:
        return f"decoding the block at sample number {self.runs[0][0]}"


class Draw(NamedTuple):
    """Rows of a shelf, for some places in a batch. With no places, for all of them."""

    shelf: Shelf
    rows: bytes
    places: bytes | None


class MakeBatch(NamedTuple):
    """The result is `Made`. Sources that no draw covers are read from the files, or from the cache."""

    epoch: int
    batch: int
    samples: bytes
    slot: Slot
    draws: list[Draw]
    #: The cache's shelf, its first sample, and a `CacheUse` for each place.
    cache: tuple[Shelf, int, bytes] | None
    #: Whether this is for predictions, where no sample may stand in for another.
    predicting: bool
    #: Whether it is several batches as one. If any sample fails, that is refused whatever `on_error` says.
    bundle: bool

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class Failure(NamedTuple):
    sample: int
    dataset: str | None
    cause: str
    death: Death | None = None


class Contents(NamedTuple):
    """What a batch turned out to be, where that does not follow from its plan."""

    template: Template
    packing: Packing
    samples: bytes
    #: The packed arrays, if they did not fit their slot.
    overflow: bytearray | None
    repeated: int
    #: Whether a user's function drew from its generator. It is looked at only when predicting.
    random: bool


class Made(NamedTuple):
    bytes_read: int
    chunks_decoded: int
    contents: Contents | None = None
    failures: tuple[Failure, ...] = ()
    #: Whether there is no batch, because of the first failure.
    refused: bool = False
