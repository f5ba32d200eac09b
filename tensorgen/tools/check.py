"""The work of `tensorgen check`: reading every sample, and reporting its faults and each field's range and classes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Cause, Fault, FaultKind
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

#: The most ids of samples that the report lists for one problem.
MOST_IDS = 1000

_MAX_RAGGED_BATCH_SIZE = 256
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
#: The columns of `_value_stats`.
_NANS, _INFINITIES, _LOW, _HIGH = range(4)


class CheckTarget(NamedTuple):
    """Some fields of one set of samples, which `check` is to read."""

    mixture: Mixture
    #: What goes before its fields' names, to tell them from those of another set.
    prefix: str = ""
    #: Whether these are rare fields of samples that another target counts. A sample may then lack them.
    optional: bool = False


@dataclass
class _FieldTotals:
    """The running totals of one field, over the samples that have been read so far."""

    #: A sample's shape and type, as text.
    spec: str
    classes: ClassCounter
    #: The lowest and the highest finite value. Until there is one, `low` is above `high`.
    low: float = np.inf
    high: float = -np.inf
    nans: int = 0
    infinities: int = 0

    def to_json(self, name: str) -> dict[str, Any]:
        has_range = self.low <= self.high
        return {
            "name": name,
            "form": self.spec,
            "min": float(self.low) if has_range else None,
            "max": float(self.high) if has_range else None,
            "nans": self.nans,
            "infinities": self.infinities,
            "classes": self.classes.result(),
        }


@dataclass
class _ReportedProblem:
    """One entry of the report's "problems": all the faults that have the same file, dataset and cause."""

    kind: str
    file: str | None
    dataset: str | None
    cause: Cause
    #: How many samples it affects, and the ids of the first of them. A fault of a whole file counts none.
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


def check(targets: Iterable[CheckTarget], faults: Iterable[Fault], workers: int, timeout: float) -> dict[str, Any]:
    """Read every sample of the targets, with no transform and no augmentation, and return the report.

    `faults` are known beforehand. Each is reported unless the reading finds a fault of the same file and dataset.
    """
    targets = list(targets)
    report = _CheckReport()
    total = sum(
        len(component.in_file_order(unlabelled=True)) for target in targets for component in target.mixture.components
    )
    settings = Settings(1, num_workers=workers, timeout=timeout, on_error="skip")
    with (
        contextlib.closing(PipelineRunner(settings)) as runner,
        FullPass("Checking", total) as full_pass,
    ):
        for target in targets:
            report.begin(target)
            for component in target.mixture.components:
                _check_selection(component.in_file_order(unlabelled=True), runner, settings, report, full_pass)
    report.add_unreported_faults(faults)
    return report.to_json()


def _check_selection(
    selection: Selection, runner: PipelineRunner, settings: Settings, report: _CheckReport, full_pass: FullPass
) -> None:
    """Read the samples of one selection, and add their faults and statistics to the report."""
    # When no field is an input, each fails by itself, and the others of its sample are still read.
    all_leaves = tuple(range(len(selection.sample_set.fields)))
    sample_set = replace(selection.sample_set, template=(all_leaves,), input_count=0)
    mixture = Mixture((replace(selection, sample_set=sample_set),))
    sequence = start_sequence(runner, make_plan(mixture, _measuring_settings(mixture, settings)), Mode.PREDICT)
    epoch_counter = EpochCounter(sequence.batch_spec, 0, 0, FaultLog())
    for loaded in full_pass.read(sequence):
        epoch_counter.add(loaded)
        assert loaded.result.contents is not None
        for fault in loaded.faults:
            report.add_fault(fault)
        failed_by_leaf: dict[int, list[int]] = {}
        for (leaf, failure), (_, fault) in zip(loaded.result.contents.unlabelled, loaded.unlabelled, strict=True):
            if failure.cause.kind is not FaultKind.ALLOWED_MISSING:
                failed_by_leaf.setdefault(leaf, []).append(failure.sample)
                report.add_fault(fault, may_repeat_scan=True)
        if len(loaded.samples):
            for leaf, (stats, labels) in enumerate(loaded.batch[0]):
                is_sound = ~np.isin(loaded.samples, failed_by_leaf.get(leaf, []))
                report.add_value_stats(mixture, leaf, loaded.samples[is_sound], stats[is_sound])
                report.current_fields[leaf].classes.add_labels(labels[is_sound])
        report.count_samples(len(loaded.samples) + len(loaded.faults))
    for name, summary in epoch_counter.close(0, {}).fields.items():
        report.current_fields[sample_set.names.index(name)].classes.add_summary(summary.classes)


