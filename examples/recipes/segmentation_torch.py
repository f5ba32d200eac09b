"""A segmentation in PyTorch that trains on random patches, and predicts whole volumes of any size."""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

from tensorgen import Field, Loader, Patches, Samples, get_device, ops

PATCH = 8, 16, 16
IGNORED = -100


def stand_ins(folder):
    """In place of your files. Each scan has a bright ball in noise, and some have fewer slices than a patch."""
    rng, paths = np.random.default_rng(0), []
    for number in range(12):
        shape = 5 + number, rng.integers(28, 40), rng.integers(28, 40)
        centre = rng.uniform(0.3, 0.7, 3) * shape
        ball = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1) < 6
        paths.append(Path(folder, f"scan{number}.h5"))
        with h5py.File(paths[-1], "w") as file:
            file.create_dataset("raw", data=rng.normal(500 + 100 * ball, 60).astype("int16"), compression="gzip")
            file.create_dataset("label", data=ball.astype("uint8"), compression="gzip")
    return paths


def main(paths, workers, device):
    device = get_device("torch", device)
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv3d(6, 2, 3, padding=1)
    model = nn.Sequential(*layers).to(device.native)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    # One op in both fields flips them together. The loss ignores the labels' padding.
    flip = ops.RandomFlip(axis=2)
    raw = Field("raw", standardize=True, ops=flip)
    label = Field("label", classes=2, one_hot=False, pad=IGNORED, ops=flip)
    patches = Samples(paths, raw, label, Patches(PATCH, (4, 8, 8), pad=True), num_workers=workers)
    train, valid = patches.split([0.7, 0.3])  # A scan's patches stay together.

    # Each epoch has other patches, and those with some of the ball come five times as often.
    has_ball = train.values("label").any(axis=(1, 2, 3))
    with Loader(train.draw(96, 1 + 4 * has_ball), batch_size=4, augment=True, seed=0, num_workers=workers) as loader:
        batches = loader.to_torch(device)
        for _ in range(4):
            for x, y in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[:, None]), y, ignore_index=IGNORED).backward()
                optimizer.step()

    @torch.no_grad()
    def probabilities(x):
        return model(torch.as_tensor(x, device=device.native)[:, None]).softmax(dim=1)

    scores, path_of = [], {Path(path).stem: path for path in paths}
    with Loader(valid, shuffle=False, augment=False, num_workers=0) as loader, h5py.File("masks.h5", "w") as masks:
        for scan, whole in valid.stitch((ids, probabilities(x)) for ids, (x, _) in loader.with_ids()):
            masks[scan] = mask = whole.argmax(axis=0).astype("uint8")
            with h5py.File(path_of[scan]) as file:
                truth = file["label"][()]
            scores.append(2 * (mask & truth).sum() / (mask.sum() + truth.sum()))
    print(f"Dice {np.mean(scores):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    with tempfile.TemporaryDirectory() as folder:
        main(stand_ins(folder), **vars(parser.parse_args()))
