"""Feed training loops straight from HDF5 files.

    from tensorgen import TensorGenerator

    model.fit(TensorGenerator("shards/*.h5", num_workers=8), epochs=10)

Importing this package imports no framework. Naming `TensorGenerator` imports Keras, if it is installed.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorgen.errors import ConfigError, DataError, TensorgenError, WorkerError, WorkerTimeout

if TYPE_CHECKING:
    from tensorgen.frameworks.keras.generator import TensorGenerator
    from tensorgen.frameworks.keras.prediction import predict
    from tensorgen.loader import Loader

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DataError",
    "Loader",
    "TensorGenerator",
    "TensorgenError",
    "WorkerError",
    "WorkerTimeout",
    "predict",
]

# Every worker imports this package too, and should not pay for what only the parent uses.
_HOMES = {
    "Loader": "tensorgen.loader",
    "TensorGenerator": "tensorgen.frameworks.keras.generator",
    "predict": "tensorgen.frameworks.keras.prediction",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorgen' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
