"""Where the prediction for a patch or a window goes in the whole array of its volume or episode."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.op_runner import moved_axis
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.layouts import Patches
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Integers, Shape, starts_of

Channels = Literal["first", "last"] | None


class Placement(NamedTuple):
    """One sample's share of one whole array. Both indexes are of the axes that are stitched."""

    whole: int
    target: tuple[Any, ...]
    source: tuple[Any, ...]


class StitchGeometry(ABC):
    """The whole arrays of a sample set, by their numbers, and the samples that go into each."""

    #: What a sample and one element of it are called.
    sample_word: str
    element_word: str
    #: For each whole array: its id, its shape along the stitched axes, its first sample, and one past its last.
    names: list[str]
    shapes: Integers
    firsts: Integers
    ends: Integers

    def __init__(self, sample_set: SampleSet, channels: Channels) -> None:
        self._sample_set = sample_set
        self._locator = sample_set.sample_index.locator
        self._channels = channels

    @abstractmethod
    def fit(self, shape: Shape) -> tuple[int, ...]:
        """Settle how predictions of this shape lie, and give their stitched axes. There is none for a single row."""

    @abstractmethod
    def placements(self, numbers: Integers) -> Iterator[list[Placement]]:
        """For each of these samples, its share of each whole array that waits for it."""

    def _choose_axes(self, shape: Shape, sizes: Shape, also: list[tuple[int, ...]]) -> tuple[int, ...]:
        """The axes of a prediction that have these sizes: its first, its last, or one of the choices in `also`."""
        spare = len(shape) - len(sizes)
        by_channels = {"last": tuple(range(len(sizes))), "first": tuple(range(spare, len(shape)))}
        choices = [by_channels[self._channels]] if self._channels else [*by_channels.values(), *also]
        fitting = {axes for axes in choices if spare >= 0 and tuple(shape[axis] for axis in axes) == sizes}
        if len(fitting) > 1:
            alike = (field for field in self._sample_set.fields if field.spec.shape == shape)
            fitting = fitting.intersection(map(self._axes_of, alike)) or fitting
        if len(fitting) > 1:
            raise ConfigError(
                f"A {self.sample_word}'s prediction has shape {shape}, so its channels could be first or last. "
                "Pass stitch channels='first' or channels='last'."
            )
        if not fitting:
            raise ConfigError(
                f"A {self.sample_word}'s prediction has shape {shape}, but it must have a value for each "
                f"{self.element_word}: the shape {sizes}, with any channels {self._channels or 'first or last'}. "
                f"Resize or pad the model's output to that, and give one for each id."
            )
        return fitting.pop()

    @abstractmethod
    def _axes_of(self, field: BoundField) -> tuple[int, ...] | None:
        """The stitched axes of a field's samples, if it has any and they are known."""


class PatchGeometry(StitchGeometry):
    """The geometry of patches, whose whole arrays are the shards' volumes."""

    sample_word, element_word = "patch", "voxel"

    def __init__(self, sample_set: SampleSet, channels: Channels) -> None:
        super().__init__(sample_set, channels)
        assert isinstance(self._locator.layout, Patches)
        self._layout = self._locator.layout
        self.names, self.shapes = sample_set.sample_index.shard_names, self._locator.extents
        self.firsts, self.ends = self._locator.starts[:-1], self._locator.starts[1:]
        for name, field in zip(sample_set.names, sample_set.fields, strict=True):
            if (axes := self._axes_of(field)) is not None and list(axes) != sorted(axes):
                raise ConfigError(
                    f"{name!r} has a Transpose that reorders a volume's axes, so its predictions do not line up with "
                    "the volume. Transpose them back, and call stitch on a Samples with this layout and no such op."
                )
            if self._has_reordering_part(field):
                raise ConfigError(
                    f"{name!r} has a part that reverses or reorders each patch's voxels, so its predictions do not "
                    "line up with the volume. Put them back in order, and call stitch on a Samples with this layout "
                    "and no such part."
                )

    def fit(self, shape: Shape) -> tuple[int, ...]:
        marked = [_cut_axes(tuple(self._layout.shape))] if len(shape) == len(self._layout.shape) else []
        return self._choose_axes(shape, self._layout._sizes, marked)

    def placements(self, numbers: Integers) -> Iterator[list[Placement]]:
        shards, patches = self._locator.locate(numbers)
        corners = self._locator.corners(shards, patches)
        sizes = np.minimum(self._layout._sizes, self.shapes[shards])
        for shard, corner, end, size in zip(
            *(a.tolist() for a in (shards, corners, corners + sizes, sizes)), strict=True
        ):
            yield [Placement(shard, tuple(map(slice, corner, end)), tuple(map(slice, size)))]

    def _axes_of(self, field: BoundField) -> tuple[int, ...] | None:
        datasets = self._sample_set.source_of(field).datasets
        if not datasets or not datasets[0].sample_slice.patch or field.decoding:
            return None
        sample_slice = datasets[0].sample_slice
        if any(isinstance(entry, int) for entry in (*sample_slice.part, *field.parts[0])):
            return None
        return tuple(moved_axis(field.processing.ops, axis) for axis in _cut_axes(sample_slice.patch))

    def _has_reordering_part(self, field: BoundField) -> bool:
        """Whether a field's `part` takes as many positions as a patch has along an axis, but not in their order."""
        datasets = self._sample_set.source_of(field).datasets
        if not datasets or not (patch := datasets[0].sample_slice.patch):
            return False
        part = datasets[0].sample_slice.part or field.parts[0]
        entries = list(part) if ... in part else [*part, ...]
        at = entries.index(...)
        entries[at : at + 1] = [slice(None)] * (len(patch) - len(entries) + 1)
        for size, entry in zip(patch, entries, strict=False):
            if size is not None and isinstance(entry, slice | tuple):
                taken = list(range(size)[entry]) if isinstance(entry, slice) else [index % size for index in entry]
                if len(taken) == size and taken != list(range(size)):
                    return True
        return False


