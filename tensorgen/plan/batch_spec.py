"""What the trainer's side knows of its batches. It is plain data, and so the same for files and for a server."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorgen.faults import (
    Fault,
)
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.summary import SummaryColumn
from tensorgen.order.order import Order
from tensorgen.plan.plan import Plan
from tensorgen.util.tree import LeafPath, Template


@dataclass(frozen=True)
class BatchSpec:
    #: The samples, in a line.
    summary: str
    #: A batch before any transform: its structure, and the name and the form of each leaf.
    template: Template
    names: list[str]
    specs: list[ArraySpec]
    #: The places in a batch that are padded to its longest, and what with.
    padding: dict[LeafPath, Any]
    transformed: bool
    summary_columns: list[SummaryColumn]
    #: What was left out before any epoch.
    faults: list[Fault]
    #: This rank's epoch, and how many samples its first and its last batch are to have.
    batches: int
    samples: int
    sizes: tuple[int, int]
    #: The size of every batch, if that is sure to be the same in every epoch and on every rank.
    even_size: int | None
    world_size: int
    max_errors: int | float | None

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch's shapes and types are known beforehand."""
        return not self.transformed and all(spec.fixed for spec in self.specs)

    @classmethod
    def of(cls, plan: Plan, order: Order) -> BatchSpec:
        samples, settings, batches = plan.job_spec.mixture, plan.job_spec.settings, len(order)
        even = order.drop_last or order.count % (order.world_size * order.batch_size) == 0
        return cls(
            summary=str(samples),
            template=samples.template,
            names=list(samples.sample_sets[0].names),
            specs=samples.specs,
            padding=samples.padding,
            transformed=plan.job_spec.transformed,
            summary_columns=[
                SummaryColumn.of(samples.sample_sets[0].names[leaf], samples.fields[leaf], stretch.start)
                for leaf, stretch in samples.summary_columns.items()
            ],
            faults=samples.faults,
            batches=batches,
            samples=len(order.share),
            sizes=(order.size_of(0), order.size_of(batches - 1)),
            even_size=order.batch_size if even and settings.on_error != "skip" else None,
            world_size=order.world_size,
            max_errors=settings.max_errors,
        )
