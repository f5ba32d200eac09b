"""`Field`, the user's description of one array of a batch."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorgen.errors import ConfigError
from tensorgen.fields.op_classes import Op
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.fields.source_spec import SourceSpec
from tensorgen.settings import whole_number

Scaling = Literal["channels", "channels_first", "minmax", "file", "sample"]


class Field:
    """One array of a batch: where its values come from, and what is done to them. A plain path means `Field(path)`.

    >>> x, y = Samples("shards/*.h5", Field("x", shape=(4,), dtype="float16"), Field("y", classes=2))[1]
    >>> x, y
    (array([3., 4., 5., 0.], dtype=float16), array([0., 1.], dtype=float32))

    The values come from one of `path`, `attribute`, `filename`, `table` and `read`. These arguments say what is read:

    Args:
        path: A dataset, or a list of datasets to stack along a new last axis. It may also be a sparse matrix, a
            categorical, or a pandas store or one of its columns.
        first: Whether a group at `path` stands for the first dataset below it, in natural order and at any depth.
        attribute: An attribute of `path`, or else of the sample's file or group. Each sample there gets all of it.
        member: A member of a compound type, or a list of members to stack.
        part: What to read of each sample, as an index such as `numpy.s_[:, [0, 2]]`. Each list picks along its
            own axis.
        axis: The axis that runs over the samples. The others stay as h5py has them. None gives the whole dataset to
            every sample of its file or group.
        offsets: In `Windows`, the rows to take, counted from the window's start. One number takes one row, with no
            axis of time.
        features: The columns to take by name, such as genes, in this order. "intersection" takes those that every
            file has, and "union" those that any has. One that a file lacks is zero if sparse, and else missing.
        row_splits: The dataset of n + 1 offsets that cuts a flat `path` into n rows of any length.
        row_ends: The same, as the n offsets at which the rows end.
        file: Another file to read from: `(old, new)` to replace the last `old` in the file's path, a function of that
            path, or one path.
        filename: True for the file's stem, or a regular expression whose first group is taken from the file's name or,
            if it has a `/`, from its path.
        table: A CSV or TSV file, a mapping or a DataFrame.
        column: The table's column, or a list of columns to stack.
        on: The table's column of ids, "row" to join by position, or "index" to join by a DataFrame's index.
        by: The path or `Field` whose values are looked up in the table, if not the sample's id.
        read: A function of the sample's open h5py file or group. Where that holds many samples, it may take
            a second argument: the row, the slice of a window, or the slices of a patch. It may return None for a
            missing value.
        cache: Whether what `read` returns is the same every time, so that `cache_size` may keep it. It needs a whole
            `shape` and a `dtype`, and goes with no other step but `pad`, `sentinel`, `validate` and `augment`.

    The values are then processed, in this order:

    Args:
        decode: "image" for JPEG or PNG bytes, which become (height, width, channels), or a pure function from the
            stored value to an array. `part` is then taken from the result. "cf" unpacks a netCDF variable by its
            attributes. False takes the values as they are stored, with no warning about what they stand for. A function
            goes only with a dataset: for a column of a table or of a pandas store, use a loader's `transform`.
        validate: A function of the stored value that raises, or returns False, to refuse the sample. It sees sentinels
            as they are stored.
        sentinel: A stored value, or a list of them, that means missing, such as -1 or NaN. It stays out of the
            normalisation statistics and the classes.
        where: The path or the `Field` of a stored mask, with the shape of a sample or of its first axes. Where that
            is False, 0 or NaN the value is missing, as a sentinel is.
        ops: Steps from `tensorgen.ops`, such as crops and flips.
        shape: The shape to crop or pad to, at the end of each axis. An axis of None is padded to the batch's longest,
            after any `transform`. Last axes of length one may be added or dropped.
        standardize: True for one mean and standard deviation, or a pair for each of a list of paths, members or table
            columns. "channels" or "channels_first" for a pair for each position of the last or the first axis (in a
            window, the first after time), as `features` need. "minmax" to scale to 0..1. "file" or "sample" for each
            file's or each sample's own statistics. Another `Field` for that one's. Or a given `(mean, deviation)`.
        classes: The number of classes, or a list of their names or stored values. It adds a one-hot axis, after
            dropping a last axis of length one. Stored numbers with a list of names are taken as positions in it.
        bins: Ascending edges, which divide numbers into one class more than there are edges. A value on an edge goes
            above it.
        one_hot: False gives a class's number instead.
        dtype: The type to deliver. By default it is the stored type; float32 for one-hot classes, and for standardised
            values that are not stored as float64; and int64 for class numbers. A cast may round a float, and any other
            change of value fails the sample.
        missing: What the finished tensor holds where a value is missing. For classes it may be one of their names.
            Without it, a sample with no value fails.
        pad: What the finished tensor is padded with, if not zeros.
        augment: A function `(tensor, rng)`, or a list of them, that runs where the loader has `augment=True`. It must
            keep the shape and the type. To change those, or two fields together, use a loader's `transform`.
    """

    #: The mask that `where` names, and the field whose computed figures `standardize` names.
    _where: Field | None = None
    _figures_from: Field | None = None

    def __init__(
        self,
        path: str | Sequence[str] | None = None,
        *,
        dtype: DTypeLike | None = None,
        shape: int | Sequence[int | None] | None = None,
        classes: int | Iterable[Any] | None = None,
        one_hot: bool = True,
        bins: ArrayLike | None = None,
        standardize: bool | Scaling | Field | tuple[ArrayLike, ArrayLike] = False,
        pad: Any = None,
        missing: Any = None,
        sentinel: Any = None,
        validate: Callable[[Any], Any] | None = None,
        augment: Callable[[Any, np.random.Generator], Any] | Sequence[Callable[..., Any]] | None = None,
        first: bool = False,
        attribute: str | None = None,
        member: str | Sequence[str] | None = None,
        part: Any = None,
        axis: int | None = 0,
        offsets: int | Iterable[int] | None = None,
        file: tuple[str, str] | Callable[[str], Any] | str | os.PathLike[str] | None = None,
        filename: bool | str = False,
        table: Any = None,
        column: str | Sequence[str] | None = None,
        on: str | None = None,
        by: str | Field | None = None,
        read: Callable[..., Any] | None = None,
        cache: bool = False,
        decode: Literal["image", "cf", False] | Callable[[Any], Any] | None = None,
        ops: Op | Sequence[Op] | None = None,
        features: Iterable[str] | Literal["intersection", "union"] | None = None,
        row_splits: str | None = None,
        row_ends: str | None = None,
        where: str | Field | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._source_spec = SourceSpec.checked(**given)
        self._processing = ProcessingSpec.checked(
            **given | {"standardize": isinstance(standardize, Field) or standardize}
        )
        if isinstance(standardize, Field):
            self._take_scale_of(standardize)
        if where is not None:
            self._where = self._as_mask(where)
        if cache:
            self._processing.require_cacheable()

    def mask(self, axes: int = 1) -> Field:
        """A field that is True where this one has a real value, and False where it is padded or missing.

        It covers the first `axes` axes of a sample. For a scalar, or with `axes=0`, it is one flag a sample.

        >>> x = Field("x", shape=(4,))
        >>> Samples("shards/*.h5", [x.mask(), x.lengths()])[0]
        ((array([ True,  True,  True, False]), array(3)),)
        """
        return self._with(delivers="mask", mask_axes=whole_number("axes", axes, 0))

    def lengths(self) -> Field:
        """A field of how long this one's first axis is, without its padding. Rows that are missing count too."""
        return self._with(delivers="lengths")

    def __repr__(self) -> str:
        suffix = "" if self._processing.delivers == "values" else f".{self._processing.delivers}()"
        return f"Field({self._source_spec.name!r}){suffix}"

    @classmethod
    def _from_specs(cls, source_spec: SourceSpec, processing: ProcessingSpec) -> Field:
        """A field that the public arguments cannot describe, such as that of a TensorMap."""
        field = cls.__new__(cls)
        field._source_spec = source_spec
        field._processing = processing
        return field

    @property
    def _with_masks(self) -> tuple[Field, ...]:
        """All that is read for it: itself, its mask, and any mask of that."""
        return (self,) if self._where is None else (self, *self._where._with_masks)

    @property
    def _cuts_mask(self) -> bool:
        """Whether it has a `part` and its mask has none, so that both are read whole and cut together."""
        return self._where is not None and bool(self._source_spec.part) and not self._where._source_spec.part

    def _take_scale_of(self, other: Field) -> None:
        """Have it standardised by another field's figures."""
        if other._figures_from is not None and other._processing.delivers == "values":
            other = other._figures_from
        theirs = other._processing
        if theirs.delivers != "values" or theirs.standardize in ("", "sample"):
            raise ConfigError(
                f"standardize={other!r} takes that field's normalization statistics, but it has none to share. Pass a "
                "field of values that has standardize=True, 'channels', 'channels_first', 'minmax', 'file' or (mean, "
                "deviation)."
            )
        self._figures_from = other if theirs.needs_figures else None
        self._processing = replace(
            self._processing,
            standardize="file" if theirs.is_by_file else "all",
            figures=theirs.figures,
            scaled_like=f"{other!r}:{theirs.standardize}",
        )

    def _as_mask(self, where: str | Field) -> Field:
        """The field that reads `where` for this one: row for row with it, and as it is stored."""
        own = self._source_spec
        if isinstance(where, str) and where.strip("/") and "\0" not in where:
            axis = own.axis if own.attribute is None else 0
            where = Field(where, axis=axis, file=own.file, row_splits=own.row_splits, row_ends=own.row_ends)
        if not isinstance(where, Field):
            raise ConfigError(f"where must be the path of a stored mask, or its Field, not {where!r:.100}.")
        source_spec, processing = where._source_spec, where._processing
        changes_values = processing.delivers == "values" and (processing.classes is not None or processing.standardize)
        if changes_values or processing.delivers == "lengths":
            raise ConfigError(
                f"where={where!r} must give flags, so it cannot be lengths, or have classes, bins or standardize."
            )
        shape = processing.shape if source_spec.cache else None
        mask = where._with(shape=shape, ops=(), validate=None, augment=(), where_of=self._processing)
        if source_spec.kind == "dataset" and source_spec.axis is not None and source_spec.offsets is None:
            mask._source_spec = replace(source_spec, offsets=own.offsets, inherits_offsets=True)
        return mask

    def _with(self, **changes: Any) -> Field:
        """A copy with these options of its processing changed."""
        other = copy.copy(self)
        other._processing = replace(self._processing, **changes)
        if self._source_spec.cache:
            other._processing.require_cacheable()
        return other


def as_field(value: str | Field) -> Field:
    return value if isinstance(value, Field) else Field(value)
