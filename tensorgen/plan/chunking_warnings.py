"""Warnings about chunking that will be slow to read, or will mix poorly."""

from __future__ import annotations

import logging
from collections import Counter

from tensorgen.plan.chunk_sharing import repeated_chunks
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.util.sizes import format_size

logger = logging.getLogger("tensorgen")

# A shuffle group with fewer blocks than this mixes poorly.
_FEW_BLOCKS = 32
# Among fewer batches than this, bucketing leaves much of the padding.
_FEW_BATCHES = 8
# So many components of a mixture may decode the same chunks without a warning.
_FEW_COMPONENTS = 4


def warn_of_chunking(plan: Plan) -> None:
    """Log a warning, with its cure, for each way in which the files' chunks suit this plan badly."""
    all_chunks_fit = plan.chunk_cache_bytes[0] == sum(chunks.bytes for chunks in repeated_chunks(plan.job_spec.mixture))
    for sample_set in plan.job_spec.mixture.sample_sets:
        for dataset in sample_set.datasets:
            is_text = not dataset.dtype.itemsize
            rows = int(dataset.rows_decoded_together.max())
            is_kept = all_chunks_fit and dataset.with_repeated_chunks is not None
            if dataset.shape is None and rows > 1 and not (is_text or is_kept or dataset.has_variable_length):
                logger.warning(
                    "Reading %r will be slow: its samples differ in shape, so each batch decodes its chunks of "
                    "up to %d rows again. Raise shuffle_buffer until its decoded chunks fit in it, or store it with "
                    "one shape, or with one row a chunk.",
                    dataset.key.name(),
                    rows,
                )
    decoders_per_set = Counter(
        component.selection.sample_set
        for component in plan.read_plans.values()
        if component.block_plan.shuffled is not None
    )
    most_decoders = max(decoders_per_set.values(), default=0)
    if most_decoders > _FEW_COMPONENTS and plan.job_spec.read_size:
        logger.warning(
            "%d sources of the mix take their rows from the same files, and each fetches its own, in many small reads. "
            "samples.draw(weights=...), with a weight for each sample, fetches neighbouring rows together. Or raise "
            "shuffle_buffer until all their rows fit in it.",
            most_decoders,
        )
    elif most_decoders > _FEW_COMPONENTS:
        logger.warning(
            "%d sources of the mix draw on the same chunks of many rows, and each decodes those for itself. "
            "samples.draw(weights=...), with a weight for each sample, decodes them about once. Or raise "
            "shuffle_buffer until their decoded chunks fit in it, or use `tensorgen repack`.",
            most_decoders,
        )
    warnings = (
        _block_warning(component, plan.job_spec.settings.shuffle_buffer, plan.job_spec.read_size)
        for component in plan.read_plans.values()
    )
    if warning := next(filter(None, warnings), None):
        logger.warning("%s", warning)
    if plan.job_spec.settings.bucketed:
        _warn_of_small_sort_groups(plan)


def _warn_of_small_sort_groups(plan: Plan) -> None:
    """Warn if a shuffle group, which no sample leaves for the sake of bucketing, lasts only a few batches."""
    mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
    for component, count in zip(plan.components, mixture.counts or [len(mixture)], strict=True):
        order = component.order
        samples = order.group_size * len(order.share) * len(mixture) // max(order.count * count, 1)
        samples *= order.world_size
        if order.blocks is not None and samples < min(_FEW_BATCHES * settings.batch_size, len(plan.order.share)):
            logger.warning(
                "bucket_by will do little: it sorts the samples whose chunks are in the shuffle buffer together, and "
                "those are only about %d at a time, for batches of %d. Raise shuffle_buffer (now %s) to %s.",
                samples,
                settings.batch_size,
                format_size(settings.shuffle_buffer),
                format_size(4 * _FEW_BATCHES * settings.batch_size * settings.shuffle_buffer / max(samples, 1)),
            )
            return


def _block_warning(component: ComponentPlan, shuffle_buffer: int, read_size: int) -> str | None:
    """The warning that a component's blocks call for, if any. `shuffle_buffer` is the whole setting, in bytes."""
    blocks, order = component.block_plan.shuffled, component.order
    if blocks is None:
        return None
    names = ", ".join(
        repr(component.selection.sample_set.sources[source_id].name) for source_id in blocks.source_ids[:3]
    )
    sources, shards = component.selection.sample_set.sources, component.selection.shards
    why, other_cure = "its chunks hold many rows each", "give the files fewer rows in a chunk with `tensorgen repack`"
    if read_size and not any(sources[source_id].chunking(shards).needs_blocks for source_id in blocks.source_ids):
        why, other_cure = (
            "many neighbouring rows are fetched together",
            f"lower read_size (now {format_size(read_size)})",
        )
    if order.arrangement is not None:
        return (
            f"Reading {names} will be slow: {why}, and the samples are not in file order. "
            "Select them in ascending order, or pass shuffle=True."
        )
    largest = int(component.block_bytes(blocks).max())
    cures = (
        f"Raise shuffle_buffer (now {format_size(shuffle_buffer)}) to "
        f"{format_size(4 * _FEW_BLOCKS * largest * shuffle_buffer / component.buffer_bytes)}, "
        f"or {other_cure}."
    )
    blocks_per_group = order.group_size * (len(blocks.starts) - 1) // order.count
    if largest > component.buffer_bytes // 2:
        unmixed = ", and a batch comes from one block" if order.shuffle else ""
        return (
            f"A block of {names} takes {format_size(largest)} decoded, which is over half of shuffle_buffer. "
            f"Two are held all the same{unmixed}. {cures}"
        )
    if order.shuffle and blocks_per_group < _FEW_BLOCKS and order.group_size < len(order.share):
        return (
            f"The shuffle mixes poorly, because of {names}: {why}, so a batch draws on only about "
            f"{blocks_per_group} blocks of neighbouring rows. {cures}"
        )
    return None
