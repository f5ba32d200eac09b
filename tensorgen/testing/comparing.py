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

_TORCH_FLOATS_IN_NUMPY = ("torch.float16", "torch.float32", "torch.float64")


def to_numpy(batch: Any) -> Any:
    """Copy a tensor of any framework on any device, or a structure of them, into NumPy arrays.

    Types stay as they are, except that floats which NumPy lacks, such as bfloat16, widen to float32.
    """
    return build(flatten(batch, []), [_to_array(leaf) for _, leaf in keyed_leaves(batch)])


def assert_batches_equal(
    actual: Any, expected: Any, *, rtol: float = 0, atol: float = 0, check_dtype: bool = False
) -> None:
    """Raise AssertionError unless both have one structure, equal shapes and equal values. NaNs are equal.

    A list counts as a tuple, so pass arrays and not lists of numbers. Neither side is rounded to the other's type.
    A failure names the first value that differs.
    """
    __tracebackhide__ = True
    actual_leaves = dict(keyed_leaves(to_numpy(actual)))
    expected_leaves = dict(keyed_leaves(to_numpy(expected)))
    if actual_leaves.keys() != expected_leaves.keys():
        raise AssertionError(
            f"The batch has {', '.join(map(leaf_path_text, actual_leaves))}, "
            f"but should have {', '.join(map(leaf_path_text, expected_leaves))}."
        )
    if _structure(actual) != _structure(expected):
        raise AssertionError(f"The batch is made as {_structure(actual)}, but should be as {_structure(expected)}.")
    widened_on_one_side = _widened_leaves(actual) ^ _widened_leaves(expected)
    if check_dtype and widened_on_one_side:
        path = leaf_path_text(widened_on_one_side.pop())
        raise AssertionError(f"{path} is in a float that NumPy lacks on one side only.")
    for key, wanted in expected_leaves.items():
        got = actual_leaves[key]
        if got.shape != wanted.shape:
            raise AssertionError(f"{leaf_path_text(key)} has shape {got.shape}, but should have {wanted.shape}.")
        both_are_text = {got.dtype.kind, wanted.dtype.kind} <= set("SU")
        if check_dtype and got.dtype != wanted.dtype and not both_are_text:
            raise AssertionError(f"{leaf_path_text(key)} is {got.dtype}, but should be {wanted.dtype}.")
        wrong = _differences(got, wanted, rtol, atol)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            raise AssertionError(
                f"{leaf_path_text(key)} differs in {int(wrong.sum()):,} of {wrong.size:,} values. "
                f"At {at} it is {got[at].item()!r} ({got.dtype}), but should be {wanted[at].item()!r} ({wanted.dtype})."
            )


def _structure(value: Any) -> Any:
    """Return a batch's nesting of dicts and tuples, with the word "array" in place of each leaf."""
    if isinstance(value, Mapping):
        return {key: _structure(item) for key, item in value.items()}
    return tuple(map(_structure, value)) if isinstance(value, tuple | list) else "array"


def _widened_leaves(batch: Any) -> set[Any]:
    """Return the keys of the leaves whose type is a float that NumPy lacks, which `to_numpy` widens."""
    return {
        key for key, leaf in keyed_leaves(batch) if re.search("bfloat|float[468]_", str(getattr(leaf, "dtype", "")))
    }


def _to_array(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):  # PyTorch
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if tensor.is_floating_point() and str(tensor.dtype) not in _TORCH_FLOATS_IN_NUMPY:
            tensor = tensor.float()
    elif type(tensor).__name__ == "PerReplica":  # A batch that tf.distribute has divided
        return np.concatenate([_to_array(replica) for replica in tensor.values])
    values: Array = np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    if values.dtype.hasobject and all(isinstance(item, str | bytes) for item in values.flat):
        return as_text(values)
    return values.astype(np.float32) if values.dtype.type.__module__.startswith("ml_dtypes") else values


def _differences(first: Array, second: Array, rtol: float, atol: float) -> Array:
    """Return a mask of the elements in which two arrays of one shape differ. Bytes equal the text that they encode."""
    if not {first.dtype.kind, second.dtype.kind} <= set("biufc"):
        first, second = (
            as_text(array) if array.dtype.kind == "S" and first.dtype.kind != second.dtype.kind else array
            for array in (first, second)
        )
        return np.asarray(first.astype(object) != second.astype(object))
    common = promote([first.dtype, second.dtype])
    # Where no type holds both, Python compares its integers with floats exactly.
    ours, theirs = (array.astype(object if common is None else common) for array in (first, second))
    same = np.asarray(ours == theirs, bool) | (np.isnan(first) & np.isnan(second))
    if rtol or atol:
        wide = np.result_type(first, second, np.float64)
        same |= np.isclose(first.astype(wide), second.astype(wide), rtol, atol)
    return np.asarray(~same)
