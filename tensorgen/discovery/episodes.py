"""Finding the episodes of `Windows` with `axis`, `lengths` or `across_files`, and how each dataset follows them."""

from __future__ import annotations

import itertools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

import numpy as np

from tensorgen.discovery.layout_inference import ABSENT, axis_lengths, shapes_in
from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanned_datasets import ScannedDatasets
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, Fault, FaultKind
from tensorgen.hdf5.index import DatasetIndex, DatasetKey
from tensorgen.hdf5.sample_slice import RowUnit, SampleSlice
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.layouts import Layout, Windows
from tensorgen.samples.locator import SampleLocator
from tensorgen.util.arrays import Flags, Integers, starts_of


def lengths_key(layout: Layout) -> DatasetKey | None:
    """What to scan for to get the episodes' lengths, if a dataset has them."""
    if not isinstance(layout, Windows) or layout.lengths is None:
        return None
    return DatasetKey(posixpath.normpath(layout.lengths.strip("/")), inline=True)


def lengths_faults(scanned: ScannedDatasets, key: DatasetKey) -> dict[int, Fault]:
    """The shards whose dataset of lengths cannot be read, or is no list of lengths."""
    index = scanned.sample_files
    causes = {shard: _why_not_lengths(index.datasets[key], shard) for shard in range(len(index))}
    return {
        shard: Fault(index.paths[shard], key.name(index.groups[shard]), None, cause)
        for shard, cause in causes.items()
        if cause is not None
    }


def _why_not_lengths(dataset_index: DatasetIndex, shard: int) -> Cause | None:
    if fault := dataset_index.format_of(shard).fault:
        return fault
    values = dataset_index.inline_values(shard)
    wanted = "it must have each episode's number of rows"
    if values.dtype.kind not in "iuf" or values.squeeze().ndim > 1:
        return Cause(FaultKind.SHAPE, f"{wanted}, but it is {values.shape} {values.dtype}")
    odd = values[~((values >= 0) & (values.astype(np.float64) < 2.0**46) & (values == values.round()))]
    return Cause(FaultKind.VALUE, f"{wanted}, but it has {odd[0]}") if odd.size else None


def series_locator(
    layout: Windows,
    extents: Integers,
    reach: tuple[int, int],
    paths: list[str],
    files: list[str],
    lost: Collection[str],
) -> EpisodeLocator:
    """The locator for the files at `paths` as one series, which ends wherever one of `files` has been `lost`."""
    lost_so_far = dict(zip(files, itertools.accumulate(int(path in lost) for path in files), strict=True))
    _, first_shards = np.unique([lost_so_far[path] for path in paths], return_index=True)
    lengths = np.add.reduceat(extents[:, 0], first_shards)
    return EpisodeLocator(layout, extents, reach, lengths, np.empty((len(paths), 0), np.int64))


def episodes_in(
    scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], layout: Layout, known: SampleLocator | None = None
) -> ShardEpisodes | None:
    """The episodes within each shard, if the layout has such. `known` is the locator, if other fields settled it."""
    if not isinstance(layout, Windows) or not layout.divides_shards:
        return None
    assert known is None or isinstance(known, EpisodeLocator)
    return (_EpisodesOnAxes if layout.axis else _EpisodesEndToEnd)(scanned, accesses, layout, known)


