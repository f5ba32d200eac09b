"""An epoch's statistics, the logging of its faults, and the `max_errors` limit."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorgen.errors import Message
from tensorgen.faults import Fault, error_for, fault_message
from tensorgen.fields.summary import Summary, SummaryAccumulator
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import format_size

logger = logging.getLogger("tensorgen")

#: The most faults of single samples that are kept for `Stats.errors`.
MOST_LISTED = 1000
_MOST_LOGGED = 10
# Adding up costs little more for many values than for few, so batches wait until they have this many.
_SUMMED_TOGETHER = 1 << 15


@dataclass(frozen=True)
class Stats:
    """The statistics of one finished epoch. `print(loader.stats)` gives the line that was logged for it.

    Attributes:
        epoch: Its number, or None if none has finished.
        samples: The samples that were delivered.
        batches: The batches that were delivered.
        skipped: Samples that failed while being read, whether or not they were replaced.
        repeated: Samples that were delivered in place of others.
        errors: What was left out beforehand, and then the first 1,000 samples that failed. Each has `file`, `dataset`,
            `sample` and `cause`.
        restarts: Workers that were replaced since the last finished epoch, because they died or stalled.
        seconds: The epoch's length.
        wait_seconds: How much of that was spent waiting for batches, and for `to_torch` or `to_jax` to pin or copy
            them.
        work_seconds: The workers' time in "read" and in "transform". It is approximate, since it takes in what was
            prefetched for the next epoch.
        bytes_read: Stored bytes read or, for datasets that go through h5py, decoded bytes. What `read` functions take
            is not counted.
        chunks_decoded: Summed over the workers. Prefetching counts towards the epoch that it serves. For a virtual
            dataset it counts runs of rows, and not its sources' chunks.
        fields: A `Summary` of each field of classes, and of each numeric field of up to 16 values, by its key in the
            batch or else its path.
    """

    epoch: int | None = None
    samples: int = 0
    batches: int = 0
    skipped: int = 0
    repeated: int = 0
    errors: list[Fault] = field(default_factory=list)
    restarts: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    work_seconds: Mapping[str, float] = field(default_factory=dict)
    bytes_read: int = 0
    chunks_decoded: int = 0
    fields: Mapping[str, Summary] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.epoch is None:
            return "No epoch has finished yet."
        trouble = {"skipped": self.skipped, "repeated": self.repeated, "restarts": self.restarts}
        return (
            f"Epoch {self.epoch}: {self.samples:,} samples in {self.batches:,} batches, {self.seconds:.2f} s "
            f"({self.wait_seconds:.2f} s waiting), {format_size(self.bytes_read)} read"
            + "".join(f", {count:,} {what}" for what, count in trouble.items() if count)
        )


class FaultLog:
    """The log of failed samples, which keeps a loader from flooding the user with warnings.

    It logs the first fault of each kind in each file, up to a number. The rest are only counted.
    """

    def __init__(self) -> None:
        self._logged: set[tuple[object, object]] = set()

    def note(self, fault: Fault) -> None:
        # A user's function fails alike in every file, so its faults are told apart by where they were raised.
        key = (fault.file, fault.dataset) if fault.dataset else (fault.cause.kind, fault.cause.short_detail)
        if key not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(key)
            skipping = fault_message(fault, "Skipping ")
            logger.warning(
                Message(
                    f"{skipping}\nMore like it are counted in stats, and not logged.",
                    for_terminal=f"{skipping.for_terminal}\nMore like it are not shown.",
                )
            )


class EpochCounter:
    """The running totals of one epoch, which become its `Stats`. It also enforces `max_errors`.

    An `EpochIterator` or a full pass keeps one, and adds a batch only when it is delivered, not when it is prefetched.
    """

    def __init__(self, batch_spec: BatchSpec, epoch: int, failed_before: int, log: FaultLog) -> None:
        self.epoch = epoch
        #: How many samples have failed in this epoch, including those before a resume.
        self.failed = self._failed_before = failed_before
        self.wait_seconds = 0.0
        self._left_out = batch_spec.faults
        self._log = log
        self._max_errors = limit = batch_spec.max_errors
        self._limit = limit * batch_spec.samples if isinstance(limit, float) else limit
        self._began = time.perf_counter()
        self._errors: list[Fault] = []
        self._samples = self._batches = self._repeated = self._bytes = self._chunks = 0
        self._accumulators = {column.name: SummaryAccumulator(column) for column in batch_spec.summary_columns}
        #: The summary rows that have not been added up yet, and how many values they hold.
        self._pending_rows: list[Array] = []
        self._pending_values = 0

    def add(self, loaded: LoadedBatch) -> None:
        """Count a batch, and the blocks that were decoded for it. Raises past `max_errors`."""
        for fault in loaded.faults:
            self.failed += 1
            if self._limit is not None and self.failed > self._limit:
                preface = (
                    f"{self.failed:,} samples have failed in epoch {self.epoch}, which is more than "
                    f"max_errors={self._max_errors} allows. The last: "
                )
                raise error_for(fault, preface)
            if len(self._errors) < MOST_LISTED:
                self._errors.append(fault)
                self._log.note(fault)
        self._samples += len(loaded.samples)
        self._batches += 1
        self._repeated += loaded.repeated
        bytes_read, chunks = loaded.take_work()
        self._bytes += bytes_read
        self._chunks += chunks
        if loaded.summary_rows.size:
            self._pending_rows.append(loaded.summary_rows)
            self._pending_values += loaded.summary_rows.size
            if self._pending_values >= _SUMMED_TOGETHER:
                self._sum_up()

    def close(self, restarts: int, work_seconds: Mapping[str, float]) -> Stats:
        """End the epoch, and return its statistics."""
        self._sum_up()
        return Stats(
            epoch=self.epoch,
            samples=self._samples,
            batches=self._batches,
            skipped=self.failed - self._failed_before,
            repeated=self._repeated,
            errors=[*self._left_out, *self._errors],
            restarts=restarts,
            seconds=time.perf_counter() - self._began,
            wait_seconds=self.wait_seconds,
            work_seconds=work_seconds,
            bytes_read=self._bytes,
            chunks_decoded=self._chunks,
            fields={name: accumulator.result() for name, accumulator in self._accumulators.items()},
        )

    def _sum_up(self) -> None:
        """Add the pending summary rows to each field's summary."""
        if self._pending_rows:
            summary_rows = np.concatenate(self._pending_rows)
            self._pending_rows = []
            self._pending_values = 0
            for accumulator in self._accumulators.values():
                accumulator.add(summary_rows)
