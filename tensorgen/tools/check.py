"""Reading every sample, and listing all that is wrong."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorgen.batches.manifest import Manifest
from tensorgen.batches.messages import VOID, Mode
from tensorgen.batches.packing import Array
from tensorgen.batches.plan import make_plan
from tensorgen.batches.recipe import Recipe
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.stats import FaultLog, Ledger
from tensorgen.errors import Fault
from tensorgen.hdf5.files import NO_FILE
from tensorgen.hdf5.lookup import ABSENCES
from tensorgen.order.order import Position
from tensorgen.progress import ProgressBar
from tensorgen.samples.blend import Blend
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.sizes import MiB

MOST_IDS = 1000

_BATCH_BYTES, _MOST_SAMPLES, _UNSIZED_SAMPLES = 4 * MiB, 4096, 16
_NANS, _INFINITIES, _LOW, _HIGH = range(4)


@dataclass
class _Field:
    form: str
    low: float = np.inf
    high: float = -np.inf
    nans: int = 0
    infinities: int = 0
    classes: dict[Any, int] | None = None


@dataclass
class _Problem:
    kind: str
    file: str | None
    dataset: str | None
    cause: str
    #: How many samples it touches, where it is not a whole file's, and the first of them.
    count: int = 0
    samples: list[str] = field(default_factory=list)


def check(blend: Blend, workers: int, timeout: float) -> dict[str, Any]:
    """No transform and no augmentation runs."""
    findings = _Findings(blend)
    total = sum(len(part.in_file_order(unlabelled=True)) for part in blend.parts)
    settings = Settings(1, num_workers=workers, timeout=timeout, on_error="skip", batch_transform=_measure)
    with (
        contextlib.closing(Runtime(settings)) as runtime,
        ProgressBar("Checking", lambda: (findings.read, total)) as bar,
    ):
        for part in blend.parts:
            _check_part(part.in_file_order(unlabelled=True), runtime, settings, findings, bar)
    return findings.report()


def _check_part(
    selection: Selection, runtime: Runtime, settings: Settings, findings: _Findings, bar: ProgressBar
) -> None:
    # With no field an input, each fails by itself, and the others of its sample are still read.
    base = replace(selection.base, template=(tuple(range(len(selection.base.tensors))),), inputs=0)
    blend = Blend((replace(selection, base=base),))
    size = min(max(_BATCH_BYTES // max(Recipe(blend, settings).packing(64).size // 64, 1), 1), _MOST_SAMPLES)
    size = min(size, _UNSIZED_SAMPLES) if base.calls_functions else size
    ragged = any(form.whole_shape is None for form in blend.forms)
    runtime.follow(make_plan(blend, replace(settings, batch_size=1 if ragged else size)))
    order = runtime.plan.tours[Mode.PREDICT]
    ledger = Ledger(Manifest.of(runtime.plan, order), 0, 0, FaultLog())
    for index in range(len(order)):
        delivery = runtime.fetch(order, Position(0, index), ahead=True)
        ledger.enter(delivery)
        assert delivery.made.contents is not None
        for failure in delivery.made.failures:
            findings.note(failure.fault(blend))
        failed: dict[int, list[int]] = {}
        for leaf, failure in (each for each in delivery.made.contents.unlabelled if each[1].cause != VOID):
            failed.setdefault(leaf, []).append(failure.sample)
            findings.note(failure.fault(blend), known_shard=True)
        for leaf, figures in enumerate(delivery.batch[0] if len(delivery.samples) else ()):
            sound = ~np.isin(delivery.samples, failed.get(leaf, []))
            findings.measured(blend, leaf, delivery.samples[sound], figures[sound])
        findings.read += len(delivery.samples) + len(delivery.made.failures)
        bar.tick()
    for name, summary in ledger.close(0, {}).fields.items():
        counts = findings.fields[name].classes or {}
        if summary.classes is not None:
            findings.fields[name].classes = {
                k: counts.get(k, 0) + summary.classes.get(k, 0) for k in {**counts, **summary.classes}
            }


def _measure(batch: Any, _: object) -> Any:
    return (tuple(map(_figures, batch[0])),)


def _figures(leaf: Array) -> Array:
    """For each sample: its NaNs, its infinities, and its lowest and highest finite values."""
    figures = np.tile([0, 0, np.inf, -np.inf], (len(leaf), 1))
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


class _Findings:
    def __init__(self, blend: Blend) -> None:
        self.read = 0
        self.fields = {name: _Field(str(form)) for name, form in zip(blend.bases[0].names, blend.forms, strict=True)}
        self._problems: dict[tuple[Any, ...], _Problem] = {}
        self._known = {fault.sample for fault in blend.faults if fault.sample}
        self._lacking = {(f.file, f.dataset) for base in blend.bases for f in base.frame.noticed}
        for fault in dict.fromkeys([*(fault for base in blend.bases for fault in base.frame.noticed), *blend.faults]):
            self.note(fault)

    def note(self, fault: Fault, kind: str = "", *, known_shard: bool = False) -> None:
        if known_shard and fault.cause.startswith("it has no value") and (self._lacking or fault.sample in self._known):
            return  # The scan has said so already.
        cause = fault.cause.partition("\nTraceback")[0]
        kind = kind or _kind(fault)
        problem = self._problems.setdefault(
            (fault.file, fault.dataset, cause), _Problem(kind, fault.file, fault.dataset, cause)
        )
        if fault.sample is not None:
            problem.count += 1
            problem.samples += [fault.sample] * (len(problem.samples) < MOST_IDS)

    def measured(self, blend: Blend, leaf: int, samples: Array, figures: Array) -> None:
        base = blend.bases[0]
        totals, tensor = list(self.fields.values())[leaf], base.tensors[leaf]
        totals.low, totals.high = figures[:, _LOW].min(initial=totals.low), figures[:, _HIGH].max(initial=totals.high)
        totals.nans += int(figures[:, _NANS].sum())
        totals.infinities += int(figures[:, _INFINITIES].sum())
        meant = any(value != value for value in (tensor.steps.missing, tensor.steps.pad, *tensor.steps.sentinels))
        for column, kind, cause in (_NANS, "nan", "it holds NaN"), (_INFINITIES, "infinity", "it holds an infinity"):
            odd = samples[figures[:, column] > 0] if not (meant and column == _NANS) else samples[:0]
            shards = blend.parts[0].locate(odd)[0].tolist()
            for name, shard in zip(blend.ids(odd), shards, strict=True):
                self.note(Fault(base.frame.shards.paths[shard], tensor.name, name, cause), kind)

    def report(self) -> dict[str, Any]:
        return {
            "ok": not self._problems,
            "samples": self.read,
            "problems": [vars(problem) for problem in self._problems.values()],
            "fields": [
                {
                    "name": name,
                    "form": each.form,
                    "min": float(each.low) if each.low <= each.high else None,
                    "max": float(each.high) if each.low <= each.high else None,
                    "nans": each.nans,
                    "infinities": each.infinities,
                    "classes": None if each.classes is None else {str(k): n for k, n in each.classes.items()},
                }
                for name, each in self.fields.items()
            ],
        }


def _kind(fault: Fault) -> str:
    if fault.cause in (*ABSENCES, NO_FILE) or fault.cause.startswith("it has no "):
        return "missing"
    if any(words in fault.cause for words in ("have shape", "same length", "same size", "has shape")):
        return "shape"
    if "no type holds" in fault.cause:
        return "type"
    if fault.cause.startswith(("it holds", "validate", "its id")):
        return "value"
    return "damaged" if "damaged" in fault.cause or "reading failed" in fault.cause else "unreadable"
