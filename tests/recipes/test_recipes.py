"""Each recipe, run as a program, learns and ends."""

import csv
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from support import HUGGING_FACE_OFFLINE, ROOT

RECIPES = ROOT / "examples" / "recipes"
pytestmark = pytest.mark.parametrize("workers", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 3))])


def score(name, workers, device, folder):
    arguments = [sys.executable, RECIPES / name, "--workers", str(workers), "--device", device.kind]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.kind == "cpu" else {}
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", **hidden, **HUGGING_FACE_OFFLINE}
    # The pipes close only once every worker has ended too.
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=folder, env=environment, timeout=100)
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


@pytest.mark.tensorgen_framework("tensorflow")
def test_ecgs_in_keras(workers, tensorgen_device, tmp_path):
    assert score("ecg_keras.py", workers, tensorgen_device, tmp_path) > 0.9
    with open(tmp_path / "predictions.csv") as file:
        rows = list(csv.DictReader(file))
    recipe, numbers = runpy.run_path(str(RECIPES / "ecg_keras.py")), [int(row["sample_id"]) - 1000 for row in rows]
    assert len(set(numbers)) == 45
    assert np.mean([row["rhythm"] == recipe["RHYTHMS"][n % 3] for row, n in zip(rows, numbers, strict=True)]) > 0.9
    assert np.mean([abs(float(row["age"]) - 30 - n % 50) for row, n in zip(rows, numbers, strict=True)]) < 6
    smoothed = recipe["smooth"]((None, {"rhythm": np.eye(3)}), None)[1]["rhythm"]
    assert (smoothed.argmax(axis=1).tolist(), smoothed.sum(axis=1).round(6).tolist()) == ([0, 1, 2], [1, 1, 1])


@pytest.mark.tensorgen_framework("torch")
def test_images_in_pytorch(workers, tensorgen_device, tmp_path):
    assert score("images_torch.py", workers, tensorgen_device, tmp_path) > 0.9


@pytest.mark.slow
@pytest.mark.tensorgen_framework("torch")
def test_sequences_under_trainer(workers, tensorgen_device, tmp_path):
    assert score("sequences_trainer.py", workers, tensorgen_device, tmp_path) > 0.9


@pytest.mark.tensorgen_framework("jax")
def test_episodes_in_jax(workers, tensorgen_device, tmp_path):
    assert score("episodes_jax.py", workers, tensorgen_device, tmp_path) > 0.9
