"""Predicting one batch with a model that is replicated on several devices."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import map_leaves
from tensorgen.util.arrays import Array
from tensorgen.util.tree import keyed_leaves


def predict_batch(model: Any, inputs: Any, collated: int | None = None) -> Any:
    """`model.predict_on_batch(inputs)`, with the rows divided among the model's replicas if it has several.

    Under a TensorFlow strategy, Keras 3 would give the whole batch to each replica and join all their outputs. Under
    `keras.distribution`, it refuses a batch that the replicas do not divide. `collated` is the number of samples, if a
    `collate_fn` has made the batch.
    """
    keras = sys.modules.get("keras")
    # Keras 2 has no `distribution`, and divides the batch itself.
    if keras is None or not hasattr(keras, "distribution") or not isinstance(model, keras.Model):
        return model.predict_on_batch(inputs)
    strategy = getattr(model, "distribute_strategy", None)
    replicas = _replicas_of(keras.distribution.distribution()) if strategy is None else strategy.num_replicas_in_sync
    if replicas == 1:
        return model.predict_on_batch(inputs)
    if collated is not None and any(np.shape(leaf)[:1] not in ((), (collated,)) for _, leaf in keyed_leaves(inputs)):
        raise ConfigError(
            f"The model has {replicas} replicas, but what collate_fn returns does not have a row for each sample, so "
            "it cannot be divided among them. Predict with a model on one device."
        )
    rows = max(len(leaf) for _, leaf in keyed_leaves(inputs) if np.ndim(leaf))
    rows_each = -(-rows // replicas)
    # The last row is repeated until every replica has as many.
    padded_rows = np.minimum(np.arange(rows_each * replicas), rows - 1)

    def inputs_at(chosen: Array) -> Any:
        return map_leaves(lambda _, leaf: leaf[chosen] if np.shape(leaf)[:1] == (rows,) else leaf, inputs)

    if strategy is None:
        outputs = model.predict_on_batch(inputs_at(padded_rows))
    else:
        import tensorflow as tf

        def replica_inputs(context: Any) -> Any:
            chosen = padded_rows.reshape(replicas, rows_each)[context.replica_id_in_sync_group]
            return map_leaves(lambda _, leaf: tf.constant(leaf), inputs_at(chosen))

        outputs = model.predict_on_batch(strategy.experimental_distribute_values_from_function(replica_inputs))
    return keras.tree.map_structure(
        lambda output: output[:rows] if output.shape[:1] == padded_rows.shape else output, outputs
    )


def _replicas_of(distribution: Any) -> int:
    """Among how many devices a `keras.distribution` divides a batch."""
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    batch_axis = distribution.get_data_layout((None,)).axes[0]
    return int(dict(zip(mesh.axis_names, mesh.shape, strict=True)).get(batch_axis, 1))
