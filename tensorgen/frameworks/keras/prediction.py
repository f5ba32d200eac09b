"""Predictions that can be matched to their samples."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgen.api.loader import Loader
from tensorgen.errors import ConfigError
from tensorgen.faults import Fault
from tensorgen.fields.shapes import spread
from tensorgen.frameworks.keras.replicas import predict_batch
from tensorgen.frameworks.signature import as_keras_parts
from tensorgen.pipeline.full_pass import EvaluationPass
from tensorgen.pipeline.joining import concatenate, copied
from tensorgen.plan.tasks import Mode
from tensorgen.settings import flag
from tensorgen.util.arrays import Array
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaves_of

logger = logging.getLogger("tensorgen")

# Where a batch has its inputs and its targets.
_INPUTS, _TARGETS = 0, 1


class Predictions(tuple[Any, ...]):
    """The result of `predict`: `(ids, predictions)`, or `(ids, predictions, targets)`.

    `failed` says why any other sample is not among them.
    """

    failed: list[Fault]


def predict(model: Any, generator: Loader, *, targets: bool = False) -> Predictions:
    """The ids of all samples in their own order, a Keras model's prediction for each, and on request their targets.

    >>> ids, predictions = predict(model, TensorGenerator("shards/*.h5"))
    >>> ids[:2], predictions.shape
    (['a:0', 'a:1'], (6, 1))

    Shuffling, `drop_last`, ranks and augmentations do not apply, and the generator's position stays as it is.
    A sample with no label is still predicted, and its row of the targets, which are masked arrays, is masked.
    One whose inputs fail is never replaced: unless `on_error` is "raise", it is listed in the result's `failed`.
    `transform`, `collate_fn` and `batch_transform` do run, since the model needs their shapes and scales.
    """
    if not isinstance(generator, Loader) or not hasattr(model, "predict_on_batch"):
        raise ConfigError(
            "predict takes a Keras model and a TensorGenerator or Loader, "
            f"not {type(model).__name__} and {type(generator).__name__}."
        )
    full_pass = EvaluationPass(generator._batch_source, Mode.PREDICT, "Predicting")
    predictions = []
    target_batches = []
    for loaded in full_pass:
        batch = as_keras_parts(loaded.batch)
        if flag("targets", targets) and len(batch) <= _TARGETS:
            raise ConfigError("targets=True needs a generator with outputs.")
        sample_count = len(loaded.samples) if generator._batch_source.batch_spec.collated else None
        predictions.append(predict_batch(model, batch[_INPUTS], sample_count))
        if targets:
            target_batches.append(copied(batch[_TARGETS]))
    items = [full_pass.in_selected_order(full_pass.ids), _join_predictions(predictions, full_pass)]
    if targets:
        items.append(_join_targets(target_batches, full_pass, generator._batch_source.batch_spec.padding))
    result = Predictions(items)
    result.failed = full_pass.failed
    return result


def _join_predictions(batches: list[Any], full_pass: EvaluationPass) -> Any:
    """Join the model's outputs for each batch. One whose shape varies between batches becomes a list of rows."""
    template = flatten(batches[0], [])
    outputs = []
    for arrays in zip(*(leaves_of(template, batch) for batch in batches), strict=True):
        _require_rows(sum(map(len, arrays)), len(full_pass.ids))
        ragged = len({array.shape[1:] for array in arrays}) > 1
        rows = [row for array in arrays for row in array] if ragged else np.concatenate(arrays)
        outputs.append(full_pass.in_selected_order(rows))
    joined = build(template, outputs)
    return list(joined) if isinstance(batches[0], list) else joined


def _join_targets(batches: list[Any], full_pass: EvaluationPass, padding: dict[LeafPath, Any]) -> Any:
    """Join the targets of each batch into masked arrays, in which the rows of samples with no label are masked."""
    template = flatten(batches[0], [])
    keys = [(_TARGETS, *key) for key, _ in keyed_leaves(batches[0])]
    faults_by_key = {key: faults for key, faults in full_pass.unlabelled.items() if key[0] == _TARGETS}
    all_faults = [fault for faults in faults_by_key.values() for fault in faults]
    if all_faults:
        logger.warning("%d targets are missing, and so are masked. The first: %s", len(all_faults), all_faults[0])
    # Where a transform has rearranged the outputs, any of them may rest on the one that is missing.
    rearranged = not faults_by_key.keys() <= set(keys)
    arrays_by_leaf = zip(*(leaves_of(template, batch) for batch in batches), strict=True)
    leaves = []
    for key, arrays in zip(keys, arrays_by_leaf, strict=True):
        _require_rows(sum(map(len, arrays)), len(full_pass.ids))
        faults = all_faults if rearranged else faults_by_key.get(key, [])
        unlabelled_ids = {fault.sample for fault in faults}
        unlabelled = np.array([id in unlabelled_ids for id in full_pass.ids])
        joined = concatenate(_conform_unlabelled(arrays, unlabelled), {(): padding[key]} if key in padding else {})
        leaves.append(full_pass.in_selected_order(np.ma.MaskedArray(joined, spread(unlabelled, joined).copy())))
    return build(template, leaves)


def _conform_unlabelled(arrays: Sequence[Array], unlabelled: Array) -> list[Array]:
    """One leaf's array from each batch, with that of a wholly unlabelled batch in the shape and type of the others.

    Such a batch had no shape or type to go by. `unlabelled` has a flag for each sample of all the batches.
    """
    batch_starts = np.cumsum([len(array) for array in arrays])[:-1]
    has_labels = [not flags.all() for flags in np.split(unlabelled, batch_starts)]
    example = arrays[has_labels.index(True)] if any(has_labels) else arrays[0]
    conformed = []
    for array, labelled in zip(arrays, has_labels, strict=True):
        if labelled or (array.shape[1:], array.dtype) == (example.shape[1:], example.dtype):
            conformed.append(array)
        else:
            conformed.append(np.zeros((len(array), *example.shape[1:]), example.dtype))
    return conformed


def _require_rows(rows: int, count: int) -> None:
    if rows != count:
        raise ConfigError(
            f"There are {rows:,} predictions for {count:,} samples, so they cannot be matched to ids. "
            "The model, and any collate_fn or batch_transform, must keep one row for each sample."
        )
