"""The randomness of one field of a batch, and the calls of its `validate` and `augment`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tensorgen.batching.read_state import ReadState
from tensorgen.batching.repeatability import RepeatabilityCheck
from tensorgen.batching.seeded_call import call_seeded
from tensorgen.batching.seeding import SampleSeeds
from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import FunctionFailed, call
from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast
from tensorgen.fields.op_runner import OpDraws
from tensorgen.order.seeds import RngDomain
from tensorgen.util.arrays import Array
from tensorgen_workers.job import Context

_REFUSED = Cause(FaultKind.VALUE, "validate refused its value")


class FieldFunctions:
    """A worker's caller of one field's functions, for the samples in `state`. `leaf` is the field's number."""

    def __init__(
        self, state: ReadState, field: BoundField, leaf: int, context: Context, repeatability: RepeatabilityCheck
    ) -> None:
        self._repeatability = repeatability
        self._state = state
        self._field = field
        self._leaf = leaf
        self._context = context

    def op_draws(self) -> OpDraws:
        """The random numbers for the field's ops."""
        return [
            self._state.keys.op_draws(stream, op._draw_count) if self._state.augment and op._draw_count else None
            for op, stream in zip(self._field.processing.ops, self._field.op_numbers, strict=False)
        ]

    def validate(self, batch_row: int, value: Array) -> Cause | None:
        """Run `validate` on one sample's value. Returns why it is refused, or None."""
        assert self._field.processing.validate is not None
        if batch_row in self._state.failures:
            return None
        self._context.working_on(self._state.keys.samples.item(batch_row))
        self._validation_seeds.seed_globals(batch_row)
        try:
            verdict = call("validate", self._field.processing.validate, value[()], kind=FaultKind.VALUE)
            if verdict is None or verdict is True or verdict is np.True_:
                return None
            return None if call("validate", np.all, verdict, kind=FaultKind.VALUE) else _REFUSED
        except FunctionFailed as error:
            return error.cause
        finally:
            self._context.working_on()

    def augment(self, values: Array) -> None:
        """Augment each sample that has not failed, in place."""
        state = self._state
        seeds = state.keys.seeds_in_epoch(RngDomain.AUGMENT, self._leaf)
        name, chain = f"augment of {self._field.name!r}", partial(_augmented, self._field.processing.augment)
        for batch_row, sample in enumerate(state.keys.samples.tolist()):
            if batch_row in state.failures:
                continue
            self._context.working_on(sample)
            target = values[batch_row] if values.dtype.hasobject else values[batch_row, ...]
            try:
                value, _ = call_seeded(name, chain, target, seeds, batch_row, self._repeatability)
                self._put(value, target)
            except FunctionFailed as error:
                state.fail(batch_row, error.cause, self._field.name)
        self._context.working_on()

    @cached_property
    def _validation_seeds(self) -> SampleSeeds:
        return self._state.keys.seeds_in_epoch(RngDomain.VALIDATE, self._leaf)

    def _put(self, value: Array, target: Array) -> None:
        """Replace a value by its augmentation, which must keep its shape and fit its type."""
        if value.shape != target.shape:
            problem = f"augment changed its shape from {target.shape} to {value.shape}; use a transform"
            raise FunctionFailed(Cause(FaultKind.USER_CODE, problem))
        target[...], changed = (value, None) if value.dtype == target.dtype else cast(value, target.dtype)
        if changed is not None:
            problem = f"augment gave values that {target.dtype} cannot hold. Give the Field a dtype"
            raise FunctionFailed(Cause(FaultKind.USER_CODE, problem))


def _augmented(functions: Sequence[Callable[..., Any]], value: Array, rng: np.random.Generator) -> Array:
    for function in functions:
        value = as_array("augment", call("augment", function, value, rng))
    return value
