"""What follows from a plan without running it: how each field is read, and how well the shuffle mixes."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.order.order import Order
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.samples.value_sources import FunctionSource, Hdf5Source
from tensorgen.util.sizes import format_size

#: Below this share of a full shuffle's entropy, the mixing is called poor.
WELL_MIXED = 0.9

_CLASSES, _STRETCHES, _LEAST_STRETCH = 32, 48, 32
_WHY_H5PY = {
    "filters": "it has a filter other than gzip, shuffle and Fletcher-32",
    "type": "its type is variable-length, an array type or has an unusual layout",
    "virtual": "it is virtual",
    "compact": "it is stored in its header",
    "stored in another file": "it is stored in another file",
}


def field_facts(plan: Plan) -> list[dict[str, Any]]:
    """For each thing that is read: whether that is direct, why not, and what its chunks cost."""
    facts: dict[tuple[int, int], dict[str, Any]] = {}
    for part in plan.parts:
        base = part.selection.base
        for number in base.needed:
            origin, why, cost = base.origins[number], None, "It is held in memory."
            if isinstance(origin, FunctionSource):
                why, cost = "it is read by a function", "Its function opens each sample with h5py."
            elif isinstance(origin, Hdf5Source):
                why, cost = _why_not_direct(origin, part), _cost(origin, number, part)
            fact = {"name": origin.name, "direct": why is None, "why_not": why, "cost": cost}
            facts.setdefault((id(base), number), fact)
    return list(facts.values())


def _why_not_direct(origin: Hdf5Source, part: ComponentPlan) -> str | None:
    column, shards = origin.source.column, part.selection.shards
    counts = np.bincount(column.kind[shards], minlength=len(column.storages)).tolist()
    reasons: Counter[str] = Counter()
    for storage, count in zip(column.storages, counts, strict=True):
        reasons[storage.needs_h5py] += count
    reason, count = next((each for each in reasons.most_common() if all(each)), ("", 0))
    where = f", in {count:,} of {len(shards):,} shards" * (count < len(shards))
    return f"{_WHY_H5PY.get(reason, f'h5py must read it ({reason})')}{where}" if count else None


def _cost(origin: Hdf5Source, number: int, part: ComponentPlan) -> str:
    source, staging = origin.source, part.staging
    geometries = [geometry for geometry in source.geometries if not geometry.storage.fault]
    together = int(source.rows_decoded_together[part.selection.shards].max())
    if all(geometry.storage.held for geometry in geometries):
        return "It is held in memory."
    if source.view.patch and any(geometry.storage.filters for geometry in geometries):
        return "Each patch decodes the chunks that it touches."
    if together == 1:
        filtered = any(geometry.storage.filters for geometry in geometries)
        return "Each sample is decoded by itself, with no waste." if filtered else "A sample is a plain copy."
    plain = f"{together:,} rows share their chunks, so a plain shuffled read decodes {together:,} times too much."
    if any(number in blocks.fields for blocks in staging.resident):
        size = format_size(source.row_bytes * len(part.selection))
        return f"{plain} Here it is decoded once and kept, in {size}."
    if staging.windowed is None or number not in staging.windowed.fields:
        return f"{plain} So does tensorgen, since its samples differ in shape."
    block = format_size(int(part.sizes(staging.windowed).max()))
    return f"{plain} Here it is decoded once an epoch, in blocks of {block}."


def shuffle_facts(plan: Plan) -> dict[str, Any]:
    """`mixing` is a batch's label entropy as a share of a full shuffle's, were the data sorted into 32 classes."""
    if not plan.order.shuffle:
        return {"kind": "none", "mixing": None, "blocks_per_window": None}
    windowed = [part.order for part in plan.parts if part.order.blocks is not None]
    if not windowed:
        return {"kind": "full", "mixing": 1.0, "blocks_per_window": None}
    mixing, order = min(((_mixing(order), order) for order in windowed), key=lambda pair: pair[0])
    assert order.blocks is not None
    per_window = max(min(order.window, order.count) * (len(order.blocks) - 1) // order.count, 1)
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
