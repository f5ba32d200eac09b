"""What happened in an epoch, and the limit on what may go wrong in one."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tensorgen.batches.feed import Delivery
from tensorgen.batches.messages import Failure
from tensorgen.batches.packing import Array
from tensorgen.batches.recipe import Recipe
from tensorgen.errors import DataError, DeadlySample, Fault, StallingSample, error_for
from tensorgen.fields.summary import Summary, Summing
from tensorgen.samples.blend import Blend
from tensorgen.sizes import format_size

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


def failure_error(samples: Blend, failure: Failure, preface: str = "") -> DataError:
    death = failure.death
    kind = DataError if death is None else StallingSample if death.stalled else DeadlySample
    return error_for(failure.fault(samples), kind, preface)


class FaultLog:
    """Logs the first fault of each kind in each file, up to a number. The rest are only counted."""

    def __init__(self) -> None:
        self._seen: set[tuple[str | None, str | None]] = set()

    def note(self, fault: Fault) -> None:
        # A user's function fails alike in every file, so its faults are told apart by their opening words.
        kind = (fault.file, fault.dataset) if fault.dataset else (None, fault.cause.split(":")[0][-40:])
        if kind not in self._seen and len(self._seen) < _MOST_LOGGED:
            self._seen.add(kind)
            logger.warning("Skipping %s\nMore like it are counted in stats, and not logged.", fault)


class Ledger:
    """The running count of one epoch. A batch is entered only when it is delivered."""

    def __init__(self, recipe: Recipe, size: int, epoch: int, failed_before: int, log: FaultLog) -> None:
        self.epoch = epoch
        #: How many samples have failed in this epoch, including those before a resume.
        self.failed = self._failed_before = failed_before
        self.wait_seconds = 0.0
        self._samples = recipe.samples
        self._log = log
        self._max_errors = limit = recipe.settings.max_errors
        self._limit = limit * size if isinstance(limit, float) else limit
        self._began = time.perf_counter()
        self._errors: list[Fault] = []
        self._count = self._batches = self._repeated = self._bytes = self._chunks = 0
        self._sums = {leaf: Summing(recipe.samples.tensors[leaf]) for leaf in recipe.samples.watched}
        self._seen: list[Array] = []
        self._unsummed = 0

    def enter(self, delivery: Delivery) -> None:
        """Count a batch, and the blocks that were decoded for it. Raises past `max_errors`."""
        made = delivery.made
        for failure in made.failures:
            self.failed += 1
            if self._limit is not None and self.failed > self._limit:
                preface = (
                    f"{self.failed:,} samples have failed in epoch {self.epoch}, which is more than "
                    f"max_errors={self._max_errors} allows. The last: "
                )
                raise failure_error(self._samples, failure, preface)
            if len(self._errors) < MOST_LISTED:
                self._errors.append(failure.fault(self._samples))
                self._log.note(self._errors[-1])
        self._count += len(delivery.samples)
        self._batches += 1
        self._repeated += delivery.repeated
        self._bytes += made.bytes_read
        self._chunks += made.chunks_decoded
        if delivery.seen.size:
            self._seen.append(delivery.seen)
            self._unsummed += delivery.seen.size
            if self._unsummed >= _SUMMED_TOGETHER:
                self._sum_up()
        for tally in delivery.tallies:
            size, chunks = tally.take()
            self._bytes += size
            self._chunks += chunks

    def close(self, restarts: int, work_seconds: Mapping[str, float]) -> Stats:
        self._sum_up()
        names = self._samples.bases[0].names
        return Stats(
            epoch=self.epoch,
            samples=self._count,
            batches=self._batches,
            skipped=self.failed - self._failed_before,
            repeated=self._repeated,
            errors=[*self._samples.faults, *self._errors],
            restarts=restarts,
            seconds=time.perf_counter() - self._began,
            wait_seconds=self.wait_seconds,
            work_seconds=work_seconds,
            bytes_read=self._bytes,
            chunks_decoded=self._chunks,
            fields={names[leaf]: summing.result() for leaf, summing in self._sums.items()},
        )

    def _sum_up(self) -> None:
        if self._seen:
            seen = np.concatenate(self._seen)
            self._seen, self._unsummed = [], 0
            for leaf, stretch in self._samples.watched.items():
                self._sums[leaf].add(seen[:, stretch])
