"""The model that `tensorgen demo` trains."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

from tensorgen.errors import ConfigError


def require_keras() -> None:
    """Raise unless Keras and a back end are installed, and choose that back end if the user has not chosen one."""
    installed = [name for name in ("tensorflow", "jax", "torch") if find_spec(name)]
    if not find_spec("keras") or not installed:
        raise ConfigError("The demo needs Keras and a back end. Run: pip install keras tensorflow")
    os.environ.setdefault("KERAS_BACKEND", installed[0])
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def build_model(shape: tuple[int, ...], classes: int) -> Any:
    """A small compiled 1-D convolutional classifier, for inputs of this shape."""
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Conv1D(8, 9, strides=4, activation="relu"),
            keras.layers.Conv1D(16, 13, activation="relu"),
            keras.layers.GlobalMaxPooling1D(),
            keras.layers.Dense(classes, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
