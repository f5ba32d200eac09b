"""Bundles: several batches that a worker makes as one task, since a task costs as much as copying a megabyte."""

from __future__ import annotations

from collections.abc import Iterator

from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.plan import Plan
from tensorgen.plan.tasks import BatchResult
from tensorgen.util.sizes import MiB
from tensorgen.util.tree import Template, build, leaves_of

_MOST_BATCHES = 16
# Two such bundles a worker are no more than the usual prefetch, which comes on top of the shuffle buffer.
_MOST_BATCHES_FROM_BLOCKS = 8
_MOST_BYTES = 32 * MiB
_NO_WORK = BatchResult(0, 0)


def bundle_size(plan: Plan, batch_bytes: int, most_bytes: int) -> int:
    """How many batches of this size go into one task, where at most `most_bytes` are prefetched."""
    order = plan.order
    # A user's function may take any time, so batches that call one are not bundled.
    if plan.job_spec.calls_functions:
        return 1
    size = min(_MOST_BYTES, most_bytes // 4) // max(batch_bytes, 1)
    if order.blocks is not None:  # A bundle must not hold more shuffle groups open than its batches would.
        size = min(size, _MOST_BATCHES_FROM_BLOCKS, order.group_size // (4 * order.batch_size))
    return max(min(size, _MOST_BATCHES, order.full_batches), 1)


def unbundle(
    first: Position, count: int, bundle: LoadedBatch, template: Template
) -> Iterator[tuple[Position, LoadedBatch]]:
    """Cut a bundle into its batches, without copying. The first of them carries the count of the bundle's work.

    A bundle of fixed shapes is one long batch. Any other is a tuple of batches, each padded to its own longest sample.
    """
    is_one_batch = bundle.result.contents is None
    leaves = leaves_of(template, bundle.batch) if is_one_batch else []
    batch_size = len(bundle.samples) // count
    for number in range(count):
        rows = slice(number * batch_size, (number + 1) * batch_size)
        batch = build(template, [leaf[rows] for leaf in leaves]) if is_one_batch else bundle.batch[number]
        result = _NO_WORK if number else BatchResult(bundle.result.bytes_read, bundle.result.chunks_decoded)
        yield (
            Position(first.epoch, first.batch + number),
            LoadedBatch(batch, bundle.samples[rows], result, 0, bundle.block_counters, bundle.summary_rows[rows]),
        )
