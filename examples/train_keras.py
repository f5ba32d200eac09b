"""Train a Keras model on shards, validate it, and predict with sample ids."""

import tempfile

import h5py
import keras
import numpy as np

import tensorgen
from tensorgen import TensorGenerator

folder = tempfile.TemporaryDirectory()

# Stand-ins for your files. The label says whether a trace rises.
rng = np.random.default_rng(0)
for name in "train_0", "train_1", "valid":
    y = rng.integers(2, size=512)
    with h5py.File(f"{folder.name}/{name}.h5", "w") as file:
        file["x"] = (rng.normal(size=(512, 32)) + np.outer(y, np.linspace(-1, 1, 32))).astype("float32")
        file["y"] = y

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(1, activation="sigmoid")])
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])

train = TensorGenerator(f"{folder.name}/train_*.h5", num_workers=2)
valid = TensorGenerator(f"{folder.name}/valid.h5", shuffle=False, num_workers=1)
history = model.fit(train, validation_data=valid, epochs=4, verbose=2)
print(train.stats)

ids, predictions = tensorgen.predict(model, valid)
print(f"{ids[0]} rises with probability {predictions[0, 0]:.2f}")
print(f"accuracy {history.history['val_accuracy'][-1]:.2f}")
folder.cleanup()
