"""The tasks of the batch job, and their results. Arrays of numbers travel as bytes, which pickle faster."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorgen.errors import Fault
from tensorgen.order.order import Planned, Position
from tensorgen.samples.mixture import Blend
from tensorgen.settings import Settings
from tensorgen.util.packing import Packing
from tensorgen.util.tree import Template
from tensorgen_workers.job import Death, Slot

#: The cause for an output that is missing in a way that its field allows, and so has been made all the same.
VOID = "it is missing"


class Shelf(NamedTuple):
    """A buffer of `capacity` decoded rows, or samples, of each of some origins, and a `Mark` for each."""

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
    #: Each is a first member, a number of members, and a first row of the shelf.
    runs: list[tuple[int, int, int]]
    part: int
    parts: int

    def __str__(self) -> str:
        return f"decoding the block at sample number {self.runs[0][0]}"


class Draw(NamedTuple):
    """Rows of a shelf, or the rows at which windows start, for some places of a piece. With no places, for all."""

    shelf: Shelf
    rows: bytes
    places: bytes | None


class Cache(NamedTuple):
    shelf: Shelf
    #: The member in the shelf's first row, and a `CacheUse` for each place of a piece.
    first: int
    uses: bytes


class Piece(NamedTuple):
    """What one selection gives to a batch. Origins that no draw covers are read from the files, or the cache."""

    part: int
    #: Its places in the batch, unless it has them all.
    places: bytes | None
    draws: list[Draw]
    cache: Cache | None


class MakeBatch(NamedTuple):
    """The result is `Made`."""

    epoch: int
    batch: int
    #: These come with the task and not with the job, so that one job serves every client of a server.
    seed: int
    rank: int
    samples: bytes
    turns: bytes | None
    slot: Slot
    pieces: list[Piece]
    mode: Mode
    #: Whether it is several batches as one. If any sample fails, that is refused whatever `on_error` says.
    bundle: bool

    @classmethod
    def of(
        cls,
        at: Position,
        settings: Settings,
        planned: Planned,
        slot: Slot,
        pieces: list[Piece],
        mode: Mode,
        bundle: bool = False,
    ) -> MakeBatch:
        turns = None if planned.turns is None else planned.turns.tobytes()
        return cls(*at, settings.seed, settings.rank, planned.samples.tobytes(), turns, slot, pieces, mode, bundle)

    def __str__(self) -> str:
        return f"batch {self.batch} of epoch {self.epoch}"


class Failure(NamedTuple):
    sample: int
    #: None for the sample's own.
    file: str | None
    dataset: str | None
    cause: str
    death: Death | None = None

    def fault(self, samples: Blend) -> Fault:
        return samples.fault(self.sample, self.dataset, self.cause, self.file)


class Contents(NamedTuple):
    """What a batch turned out to be, where that does not follow from its plan."""

    template: Template
    packing: Packing
    samples: bytes
    #: The packed arrays, if they did not fit their slot.
    overflow: bytearray | None
    repeated: int
    #: Whether a user's function drew from its generator. It is not looked at in training.
    random: bool
    #: When predicting: the outputs that could not be made, by their leaves before any transform.
    unlabelled: tuple[tuple[int, Failure], ...]


class Made(NamedTuple):
    bytes_read: int
    chunks_decoded: int
    #: The samples' rows for the statistics.
    seen: bytes = b""
    contents: Contents | None = None
    failures: tuple[Failure, ...] = ()
    #: Whether there is no batch, because of the first failure.
    refused: bool = False
