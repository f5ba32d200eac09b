"""Noticing when one iteration over a loader has begun during another, which a saved state cannot describe."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

# An iteration that has delivered no more batches than this may have been a look at the data.
_PEEK_BATCHES = 3


@dataclass
class IterationProgress:
    """How far one iteration has come. It outlives the iterator, to which it refers weakly."""

    iterator: weakref.ref[object]
    delivered: int = 0
    in_mid_epoch: bool = False

    @property
    def can_go_on(self) -> bool:
        return self.in_mid_epoch and self.iterator() is not None


class OverlapDetector:
    """The part of an `EpochTracker` that tells a second iterator in mid-epoch from a new loop after a `break`.

    Each iterator takes the next epoch, and a state has room for one position. So a state that is saved while two
    overlap resumes with other batches than the run itself goes on to.
    """

    def __init__(self) -> None:
        #: The latest iteration, after any earlier ones that could still go on when it began.
        self._iterations: list[IterationProgress] = []
        self._earlier_one_went_on = False

    def begin(self, iterator: object) -> IterationProgress:
        progress = IterationProgress(weakref.ref(iterator))
        self._iterations = [*(earlier for earlier in self._iterations if earlier.can_go_on), progress]
        self._earlier_one_went_on = False
        return progress

    def count_batch(self, progress: IterationProgress, *, in_mid_epoch: bool) -> None:
        progress.delivered += 1
        progress.in_mid_epoch = in_mid_epoch
        if self._iterations and progress is not self._iterations[-1]:
            self._earlier_one_went_on = True

    def forget(self) -> None:
        """Start afresh, since the position has been set from outside."""
        self._iterations = []
        self._earlier_one_went_on = False

    @property
    def overlapping(self) -> bool:
        """Whether an iteration has gone on after a later one began, or the latest only peeked while one was open."""
        if self._earlier_one_went_on or len(self._iterations) < 2:
            return self._earlier_one_went_on
        *earlier_ones, latest = self._iterations
        if not latest.in_mid_epoch or latest.delivered > _PEEK_BATCHES:
            return False
        # Where both are still held, the one that has come less far is taken for the peek.
        return any(
            earlier.can_go_on and (not latest.can_go_on or earlier.delivered > latest.delivered)
            for earlier in earlier_ones
        )
