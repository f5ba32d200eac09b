"""The loops that copy and convert bytes: compiled where the install had a compiler, and otherwise in NumPy.

`twins.py` documents them. `TENSORGEN_KERNELS=numpy` chooses the NumPy twins even where there are compiled ones.
"""

from __future__ import annotations

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.kernels import twins

#: The pairs of a type that `standardize` takes and the type that it computes in.
STANDARDIZED_TYPES = {
    (np.dtype(stored), np.dtype(computed))
    for computed, stored_types in (("f4", ("u1", "i1", "u2", "i2", "f4")), ("f8", ("i4", "f8")))
    for stored in stored_types
}
#: The types of value that the compiled `densify` takes. Its twin takes any.
DENSIFIED_TYPES = {np.dtype(code) for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")}


def _chosen_module() -> ModuleType:
    wanted = os.environ.get("TENSORGEN_KERNELS", "").strip().lower()
    if wanted not in ("", "numpy", "compiled"):
        raise ConfigError(f"TENSORGEN_KERNELS must be 'numpy' or 'compiled', not {wanted!r}.")
    try:
        return twins if wanted == "numpy" else importlib.import_module("tensorgen.kernels._compiled")
    except ImportError as error:
        if wanted:
            raise ConfigError(f"TENSORGEN_KERNELS is 'compiled', but none were built at install: {error}.") from None
        return twins


if TYPE_CHECKING:
    from tensorgen.kernels import twins as _module
else:
    _module = _chosen_module()

#: Which kernels run: "compiled" or "numpy".
KIND = "numpy" if _module is twins else "compiled"

gather = _module.gather
scatter = _module.scatter
unshuffle = _module.unshuffle
fletcher32 = _module.fletcher32
pick_members = _module.pick_members
densify = _module.densify
crop_flip = _module.crop_flip
standardize = _module.standardize
seed_words = _module.seed_words
twister_states = _module.twister_states
heap_objects = _module.heap_objects
