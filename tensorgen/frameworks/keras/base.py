"""Keras itself if it can be imported, and stand-ins for its base classes if not."""

from __future__ import annotations

import logging
from typing import Any

from tensorgen.errors import ConfigError

logger = logging.getLogger("tensorgen")


class _MissingKerasClass:
    """The base class in place of Keras's own where Keras cannot be imported, so that a generator still iterates."""


keras: Any
try:
    import keras as _keras

    keras = _keras
    PyDataset: Any = keras.utils.PyDataset
    Callback: Any = keras.callbacks.Callback
except (ImportError, AttributeError) as error:
    keras = None
    PyDataset = Callback = _MissingKerasClass
    if getattr(error, "name", None) != "keras":
        logger.warning(
            "Keras 3 cannot be imported (%s), so TensorGenerator iterates but cannot feed fit(). "
            "To choose a back end, set KERAS_BACKEND before importing TensorGenerator. "
            "With tf_keras or Keras 2, pass generator.to_tf() to fit().",
            error,
        )


def refuse_automatic_sharding() -> None:
    """Raise if `keras.distribution` is set to shard the data.

    Each process would ask for some of the indices, and would get the same batches for them as the others.
    """
    distribution = keras.distribution.distribution() if keras is not None else None
    if getattr(distribution, "auto_shard_dataset", False) and getattr(distribution, "num_data_shards", 1) > 1:
        raise ConfigError(
            "keras.distribution cannot shard a TensorGenerator. Let the generator do it: set "
            "distribution.auto_shard_dataset = False, and pass rank='auto' and a seed. That takes "
            "rank=distribution.data_shard_id and world_size=distribution.num_data_shards."
        )
