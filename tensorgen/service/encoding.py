"""Types, arrays and small values as JSON and raw bytes. Reading any of them runs nothing."""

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
_KINDS, _USER_DEFINED = "biufcSUVmM", 2
_EXTRA_NUMBERS = re.compile(r"(b?float|u?int)[0-9]\w*")


def encode_value(value: Any) -> Any:
    """Structures, keys, classes and paddings. What JSON has no form for is an object with one key."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [encode_value(each) for each in value]
    if isinstance(value, dict):
        return {"dict": [[encode_value(key), encode_value(each)] for key, each in value.items()]}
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
    """A list comes back as a tuple."""
    if isinstance(value, list):
        return tuple(map(decode_value, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {decode_value(key): decode_value(each) for key, each in value["dict"]}
    return bytes.fromhex(value["bytes"]) if "bytes" in value else float(value["float"])


def encode_type(dtype: DType) -> Any:
    if dtype.subdtype is not None:
        return {"base": encode_type(dtype.base), "shape": dtype.shape}
    if _EXTRA_NUMBERS.fullmatch(dtype.name) and dtype.type.__module__.startswith("ml_dtypes"):
        return {"ml_dtypes": dtype.name}
    if dtype.fields is None:
        if dtype.isbuiltin == _USER_DEFINED or dtype.kind not in _KINDS:
            raise ConfigError(f"An array of {dtype} cannot be served. Give it one of NumPy's own types.")
        return dtype.str
    members = [[name, encode_type(dtype.fields[name][0]), dtype.fields[name][1]] for name in dtype.names or ()]
    return {"members": members, "size": dtype.itemsize}


def decode_type(value: Any) -> DType:
    if isinstance(value, str):
        return np.dtype(value)
    if "ml_dtypes" in value:
        return _extra_type(value["ml_dtypes"])
    if "base" in value:
        return np.dtype((decode_type(value["base"]), tuple(value["shape"])))
    names, types, offsets = zip(*value["members"], strict=True)
    formats = list(map(decode_type, types))
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": value["size"]})


def _extra_type(name: str) -> DType:
    if not _EXTRA_NUMBERS.fullmatch(name):
        raise ValueError("a type that is no number")
    try:
        dtype: DType = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise ConfigError(f"The server's batches hold {name}. Run: pip install ml_dtypes") from None
    return dtype


def encode_array(array: Array) -> tuple[dict[str, Any], Any]:
    """Its description, and its bytes with no copy."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else b""
    return {"dtype": encode_type(array.dtype), "shape": array.shape}, content


def decode_array(description: dict[str, Any], frame: Any) -> Array:
    dtype, shape, content = decode_type(description["dtype"]), tuple(description["shape"]), memoryview(frame)
    # With objects, the sender's bytes would be taken for pointers.
    if dtype.hasobject or dtype.kind not in _KINDS:
        raise ValueError(f"an array of {dtype}")
    if not all(type(size) is int and size >= 0 for size in shape) or math.prod(shape) * dtype.itemsize != len(content):
        raise ValueError("an array whose shape does not fit its frame")
    array: Array = np.ndarray(shape, dtype, content)
    usable = len(content) >= _OWN_FRAME_BYTES and array.flags.aligned and array.flags.writeable
    return array if usable else array.copy()
