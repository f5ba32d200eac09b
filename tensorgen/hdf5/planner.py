"""Finding which bytes hold the rows that are asked for, and writing that down as read plans. It reads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from tensorgen.hdf5.box_planner import add_box
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.geometry import ChunkGeometry
from tensorgen.hdf5.index import OFFSET, UNWRITTEN
from tensorgen.hdf5.read_plan import SMALL_RANGE_BYTES, CopyRule, GatherPlan, PlanBuilder, ReadPlan
from tensorgen.hdf5.regions import Region
from tensorgen.ragged import RaggedArray
from tensorgen.storage.base import ByteRanges
from tensorgen.storage.memory_maps import MappedFiles
from tensorgen.util.arrays import Array, Integers, ranges, starts_of

# Windows of up to so many plain rows are gathered row by row, all in one call. Longer ones are copied as runs.
_MOST_GATHERED_ROWS = 128


class DatasetPlanner:
    """The maker of read plans for one dataset, in one process.

    `plan_batch` plans the usual kinds of batch with a few array operations. `plan_regions` plans anything else.
    """

    def __init__(self, dataset: ShardedDataset, file_of_shard: Integers, maps: MappedFiles | None) -> None:
        self._dataset = dataset
        self._index = dataset.index
        self._file_of_shard = file_of_shard
        self._maps = maps
        self._whole_slab_rules: dict[ChunkGeometry, list[CopyRule]] = {}

    def plan_batch(
        self, shards: Integers, rows: Integers, out: Array
    ) -> tuple[list[ReadPlan | GatherPlan], Sequence[int]]:
        """Plans for as much of a `RowRequest` as can be planned at once, and the rows of `out` that they leave."""
        dataset, everything = self._dataset, range(len(shards))
        plan: ReadPlan | GatherPlan | None = None
        if dataset.shape is None:
            return [], everything
        if rows.ndim > 1:
            plan = self._gather_windows(shards, rows, out) if dataset.plain_alike else None
        elif dataset.plain_alike:
            plan = self._gather(dataset.geometries[0], shards, rows, out)
        elif dataset.plain_types:
            return self._gather_each_type(shards, rows, out)
        elif dataset.has_chunk_per_row:
            plan = self._row_chunks(shards, rows, out)
        return ([], everything) if plan is None else ([plan], ())

    def plan_ragged(self, shards: Integers, rows: Integers) -> tuple[GatherPlan, RaggedArray] | None:
        """For plain rows whose shape differs from shard to shard: a plan, and the array that it fills."""
        dataset = self._dataset
        if not dataset.plain_alike or dataset.row_shapes is None or rows.ndim > 1:
            return None
        dtype = dataset.geometries[0].format.dtype
        ragged = RaggedArray.empty(dataset.row_shapes[self._index.format_ids[shards]], dataset.dtype)
        sizes = np.diff(ragged.offsets) * dtype.itemsize
        offsets = self._plain_offsets(shards, rows, sizes)
        if offsets is None:
            return None
        byte_ranges = ByteRanges(self._file_of_shard[shards], np.where(sizes > 0, offsets, 0), sizes)
        return GatherPlan(
            byte_ranges, np.arange(len(rows)), dtype, ragged.values, ragged.offsets[:-1] * dtype.itemsize
        ), ragged

    def plan_ranges(self, shards: Integers, starts: Integers, counts: Integers, out: Array) -> GatherPlan | None:
        """For plain rows: a plan that lays `counts` of them from each of `starts` end to end in `out`."""
        dataset = self._dataset
        if not dataset.plain_alike:
            return None
        like, chunk_rows = dataset.geometries[0], dataset.chunk_rows[shards]
        first_chunks = starts // chunk_rows
        chunk_counts = np.where(counts > 0, (starts + counts - 1) // chunk_rows - first_chunks + 1, 0)
        # A range is read in pieces, one for each chunk that it lies in.
        samples, chunks = np.arange(len(starts)).repeat(chunk_counts), ranges(first_chunks, chunk_counts)
        lows = np.maximum(chunks * chunk_rows[samples], starts[samples])
        highs = np.minimum((chunks + 1) * chunk_rows[samples], (starts + counts)[samples])
        offsets, sizes = self._plain_offsets(shards[samples], lows, like.row_bytes), (highs - lows) * like.row_bytes
        if offsets is None:
            return None
        byte_ranges = ByteRanges(self._file_of_shard[shards[samples]], offsets, sizes)
        return GatherPlan(byte_ranges, samples, like.format.dtype, out, starts_of(sizes)[:-1])

    def plan_regions(self, regions: Iterable[Region]) -> ReadPlan | None:
        """A plan for regions of shards in which the dataset is read directly, unless they hold no bytes."""
        builder = PlanBuilder()
        for region in regions:
            if not region.out.size or not region.geometry.row_bytes:
                continue
            file = self._file_of_shard.item(region.shard)
            if region.box is not None:
                is_mapped = not region.geometry.format.filters and self._is_mapped(file)
                add_box(builder, self._index, region, file, is_mapped=is_mapped)
            elif region.geometry.plain:
                self._add_plain_run(builder, region, file)
            else:
                self._add_slab(builder, region, file)
        return builder.build() if builder else None

    def _is_mapped(self, file: int) -> bool:
        return self._maps is not None and self._maps.of(file) is not None

    def _plain_offsets(self, shards: Integers, rows: Integers, row_bytes: Integers | int) -> Integers | None:
        """Where each of these plain rows lies in its file, or None if one was never written."""
        if self._dataset.base_offsets is not None:
            return self._dataset.base_offsets[shards] + rows * row_bytes
        chunks, rows = np.divmod(rows, self._dataset.chunk_rows[shards])
        starts = self._index.chunk_table[:, OFFSET][self._index.table_starts[shards] + chunks]
        return None if ((starts == UNWRITTEN) & (row_bytes > 0)).any() else starts + rows * row_bytes

    def _gather(
        self, like: ChunkGeometry, shards: Integers, rows: Integers, out: Array, out_rows: Integers | None = None
    ) -> GatherPlan | None:
        """For plain rows, all of which are stored as `like` is. They fill `out_rows` of `out`, or all of it."""
        size, dtype = like.row_bytes, like.format.dtype
        if size > SMALL_RANGE_BYTES and dtype != out.dtype:  # Such rows are converted one by one, with one copy less.
            return None
        offsets = self._plain_offsets(shards, rows, size)
        if offsets is None:
            return None
        samples = np.arange(len(rows)) if out_rows is None else out_rows
        byte_ranges = ByteRanges(self._file_of_shard[shards], offsets, np.full(len(rows), size))
        return GatherPlan(byte_ranges, samples, dtype, out, samples * size, out_rows)

    def _gather_windows(self, shards: Integers, rows: Integers, out: Array) -> GatherPlan | None:
        """For short windows of small plain rows."""
        like, (count, length) = self._dataset.geometries[0], rows.shape
        if length > _MOST_GATHERED_ROWS or like.row_bytes > SMALL_RANGE_BYTES:
            return None
        plan = self._gather(like, shards.repeat(length), rows.ravel(), out.reshape(count * length, *like.row_shape))
        return plan and plan._replace(samples=plan.samples // length)

    def _gather_each_type(
        self, shards: Integers, rows: Integers, out: Array
    ) -> tuple[list[ReadPlan | GatherPlan], Sequence[int]]:
        """For shards that store the dataset in several ways: a gather for each type of plain rows."""
        plans: list[ReadPlan | GatherPlan] = []
        left = np.ones(len(rows), bool)
        for like, has_this_type in self._dataset.plain_types:
            chosen = np.flatnonzero(has_this_type[shards])
            if len(chosen) and (plan := self._gather(like, shards[chosen], rows[chosen], out, chosen)):
                plans.append(plan)
                left[chosen] = False
        return plans, np.flatnonzero(left).tolist()

    def _row_chunks(self, shards: Integers, rows: Integers, out: Array) -> ReadPlan | None:
        """For rows that are one filtered chunk each, which are decoded straight into `out`."""
        lines = self._index.table_starts[shards] + rows
        offsets, sizes, filter_masks = self._index.chunk_table[lines].T
        if UNWRITTEN in offsets:
            return None
        samples = np.arange(len(rows))
        return ReadPlan(
            sample=samples,
            first_range=samples,
            line=lines,
            filter_mask=filter_masks,
            rule=self._index.format_ids[shards],
            target=np.zeros_like(samples),
            target_offset=samples * self._dataset.row_bytes,
            ranges=ByteRanges(self._file_of_shard[shards], offsets, sizes),
            rules=self._row_rules,
            targets=[out],
        )

    @cached_property
    def _row_rules(self) -> list[CopyRule]:
        """For each format, the rule that decodes a whole chunk into its place."""
        geometries = self._dataset.geometries
        return [CopyRule(g.format.dtype, g.chunks, g.chunk_bytes, decoder=g.decoder) for g in geometries]

    def _add_plain_run(self, builder: PlanBuilder, region: Region, file: int) -> None:
        """Add consecutive plain rows, which are one range."""
        geometry, out = region.geometry, region.out
        dtype, size = geometry.format.dtype, len(region.rows) * geometry.row_bytes
        chunk, row = divmod(int(region.rows[0]), geometry.chunks[0])
        start = self._index.chunk_table.item(self._index.table_starts.item(region.shard) + chunk, OFFSET)
        rule = CopyRule(dtype, out.shape, size)
        builder.set_target(out)
        if start == UNWRITTEN:
            builder.add_fill(region.sample, rule, geometry.format.fill)
            return
        if dtype != out.dtype:
            rule = rule._replace(source_index=(...,), target_index=(...,), is_view=self._is_mapped(file))
        builder.add(region.sample, rule, file, start + row * geometry.row_bytes, size)

    def _add_slab(self, builder: PlanBuilder, region: Region, file: int) -> None:
        """Add the chunks of one slab, or of some of its bands."""
        geometry, count = region.geometry, region.geometry.slab_chunks
        tiles = slice(0, count)
        if region.bands is not None:
            tiles = slice(region.bands.start * count // geometry.bands, region.bands.stop * count // geometry.bands)
        first = self._index.table_starts.item(region.shard) + int(region.rows[0]) // geometry.chunks[0] * count
        lines = self._index.chunk_table[first + tiles.start : first + tiles.stop].tolist()
        builder.set_target(region.out)
        rules = self._slab_rules(region, tiles)
        for line, ((offset, size, filter_mask), rule) in enumerate(zip(lines, rules, strict=True), first + tiles.start):
            if offset == UNWRITTEN:
                builder.add_fill(region.sample, rule, geometry.format.fill)
            else:
                builder.add(region.sample, rule, file, offset, size, filter_mask, line)

    def _slab_rules(self, region: Region, tiles: slice) -> list[CopyRule]:
        """The rules for these tiles of a slab. Those for all its rows are kept, since most slabs are read whole."""
        geometry, rows, out = region.geometry, region.rows, region.out
        if len(rows) == geometry.chunks[0]:
            if geometry.whole_rows and out.dtype == geometry.format.dtype and out.flags.c_contiguous:
                return [CopyRule(out.dtype, geometry.chunks, geometry.chunk_bytes, decoder=geometry.decoder)][tiles]
            if geometry not in self._whole_slab_rules:
                self._whole_slab_rules[geometry] = _tile_rules(geometry, slice(None), slice(None))
            return self._whole_slab_rules[geometry][tiles]
        first = int(rows[0]) % geometry.chunks[0]
        is_run = rows[-1] - rows[0] + 1 == len(rows)
        wanted = slice(first, first + len(rows)) if is_run else np.mod(rows, geometry.chunks[0])
        return _tile_rules(geometry, wanted, tiles)


def _tile_rules(geometry: ChunkGeometry, rows: slice | Integers, tiles: slice) -> list[CopyRule]:
    """For each of these chunks of a slab, the rule that copies some of its rows to their place."""
    dtype, rules = geometry.format.dtype, []
    for place, inside in geometry.tiles[tiles]:
        indexes = (rows, *inside), (slice(None), *place)
        rules.append(CopyRule(dtype, geometry.chunks, geometry.chunk_bytes, *indexes, geometry.decoder, fills_box=True))
    return rules
