"""Batches as a `tf.data.Dataset`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tensorgen.devices.device import Device, get_device
from tensorgen.errors import ConfigError, DataError, TensorgenError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.casting import is_safe
from tensorgen.frameworks.adapter import leaf_name
from tensorgen.frameworks.keras.calls import fit_arguments, warn_of_shuffled_validation
from tensorgen.frameworks.signature import SAMPLED_BATCHES, leaves_like, sampled_shapes
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import FrameworkQueueCount
from tensorgen.util.arrays import Array, DType
from tensorgen.util.tree import Template, build, flatten, keyed_leaves

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader

_PREFETCHED = 1
# Prefetching holds its buffer, one batch that is being copied and one that is being made.
_MOST_AHEAD = _PREFETCHED + 2


def make_dataset(loader: Loader, device: Any) -> Any:
    """The dataset that `Loader.to_tf` returns. Each iteration over it is the loader's next epoch."""
    loader._batch_source.require_open()
    chosen = get_device("tensorflow", device)
    on_host = chosen == Device("cpu", 0, "tensorflow")
    generator = _TfGenerator(loader, None if on_host else chosen.native)
    # TensorFlow never frees the functions that copy a dataset to a device, so each is made once for a loader.
    for made_for, dataset in loader._tf_datasets:
        if made_for == generator.description:
            return dataset
    batches = tf.data.Dataset.from_generator(generator.epoch, output_signature=generator.signature)
    empty = tf.data.Dataset.from_generator(lambda: (), output_signature=generator.signature)
    # This gives a length without asserting it, which the rest of a resumed epoch would fail.
    dataset = batches.concatenate(empty.repeat()).take(len(loader))
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    policies = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policies.OFF if generator.world_size > 1 else policies.DATA
    dataset = _with_counting_iterators(dataset.with_options(options), generator)
    if not on_host and tf.executing_eagerly():
        loader._tf_datasets.append((generator.description, dataset))
    return dataset


class _TfGenerator:
    """The Python generator behind a dataset, with its signature. TensorFlow calls it from threads of its own."""

    def __init__(self, loader: Loader, device: str | None) -> None:
        batch_spec = loader._batch_source.batch_spec
        self.world_size = batch_spec.world_size
        #: The device that batches are prefetched to, or None if they stay on the host.
        self.device = device
        self.queue_count: FrameworkQueueCount | None = None
        #: The loader's last error, kept so that it can be raised in place of TensorFlow's wrapping of it.
        self.error: TensorgenError | None = None
        self.loader = loader
        self._template, self._shapes, self._types = _leaf_specs(loader)
        self._names = [leaf_name(batch_spec, key) for key, _ in keyed_leaves(self._template)]
        specs = [
            tf.TensorSpec(shape, _tf_type(name, dtype))
            for shape, name, dtype in zip(self._shapes, self._names, self._types, strict=True)
        ]
        self.signature = build(self._template, specs)
        #: All that its dataset depends on, apart from the loader.
        self.description = device, len(loader), self.signature

    def epoch(self) -> Iterator[Any]:
        try:
            iterator = self.loader._begin()
            self.queue_count = self.loader._tracker.count_framework_queue(iterator, _MOST_AHEAD if self.device else 0)
            while True:
                loaded = iterator.fetch(iterator.position)
                arrays = leaves_like(self._template, loaded.batch)
                leaves = zip(arrays, self._names, self._types, self._shapes, strict=True)
                batch = build(
                    self._template, [_converted(leaf, name, dtype, shape) for leaf, name, dtype, shape in leaves]
                )
                iterator.accept(loaded)
                self.queue_count.fetched += 1
                yield batch
                if not iterator.position.batch:
                    return
        except TensorgenError as error:
            self.error = error
            raise


def _leaf_specs(loader: Loader) -> tuple[Template, list[PartialShape], list[DType]]:
    """A batch's structure, and each leaf's shape and type: from the batch spec if it is fixed, or else sampled."""
    batch_spec = loader._batch_source.batch_spec
    if batch_spec.fixed:
        partial_shapes: list[PartialShape] = [(batch_spec.even_size, *(spec.shape or ())) for spec in batch_spec.specs]
        return batch_spec.template, partial_shapes, [np.dtype(spec.dtype) for spec in batch_spec.specs]
    batches = (loader._tracker.peek(Position(0, 0).plus(i, len(loader))).batch for i in range(SAMPLED_BATCHES))
    first, partial_shapes = sampled_shapes(batches, batch_spec)
    leaves: list[Array] = []
    template = flatten(first, leaves)
    return template, [(None, *shape[1:]) if shape else () for shape in partial_shapes], [leaf.dtype for leaf in leaves]


