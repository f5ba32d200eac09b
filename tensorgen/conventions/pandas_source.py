"""The value source that takes named columns from the blocks of pandas stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.conventions.category_table import NO_CATEGORY, CategoryTable
from tensorgen.conventions.missing_marker import MISSING_CURE, MissingMarker
from tensorgen.conventions.pandas_store import CATEGORY, TEXT, Column, is_time, nanoseconds_in
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.casting import cast
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.samples.derived_source import DerivedSource, Input, InputRows
from tensorgen.util.arrays import Array, DType, Flags, Integers

#: How pandas stores a time that is missing.
_NOT_A_TIME = int(np.iinfo(np.int64).min)


class BlockColumns(NamedTuple):
    """The columns that are taken from one block, which so have one type."""

    input: Input
    #: The first of them.
    column: Column
    #: Where they lie along the block's last axis, if it has one, and where they go among the delivered columns.
    positions: list[int] | None
    targets: list[int]


class StoreRule(NamedTuple):
    """How the wanted columns lie in the stores that are alike."""

    blocks: list[BlockColumns]
    #: The wanted columns that these stores lack, by their places among those delivered.
    lacking: dict[int, str]
    encoding: str


class ColumnsSource(DerivedSource):
    """A value source that is one column of a store, or several along a last axis.

    Args:
        width: How many columns there are, or None for one with no axis of its own.
        marker: What stands for a missing value. If None, it fails its sample.
    """

    def __init__(
        self,
        name: str,
        rules: Sequence[StoreRule],
        rule_of_shard: Integers,
        shapes: set[PartialShape],
        *,
        dtype: DType,
        width: int | None,
        marker: MissingMarker | None,
        description: str,
    ) -> None:
        inputs = [block.input for rule in rules for block in rule.blocks]
        shapes = shapes if width is None else {(*shape, width) for shape in shapes}
        super().__init__(name, inputs, shapes, dtype if marker is None else marker.dtype, rule_of_shard, description)
        self._rules = rules
        self._width = width
        self._marker = marker
        without_category = {} if marker is None else {NO_CATEGORY: marker.value}
        self._tables = {
            (number, block.targets[0]): CategoryTable(
                without_category | dict(enumerate(block.column.categories or ())), self.dtype
            )
            for number, rule in enumerate(rules)
            for block in rule.blocks
            if block.column.type == CATEGORY
        }

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        return processing if self._marker is None else self._marker.adapted(processing)

    def derive(self, rule: int, rows_of: InputRows) -> Array:
        blocks, lacking, *_ = self._rules[rule]
        if lacking and self._marker is None:
            raise ReadError(
                Cause(FaultKind.NO_VALUE, f"it has no column {next(iter(lacking.values()))!r}", MISSING_CURE)
            )
        parts = [self._block_values(rule, block, rows_of(block.input.id)) for block in blocks]
        if self._width is None:
            return parts[0][..., 0].astype(self.dtype)
        values = np.empty((*parts[0].shape[:-1], self._width), self.dtype)
        for block, part in zip(blocks, parts, strict=True):
            values[..., block.targets] = part
        if self._marker is not None and lacking:
            values[..., list(lacking)] = self._marker.value
        return values

    def _block_values(self, rule: int, block: BlockColumns, rows: Array) -> Array:
        """The values of the wanted columns of one block, along a last axis."""
        column = block.column
        stored = rows if column.member is None else rows[column.member]
        stored = stored[..., np.newaxis] if block.positions is None else stored.take(block.positions, axis=-1)
        if column.type == CATEGORY:
            return self._tables[rule, block.targets[0]].names_of(stored)
        if column.type == TEXT:
            text = _decoded(stored, self._rules[rule].encoding)
            return text if column.missing_text is None else self._marked(text, text == column.missing_text, column)
        if is_time(column.type):
            is_missing = stored == _NOT_A_TIME
            nanoseconds = _nanoseconds(np.where(is_missing, 0, stored), column)
            return self._marked(self._cast(nanoseconds, column), is_missing, column)
        return self._cast(stored != 0 if column.type == "bool" else stored, column)

    def _cast(self, stored: Array, column: Column) -> Array:
        values, changed = cast(stored, self.dtype)
        if changed is not None:
            problem = (
                f"a column of {column.type} holds {stored[changed].item(0)}, which {self.dtype}, the type that it "
                "shares with the other columns or files, would change"
            )
            raise ReadError(Cause(FaultKind.VALUE, problem))
        return values

    def _marked(self, values: Array, is_missing: Flags, column: Column) -> Array:
        if not is_missing.any():
            return values
        if self._marker is None:
            what = "string" if column.type == TEXT else "time"
            raise ReadError(Cause(FaultKind.NO_VALUE, f"it has a {what} that pandas marks as missing", MISSING_CURE))
        return np.where(is_missing, self._marker.value, values)


def _decoded(stored: Array, encoding: str) -> Array:
    if stored.tobytes().isascii() and encoding.upper() == "UTF-8":
        return stored.astype(str)
    try:
        return np.array([each.decode(encoding) for each in stored.ravel().tolist()], str).reshape(stored.shape)
    except (UnicodeError, LookupError):
        raise ReadError(Cause(FaultKind.VALUE, f"its text is not {encoding}, as its store declares")) from None


def _nanoseconds(stored: Array, column: Column) -> Array:
    """Times in one unit, since each file has its own."""
    unit = nanoseconds_in(column.type)
    if (np.abs(stored) > np.iinfo(np.int64).max // unit).any():
        cure = "For the stored numbers, pass decode=False"
        raise ReadError(Cause(FaultKind.VALUE, "it holds a time that is too far off to count in nanoseconds", cure))
    return stored * unit
