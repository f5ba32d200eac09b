"""Write the small synthetic files that the manual's snippets read, into a new folder.

python examples/example_files.py playground
"""

import argparse
from pathlib import Path

import h5py
import numpy as np

RHYTHMS = ["normal", "slow", "fast"]
BEATS = np.array([8, 4, 14])


def write(path, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values


def tracings(rhythms, rng):
    """Twelve leads of 256 readings for each exam. The number of beats tells its rhythm."""
    time = np.linspace(0, 1, 256) + rng.random((len(rhythms), 1))
    beats = np.sin(np.pi * BEATS[rhythms, None] * time) ** 8
    return (900 * beats[..., None] + rng.normal(200, 80, (len(rhythms), 256, 12))).astype("int16")


def write_ecgs(folder, rng):
    """Four files of 150 exams, a table of their labels, and a file of three exams that have no label."""
    exams, rhythms = np.arange(5000, 5600), rng.integers(3, size=600)
    for number, rows in enumerate(np.split(np.arange(600), 4)):
        datasets = {"ecg": tracings(rhythms[rows], rng), "label": rhythms[rows], "exam_id": exams[rows]}
        write(folder / f"ecgs/part{number}.h5", **datasets, patient_id=100 + rows // 3)
    lines = [f"{exams[row]},{RHYTHMS[rhythms[row]]},{rng.integers(20, 90)}" for row in rng.permutation(600)]
    (folder / "exams.csv").write_text("\n".join(["exam_id,rhythm,age", *lines, ""]))
    write(folder / "new_exams.h5", ecg=tracings(np.array([2, 0, 1]), rng))


def write_shards(folder, rng):
    """Files of 200 rows of eight numbers, in which one class is a tenth of the samples."""
    for name in "shards/part0.h5", "shards/part1.h5", "valid/part0.h5":
        y = (np.arange(200) % 10 == 0).astype("int64")
        write(folder / name, x=(rng.normal(size=(200, 8)) + y[:, None]).astype("float32"), y=y)


def write_cohort(folder, rng):
    """A file for each of 20 patients."""
    for patient in range(1000, 1020):
        path = folder / f"cohort/{patient}.h5"
        write(path, **{"ecg/trace": tracings(np.array([patient % 3]), rng)[0], "label": patient % 3})
        with h5py.File(path, "a") as file:
            file.attrs["age"] = float(rng.integers(20, 90))


def write_images(folder, rng):
    """64 images with their masks and labels."""
    images = rng.integers(256, size=(64, 40, 40, 3), dtype="uint8")
    masks = (images[..., 0] > 127).astype("uint8")
    write(folder / "images/part0.h5", image=images, mask=masks, label=np.arange(64) % 4)


def write_scans(folder, rng):
    """Four volumes of several sizes, with their masks."""
    for number, depth in enumerate([40, 48, 32, 56]):
        raw = rng.normal(size=(depth, 64, 64)).astype("float32")
        write(folder / f"scans/scan{number}.h5", raw=raw, mask=(raw > 1).astype("uint8"))


def write_series(folder, rng):
    """Three months of hourly maps of temperature, and five episodes of a robot."""
    for month in 1, 2, 3:
        write(folder / f"months/2020-{month}.h5", t2m=rng.normal(280, 5, (720, 8, 8)).astype("float32"))
    episodes = {
        f"data/demo_{number}/{name}": rng.normal(size=(30 + 5 * number, width)).astype("float32")
        for number in range(5)
        for name, width in (("states", 10), ("actions", 7))
    }
    write(folder / "episodes.h5", **episodes)


def write_uneven_samples(folder, rng):
    """Sequences of tokens, and molecules, each of its own size."""
    with h5py.File(folder / "text.h5", "w") as file:
        tokens = file.create_dataset("tokens", (1200,), h5py.vlen_dtype("int32"))
        for row in range(1200):
            tokens[row] = rng.integers(1, 1000, rng.integers(5, 200), dtype="int32")
        file["label"] = np.arange(1200) % 2
    with h5py.File(folder / "molecules.h5", "w") as file:
        for number, atoms in enumerate(rng.integers(3, 12, size=40)):
            molecule = file.create_group(f"molecule_{number}")
            molecule["z"], molecule["pos"] = rng.integers(1, 9, atoms), rng.normal(size=(atoms, 3))
            molecule["edge_index"], molecule["energy"] = [np.arange(atoms - 1), np.arange(1, atoms)], rng.normal()


def write_all(folder):
    writers = write_ecgs, write_shards, write_cohort, write_images, write_scans, write_series, write_uneven_samples
    for seed, writer in enumerate(writers):
        writer(Path(folder), np.random.default_rng(seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="playground", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists already. Name a new folder.")
    write_all(folder)
    print(f"The example files are in {folder}")
