"""The contract for turning stored rows into what they stand for, each by the rule of its own shard."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from tensorgen.faults import Cause, ReadError
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.ragged import RaggedArray, SampleValues, as_indexable
from tensorgen.util.arrays import Array, Flags, Integers

#: In place of a rule's number: the shard has no such dataset.
NO_RULE = -1


class ConvertedValues(NamedTuple):
    """The converted values of some samples, and the cause for each sample that failed."""

    values: SampleValues
    failures: dict[int, Cause]


class Conversion(ABC):
    """What a convention does to a source's stored rows, such as unpacking numbers or naming codes.

    A worker applies it to each batch, after the block buffers and the cache, which so hold the smaller stored rows.
    Files may differ in how they store the same values, so there is a numbered rule for each way.

    Args:
        row_spec: The shape and the type of a converted row.
        rule_of_shard: The number of each shard's rule, or `NO_RULE`.
        description: The `Field` arguments that asked for it, for saved states and reports. It must be empty if the
            first release read the same field.
    """

    def __init__(self, row_spec: ArraySpec, rule_of_shard: Integers, description: str = "") -> None:
        self.row_spec = row_spec
        self.rule_of_shard = rule_of_shard
        self.description = description

    @abstractmethod
    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        """Convert rows that share a rule, in `out` if that is given and saves a copy. It may raise `ReadError`."""

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        """A field's processing, changed to suit the converted values, as by a sentinel for what is missing."""
        return processing

    def apply(self, stored: SampleValues, shards: Integers, is_read: Flags, out: Array | None) -> ConvertedValues:
        """Convert the samples that `is_read` marks. Any other gets zeros, or None.

        `shards` has the shard of each sample or, in windows, of each of a sample's rows. `out` may be filled.
        """
        rules = self.rule_of_shard[shards]
        rules[~is_read] = NO_RULE
        if isinstance(stored, RaggedArray) or stored.dtype.hasobject or not self.row_spec.fixed:
            return self._apply_to_each(as_indexable(stored), rules)
        shape = (*rules.shape, *(self.row_spec.whole_shape or ()))
        result = np.empty(shape, self.row_spec.dtype) if out is None else out
        try:
            self._fill(stored, rules, result)
        except ReadError:
            return ConvertedValues(result, self._fill_each(stored, rules, result))
        return ConvertedValues(result, {})

    def _fill(self, stored: Array, rules: Integers, out: Array) -> None:
        """Fill `out`, which is contiguous. It and `stored` begin with the axes of `rules`."""
        rows = stored.reshape(rules.size, *stored.shape[rules.ndim :])
        out = out.reshape(rules.size, *out.shape[rules.ndim :])
        distinct = np.unique(rules).tolist()
        for rule in distinct:
            chosen = slice(None) if len(distinct) == 1 else np.flatnonzero(rules.ravel() == rule)
            if rule == NO_RULE:
                out[chosen] = np.zeros((), out.dtype)
            elif (converted := self.convert(rule, rows[chosen], out if len(distinct) == 1 else None)) is not out:
                out[chosen] = converted

    def _fill_each(self, stored: Array, rules: Integers, out: Array) -> dict[int, Cause]:
        """Fill `out` a sample at a time, to find those that are to blame."""
        failures = {}
        for sample in range(len(out)):
            one = slice(sample, sample + 1)
            try:
                self._fill(stored[one], rules[one], out[one])
            except ReadError as error:
                failures[sample] = error.cause
        return failures

    def _apply_to_each(self, stored: Array, rules: Integers) -> ConvertedValues:
        """Convert samples that differ in shape, before or after, into an array of objects."""
        results, failures = np.empty(len(rules), object), {}
        for sample, rule in enumerate(rules.tolist()):
            value = stored[sample] if stored.dtype.hasobject else stored[sample, ...]
            if value is None or NO_RULE in np.atleast_1d(rule):
                continue
            try:
                if isinstance(rule, list):
                    rows = [self.convert(each, value[row : row + 1], None) for row, each in enumerate(rule)]
                    results[sample] = np.concatenate(rows)
                else:
                    results[sample] = self.convert(rule, value[np.newaxis], None)[0, ...]
            except ReadError as error:
                failures[sample] = error.cause
        return ConvertedValues(results, failures)