class WindowGeometry(StitchGeometry):
    """The geometry of windows, whose whole arrays are the episodes or, in a series that crosses files, the files.

    `offsets` are the rows that a prediction is for, if the user has said.
    """

    sample_word, element_word = "window", "row"

    def __init__(self, sample_set: SampleSet, channels: Channels, offsets: Integers | None) -> None:
        super().__init__(sample_set, channels)
        sample_index, locator = sample_set.sample_index, self._locator
        if isinstance(locator, EpisodeLocator) and locator.divides_shards:
            self.names, lengths = sample_index.episode_names(), locator.lengths
            self.firsts, self.ends = locator.episode_starts[:-1], locator.episode_starts[1:]
        else:
            self.names, lengths = sample_index.shard_names, locator.extents[:, 0]
            self.firsts, self.ends = locator.samples_reaching(np.arange(len(lengths)))
        self.shapes, self._row_starts = lengths[:, np.newaxis], starts_of(lengths)
        self._offsets = offsets
        lowest, highest = locator.window_reach
        if offsets is not None and locator.crosses_shards and not lowest <= offsets.min() <= offsets.max() <= highest:
            raise ConfigError(
                f"offsets must lie within the rows {lowest} to {highest} that these windows have, since with "
                "across_files others may lie in other files. Give the Samples an output with those offsets."
            )

    def fit(self, shape: Shape) -> tuple[int, ...]:
        offsets = self._offsets = self._offsets_for(shape) if self._offsets is None else self._offsets
        return self._choose_axes(shape, offsets.shape, []) if offsets.ndim else ()

    def placements(self, numbers: Integers) -> Iterator[list[Placement]]:
        assert self._offsets is not None
        offsets = np.atleast_1d(self._offsets)
        shards, starts = self._locator.locate(numbers)
        rows = np.add.outer(starts, offsets)
        is_real = rows == self._locator.window_rows(shards, starts, offsets)
        rows += self._locator.row_starts[shards, np.newaxis]
        lows, highs = self.ends.searchsorted(numbers, "right"), self.firsts.searchsorted(numbers, "right")
        for sample, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
            placements = []
            for whole in range(low, high):
                own_rows = rows[sample] - self._row_starts[whole]
                is_inside = is_real[sample] & (own_rows >= 0) & (own_rows < self.shapes[whole, 0])
                placements.append(Placement(whole, (own_rows[is_inside],), (is_inside,)))
            yield placements

    def _offsets_for(self, shape: Shape) -> Integers:
        """The rows that predictions of this shape are for: an output's, if that can be, and else an input's."""
        sample_set, windows = self._sample_set, self._locator.windows
        assert windows is not None
        timed = [
            (leaf >= sample_set.input_count, field, offsets)
            for leaf, field in enumerate(sample_set.fields)
            if (offsets := sample_set.source_of(field).offsets) is not None
        ]
        outputs = [offsets for is_output, _, offsets in timed if is_output]
        inputs = [offsets for is_output, _, offsets in timed if not is_output] or [np.arange(windows.length)]

        def with_time(choices: list[Integers]) -> list[Integers]:
            return [offsets for offsets in choices if offsets.ndim and len(offsets) in (*shape[:1], *shape[-1:])]

        def single_rows(choices: list[Integers]) -> list[Integers]:
            return [offsets for offsets in choices if not offsets.ndim]

        alike = [offsets for is_output, field, offsets in timed if is_output and field.spec.shape == shape]
        choices = alike or single_rows(outputs) + (with_time(outputs) or with_time(inputs))
        distinct = {str(offsets.tolist()): offsets for offsets in choices}
        if len(distinct) != 1:
            finding = f"could be for the rows {' or '.join(distinct):.200}" if distinct else "fits no field's rows"
            raise ConfigError(
                f"A window's prediction has shape {shape}, which {finding}. Pass stitch the offsets= that it is for, "
                f"counted from the window's start: range({windows.length}), say, or {windows.length - 1} for one row."
            )
        return distinct.popitem()[1]

    def _axes_of(self, field: BoundField) -> tuple[int, ...] | None:
        return (0,) if field.windowed else None


def _cut_axes(patch: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(patch) if size is not None)
