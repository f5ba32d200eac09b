"""What a loader draws from: one selection of samples, or a mixture of several."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, Fault
from tensorgen.fields.array_spec import ArraySpec, common_shape
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import promote
from tensorgen.hdf5.index import ShardIndex
from tensorgen.samples.bucket_values import BucketValues
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.tree import LeafPath, Template, keyed_leaves

_FIELDS_SHOWN = 6


@dataclass(frozen=True, eq=False)
class Mixture:
    """The selections that a loader draws from, called its components. Usually there is only one.

    `Samples` and loaders each hold one in the trainer, and workers get the copy that `for_workers` makes. Its methods
    number the samples by their selected indices, with the components end to end.
    """

    components: tuple[Selection, ...]
    #: How many samples each component gives to an epoch. None for a single selection that is taken as it is.
    counts: tuple[int, ...] | None = None
    #: The values of a loader's `bucket_by`. Workers go without.
    bucket_values: BucketValues | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.components, self.counts)

    def __len__(self) -> int:
        """How many samples an epoch has."""
        return len(self.components[0]) if self.counts is None else sum(self.counts)

    def __str__(self) -> str:
        shown = [f"{field.name} {spec}" for field, spec in zip(self.fields, self.specs, strict=True)]
        shown = list(dict.fromkeys(shown))
        fields = ", ".join(shown[:_FIELDS_SHOWN])
        if len(shown) > _FIELDS_SHOWN:
            fields += f" and {len(shown) - _FIELDS_SHOWN} more"
        if self.is_draw:
            return f"{len(self):,} samples an epoch, drawn from {len(self.components[0]):,}: {fields}"
        if self.counts is not None:
            return f"{len(self):,} samples an epoch, mixed from {len(self.components):,} sources: {fields}"
        (component,) = self.components
        files = len(np.unique(component.sample_set.sample_index.shards.file_of_shard[component.shards]))
        layout = component.sample_set.sample_index.locator.layout
        return f"{len(self):,} samples in {files:,} file{'s' if files > 1 else ''} (layout {layout!r}): {fields}"

    @property
    def is_draw(self) -> bool:
        """Whether it is what `Samples.draw` gives, and has not been mixed with others."""
        return self.counts is not None and len(self.components) == 1 and self.components[0].draw is not None

    @cached_property
    def starts(self) -> Integers:
        """The number of each component's first sample, and then the number of samples."""
        return starts_of(list(map(len, self.components)))

    @cached_property
    def sample_sets(self) -> list[SampleSet]:
        """The distinct sample sets that the components select from."""
        return list(dict.fromkeys(component.sample_set for component in self.components))

    @cached_property
    def template(self) -> Template:
        return self.sample_sets[0].template

    @property
    def fields(self) -> tuple[BoundField, ...]:
        return self.sample_sets[0].fields

    @cached_property
    def specs(self) -> list[ArraySpec]:
        """The array spec of each leaf, over all the components. Raises if they cannot share a batch."""
        for sample_set in self.sample_sets[1:]:
            if list(keyed_leaves(sample_set.template)) != list(keyed_leaves(self.template)):
                raise ConfigError(
                    "The sources of a mix must have the same structure of inputs and outputs, in the same order, "
                    f"but one has {self.sample_sets[0].names} and another {sample_set.names}."
                )
        return [
            _common_spec(fields) for fields in zip(*(sample_set.fields for sample_set in self.sample_sets), strict=True)
        ]

    @cached_property
    def padding(self) -> dict[LeafPath, Any]:
        """The leaves that are padded to the longest in their batch, each with the value to pad with."""
        leaves = keyed_leaves(self.template)
        return {key: self.fields[leaf].padding for key, leaf in leaves if self.fields[leaf].to_longest}

    @cached_property
    def summary_columns(self) -> dict[int, slice]:
        """For each leaf that has a summary, its columns of a sample's summary row.

        A leaf has one only if it is summarised alike in every component.
        """

        def summarised_as(field: BoundField) -> Any:
            return field.summary_spec, field.processing.classes, field.processing.one_hot_names

        columns = {}
        start = 0
        for leaf, field in enumerate(self.fields):
            if field.summary_spec is not None and all(
                summarised_as(sample_set.fields[leaf]) == summarised_as(field) for sample_set in self.sample_sets
            ):
                columns[leaf] = slice(start, start + field.summary_spec.width)
                start += field.summary_spec.width
        return columns

    @cached_property
    def summary_width(self) -> int:
        return max((columns.stop for columns in self.summary_columns.values()), default=0)

    @property
    def faults(self) -> list[Fault]:
        """The faults of the shards and the samples that were left out before any epoch."""
        return list(
            dict.fromkeys(
                fault for component in self.components for fault in (*component.left_out.values(), *component.excluded)
            )
        )

    @property
    def left_out(self) -> dict[str, Fault]:
        """The shards that were left out, by keys that in a mixture begin with their component's number."""
        return {
            self._prefix(number) + key: fault
            for number, component in enumerate(self.components)
            for key, fault in component.left_out.items()
        }

    def selection(self, number: int) -> Selection:
        """A component, or a pool. Pools are numbered after the components."""
        count = len(self.components)
        return self.components[number] if number < count else self._pools[number - count]

    def pool_of(self, sample_set: SampleSet) -> int:
        """The number of a sample set's pool: the selection of all that its components have."""
        return len(self.components) + self.sample_sets.index(sample_set)

    @cached_property
    def _pools(self) -> list[Selection]:
        return [
            Selection(sample_set, RangeSet.union([c.numbers for c in self.components if c.sample_set is sample_set]))
            for sample_set in self.sample_sets
        ]

    def component_of(self, sample: int) -> int:
        return int(self.starts.searchsorted(sample, "right")) - 1

    def ids(self, samples: Integers) -> list[str]:
        ids = np.empty(len(samples), object)
        components = self.starts.searchsorted(samples, "right") - 1
        for number in np.unique(components).tolist():
            component, in_component = self.components[number], components == number
            ids[in_component] = component.sample_set.sample_index.ids(
                component.numbers.at(samples[in_component] - self.starts[number])
            )
        return ids.tolist()  # type: ignore[no-any-return,unused-ignore]

    def places(self, samples: Integers) -> Integers | None:
        """Where these samples stand in the order that the user selected. None if that is file order, or for a mix."""
        places = self.components[0].places if self.counts is None else None
        return None if places is None else places[samples]

    def fault(self, sample: int, dataset: str | None, cause: Cause, file: str | None) -> Fault:
        """The fault of one sample, with its id and its file filled in."""
        number = self.component_of(sample)
        component = self.components[number]
        return component.sample_set.sample_index.fault(
            component.numbers.at(sample - self.starts[[number]]).item(), dataset, cause, file
        )

    def files_of(self, samples: Integers) -> Iterator[tuple[ShardIndex, int]]:
        """The files that these samples come from, each as an index and its first shard there."""
        components = self.starts.searchsorted(samples, "right") - 1
        for number in np.unique(components).tolist():
            component = self.components[number]
            numbers = component.numbers.at(samples[components == number] - self.starts[number])
            _, shards = component.sample_set.sample_index.locator.shards_reached(numbers)
            yield from (
                (index, first_shard)
                for index in component.sample_set.indexes
                for first_shard in np.unique(index.file_of_shard[shards]).tolist()
            )

    def has_changed(self, samples: Integers) -> bool:
        """Whether a file that these samples come from is no longer as it was scanned."""
        return any(index.changed_file(shard) for index, shard in self.files_of(samples))

    def without(self, keys: Collection[str], cause: Cause) -> Mixture:
        """A copy that also leaves out the shards with these keys, which are as `left_out` has them."""
        components = tuple(
            component.without_shards({key[len(prefix) :] for key in keys if key.startswith(prefix)}, cause)
            for component, prefix in zip(self.components, map(self._prefix, range(len(self.components))), strict=True)
        )
        return self if components == self.components else replace(self, components=components)

    def with_distinct_ids(self) -> Mixture:
        """A copy in which no two shards have one name.

        If any do, all are named by their paths below the folder of all the components' files.
        """
        shards = {
            (name, path, group)
            for sample_index in {sample_set.sample_index for sample_set in self.sample_sets}
            for name, path, group in zip(
                sample_index.shard_names, sample_index.shards.paths, sample_index.shards.groups, strict=True
            )
        }
        if len({name for name, _, _ in shards}) == len(shards):
            return self
        stems = IdNames(FileSet(sorted({path for _, path, _ in shards}))).stems

        def renamed(sample_set: SampleSet) -> SampleSet:
            index = sample_set.sample_index.shards
            names = [
                f"{stems[path]}/{posixpath.basename(group)}" if group else stems[path]
                for path, group in zip(index.paths, index.groups, strict=True)
            ]
            return replace(sample_set, sample_index=replace(sample_set.sample_index, shard_names=names))

        return self.with_sample_sets(renamed)

    def with_sample_sets(self, change: Callable[[SampleSet], SampleSet]) -> Mixture:
        """A copy with `change` applied once to each sample set."""
        changed = {sample_set: change(sample_set) for sample_set in self.sample_sets}
        return replace(
            self,
            components=tuple(
                replace(component, sample_set=changed[component.sample_set]) for component in self.components
            ),
        )

    def for_workers(self) -> Mixture:
        """A copy without what only the trainer needs, such as ids and faults."""
        mixture = self.with_sample_sets(
            lambda sample_set: replace(
                sample_set, sample_index=sample_set.sample_index.for_workers(), numbered_names={}
            )
        )
        return replace(
            mixture,
            components=tuple(
                Selection(component.sample_set, component.numbers, None, EMPTY_SET) for component in mixture.components
            ),
        )

    def _prefix(self, component: int) -> str:
        return "" if self.counts is None else f"{component}|"


