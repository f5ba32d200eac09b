"""Batches as JAX's arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tensorgen.devices.device import get_device
from tensorgen.errors import ConfigError, DataError
from tensorgen.fields.casting import cast
from tensorgen.frameworks.adapter import Adapter, known_types, leaf_name, map_leaves
from tensorgen.util.arrays import Array, DType
from tensorgen.util.tree import LeafPath

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader

_X64_ADVICE = "Set JAX_ENABLE_X64=1, or jax.config.update('jax_enable_x64', True)"


class JaxBatches(Adapter):
    """A loader's batches as JAX arrays, which `Loader.to_jax` returns.

    `device` is a `Device`, or the sharding that was given.
    """

    def __init__(self, loader: Loader, device: Any) -> None:
        super().__init__(loader)
        sharded = isinstance(device, jax.sharding.Sharding)
        self.device = device if sharded else get_device("jax", device)
        self._sharding = device if sharded else jax.sharding.SingleDeviceSharding(self.device.native)
        batch_spec = loader._batch_source.batch_spec
        self._name_of = cache(partial(leaf_name, batch_spec))
        for name, dtype in known_types(batch_spec):
            _jax_type(name, dtype)
        if sharded and batch_spec.fixed and device.is_fully_addressable:
            for count in batch_spec.first_and_last_size:
                for name, spec in zip(batch_spec.names, batch_spec.specs, strict=True):
                    self._require_divisible(repr(name), (count, *(spec.whole_shape or ())))

    def _start_copy(self, batch: Any) -> Callable[[], Any]:
        copies = map_leaves(self._put, batch)
        return lambda: jax.block_until_ready(copies)

    def _put(self, key: LeafPath, leaf: Array) -> Any:
        """Start copying one leaf to the device, or raise if JAX's type for it would change a value."""
        name = self._name_of(key)
        values, changed = cast(leaf, _jax_type(name, leaf.dtype))
        if changed is not None:
            raise DataError(f"{name} holds {leaf[changed][0]}, and JAX has only {values.dtype} for it. {_X64_ADVICE}.")
        if not self._sharding.is_fully_addressable:  # Each process gives its own rank's batch.
            return jax.make_array_from_process_local_data(self._sharding, values)
        self._require_divisible(name, values.shape)
        return jax.device_put(values, self._sharding)

    def _require_divisible(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise unless the sharding can divide an array of this shape among its devices."""
        try:
            self._sharding.shard_shape(shape)
        except (ValueError, IndexError, AssertionError):
            raise ConfigError(
                f"A batch of {name} has shape {shape}, which {getattr(self._sharding, 'spec', 'the sharding')} does "
                "not divide. Choose a batch_size that the devices divide, with drop_last=True, and on_error='replace' "
                "in place of 'skip'."
            ) from None


def _jax_type(name: str, dtype: DType) -> DType:
    """The type in which JAX will hold a leaf, or a `ConfigError` if it has none or would round.

    Integers may narrow, since each value is checked.
    """
    if dtype.kind not in "biufc" or dtype.char in "gG":  # "g" and "G" are long doubles.
        raise ConfigError(f"{name} is {dtype}, which JAX cannot hold. Give its Field classes, a dtype or a member.")
    canonical: DType = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if canonical != dtype and dtype.kind in "fc":
        raise ConfigError(
            f"{name} is {dtype}, which JAX without x64 would round. {_X64_ADVICE}, "
            f"or give its Field dtype={canonical.name!r}."
        )
    return canonical
