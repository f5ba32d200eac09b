"""A loader's plan: the order, the blocks and the cache that follow from a mixture and a loader's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.casting import TEXT
from tensorgen.order.blocks import BlockPlan, Blocks, Chunking, plan_blocks
from tensorgen.order.bucketing import BucketedOrder
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import BatchIndices, ComponentIndices, Order, Position
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.plan.chunk_sharing import repeated_chunks, reread_sources
from tensorgen.plan.draw_orders import draw_order, sweep_order
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.read_size import chunking_for, read_size_of
from tensorgen.plan.tasks import BufferRows, ComponentRows, Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.sizes import MiB, format_size
from tensorgen_workers.resources import usable_memory

# In file order, a shuffle group need only be large enough to keep the workers busy.
_UNSHUFFLED_GROUP_BYTES = 32 * MiB
# Even where blocks fill the shuffle buffer, chunks get as much as HDF5's own cache would give them.
_LEAST_CHUNK_CACHE_BYTES = 1 * MiB


@dataclass(frozen=True)
class ComponentPlan:
    """The plan for one component of a mixture: its order, what is decoded in blocks, and what is cached."""

    selection: Selection
    #: Its blocks and shuffle groups are counted in selected indices.
    block_plan: BlockPlan
    #: Its share of `shuffle_buffer`.
    buffer_bytes: int
    #: The order of its samples in training.
    order: Order
    #: Every sample once, in file order, whatever the rank.
    in_file_order: Order
    #: The selected indices of the samples that are cached between epochs.
    cached: range
    #: The sources that are cached sample by sample, and not as decoded blocks.
    cached_sources: tuple[int, ...]
    cache_bytes: int
    #: The sources that the ragged cache keeps, and the bytes that the other caches leave for it.
    ragged_sources: tuple[int, ...]
    ragged_cache_bytes: int

    @property
    def buffered_bytes(self) -> int:
        """About how much of the shuffle buffer its blocks take in training."""
        size = sum(int(self.block_bytes(blocks).sum()) for blocks in self.block_plan.resident)
        if self.block_plan.shuffled is not None:
            share = min(2 * self.order.group_size / self.order.count, 1)
            size += int(self.block_bytes(self.block_plan.shuffled).sum() * share)
        return size

    def block_bytes(self, blocks: Blocks) -> Integers:
        """The bytes of each block, decoded."""
        return decoded_rows(self.selection, blocks.starts[:-1], np.diff(blocks.starts)) * blocks.row_bytes

    def group_bytes(self, order: Order) -> int:
        """About the most bytes that one shuffle group of `order` takes, not counting the cache."""
        if self.block_plan.shuffled is None or order.blocks is None or len(self.cached) == order.count:
            return 0
        sizes = self.block_bytes(self.block_plan.shuffled)
        return max(int(sizes.sum()) * min(order.group_size, len(order.share)) // order.count, int(sizes.max()))


class Traversal(NamedTuple):
    """One way through a plan's samples: the order of the batches, and the mode that they are built in."""

    order: Order
    mode: Mode

    @property
    def is_one_epoch(self) -> bool:
        """Whether nothing follows an epoch's last batch, as in a full pass and in the rest of an epoch."""
        return self.mode != Mode.TRAIN or not self.order.has_next_epoch