def _measuring_settings(mixture: Mixture, settings: Settings) -> Settings:
    """Return settings with which the workers send back each sample's statistics in place of its values."""
    batch_size = full_pass_batch_size(sample_bytes(mixture))
    if mixture.sample_sets[0].calls_functions:
        batch_size = min(batch_size, FUNCTION_BATCH_SIZE)
    if all(spec.whole_shape is not None for spec in mixture.specs):
        return replace(settings, batch_size=batch_size, batch_transform=_measure_batch)
    if all(spec.shape is not None and spec.dtype is not None for spec in mixture.specs):
        return replace(settings, batch_size=min(batch_size, _MAX_RAGGED_BATCH_SIZE), transform=_measure_sample)
    # Not even the rank or the type is known, so the batch size stays at one.
    return replace(settings, batch_transform=_measure_batch)


def _measure_batch(batch: Any, _: object) -> Any:
    """A batch transform that replaces each leaf with its value statistics and its labels."""
    return (tuple((_value_stats(leaf), labels_in(leaf)) for leaf in batch[0]),)


def _measure_sample(sample: Any, _: object) -> Any:
    """A transform that does as `_measure_batch`, for samples that do not stack. What it returns always does."""
    leaves = [np.asarray(leaf)[np.newaxis] for leaf in sample[0]]
    labels = [labels_in(leaf)[0] if leaf.ndim == 1 or leaf.dtype.kind not in "SU" else -1 for leaf in leaves]
    return (tuple((_value_stats(leaf)[0], label) for leaf, label in zip(leaves, labels, strict=True)),)


def _value_stats(leaf: Array) -> Array:
    """Return a row for each sample: its numbers of NaNs and infinities, and its lowest and highest finite values."""
    stats = np.empty((len(leaf), 4))
    stats[:] = 0, 0, np.inf, -np.inf
    if leaf.dtype.names:
        stats[:, :_LOW] = sum(_value_stats(leaf[name])[:, :_LOW] for name in leaf.dtype.names)
    if leaf.dtype.kind not in "biufc" or not leaf.size:
        return stats
    values = leaf.reshape(len(leaf), -1)
    values = np.abs(values) if values.dtype.kind == "c" else values
    stats[:, _LOW], stats[:, _HIGH] = values.min(axis=1), values.max(axis=1)
    for batch_row in np.flatnonzero(~np.isfinite(stats[:, _LOW:]).all(axis=1)):
        row = values[batch_row]
        finite = row[np.isfinite(row)]
        stats[batch_row] = (
            np.isnan(row).sum(),
            np.isinf(row).sum(),
            finite.min(initial=np.inf),
            finite.max(initial=-np.inf),
        )
    return stats


