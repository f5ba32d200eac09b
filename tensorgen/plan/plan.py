"""Everything about a run that follows from the samples and the settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.order.blocks import BlockPlan, Blocks, Chunking, plan_blocks
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import Order
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.sizes import MiB, format_size
from tensorgen_workers.resources import usable_memory

# In file order, a window need only be large enough to keep the workers busy.
_UNSHUFFLED_GROUP_BYTES = 32 * MiB


@dataclass(frozen=True)
class ComponentPlan:
    """How one selection is read."""

    selection: Selection
    #: With blocks and windows counted in the selection's members.
    block_plan: BlockPlan
    #: Its share of `shuffle_buffer`.
    buffer_bytes: int
    order: Order
    #: Every member once, in file order, whatever the rank.
    in_file_order: Order
    #: The members that the cache holds, the origins that it holds sample by sample, and its size.
    cached: range
    cached_sources: tuple[int, ...]
    cache_bytes: int

    def sizes(self, blocks: Blocks) -> Integers:
        """The bytes of each block, decoded."""
        return decoded_rows(self.selection, blocks.starts[:-1], np.diff(blocks.starts)) * blocks.row_bytes

    def group_bytes(self, order: Order) -> int:
        """About the most that one window of an order takes, beside the cache."""
        if self.block_plan.shuffled is None or order.blocks is None or len(self.cached) == order.count:
            return 0
        sizes = self.sizes(self.block_plan.shuffled)
        return max(int(sizes.sum()) * min(order.group_size, len(order.share)) // order.count, int(sizes.max()))


class Traversal(NamedTuple):
    """One way through a plan's samples: the order of the batches, and the mode that they are built in."""

    order: Order
    mode: Mode


@dataclass(frozen=True)
class Plan:
    """How a mixture is read with some settings: the order of its epochs, and each component's blocks and cache."""

    job_spec: JobSpec
    components: tuple[ComponentPlan, ...]
    order: Order

    def traversal(self, mode: Mode) -> Traversal:
        """The epochs for training. For the other modes, which need one component, each sample once in file order."""
        if mode == Mode.TRAIN:
            return Traversal(self.order, mode)
        (component,) = self.components
        return Traversal(component.in_file_order, mode)


def decoded_rows(selection: Selection, firsts: Integers, counts: Integers) -> Integers:
    """How many decoded rows each run of members needs."""
    return (
        counts
        if selection.sample_set.sample_index.locator.windows is None
        else selection.window_rows(firsts, counts)[2]
    )


def make_plan(samples: Mixture, settings: Settings, *, staged: bool = True) -> Plan:
    """Without `staged`, every sample is read by itself."""
    drawing = {name: getattr(settings, name) for name in ("drop_last", "shuffle", "seed", "rank", "world_size")}
    if samples.counts is None:
        components: tuple[ComponentPlan, ...] = (_plan_component(samples.components[0], settings, staged),)
        order = components[0].order
    else:
        components = tuple(
            _plan_component(component, _component_settings(settings, samples, n), staged)
            for n, component in enumerate(samples.components)
        )
        orders = tuple(component.order for component in components)
        order = MixedOrder(len(samples), settings.batch_size, **drawing, component_orders=orders, counts=samples.counts)
    if not len(order):
        whose = " on each rank" if settings.world_size > 1 else ""
        raise ConfigError(
            f"drop_last=True leaves no batch: batch_size is {settings.batch_size:,}, "
            f"and there are {len(samples) // settings.world_size:,} samples{whose}."
        )
    plan = Plan(JobSpec(samples, settings), components, order)
    _require_memory(plan)
    return plan


