"""Looking up the names of categories by their codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorgen.conventions.missing_marker import MISSING_CURE
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.util.arrays import Array, DType

#: The name of each code. A name is text or, in anndata and pandas, may be a number.
CodeNames = dict[int, Any]

#: The code of a row that has no category, where it is not itself a category's.
NO_CATEGORY = -1


class CategoryTable:
    """The names of one shard's codes, as values of one type."""

    def __init__(self, names: CodeNames, dtype: DType) -> None:
        codes = sorted(names)
        self._codes = np.array(codes, np.int64 if max(codes, default=0) < 2**63 else np.uint64)
        self._names = np.array([names[code] for code in codes], dtype)

    def names_of(self, stored: Array) -> Array:
        """The name of each of these codes. Raises `ReadError` if one has none."""
        places = self._codes.searchsorted(stored)
        is_known = places < len(self._codes)
        is_known[is_known] = self._codes[places[is_known]] == stored[is_known]
        if not is_known.all():
            raise ReadError(_unknown_code(stored[~is_known].item(0)))
        names: Array = self._names[places]
        return names


def _unknown_code(code: int) -> Cause:
    if code == NO_CATEGORY:
        return Cause(FaultKind.NO_VALUE, "it has no category", MISSING_CURE)
    return Cause(FaultKind.VALUE, f"it holds the code {code}, which is none of its categories'")
