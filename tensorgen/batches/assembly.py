"""Putting a batch together sample by sample: transforms, and what to do about samples that fail."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.batches.gather import Gatherer
from tensorgen.batches.messages import Failure, MakeBatch
from tensorgen.batches.packing import Array
from tensorgen.batches.recipe import Recipe
from tensorgen.batches.transforms import Caller, FunctionFailed
from tensorgen.hdf5.index import Integers
from tensorgen.order.streams import Purpose, stream, words
from tensorgen.samples.structure import build, flatten, leaves_of
from tensorgen_workers.job import Context

# After so many random samples have failed as replacements, the rest are tried in turn, up to a limit.
_RANDOM_TRIES = 32
_MOST_TRIES = 10_000


class Refused(Exception):
    """No batch can be made."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Sample(NamedTuple):
    number: int
    value: Any


class Assembly:
    """The making of one batch. Afterwards, its attributes say what went into it."""

    def __init__(self, recipe: Recipe, gatherer: Gatherer, context: Context, task: MakeBatch) -> None:
        self.samples: list[int] = []
        self.failures: list[Failure] = []
        self.repeated = 0
        self.caller = Caller(watching=task.predicting)
        self._recipe = recipe
        self._settings = recipe.settings
        self._gatherer = gatherer
        self._context = context
        self._task = task

    def run(self, samples: Integers, stored: Sequence[Array], failures: dict[int, Failure]) -> Any:
        """The batch, or `()` where a prediction's samples have all failed. `stored` has each source's rows."""
        self.samples = planned = samples.tolist()
        if failures or self._settings.transform is not None or self._recipe.samples.ragged:
            outcomes = [
                self._checked(failures.get(place) or self._transformed(sample, stored, place))
                for place, sample in enumerate(planned)
            ]
            batch = self._stack(self._alike(outcomes))
        else:
            batch = self._structured(stored)
        if self._settings.batch_transform is None or not self.samples:
            return batch
        try:
            return self._batch_transformed(batch)
        except FunctionFailed as error:
            failed = {failure.sample for failure in self.failures}
            cause = f"in batch {self._task.batch}, {error}"
            lost = [self._checked(Failure(sample, None, cause)) for sample in planned if sample not in failed]
            outcomes, self.failures, self.repeated = [*self.failures, *lost], [], 0
            batch = self._stack(outcomes)
        try:
            return self._batch_transformed(batch) if self.samples else batch
        except FunctionFailed as error:
            raise Refused(
                Failure(
                    planned[0],
                    None,
                    f"{cause}\nIt failed on other samples too, {len(self.samples)} in their place: {error}",
                )
            ) from None

    def _structured(self, stored: Sequence[Any]) -> Any:
        """Give each source's value its places. A source that has several gets copies."""
        request = self._recipe.samples.request
        leaves = [
            stored[source] if request.leaves.index(source) == leaf else copy.copy(stored[source])
            for leaf, source in enumerate(request.leaves)
        ]
        return build(request.template, leaves)

    def _transformed(self, sample: int, stored: Sequence[Array], place: int) -> _Sample | Failure:
        value = self._structured([array[place] for array in stored])
        function = self._settings.transform
        if function is None:
            return _Sample(sample, value)
        self._context.working_on(sample)
        key = stream(self._settings.seed, Purpose.TRANSFORM, self._task.epoch, sample)
        try:
            return _Sample(sample, self.caller.call("transform", function, value, key))
        except FunctionFailed as error:
            return Failure(sample, None, str(error))
        finally:
            self._context.working_on()

    def _batch_transformed(self, batch: Any) -> Any:
        settings, task = self._settings, self._task
        assert settings.batch_transform is not None
        key = stream(settings.seed, Purpose.BATCH_TRANSFORM, task.epoch, settings.rank, task.batch)
        return self.caller.call("batch_transform", settings.batch_transform, batch, key)

    def _checked(self, outcome: _Sample | Failure) -> _Sample | Failure:
        if isinstance(outcome, Failure) and self._settings.on_error == "raise":
            raise Refused(outcome)
        return outcome

    def _alike(self, outcomes: list[_Sample | Failure]) -> list[_Sample | Failure]:
        """Fail the samples whose shapes differ from those of most."""
        forms = [_form(outcome.value) if isinstance(outcome, _Sample) else None for outcome in outcomes]
        counts = Counter(form for form in forms if form is not None)
        if len(counts) > 1:
            usual = counts.most_common(1)[0][0]
            example = _shapes(outcomes[forms.index(usual)][1])
            for place, outcome in enumerate(outcomes):
                if isinstance(outcome, _Sample) and forms[place] != usual:
                    cause = (
                        f"after transform it has shapes {_shapes(outcome.value)}, but others in its batch have "
                        f"{example}. Pad or crop every sample to the same shapes"
                    )
                    outcomes[place] = self._checked(Failure(outcome.number, None, cause))
        return outcomes

    def _stack(self, outcomes: list[_Sample | Failure]) -> Any:
        """Apply `on_error` to the failures, and join what remains."""
        form = next((_form(outcome.value) for outcome in outcomes if isinstance(outcome, _Sample)), None)
        kept: list[_Sample] = []
        for outcome in outcomes:
            if isinstance(outcome, _Sample):
                kept.append(outcome)
                continue
            self.failures.append(outcome)
            if not self._task.predicting and (self._settings.on_error == "replace" or form is None):
                kept.append(self._replacement(outcome, form))
                form = _form(kept[-1].value)
        self.samples = [sample.number for sample in kept]
        if not kept:
            return ()
        template = flatten(kept[0].value, [])
        columns = zip(*(leaves_of(template, sample.value) for sample in kept), strict=True)
        if self._settings.transform is None and not self._recipe.samples.ragged:
            # A row of text is only as wide as its own characters.
            types = [self._recipe.samples.sources[n].dtype for n in self._recipe.samples.request.leaves]
            return build(template, [np.array(c, dtype) for c, dtype in zip(columns, types, strict=True)])
        return build(template, [np.array(column) for column in columns])

    def _replacement(self, failure: Failure, form: Hashable | None) -> _Sample:
        for sample in self._candidates(failure.sample):
            stored = self._gatherer.private_arrays(1)
            if not self._gatherer.gather(np.array([sample]), stored):
                outcome = self._transformed(sample, stored, 0)
                if isinstance(outcome, _Sample) and form in (None, _form(outcome.value)):
                    self.repeated += 1
                    return outcome
        raise Refused(failure._replace(cause=f"{failure.cause}\nNo sample to replace it can be read either."))

    def _candidates(self, failed: int) -> Iterator[int]:
        count = len(self._recipe.samples)
        key = stream(self._settings.seed, Purpose.REPLACEMENT, self._task.epoch, failed)
        drawn = (words(key, _RANDOM_TRIES) % np.uint64(count)).tolist()
        tries = min(count, _MOST_TRIES)
        spread = ((drawn[0] + step * count // tries) % count for step in range(tries))
        return (sample for sample in itertools.chain(drawn, spread) if sample != failed)


def _form(value: Any) -> Hashable:
    """What samples must share to be stacked: structure, shapes, and whether each part is numbers."""
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, dict):
        return frozenset((key, _form(member)) for key, member in value.items())
    return f"{value.shape}{value.dtype.kind in 'biufc'}"


def _shapes(value: Any) -> Any:
    leaves: list[Array] = []
    template = flatten(value, leaves)
    return build(template, [leaf.shape for leaf in leaves])