def _component_settings(settings: Settings, samples: Mixture, number: int) -> Settings:
    """Each source of a mix has an order of its own. Half of the memory is shared evenly, and half by size."""
    total, size, datasets = int(samples.starts[-1]), len(samples.components[number]), len(samples.components)
    return replace(
        settings,
        seed=int(seed_for(settings.seed, RngDomain.SOURCE, number).generate_state(1, np.uint64)[0]),
        shuffle_buffer=max(settings.shuffle_buffer * (total + size * datasets) // (2 * total * datasets), 1),
        cache_size=settings.cache_size * size // total,
        rank=0,
        world_size=1,
    )


def _plan_component(selection: Selection, settings: Settings, staged: bool) -> ComponentPlan:
    count, sources = len(selection), selection.sample_set.sources
    arrangement = None if settings.shuffle else selection.arrangement
    block_plan = _block_plan(selection, settings) if staged else BlockPlan((), None, count)
    windowed, window_bytes = block_plan.shuffled, 0
    in_file_order = Order(count, settings.batch_size)
    if windowed is not None:
        rows = int(decoded_rows(selection, windowed.starts[:-1], np.diff(windowed.starts)).sum())
        window_bytes = -(-rows * windowed.row_bytes // count)
        block_plan = replace(block_plan, group_size=max(block_plan.group_size * count // rows, 1))
        window = min(block_plan.group_size, max(_UNSHUFFLED_GROUP_BYTES // window_bytes, 1))
        in_file_order = replace(in_file_order, blocks=windowed.starts, group_size=window)
    order = replace(
        in_file_order,
        drop_last=settings.drop_last,
        shuffle=settings.shuffle,
        seed=settings.seed,
        rank=settings.rank,
        world_size=settings.world_size,
        group_size=block_plan.group_size if settings.shuffle else in_file_order.group_size,
        arrangement=arrangement,
        blocks=in_file_order.blocks if arrangement is None else None,
    )
    decoded = {number for blocks in (*block_plan.resident, windowed) if blocks for number in blocks.source_ids}
    by_sample = tuple(n for n in selection.sample_set.used_sources if n not in decoded and sources[n].cacheable)
    sample_bytes = sum(sources[number].sample_bytes for number in by_sample) + window_bytes
    first = 0 if settings.shuffle or settings.served or arrangement is not None else order.share.start
    cached = range(first, min(first + (settings.cache_size // sample_bytes if sample_bytes else 0), count))
    buffer = settings.shuffle_buffer
    return ComponentPlan(
        selection, block_plan, buffer, order, in_file_order, cached, by_sample, len(cached) * sample_bytes
    )


def _block_plan(selection: Selection, settings: Settings) -> BlockPlan:
    """Blocks are cut from the rows of the shards in use, and then counted in members."""
    sample_set, locator, shards = selection.sample_set, selection.sample_set.sample_index.locator, selection.shards
    if not locator.has_rows:
        return BlockPlan((), None, len(selection))
    unused = Chunking(0, np.ones(len(shards), np.int64))
    chunkings = [unused] * len(sample_set.sources)
    for number in sample_set.used_sources:
        chunkings[number] = sample_set.sources[number].chunking(shards)
    starts = starts_of(locator.extents[shards, 0])
    block_plan = plan_blocks(
        chunkings,
        starts,
        settings.shuffle_buffer,
        shared=settings.world_size > 1,
        kept=0 if locator.windows else len(selection),
        overlap=locator.window_reach[1] - locator.window_reach[0],
    )

    def in_members(blocks: Blocks) -> Blocks:
        places = starts.searchsorted(blocks.starts[:-1], "right") - 1
        numbers = locator.first_from(shards[places], blocks.starts[:-1] - starts[places])
        return replace(blocks, starts=np.unique(np.append(selection.numbers.rank(numbers), len(selection))))

    return BlockPlan(
        tuple(map(in_members, block_plan.resident)),
        block_plan.shuffled and in_members(block_plan.shuffled),
        block_plan.group_size,
    )


def _require_memory(plan: Plan) -> None:
    samples = plan.job_spec.mixture
    count = min(plan.job_spec.settings.batch_size, len(samples))
    staged = largest = 0
    for component in plan.components:
        staged += sum(int(component.sizes(blocks).sum()) for blocks in component.block_plan.resident)
        if component.block_plan.shuffled is not None:
            sizes = component.sizes(component.block_plan.shuffled)
            staged += int(sizes.sum() * min(2 * component.order.group_size / component.order.count, 1))
            largest = max(largest, int(sizes.max()))
    memory = usable_memory()
    for what, size in (
        (f"A batch of {count:,} (batch_size)", plan.job_spec.batch_bytes),
        ("One block of rows that share their chunks", largest),
        ("The shuffle_buffer", staged),
        ("The cache (cache_size)", sum(component.cache_bytes for component in plan.components)),
    ):
        if size > memory:
            raise ConfigError(
                f"{what} takes {format_size(size)}, over the limit of {format_size(memory)}, which is all the "
                f"memory that this process may use. There are {samples}."
            )
