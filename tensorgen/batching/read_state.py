"""What a worker knows of some samples while it reads them."""

from __future__ import annotations

from typing import Any

from tensorgen.batching.ragged_blocks import RowsInBlock
from tensorgen.batching.seeding import RngKeys
from tensorgen.faults import Cause
from tensorgen.plan.tasks import SampleFailure
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Integers


class ReadState:
    """The state of reading the samples that one component gives to a batch: where they are, and which have failed.

    In a worker, `FieldBuilder` makes one for each component of a batch, and hands it to `SourceReader`. Here a batch
    row counts among these samples alone.
    """

    __slots__ = ("allowed_missing", "augment", "dependents", "failures", "keys", "ragged_blocks", "samples", "selected")

    def __init__(self, selection: Selection, selected: Integers, keys: RngKeys, *, augment: bool) -> None:
        #: Each sample's index in the selection.
        self.selected = selected
        #: Each sample's shard, and where it lies in that shard.
        self.samples = selection.sample_set.sample_index.locator.located(selection.numbers.at(selected))
        self.keys = keys
        self.augment = augment
        #: By batch row.
        self.failures: dict[int, SampleFailure] = {}
        #: When predicting, the batch rows and leaves whose values are all missing, as their fields allow.
        self.allowed_missing: list[tuple[int, int]] | None = None
        #: For each batch row, what its TensorMaps have made for one another.
        self.dependents: dict[int, dict[Any, Any]] = {}
        #: For each source whose rows differ in shape, where block buffers have them.
        self.ragged_blocks: dict[int, list[RowsInBlock]] = {}

    def fail(self, batch_row: int, cause: Cause, dataset: str | None = None, file: str | None = None) -> None:
        """Note that a sample has failed. Only its first failure is kept."""
        self.failures.setdefault(batch_row, SampleFailure(self.keys.samples.item(batch_row), file, dataset, cause))