class ShardEpisodes(ABC):
    """The episodes of shards that each hold several, as the scan shows them, and how some datasets follow them."""

    def __init__(
        self, scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], layout: Windows, known: EpisodeLocator | None
    ) -> None:
        self._scanned = scanned
        self._accesses = accesses
        self._layout = layout
        #: For each shard, the shape in which its episodes lie. And the length of every episode.
        self._shapes, self._lengths = self._find() if known is None else (known.episode_shapes, known.lengths)
        #: For each shard, the rows of all its episodes.
        self._rows = np.diff(starts_of(self._lengths)[starts_of(self._shapes.prod(axis=1))])

    def sample_slices(self) -> dict[DatasetAccess, SampleSlice]:
        return {
            access: self._sample_slice(access)
            if self._rank(access) or access.needs_time
            else SampleSlice(None, access.part)
            for access in self._accesses
        }

    def faults(self, sample_slices: dict[DatasetAccess, SampleSlice]) -> dict[int, Fault]:
        """The shards in which a dataset does not fit the episodes."""
        faults: dict[int, Fault] = {}
        for access, sample_slice in sample_slices.items():
            if sample_slice.axis is not None:
                misfits = self._is_readable(access) & ~self._fits(access, sample_slice)
                for shard in np.flatnonzero(misfits).tolist():
                    faults.setdefault(shard, self._scanned.fault(access, shard, self._why_misfit(access, shard)))
        return faults

    def locator(self, reach: tuple[int, int]) -> EpisodeLocator:
        extents = self._rows[:, np.newaxis]
        return EpisodeLocator(self._layout, extents, reach, self._lengths, self._shapes)

    @abstractmethod
    def _find(self) -> tuple[Integers, Integers]:
        """For each shard, the shape in which its episodes lie. And the length of every episode."""

    @abstractmethod
    def _sample_slice(self, access: DatasetAccess) -> SampleSlice:
        """How a dataset that is no scalar is cut into rows."""

    @abstractmethod
    def _expected_lengths(self, unit: RowUnit) -> Integers:
        """For each shard, the lengths that the axes of rows must have in a dataset with a row for each `unit`."""

    @abstractmethod
    def _why_misfit(self, access: DatasetAccess, shard: int) -> Cause:
        """The cause for a dataset that does not fit a shard's episodes."""

    def _fits(self, access: DatasetAccess, sample_slice: SampleSlice) -> Flags:
        return np.asarray(
            (self._row_axes(access, sample_slice) == self._expected_lengths(sample_slice.unit)).all(axis=1)
        )

    def _row_axes(self, access: DatasetAccess, sample_slice: SampleSlice) -> Integers:
        """For each shard, the lengths of the axes that run over a dataset's rows."""
        assert sample_slice.axis is not None
        axes = range(sample_slice.axis + 1) if sample_slice.flattens else [sample_slice.axis]
        return np.stack([axis_lengths(self._scanned.dataset_index(access), axis) for axis in axes], axis=1)

    def _is_readable(self, access: DatasetAccess) -> Flags:
        return ~self._scanned.dataset_index(access).unreadable

    def _rank(self, access: DatasetAccess) -> int:
        return max(len(dataset_format.shape) for dataset_format in self._scanned.dataset_index(access).formats)


class _EpisodesEndToEnd(ShardEpisodes):
    """Episodes that lie one after another, with their lengths in a dataset."""

    def _find(self) -> tuple[Integers, Integers]:
        key = lengths_key(self._layout)
        assert key is not None
        index = self._scanned.sample_files
        lengths = [index.datasets[key].inline_values(shard).ravel().astype(np.int64) for shard in range(len(index))]
        return np.array([[len(each)] for each in lengths], np.int64), np.concatenate(lengths)

    def _sample_slice(self, access: DatasetAccess) -> SampleSlice:
        by_row = SampleSlice(access.axis, access.part)
        if access.axis is None or access.needs_time:
            return by_row
        by_episode = SampleSlice(access.axis, access.part, unit=RowUnit.EPISODE)
        return by_episode if self._fits(access, by_episode).sum() > self._fits(access, by_row).sum() else by_row

    def _expected_lengths(self, unit: RowUnit) -> Integers:
        return self._shapes if unit is RowUnit.EPISODE else self._rows[:, np.newaxis]

    def _why_misfit(self, access: DatasetAccess, shard: int) -> Cause:
        first, count = int(self._shapes[:shard].sum()), self._shapes.item(shard)
        lengths = self._lengths[first : first + count]
        problem = (
            f"the {count:,} lengths in {self._layout.lengths!r} add up to {self._rows[shard]:,} rows, but "
            f"{shapes_in(self._scanned, [access], shard)}"
        )
        rows = axis_lengths(self._scanned.dataset_index(access), access.axis or 0)[shard]
        if count > 1 and lengths[-1] == rows and (np.diff(lengths) >= 0).all():
            advice = "They look like the rows at which the episodes end: store their differences, and name those"
        else:
            advice = "A dataset needs a row for each of those rows, or for each episode"
        return Cause(FaultKind.SHAPE, problem, advice)