def _tf_type(name: str, dtype: DType) -> Any:
    if dtype.kind not in "biufcSU" or dtype.char in "gG":  # "g" and "G" are long doubles.
        raise ConfigError(f"{name} is {dtype}, which TensorFlow cannot hold. Give its Field a dtype, or a member.")
    return tf.string if dtype.kind in "SU" else tf.as_dtype(dtype)


def _converted(leaf: Array, name: str, dtype: DType, partial_shape: PartialShape) -> Array:
    """A leaf in the type that the signature has for it. Raises `DataError` if it does not fit the signature."""
    if leaf.ndim != len(partial_shape) or any(
        axis not in (None, size) for axis, size in zip(partial_shape, leaf.shape, strict=True)
    ):
        raise DataError(
            f"{name} has shape {leaf.shape}, but the dataset's signature has {partial_shape} from the first "
            f"{SAMPLED_BATCHES} batches. Return one shape every time, or give its Field a shape with None."
        )
    if leaf.dtype.kind in "SU":
        return (np.char.encode(leaf) if leaf.dtype.kind == "U" else leaf).astype(object)
    if leaf.dtype != dtype and not is_safe(leaf.dtype, dtype):
        raise DataError(
            f"{name} was {dtype} in the first batch and is {leaf.dtype} in this one. "
            "TensorFlow would cast it and lose values, so return the same type every time."
        )
    return leaf.astype(dtype, copy=False)


def _with_counting_iterators(dataset: Any, generator: _TfGenerator) -> Any:
    """Have the dataset's own iterators copy to the device, count, and raise the loader's errors as themselves.

    The dataset itself stays on the host, since one that has been through `prefetch_to_device` loses its length and
    cannot be distributed. TensorFlow has no hook for counting. If a later version bypasses this one, `state_dict`
    refuses in mid-epoch.
    """
    base = type(dataset)
    # Both are kept, since each `prefetch_to_device` costs memory for good.
    prefetched: Any = None
    taken: dict[int, Any] = {}

    def iterate(self: Any) -> Any:
        nonlocal prefetched
        fit = fit_arguments()
        if fit.validation_data is self:
            warn_of_shuffled_validation(generator.loader, fit.validation_steps)
        if generator.device is None:
            iterator = base.__iter__(self)
        else:
            to_device = tf.data.experimental.prefetch_to_device(generator.device, _PREFETCHED)
            if tf.executing_eagerly() and prefetched is None:
                prefetched = self.apply(to_device)
            iterator = iter(prefetched if tf.executing_eagerly() else self.apply(to_device))
        if tf.executing_eagerly():
            iterator.__class__ = _counting_class(type(iterator))
            _generator_of_iterator[iterator] = generator
        return iterator

    def take(self: Any, count: Any, name: str | None = None) -> Any:
        if generator.device is None or not tf.executing_eagerly():
            return _with_counting_iterators(base.take(self, count, name), generator)
        if int(count) not in taken:
            taken[int(count)] = _with_counting_iterators(base.take(self, count, name), generator)
        return taken[int(count)]

    dataset.__class__ = type(base.__name__, (base,), {"__iter__": iterate, "take": take})
    return dataset


_generator_of_iterator: weakref.WeakKeyDictionary[Any, _TfGenerator] = weakref.WeakKeyDictionary()
_counting_classes: dict[type, type] = {}


def _counting_class(base: Any) -> type:
    """A subclass of one of TensorFlow's iterators, which counts the batches received and unwraps errors."""

    def next_internal(self: Any) -> Any:
        generator = _generator_of_iterator[self]
        try:
            batch = base._next_internal(self)
        except tf.errors.OpError as wrapped:
            if isinstance(wrapped, tf.errors.OutOfRangeError):  # The end of the epoch.
                raise wrapped from None
            error, generator.error = generator.error, None
            raise (error or wrapped) from None
        if generator.queue_count is not None and tf.executing_eagerly():
            generator.queue_count.received += 1
        return batch

    return _counting_classes.setdefault(base, type(base.__name__, (base,), {"_next_internal": next_internal}))
