"""Reading every sample, and listing all that is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
)
from tensorgen.pipeline.full_pass import FUNCTION_BATCH_SIZE, FullPass, full_pass_batch_size
from tensorgen.pipeline.local_source import start_sequence
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.pipeline.stats import EpochCounter, FaultLog
from tensorgen.plan.plan import make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.tools.class_counts import ClassCounter, labels_in
from tensorgen.tools.ragged import sample_bytes
from tensorgen.util.arrays import Array

MOST_IDS = 1000

_MOST_RAGGED = 256
#: What the report calls each kind of fault. Any other is "unreadable".
_REPORTED_KINDS = {
    FaultKind.NO_FILE: "missing",
    FaultKind.ABSENT: "missing",
    FaultKind.NO_VALUE: "missing",
    FaultKind.SHAPE: "shape",
    FaultKind.TYPE: "type",
    FaultKind.VALUE: "value",
    FaultKind.DAMAGED: "damaged",
}
_NANS, _INFINITIES, _LOW, _HIGH = range(4)


class CheckTarget(NamedTuple):
    """Some fields of one set of samples."""

    mixture: Mixture
    #: What goes before its fields' names, to tell them from those of another set.
    prefix: str = ""
    #: Whether the samples are counted with other fields, and may well lack these.
    optional: bool = False


@dataclass
class _FieldTotals:
    spec: str
    classes: ClassCounter
    low: float = np.inf
    high: float = -np.inf
    nans: int = 0
    infinities: int = 0


@dataclass
class _ReportedProblem:
    kind: str
    file: str | None
    dataset: str | None
    cause: Cause
    #: How many samples it touches, where it is not a whole file's, and the first of them.
    count: int = 0
    samples: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "file": self.file,
            "dataset": self.dataset,
            "cause": self.cause,
            "count": self.count,
            "samples": self.samples,
        }


def check(readings: Iterable[CheckTarget], faults: Iterable[Fault], workers: int, timeout: float) -> dict[str, Any]:
    """No transform and no augmentation runs. `faults` are those that are known already."""
    report, readings = _CheckReport(), list(readings)
    total = sum(len(part.in_file_order(unlabelled=True)) for each in readings for part in each.mixture.components)
    settings = Settings(1, num_workers=workers, timeout=timeout, on_error="skip")
    with (
        contextlib.closing(PipelineRunner(settings)) as runner,
        FullPass("Checking", total) as full_pass,
    ):
        for reading in readings:
            report.begin(reading)
            for part in reading.mixture.components:
                _check_part(part.in_file_order(unlabelled=True), runner, settings, report, full_pass)
    report.note_new(faults)
    return report.report()


def _check_part(
    selection: Selection, runner: PipelineRunner, settings: Settings, report: _CheckReport, full_pass: FullPass
) -> None:
    # With no field an input, each fails by itself, and the others of its sample are still read.
    sample_set = replace(
        selection.sample_set, template=(tuple(range(len(selection.sample_set.fields))),), input_count=0
    )
    mixture = Mixture((replace(selection, sample_set=sample_set),))
    size = full_pass_batch_size(sample_bytes(mixture))
    if sample_set.calls_functions:
        size = min(size, FUNCTION_BATCH_SIZE)
    if all(spec.whole_shape is not None for spec in mixture.specs):
        settings = replace(settings, batch_size=size, batch_transform=_measure)
    elif all(spec.shape is not None and spec.dtype is not None for spec in mixture.specs):
        settings = replace(settings, batch_size=min(size, _MOST_RAGGED), transform=_measure_one)
    else:
        settings = replace(settings, batch_transform=_measure)
    sequence = start_sequence(runner, make_plan(mixture, settings), Mode.PREDICT)
    epoch_counter = EpochCounter(sequence.batch_spec, 0, 0, FaultLog())
    for loaded in full_pass.read(sequence):
        epoch_counter.add(loaded)
        assert loaded.result.contents is not None
        for fault in loaded.lost:
            report.note(fault)
        failed: dict[int, list[int]] = {}
        for (leaf, failure), (_, fault) in zip(loaded.result.contents.unlabelled, loaded.unlabelled, strict=True):
            if failure.cause.kind is not FaultKind.ALLOWED_MISSING:
                failed.setdefault(leaf, []).append(failure.sample)
                report.note(fault, known_shard=True)
        for leaf, (figures, labels) in enumerate(loaded.batch[0] if len(loaded.samples) else ()):
            sound = ~np.isin(loaded.samples, failed.get(leaf, []))
            report.measured(mixture, leaf, loaded.samples[sound], figures[sound])
            report.current[leaf].classes.add_labels(labels[sound])
        report.count(len(loaded.samples) + len(loaded.lost))
    for name, summary in epoch_counter.close(0, {}).fields.items():
        report.current[sample_set.names.index(name)].classes.add_summary(summary.classes)


def _measure(batch: Any, _: object) -> Any:
    return (tuple((_figures(leaf), labels_in(leaf)) for leaf in batch[0]),)


def _measure_one(sample: Any, _: object) -> Any:
    """For samples that do not stack. Each gives figures of one shape and kind, whatever its own."""
    leaves = [np.asarray(leaf)[np.newaxis] for leaf in sample[0]]
    labels = [labels_in(leaf)[0] if leaf.ndim == 1 or leaf.dtype.kind not in "SU" else -1 for leaf in leaves]
    return (tuple((_figures(leaf)[0], label) for leaf, label in zip(leaves, labels, strict=True)),)


def _figures(leaf: Array) -> Array:
    """For each sample: its NaNs, its infinities, and its lowest and highest finite values."""
    figures = np.empty((len(leaf), 4))
    figures[:] = 0, 0, np.inf, -np.inf
    if leaf.dtype.names:
        figures[:, :_LOW] = sum(_figures(leaf[name])[:, :_LOW] for name in leaf.dtype.names)
    if leaf.dtype.kind not in "biufc" or not leaf.size:
        return figures
    values = leaf.reshape(len(leaf), -1)
    values = np.abs(values) if values.dtype.kind == "c" else values
    figures[:, _LOW], figures[:, _HIGH] = values.min(axis=1), values.max(axis=1)
    for place in np.flatnonzero(~np.isfinite(figures[:, _LOW:]).all(axis=1)):
        row = values[place]
        finite = row[np.isfinite(row)]
        figures[place] = (
            np.isnan(row).sum(),
            np.isinf(row).sum(),
            finite.min(initial=np.inf),
            finite.max(initial=-np.inf),
        )
    return figures


class _CheckReport:
    def __init__(self) -> None:
        #: The fields of the reading that is under way.
        self.current: list[_FieldTotals] = []
        self._fields: dict[str, _FieldTotals] = {}
        self._problems: dict[tuple[Any, ...], _ReportedProblem] = {}
        self._samples = 0
        self._optional = self._lacking = False
        self._known: set[str] = set()

    def begin(self, reading: CheckTarget) -> None:
        mixture, self._optional = reading.mixture, reading.optional
        self.current = [
            _FieldTotals(str(spec), ClassCounter(t)) for spec, t in zip(mixture.specs, mixture.fields, strict=True)
        ]
        self._fields.update(
            zip((reading.prefix + name for name in mixture.sample_sets[0].names), self.current, strict=True)
        )
        noticed = [fault for sample_set in mixture.sample_sets for fault in sample_set.sample_index.noticed]
        self._known, self._lacking = {fault.sample for fault in mixture.faults if fault.sample}, bool(noticed)
        for fault in dict.fromkeys([*noticed, *mixture.faults]):
            self.note(fault)

    def count(self, samples: int) -> None:
        self._samples += 0 if self._optional else samples

    def note_new(self, faults: Iterable[Fault]) -> None:
        """Those of places that no problem names yet."""
        self._optional, named = False, {key[:2] for key in self._problems}
        for fault in faults:
            if (fault.file, fault.dataset) not in named:
                self.note(fault)

    def note(self, fault: Fault, kind: str = "", *, known_shard: bool = False) -> None:
        if known_shard and fault.cause.kind is FaultKind.NO_VALUE and (self._lacking or fault.sample in self._known):
            return  # The scan has said so already.
        kind = kind or _REPORTED_KINDS.get(fault.cause.kind, "unreadable")
        if kind == "missing" and self._optional:
            return
        cause = fault.cause if fault.sample is None else fault.cause.without_detail()  # So that samples share it.
        problem = self._problems.setdefault(
            (fault.file, fault.dataset, cause), _ReportedProblem(kind, fault.file, fault.dataset, cause)
        )
        if fault.sample is not None:
            problem.count += 1
            problem.samples += [fault.sample] * (len(problem.samples) < MOST_IDS)

    def measured(self, mixture: Mixture, leaf: int, samples: Array, figures: Array) -> None:
        sample_set = mixture.sample_sets[0]
        totals, field = self.current[leaf], sample_set.fields[leaf]
        totals.low, totals.high = figures[:, _LOW].min(initial=totals.low), figures[:, _HIGH].max(initial=totals.high)
        totals.nans += int(figures[:, _NANS].sum())
        totals.infinities += int(figures[:, _INFINITIES].sum())
        meant = any(
            value != value for value in (field.processing.missing, field.processing.pad, *field.processing.sentinels)
        )
        for column, kind, cause in (_NANS, "nan", "it holds NaN"), (_INFINITIES, "infinity", "it holds an infinity"):
            odd = samples[figures[:, column] > 0] if not (meant and column == _NANS) else samples[:0]
            shards = mixture.components[0].locate(odd)[0].tolist()
            for name, shard in zip(mixture.ids(odd), shards, strict=True):
                self.note(
                    Fault(sample_set.sample_index.shards.paths[shard], field.name, name, Cause(FaultKind.VALUE, cause)),
                    kind,
                )

    def report(self) -> dict[str, Any]:
        return {
            "ok": not self._problems,
            "samples": self._samples,
            "problems": [problem.to_json() for problem in self._problems.values()],
            "fields": [
                {
                    "name": name,
                    "form": each.spec,
                    "min": float(each.low) if each.low <= each.high else None,
                    "max": float(each.high) if each.low <= each.high else None,
                    "nans": each.nans,
                    "infinities": each.infinities,
                    "classes": each.classes.result(),
                }
                for name, each in self._fields.items()
            ],
        }
