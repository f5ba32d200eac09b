"""The contract for a convention: it recognises its objects in a scan, and makes the source that reads them."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.field import Field
from tensorgen.fields.source_spec import Features
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import DatasetIndex, DatasetKey, ShardIndex
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.derived_source import Input
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.locator import SampleLocator
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import DType, Integers


class MeaningRequest(NamedTuple):
    """The arguments of a `Field` that a convention goes by. Fields that agree in them share a source."""

    #: What its `decode` is: None if it has none, False, "cf", or else "image" or "function".
    decode: str | bool | None
    features: Features | None
    member: str | None
    classes: tuple[Any, ...] | range | None
    dtype: DType | None
    sentinels: tuple[Any, ...]
    #: Whether a missing value is delivered or flagged, and does not fail its sample.
    allows_missing: bool

    @property
    def asks_for_column(self) -> bool:
        """Whether it takes a column's values, and not the stored numbers, a member or some features."""
        return self.decode is not False and self.member is None and self.features is None

    @classmethod
    def of(cls, field: Field, member: str | None) -> MeaningRequest:
        source_spec, processing = field._source_spec, field._processing
        return cls(
            source_spec.decoding or source_spec.interpret,
            source_spec.features,
            member,
            None if processing.bins is not None else processing.classes,
            processing.dtype,
            processing.sentinels,
            processing.missing is not None or processing.delivers != "values",
        )


def features_text(features: Features | None) -> str:
    """A field's `features` as a conversion's description has it. A list may be long, and is given by its hash."""
    if features is None or isinstance(features, str):
        return f"features={features}" if features else ""
    return f"features={len(features)} names ({hashlib.sha256(ascii(features).encode()).hexdigest()[:12]})"


class ShardMeanings(NamedTuple):
    """The distinct meanings that one convention has noted of a dataset, across the shards."""

    #: The details of each. None stands for the shards that have the dataset, and do not follow the convention.
    details: list[dict[str, Any] | None]
    #: For each shard, the number of its meaning, or `NO_RULE` if it lacks the dataset.
    of_shard: Integers
    #: For each meaning, its first shard in words.
    examples: list[str]


@dataclass(frozen=True)
class Binding:
    """All that a convention is given to make the source of one field's dataset."""

    request: MeaningRequest
    key: DatasetKey
    #: The index that has the dataset, and its companions.
    index: ShardIndex
    locator: SampleLocator
    #: Makes the source that reads the dataset as it is stored. With `whole_rows`, that leaves `part` to be taken later.
    stored_source: Callable[..., Hdf5Source]
    #: Makes a companion readable, by rows along its first axis.
    companion: Callable[[DatasetKey], ShardedDataset]
    #: Logs a warning, unless it has been given for these samples.
    warn: Callable[[str], None]
    #: The same for a finding and its cure. The findings of all the fields that share a cure make one warning.
    warn_with_others: Callable[[str, str], None]
    #: Notes what the delivered columns or codes stand for, which the sources of a mix must agree on.
    note_names: Callable[[NumberedNames], None]
    #: How the field cuts the dataset into samples.
    sample_slice: SampleSlice
    #: For a `DerivedSource`: divides some shards into those that store these companions alike, each with its inputs.
    inputs: Callable[[Sequence[DatasetKey], Integers], list[tuple[Integers, list[Input]]]]

    @property
    def dataset_index(self) -> DatasetIndex:
        return self.index.datasets[self.key]

    def shapes_of_first_axis(self) -> set[PartialShape]:
        """What a sample has of the dataset's first axis, among the shards: no axis if it is a row, and else all."""
        if self.sample_slice.axis not in (0, None) or self.sample_slice.patch:
            raise ConfigError(
                f"{self.key.name()!r} is read by rows, so it cannot go with Patches or with another axis. "
                "For runs of rows, pass layout=Windows(...)."
            )
        formats = self.dataset_index.formats
        return {each.shape[:1] if self.sample_slice.axis is None else () for each in formats if not each.fault}

    def meanings(self, convention: Convention) -> ShardMeanings:
        numbers: dict[Meaning | None, int] = {}
        of_format = []
        for dataset_format in self.dataset_index.formats:
            meaning = dataset_format.meaning
            own = meaning if meaning is not None and meaning.convention == convention.name else None
            of_format.append(NO_RULE if dataset_format.fault else numbers.setdefault(own, len(numbers)))
        of_shard = self.dataset_index.per_shard(of_format)
        distinct, firsts = np.unique(of_shard, return_index=True)
        examples = [self.index.where(shard) for shard in firsts[distinct != NO_RULE].tolist()]
        return ShardMeanings([None if each is None else each.details() for each in numbers], of_shard, examples)


class Convention(ABC):
    """A way of storing data on top of HDF5. Each is listed in `registry.py`.

    A path that reads as a plain dataset must keep its values, unless the field asks for their meaning.
    """

    #: What its meanings are marked with, and what `inspect` calls it.
    name: ClassVar[str]
    #: Whether the first axis of its objects always runs over samples, so that layout="auto" need not ask.
    has_rows: ClassVar[bool] = False

    @abstractmethod
    def recognise(self, found: FoundObject) -> Recognised | None:
        """Say what an object means, if it follows this convention. Raises `ReadError` if it must not be read.

        A worker calls it for every dataset that it scans, so it looks at `found` before it asks anything of h5py.
        """

    def is_asked_for(self, request: MeaningRequest) -> bool:
        """Whether a field names this convention, which then makes its source even if no shard follows it."""
        return False

    def gives_one_shape(self, request: MeaningRequest) -> bool:
        """Whether its source for this field gives one shape, though the shards store several."""
        return False

    def gives_one_type(self, request: MeaningRequest, dataset_index: DatasetIndex) -> bool:
        """Whether its source for this field gives one type, though no type holds all that the shards store."""
        return False

    def runs_over_samples(self, dataset_index: DatasetIndex) -> bool:
        """`has_rows`, for one dataset."""
        return self.has_rows

    def companions(self, key: DatasetKey, meaning: Meaning) -> tuple[DatasetKey, ...]:
        """The other datasets that its source reads in the shards with this meaning, which a second scan finds."""
        return ()

    @abstractmethod
    def source(self, binding: Binding) -> ValueSource | None:
        """The source for a field, or None if the field is to have the stored values. It may warn, or refuse the field.

        The trainer's process calls it if any shard follows the convention. If the request has a member, the source's
        conversion takes that from the records.
        """
