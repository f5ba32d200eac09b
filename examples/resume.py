"""Stop in the middle of an epoch, and go on in a new loader with another number of workers."""

import json
import tempfile

import h5py
import numpy as np

from tensorgen import Loader

with tempfile.TemporaryDirectory() as folder:
    with h5py.File(f"{folder}/data.h5", "w") as file:  # A stand-in for your files.
        file["x"] = np.zeros((100, 8), "float32")
        file["y"] = np.arange(100)

    seen = []
    with Loader(folder, batch_size=10, num_workers=2) as loader:
        for _, y in loader:
            seen += y.tolist()
            if len(seen) == 30:
                checkpoint = json.dumps(loader.state_dict())
                break

    with Loader(folder, batch_size=10, num_workers=1) as loader:
        loader.load_state_dict(json.loads(checkpoint))
        for _, y in loader:
            seen += y.tolist()

    print(f"{len(seen)} samples, {len(set(seen))} of them different")
