"""A digest that differs if a server, started again, would give other batches than before."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.prefetch import Prefetcher
from tensorgen.plan import checkpoint
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.util.sizes import MiB
from tensorgen.util.tree import keyed_leaves
from tensorgen_workers.engine import Engine

logger = logging.getLogger("tensorgen")

# Limits on the one batch that the fingerprint covers.
_PROBED_SAMPLES = 8
_PROBED_BYTES = 64 * MiB


def fingerprint(job_spec: JobSpec, engine: Engine) -> str:
    """A digest of the selection, each file's version, the tables' values, and one small batch.

    Functions cannot be compared, so that batch stands for them. It is made twice, and left out if the two differ.
    """
    digest = hashlib.sha256()
    mixture = job_spec.mixture

    def add(value: Any) -> None:
        if isinstance(value, np.ndarray):
            add([str(value.dtype), value.shape])
            digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        else:
            digest.update(json.dumps(value).encode())

    sample_bytes = max(job_spec.packing(1).size, 1)
    size = max(min(_PROBED_BYTES // sample_bytes, _PROBED_SAMPLES), 1)
    settings = replace(job_spec.settings, batch_size=size, drop_last=False, shuffle=True, seed=0, rank=0, world_size=1)
    add(checkpoint.describe(make_plan(mixture, settings)))
    for sample_set in mixture.sample_sets:
        for index in sample_set.indexes:
            add([index.version_of(file).content for file in index.files.tolist()])
            add(sorted((path, each.content) for linked in index.linked_files.values() for path, each in linked))
        for source in sample_set.sources:
            for array in source.known_values:
                add(array)
    plan = make_plan(mixture, replace(settings, cache_size=0), in_blocks=False)
    prefetcher = Prefetcher(engine, plan)
    traversal = plan.traversal(Mode.TRAIN)
    first, second = (
        _batch_digest(prefetcher.get_without_prefetch(traversal, Position(0, 0)), mixture) for _ in range(2)
    )
    if first != second:
        logger.warning(
            "The same batch came out differently twice, so streams cannot be repeated or resumed exactly. "
            "A function should draw only from its rng or the global generators, and hold no state."
        )
    add(first if first == second else None)
    return digest.hexdigest()[:32]


def _batch_digest(loaded: LoadedBatch, mixture: Mixture) -> str:
    digest = hashlib.sha256(json.dumps(mixture.ids(loaded.samples)).encode())
    if loaded.batch is None:
        return digest.hexdigest()
    for key, leaf in keyed_leaves(loaded.batch):
        digest.update(f"{key} {leaf.dtype} {leaf.shape}".encode())
        # The bytes between a record's members are whatever the slot held before.
        digest.update(repr(leaf.tolist()).encode() if leaf.dtype.names else leaf.tobytes())
    return digest.hexdigest()
