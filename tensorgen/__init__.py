"""Feed training loops straight from HDF5 files.

    from tensorgen import TensorGenerator

    model.fit(TensorGenerator("shards/*.h5", num_workers=8), epochs=10)

Importing this package imports no framework. Naming `TensorGenerator` imports Keras, if it is installed.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorgen.errors import ConfigError, DataError, DeviceError, TensorgenError, WorkerError, WorkerTimeout

if TYPE_CHECKING:
    from tensorgen import ops
    from tensorgen.api.batch_transforms import mixup, siamese_pairs
    from tensorgen.api.loader import Loader
    from tensorgen.api.samples import Samples
    from tensorgen.devices.device import Device, get_device
    from tensorgen.fields.field import Field
    from tensorgen.frameworks.keras.generator import TensorGenerator
    from tensorgen.frameworks.keras.prediction import predict
    from tensorgen.samples.layouts import Groups, Patches, Windows
    from tensorgen.service.client import connect

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DataError",
    "Device",
    "DeviceError",
    "Field",
    "Groups",
    "Loader",
    "Patches",
    "Samples",
    "TensorGenerator",
    "TensorgenError",
    "Windows",
    "WorkerError",
    "WorkerTimeout",
    "connect",
    "get_device",
    "mixup",
    "ops",
    "predict",
    "siamese_pairs",
]

# These names are imported on first use: every worker imports this package too, and should not pay for what only the
# trainer's process needs.
_MODULE_OF = {
    "Device": "tensorgen.devices.device",
    "Field": "tensorgen.fields.field",
    "Groups": "tensorgen.samples.layouts",
    "Loader": "tensorgen.api.loader",
    "Patches": "tensorgen.samples.layouts",
    "Samples": "tensorgen.api.samples",
    "TensorGenerator": "tensorgen.frameworks.keras.generator",
    "Windows": "tensorgen.samples.layouts",
    "connect": "tensorgen.service.client",
    "get_device": "tensorgen.devices.device",
    "mixup": "tensorgen.api.batch_transforms",
    "predict": "tensorgen.frameworks.keras.prediction",
    "siamese_pairs": "tensorgen.api.batch_transforms",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "ops":
            return importlib.import_module("tensorgen.ops")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tensorgen' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
