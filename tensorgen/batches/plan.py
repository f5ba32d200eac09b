"""Everything about a run that follows from the samples and the settings."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from tensorgen.batches.recipe import Recipe
from tensorgen.errors import ConfigError
from tensorgen.order.blocks import Blocks, Chunking, Staging, plan_staging
from tensorgen.order.order import Order
from tensorgen.samples.sample_set import SampleSet
from tensorgen.settings import Settings
from tensorgen.sizes import MiB, format_size
from tensorgen_workers.machine import usable_memory

logger = logging.getLogger("tensorgen")

# In file order, a window need only be large enough to keep the workers busy.
_UNSHUFFLED_WINDOW = 32 * MiB
_FEW_BLOCKS = 32


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    staging: Staging
    order: Order
    #: Every sample once, in file order, whatever the rank.
    prediction_order: Order
    #: The samples that the cache holds, and the sources that it holds row by row.
    cached: range
    cached_sources: tuple[int, ...]


def make_plan(samples: SampleSet, settings: Settings) -> Plan:
    alone = np.ones(1, np.int64)
    chunkings = [Chunking(s.row_bytes, alone if s.shape is None else s.rows_decoded_together) for s in samples.sources]
    staging = plan_staging(chunkings, samples.starts, settings.shuffle_buffer, shared=settings.world_size > 1)
    windowed = staging.windowed
    in_file_order = Order(len(samples), settings.batch_size)
    if windowed is not None:
        window = min(staging.window, max(_UNSHUFFLED_WINDOW // windowed.row_bytes, 1))
        in_file_order = replace(in_file_order, blocks=windowed.starts, window=window)
    order = replace(
        in_file_order,
        drop_last=settings.drop_last,
        shuffle=settings.shuffle,
        seed=settings.seed,
        rank=settings.rank,
        world_size=settings.world_size,
        window=staging.window if settings.shuffle else in_file_order.window,
    )
    if not len(order):
        whose = " on each rank" if settings.world_size > 1 else ""
        raise ConfigError(
            f"drop_last=True leaves no batch: batch_size is {settings.batch_size:,}, "
            f"and there are {len(samples) // settings.world_size:,} samples{whose}."
        )
    staged = {number for blocks in (*staging.resident, windowed) if blocks for number in blocks.fields}
    by_row = tuple(n for n, s in enumerate(samples.sources) if n not in staged and s.shape is not None)
    row_bytes = sum(samples.sources[n].row_bytes for n in by_row) + (windowed.row_bytes if windowed else 0)
    first = 0 if settings.shuffle else order.share.start
    cached = range(first, min(first + (settings.cache_size // row_bytes if row_bytes else 0), len(samples)))
    plan = Plan(Recipe(samples, settings), staging, order, in_file_order, cached, by_row)
    _require_memory(plan, len(cached) * row_bytes)
    return plan


def _largest_block(blocks: Blocks) -> int:
    return int(np.diff(blocks.starts).max()) * blocks.row_bytes


def _require_memory(plan: Plan, cache_bytes: int) -> None:
    samples, settings, windowed = plan.recipe.samples, plan.recipe.settings, plan.staging.windowed
    count = min(settings.batch_size, len(samples))
    staged = sum(blocks.row_bytes for blocks in plan.staging.resident) * len(samples)
    staged += 2 * plan.order.window * windowed.row_bytes if windowed else 0
    memory = usable_memory()
    for what, size in (
        (f"A batch of {count:,} (batch_size)", plan.recipe.packing(count).size),
        ("One block of rows that share their chunks", _largest_block(windowed) if windowed else 0),
        ("The shuffle_buffer", min(staged, sum(s.row_bytes for s in samples.sources) * len(samples))),
        ("The cache (cache_size)", cache_bytes),
    ):
        if size > memory:
            raise ConfigError(
                f"{what} takes {format_size(size)}, over the limit of {format_size(memory)}, which is all the "
                f"memory that this process may use. There are {samples}."
            )


def warn_of_chunking(plan: Plan) -> None:
    for source in plan.recipe.samples.sources:
        if source.shape is None and (rows := int(source.rows_decoded_together.max())) > 1:
            logger.warning(
                "Reading %r will be slow: its samples differ in shape, so each batch decodes its chunks of up to %d "
                "rows again. Store it with one shape, or with one row a chunk.",
                *(source.name, rows),
            )
    blocks, order = plan.staging.windowed, plan.order
    if blocks is None:
        return
    names = ", ".join(repr(plan.recipe.samples.sources[number].name) for number in blocks.fields[:3])
    buffer, largest = plan.recipe.settings.shuffle_buffer, _largest_block(blocks)
    cures = (
        f"Raise shuffle_buffer (now {format_size(buffer)}) to {format_size(4 * _FEW_BLOCKS * largest)}, "
        "or repack the files with fewer rows in a chunk."
    )
    per_window = order.window * (len(blocks.starts) - 1) // order.count
    if largest > buffer // 2:
        mixing = ", and a batch comes from one block" if order.shuffle else ""
        logger.warning(
            "A block of %s takes %s decoded, which is over half of shuffle_buffer. Two are held all the same%s. %s",
            *(names, format_size(largest), mixing, cures),
        )
    elif order.shuffle and per_window < _FEW_BLOCKS and order.window < len(order.share):
        logger.warning(
            "The shuffle mixes poorly: the chunks of %s hold many rows each, so a batch draws on only about %d "
            "blocks of neighbouring rows. %s",
            *(names, per_window, cures),
        )
