"""A multi-task ECG model in Keras, on a file for each patient: explore, train, evaluate, and infer to a table."""

import argparse
import csv
import tempfile

import keras
import numpy as np

import tensorgen
from tensorgen import Field, Samples, TensorGenerator
from tensorgen.testing import write_cohort

RHYTHMS = ["slow", "normal", "fast"]


def stand_ins(folder):
    """In place of your files. The rhythm sets the beats' rate, and age their height."""

    def trace(number, rng):
        beats = np.sin(np.arange(128) * 0.2 * (1 + number % 3) + rng.uniform(0, 6))
        return ((0.5 + number % 50 / 50) * beats[:, None] * [1, -1] + rng.normal(0, 0.1, (128, 2))).astype("float32")

    fields = {
        "ecg": trace,
        "rhythm": lambda number, rng: RHYTHMS[number % 3],
        "age": lambda number, rng: 30 + number % 50,
    }
    return write_cohort(folder, fields, 300).paths


def smooth(batch, rng):
    """Every class gets the same small share, so the true one stays the largest."""
    x, y = batch
    return x, {**y, "rhythm": 0.9 * y["rhythm"] + 0.1 / len(RHYTHMS)}


def build_model():
    ecg = keras.Input((128, 2))
    features = keras.layers.GlobalAveragePooling1D()(keras.layers.Conv1D(24, 15, activation="relu")(ecg))
    rhythm = keras.layers.Dense(len(RHYTHMS), activation="softmax", name="rhythm")(features)
    model = keras.Model(ecg, {"rhythm": rhythm, "age": keras.layers.Dense(1, name="age")(features)})
    losses = {"rhythm": "categorical_crossentropy", "age": "mse"}
    model.compile(keras.optimizers.Adam(0.03), losses, metrics={"rhythm": "accuracy"})
    return model


def main(paths, workers, device, table):
    tensorgen.get_device(keras.backend.backend(), device)  # Keras places the model. This refuses a missing GPU.
    outputs = {"rhythm": Field("rhythm", classes=RHYTHMS), "age": Field("age", shape=(1,), standardize=True)}
    samples = Samples(paths, "ecg", outputs, num_workers=workers)
    ages = samples.values("age")
    print(f"{len(samples)} patients, aged {ages.min()} to {ages.max()}")

    keras.utils.set_random_seed(0)
    parts = samples.split([0.7, 0.15, 0.15], stratify="rhythm")
    train, valid, test = TensorGenerator.train_valid_test(
        parts, num_workers=workers, training={"batch_transform": smooth}
    )
    with train, valid, test:
        model = build_model()
        model.fit(train, validation_data=valid, epochs=12, verbose=0)
        print("Rhythms in training:", train.stats.fields["rhythm"].classes)
        scores = model.evaluate(test, verbose=0, return_dict=True)
        ids, predictions = tensorgen.predict(model, test)

    mean, deviation = parts[0].figures["age"]
    rhythms = np.take(RHYTHMS, predictions["rhythm"].argmax(axis=1))
    with open(table, "w", newline="") as file:
        rows = zip(ids, rhythms, np.round(predictions["age"][:, 0] * deviation + mean, 1), strict=True)
        csv.writer(file).writerows([("sample_id", "rhythm", "age"), *rows])
    print(f"accuracy {scores['rhythm_accuracy']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--table", default="predictions.csv")
    with tempfile.TemporaryDirectory() as folder:
        main(stand_ins(folder), **vars(parser.parse_args()))
