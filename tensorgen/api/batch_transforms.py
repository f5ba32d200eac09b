"""Batch transforms that are ready to use."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.settings import Transform
from tensorgen.util.tree import flatten, mapped


def mixup(alpha: float = 0.2) -> Transform:
    """Blend each sample with another of its batch, by a weight drawn from Beta(alpha, alpha).

    Outputs must be floats, such as one-hot labels. Integer inputs become floats, and masks are joined by `or`.
    It is an augmentation, so `predict`, `arrays` and the validation and test of `train_valid_test` leave it out.

    >>> x, y = Loader("shards/*.h5", "x", Field("y", classes=2), batch_transform=mixup(0.4)).batch(0)
    >>> bool(np.allclose(y.sum(axis=1), 1))
    True
    """
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise ConfigError(f"alpha must be a number above 0, not {alpha!r}. Pass batch_transform=mixup(0.2).")
    return _Mixup(float(alpha))


def siamese_pairs() -> Transform:
    """Pair each sample with another of its batch: half of the time, where there is one, with the same outputs.

    A pair's target is 0 if all its outputs are equal, and 1 if not. Inputs become `(left, right)` or, from a
    dict, keys that end in `_left` and `_right`. A dict of outputs becomes `{"output_siamese": target}`.

    >>> (left, right), differ = Loader("shards/*.h5", batch_transform=siamese_pairs()).batch(0)
    >>> left.shape, right.shape, differ.shape
    ((6, 3), (6, 3), (6, 1))
    """
    return _make_pairs


@dataclass(frozen=True)
class _Mixup:
    """The batch transform that `mixup` returns."""

    alpha: float
    #: Marks it as an augmentation, which runs only in training. `is_augmentation` looks for this.
    augments = True

    def __call__(self, batch: Any, rng: np.random.Generator) -> Any:
        count = len(_leaves(batch)[0])
        cycle = rng.permutation(count)
        partners = np.empty(count, np.int64)
        partners[cycle] = np.roll(cycle, 1)
        # Each keeps the larger share of itself, so that its id still says what it mostly is.
        weights = 0.5 + np.abs(rng.beta(self.alpha, self.alpha, count) - 0.5)

        def mixed(leaf: Any) -> Any:
            if leaf.dtype.kind == "b":
                return leaf | leaf[partners]
            if leaf.dtype.kind not in "iufc":
                return leaf
            dtype = leaf.dtype if leaf.dtype.kind in "fc" else np.result_type(leaf.dtype, np.float32)
            own_share = weights.reshape(-1, *[1] * (leaf.ndim - 1))
            return leaf * own_share.astype(dtype) + leaf[partners] * (1 - own_share).astype(dtype)

        outputs = batch[1:2]  # Empty if the batch has none.
        for label in _leaves(outputs):
            if label.dtype.kind not in "fc":
                raise ConfigError(
                    f"mixup cannot blend outputs of {label.dtype}. Make classes one-hot with Field(..., classes=n), "
                    "or quantities floats with Field(..., dtype='float32')."
                )
        return mapped(mixed, batch)


def _make_pairs(batch: Any, rng: np.random.Generator) -> Any:
    """The batch transform that `siamese_pairs` returns."""
    if len(batch) < 2:
        raise ConfigError("siamese_pairs needs outputs, by which two samples are alike or not.")
    inputs, outputs, *weights = batch
    labels = [
        np.unique(leaf.reshape(len(leaf), -1), axis=0, return_inverse=True)[1].ravel() for leaf in _leaves(outputs)
    ]
    classes = np.unique(labels, axis=1, return_inverse=True)[1].ravel()
    same = classes[:, np.newaxis] == classes
    # The wanted kind of partner comes first, then any other, and the sample itself last.
    tie_breaks = rng.random(same.shape)
    wants_same = rng.random((len(classes), 1)) < 0.5
    scores = tie_breaks + (same == wants_same) - 2 * np.eye(len(classes))
    partners = scores.argmax(axis=1)
    target = (classes != classes[partners]).astype(np.float32)[:, np.newaxis]
    right = mapped(lambda leaf: leaf[partners], inputs)
    pair: Any = inputs, right
    if isinstance(inputs, Mapping):
        pair = {f"{key}_{name}": side[key] for key in inputs for name, side in (("left", inputs), ("right", right))}
    pair_weights = [math.prod((leaf + leaf[partners]) / 2 for leaf in _leaves(weights))] if weights else []
    return pair, {"output_siamese": target} if isinstance(outputs, Mapping) else target, *pair_weights


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(value, leaves)
    return leaves
