"""Every sample of a loader once, in file order and with no augmentation, apart from its epochs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import (
    Fault,
)
from tensorgen.fields.shapes import padded
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSequence, BatchSource
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.stats import EpochCounter, FaultLog
from tensorgen.plan.tasks import Mode
from tensorgen.util.arrays import Array
from tensorgen.util.progress import ProgressBar
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaves_of

logger = logging.getLogger("tensorgen")


class EvaluationPass:
    """Iterating gives each batch that has samples. The attributes grow as it goes."""

    def __init__(self, batch_source: BatchSource, mode: Mode, label: str) -> None:
        self.ids: list[str] = []
        #: The samples and the files that are not among `ids`.
        self.failed: list[Fault] = []
        #: For each place in a batch, why some of `ids` have no output there.
        self.unlabelled: dict[LeafPath, list[Fault]] = {}
        self._batch_source = batch_source
        self._mode = mode
        self._label = label

    def __iter__(self) -> Iterator[LoadedBatch]:
        self._batch_source.require_open()
        total, failed, sequences = self._batch_source.full_pass(self._mode)
        self.failed += failed
        random = False
        with ProgressBar(self._label, lambda: (len(self.ids), total)) as bar, contextlib.closing(sequences):
            for sequence in sequences:
                for loaded in self._loaded_batches(sequence):
                    random |= loaded.random
                    yield loaded
                    bar.tick()
        if not self.ids:
            raise DataError(f"None of the {total:,} samples can be read. The first: {self.failed[-1]}")
        if random:
            logger.warning(
                "These results are for randomly changed samples, since transform or batch_transform drew from its "
                "rng. Use a generator that has no such transform."
            )

    def _loaded_batches(self, sequence: BatchSequence) -> Iterator[LoadedBatch]:
        keys = [key for key, _ in keyed_leaves(sequence.batch_spec.template)]
        epoch_counter = EpochCounter(sequence.batch_spec, 0, 0, FaultLog())
        for index in range(sequence.batch_spec.batches):
            loaded = sequence.fetch(Position(0, index), ahead=True, named=True)
            epoch_counter.add(loaded)
            self.failed += loaded.lost
            for leaf, fault in loaded.unlabelled:
                self.unlabelled.setdefault(keys[leaf], []).append(fault)
            if loaded.ids:
                self.ids += loaded.ids
                yield loaded


def copied(batch: Any) -> Any:
    """Out of shared memory, so that its slot can be used again."""
    leaves: list[Array] = []
    template = flatten(batch, leaves)
    return build(template, [leaf.copy() for leaf in leaves])


def concatenate(batches: Sequence[Any], padding: dict[LeafPath, Any]) -> Any:
    """Batches as one. Those places that are padded to a batch's longest are padded to the longest of all."""
    template = flatten(batches[0], [])
    keys = [key for key, _ in keyed_leaves(batches[0])]
    joined = []
    for key, parts in zip(keys, zip(*(leaves_of(template, batch) for batch in batches), strict=True), strict=True):
        shapes = {part.shape[1:] for part in parts}
        if len(shapes) > 1 and (key not in padding or len(set(map(len, shapes))) > 1):
            raise ConfigError(
                f"The batches do not make one array, since their samples have shapes {sorted(shapes)[:3]}. "
                "Give that Field a shape, with None for an axis that is padded to the longest."
            )
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        arrays: list[Array] = [padded(part, longest, padding.get(key)) for part in parts]
        joined.append(np.concatenate(arrays))
    return build(template, joined)
