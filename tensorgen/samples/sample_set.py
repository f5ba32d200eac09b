"""The numbered samples of some files, with the fields that are made of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.processing_spec import Figures
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import ShardIndex
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.tree import Template


@dataclass(frozen=True, eq=False)
class SampleSet:
    """All the samples of a `SampleIndex`, with the bound fields to make of each and the sources that those read.

    `discovery.bind` makes it in the trainer, and workers build batches from a copy. A `Selection` picks some of its
    samples.
    """

    sample_index: SampleIndex
    #: The index of the samples' own files, and then one for each `file=` that pairs other files with them.
    indexes: tuple[ShardIndex, ...]
    #: A source's id is its position here.
    sources: tuple[ValueSource, ...]
    #: The structure of a batch. `fields` and `names` have an entry for each of its leaves, inputs first.
    template: Template
    fields: tuple[BoundField, ...]
    names: tuple[str, ...]
    input_count: int
    #: By the names of leaves, what their columns or codes stand for, where the files say. Workers go without.
    numbered_names: Mapping[str, NumberedNames | None]

    @cached_property
    def used_sources(self) -> list[int]:
        """The ids of the sources that are read, in the order of the fields."""
        return self.with_inputs(number for field in self.fields for number in field.source_ids)

    @cached_property
    def shared_sources(self) -> set[int]:
        """The ids of the sources whose values go into more than one field."""
        uses = Counter(number for field in self.fields for number in field.source_ids)
        return {number for number, count in uses.items() if count > 1}

    @cached_property
    def datasets(self) -> list[ShardedDataset]:
        """The HDF5 datasets and attributes that are read."""
        return [dataset for number in self.used_sources for dataset in self.sources[number].datasets]

    @cached_property
    def augments(self) -> list[str]:
        """The names of the fields that have augmentations of their own."""
        names = []
        for name, field in zip(self.names, self.fields, strict=True):
            function = self.source_of(field).function
            has_functions = field.processing.augment or (function and function.augments)
            if field.processing.has_random_ops or (field.processing.delivers == "values" and has_functions):
                names.append(name)
        return names

    @cached_property
    def calls_functions(self) -> bool:
        """Whether building a sample runs a function of the user's or an image's decoder, which may take any time."""
        reads = any(self.sources[number].function or self.sources[number].decoder for number in self.used_sources)
        return reads or any(field.processing.validate or field.processing.augment for field in self.fields)

    @cached_property
    def offsets_outside_windows(self) -> list[int]:
        """The offsets past the rows that the windows were laid out for. Only a field that is added later has any."""
        lowest, highest = self.sample_index.locator.window_reach
        arrays = (self.sources[number].offsets for number in self.used_sources)
        offsets = {offset for array in arrays if array is not None for offset in array.ravel().tolist()}
        return sorted(offset for offset in offsets if not lowest <= offset <= highest)

    def source_of(self, field: BoundField) -> ValueSource:
        """The source of a field, or the first of those that it stacks."""
        return self.sources[field.source_refs[0][0]]

    def with_inputs(self, source_ids: Iterable[int]) -> list[int]:
        """These ids of sources, each followed by the ids of those that it is derived from. None comes twice."""
        return list(dict.fromkeys(each for number in source_ids for each in (number, *self.sources[number].input_ids)))

    def datasets_of(self, field: BoundField) -> list[ShardedDataset]:
        """The HDF5 datasets and attributes that a field is read from."""
        source_ids = self.with_inputs(number for number, _ in field.source_refs)
        return [dataset for number in source_ids for dataset in self.sources[number].datasets]

    def figures_name(self, name: str) -> str:
        """The name of the leaf whose figures this leaf takes. It is its own, unless another in the batch gives them."""
        source = self.fields[self.names.index(name)].figures_from
        return source if isinstance(source, str) else name

    def with_figures(self, figures: Mapping[str, Figures]) -> SampleSet:
        """A copy in which each field that needs normalisation statistics has those under its name, if any."""
        fields = tuple(
            field.with_figures(figures[name]) if field.processing.needs_figures and name in figures else field
            for name, field in zip(self.names, self.fields, strict=True)
        )
        return replace(self, fields=fields)

    def with_fields(self, fields: Sequence[BoundField]) -> SampleSet:
        """A copy whose batches are a tuple of these fields, which must be bound to the same sources."""
        names = tuple(field.name for field in fields)
        template = (tuple(range(len(fields))),)
        return replace(
            self, template=template, fields=tuple(fields), names=names, input_count=len(fields), numbered_names={}
        )
