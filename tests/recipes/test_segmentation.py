"""The segmentation recipe, run as a program, learns, draws no warning, and writes a mask for each held-out scan."""

import os
import subprocess
import sys

import h5py
import pytest

from support import ROOT


@pytest.mark.tensorgen_framework("torch")
def test_patches_are_learned_and_stitched(tensorgen_device, tmp_path):
    program = ROOT / "examples" / "recipes" / "segmentation_torch.py"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if tensorgen_device.kind == "cpu" else {}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **hidden}
    arguments = [sys.executable, program, "--device", tensorgen_device.kind]
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    # The best threshold on single voxels gives less than 0.5.
    assert float(result.stdout.split()[-1]) > 0.85
    with h5py.File(tmp_path / "masks.h5") as masks:
        assert len(masks) > 1
        assert all(len(mask) == 5 + int(scan.removeprefix("scan")) for scan, mask in masks.items())
