"""Reading samples and runs of rows by the quickest route, and vouching for what was read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.direct import DirectReader, plain_offsets
from tensorgen.hdf5.files import READ_ERRORS, Stamp, Unreadable, explain
from tensorgen.hdf5.handles import Handles
from tensorgen.hdf5.index import Index, Integers
from tensorgen.hdf5.library import LibraryReader
from tensorgen.hdf5.maps import Maps, most_maps
from tensorgen.hdf5.readahead import ReadAhead, row_extents, slab_extents
from tensorgen.hdf5.source import Geometry, Source
from tensorgen.hdf5.tally import Tally
from tensorgen_workers.job import Context
from tensorgen_workers.machine import usable_memory

Array = NDArray[Any]


class Problem(NamedTuple):
    """Why a row could not be read."""

    dataset: str | None
    cause: str


class Reader:
    """One process's access to the shards.

    Offsets from the scan give garbage in a file that has changed since. So each shard that is used is noted,
    and nothing that was read may leave before `confirm` has found those shards unchanged.
    """

    def __init__(self, index: Index, context: Context, *, whole_files: bool) -> None:
        fits = int(index.stamps[:, Stamp._fields.index("size")].sum()) <= usable_memory() // 2
        # A map pays only where it is used many times, and its pages stay in memory.
        mapping = context.isolated and fits and not whole_files and len(index) <= most_maps()
        self.tally = Tally()
        self._context = context
        self._handles = Handles(index, isolated=context.isolated)
        self._maps = Maps(self._handles) if mapping else None
        self._direct = DirectReader(self._handles, self._maps, self.tally)
        self._library = LibraryReader(self._handles, self.tally, isolated=context.isolated)
        self._ahead = ReadAhead(self._handles, fits_in_memory=fits)
        self._used: set[int] = set()
        self._changed: set[int] = set()

    def vouch(self, shards: Integers) -> dict[int, Problem]:
        """Note that these shards' samples are in use. The result has the places of those known to be stale."""
        self._used.update(shards.tolist())
        problems: dict[int, Problem] = {}
        for shard in self._changed.intersection(self._used):
            try:
                self._handles.require_unchanged(shard)
                self._changed.discard(shard)  # The file system was away for a moment.
            except Unreadable as error:
                places = np.flatnonzero(shards == shard).tolist()
                problems.update(dict.fromkeys(places, Problem(None, str(error))))
        return problems

    def confirm(self) -> bool:
        """Whether every shard used since the last call is as it was scanned, or was known not to be."""
        index = self._handles.index
        changed = [shard for shard in self._used - self._changed if index.changed(shard)]
        self._used.clear()
        for shard in changed:
            self._changed.add(shard)
            self._handles.forget(shard)
            self._library.forget(shard)
            if self._maps is not None:
                self._maps.forget(shard)
        if not self._context.isolated:
            self._library.close()  # An open h5py file would get in the way of the program's own.
        return not changed

    def read_rows(
        self,
        sources: Sequence[Source],
        shards: Integers,
        rows: Integers,
        items: Integers,
        outs: Sequence[Array],
    ) -> dict[int, Problem]:
        """Fill each source's `out` with these rows, and give the places of those that failed.

        Where samples differ in shape, `out` is an array of objects. `items` name the rows to the engine.
        """
        problems: dict[int, Problem] = {}
        # In steps, so that a file stays open from its first dataset to its last.
        step = self._handles.capacity if len(self._handles.index) > self._handles.capacity else len(rows)
        for low in range(0, len(rows), step or 1):
            run = slice(low, low + step)
            if self._ahead.begin():
                self._ahead.advise([row_extents(source, shards[run], rows[run]) for source in sources])
            for source, out in zip(sources, outs, strict=True):
                failed = self._read_source(source, shards[run], rows[run], items[run], out[run])
                for place, cause in failed.items():
                    problems.setdefault(low + place, Problem(source.name, cause))
            self._ahead.end()
        return problems

    def begin_runs(self, sources: Sequence[Source], shards: Integers, starts: Integers, stops: Integers) -> None:
        """Announce calls of `read_run`, which `end_runs` follows."""
        if self._ahead.begin():
            self._ahead.advise([slab_extents(source, shards, starts, stops) for source in sources])

    def end_runs(self) -> None:
        self._ahead.end()

    def read_run(
        self, source: Source, shard: int, start: int, item: int, out: Array, part: int, parts: int
    ) -> list[tuple[slice, bool]]:
        """Fill one part of `out` with the rows from `start` on, the first of which is `item` to the engine.

        The result is the stretches of `out` that failed, each with whether it kills whoever decodes it.
        """
        geometry = source.geometry(shard)
        bands = geometry.band(part, parts)
        if not bands:
            return []
        some = None if len(bands) == geometry.bands else bands
        step, stop = geometry.chunks[0], start + len(out)
        failed = []
        for slab in range(start // step, (stop - 1) // step + 1):
            low, high = max(start, slab * step), min(stop, (slab + 1) * step)
            into = out[low - start : high - start]
            if item + low - start in self._context.fatal:
                failed.append((slice(low - start, high - start), True))
                continue
            self._context.working_on(item + low - start)
            try:
                if geometry.storage.needs_h5py:
                    if some is not None:
                        into = into[:, some.start * geometry.chunks[1] : some.stop * geometry.chunks[1]]
                    into[...] = self._library.read(source, shard, low, high, some)
                elif geometry.plain:
                    offset = plain_offsets(source, np.array([shard]), np.array([low]), geometry.row_bytes)
                    self._direct.read_plain(geometry, shard, offset.item(), into)
                else:
                    rows = slice(low - slab * step, high - slab * step)
                    self._direct.read_slab(source, shard, slab, rows, into, some)
            except READ_ERRORS:
                failed.append((slice(low - start, high - start), False))
        return failed

    def close(self) -> None:
        self._library.close()
        if self._maps is not None:
            self._maps.close()
        self._handles.close()

    def _read_source(
        self, source: Source, shards: Integers, rows: Integers, items: Integers, out: Array
    ) -> dict[int, str]:
        if source.shape is not None and not source.row_bytes:
            return {}
        places: Sequence[int] = range(len(rows))
        if source.shape is not None and source.plain_alike:
            if self._direct.gather(source, source.geometries[0], shards, rows, out):
                return {}
        elif source.shape is not None and source.plain_types and self._maps is not None:
            places = self._gather_each_type(source, shards, rows, out)
        elif source.chunk_a_row:
            working_on, item_of = self._context.working_on, items.tolist()
            places = self._direct.read_row_chunks(source, shards, rows, out, lambda at: working_on(item_of[at]))
            working_on()
        return self._read_each(source, shards, rows, items, out, places) if places else {}

    def _gather_each_type(self, source: Source, shards: Integers, rows: Integers, out: Array) -> list[int]:
        """Gather the plain rows of each stored type, and give the places of all other rows."""
        left = np.ones(len(rows), bool)
        for like, member in source.plain_types:
            chosen = np.flatnonzero(member[shards])
            gathered = np.empty((len(chosen), *out.shape[1:]), out.dtype)
            if len(chosen) and self._direct.gather(source, like, shards[chosen], rows[chosen], gathered):
                out[chosen] = gathered
                left[chosen] = False
        places: list[int] = np.flatnonzero(left).tolist()
        return places

    def _read_each(
        self,
        source: Source,
        shards: Integers,
        rows: Integers,
        items: Integers,
        out: Array,
        places: Sequence[int],
    ) -> dict[int, str]:
        """Read rows one at a time, except that those of one slab are decoded together."""
        kinds, shard_of, row_of = source.column.kind[shards].tolist(), shards.tolist(), rows.tolist()
        slabs: dict[tuple[int, int], list[int]] = {}
        for place in places:
            together = source.geometries[kinds[place]].rows_decoded_together
            slabs.setdefault((shard_of[place], row_of[place] // together), []).append(place)
        offsets = np.zeros_like(rows)
        if source.plain_types:
            sizes = source.plain[shards]
            plain = sizes > 0
            offsets[plain] = plain_offsets(source, shards[plain], rows[plain], sizes[plain])
        failed: dict[int, str] = {}
        for (shard, _), members in sorted(slabs.items()):
            place = members[0]
            geometry = source.geometries[kinds[place]]
            self._context.working_on(items.item(place))
            try:
                if len(members) == 1 and source.shape is not None:
                    into = out[place : place + 1]
                    self._read_together(source, geometry, shard, [row_of[place]], offsets.item(place), into)
                    continue
                variable = geometry.storage.variable
                into = np.empty((len(members), *geometry.row_shape), object if variable else source.dtype)
                self._read_together(source, geometry, shard, rows[members].tolist(), offsets.item(place), into)
                for member, row in zip(members, into, strict=True):
                    out[member] = row.astype(source.dtype) if variable else row
            except READ_ERRORS as error:
                failed.update(dict.fromkeys(members, explain(error)))
        self._context.working_on()
        return failed

    def _read_together(
        self, source: Source, geometry: Geometry, shard: int, rows: list[int], offset: int, out: Array
    ) -> None:
        """Read rows of one slab. If they are plain they are all the same row, which lies at `offset`."""
        if geometry.storage.needs_h5py:
            low = min(rows)
            values = self._library.read(source, shard, low, max(rows) + 1)
            out[...] = values if len(rows) == 1 else values[np.subtract(rows, low)]
        elif geometry.plain:
            self._direct.read_plain(geometry, shard, offset, out[:1])
            if len(rows) > 1:
                out[1:] = out[0]
        elif geometry.row_bytes:
            slab, within = divmod(rows[0], geometry.chunks[0])
            wanted = slice(within, within + 1) if len(rows) == 1 else np.mod(rows, geometry.chunks[0])
            self._direct.read_slab(source, shard, slab, wanted, out, None)
