"""Values that a worker makes from those of other sources, such as columns from the blocks that hold them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape, common_shape
from tensorgen.hdf5.requests import RowRequest
from tensorgen.ragged import SampleValues, as_indexable
from tensorgen.samples.conversion import NO_RULE, ConvertedValues
from tensorgen.samples.locator import LocatedSamples
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, DType, Flags, Integers

#: Gives the stored rows of an input, by its id.
InputRows = Callable[[int], Array]


class Input(NamedTuple):
    """A source of stored rows, for the shards that store one dataset alike. All that derive from it share it."""

    id: int
    source: ValueSource


class DerivedSource(ValueSource):
    """A value source that reads nothing, and is made from the rows of its inputs by a numbered rule for each shard.

    The inputs are read, decoded in blocks and cached once, however many sources derive from them.

    Args:
        name: What messages call it.
        inputs: The sources that any rule uses.
        shapes: The shapes that a row of it has among the shards.
        dtype: The type of its values.
        rule_of_shard: The number of each shard's rule, or `NO_RULE` if that has no value.
        description: As for a `Conversion`.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Input],
        shapes: set[PartialShape],
        dtype: DType,
        rule_of_shard: Integers,
        description: str = "",
    ) -> None:
        self.offsets = inputs[0].source.offsets
        shape = common_shape(shapes)
        spec = ArraySpec(shape if shape is None or self.offsets is None else self.offsets.shape + shape, dtype)
        size = int(np.prod(spec.whole_shape or ())) * dtype.itemsize
        super().__init__(name, spec, size, dense=spec.whole_shape is not None and dtype.itemsize > 0)
        self.input_ids = tuple(dict.fromkeys(each.id for each in inputs))
        self._description = description
        self.dtype = dtype
        self._rule_of_shard = rule_of_shard
        self._lacks_value = rule_of_shard == NO_RULE if (rule_of_shard == NO_RULE).any() else None

    @abstractmethod
    def derive(self, rule: int, rows_of: InputRows) -> Array:
        """A new array of the values of rows that share a rule. It may raise `ReadError`."""

    def read(self, samples: LocatedSamples, out: Array) -> Sequence[RowRequest]:
        return ()

    @property
    def description(self) -> str:
        return self._description

    @property
    def cacheable(self) -> bool:
        return False

    @property
    def complete(self) -> bool:
        return self.dense and self._lacks_value is None

    def absent(self, samples: LocatedSamples) -> Flags | None:
        if self._lacks_value is None:
            return None
        lacking = self._lacks_value[self.shards_to_read(samples)]
        return np.asarray(lacking.any(axis=1)) if lacking.ndim > 1 else lacking

    def values(self, stored: Mapping[int, SampleValues], samples: LocatedSamples, is_read: Flags) -> ConvertedValues:
        """The values of the samples that `is_read` marks, from their inputs'. Any other gets zeros, or None."""
        inputs = {number: as_indexable(stored[number]) for number in self.input_ids}
        rules = self._rule_of_shard[self.shards_to_read(samples)]
        rules[~is_read] = NO_RULE
        if self.dense and not any(rows.dtype.hasobject for rows in inputs.values()):
            try:
                return ConvertedValues(self._together(inputs, rules), {})
            except ReadError:
                pass  # Each sample is then made alone, to find those that are to blame.
        values, failures = self._zeros(len(rules)) if self.dense else np.empty(len(rules), object), {}
        for sample in np.flatnonzero((rules != NO_RULE).reshape(len(rules), -1).all(axis=1)).tolist():
            alone = {number: _as_batch(rows, sample) for number, rows in inputs.items()}
            try:
                values[sample] = self._together(alone, rules[sample : sample + 1])[0, ...]
            except ReadError as error:
                failures[sample] = error.cause
        return ConvertedValues(values, failures)

    def _together(self, inputs: Mapping[int, Array], rules: Integers) -> Array:
        """The values of samples of one shape. The inputs begin with the axes of `rules`."""
        first = rules.item(0) if rules.size else NO_RULE
        if first != NO_RULE and (rules == first).all():
            return self.derive(first, inputs.__getitem__)
        if not self.dense:  # One window, of text that differs in width.
            return np.stack(
                [self.derive(rule, _rows_where(inputs, np.s_[:, step])) for step, rule in enumerate(rules[0].tolist())],
                axis=1,
            )
        values = self._zeros(len(rules))
        for rule in set(np.unique(rules).tolist()) - {NO_RULE}:
            chosen = rules == rule
            values[chosen] = self.derive(rule, _rows_where(inputs, chosen))
        return values

    def _zeros(self, count: int) -> Array:
        return np.zeros((count, *(self.spec.whole_shape or ())), self.dtype)


def _rows_where(inputs: Mapping[int, Array], chosen: Any) -> InputRows:
    taken: dict[int, Array] = {}

    def rows_of(number: int) -> Array:
        if number not in taken:
            taken[number] = inputs[number][chosen]
        return taken[number]

    return rows_of


def _as_batch(rows: Array, sample: int) -> Array:
    """One sample's rows, as a batch of its own."""
    return np.asarray(rows[sample])[np.newaxis] if rows.dtype.hasobject else rows[sample : sample + 1]
