"""Stacking the members of records side by side in one pass, where they all have one type."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen import kernels
from tensorgen.util.arrays import Array


def stacked_members(records: Array, members: Sequence[str | None], out: Array | None) -> Array | None:
    """These members along a new last axis, in `out` if that suits them. None unless they are numbers of one type."""
    layout = records.dtype.fields
    if layout is None or None in members:
        return None
    types, offsets = zip(*(layout[str(member)][:2] for member in members), strict=True)
    dtype, shape = types[0], (*records.shape, len(members))
    if len(set(types)) > 1 or dtype.kind not in "biufc":
        return None
    if out is None or (out.shape, out.dtype) != (shape, dtype):
        out = np.empty(shape, dtype)
    kernels.pick_members(
        np.ascontiguousarray(records).reshape(-1, 1).view(np.uint8),
        np.array(offsets, np.int64),
        out.reshape(-1, len(members), 1).view(np.uint8),
    )
    return out
