"""Changing the type of values, and finding those that would change with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen.util.arrays import Array, DType, Flags
from tensorgen.util.string_arrays import as_text

#: Text of any length.
TEXT: DType = np.dtype(str)


def promote(types: Sequence[DType]) -> DType | None:
    """The type that holds every value of all of these, if there is one."""
    if len(set(types)) == 1:
        return types[0]
    if all(dtype.names for dtype in types):
        return _promote_records(types)
    kinds = {dtype.kind for dtype in types}
    if kinds not in ({"S"}, {"U"}) and not kinds <= set("biufc"):
        return None
    wider: DType = np.result_type(*types) if all(dtype.itemsize for dtype in types) else TEXT
    if wider.kind in "fc":
        # NumPy counts int64 to float64 as safe, though it rounds.
        bits = max((dtype.itemsize * 8 for dtype in types if dtype.kind in "iu"), default=0)
        if bits > np.finfo(wider).nmant + 1:
            return None
    return wider


def _promote_records(types: Sequence[DType]) -> DType | None:
    """Records are promoted member by member. NumPy casts them by position, so their members must be in one order."""
    names = types[0].names
    if names is None or any(dtype.names != names for dtype in types):
        return None
    members = []
    for name in names:
        wider = promote([dtype[name].base for dtype in types])
        if wider is None or len({dtype[name].shape for dtype in types}) > 1:
            return None
        members.append((name, wider, types[0][name].shape))
    return np.dtype(members)


def is_safe(source: DType, target: DType) -> bool:
    """Whether `target` holds every value of `source` exactly."""
    wider = promote([source, target])
    return wider is not None and wider == target


def cast(values: Array, dtype: DType) -> tuple[Array, Flags | None]:
    """The values in that type, and which of them it changes. A float may be rounded to a shorter float."""
    if is_safe(values.dtype, dtype):
        return values.astype(dtype, copy=False), None
    if dtype.kind == "U":
        return (as_text(values) if values.dtype.kind == "S" else values).astype(dtype), None
    if values.dtype.kind in "SU":
        return _parse(values, dtype)
    changed = np.zeros(values.shape, bool)
    if values.dtype.kind == "c" and dtype.kind != "c":
        changed = values.imag != 0
        values = values.real
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind in "fc" and dtype.kind in "fc":
            changed |= np.isinf(result) & np.isfinite(values)
        else:
            changed |= (result.real.astype(values.dtype) != values) | ((result.real < 0) != (values < 0))
    return result, changed if changed.any() else None


def _parse(values: Array, dtype: DType) -> tuple[Array, Flags | None]:
    """Text as numbers of this type, and which of it is no number or does not fit."""
    result = np.zeros(values.shape, dtype)
    changed = np.zeros(values.shape, bool)
    for index, text in np.ndenumerate(as_text(values)):
        try:
            number = np.array(int(text) if text.strip().lstrip("+-").isdigit() else float(text))
            if number.dtype.hasobject:  # An integer too large for any type.
                changed[index] = True
            else:
                result[index], altered = cast(number, dtype)
                changed[index] = altered is not None
        except ValueError:
            changed[index] = True
    return result, changed if changed.any() else None


def holds(dtype: DType, value: Any) -> bool:
    """Whether one value, such as that for padding, can be delivered in this type."""
    if dtype.kind in "SU" or isinstance(value, str):
        return dtype.kind == "U" and isinstance(value, str)
    array = np.array(value)
    return dtype.kind in "biufc" and not array.dtype.hasobject and cast(array, dtype)[1] is None
