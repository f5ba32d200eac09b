"""Living with the shapes and types that TensorFlow fixes from its probes.

Keras freezes every axis on which its two probes agree, and a later batch that differs there ends `fit`. What a
user's function will return cannot be known, so some batches are sampled.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError, DataError
from tensorgen.fields.array_spec import PartialShape, common_shape
from tensorgen.fields.casting import promote
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.util.tree import build, flatten, keyed_leaves, leaves_of

SAMPLED_BATCHES = 8


def sampled_outlines(batches: Iterator[Any], batch_spec: BatchSpec) -> tuple[Any, list[PartialShape]]:
    """The first batch, and the shape of each of its leaves, with None for each axis that is known or seen to vary."""
    first, leaves = next(batches), list[Any]()
    template = flatten(first, leaves)
    shapes: list[list[PartialShape]] = [[leaf.shape] for leaf in leaves]
    for batch in batches:
        for seen, leaf in zip(shapes, leaves_of(template, batch), strict=True):
            seen.append(leaf.shape)
    known = {key: batch_spec.specs[leaf].shape for key, leaf in keyed_leaves(batch_spec.template)}
    for seen, (key, _) in zip(shapes, keyed_leaves(template), strict=True):
        partial_shape = known.get(key) if not batch_spec.transformed or key in batch_spec.padding else None
        if partial_shape is not None and len(partial_shape) == len(seen[0]) - 1:
            seen.append(
                (None, *(None if axis is None else size for axis, size in zip(partial_shape, seen[0][1:], strict=True)))
            )
    return first, [common_shape(seen) or (None,) * len(seen[0]) for seen in shapes]


def contrasting_batch(batches: Iterator[Any], batch_spec: BatchSpec) -> Any:
    """Zeros, whose shapes differ from the first batch's on each axis that varies."""
    first, partial_shapes = sampled_outlines(batches, batch_spec)
    zeros = [
        np.broadcast_to(
            np.zeros((), leaf.dtype),
            [size + (axis is None) for size, axis in zip(leaf.shape, partial_shape, strict=True)],
        )
        for (_, leaf), partial_shape in zip(keyed_leaves(first), partial_shapes, strict=True)
    ]
    return build(flatten(first, []), zeros)


def refuse_text(batch_spec: BatchSpec) -> None:
    """Keras's adapter for a PyDataset knows no array of strings."""
    for name, spec in () if batch_spec.transformed else zip(batch_spec.names, batch_spec.specs, strict=True):
        if spec.dtype is not None and spec.dtype.kind in "SU":
            raise ConfigError(
                f"{name!r} is text, which Keras does not take from a generator. Give its Field classes, or turn it "
                "into numbers in a transform."
            )


def require_types(batch: Any, probe: Any) -> None:
    """Raise where TensorFlow would silently cast a batch to the probe's types, and so change its values."""
    expected: list[Any] = []
    for leaf, wanted in zip(leaves_of(flatten(probe, expected), batch), expected, strict=True):
        if leaf.dtype == wanted.dtype or leaf.dtype.kind in "SU":
            continue
        wider = promote([leaf.dtype, wanted.dtype])
        if wider is None or wider != wanted.dtype:
            raise DataError(
                f"A transform or a read function gave {wanted.dtype} in the first batch and {leaf.dtype} in this one. "
                "TensorFlow would cast it and lose values, so return the same type every time."
            )
