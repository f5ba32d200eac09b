"""The sampler and the dataset that `to_torch` shows to libraries which take it for a DataLoader.

Lightning sets the epoch through the sampler. To resume, Accelerate builds a new DataLoader from the two, whose sampler
leaves out the first batch numbers. Those batches are therefore never read.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import Adapter
from tensorgen.order.order import Position


class BatchNumbers:
    """A batch sampler whose indices for a batch are just that batch's number."""

    def __init__(self, batches: Adapter) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return ([number] for number in range(len(self)))

    def set_epoch(self, n: int) -> None:
        self.batches.set_epoch(n)


class BatchesByNumber:
    """A dataset that gives the batches for `BatchNumbers`, from any of them on to the epoch's end."""

    def __init__(self, batches: Adapter) -> None:
        self.batches = batches
        self._iterator: Iterator[Any] = iter(())
        self._next_number: int | None = None

    def __len__(self) -> int:
        """The samples in an epoch, on all ranks together."""
        return int(self.batches._loader._batch_source.describe()["data"]["samples"])

    def __getitems__(self, numbers: list[int]) -> Any:
        (number,) = numbers
        if number != self._next_number:
            self._start_at(number)
        self._next_number = number + 1
        return next(self._iterator)

    def _start_at(self, number: int) -> None:
        tracker = self.batches._loader._tracker
        start = tracker.cursor.start
        if start.batch != number:
            resized = tracker.batch_source.resized
            if start.batch or (resized is not None and resized.has(start)):
                raise ConfigError(
                    f"The first {number} batches are to be skipped, but a loaded state has put the loader at batch "
                    f"{start.batch}. The state is enough: leave skip_first_batches out."
                )
            tracker.move_to(Position(start.epoch, number))
        self._iterator = iter(self.batches)
