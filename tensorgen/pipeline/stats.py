"""What happened in an epoch, and the limit on what may go wrong in one."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorgen.errors import Message
from tensorgen.faults import (
    Fault,
    error_for,
    fault_message,
)
from tensorgen.fields.summary import Summary, SummaryAccumulator
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import format_size

logger = logging.getLogger("tensorgen")

MOST_LISTED = 1000
_MOST_LOGGED = 10
# Adding up costs little more for many values than for few, so batches wait until they have this many.
_SUMMED_TOGETHER = 1 << 15


@dataclass(frozen=True)
class Stats:
    """One finished epoch. `print(loader.stats)` gives the line that was logged for it."""

    #: None until an epoch has finished.
    epoch: int | None = None
    samples: int = 0
    batches: int = 0
    #: Samples that failed while being read, whether or not they were replaced.
    skipped: int = 0
    #: Samples delivered in place of others.
    repeated: int = 0
    #: What was left out beforehand, and then the first 1,000 samples that failed.
    errors: list[Fault] = field(default_factory=list)
    restarts: int = 0
    seconds: float = 0.0
    #: How much of `seconds` was spent waiting for batches.
    wait_seconds: float = 0.0
    #: The workers' time, by stage: "read" and "transform". It is sampled when the epoch ends, so it takes in
    #: what was read ahead for the next.
    work_seconds: Mapping[str, float] = field(default_factory=dict)
    bytes_read: int = 0
    chunks_decoded: int = 0
    #: A summary of each small field, by its key in the batch or else its path.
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
    """Logs the first fault of each kind in each file, up to a number. The rest are only counted."""

    def __init__(self) -> None:
        self._seen: set[tuple[object, object]] = set()

    def note(self, fault: Fault) -> None:
        # A user's function fails alike in every file, so its faults are told apart by where they were raised.
        key = (fault.file, fault.dataset) if fault.dataset else (fault.cause.kind, fault.cause.short_detail)
        if key not in self._seen and len(self._seen) < _MOST_LOGGED:
            self._seen.add(key)
            skipping = fault_message(fault, "Skipping ")
            logger.warning(
                Message(
                    f"{skipping}\nMore like it are counted in stats, and not logged.",
                    for_terminal=f"{skipping.for_terminal}\nMore like it are not shown.",
                )
            )


class EpochCounter:
    """The running count of one epoch. A batch is entered only when it is delivered."""

    def __init__(self, batch_spec: BatchSpec, epoch: int, failed_before: int, log: FaultLog) -> None:
        self.epoch = epoch
        #: How many samples have failed in this epoch, including those before a resume.
        self.failed = self._failed_before = failed_before
        self.wait_seconds = 0.0
        self._faults = batch_spec.faults
        self._log = log
        self._max_errors = limit = batch_spec.max_errors
        self._limit = limit * batch_spec.samples if isinstance(limit, float) else limit
        self._began = time.perf_counter()
        self._errors: list[Fault] = []
        self._count = self._batches = self._repeated = self._bytes = self._chunks = 0
        self._sums = {column.name: SummaryAccumulator(column) for column in batch_spec.summary_columns}
        self._seen: list[Array] = []
        self._unsummed = 0

    def add(self, loaded: LoadedBatch) -> None:
        """Count a batch, and the blocks that were decoded for it. Raises past `max_errors`."""
        for fault in loaded.lost:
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
        self._count += len(loaded.samples)
        self._batches += 1
        self._repeated += loaded.repeated
        size, chunks = loaded.take_work()
        self._bytes += size
        self._chunks += chunks
        if loaded.summary_rows.size:
            self._seen.append(loaded.summary_rows)
            self._unsummed += loaded.summary_rows.size
            if self._unsummed >= _SUMMED_TOGETHER:
                self._sum_up()

    def close(self, restarts: int, work_seconds: Mapping[str, float]) -> Stats:
        self._sum_up()
        return Stats(
            epoch=self.epoch,
            samples=self._count,
            batches=self._batches,
            skipped=self.failed - self._failed_before,
            repeated=self._repeated,
            errors=[*self._faults, *self._errors],
            restarts=restarts,
            seconds=time.perf_counter() - self._began,
            wait_seconds=self.wait_seconds,
            work_seconds=work_seconds,
            bytes_read=self._bytes,
            chunks_decoded=self._chunks,
            fields={name: summing.result() for name, summing in self._sums.items()},
        )

    def _sum_up(self) -> None:
        if self._seen:
            seen = np.concatenate(self._seen)
            self._seen, self._unsummed = [], 0
            for summing in self._sums.values():
                summing.add(seen)
