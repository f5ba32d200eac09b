"""What follows from a plan without running it: how each field is read, and how well the shuffle mixes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import H5pyReason
from tensorgen.order.order import Order
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.util.sizes import format_size

#: Below this share of a full shuffle's entropy, the mixing is called poor.
WELL_MIXED = 0.9

_CLASSES, _STRETCHES, _LEAST_STRETCH = 32, 48, 32
_WHY_H5PY = {
    H5pyReason.FILTERS: "it has a filter other than gzip, shuffle and Fletcher-32",
    H5pyReason.TYPE: "its type is variable-length, an array type or has an unusual layout",
    H5pyReason.VIRTUAL: "it is virtual",
    H5pyReason.COMPACT: "it is stored in its header",
    H5pyReason.OTHER_FILE: "it is stored in another file",
}


def field_facts(plan: Plan) -> list[dict[str, Any]]:
    """For each thing that is read: whether that is direct, why not, and what its chunks cost."""
    facts: dict[tuple[int, int], dict[str, Any]] = {}
    for component in plan.components:
        sample_set = component.selection.sample_set
        for number in sample_set.used_sources:
            source, why, cost = sample_set.sources[number], None, "It is held in memory."
            if source.function is not None:
                why, cost = "it is read by a function", "Its function opens each sample with h5py."
            elif source.datasets:
                dataset = max(source.datasets, key=lambda each: each.row_bytes)
                why, cost = _why_not_direct(dataset, component), _cost(dataset, number, component)
            fact = {"name": source.name, "direct": why is None, "why_not": why, "cost": cost}
            facts.setdefault((id(sample_set), number), fact)
    return list(facts.values())


def _why_not_direct(dataset: ShardedDataset, component: ComponentPlan) -> str | None:
    dataset_index, shards = dataset.index, component.selection.shards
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


def _cost(dataset: ShardedDataset, number: int, component: ComponentPlan) -> str:
    block_plan = component.block_plan
    geometries = [geometry for geometry in dataset.geometries if not geometry.format.fault]
    together = int(dataset.rows_decoded_together[component.selection.shards].max())
    if all(geometry.format.inline for geometry in geometries):
        return "It is held in memory."
    if dataset.sample_slice.patch and any(geometry.format.filters for geometry in geometries):
        return "Each patch decodes the chunks that it touches."
    if together == 1:
        filtered = any(geometry.format.filters for geometry in geometries)
        return "Each sample is decoded by itself, with no waste." if filtered else "A sample is a plain copy."
    plain = f"{together:,} rows share their chunks, so a plain shuffled read decodes {together:,} times too much."
    if any(number in blocks.source_ids for blocks in block_plan.resident):
        size = format_size(dataset.row_bytes * len(component.selection))
        return f"{plain} Here it is decoded once and kept, in {size}."
    if block_plan.shuffled is None or number not in block_plan.shuffled.source_ids:
        return f"{plain} So does tensorgen, since its samples differ in shape."
    block = format_size(int(component.sizes(block_plan.shuffled).max()))
    return f"{plain} Here it is decoded once an epoch, in blocks of {block}."


def shuffle_facts(plan: Plan) -> dict[str, Any]:
    """`mixing` is a batch's label entropy as a share of a full shuffle's, were the data sorted into 32 classes."""
    if not plan.order.shuffle:
        return {"kind": "none", "mixing": None, "blocks_per_window": None}
    windowed = [component.order for component in plan.components if component.order.blocks is not None]
    if not windowed:
        return {"kind": "full", "mixing": 1.0, "blocks_per_window": None}
    mixing, order = min(((_mixing(order), order) for order in windowed), key=lambda pair: pair[0])
    assert order.blocks is not None
    per_window = max(min(order.group_size, order.count) * (len(order.blocks) - 1) // order.count, 1)
    return {"kind": "windows", "mixing": mixing, "blocks_per_window": per_window}


def _mixing(order: Order) -> float:
    def entropy(order: Order) -> float:
        size, total = min(max(order.batch_size, _LEAST_STRETCH), len(order.share)), 0.0
        for start in np.linspace(0, len(order.share) - size, _STRETCHES).astype(int).tolist():
            counts = np.bincount(order.stretch(0, start, start + size).samples * _CLASSES // order.count)
            total -= sum(count / size * math.log2(count / size) for count in counts.tolist() if count)
        return total

    full = entropy(replace(order, blocks=None))
    return min(entropy(order) / full, 1.0) if full else 1.0


def shuffle_in_words(facts: dict[str, Any]) -> str:
    if facts["kind"] != "windows":
        return "Each epoch is a full permutation." if facts["kind"] == "full" else "The samples are not shuffled."
    verdict = "well" if facts["mixing"] >= WELL_MIXED else "poorly"
    return (
        f"The shuffle draws on about {facts['blocks_per_window']:,} blocks at a time, and mixes {verdict}: on data "
        f"sorted by class, a batch would have {facts['mixing']:.0%} of a full shuffle's label entropy."
    )
