"""HDF5's strings as NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.faults import Cause, FaultKind, ReadError


def as_text(values: NDArray[Any]) -> NDArray[np.str_]:
    """Bytes or strings, of any length, as an array of `str`. HDF5 has only ASCII and UTF-8."""
    if values.dtype.kind == "S" and values.size and values.tobytes().isascii():
        return values.astype((str, max(int(np.char.str_len(values).max()), 1)))
    items = values.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise ReadError(
            Cause(FaultKind.VALUE, "it holds references or sequences of varying length, which do not make a tensor")
        )
    try:
        strings = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError as error:
        raise ReadError(
            Cause(FaultKind.VALUE, "its text is not UTF-8", detail=f": {bytes(error.object[:40])!r}")
        ) from None
    return np.array(strings, str).reshape(values.shape)
