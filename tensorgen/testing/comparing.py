"""Comparing batches of any framework, on the CPU and with nothing rounded. No framework is imported."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgen.fields.casting import promote
from tensorgen.util.arrays import Array
from tensorgen.util.string_arrays import as_text
from tensorgen.util.tree import build, flatten, keyed_leaves, leaf_path_text


def to_numpy(batch: Any) -> Any:
    """A tensor of any framework on any device, or a structure of them, as NumPy arrays of their own.

    Types stay as they are, except that floats which NumPy lacks, such as bfloat16, widen to float32.
    """
    return build(flatten(batch, []), [_array(leaf) for _, leaf in keyed_leaves(batch)])


def assert_batches_equal(
    actual: Any, expected: Any, *, rtol: float = 0, atol: float = 0, check_dtype: bool = False
) -> None:
    """Raise AssertionError unless both have one structure, equal shapes and equal values. NaNs are equal.

    A list counts as a tuple, so pass arrays and not lists of numbers. Neither side is rounded to the other's type.
    """
    __tracebackhide__ = True
    found, wanted = (dict(keyed_leaves(to_numpy(each))) for each in (actual, expected))
    if found.keys() != wanted.keys():
        raise AssertionError(
            f"The batch has {', '.join(map(leaf_path_text, found))}, "
            f"but should have {', '.join(map(leaf_path_text, wanted))}."
        )
    if _outline(actual) != _outline(expected):
        raise AssertionError(f"The batch is made as {_outline(actual)}, but should be as {_outline(expected)}.")
    narrow = [{key for key, leaf in keyed_leaves(each) if _is_widened(leaf)} for each in (actual, expected)]
    if check_dtype and (keys := narrow[0] ^ narrow[1]):
        raise AssertionError(f"{leaf_path_text(keys.pop())} is in a float that NumPy lacks on one side only.")
    for key, other in wanted.items():
        ours = found[key]
        if ours.shape != other.shape:
            raise AssertionError(f"{leaf_path_text(key)} has shape {ours.shape}, but should have {other.shape}.")
        if check_dtype and ours.dtype != other.dtype and not {ours.dtype.kind, other.dtype.kind} <= set("SU"):
            raise AssertionError(f"{leaf_path_text(key)} is {ours.dtype}, but should be {other.dtype}.")
        if (wrong := _differences(ours, other, rtol, atol)).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise AssertionError(
                f"{leaf_path_text(key)} differs in {int(wrong.sum()):,} of {wrong.size:,} values. "
                f"At {at} it is {ours[at].item()!r} ({ours.dtype}), but should be {other[at].item()!r} ({other.dtype})."
            )


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _outline(member) for key, member in value.items()}
    return tuple(map(_outline, value)) if isinstance(value, tuple | list) else "array"


def _is_widened(tensor: Any) -> bool:
    return re.search("bfloat|float[468]_", str(getattr(tensor, "dtype", ""))) is not None


def _array(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):  # PyTorch
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        odd = tensor.is_floating_point() and str(tensor.dtype) not in (
            "torch.float16",
            "torch.float32",
            "torch.float64",
        )
        tensor = tensor.float() if odd else tensor
    elif type(tensor).__name__ == "PerReplica":  # A batch that tf.distribute has divided
        return np.concatenate([_array(part) for part in tensor.values])
    values: Array = np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    if values.dtype.hasobject and all(isinstance(each, str | bytes) for each in values.flat):
        return as_text(values)
    return values.astype(np.float32) if values.dtype.type.__module__.startswith("ml_dtypes") else values


def _differences(first: Array, second: Array, rtol: float, atol: float) -> Array:
    if not {first.dtype.kind, second.dtype.kind} <= set("biufc"):
        first, second = (
            as_text(each) if each.dtype.kind == "S" and first.dtype.kind != second.dtype.kind else each
            for each in (first, second)
        )
        return np.asarray(first.astype(object) != second.astype(object))
    common = promote([first.dtype, second.dtype])
    # Where no type holds both, Python compares its integers with floats exactly.
    ours, theirs = (each.astype(object if common is None else common) for each in (first, second))
    same = np.asarray(ours == theirs, bool) | (np.isnan(first) & np.isnan(second))
    if rtol or atol:
        wide = np.result_type(first, second, np.float64)
        same |= np.isclose(first.astype(wide), second.astype(wide), rtol, atol)
    return np.asarray(~same)
