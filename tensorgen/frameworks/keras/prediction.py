"""Predictions that can be matched to their samples."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from tensorgen.batches.stats import FaultLog, Ledger
from tensorgen.errors import ConfigError, DataError
from tensorgen.loader import Loader
from tensorgen.order.order import Position
from tensorgen.progress import ProgressBar
from tensorgen.samples.structure import build, flatten, leaves_of

logger = logging.getLogger("tensorgen")


def predict(model: Any, generator: Loader) -> tuple[list[str], Any]:
    """The ids of all samples in file order, and a Keras model's prediction for each.

    >>> ids, predictions = predict(model, TensorGenerator("shards/*.h5"))
    >>> ids[:2], predictions.shape
    (['a:0', 'a:1'], (6, 1))

    Shuffling, `drop_last` and ranks do not apply, and the generator's position stays as it is. A sample that
    fails is never replaced: unless `on_error` is "raise", it is missing from both results. `transform` and
    `batch_transform` do run, since the model needs their shapes and scales.
    """
    if not isinstance(generator, Loader) or not hasattr(model, "predict_on_batch"):
        raise ConfigError(
            "predict takes a Keras model and a TensorGenerator or Loader, "
            f"not {type(model).__name__} and {type(generator).__name__}."
        )
    runtime = generator._runtime
    samples, order = runtime.plan.recipe.samples, runtime.plan.prediction_order
    ledger = Ledger(runtime.plan.recipe, len(samples), 0, 0, FaultLog())
    ids: list[str] = []
    results = []
    random = False
    with ProgressBar("Predicting", lambda: (len(ids), len(samples))) as bar:
        for index in range(len(order)):
            delivery = runtime.fetch(order, Position(0, index), ahead=True)
            ledger.enter(delivery)
            random |= delivery.made.contents is not None and delivery.made.contents.random
            if len(delivery.samples):
                results.append(model.predict_on_batch(delivery.batch[0]))
                ids += samples.ids(delivery.samples)
            bar.tick()
    if not results:
        raise DataError(f"None of the {len(samples):,} samples can be read.")
    if random:
        logger.warning(
            "These predictions are for randomly changed samples, since transform or batch_transform drew from "
            "its rng. Predict with a generator that has no augmentation."
        )
    return ids, _joined(results, len(ids))


def _joined(results: list[Any], count: int) -> Any:
    template = flatten(results[0], [])
    outputs = []
    for parts in zip(*(leaves_of(template, result) for result in results), strict=True):
        if (rows := sum(len(part) for part in parts)) != count:
            raise ConfigError(
                f"There are {rows:,} predictions for {count:,} samples, so they cannot be matched to ids. "
                "batch_transform and the model must keep one row for each sample."
            )
        ragged = len({part.shape[1:] for part in parts}) > 1
        outputs.append([row for part in parts for row in part] if ragged else np.concatenate(parts))
    joined = build(template, outputs)
    return list(joined) if isinstance(results[0], list) else joined