@dataclass(frozen=True)
class Plan:
    """The plan for reading a mixture with some settings: the order of its epochs, and each component's own plan.

    `make_plan` works it out in the trainer's process, without reading any file, and a prefetcher carries it out.
    """

    job_spec: JobSpec
    components: tuple[ComponentPlan, ...]
    order: Order
    #: The plan for each pool that is read in place of its components, by its number in the mixture.
    pools: Mapping[int, ComponentPlan]

    @cached_property
    def read_plans(self) -> dict[int, ComponentPlan]:
        """The plans by which samples are read: the pools', and those of the components that are in none."""
        unpooled = {n: plan for n, plan in enumerate(self.components) if self._pool_of[n] not in self.pools}
        return unpooled | dict(self.pools)

    @cached_property
    def chunk_cache_bytes(self) -> tuple[int, int]:
        """The bytes for decoded chunks that no block holds: shared among the workers, and divided between them.

        In a shuffled order it is all shared. In file order, if not all chunks fit, each worker keeps its latest.
        """
        settings = self.job_spec.settings
        needed = sum(chunks.bytes for chunks in repeated_chunks(self.job_spec.mixture))
        if not needed:
            return 0, 0
        spare = settings.shuffle_buffer - sum(plan.buffered_bytes for plan in self.read_plans.values())
        spare = min(max(spare, _LEAST_CHUNK_CACHE_BYTES), usable_memory() // (4 * settings.node_ranks))
        return (min(needed, spare), 0) if settings.shuffle or needed <= spare else (0, spare)

    def batch(self, order: Order, position: Position, count: int = 1) -> BatchIndices:
        """The samples of `count` batches of one of its orders, with the components of each pool joined into one."""
        indices = order.batch(*position, count)
        if not self.pools:
            return indices
        mixture, components = self.job_spec.mixture, []
        numbers, pool_of_row = np.empty_like(indices.samples), np.full(len(indices.samples), -1)
        for component in indices.components:
            pool = self._pool_of[component.component]
            if pool in self.pools:
                rows = slice(None) if component.batch_rows is None else component.batch_rows
                numbers[rows] = mixture.components[component.component].numbers.at(component.indices.samples)
                pool_of_row[rows] = pool
            else:
                components.append(component)
        for pool, plan in self.pools.items():
            if len(batch_rows := np.flatnonzero(pool_of_row == pool)):
                selected = plan.selection.numbers.rank(numbers[batch_rows])
                components.append(ComponentIndices(pool, batch_rows, plan.order, BatchIndices(selected, [])))
        return indices._replace(components=tuple(components))

    def component_rows(
        self, component: int, batch_rows: Integers | None, indices: BatchIndices, buffer_rows: list[BufferRows]
    ) -> ComponentRows:
        """What a task says of the samples that one component or pool gives to its batch, but for the caches."""
        packed_rows = None if batch_rows is None else batch_rows.tobytes()
        selected = indices.samples.tobytes() if component in self.pools else None
        return ComponentRows(component, packed_rows, buffer_rows, None, selected=selected)

    @cached_property
    def _pool_of(self) -> list[int]:
        mixture = self.job_spec.mixture
        return [mixture.pool_of(component.sample_set) for component in mixture.components]

    def traversal(self, mode: Mode) -> Traversal:
        """The epochs for training. For the other modes, which need one component, each sample once in file order."""
        if mode == Mode.TRAIN:
            return Traversal(self.order, mode)
        (component,) = self.components
        return Traversal(component.in_file_order, mode)


def decoded_rows(selection: Selection, firsts: Integers, counts: Integers) -> Integers:
    """How many decoded rows each run of samples needs. A run is `counts` samples from the selected index `firsts`."""
    if selection.sample_set.sample_index.locator.windows is None:
        return counts
    _, _, row_counts = selection.window_rows(firsts, counts)
    return row_counts


def make_plan(mixture: Mixture, settings: Settings, *, in_blocks: bool = True, fixed_turns: bool = False) -> Plan:
    """Plan how to read a mixture. Raises `ConfigError` if an epoch would have no batch, or memory would not suffice.

    Without `in_blocks`, nothing is decoded in blocks, and every sample is read by itself. With `fixed_turns`, a mix's
    sources take fixed turns even if a batch cannot hold them all, as a state of the first release requires.
    """
    order_settings = {name: getattr(settings, name) for name in ("drop_last", "shuffle", "seed", "rank", "world_size")}
    pools = {}
    if mixture.counts is None:
        components: tuple[ComponentPlan, ...] = (_plan_component(mixture.components[0], settings, in_blocks),)
        order = components[0].order
    else:
        components = tuple(_plan_source(mixture, number, settings, in_blocks) for number in range(len(mixture.counts)))
        pools = _plan_pools(mixture, settings, in_blocks)
        orders = tuple(component.order for component in components)
        shuffles_rounds = settings.shuffle and 1 < settings.batch_size < len(orders) and not fixed_turns
        mix_settings: dict[str, Any] = {
            "component_orders": orders,
            "counts": mixture.counts,
            "shuffles_rounds": shuffles_rounds,
        }
        order = MixedOrder(len(mixture), settings.batch_size, **order_settings, **mix_settings)
        if mixture.is_draw:
            order = draw_order(orders[0], len(mixture), settings.batch_size, order_settings)
    if not len(order):
        per_rank = " on each rank" if settings.world_size > 1 else ""
        raise ConfigError(
            f"drop_last=True leaves no batch: batch_size is {settings.batch_size:,}, "
            f"and there are {len(mixture) // settings.world_size:,} samples{per_rank}."
        )
    if settings.bucketed and mixture.bucket_values is not None:
        order = BucketedOrder.of(order, mixture.bucket_values.of(mixture.components))
    plan = Plan(JobSpec(mixture, settings), components, order, pools)
    _require_memory(plan)
    return plan


def _plan_source(mixture: Mixture, number: int, settings: Settings, in_blocks: bool) -> ComponentPlan:
    """The plan for one component of a mix or a draw."""
    assert mixture.counts is not None
    plan = _plan_component(mixture.components[number], _component_settings(settings, mixture, number), in_blocks)
    ranks = settings.world_size if mixture.is_draw else 1
    return replace(plan, order=sweep_order(plan.selection, plan.order, mixture.counts[number], ranks))


def _component_settings(settings: Settings, mixture: Mixture, number: int) -> Settings:
    """The settings for one component of a mix: a seed of its own, and its share of the memory.

    Half of the shuffle buffer is shared evenly, and half by size. The cache is shared by size.
    """
    total, size = int(mixture.starts[-1]), len(mixture.components[number])
    component_count = len(mixture.components)
    buffer_bytes = settings.shuffle_buffer * (total + size * component_count) // (2 * total * component_count)
    return replace(
        settings,
        seed=int(seed_for(settings.seed, RngDomain.SOURCE, number).generate_state(1, np.uint64)[0]),
        shuffle_buffer=max(buffer_bytes, 1),
        cache_size=settings.cache_size * size // total,
        rank=0,
        world_size=1,
    )


def _plan_pools(mixture: Mixture, settings: Settings, in_blocks: bool) -> dict[int, ComponentPlan]:
    """A plan for each sample set whose components can be read as one, because all their blocks fit in their memory.

    Each component keeps its own order. Only the decoding is shared.
    """
    pools = {}
    for sample_set in mixture.sample_sets:
        members = [n for n, component in enumerate(mixture.components) if component.sample_set is sample_set]
        if len(members) < 2:
            continue
        shares = [_component_settings(settings, mixture, number) for number in members]
        # Each share is rounded down. Blocks stay in memory if they fit in one shuffle group, which is half a buffer.
        buffer_bytes = 2 * sum(share.shuffle_buffer + 1 for share in shares)
        cache_size = sum(share.cache_size for share in shares)
        pool = mixture.pool_of(sample_set)
        pool_settings = replace(shares[0], shuffle_buffer=buffer_bytes, cache_size=cache_size)
        plan = _plan_component(mixture.selection(pool), pool_settings, in_blocks)
        if plan.block_plan.shuffled is None:
            pools[pool] = plan
    return pools


def _plan_component(selection: Selection, settings: Settings, in_blocks: bool) -> ComponentPlan:
    count = len(selection)
    arrangement = None if settings.shuffle else selection.arrangement
    block_plan = _block_plan(selection, settings) if in_blocks else BlockPlan((), None, count)
    shuffled = block_plan.shuffled
    block_bytes_per_sample = 0
    in_file_order = Order(count, settings.batch_size)
    if shuffled is not None:
        rows = int(decoded_rows(selection, shuffled.starts[:-1], np.diff(shuffled.starts)).sum())
        block_bytes_per_sample = -(-rows * shuffled.row_bytes // count)
        # The group size comes in rows, and the order counts samples.
        block_plan = replace(block_plan, group_size=max(block_plan.group_size * count // rows, 1))
        unshuffled_size = min(block_plan.group_size, max(_UNSHUFFLED_GROUP_BYTES // block_bytes_per_sample, 1))
        in_file_order = replace(in_file_order, blocks=shuffled.starts, group_size=unshuffled_size)
    order = replace(
        in_file_order,
        drop_last=settings.drop_last,
        shuffle=settings.shuffle,
        seed=settings.seed,
        rank=settings.rank,
        world_size=settings.world_size,
        group_size=block_plan.group_size if settings.shuffle or settings.bucketed else in_file_order.group_size,
        arrangement=arrangement,
        blocks=in_file_order.blocks if arrangement is None else None,
    )
    cached_sources = _sources_cached_by_sample(selection, block_plan)
    sources = selection.sample_set.sources
    sample_bytes = sum(sources[source_id].sample_bytes for source_id in cached_sources) + block_bytes_per_sample
    cached = _cached_range(order, settings, sample_bytes)
    ragged_sources = tuple(
        source_id
        for source_id in selection.sample_set.used_sources
        if sources[source_id].decoder or (sources[source_id].varies and sources[source_id].spec.dtype != TEXT)
    )
    spare_cache = min(settings.cache_size - len(cached) * sample_bytes, usable_memory() // (2 * settings.node_ranks))
    return ComponentPlan(
        selection=selection,
        block_plan=block_plan,
        buffer_bytes=settings.shuffle_buffer,
        order=order,
        in_file_order=in_file_order,
        cached=cached,
        cached_sources=cached_sources,
        cache_bytes=len(cached) * sample_bytes,
        ragged_sources=ragged_sources,
        ragged_cache_bytes=spare_cache if ragged_sources else 0,
    )


def _sources_cached_by_sample(selection: Selection, block_plan: BlockPlan) -> tuple[int, ...]:
    """The sources that are worth caching, and are not decoded in blocks."""
    sample_set = selection.sample_set
    all_blocks = (*block_plan.resident, block_plan.shuffled)
    in_blocks = {source_id for blocks in all_blocks if blocks for source_id in blocks.source_ids}
    return tuple(
        source_id
        for source_id in sample_set.used_sources
        if source_id not in in_blocks and sample_set.sources[source_id].cacheable
    )


def _cached_range(order: Order, settings: Settings, sample_bytes: int) -> range:
    """The selected indices to cache: as many as fit, from the start of this rank's share if it reads no others."""
    reads_any_sample = settings.shuffle or settings.served or order.arrangement is not None
    first = 0 if reads_any_sample else order.share.start
    capacity = settings.cache_size // sample_bytes if sample_bytes else 0
    return range(first, min(first + capacity, order.count))


def _block_plan(selection: Selection, settings: Settings) -> BlockPlan:
    """Cut the rows of the shards in use into blocks, and give the blocks' starts as selected indices."""
    sample_set, shards = selection.sample_set, selection.shards
    locator = sample_set.sample_index.locator
    if not locator.has_rows:
        return BlockPlan((), None, len(selection))
    read_size = read_size_of(sample_set, settings)
    unused = Chunking(0, np.ones(len(shards), np.int64))
    chunkings = [unused] * len(sample_set.sources)
    for source_id in sample_set.used_sources:
        chunkings[source_id] = chunking_for(read_size, sample_set, source_id, shards, settings.shuffle_buffer)
    for source_id in reread_sources(sample_set, settings.shuffle_buffer):
        chunkings[source_id] = chunkings[source_id]._replace(is_reread=True)
    shard_starts = starts_of(locator.extents[shards, 0])
    block_plan = plan_blocks(
        chunkings,
        shard_starts,
        settings.shuffle_buffer,
        shared=settings.world_size > 1,
        kept=0 if locator.windows else len(selection),
        overlap=locator.window_reach[1] - locator.window_reach[0],
    )

    def in_selected_indices(blocks: Blocks) -> Blocks:
        shard_of_block = shard_starts.searchsorted(blocks.starts[:-1], "right") - 1
        numbers = locator.first_sample_from(shards[shard_of_block], blocks.starts[:-1] - shard_starts[shard_of_block])
        return replace(blocks, starts=np.unique(np.append(selection.numbers.rank(numbers), len(selection))))

    return BlockPlan(
        tuple(map(in_selected_indices, block_plan.resident)),
        block_plan.shuffled and in_selected_indices(block_plan.shuffled),
        block_plan.group_size,
    )


def _require_memory(plan: Plan) -> None:
    """Raise `ConfigError` if a batch, a block, the shuffle buffer or the cache alone exceeds the usable memory."""
    mixture = plan.job_spec.mixture
    count = min(plan.job_spec.settings.batch_size, len(mixture))
    read_plans = plan.read_plans.values()
    buffer_bytes = sum(component.buffered_bytes for component in read_plans)
    largest_block = 0
    for component in read_plans:
        if component.block_plan.shuffled is not None:
            largest_block = max(largest_block, int(component.block_bytes(component.block_plan.shuffled).max()))
    ranks = plan.job_spec.settings.node_ranks
    memory = usable_memory() // ranks
    shared = f" beside the node's other ranks ({ranks} in all; if only it has this loader, pass world_size=1)"
    for what, size in (
        (f"A batch of {count:,} (batch_size)", plan.job_spec.batch_bytes),
        ("One block of rows that share their chunks", largest_block),
        ("The shuffle_buffer", buffer_bytes),
        ("The cache (cache_size)", sum(component.cache_bytes for component in read_plans)),
    ):
        if size > memory:
            raise ConfigError(
                f"{what} takes {format_size(size)}, over the limit of {format_size(memory)}, which is all the "
                f"memory that this process may use{shared if ranks > 1 else ''}. There are {mixture}."
            )
