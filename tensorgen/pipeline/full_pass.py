"""Reading every sample once, with no augmentation, apart from a loader's epochs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import DataError
from tensorgen.faults import Fault
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSequence, BatchSource
from tensorgen.pipeline.joining import concatenate, copied, require_row_a_sample, warn_of_numbering
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.stats import EpochCounter, FaultLog
from tensorgen.plan.tasks import Mode
from tensorgen.util.arrays import Integers
from tensorgen.util.progress import ProgressBar
from tensorgen.util.sizes import MiB
from tensorgen.util.tree import LeafPath, keyed_leaves, mapped

logger = logging.getLogger("tensorgen")

# A full pass reads batches of about this many bytes, and of no more samples than this.
_BATCH_BYTES = 4 * MiB
MOST_SAMPLES = 4096
#: The batch size where a user's function is called, whose samples may be of any size and take any time.
FUNCTION_BATCH_SIZE = 16


class FullPass:
    """The loop that reads every sample once, apart from a loader's epochs, with a progress bar around it.

    `arrays`, `predict`, `Samples.values`, the normalisation statistics, `check` and `repack` all read through it.
    `total` is the number of samples in all the sequences that will be read.
    """

    def __init__(self, label: str, total: int) -> None:
        #: The samples that have failed so far.
        self.failed: list[Fault] = []
        #: How many samples have been delivered so far.
        self.delivered = 0
        self._bar = ProgressBar(label, lambda: (self.delivered + len(self.failed), total))

    def __enter__(self) -> FullPass:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.__exit__()

    def read(self, sequence: BatchSequence, *, with_ids: bool = False) -> Iterator[LoadedBatch]:
        """Yield each batch of a sequence, even one whose samples have all failed. With `with_ids`, each has its ids."""
        for number in range(sequence.batch_spec.batches):
            loaded = sequence.fetch(Position(0, number), prefetch=True, with_ids=with_ids)
            self.failed += loaded.faults
            self.delivered += len(loaded.samples)
            yield loaded
            self._bar.tick()


def full_pass_batch_size(sample_bytes: int, most: int = MOST_SAMPLES) -> int:
    """How many samples of this size a full pass reads at a time.

    Normalisation statistics are added up batch by batch, so a change here would change their last digits.
    """
    return min(max(_BATCH_BYTES // sample_bytes, 1), most)


class EvaluationPass:
    """A full pass over a loader's samples, with their ids and under its `max_errors`, for `arrays` and `predict`.

    Iterating gives each batch that has samples.
    """

    def __init__(self, batch_source: BatchSource, mode: Mode, label: str) -> None:
        #: The ids of the samples that have been delivered so far.
        self.ids: list[str] = []
        #: At the end, the samples and the files that are not among `ids`.
        self.failed: list[Fault] = []
        #: For each leaf of a batch, why some of `ids` have no output there.
        self.unlabelled: dict[LeafPath, list[Fault]] = {}
        self._batch_source = batch_source
        self._mode = mode
        self._label = label
        self._drew_randomly = False
        self._places: list[Integers] = []

    def in_selected_order(self, rows: Any) -> Any:
        """A list or an array with a row for each of `ids`, in the order in which the user selected the samples."""
        if not self._places:
            return rows
        order = self._selected_order
        return [rows[row] for row in order.tolist()] if isinstance(rows, list) else rows[order]

    @cached_property
    def _selected_order(self) -> Integers:
        """The rows of the finished pass, in the order of the selection."""
        return np.argsort(np.concatenate(self._places))

    def arrays(self) -> tuple[list[str], Any]:
        """The ids and the samples of the whole pass, as one batch."""
        sizes, batches = zip(*((len(loaded.samples), copied(loaded.batch)) for loaded in self), strict=True)
        batch_spec = self._batch_source.batch_spec
        function = "collate_fn" if batch_spec.collated else "batch_transform"
        if batch_spec.collated and len(batches) > 1:
            require_row_a_sample(batches, sizes)
        joined = batches[0] if len(batches) == 1 else concatenate(batches, batch_spec.padding)
        if (batch_spec.has_batch_transform or batch_spec.collated) and len(batches) > 1:
            warn_of_numbering(batches, sizes, function)
        if self._places and any(leaf.shape[:1] != (len(self.ids),) for _, leaf in keyed_leaves(joined)):
            logger.warning(
                "arrays() gives these samples in file order, and not in that of samples.ids, since %s "
                "does not keep a row for each sample. Match them by the ids that it returns.",
                function,
            )
            return self.ids, joined
        return self.in_selected_order(self.ids), mapped(self.in_selected_order, joined)

    def __iter__(self) -> Iterator[LoadedBatch]:
        self._batch_source.require_open()
        total, left_out, sequences = self._batch_source.full_pass(self._mode)
        with FullPass(self._label, total) as full_pass, contextlib.closing(sequences):
            for sequence in sequences:
                yield from self._read(full_pass, sequence)
        self.failed = [*left_out, *full_pass.failed]
        if not self.ids:
            raise DataError(f"None of the {total:,} samples can be read. The first: {self.failed[-1]}")
        if self._drew_randomly:
            logger.warning(
                "These results are for randomly changed samples, since transform or batch_transform drew from its "
                "rng. Use a generator that has no such transform."
            )

    def _read(self, full_pass: FullPass, sequence: BatchSequence) -> Iterator[LoadedBatch]:
        paths = [path for path, _ in keyed_leaves(sequence.batch_spec.template)]
        epoch_counter = EpochCounter(sequence.batch_spec, 0, 0, FaultLog())
        for loaded in full_pass.read(sequence, with_ids=True):
            epoch_counter.add(loaded)
            for leaf, fault in loaded.unlabelled:
                self.unlabelled.setdefault(paths[leaf], []).append(fault)
            if loaded.ids:
                self.ids += loaded.ids
                if loaded.places is not None:
                    self._places.append(loaded.places)
                self._drew_randomly |= loaded.drew_randomly
                yield loaded
