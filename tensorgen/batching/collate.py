"""Collating a batch: transforms, padding, and what to do about samples that fail."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorgen.batching.collate_fn import CollateRunner, as_batch
from tensorgen.batching.field_builder import BuiltFields, FieldBuilder
from tensorgen.batching.seeding import RngKeys, SampleSeeds
from tensorgen.batching.stacker import BatchMemory, RowStacker, stacked_leaf
from tensorgen.batching.transform_runner import TransformRunner, as_arrays
from tensorgen.batching.user_code import FunctionFailed
from tensorgen.discovery.schema import RAGGED_CURE
from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.shapes import stack_to_longest
from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BatchTask, ComponentRows, Mode, SampleFailure
from tensorgen.ragged import RaggedArray, SampleValues, as_indexable
from tensorgen.util.arrays import Array
from tensorgen.util.tree import Template, build, flatten, keyed_leaves, leaves_of
from tensorgen_workers.job import Context

# After so many random samples have failed as replacements, the rest are tried in turn, up to a limit.
_RANDOM_TRIES = 32
_MOST_TRIES = 10_000
_IMAGE_CURE = (
    "Give the Field a Resize or a crop from tensorgen.ops, or a shape to pad to. shape=(height, width, 3) also makes "
    "every image RGB"
)


class BatchFailed(Exception):
    """The error that ends a batch because of one sample's failure. `BatchJob` turns it into a failed result."""

    def __init__(self, failure: SampleFailure) -> None:
        self.failure = failure


class _BuiltSample(NamedTuple):
    """One sample that is ready to be stacked: its number, its nested arrays after `transform`, and its summary row."""

    number: int
    value: Any
    summary_row: Array


_Outcome = _BuiltSample | SampleFailure


