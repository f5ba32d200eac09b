"""The encoding of types, arrays and small values as JSON and raw bytes. Decoding never runs the sender's code."""

from __future__ import annotations

import importlib
import math
import re
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.util.arrays import Array, DType

# A smaller frame may be a slice of one of ZeroMQ's buffers, which it would keep alive.
_OWN_FRAME_BYTES = 1 << 14
_SERVED_KINDS = "biufcSUVmM"
# The value of `dtype.isbuiltin` for a type that another library has added to NumPy.
_USER_DEFINED = 2
_ML_DTYPES_NAME = re.compile(r"(b?float|u?int)[0-9]\w*")


def encode_value(value: Any) -> Any:
    """A batch's structure, a key, a class or a padding as JSON.

    A value that JSON cannot express becomes an object with one key, which names its type.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [encode_value(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
    if isinstance(value, range):
        return [*value]
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(f"{value!r:.100} cannot be served. A key in a batch must be text, a number or a tuple of those.")


def decode_value(value: Any) -> Any:
    """The inverse of `encode_value`. A list comes back as a tuple."""
    if isinstance(value, list):
        return tuple(map(decode_value, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {decode_value(key): decode_value(item) for key, item in value["dict"]}
    return bytes.fromhex(value["bytes"]) if "bytes" in value else float(value["float"])


def encode_type(dtype: DType) -> Any:
    """A dtype as JSON. Raises `ConfigError` for one that a client could not rebuild."""
    if dtype.subdtype is not None:
        return {"base": encode_type(dtype.base), "shape": dtype.shape}
    if _ML_DTYPES_NAME.fullmatch(dtype.name) and dtype.type.__module__.startswith("ml_dtypes"):
        return {"ml_dtypes": dtype.name}
    if dtype.fields is None:
        if dtype.isbuiltin == _USER_DEFINED or dtype.kind not in _SERVED_KINDS:
            raise ConfigError(f"An array of {dtype} cannot be served. Give it one of NumPy's own types.")
        return dtype.str
    assert dtype.names is not None
    members = []
    for name in dtype.names:
        member_type, offset, *_ = dtype.fields[name]
        members.append([name, encode_type(member_type), offset])
    return {"members": members, "size": dtype.itemsize}


def decode_type(value: Any) -> DType:
    if isinstance(value, str):
        return np.dtype(value)
    if "ml_dtypes" in value:
        return _ml_dtype(value["ml_dtypes"])
    if "base" in value:
        return np.dtype((decode_type(value["base"]), tuple(value["shape"])))
    names, types, offsets = zip(*value["members"], strict=True)
    formats = list(map(decode_type, types))
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": value["size"]})


def _ml_dtype(name: str) -> DType:
    """A number type of the `ml_dtypes` package, such as bfloat16. The name comes from the server, so it is checked."""
    if not _ML_DTYPES_NAME.fullmatch(name):
        raise ValueError("a type that is no number")
    try:
        dtype: DType = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise ConfigError(f"The server's batches hold {name}. Run: pip install ml_dtypes") from None
    return dtype


def encode_array(array: Array) -> tuple[dict[str, Any], Any]:
    """An array's dtype and shape as JSON, and its bytes with no copy."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else b""
    return {"dtype": encode_type(array.dtype), "shape": array.shape}, content


def decode_array(description: dict[str, Any], frame: Any) -> Array:
    """The array in a frame, checked against its description. It is a view of the frame where that is safe."""
    dtype = decode_type(description["dtype"])
    shape = tuple(description["shape"])
    content = memoryview(frame)
    # With objects, the sender's bytes would be taken for pointers.
    if dtype.hasobject or dtype.kind not in _SERVED_KINDS:
        raise ValueError(f"an array of {dtype}")
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError("an array whose shape does not fit its frame")
    array: Array = np.ndarray(shape, dtype, content)
    usable = len(content) >= _OWN_FRAME_BYTES and array.flags.aligned and array.flags.writeable
    return array if usable else array.copy()
