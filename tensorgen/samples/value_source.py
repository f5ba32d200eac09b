"""The contract for whatever a field's values are read from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.requests import RowRequest, RowRun, RunRequest
from tensorgen.order.blocks import Chunking
from tensorgen.ragged import SampleValues
from tensorgen.samples.conversion import Conversion
from tensorgen.samples.locator import LocatedSamples, SampleLocator
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.read_function import ReadFunction
from tensorgen.util.arrays import Array, Flags, Integers, Shape


class Decoder(NamedTuple):
    """What a field's `decode` does to each stored value."""

    #: The user's function, or None for JPEG and PNG.
    function: Callable[[Any], Any] | None
    #: The member of the records that is decoded, if they are records.
    member: str | None
    #: Whether a PNG with a palette gives its indices, as a map of classes, and not their colours.
    keeps_palette_indices: bool
    #: Whether the values are opaque, and have been read as rows of bytes.
    is_opaque: bool = False


class ValueSource(ABC):
    """Where a field's stored values come from, such as a dataset, a table's column or a user's function.

    The planner, the workers and the commands know a source only by this class, so a new kind of source is a subclass,
    the argument of `Field` that asks for it, and the code in `discovery/bind.py` that makes it. The defaults are for
    one that reads no file.

    Args:
        name: What messages call it.
        spec: The shape and the type of one sample's value, as far as they are known.
        sample_bytes: What one sample's value takes, or 0 if that is unknown.
        dense: Whether all values have one shape and type, so that a batch of them is one array. Otherwise a batch
            is an array of objects, with None for a sample that has no value.
    """

    #: The HDF5 datasets and attributes that it reads.
    datasets: tuple[ShardedDataset, ...] = ()
    #: The user's function that gives its values. The worker calls it for each sample, with the sample's file open.
    function: ReadFunction | None = None
    #: What the worker does to the rows that it has read, and then to each of them. `spec` and `dense` are of the
    #: values before either.
    conversion: Conversion | None = None
    decoder: Decoder | None = None
    #: In windows, the rows that it takes, counted from a window's start: one number, or an array of them.
    offsets: Integers | None = None
    #: Whether it reads only the field's `part`, so that processing has nothing left to cut.
    applies_part = False
    #: If it is a `DerivedSource`, the ids of the sources that it is made from.
    input_ids: tuple[int, ...] = ()

    def __init__(self, name: str, spec: ArraySpec, sample_bytes: int, *, dense: bool) -> None:
        self.name = name
        self.spec = spec
        self.sample_bytes = sample_bytes
        self.dense = dense

    @abstractmethod
    def read(self, samples: LocatedSamples, out: Array) -> Sequence[RowRequest]:
        """Put into `out` what is known without reading, and give the reads that will fill the rest.

        The caller carries out all sources' reads together, so that each file is opened once.
        """

    @property
    def varies(self) -> bool:
        """Whether its values are those of one dataset, and differ in shape or are decoded.

        They have no array to fill beforehand, so the worker reads them by `rows_to_read`, and not by `read`.
        """
        return False

    @property
    def converted_spec(self) -> ArraySpec:
        """The shape and the type of one sample's value after any conversion."""
        if self.conversion is None:
            return self.spec
        shape, dtype = self.conversion.row_spec.shape, self.conversion.row_spec.dtype
        return ArraySpec(shape if shape is None or self.offsets is None else self.offsets.shape + shape, dtype)

    @property
    def description(self) -> str:
        """The `Field` arguments that have a convention convert its values, as for a `Conversion`."""
        return "" if self.conversion is None else self.conversion.description

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        """A field's processing, changed to suit its values, as by a sentinel for what is missing."""
        return processing if self.conversion is None else self.conversion.adapted(processing)

    @property
    def cacheable(self) -> bool:
        """Whether the row cache should keep its values."""
        return self.dense and not self.varies

    @property
    def complete(self) -> bool:
        """Whether it is dense, and every sample has a value."""
        return self.dense

    @property
    def known_values(self) -> tuple[Array, ...]:
        """The arrays that it holds and no HDF5 file does. By them a server's clients notice other labels."""
        return ()

    def absent(self, samples: LocatedSamples) -> Flags | None:
        """Which of these samples have no value. None if all have, or if reading marks the others with None."""
        return None

    def samples_without_value(self, locator: SampleLocator) -> RangeSet:
        """The single samples that are known at start-up to have no value. Discovery finds whole shards itself."""
        return EMPTY_SET

    def why_no_value(self, sample: LocatedSamples) -> Cause:
        """The cause to report for a sample that `samples_without_value` lists."""
        return Cause(FaultKind.NO_VALUE, f"it has no value in {self.name}")

    def chunking(self, shards: Integers) -> Chunking:
        """How its rows share chunks in these shards. Where they do, it is decoded in blocks, by the methods below."""
        return Chunking(0, np.ones(len(shards), np.int64))

    @property
    def block_key(self) -> Hashable | None:
        """What its blocks would hold, if that is decoded rows. Sources with equal keys share one decoding."""
        return None

    @property
    def row_shape(self) -> Shape:
        """The shape of one row of a block. In windows, a sample is several rows."""
        return self.spec.whole_shape or ()

    def unpadded(self, rows: Array) -> SampleValues:
        """For a source that `varies`: the values in rows that it has padded to one size, so that they fit blocks."""
        return rows

    def rows_to_read(self, samples: LocatedSamples) -> Integers:
        """For each sample, its row or the rows of its window."""
        return samples.rows

    def shards_to_read(self, samples: LocatedSamples) -> Integers:
        """The shard of each sample or, in windows, of each of its rows."""
        if self.offsets is None:
            return samples.shards
        locator = samples.locator
        return locator.stored_rows(samples.shards, locator.window_rows(samples.shards, samples.rows, self.offsets))[0]

    def patch_padding(self, shards: Integers) -> list[Flags | None] | None:
        """For a patch of each of these shards, which elements lie past the volume's end. None stands for none."""
        return None

    def read_block(self, runs: Sequence[RowRun], out: Array) -> Sequence[RunRequest]:
        """The reads that decode these runs of rows into the block buffer `out`."""
        raise NotImplementedError(f"{type(self).__name__} does not say that its rows share chunks.")
