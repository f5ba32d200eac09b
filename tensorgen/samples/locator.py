"""Numbering the samples of the shards in each layout, and finding a sample by its number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.samples.layouts import Groups, Patches, Windows
from tensorgen.util.arrays import Integers, ranges, starts_of

MOST_SAMPLES = 1 << 40

#: A layout once "auto" has been decided.
ResolvedLayout = Literal["rows", "files"] | Groups | Windows | Patches


@dataclass(frozen=True, eq=False)
class SampleLocator:
    """The map from sample numbers to shards and rows, for one layout.

    Discovery makes it, and both the trainer and the workers use it. Samples are numbered in file order: shard i has
    those from `starts[i]` up to `starts[i + 1]`. In its shard, a sample is at a row: its own, the first of its window,
    the number of its patch, or 0.
    """

    layout: ResolvedLayout
    #: For each shard: its number of rows, the shape of its volumes, or nothing.
    extents: Integers
    #: The lowest and the highest row that a window takes, counted from its start.
    window_reach: tuple[int, int]

    def __post_init__(self) -> None:
        self.extents.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleLocator, (self.layout, self.extents, self.window_reach)

    @cached_property
    def one_sample_per_shard(self) -> bool:
        return self.layout == "files" or isinstance(self.layout, Groups)

    @cached_property
    def windows(self) -> Windows | None:
        return self.layout if isinstance(self.layout, Windows) else None

    @property
    def has_rows(self) -> bool:
        """Whether samples are cut from the rows of datasets, singly or in windows."""
        return self.layout == "rows" or self.windows is not None

    @cached_property
    def crosses_shards(self) -> bool:
        """Whether a window may take rows of other shards than its own."""
        return self.windows is not None and self.windows.across_files

    @property
    def divides_shards(self) -> bool:
        """Whether a shard holds several episodes."""
        return self.windows is not None and self.windows.divides_shards

    @cached_property
    def pads_patches(self) -> bool:
        """Whether some volume is smaller than a patch."""
        return isinstance(self.layout, Patches) and bool((self.extents < self.layout._sizes).any())

    @property
    def episode_lengths(self) -> Integers:
        """In windows, each episode's number of rows."""
        return self.extents[:, 0]

    @cached_property
    def row_starts(self) -> Integers:
        """With all shards end to end, the global row at which each begins, and then the number of rows."""
        return starts_of(self.extents[:, 0]) if self.has_rows else self.starts

    @cached_property
    def counts(self) -> Integers:
        """How many samples each shard has."""
        if isinstance(self.layout, Patches):
            counts = [math.prod(grid) for grid in self._grids.tolist()]
        elif self.windows is not None:
            return self._window_counts(self.extents[:, 0])
        else:
            counts = [1] * len(self.extents) if self.one_sample_per_shard else self.extents[:, 0].tolist()
        return _within_limit(counts)

    @cached_property
    def starts(self) -> Integers:
        """The number of each shard's first sample, and then the number of samples."""
        return starts_of(self.counts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and the row of each sample."""
        shards = self.starts.searchsorted(numbers, "right")
        shards -= 1
        rows = numbers - self.starts[shards]
        return shards, rows if self.windows is None else self._first_row + rows * self.windows.stride

    def located(self, numbers: Integers) -> LocatedSamples:
        return LocatedSamples(self, numbers, *self.locate(numbers))

    def first_sample_from(self, shards: Integers, rows: Integers) -> Integers:
        """The number of the first sample at or after each row."""
        if self.windows is not None:
            rows = np.clip(-(-(rows - self._first_row) // self.windows.stride), 0, self.counts[shards])
        return self.starts[shards] + rows

    def episode_ends(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """The first and the last row of the episodes that these rows are in, counted from their shards' first."""
        return np.zeros_like(rows), self.extents[shards, 0] - 1

    def episodes_and_steps(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """Which of its shard's episodes each of these rows is in, and which row of that episode it is."""
        return np.zeros_like(rows), rows

    def window_rows(self, shards: Integers, starts: Integers, offsets: Integers | int) -> Integers:
        """The rows at these offsets from each window's start or, past its episode's ends, the nearest rows.

        They are counted from the first row of the window's shard, even those that another shard has.
        """
        return np.clip(np.add.outer(starts, offsets).T, *self.episode_ends(shards, starts)).T

    def stored_rows(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """For what `window_rows` gave, the shard that has each row, and its row there."""
        return np.broadcast_to(shards, rows.T.shape).T, rows

    def spans(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The first and the last global row that each sample takes. Any sample but a window counts as one row."""
        if self.windows is None:
            return numbers, numbers
        shards, starts = self.locate(numbers)
        lows, highs = self.window_rows(shards, starts, np.array(self.window_reach)).T + self.row_starts[shards]
        return lows, highs

    def shards_reached(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Each shard that a sample reaches into, as two arrays: the sample's place in `numbers`, and the shard."""
        if not self.crosses_shards:
            return np.arange(len(numbers)), self.locate(numbers)[0]
        firsts, lasts = (self.row_starts.searchsorted(rows, "right") - 1 for rows in self.spans(numbers))
        return np.arange(len(numbers)).repeat(lasts - firsts + 1), ranges(firsts, lasts - firsts + 1)

    def samples_reaching(self, shards: Integers) -> tuple[Integers, Integers]:
        """For each shard, the first sample that reaches into it, and one past the last."""
        if not self.crosses_shards:
            return self.starts[shards], self.starts[shards + 1]
        lowest, highest = self.window_reach
        firsts, lasts = self.episode_ends(shards, np.zeros_like(shards))
        lows, highs = np.maximum(-highest, firsts), np.minimum(self.extents[shards, 0] - lowest, lasts + 1)
        return self.first_sample_from(shards, lows), self.first_sample_from(shards, highs)

    def corners(self, shards: Integers, patches: Integers) -> Integers:
        """The first element of each of these patches. The last patch on an axis is moved back to end at the edge."""
        grids = self._grids[shards]
        cells = np.empty((len(shards), self.extents.shape[1]), np.int64)
        for axis in reversed(range(cells.shape[1])):
            patches, cells[:, axis] = np.divmod(patches, grids[:, axis])
        sizes, strides = self._patch
        return np.asarray(np.minimum(cells * strides, np.maximum(self.extents[shards] - sizes, 0)))

    def suffixes(self, shards: Integers, rows: Integers) -> list[str]:
        """What follows the shard's name in each sample's id."""
        if isinstance(self.layout, Patches):
            return [":" + ",".join(map(str, corner)) for corner in self.corners(shards, rows).tolist()]
        return [""] * len(rows) if self.one_sample_per_shard else [f":{row}" for row in rows.tolist()]

    def h5py_index(self, shard: int, row: int) -> Any:
        """The index that takes a sample out of an h5py dataset."""
        if isinstance(self.layout, Patches):
            corner = self.corners(np.array([shard]), np.array([row]))[0].tolist()
            return tuple(slice(at, at + size) for at, size in zip(corner, self.layout._sizes, strict=True))
        return row if self.windows is None else slice(row, row + self.windows.length)

    def _window_counts(self, lengths: Integers) -> Integers:
        """How many windows episodes of these lengths have."""
        assert self.windows is not None
        lowest, highest = self.window_reach
        room = lengths - (0 if self.windows.pad else highest - lowest)
        return _within_limit(np.maximum(-(-room // self.windows.stride), 0).tolist())

    @property
    def _first_row(self) -> int:
        """The row at which an episode's first window starts, late enough for negative offsets to lie inside."""
        return 0 if self.windows is None or self.windows.pad else -self.window_reach[0]

    @cached_property
    def _patch(self) -> tuple[Integers, Integers]:
        """The sizes and the strides of a patch."""
        assert isinstance(self.layout, Patches)
        return np.array(self.layout._sizes), np.array(self.layout.stride)

    @cached_property
    def _grids(self) -> Integers:
        """For each shard, how many patches lie along each axis."""
        sizes, strides = self._patch
        return np.asarray(-(-np.maximum(self.extents - sizes, 0) // strides) + 1)


def _within_limit(counts: list[int]) -> Integers:
    if sum(counts) > MOST_SAMPLES:
        raise ConfigError(f"The files declare {sum(counts):,} samples, and the limit is {MOST_SAMPLES:,}.")
    return np.array(counts, np.int64)


class LocatedSamples(NamedTuple):
    """Some samples, each with its number, its shard and its row there."""

    locator: SampleLocator
    numbers: Integers
    shards: Integers
    rows: Integers

    def take(self, chosen: Integers) -> LocatedSamples:
        return LocatedSamples(self.locator, self.numbers[chosen], self.shards[chosen], self.rows[chosen])
