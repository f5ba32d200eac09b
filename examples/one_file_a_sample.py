"""Read a cohort with a file for each patient, cropping traces of different lengths at random."""

import tempfile

import h5py
import numpy as np

from tensorgen import Loader


def crop(sample, rng):
    inputs, age = sample
    start = rng.integers(len(inputs["ecg"]) - 256)
    return {**inputs, "ecg": inputs["ecg"][start : start + 256]}, age


with tempfile.TemporaryDirectory() as folder:
    # Stand-ins for your files.
    for patient in range(1001, 1011):
        with h5py.File(f"{folder}/{patient}.hd5", "w") as file:
            file.create_dataset("ecg/trace", data=np.zeros((patient // 2, 12), "float32"), compression="gzip")
            file["continuous/bmi"] = 24.0
            file["continuous/age"] = patient - 950

    inputs = {"ecg": "ecg/trace", "bmi": "continuous/bmi"}
    with Loader(folder, inputs, "continuous/age", batch_size=4, transform=crop, shuffle=False) as loader:
        for ids, (x, age) in loader.with_ids():
            print(ids, x["ecg"].shape, age)