def _common_spec(fields: tuple[BoundField, ...]) -> ArraySpec:
    """The array spec that holds one leaf of every component. Raises if there is none, or if their classes clash."""
    field_name = fields[0].name
    class_lists = {field.processing.classes for field in fields if isinstance(field.processing.classes, tuple)}
    if len(class_lists) > 1:
        pairs = {
            (name, number) for classes in class_lists for number, name in enumerate(classes) if isinstance(name, str)
        }
        if len(dict(pairs)) < len(pairs):
            raise ConfigError(f"In the sources of a mix, {field_name!r} gives one class's name two numbers.")
    specs = [field.spec for field in fields]
    if len(set(specs)) == 1:
        return specs[0]
    types = [spec.dtype for spec in specs if spec.dtype is not None]
    dtype = promote(types) if len(types) == len(specs) else None
    shapes = [spec.shape for spec in specs if spec.shape is not None]
    ranks_differ = len(set(map(len, shapes))) > 1
    if ranks_differ or (dtype is None and len(types) == len(specs)):
        shown = " and ".join(dict.fromkeys(map(str, specs)))
        raise ConfigError(f"In the sources of a mix, {field_name!r} is {shown}. Give each Field one shape and dtype.")
    return ArraySpec(common_shape([spec.shape for spec in specs]), dtype)
