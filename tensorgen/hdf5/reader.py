"""Reading samples and runs of rows by the quickest route, and vouching for what was read."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import (
    READ_ERRORS,
    Cause,
    ReadError,
    cause_of,
)
from tensorgen.hdf5.boxes import BoxReader
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.direct import DirectReader, plain_offsets
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.h5py_reader import H5pyReader
from tensorgen.hdf5.handles import OpenFiles
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.maps import MappedFiles, most_maps
from tensorgen.hdf5.readahead import ReadAhead, row_extents, slab_extents
from tensorgen.storage.local import FileVersion
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import OPEN, READ, ReadCounters
from tensorgen.util.positions import Positions, as_positions, pick
from tensorgen.util.string_arrays import as_text
from tensorgen_workers.job import Context
from tensorgen_workers.resources import usable_memory

# Windows of up to so many plain rows are gathered row by row, all in one call. Longer ones are copied as runs.
_MOST_GATHERED_ROWS = 128


class ReadFailure(NamedTuple):
    """Why a row could not be read."""

    file: str
    dataset: str | None
    cause: Cause


class RowRequest(NamedTuple):
    """Some samples of one source, and where they go. Where they differ in shape, `out` is an array of objects."""

    dataset: ShardedDataset
    #: For each sample its row, its rows (a window), or its corner (a patch).
    rows: Integers
    out: Array


class ShardReader:
    """One process's access to the shards of an index. `sharers` readers divide the open files among them.

    Offsets from the scan give garbage in a file that has changed since. So each file that is used is noted,
    and nothing that was read may leave before `confirm` has found those files unchanged.
    """

    def __init__(
        self, index: ShardIndex, context: Context, counters: ReadCounters, sharers: int, *, whole_files: bool
    ) -> None:
        fits = int(index.versions[index.files, FileVersion._fields.index("size")].sum()) <= usable_memory() // 2
        # A map pays only where it is used many times, and its pages stay in memory.
        mapping = context.isolated and fits and not whole_files and len(index.files) <= most_maps() // sharers
        self._index = index
        self._counters = counters
        # With a file for each sample, all but the reading and decoding itself is the cost of having so many files.
        self._phase = OPEN if whole_files else READ
        self._context = context
        self._handles = OpenFiles(index, sharers, counters, isolated=context.isolated)
        self._maps = MappedFiles(self._handles) if mapping else None
        self._direct = DirectReader(self._handles, self._maps, counters)
        self._boxes = BoxReader(self._handles, self._maps, counters, context.beat)
        self._library = H5pyReader(self._handles, counters, isolated=context.isolated)
        self._ahead = ReadAhead(self._handles, fits_in_memory=fits)
        self._used: set[int] = set()
        self._changed: set[int] = set()

    def mark_used(self, shards: Integers) -> dict[int, ReadFailure]:
        """Note that these shards' samples are in use. The result has the places of those known to be stale."""
        files = shards if len(self._index.files) == len(self._index) else self._index.file_of_shard[shards]
        self._used.update(files.tolist())
        problems: dict[int, ReadFailure] = {}
        for file in self._changed.intersection(self._used):
            try:
                self._handles.require_unchanged(file)
                self._changed.discard(file)  # The file system was away for a moment.
            except ReadError as error:
                places = np.flatnonzero(files == file).tolist()
                problems.update(dict.fromkeys(places, ReadFailure(self._index.paths[file], None, error.cause)))
        return problems

    def confirm(self) -> bool:
        """Whether every file used since the last call is as it was scanned, or was known not to be."""
        changed = [file for file in self._used - self._changed if self._index.changed_file(file)]
        self._used.clear()
        for file in changed:
            self._changed.add(file)
            self._handles.forget(file)
            self._library.forget(file)
            if self._maps is not None:
                self._maps.forget(file)
        if not self._context.isolated:
            self._library.close()  # An open h5py file would get in the way of the program's own.
        return not changed

    def group(self, shard: int) -> Any:
        """The shard, open in h5py."""
        return self._library.group(shard)

    def read_rows(self, takes: Sequence[RowRequest], shards: Integers, items: Integers) -> dict[int, ReadFailure]:
        """Fill each `out`, and give the places of the samples that failed. `items` name them to the engine.

        Where a shard lacks the dataset, `out` gets zeros, or None.
        """
        problems: dict[int, ReadFailure] = {}
        phase = self._counters.enter_phase(self._phase)
        # In steps, so that a file stays open from its first dataset to its last.
        step = self._handles.capacity if len(self._index.files) > self._handles.capacity else len(shards)
        for low in range(0, len(shards), step or 1):
            run = slice(low, low + step)
            if self._ahead.begin():
                self._ahead.advise([row_extents(take.dataset, shards[run], take.rows[run]) for take in takes])
            for dataset, rows, out in takes:
                read = self._read_source if rows.ndim == 1 else self._read_boxes
                for place, cause in read(dataset, shards[run], rows[run], items[run], out[run]).items():
                    shard = shards.item(low + place)
                    name = dataset.key.name(self._index.groups[shard])
                    problems.setdefault(low + place, ReadFailure(self._index.paths[shard], name, cause))
            self._ahead.end()
        self._counters.enter_phase(phase)
        return problems

    def begin_runs(
        self, datasets: Sequence[ShardedDataset], shards: Integers, starts: Integers, stops: Integers
    ) -> None:
        """Announce calls of `read_run`, which `end_runs` follows."""
        if self._ahead.begin():
            self._ahead.advise([slab_extents(dataset, shards, starts, stops) for dataset in datasets])

    def end_runs(self) -> None:
        self._ahead.end()

    def read_run(
        self, dataset: ShardedDataset, shard: int, rows: Positions, item: int, out: Array, part: int, parts: int
    ) -> list[tuple[slice, bool]]:
        """Fill one part of `out` with these ascending rows, the first of which is `item` to the engine.

        The result is the stretches of `out` that failed, each with whether it kills whoever decodes it.
        """
        geometry = dataset.geometry(shard)
        if geometry.format.fault:
            out[...] = np.zeros((), out.dtype)
            return []
        bands = geometry.band(part, parts)
        if not bands:
            return []
        some = None if len(bands) == geometry.bands else bands
        step, low, failed = geometry.chunks[0], 0, []
        while low < len(rows):
            slab = int(rows[low]) // step
            high = bisect.bisect_left(rows, (slab + 1) * step, low)  # type: ignore[arg-type,unused-ignore]
            if item + low in self._context.fatal:
                failed.append((slice(low, high), True))
            else:
                self._context.working_on(item + low)
                try:
                    self._read_slab(dataset, geometry, shard, rows[low:high], out[low:high], some)
                except READ_ERRORS:
                    failed.append((slice(low, high), False))
            low = high
        return failed

    def close(self) -> None:
        self._library.close()
        if self._maps is not None:
            self._maps.close()
        self._handles.close()

    def _read_source(
        self, dataset: ShardedDataset, shards: Integers, rows: Integers, items: Integers, out: Array
    ) -> dict[int, Cause]:
        if dataset.shape is not None and not dataset.row_bytes:
            return {}
        if dataset.inline_rows is not None:
            out[...] = dataset.inline_rows[shards]
            return {}
        places: Sequence[int] = range(len(rows))
        if dataset.shape is not None and dataset.plain_alike:
            if self._direct.gather(dataset, dataset.geometries[0], shards, rows, out):
                return {}
        elif dataset.shape is not None and dataset.plain_types and self._maps is not None:
            places = self._gather_each_type(dataset, shards, rows, out)
        elif dataset.has_chunk_per_row:
            working_on, item_of = self._context.working_on, items.tolist()
            places = self._direct.read_row_chunks(dataset, shards, rows, out, lambda at: working_on(item_of[at]))
            working_on()
        return self._read_each(dataset, shards, rows, items, out, places) if places else {}

    def _gather_each_type(self, dataset: ShardedDataset, shards: Integers, rows: Integers, out: Array) -> list[int]:
        """Gather the plain rows of each stored type, and give the places of all other rows."""
        left = np.ones(len(rows), bool)
        for like, member in dataset.plain_types:
            chosen = np.flatnonzero(member[shards])
            gathered = np.empty((len(chosen), *out.shape[1:]), out.dtype)
            if len(chosen) and self._direct.gather(dataset, like, shards[chosen], rows[chosen], gathered):
                out[chosen] = gathered
                left[chosen] = False
        places: list[int] = np.flatnonzero(left).tolist()
        return places

    def _read_each(
        self,
        dataset: ShardedDataset,
        shards: Integers,
        rows: Integers,
        items: Integers,
        out: Array,
        places: Sequence[int],
    ) -> dict[int, Cause]:
        """Read rows one at a time, except that those of one slab are decoded together."""
        kinds, shard_of, row_of = dataset.index.format_ids[shards].tolist(), shards.tolist(), rows.tolist()
        slabs: dict[tuple[int, int], list[int]] = {}
        for place in places:
            together = dataset.geometries[kinds[place]].rows_decoded_together
            slabs.setdefault((shard_of[place], row_of[place] // together), []).append(place)
        offsets = np.zeros_like(rows)
        if dataset.plain_types:
            sizes = dataset.plain_row_bytes[shards]
            plain = sizes > 0
            offsets[plain] = plain_offsets(dataset, shards[plain], rows[plain], sizes[plain])
        failed: dict[int, Cause] = {}
        for (shard, _), members in sorted(slabs.items()):
            place = members[0]
            geometry = dataset.geometries[kinds[place]]
            self._context.working_on(items.item(place))
            try:
                if geometry.format.fault:
                    out[members] = None if dataset.shape is None else np.zeros((), out.dtype)
                elif len(members) > 1 or dataset.shape is None:
                    distinct, which = np.unique(rows[members], return_inverse=True)
                    into = _room(dataset, geometry, len(distinct))
                    self._read_slab(dataset, geometry, shard, as_positions(distinct), into, None)
                    for member, row in zip(members, which.tolist(), strict=True):
                        out[member] = into[row] if dataset.shape is not None else _sample(dataset, into[row, ...])
                elif geometry.plain:
                    self._direct.read_plain(geometry, shard, offsets.item(place), out[place : place + 1])
                else:
                    row = range(row_of[place], row_of[place] + 1)
                    self._read_slab(dataset, geometry, shard, row, out[place : place + 1], None)
            except READ_ERRORS as error:
                failed.update(dict.fromkeys(members, cause_of(error)))
        self._context.working_on()
        return failed

    def _read_slab(
        self,
        dataset: ShardedDataset,
        geometry: ChunkGeometry,
        shard: int,
        rows: Positions,
        out: Array,
        bands: range | None,
    ) -> None:
        """Read ascending rows of one slab, or some bands of them."""
        low, high = int(rows[0]), int(rows[-1]) + 1
        dense = high - low == len(rows)
        if geometry.boxed or geometry.format.inline:
            self._read_box(dataset, geometry, shard, rows, geometry.box, out)
        elif geometry.format.needs_h5py:
            if bands is not None:
                out = out[:, bands.start * geometry.chunks[1] : bands.stop * geometry.chunks[1]]
            values = self._library.read(dataset, shard, low, high, bands)
            out[...] = values if dense else values[np.subtract(rows, low)]
        elif geometry.plain and dense:
            offset = plain_offsets(dataset, np.array([shard]), np.array([low]), geometry.row_bytes)
            self._direct.read_plain(geometry, shard, offset.item(), out)
        elif geometry.plain:
            self._read_box(dataset, geometry, shard, rows, geometry.box, out)
        elif geometry.row_bytes:
            slab, within = divmod(low, geometry.chunks[0])
            wanted = slice(within, within + len(rows)) if dense else np.mod(rows, geometry.chunks[0])
            self._direct.read_slab(dataset, shard, slab, wanted, out, bands)

    def _read_boxes(
        self, dataset: ShardedDataset, shards: Integers, rows: Integers, items: Integers, out: Array
    ) -> dict[int, Cause]:
        """Windows or patches."""
        count, length = rows.shape
        if dataset.shape is not None and dataset.plain_alike and length <= _MOST_GATHERED_ROWS:
            flat = out.reshape(count * length, *dataset.shape)
            if self._direct.gather(dataset, dataset.geometries[0], shards.repeat(length), rows.ravel(), flat):
                return {}
        failed: dict[int, Cause] = {}
        for place, shard in enumerate(shards.tolist()):
            geometry = dataset.geometry(shard)
            if geometry.format.fault:
                out[place] = None if dataset.shape is None else np.zeros((), out.dtype)
                continue
            self._context.working_on(items.item(place))
            patch = bool(dataset.sample_slice.patch)
            wanted = range(1) if patch else as_positions(rows[place])
            box = dataset.sample_slice.box(geometry.stored_shape, rows[place].tolist())[0] if patch else geometry.box
            if dataset.shape is None:
                into = _room(dataset, geometry, len(wanted))
            else:
                into = out[place : place + 1] if patch else out[place]
            try:
                self._read_box(dataset, geometry, shard, wanted, box, into)
                if dataset.shape is None:
                    out[place] = _sample(dataset, into[0] if patch else into)
            except READ_ERRORS as error:
                failed[place] = cause_of(error)
        self._context.working_on()
        return failed

    def _read_box(
        self,
        dataset: ShardedDataset,
        geometry: ChunkGeometry,
        shard: int,
        rows: Positions,
        box: list[Positions],
        out: Array,
    ) -> None:
        if not out.size:
            return
        out = out.reshape(len(rows), *map(len, box))  # It gains only axes of length one, so this is a view.
        if geometry.axis is None:
            out = out[0, ...]
        else:
            box = [*box[: geometry.axis], rows, *box[geometry.axis :]]
            out = np.moveaxis(out, 0, geometry.axis) if geometry.axis else out
        if geometry.format.inline:
            out[...] = pick(dataset.index.inline_values(shard), box)
        elif geometry.format.needs_h5py:
            out[...] = self._library.read_box(dataset, shard, box)
        else:
            self._boxes.read(dataset.index, shard, box, out)


def _room(dataset: ShardedDataset, geometry: ChunkGeometry, rows: int) -> Array:
    unsized = geometry.format.variable_length or not dataset.dtype.itemsize
    return np.empty((rows, *geometry.row_shape), object if unsized else dataset.dtype)


def _sample(dataset: ShardedDataset, row: Array) -> Array:
    """An array of its own, from a row of `_room`."""
    if not dataset.dtype.itemsize:
        return as_text(row)
    return np.array(row.item() if row.dtype.hasobject else row, dataset.dtype)
