"""Predictions that can be matched to their samples."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from tensorgen.api.loader import Loader
from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Fault,
)
from tensorgen.fields.shapes import spread
from tensorgen.pipeline.full_pass import EvaluationPass
from tensorgen.pipeline.joining import concatenate, copied
from tensorgen.plan.tasks import Mode
from tensorgen.settings import flag
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaves_of

logger = logging.getLogger("tensorgen")


class Predictions(tuple[Any, ...]):
    """`(ids, predictions)`, or `(ids, predictions, targets)`. `failed` says why any other sample is not among them."""

    failed: list[Fault]


def predict(model: Any, generator: Loader, *, targets: bool = False) -> Predictions:
    """The ids of all samples in file order, a Keras model's prediction for each, and on request their targets.

    >>> ids, predictions = predict(model, TensorGenerator("shards/*.h5"))
    >>> ids[:2], predictions.shape
    (['a:0', 'a:1'], (6, 1))

    Shuffling, `drop_last`, ranks and augmentations do not apply, and the generator's position stays as it is.
    A sample with no label is still predicted, and its row of the targets, which are masked arrays, is masked.
    One whose inputs fail is never replaced: unless `on_error` is "raise", it is listed in the result's `failed`.
    `transform` and `batch_transform` do run, since the model needs their shapes and scales.
    """
    if not isinstance(generator, Loader) or not hasattr(model, "predict_on_batch"):
        raise ConfigError(
            "predict takes a Keras model and a TensorGenerator or Loader, "
            f"not {type(model).__name__} and {type(generator).__name__}."
        )
    full_pass = EvaluationPass(generator._batch_source, Mode.PREDICT, "Predicting")
    results, labels = [], []
    for loaded in full_pass:
        if flag("targets", targets) and len(loaded.batch) < 2:
            raise ConfigError("targets=True needs a generator with outputs.")
        results.append(model.predict_on_batch(loaded.batch[0]))
        if targets:
            labels.append(copied(loaded.batch[1]))
    parts = [full_pass.ids, _joined(results, len(full_pass.ids))]
    if targets:
        parts.append(_masked(labels, full_pass, generator._batch_source.batch_spec.padding))
    result = Predictions(parts)
    result.failed = full_pass.failed
    return result


def _joined(results: list[Any], count: int) -> Any:
    template = flatten(results[0], [])
    outputs = []
    for parts in zip(*(leaves_of(template, result) for result in results), strict=True):
        _require_rows(sum(map(len, parts)), count)
        ragged = len({part.shape[1:] for part in parts}) > 1
        outputs.append([row for part in parts for row in part] if ragged else np.concatenate(parts))
    joined = build(template, outputs)
    return list(joined) if isinstance(results[0], list) else joined


def _masked(labels: list[Any], full_pass: EvaluationPass, padding: dict[LeafPath, Any]) -> Any:
    template, keys = flatten(labels[0], []), [(1, *key) for key, _ in keyed_leaves(labels[0])]
    lacking = {key: faults for key, faults in full_pass.unlabelled.items() if key[0] == 1}
    anywhere = [fault for faults in lacking.values() for fault in faults]
    if anywhere:
        logger.warning("%d targets are missing, and so are masked. The first: %s", len(anywhere), anywhere[0])
    arrays = []
    for key, parts in zip(keys, zip(*(leaves_of(template, each) for each in labels), strict=True), strict=True):
        _require_rows(sum(map(len, parts)), len(full_pass.ids))
        # Where a transform has rearranged the outputs, any of them may rest on the one that is missing.
        names = {fault.sample for fault in (lacking.get(key, []) if lacking.keys() <= set(keys) else anywhere)}
        hidden = np.array([name in names for name in full_pass.ids])
        # A batch with no label at all had no shape or type to go by.
        blind = [bool(flags.all()) for flags in np.split(hidden, np.cumsum(list(map(len, parts)))[:-1])]
        like = parts[0 if all(blind) else blind.index(False)]
        filled = [
            np.zeros((len(p), *like.shape[1:]), like.dtype)
            if b and (p.shape[1:], p.dtype) != (like.shape[1:], like.dtype)
            else p
            for p, b in zip(parts, blind, strict=True)
        ]
        joined = concatenate(filled, {(): padding[key]} if key in padding else {})
        arrays.append(np.ma.MaskedArray(joined, spread(hidden, joined).copy()))
    return build(template, arrays)


def _require_rows(rows: int, count: int) -> None:
    if rows != count:
        raise ConfigError(
            f"There are {rows:,} predictions for {count:,} samples, so they cannot be matched to ids. "
            "batch_transform and the model must keep one row for each sample."
        )
