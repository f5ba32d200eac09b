"""The scanning and the reading that are needed before any epoch: for ids, values and figures."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.batches.feed import Delivery
from tensorgen.batches.messages import Mode
from tensorgen.batches.plan import make_plan
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.tour import concatenate
from tensorgen.errors import DataError, error_for
from tensorgen.fields.casting import Array
from tensorgen.fields.field import Field
from tensorgen.fields.steps import Figures
from tensorgen.fields.summary import Moments
from tensorgen.fields.tensor import Tensor
from tensorgen.hdf5.text import as_text
from tensorgen.order.order import Position
from tensorgen.progress import ProgressBar
from tensorgen.samples.blend import Blend
from tensorgen.samples.frame import Frame
from tensorgen.samples.listing import Lister
from tensorgen.samples.origins import Called, Dataset
from tensorgen.samples.request import make_request
from tensorgen.samples.runs import Runs
from tensorgen.samples.sample_set import SampleSet, bind
from tensorgen.samples.scanner import Scanner
from tensorgen.samples.selection import Selection
from tensorgen.samples.survey import Survey
from tensorgen.settings import Settings
from tensorgen.sizes import MiB

logger = logging.getLogger("tensorgen")

# The figures must not depend on who computes them, so the batches that they are added up from are set here.
_BATCH_BYTES, _MOST_SAMPLES, _UNSIZED_SAMPLES = 4 * MiB, 4096, 16
# Less than this is read sooner than workers start.
_FEW_BYTES, _FEW_SHARDS = 32 * MiB, 2000


class Workshop:
    """It starts workers only when it needs them, unless it is lent a loader's."""

    def __init__(self, workers: int, lent: Runtime | None = None) -> None:
        self._workers = workers
        self._lent = lent
        self._runtimes: dict[int, Runtime] = {}

    def __enter__(self) -> Workshop:
        return self

    def __exit__(self, *_: object) -> None:
        for runtime in self._runtimes.values():
            runtime.close()

    def scanner(self, tasks: int | None) -> Scanner:
        """`tasks` is how many workers could be kept busy, if that is known."""
        return Scanner(self._runtime(self._workers if tasks is None else min(self._workers, tasks)).with_engine)

    def lister(self, frame: Frame, among: Runs) -> Lister:
        return Lister(frame, among, lambda field: self.values(frame, among, field))

    def values(self, frame: Frame, among: Runs, field: Field) -> Array:
        """A field that need not be among the frame's own, for these samples in file order."""
        scope, request = frame.naming.scope, make_request(field)
        used = np.diff(among.rank(frame.numbering.starts)) > 0
        scanner = self.scanner(None if scope.has_groups else len(scope.files))
        findings = Survey(scanner, scope, tolerant=False, ragged=True).extend(frame, request, used)
        selection = Selection(bind(findings, request, self.lister(frame, among)), among)
        if selection.base.tensors[0].steps.needs_figures:
            selection = replace(selection, base=selection.base.with_figures(self.figures([selection])))
        return self.read(selection)

    def read(self, selection: Selection) -> Array:
        """A selection's one tensor. Samples that differ in shape come as an array of objects."""
        blend, tensor = Blend((selection,)), selection.base.tensors[0]
        loose = tensor.form.whole_shape is None and tensor.steps.shape is None
        parts = [d.batch[0].copy() for d in self._sweep(blend, f"Reading {tensor.name}", 1 if loose else None)]
        if loose and len({part.shape for part in parts}) > 1:
            values = np.empty(len(parts), object)
            for place, part in enumerate(parts):
                values[place] = part[0]
            return values
        (values,) = concatenate([(part,) for part in parts], blend.padding)
        return as_text(values) if values.dtype.kind == "S" else values

    def figures(self, selections: list[Selection]) -> dict[str, Figures]:
        """The mean and the deviation of each field that needs them, over the samples that can be read."""
        base = selections[0].base
        leaves = [leaf for leaf, tensor in enumerate(base.tensors) if tensor.steps.needs_figures]
        by_channel = [
            base.tensors[leaf].stacked or base.tensors[leaf].steps.standardize == "channels" for leaf in leaves
        ]
        totals: dict[int, Moments] = {}

        def moments(batch: Any, _: object) -> Any:
            columns = [
                v.reshape(-1, v.shape[-1] if each else 1).T for v, each in zip(batch[0], by_channel, strict=True)
            ]
            return (tuple(Moments.of(each, np.isfinite(each)) for each in columns),)

        for selection in selections if leaves else ():
            raw = selection.base.giving([_as_stored(selection.base.tensors[leaf]) for leaf in leaves])
            blend = Blend((replace(selection, base=raw),))
            loose = any(tensor.form.whole_shape is None for tensor in raw.tensors)
            label = "Computing means and deviations"
            for delivery in self._sweep(blend, label, 1 if loose else None, batch_transform=moments, on_error="skip"):
                for number, figures in enumerate(delivery.batch[0] if len(delivery.samples) else ()):
                    totals.setdefault(number, Moments(figures.shape[1])).add(figures)
        found = {}
        for number, (leaf, each) in enumerate(zip(leaves, by_channel, strict=True)):
            if number not in totals or not (total := totals[number]).count.any():
                raise DataError(f"{base.names[leaf]!r} cannot be standardized: no sample has a value that can be read.")
            mean, deviation = total.mean, np.where(total.deviation > 0, total.deviation, 1.0)
            found[base.names[leaf]] = (mean, deviation) if each else (mean.reshape(()), deviation.reshape(()))
            logger.info("Standardizing %r with mean %s and deviation %s.", base.names[leaf], *found[base.names[leaf]])
        return found

    def _sweep(self, blend: Blend, label: str, batch_size: int | None, **settings: Any) -> Iterator[Delivery]:
        (selection,) = blend.parts
        base = selection.base
        if fault := _first_without_value(selection) if "on_error" not in settings else None:
            raise error_for(fault)
        origins = [base.origins[number] for number in base.needed]
        size = sum(origin.sample_bytes for origin in origins)
        size = max(size, sum(8 * int(np.prod(form.whole_shape or ())) for form in blend.forms))
        called = any(isinstance(origin, Called) for origin in origins)
        batch_size = batch_size or (_UNSIZED_SAMPLES if called else min(max(_BATCH_BYTES // size, 1), _MOST_SAMPLES))
        storages = [s for o in origins if isinstance(o, Dataset) for s in o.source.column.storages]
        read = [storage for storage in storages if not (storage.held or storage.fault)]
        few = (
            size * len(blend) <= _FEW_BYTES and len(np.unique(base.frame.shards.homes[selection.shards])) <= _FEW_SHARDS
        )
        simple = not base.calls_functions and not any(storage.needs_h5py for storage in read)
        runtime = self._runtime(0 if simple and (few or not read) else self._workers)
        runtime.follow(make_plan(blend, Settings(batch_size, **settings)))
        order, index = runtime.plan.tours[Mode.WHOLE], 0
        with ProgressBar(label, lambda: (index, len(order))) as bar:
            for index in range(len(order)):
                yield runtime.fetch(order, Position(0, index), ahead=True)
                bar.tick()

    def _runtime(self, workers: int) -> Runtime:
        if self._lent is not None and (workers or not self._workers):
            return self._lent
        if workers not in self._runtimes:
            self._runtimes[workers] = Runtime(Settings(1, num_workers=workers))
        return self._runtimes[workers]


def _as_stored(tensor: Tensor) -> Tensor:
    """The values that would be standardized, with NaN for all that the figures leave out."""
    blanks = {"missing": np.nan, "pad": np.nan, "dtype": np.dtype(np.float64)}
    return tensor.with_steps(standardize="", augment=(), blanks_edges=True, **blanks)


def _first_without_value(selection: Selection) -> Any:
    """A table's missing row is known without reading, and has a better explanation than reading would give."""
    for runs, describe, _ in without_values(selection.base):
        if len(lacking := runs & selection.runs):
            return describe(lacking.firsts.item(0))
    return None


def without_values(base: SampleSet) -> Iterator[tuple[Runs, Any, bool]]:
    """For each listed value that a field needs: the samples without it, their faults, and whether it is an input's."""
    for leaf, tensor in enumerate(base.tensors):
        for origin in (base.origins[number] for number, _ in tensor.pieces if tensor.steps.missing is None):
            if not isinstance(origin, Dataset | Called):

                def describe(number: int, origin: Any = origin, name: str = tensor.name) -> Any:
                    numbers = np.array([number])
                    no_row = origin.find(numbers, base.frame.numbering.locate(numbers)[0]).item() < 0
                    cause = f"it has no {'row' if no_row else 'value'} in {origin.name}"
                    return base.frame.fault(number, name, f"{cause}. To keep such samples, give the Field missing=")

                yield origin.lacking(base.frame.numbering), describe, leaf < base.inputs
