"""Choosing the windows or patches that give a draw's figures, where reading every one would take far too long."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

import numpy as np

from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.samples.layouts import Patches, Windows
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import ranges

logger = logging.getLogger("tensorgen")

# The chosen samples cover the data about so many times, and have at least so many rows or voxels in all.
_COVERS = 4
_LEAST_POSITIONS = 1 << 26
_MOST_SAMPLES = 1 << 20
# Each shard keeps at least so many, for the figures of its own file.
_LEAST_OF_A_SHARD = 64


def thinned(selection: Selection) -> Selection:
    """An evenly spread part of many samples that overlap, which is the same every time. Others are left as they are."""
    layout = selection.sample_set.sample_index.locator.layout
    if isinstance(layout, Windows):
        positions, between_samples = layout.length, layout.stride
    elif isinstance(layout, Patches):
        positions, between_samples = math.prod(layout._sizes), int(np.prod(np.asarray(layout.stride)))
    else:
        return selection
    covering = _COVERS * len(selection) * between_samples // positions
    wanted = max(min(covering, _MOST_SAMPLES), _LEAST_POSITIONS // positions)
    if max(covering, wanted) >= len(selection):
        return selection
    sizes = np.diff(selection.starts)
    counts = np.minimum(np.maximum(sizes * (wanted / len(selection)), _LEAST_OF_A_SHARD).astype(np.int64), sizes)
    shards, strata = np.repeat(np.arange(len(sizes)), counts), ranges(np.zeros_like(counts), counts)
    whole, rest = np.divmod(sizes[shards], counts[shards])
    lows, highs = (edges * whole + edges * rest // counts[shards] for edges in (strata, strata + 1))
    places = random_u64(seed_for(0, RngDomain.DRAW), len(lows)) % (highs - lows).astype(np.uint64)
    numbers = selection.numbers.at(selection.starts[shards] + lows + places.astype(np.int64))
    logger.info(
        "Estimating normalization statistics from %d of the %d overlapping samples.", len(numbers), len(selection)
    )
    return replace(selection, numbers=RangeSet.of(numbers), arrangement=None)