class _CheckReport:
    """The report that `check` builds up in the command's own process, one target after another."""

    def __init__(self) -> None:
        #: The totals of the target that is being read, by leaf.
        self.current_fields: list[_FieldTotals] = []
        self._fields: dict[str, _FieldTotals] = {}
        self._problems: dict[tuple[str | None, str | None, Cause], _ReportedProblem] = {}
        self._sample_count = 0
        # The rest is of the target that is being read.
        self._is_optional = False
        self._scan_found_faults = False
        self._known_faulty_ids: set[str] = set()

    def begin(self, target: CheckTarget) -> None:
        """Start on a target, and report the faults that its scan has found."""
        mixture = target.mixture
        self._is_optional = target.optional
        self.current_fields = [
            _FieldTotals(str(spec), ClassCounter(bound_field))
            for spec, bound_field in zip(mixture.specs, mixture.fields, strict=True)
        ]
        names = [target.prefix + name for name in mixture.sample_sets[0].names]
        self._fields.update(zip(names, self.current_fields, strict=True))
        scan_faults = [fault for sample_set in mixture.sample_sets for fault in sample_set.sample_index.all_faults]
        self._scan_found_faults = bool(scan_faults)
        self._known_faulty_ids = {fault.sample for fault in mixture.faults if fault.sample}
        for fault in dict.fromkeys([*scan_faults, *mixture.faults]):
            self.add_fault(fault)

    def count_samples(self, count: int) -> None:
        if not self._is_optional:
            self._sample_count += count

    def add_unreported_faults(self, faults: Iterable[Fault]) -> None:
        """After the last target, add the faults whose file and dataset are not in the report yet."""
        self._is_optional = False
        reported = {(file, dataset) for file, dataset, _ in self._problems}
        for fault in faults:
            if (fault.file, fault.dataset) not in reported:
                self.add_fault(fault)

    def add_fault(self, fault: Fault, kind: str = "", *, may_repeat_scan: bool = False) -> None:
        """Count a fault under its problem, whose `kind` follows from the cause unless it is given.

        With `may_repeat_scan`, a missing value is left out if the scan has already reported why it is missing.
        """
        scan_explains_it = self._scan_found_faults or fault.sample in self._known_faulty_ids
        if may_repeat_scan and fault.cause.kind is FaultKind.NO_VALUE and scan_explains_it:
            return
        kind = kind or _REPORTED_KINDS.get(fault.cause.kind, "unreadable")
        if kind == "missing" and self._is_optional:
            return
        cause = fault.cause if fault.sample is None else fault.cause.without_detail()  # So that samples share it.
        problem = self._problems.setdefault(
            (fault.file, fault.dataset, cause), _ReportedProblem(kind, fault.file, fault.dataset, cause)
        )
        if fault.sample is not None:
            problem.count += 1
            if len(problem.samples) < MOST_IDS:
                problem.samples.append(fault.sample)

    def add_value_stats(self, mixture: Mixture, leaf: int, samples: Array, stats: Array) -> None:
        """Add rows of `_value_stats` to a field's totals, and report the samples that hold NaNs or infinities."""
        totals = self.current_fields[leaf]
        totals.low = stats[:, _LOW].min(initial=totals.low)
        totals.high = stats[:, _HIGH].max(initial=totals.high)
        totals.nans += int(stats[:, _NANS].sum())
        totals.infinities += int(stats[:, _INFINITIES].sum())
        processing = mixture.sample_sets[0].fields[leaf].processing
        declared_values = processing.missing, processing.pad, *processing.sentinels
        nan_is_declared = any(value != value for value in declared_values)  # Only NaN differs from itself.
        if not nan_is_declared:
            self._add_non_finite(mixture, leaf, samples[stats[:, _NANS] > 0], "nan", "it holds NaN")
        self._add_non_finite(mixture, leaf, samples[stats[:, _INFINITIES] > 0], "infinity", "it holds an infinity")

    def _add_non_finite(self, mixture: Mixture, leaf: int, samples: Array, kind: str, message: str) -> None:
        sample_set = mixture.sample_sets[0]
        shards = mixture.components[0].locate(samples)[0].tolist()
        for sample_id, shard in zip(mixture.ids(samples), shards, strict=True):
            path = sample_set.sample_index.shards.paths[shard]
            self.add_fault(Fault(path, sample_set.fields[leaf].name, sample_id, Cause(FaultKind.VALUE, message)), kind)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": not self._problems,
            "samples": self._sample_count,
            "problems": [problem.to_json() for problem in self._problems.values()],
            "fields": [totals.to_json(name) for name, totals in self._fields.items()],
        }
