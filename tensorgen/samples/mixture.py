"""What a loader draws from: one selection of samples, or a mix of several."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError, Fault
from tensorgen.fields.array_spec import ArraySpec, common_shape
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import promote
from tensorgen.hdf5.index import ShardIndex
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.range_set import EMPTY_SET
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.tree import LeafPath, Template, keyed_leaves


@dataclass(frozen=True, eq=False)
class Mixture:
    """A sample's number here is its number among the members of all the parts, end to end."""

    parts: tuple[Selection, ...]
    #: In a mix, how many samples each part gives to an epoch.
    counts: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.parts, self.counts)

    def __len__(self) -> int:
        """The samples of an epoch."""
        return len(self.parts[0]) if self.counts is None else sum(self.counts)

    def __str__(self) -> str:
        shown = [f"{tensor.name} {form}" for tensor, form in zip(self.tensors, self.forms, strict=True)]
        shown = list(dict.fromkeys(shown))
        fields = ", ".join(shown[:6]) + (f" and {len(shown) - 6} more" if shown[6:] else "")
        if self.counts is not None:
            return f"{len(self):,} samples an epoch, mixed from {len(self.parts):,} sources: {fields}"
        (part,) = self.parts
        files = len(np.unique(part.base.frame.shards.homes[part.shards]))
        layout = part.base.frame.numbering.layout
        return f"{len(self):,} samples in {files:,} file{'s' * (files > 1)} (layout {layout!r}): {fields}"

    @cached_property
    def starts(self) -> Integers:
        return starts_of(list(map(len, self.parts)))

    @cached_property
    def bases(self) -> list[SampleSet]:
        return list(dict.fromkeys(part.base for part in self.parts))

    @cached_property
    def template(self) -> Template:
        return self.bases[0].template

    @property
    def tensors(self) -> tuple[BoundField, ...]:
        return self.bases[0].tensors

    @cached_property
    def forms(self) -> list[ArraySpec]:
        """What each leaf is in every part. Raises where the parts cannot share a batch."""
        for base in self.bases[1:]:
            if list(keyed_leaves(base.template)) != list(keyed_leaves(self.template)):
                raise ConfigError(
                    "The sources of a mix must have the same structure of inputs and outputs, in the same order, "
                    f"but one has {self.bases[0].names} and another {base.names}."
                )
        return [_common_form(tensors) for tensors in zip(*(base.tensors for base in self.bases), strict=True)]

    @cached_property
    def padding(self) -> dict[LeafPath, Any]:
        """The places in a batch that are padded to its longest, and what with."""
        leaves = keyed_leaves(self.template)
        return {key: self.tensors[leaf].padding for key, leaf in leaves if self.tensors[leaf].to_longest}

    @cached_property
    def watched(self) -> dict[int, slice]:
        """For each leaf that the statistics sum up, its stretch of a sample's row."""

        def watch(tensor: BoundField) -> Any:
            return tensor.watch, tensor.steps.classes, tensor.steps.channels

        found, width = {}, 0
        for leaf, tensor in enumerate(self.tensors):
            if tensor.watch is not None and all(watch(base.tensors[leaf]) == watch(tensor) for base in self.bases):
                found[leaf] = slice(width, width := width + tensor.watch.width)
        return found

    @cached_property
    def watched_width(self) -> int:
        return max((stretch.stop for stretch in self.watched.values()), default=0)

    @property
    def faults(self) -> list[Fault]:
        """What was left out before any epoch."""
        return list(dict.fromkeys(fault for part in self.parts for fault in (*part.left_out.values(), *part.excluded)))

    @property
    def left_out(self) -> dict[str, Fault]:
        return {
            self._prefix(n) + key: fault for n, part in enumerate(self.parts) for key, fault in part.left_out.items()
        }

    def part_of(self, sample: int) -> int:
        return int(self.starts.searchsorted(sample, "right")) - 1

    def ids(self, samples: Integers) -> list[str]:
        ids, parts = np.empty(len(samples), object), self.starts.searchsorted(samples, "right") - 1
        for number in np.unique(parts).tolist():
            part, places = self.parts[number], parts == number
            ids[places] = part.base.frame.ids(part.runs.at(samples[places] - self.starts[number]))
        return ids.tolist()  # type: ignore[no-any-return,unused-ignore]

    def fault(self, sample: int, dataset: str | None, cause: str, file: str | None) -> Fault:
        number = self.part_of(sample)
        part = self.parts[number]
        return part.base.frame.fault(part.runs.at(sample - self.starts[[number]]).item(), dataset, cause, file)

    def files_of(self, samples: Integers) -> Iterator[tuple[ShardIndex, int]]:
        """The files that these samples come from, each as an index and its first shard there."""
        parts = self.starts.searchsorted(samples, "right") - 1
        for number in np.unique(parts).tolist():
            part = self.parts[number]
            shards = part.locate(samples[parts == number] - self.starts[number])[0]
            yield from (
                (index, home) for index in part.base.indexes for home in np.unique(index.homes[shards]).tolist()
            )

    def has_changed(self, samples: Integers) -> bool:
        """Whether a file that these samples come from is no longer as it was scanned."""
        return any(index.changed(shard) for index, shard in self.files_of(samples))

    def without(self, keys: Collection[str], cause: str) -> Mixture:
        """The same, with what these keys of `left_out` name left out too."""
        parts = tuple(
            part.without_shards({key[len(prefix) :] for key in keys if key.startswith(prefix)}, cause)
            for part, prefix in zip(self.parts, map(self._prefix, range(len(self.parts))), strict=True)
        )
        return self if parts == self.parts else replace(self, parts=parts)

    def with_distinct_ids(self) -> Mixture:
        """Where shards of different sources have one name, all gain their paths below the folder of all the files."""
        shards = {
            (name, path, group)
            for frame in {base.frame for base in self.bases}
            for name, path, group in zip(frame.names, frame.shards.paths, frame.shards.groups, strict=True)
        }
        if len({name for name, _, _ in shards}) == len(shards):
            return self
        stems = IdNames(FileSet(sorted({path for _, path, _ in shards}))).stems

        def renamed(base: SampleSet) -> SampleSet:
            index = base.frame.shards
            names = [
                f"{stems[path]}/{posixpath.basename(group)}" if group else stems[path]
                for path, group in zip(index.paths, index.groups, strict=True)
            ]
            return replace(base, frame=replace(base.frame, names=names))

        return self.rebased(renamed)

    def rebased(self, change: Callable[[SampleSet], SampleSet]) -> Mixture:
        changed = {base: change(base) for base in self.bases}
        return replace(self, parts=tuple(replace(part, base=changed[part.base]) for part in self.parts))

    def for_workers(self) -> Mixture:
        """Without what only the parent needs."""
        blend = self.rebased(lambda base: replace(base, frame=base.frame.for_workers()))
        return replace(blend, parts=tuple(Selection(part.base, part.runs, None, EMPTY_SET) for part in blend.parts))

    def _prefix(self, part: int) -> str:
        return "" if self.counts is None else f"{part}|"


def _common_form(tensors: tuple[BoundField, ...]) -> ArraySpec:
    first, forms = tensors[0], [tensor.form for tensor in tensors]
    if len(listed := {tensor.steps.classes for tensor in tensors if isinstance(tensor.steps.classes, tuple)}) > 1:
        pairs = {(name, number) for classes in listed for number, name in enumerate(classes) if isinstance(name, str)}
        if len(dict(pairs)) < len(pairs):
            raise ConfigError(f"In the sources of a mix, {first.name!r} gives one class's name two numbers.")
    if len(set(forms)) == 1:
        return forms[0]
    types = [form.dtype for form in forms if form.dtype is not None]
    dtype = promote(types) if len(types) == len(forms) else None
    shapes = [form.shape for form in forms if form.shape is not None]
    ranks_differ = len(set(map(len, shapes))) > 1
    if ranks_differ or (dtype is None and len(types) == len(forms)):
        found = " and ".join(dict.fromkeys(map(str, forms)))
        raise ConfigError(f"In the sources of a mix, {first.name!r} is {found}. Give each Field one shape and dtype.")
    return ArraySpec(common_shape([form.shape for form in forms]), dtype)