class _EpisodesOnAxes(ShardEpisodes):
    """Episodes of one length in each shard: one at each position of the axes before the axis of time."""

    def _find(self) -> tuple[Integers, Integers]:
        axis = self._layout.axis
        series = [access for access in self._accesses if access.axis in (0, axis) and self._rank(access) > axis]
        if not series:
            found = shapes_in(self._scanned, self._accesses, 0) or "no field is a dataset"
            raise ConfigError(f"Windows(axis={axis}) needs a dataset with that axis, for time, but {found}.")
        grid = np.full((len(self._scanned), axis + 1), ABSENT)
        # Where datasets disagree, the first of those with the most axes is believed.
        for access in sorted(series, key=self._rank, reverse=True):
            row_axes = self._row_axes(access, SampleSlice(axis, flattens=True))
            grid = np.where((grid < 0).any(axis=1, keepdims=True), row_axes, grid)
        grid[(grid < 0).any(axis=1)] = 0
        return grid[:, :-1], grid[:, -1].repeat(grid[:, :-1].prod(axis=1))

    def _sample_slice(self, access: DatasetAccess) -> SampleSlice:
        axis, rank = self._layout.axis, self._rank(access)
        by_episode = SampleSlice(axis - 1, access.part, flattens=axis > 1, unit=RowUnit.EPISODE)
        if access.axis is None:
            is_mostly_fitting = 2 * self._fits(access, by_episode).sum() > self._is_readable(access).sum()
            has_episodes = rank > axis and access.key.attribute is None and is_mostly_fitting
            return by_episode if has_episodes else SampleSlice(None, access.part)
        if access.axis == -1 and rank == 1:
            return SampleSlice(0, access.part, unit=RowUnit.STEP)
        name = access.key.name()
        if access.axis not in (0, axis, axis - rank):
            raise ConfigError(f"{name!r} has axis={access.axis}, but the layout has time on axis {axis}. Leave it out.")
        if rank <= axis and not access.needs_time:
            return by_episode
        if any(dataset_format.is_split for dataset_format in self._scanned.dataset_index(access).formats):
            raise ConfigError(f"{name!r} has rows only along its first axis, so time cannot be its axis {axis}.")
        return SampleSlice(axis, access.part, flattens=True)

    def _expected_lengths(self, unit: RowUnit) -> Integers:
        steps = (self._rows // np.maximum(self._shapes.prod(axis=1), 1))[:, np.newaxis]
        if unit is RowUnit.ROW:
            return np.hstack([self._shapes, steps])
        return self._shapes if unit is RowUnit.EPISODE else steps

    def _fits(self, access: DatasetAccess, sample_slice: SampleSlice) -> Flags:
        has_no_episodes = (self._row_axes(access, sample_slice) == 0).any(axis=1) & (self._rows == 0)
        return np.asarray(super()._fits(access, sample_slice) | has_no_episodes)

    def _why_misfit(self, access: DatasetAccess, shard: int) -> Cause:
        expected = tuple(self._expected_lengths(RowUnit.ROW)[shard].tolist())
        shapes = shapes_in(self._scanned, self._accesses, shard)
        problem = f"its shape must begin with {expected}, for the episodes and their time, but {shapes}"
        advice = "If it has no axis of time, give it Field(..., axis=None)"
        if self._scanned.dataset_index(access).format_of(shard).shape == expected[-1:]:
            advice = f"If its one axis is time, give it Field(..., axis=-1). {advice}"
        return Cause(FaultKind.SHAPE, problem, advice)
