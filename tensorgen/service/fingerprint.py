"""A digest that differs if a server, started again, would give other batches than before."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.batches import checkpoint
from tensorgen.batches.feed import Feed
from tensorgen.batches.plan import make_plan
from tensorgen.batches.recipe import Recipe
from tensorgen.order.order import Position
from tensorgen.samples.origins import Listed
from tensorgen.samples.structure import keyed_leaves
from tensorgen.sizes import MiB
from tensorgen_workers.engine import Engine

_PROBED_SAMPLES, _PROBED_BYTES = 8, 64 * MiB


def fingerprint(recipe: Recipe, engine: Engine) -> str:
    """It covers the selection, each file's size and times, the tables' values, and one small batch.

    Functions cannot be compared, so that batch stands for them.
    """
    digest, samples = hashlib.sha256(), recipe.samples

    def add(value: Any) -> None:
        if isinstance(value, np.ndarray):
            add([str(value.dtype), value.shape])
            digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        else:
            digest.update(json.dumps(value).encode())

    size = max(min(_PROBED_BYTES // max(recipe.packing(1).size, 1), _PROBED_SAMPLES), 1)
    settings = replace(recipe.settings, batch_size=size, drop_last=False, shuffle=True, seed=0, rank=0, world_size=1)
    add(checkpoint.describe(make_plan(samples, settings)))
    for base in samples.bases:
        for index in base.indexes:
            add(index.stamps)
            add(sorted(index.companions.items()))
        for origin in base.origins:
            for array in (origin.values, origin.absent, origin.entries) if isinstance(origin, Listed) else ():
                add(array)
    plan = make_plan(samples, replace(settings, cache_size=0), staged=False)
    probe = Feed(engine, plan).peek(plan.order, Position(0, 0))
    add(samples.ids(probe.samples))
    for key, leaf in keyed_leaves(probe.batch):
        add(repr(key))
        add(leaf)
    return digest.hexdigest()[:32]