class Collator:
    """The last step in making one batch in a worker: it runs the transforms, applies `on_error` and stacks the samples.

    `BatchJob` makes one for each batch that is not complete once its fields are built. After `run`, its attributes say
    what went into the batch.
    """

    def __init__(self, job_spec: JobSpec, builder: FieldBuilder, context: Context, task: BatchTask) -> None:
        self.samples: list[int] = []
        self.summary_rows: Array = np.empty(0)
        self.failures: list[SampleFailure] = []
        #: How many of `samples` replace ones that failed.
        self.repeated = 0
        self.transform_runner = TransformRunner(
            builder.counters, builder.repeatability, detect_draws=task.mode != Mode.TRAIN
        )
        self._mixture = job_spec.mixture
        self._settings = job_spec.settings
        self._builder = builder
        self._context = context
        self._task = task
        self._collate_runner: CollateRunner | None = None
        if (function := job_spec.settings.collate_fn) is not None:
            self._collate_runner = CollateRunner(function, self.transform_runner, self._seeds(RngDomain.COLLATE))

    def run_bundle(self, keys: RngKeys, built: BuiltFields, memory: BatchMemory) -> tuple[Any, ...] | None:
        """Return the batches of a bundle in which no sample has failed, or None if some cannot be stacked."""
        self.samples, self.summary_rows = keys.samples.tolist(), built.summary_rows
        size = len(self.samples) // self._task.batches
        stretches = [slice(start, start + size) for start in range(0, len(self.samples), size)]
        by_batch = [
            [leaf.sliced(rows) if isinstance(leaf, RaggedArray) else leaf[rows] for leaf in built.leaves]
            for rows in stretches
        ]
        return self._stack_leaves(by_batch, memory)

    def run(self, keys: RngKeys, built: BuiltFields, memory: BatchMemory) -> Any:
        """Return the batch, or `()` if all its samples have failed and none may replace them. Raises `BatchFailed`.

        Where it can, it makes the batch straight in `memory`.
        """
        self.samples = planned = keys.samples.tolist()
        self.summary_rows = built.summary_rows
        _fill_unlabelled(built, self._mixture.specs)
        if (
            self._settings.batch_transform is not None
        ):  # It may keep what it is given, so that must not lie in the slot.
            memory = BatchMemory(memoryview(bytearray()))
        try:
            if self._collate_runner is not None:
                return self._batch_transformed(self._samples_collated(keys, built, self._collate_runner))
            return self._batch_transformed(self._samples_stacked(keys, built, memory))
        except FunctionFailed as error:
            # No one sample is to blame, so all count as failed. In training, their replacements get one more try.
            already_failed = {failure.sample for failure in self.failures}
            cause = error.cause.extended(before=f"in batch {self._task.batch}, ")
            new_failures = [
                self._raise_if_strict(SampleFailure(sample, None, None, cause))
                for sample in planned
                if sample not in already_failed
            ]
            outcomes = [*self.failures, *new_failures]
            self.failures = []
            self.repeated = 0
        try:
            return self._batch_transformed(self._stack(outcomes))
        except FunctionFailed as error:
            cause = cause.extended(
                after=f"\nIt failed on other samples too, {len(self.samples)} in their place: {error.cause.problem}"
            )
            raise BatchFailed(SampleFailure(planned[0], None, None, cause)) from None

    def _samples_stacked(self, keys: RngKeys, built: BuiltFields, memory: BatchMemory) -> Any:
        """The batch after `transform` and `on_error`. Only if its samples are not all alike are they handled singly."""
        if self._settings.transform is not None:
            outcomes, stacker = self._transform_each(keys, built, memory, self._settings.on_error == "raise")
            if stacker is not None and not outcomes:
                return stacker.batch
            for batch_row, sample in enumerate(self.samples):
                if stacker is not None and batch_row not in outcomes:
                    outcomes[batch_row] = _BuiltSample(sample, stacker.sample(batch_row), built.summary_rows[batch_row])
        elif not built.failures and (batches := self._stack_leaves([built.leaves], memory)):
            return batches[0]
        else:
            outcomes = self._untransformed(keys, built)
        return self._stack(self._fail_odd_shapes([self._raise_if_strict(outcomes[row]) for row in sorted(outcomes)]))

    def _samples_collated(self, keys: RngKeys, built: BuiltFields, collate_runner: CollateRunner) -> Any:
        """The batch that `collate_fn` makes. If that fails, so do the samples that it also fails on alone."""
        if self._settings.transform is None:
            by_row = self._untransformed(keys, built)
        else:
            by_row, _ = self._transform_each(keys, built, None, self._settings.on_error == "raise")
        outcomes = [self._raise_if_strict(by_row[row]) for row in sorted(by_row)]
        try:
            return self._stack(outcomes)
        except FunctionFailed:
            sound = [(row, outcome) for row, outcome in enumerate(outcomes) if isinstance(outcome, _BuiltSample)]
            if not (causes := collate_runner.blame([outcome.value for _, outcome in sound])):
                raise
        for place, cause in causes.items():
            row, outcome = sound[place]
            outcomes[row] = self._raise_if_strict(SampleFailure(outcome.number, None, None, cause))
        self.failures, self.repeated = [], 0
        return self._stack(outcomes)

    def _stack_leaves(self, by_batch: list[list[SampleValues]], memory: BatchMemory) -> tuple[Any, ...] | None:
        """Make batches from their leaves, in `memory`. None if some leaf's samples are not alike enough."""
        template, padding = self._mixture.template, self._mixture.padding
        keys = [key for key, _ in keyed_leaves(template)]
        stacks = [
            stack
            for leaves in by_batch
            for key, leaf in zip(keys, leaves, strict=True)
            if (stack := stacked_leaf(leaf, key, padding)) is not None
        ]
        if len(stacks) < len(by_batch) * len(keys):
            return None
        arrays = memory.store(stacks)
        return tuple(build(template, arrays[first : first + len(keys)]) for first in range(0, len(arrays), len(keys)))

    def _untransformed(self, keys: RngKeys, built: BuiltFields) -> dict[int, _Outcome]:
        """Each batch row's sample, taken out of the built fields."""
        leaves = list(map(as_indexable, built.leaves))
        outcomes: dict[int, _Outcome] = {}
        for batch_row, sample in enumerate(keys.samples.tolist()):
            values = [leaf[batch_row] if leaf.dtype.hasobject else leaf[batch_row, ...] for leaf in leaves]
            outcomes[batch_row] = built.failures.get(batch_row) or _BuiltSample(
                sample, build(self._mixture.template, values), built.summary_rows[batch_row]
            )
        return outcomes

    def _transform_each(
        self, keys: RngKeys, built: BuiltFields, memory: BatchMemory | None, is_strict: bool
    ) -> tuple[dict[int, _Outcome], RowStacker | None]:
        """Apply `transform` to each sample. Results that are like the first go straight into a batch in `memory`.

        Returns the outcomes of the other batch rows, and the stacker of that batch. If `is_strict`, a failure raises.
        """
        function, run, working_on = self._settings.transform, self.transform_runner.run, self._context.working_on
        assert function is not None
        seeds = keys.seeds_in_epoch(RngDomain.TRANSFORM)
        values = _each_sample(self._mixture.template, list(map(as_indexable, built.leaves)))
        outcomes: dict[int, _Outcome] = {}
        stacker = None
        try:
            for batch_row, (sample, value) in enumerate(zip(keys.samples.tolist(), values, strict=True)):
                failure = built.failures.get(batch_row)
                if failure is None:
                    working_on(sample)
                    try:
                        result = run("transform", function, value, seeds, batch_row)
                        if stacker is not None and stacker.put(batch_row, result):
                            continue
                        result = as_arrays("transform", result)
                    except FunctionFailed as error:
                        failure = SampleFailure(sample, None, None, error.cause)
                if failure is not None:
                    if is_strict:
                        raise BatchFailed(failure)
                    outcomes[batch_row] = failure
                    continue
                if stacker is None and memory is not None:
                    stacker = RowStacker(result, len(keys.samples), memory)
                if stacker is None or not stacker.put(batch_row, result):
                    outcomes[batch_row] = _BuiltSample(sample, result, built.summary_rows[batch_row])
        finally:
            working_on()
        return outcomes, stacker

    def _batch_transformed(self, batch: Any) -> Any:
        """The batch after `batch_transform`, if there is one for it. After `collate_fn`, any structure will do."""
        name, function = "batch_transform", self._settings.batch_transform
        if function is None or not self.samples or (self._task.mode != Mode.TRAIN and is_augmentation(function)):
            return batch
        arguments = name, function, batch, self._seeds(RngDomain.BATCH_TRANSFORM), 0
        if self._collate_runner is not None:
            return as_batch(name, self.transform_runner.call(*arguments))
        return as_arrays(name, self.transform_runner.run(*arguments))

    def _seeds(self, domain: RngDomain) -> SampleSeeds:
        """The one seed of a function that is called for the whole batch."""
        task = self._task
        key = (task.epoch, task.rank), [np.array([task.batch])], ()
        return SampleSeeds(self._builder.generators, task.seed, domain, *key)

    def _raise_if_strict(self, outcome: _Outcome) -> _Outcome:
        """Return `outcome`, unless it is a failure and `on_error` is "raise"."""
        if isinstance(outcome, SampleFailure) and self._settings.on_error == "raise":
            raise BatchFailed(outcome)
        return outcome

    def _signature(self, value: Any) -> Hashable:
        """What samples must share to be stacked: their structure, their shapes, and which leaves are numbers."""
        if self._collate_runner is not None:
            return ()
        padding = self._mixture.padding
        return frozenset(
            (key, leaf.ndim if key in padding else leaf.shape, leaf.dtype.kind in "biufc")
            for key, leaf in keyed_leaves(value)
        )

    def _fail_odd_shapes(self, outcomes: list[_Outcome]) -> list[_Outcome]:
        """Fail the samples whose shapes differ from those of most."""
        signatures = [
            self._signature(outcome.value) if isinstance(outcome, _BuiltSample) else None for outcome in outcomes
        ]
        counts = Counter(signature for signature in signatures if signature is not None)
        if len(counts) > 1:
            usual = counts.most_common(1)[0][0]
            usual_sample = outcomes[signatures.index(usual)]
            assert isinstance(usual_sample, _BuiltSample)
            example = _shapes(usual_sample.value)
            transformed = self._settings.transform is not None
            when = "after transform " if transformed else ""
            cure = "Pad or crop every sample to the same shapes" if transformed else RAGGED_CURE
            if not transformed and any(field.decoding == "image" for field in self._mixture.fields):
                cure = _IMAGE_CURE
            for batch_row, outcome in enumerate(outcomes):
                if isinstance(outcome, _BuiltSample) and signatures[batch_row] != usual:
                    problem = f"{when}it has shapes {_shapes(outcome.value)}, but others in its batch have {example}"
                    cause = Cause(FaultKind.SHAPE, problem, cure)
                    outcomes[batch_row] = self._raise_if_strict(SampleFailure(outcome.number, None, None, cause))
        return outcomes

    def _stack(self, outcomes: list[_Outcome]) -> Any:
        """Replace or skip the samples that failed, as `on_error` says, and stack or collate the rest into a batch.

        In training, a batch whose samples have all failed gets one replacement even under "skip", so it is never empty.
        """
        signature = next(
            (self._signature(outcome.value) for outcome in outcomes if isinstance(outcome, _BuiltSample)), None
        )
        kept: list[_BuiltSample] = []
        for outcome in outcomes:
            if isinstance(outcome, _BuiltSample):
                kept.append(outcome)
                continue
            self.failures.append(outcome)
            if self._task.mode == Mode.TRAIN and (self._settings.on_error == "replace" or signature is None):
                kept.append(self._replacement(outcome, signature))
                signature = self._signature(kept[-1].value)
        self.samples = [sample.number for sample in kept]
        self.summary_rows = np.array([sample.summary_row for sample in kept])
        if not kept:
            return ()
        if self._collate_runner is not None:
            return self._collate_runner.run([sample.value for sample in kept])
        template = flatten(kept[0].value, [])
        padding = self._mixture.padding
        columns = zip(*(leaves_of(template, sample.value) for sample in kept), strict=True)
        keys = [key for key, _ in keyed_leaves(kept[0].value)]
        stacks = [
            stack_to_longest(column, padding[key]) if key in padding else np.array(column)
            for key, column in zip(keys, columns, strict=True)
        ]
        return build(template, stacks)

    def _replacement(self, failure: SampleFailure, signature: Hashable | None) -> _BuiltSample:
        """Build a sample to replace one that failed. It must have `signature`, unless that is None."""
        component = self._mixture.component_of(failure.sample)
        for sample in self._candidates(failure.sample, component):
            keys = RngKeys(self._task.seed, self._task.epoch, self._builder.generators, np.array([sample]))
            built = self._builder.build(keys, [ComponentRows(component, None, [], None)], Mode.TRAIN)
            if not built.failures:
                if self._settings.transform is None:
                    outcome = self._untransformed(keys, built)[0]
                else:
                    outcome = self._transform_each(keys, built, None, is_strict=False)[0][0]
                if isinstance(outcome, _BuiltSample) and signature in (None, self._signature(outcome.value)):
                    self.repeated += 1
                    return outcome
        raise BatchFailed(
            failure._replace(cause=failure.cause.extended(after="\nNo sample to replace it can be read either."))
        )

    def _candidates(self, failed: int, component: int) -> Iterator[int]:
        """The samples to try in place of a failed one, from its component: some at random, then some evenly spread."""
        first, count = self._mixture.starts.item(component), len(self._mixture.components[component])
        key = seed_for(self._task.seed, RngDomain.REPLACEMENT, self._task.epoch, failed)
        drawn = (random_u64(key, _RANDOM_TRIES) % np.uint64(count)).tolist()
        tries = min(count, _MOST_TRIES)
        spread = ((drawn[0] + step * count // tries) % count for step in range(tries))
        return (first + selected for selected in itertools.chain(drawn, spread) if first + selected != failed)


def is_augmentation(function: object) -> bool:
    """Whether a batch transform says that it is for training alone."""
    return getattr(function, "augments", None) is True


def _fill_unlabelled(built: BuiltFields, specs: list[ArraySpec]) -> None:
    """Put zeros, shaped like another sample's value, in place of the outputs that could not be built."""
    for (batch_row, number), failure in built.unlabelled.items():
        if failure.cause.kind is FaultKind.ALLOWED_MISSING:
            continue
        leaf = built.leaves[number] = as_indexable(built.leaves[number])
        like = np.zeros((), leaf.dtype)
        if leaf.dtype.hasobject:
            like = np.zeros([size or 0 for size in specs[number].shape or ()], specs[number].dtype)
            sound_rows = (
                row for row in range(len(leaf)) if row not in built.failures and (row, number) not in built.unlabelled
            )
            like = next((leaf[row] for row in sound_rows), like)
        leaf[batch_row] = np.zeros_like(like)


def _each_sample(template: Template, leaves: list[Array]) -> Iterator[Any]:
    """Each sample of a batch as a transform gets it. A value with no axes is a scalar."""
    if isinstance(template, int):
        leaf = leaves[template]
        return (value if value is None else value[()] for value in leaf) if leaf.dtype.hasobject else iter(leaf)
    if isinstance(template, tuple):
        return zip(*(_each_sample(child, leaves) for child in template), strict=True)
    samples = _each_sample(tuple(template.values()), leaves)
    return (dict(zip(template, values, strict=True)) for values in samples)


def _shapes(value: Any) -> Any:
    """A sample's structure with each array's shape in its place, for a message."""
    leaves: list[Array] = []
    template = flatten(value, leaves)
    return build(template, [leaf.shape for leaf in leaves])
