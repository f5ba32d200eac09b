"""Putting a batch together sample by sample: transforms, padding, and what to do about samples that fail."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorgen.batching.field_builder import BuiltFields, FieldBuilder
from tensorgen.batching.transform_runner import TransformRunner
from tensorgen.batching.user_code import FunctionFailed, RngKeys
from tensorgen.discovery.schema import RAGGED_CURE
from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.shapes import stack_to_longest
from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchTask, ComponentRows, Mode, SampleFailure
from tensorgen.util.arrays import Array
from tensorgen.util.tree import build, flatten, keyed_leaves, leaves_of
from tensorgen_workers.job import Context

# After so many random samples have failed as replacements, the rest are tried in turn, up to a limit.
_RANDOM_TRIES = 32
_MOST_TRIES = 10_000


class BatchFailed(Exception):
    """No batch can be made."""

    def __init__(self, failure: SampleFailure) -> None:
        self.failure = failure


class _BuiltSample(NamedTuple):
    number: int
    value: Any
    summary_row: Array


class Collator:
    """The making of one batch. Afterwards, its attributes say what went into it."""

    def __init__(self, job_spec: JobSpec, builder: FieldBuilder, context: Context, task: BatchTask) -> None:
        self.samples: list[int] = []
        self.summary_rows: Array = np.empty(0)
        self.failures: list[SampleFailure] = []
        self.repeated = 0
        self.transform_runner = TransformRunner(builder.counters, watching=task.mode != Mode.TRAIN)
        self._mixture = job_spec.mixture
        self._settings = job_spec.settings
        self._builder = builder
        self._context = context
        self._task = task

    def run(self, keys: RngKeys, built: BuiltFields) -> Any:
        """The batch, or `()` where nothing may stand in for samples that have all failed."""
        self.samples = indices = keys.samples.tolist()
        self.summary_rows = built.summary_rows
        _fill_unlabelled(built, self._mixture.specs)
        if built.failures or self._settings.transform is not None or any(leaf.dtype.hasobject for leaf in built.leaves):
            outcomes = [
                self._checked(built.failures.get(batch_row) or self._transformed(keys, built, batch_row))
                for batch_row in range(len(indices))
            ]
            batch = self._stack(self._alike(outcomes))
        else:
            batch = build(self._mixture.template, built.leaves)
        function = self._settings.batch_transform
        if function is None or not self.samples or (self._task.mode != Mode.TRAIN and is_augmentation(function)):
            return batch
        try:
            return self._batch_transformed(batch)
        except FunctionFailed as error:
            failed = {failure.sample for failure in self.failures}
            cause = error.cause.extended(before=f"in batch {self._task.batch}, ")
            lost = [
                self._checked(SampleFailure(sample, None, None, cause)) for sample in indices if sample not in failed
            ]
            outcomes, self.failures, self.repeated = [*self.failures, *lost], [], 0
            batch = self._stack(outcomes)
        try:
            return self._batch_transformed(batch) if self.samples else batch
        except FunctionFailed as error:
            cause = cause.extended(
                after=f"\nIt failed on other samples too, {len(self.samples)} in their place: {error.cause.problem}"
            )
            raise BatchFailed(SampleFailure(indices[0], None, None, cause)) from None

    def _transformed(self, keys: RngKeys, built: BuiltFields, batch_row: int) -> _BuiltSample | SampleFailure:
        sample, function = keys.samples.item(batch_row), self._settings.transform
        if function is None:
            values = [leaf[batch_row] if leaf.dtype.hasobject else leaf[batch_row, ...] for leaf in built.leaves]
            return _BuiltSample(sample, build(self._mixture.template, values), built.summary_rows[batch_row])
        value = build(
            self._mixture.template,
            [leaf[batch_row][()] if leaf.dtype.hasobject else leaf[batch_row] for leaf in built.leaves],
        )
        self._context.working_on(sample)
        try:
            value = self.transform_runner.run("transform", function, value, keys.of(RngDomain.TRANSFORM, batch_row))
        except FunctionFailed as error:
            return SampleFailure(sample, None, None, error.cause)
        finally:
            self._context.working_on()
        return _BuiltSample(sample, value, built.summary_rows[batch_row])

    def _batch_transformed(self, batch: Any) -> Any:
        settings, task = self._settings, self._task
        assert settings.batch_transform is not None
        key = seed_for(task.seed, RngDomain.BATCH_TRANSFORM, task.epoch, task.rank, task.batch)
        return self.transform_runner.run("batch_transform", settings.batch_transform, batch, key)

    def _checked(self, outcome: _BuiltSample | SampleFailure) -> _BuiltSample | SampleFailure:
        if isinstance(outcome, SampleFailure) and self._settings.on_error == "raise":
            raise BatchFailed(outcome)
        return outcome

    def _form(self, value: Any) -> Hashable:
        """What samples must share to be stacked: structure, shapes, and whether each part is numbers."""
        padding = self._mixture.padding
        return frozenset(
            (key, leaf.ndim if key in padding else leaf.shape, leaf.dtype.kind in "biufc")
            for key, leaf in keyed_leaves(value)
        )

    def _alike(self, outcomes: list[_BuiltSample | SampleFailure]) -> list[_BuiltSample | SampleFailure]:
        """Fail the samples whose shapes differ from those of most."""
        forms = [self._form(outcome.value) if isinstance(outcome, _BuiltSample) else None for outcome in outcomes]
        counts = Counter(form for form in forms if form is not None)
        if len(counts) > 1:
            usual = counts.most_common(1)[0][0]
            example = _shapes(outcomes[forms.index(usual)][1])
            transformed = self._settings.transform is not None
            when = "after transform " if transformed else ""
            cure = "Pad or crop every sample to the same shapes" if transformed else RAGGED_CURE
            for batch_row, outcome in enumerate(outcomes):
                if isinstance(outcome, _BuiltSample) and forms[batch_row] != usual:
                    problem = f"{when}it has shapes {_shapes(outcome.value)}, but others in its batch have {example}"
                    cause = Cause(FaultKind.SHAPE, problem, cure)
                    outcomes[batch_row] = self._checked(SampleFailure(outcome.number, None, None, cause))
        return outcomes

    def _stack(self, outcomes: list[_BuiltSample | SampleFailure]) -> Any:
        """Apply `on_error` to the failures, and join what remains."""
        form = next((self._form(outcome.value) for outcome in outcomes if isinstance(outcome, _BuiltSample)), None)
        kept: list[_BuiltSample] = []
        for outcome in outcomes:
            if isinstance(outcome, _BuiltSample):
                kept.append(outcome)
                continue
            self.failures.append(outcome)
            if self._task.mode == Mode.TRAIN and (self._settings.on_error == "replace" or form is None):
                kept.append(self._replacement(outcome, form))
                form = self._form(kept[-1].value)
        self.samples = [sample.number for sample in kept]
        self.summary_rows = np.array([sample.summary_row for sample in kept])
        if not kept:
            return ()
        template, padding = flatten(kept[0].value, []), self._mixture.padding
        columns = zip(*(leaves_of(template, sample.value) for sample in kept), strict=True)
        keys = [key for key, _ in keyed_leaves(kept[0].value)]
        stacks = [
            stack_to_longest(column, padding[key]) if key in padding else np.array(column)
            for key, column in zip(keys, columns, strict=True)
        ]
        return build(template, stacks)

    def _replacement(self, failure: SampleFailure, form: Hashable | None) -> _BuiltSample:
        component = self._mixture.component_of(failure.sample)
        for sample in self._candidates(failure.sample, component):
            keys = RngKeys(self._task.seed, self._task.epoch, np.array([sample]))
            built = self._builder.build(keys, [ComponentRows(component, None, [], None)], Mode.TRAIN)
            if not built.failures:
                outcome = self._transformed(keys, built, 0)
                if isinstance(outcome, _BuiltSample) and form in (None, self._form(outcome.value)):
                    self.repeated += 1
                    return outcome
        raise BatchFailed(
            failure._replace(cause=failure.cause.extended(after="\nNo sample to replace it can be read either."))
        )

    def _candidates(self, failed: int, component: int) -> Iterator[int]:
        """Other samples of the same source."""
        first, count = self._mixture.starts.item(component), len(self._mixture.components[component])
        key = seed_for(self._task.seed, RngDomain.REPLACEMENT, self._task.epoch, failed)
        drawn = (random_u64(key, _RANDOM_TRIES) % np.uint64(count)).tolist()
        tries = min(count, _MOST_TRIES)
        spread = ((drawn[0] + step * count // tries) % count for step in range(tries))
        return (first + member for member in itertools.chain(drawn, spread) if first + member != failed)


def is_augmentation(function: object) -> bool:
    """Whether a batch transform says that it is for training alone."""
    return getattr(function, "augments", None) is True


def _fill_unlabelled(built: BuiltFields, forms: list[ArraySpec]) -> None:
    """Outputs that could not be made become zeros, shaped like another sample's."""
    for batch_row, number in (
        key for key, failure in built.unlabelled.items() if failure.cause.kind is not FaultKind.ALLOWED_MISSING
    ):
        leaf, form = built.leaves[number], forms[number]
        like = np.zeros([size or 0 for size in form.shape or ()], form.dtype)
        if leaf.dtype.hasobject:
            sound = (at for at in range(len(leaf)) if at not in built.failures and (at, number) not in built.unlabelled)
            like = next((leaf[at] for at in sound), like)
        leaf[batch_row] = np.zeros_like(like)


def _shapes(value: Any) -> Any:
    leaves: list[Array] = []
    template = flatten(value, leaves)
    return build(template, [leaf.shape for leaf in leaves])
