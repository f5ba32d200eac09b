"""What a plan tells without being run: how each field is read, what that costs, and how well the shuffle mixes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import H5pyReason
from tensorgen.order.order import Order
from tensorgen.plan.chunk_sharing import repeated_chunks
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.plan.read_size import has_remote_files
from tensorgen.util.sizes import format_size

#: Below this share of a full shuffle's entropy, the mixing is called poor.
WELL_MIXED = 0.9

# Mixing is measured as if the data were sorted into so many classes, on so many stretches of at least this length.
_CLASSES = 32
_STRETCHES = 48
_LEAST_STRETCH = 32
_WHY_H5PY = {
    H5pyReason.FILTERS: "it has a filter that only h5py can undo, or that needs imagecodecs, which is not installed",
    H5pyReason.TYPE: "its type is an array type, nests variable-length values or has an unusual layout",
    H5pyReason.NO_CHUNK_ITER: "this h5py's HDF5 is too old to list so many chunks, so upgrade h5py",
    H5pyReason.VIRTUAL: "it is virtual",
    H5pyReason.COMPACT: "it is stored in its header",
    H5pyReason.OTHER_FILE: "it is stored in another file",
}


def field_facts(plan: Plan) -> list[dict[str, Any]]:
    """Return an entry for each value source in use: whether it is read directly, why not, and what its chunks cost."""
    facts: dict[tuple[int, int], dict[str, Any]] = {}
    for component in plan.read_plans.values():
        sample_set = component.selection.sample_set
        for source_id in sample_set.used_sources:
            source = sample_set.sources[source_id]
            why_not: str | None = None
            if source.function is not None:
                why_not = "it is read by a function"
                cost = "Its function opens each sample with h5py."
            elif source.datasets:
                largest = max(source.datasets, key=lambda dataset: dataset.row_bytes)
                why_not = _why_not_direct(largest, component)
                cost = _chunk_cache_cost(largest, plan) or _cost(largest, source_id, component)
                if source.decoder is not None:
                    cost = "Each sample is read as stored, and then given to its decoder."
                cost += _how_fetched(largest, source_id, component, plan.job_spec.read_size)
            else:
                cost = "It is held in memory."
            fact = {"name": source.name, "direct": why_not is None, "why_not": why_not, "cost": cost}
            facts.setdefault((id(sample_set), source_id), fact)
    return list(facts.values())


def _how_fetched(dataset: ShardedDataset, source_id: int, component: ComponentPlan, read_size: int) -> str:
    """Return a sentence, to follow another, on how a source is fetched from URLs or with a `read_size`."""
    block_plan = component.block_plan
    if any(blocks and source_id in blocks.source_ids for blocks in (*block_plan.resident, block_plan.shuffled)):
        return f" Neighbouring rows are fetched together (read_size is {format_size(read_size)})." if read_size else ""
    is_in_index = all(each.inline or each.fault for stored in dataset.stored_in for each in stored.index.formats)
    if is_in_index or not has_remote_files(component.selection.sample_set):
        return ""
    return " Each sample can take a request, or several."


def _why_not_direct(dataset: ShardedDataset, component: ComponentPlan) -> str | None:
    """Return the commonest reason why h5py has to read the dataset, or None if every shard is read directly."""
    dataset_index = dataset.index
    shards = component.selection.shards
    counts = np.bincount(dataset_index.format_ids[shards], minlength=len(dataset_index.formats)).tolist()
    reasons: Counter[H5pyReason] = Counter()
    for dataset_format, count in zip(dataset_index.formats, counts, strict=True):
        if count and dataset_format.needs_h5py:
            reasons[dataset_format.needs_h5py] += count
    if not reasons:
        return None
    reason, count = reasons.most_common(1)[0]
    why = _WHY_H5PY.get(reason, f"h5py must read it ({reason.value})")
    return why if count == len(shards) else f"{why}, in {count:,} of {len(shards):,} shards"


def _chunk_cache_cost(dataset: ShardedDataset, plan: Plan) -> str | None:
    """Say in words what is kept of the chunks that samples share, unless the chunk cache has none of this dataset."""
    if dataset.with_repeated_chunks is None:
        return None
    needed = sum(chunks.bytes for chunks in repeated_chunks(plan.job_spec.mixture))
    kept = sum(plan.chunk_cache_bytes)
    if kept >= needed:
        return f"Samples share its chunks, which are decoded once and kept, in {format_size(needed)}."
    return (
        f"Samples share its chunks, and shuffle_buffer keeps {format_size(kept)} of the {format_size(needed)} that "
        "such chunks take decoded. The others are decoded for each sample that touches them."
    )


def _cost(dataset: ShardedDataset, source_id: int, component: ComponentPlan) -> str:
    """Say in words how much is decoded to read one sample of the dataset, and what the plan does about any waste."""
    block_plan = component.block_plan
    geometries = [geometry for geometry in dataset.geometries if not geometry.format.fault]
    shared_rows = int(dataset.rows_decoded_together[component.selection.shards].max())
    if all(geometry.format.inline for geometry in geometries):
        return "It is held in memory."
    if dataset.sample_slice.patch and any(geometry.format.filters for geometry in geometries):
        return "Each patch decodes the chunks that it touches."
    if shared_rows == 1:
        filtered = any(geometry.format.filters for geometry in geometries)
        return "Each sample is decoded by itself, with no waste." if filtered else "A sample is a plain copy."
    plain_cost = (
        f"{shared_rows:,} rows share their chunks, so a plain shuffled read decodes {shared_rows:,} times too much."
    )
    if any(source_id in blocks.source_ids for blocks in block_plan.resident):
        size = format_size(dataset.row_bytes * len(component.selection))
        return f"{plain_cost} Here it is decoded once and kept, in {size}."
    if block_plan.shuffled is None or source_id not in block_plan.shuffled.source_ids:
        return f"{plain_cost} So does tensorgen, since its samples differ in shape."
    block_size = format_size(int(component.block_bytes(block_plan.shuffled).max()))
    return f"{plain_cost} Here it is decoded once an epoch, in blocks of {block_size}."


def shuffle_facts(plan: Plan) -> dict[str, Any]:
    """Describe the shuffle of the component that mixes worst, as the reports' "shuffle".

    "mixing" is a batch's label entropy as a share of a full shuffle's, were the data sorted into 32 classes. In the
    reports' format, a "window" is a shuffle group.
    """
    if not plan.order.shuffle:
        return {"kind": "none", "mixing": None, "blocks_per_window": None}
    block_orders = [component.order for component in plan.components if component.order.blocks is not None]
    if not block_orders:
        return {"kind": "full", "mixing": 1.0, "blocks_per_window": None}
    mixings = [_mixing(order) for order in block_orders]
    worst_mixing = min(mixings)
    order = block_orders[mixings.index(worst_mixing)]
    assert order.blocks is not None
    blocks_a_group = max(min(order.group_size, order.count) * (len(order.blocks) - 1) // order.count, 1)
    return {"kind": "windows", "mixing": worst_mixing, "blocks_per_window": blocks_a_group}


def _mixing(order: Order) -> float:
    """Return the label entropy of stretches spread over the first epoch, as a share of a full shuffle's."""

    def entropy(order: Order) -> float:
        size = min(max(order.batch_size, _LEAST_STRETCH), len(order.share))
        total = 0.0
        for start in np.linspace(0, len(order.share) - size, _STRETCHES).astype(int).tolist():
            counts = np.bincount(order.samples_between(0, start, start + size).samples * _CLASSES // order.count)
            total -= sum(count / size * math.log2(count / size) for count in counts.tolist() if count)
        return total

    full = entropy(replace(order, blocks=None))
    return min(entropy(order) / full, 1.0) if full else 1.0


def shuffle_in_words(facts: dict[str, Any]) -> str:
    """Put what `shuffle_facts` returns into a sentence."""
    if facts["kind"] != "windows":
        return "The shuffle mixes all samples fully." if facts["kind"] == "full" else "The samples are not shuffled."
    verdict = "well" if facts["mixing"] >= WELL_MIXED else "poorly"
    return (
        f"The shuffle draws on about {facts['blocks_per_window']:,} blocks at a time, and mixes {verdict}: on data "
        f"sorted by class, a batch would have {facts['mixing']:.0%} of a full shuffle's label entropy."
    )
