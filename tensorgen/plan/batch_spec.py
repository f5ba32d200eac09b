"""The batch spec: what the trainer's process knows about its batches before any arrives."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensorgen.faults import Fault
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.summary import SummaryColumn
from tensorgen.order.order import Order
from tensorgen.plan.checkpoint import ResizedEpoch
from tensorgen.plan.plan import Plan
from tensorgen.util.tree import LeafPath, Template


@dataclass(frozen=True)
class BatchSpec:
    """A description of a loader's batches: their structure, shapes and types, and how many an epoch has.

    The statistics and the framework adapters work from it. It is plain data, so a server can send one to its clients,
    and they need not care where their batches are made.
    """

    #: One line that describes the samples, for logs and `repr`.
    description: str
    #: A batch before any transform: its structure, and the name and the array spec of each leaf.
    template: Template
    names: list[str]
    specs: list[ArraySpec]
    #: The leaves that are padded to the longest sample of their batch, and the value that each is padded with.
    padding: dict[LeafPath, Any]
    #: Whether there is a `transform`, a `collate_fn` or a `batch_transform`, so that a batch may be unlike the above.
    transformed: bool
    #: Where each summarised field lies in the summary rows.
    summary_columns: list[SummaryColumn]
    #: The files and samples that were left out before any epoch.
    faults: list[Fault]
    #: The number of batches, and of samples, in this rank's share of an epoch.
    batches: int
    samples: int
    #: How many samples are planned for the first batch and for the last.
    first_and_last_size: tuple[int, int]
    #: The size of every batch, if that is sure to be the same in every epoch and on every rank.
    even_size: int | None
    world_size: int
    max_errors: int | float | None
    #: Whether there is a `batch_transform`. A server does not say.
    has_batch_transform: bool = False
    #: Whether there is a `collate_fn`, so that a batch may have any structure, and need not have a row a sample.
    collated: bool = False

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch's shapes and types are known beforehand."""
        return not self.transformed and all(spec.fixed for spec in self.specs)

    def after_resuming(self, resized: ResizedEpoch | None) -> BatchSpec:
        """The same, where the rest of an epoch comes first. Its last batch may be short, though no whole epoch's is."""
        return self if resized is None or resized.drop_last else replace(self, even_size=None)

    @classmethod
    def of(cls, plan: Plan, order: Order) -> BatchSpec:
        """The spec of the batches that `plan` gives in `order`."""
        mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
        batches = len(order)
        all_full = order.drop_last or order.count % (order.world_size * order.batch_size) == 0
        return cls(
            description=str(mixture),
            template=mixture.template,
            names=list(mixture.sample_sets[0].names),
            specs=mixture.specs,
            padding=mixture.padding if settings.collate_fn is None else {},
            transformed=plan.job_spec.transformed,
            summary_columns=[
                SummaryColumn.of(mixture.sample_sets[0].names[leaf], mixture.fields[leaf], columns.start)
                for leaf, columns in mixture.summary_columns.items()
            ],
            faults=mixture.faults,
            batches=batches,
            samples=len(order.share),
            first_and_last_size=(order.size_of(0), order.size_of(batches - 1)),
            even_size=order.batch_size if all_full and settings.on_error != "skip" else None,
            world_size=order.world_size,
            max_errors=settings.max_errors,
            has_batch_transform=settings.batch_transform is not None,
            collated=settings.collate_fn is not None,
        )
