"""The shapes and types that TensorFlow fixes from the first batches that it probes.

Keras freezes every axis on which its two probes agree, and a later batch that differs there ends `fit`. What a user's
function will return cannot be known, so some batches are sampled.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError, DataError
from tensorgen.fields.array_spec import PartialShape, common_shape
from tensorgen.fields.casting import promote
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.util.tree import Template, build, flatten, keyed_leaves, leaf_path_text, leaves_of

SAMPLED_BATCHES = 8


def leaves_like(template: Template, batch: Any) -> list[Any]:
    """A batch's leaves, in the order of the first batch's `template`. Raises if it has others."""
    if odd := {key for key, _ in keyed_leaves(batch)} ^ {key for key, _ in keyed_leaves(template)}:
        raise DataError(
            f"Some batches have {min(map(leaf_path_text, odd))} and others do not, but TensorFlow needs one structure "
            "for all. Have your functions return the same keys every time, and join any list of arrays into one."
        )
    return leaves_of(template, batch)


def as_keras_parts(batch: Any) -> tuple[Any, ...]:
    """A batch as the inputs, targets and weights that Keras takes it for. One that is no tuple is all inputs."""
    if isinstance(batch, tuple) and not 1 <= len(batch) <= 3:
        raise ConfigError(
            f"Keras takes a batch as (x,), (x, y) or (x, y, w), but collate_fn returns {len(batch)} parts. "
            "Return the inputs together, as a dict or a tuple."
        )
    return batch if isinstance(batch, tuple) else (batch,)


def sampled_shapes(batches: Iterator[Any], batch_spec: BatchSpec) -> tuple[Any, list[PartialShape]]:
    """The first batch, and the shape of each of its leaves, with None for each axis that is known or seen to vary."""
    first = next(batches)
    leaves: list[Any] = []
    template = flatten(first, leaves)
    shapes_by_leaf: list[list[PartialShape]] = [[leaf.shape] for leaf in leaves]
    for batch in batches:
        for shapes, leaf in zip(shapes_by_leaf, leaves_like(template, batch), strict=True):
            shapes.append(leaf.shape)
    declared_shapes = {key: batch_spec.specs[leaf].shape for key, leaf in keyed_leaves(batch_spec.template)}
    for shapes, (key, _) in zip(shapes_by_leaf, keyed_leaves(template), strict=True):
        if batch_spec.transformed and key not in batch_spec.padding:
            continue
        # The field may declare that an axis varies, although it does not in the sampled batches.
        declared = declared_shapes.get(key)
        first_shape = shapes[0]
        if declared is not None and len(declared) == len(first_shape) - 1:
            sizes = (None if axis is None else size for axis, size in zip(declared, first_shape[1:], strict=True))
            shapes.append((None, *sizes))
    return first, [common_shape(shapes) or (None,) * len(shapes[0]) for shapes in shapes_by_leaf]


def contrasting_batch(batches: Iterator[Any], batch_spec: BatchSpec) -> Any:
    """A batch of zeros whose shapes differ from the first batch's on each axis that varies.

    Given to Keras as its second probe, it keeps those axes from being frozen.
    """
    first, partial_shapes = sampled_shapes(batches, batch_spec)
    zeros = []
    for (_, leaf), partial_shape in zip(keyed_leaves(first), partial_shapes, strict=True):
        shape = [size + 1 if axis is None else size for size, axis in zip(leaf.shape, partial_shape, strict=True)]
        zeros.append(np.broadcast_to(np.zeros((), leaf.dtype), shape))
    return build(flatten(first, []), zeros)


def refuse_text(batch_spec: BatchSpec) -> None:
    """Raise if batches are sure to hold text, since Keras's adapter for a PyDataset knows no array of strings."""
    if batch_spec.transformed:
        return
    for name, spec in zip(batch_spec.names, batch_spec.specs, strict=True):
        if spec.dtype is not None and spec.dtype.kind in "SU":
            raise ConfigError(
                f"{name!r} is text, which Keras does not take from a generator. Give its Field classes, or turn it "
                "into numbers in a transform."
            )


def require_types(batch: Any, probe: Any) -> None:
    """Raise where TensorFlow would silently cast a batch to the probe's types, and so change its values."""
    expected: list[Any] = []
    template = flatten(probe, expected)
    for leaf, wanted in zip(leaves_like(template, batch), expected, strict=True):
        if leaf.dtype == wanted.dtype or leaf.dtype.kind in "SU":
            continue
        wider = promote([leaf.dtype, wanted.dtype])
        if wider is None or wider != wanted.dtype:
            raise DataError(
                f"A transform or a read function gave {wanted.dtype} in the first batch and {leaf.dtype} in this one. "
                "TensorFlow would cast it and lose values, so return the same type every time."
            )
