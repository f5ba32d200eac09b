"""An image classifier in PyTorch, on compressed shards."""

import argparse
import tempfile

import torch
from torch import nn

from tensorgen import Field, Loader, Samples, get_device
from tensorgen.testing import write_shards


def stand_ins(folder):
    """In place of your files. The class is the colour of a bright stripe."""

    def image(number, rng):
        pixels = rng.integers(128, size=(3, 16, 16), dtype="uint8")
        pixels[number % 3, rng.integers(16)] += 127
        return pixels

    return write_shards(
        folder, {"image": image, "label": lambda number, rng: number % 3}, (400, 400), compression="gzip"
    ).paths


def flip(image, rng):
    return image[..., ::-1] if rng.random() < 0.5 else image


def main(paths, workers, device):
    device = get_device("torch", device)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, (1, 7)), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    model = nn.Sequential(*layers).to(device.native)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    # The images stay uint8 until they are on the device, which is a quarter of the bytes to move.
    train, valid = Samples(paths, Field("image", augment=flip), "label", num_workers=workers).split([0.8, 0.2])
    with Loader(train, augment=True, seed=0, num_workers=workers) as loader:
        batches = loader.to_torch(device)
        for _ in range(5):
            for images, labels in batches:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images / 128 - 0.5), labels).backward()
                optimizer.step()
        print(loader.stats)

    with Loader(valid, augment=False, shuffle=False, num_workers=0) as loader, torch.no_grad():
        right = sum((model(x / 128 - 0.5).argmax(dim=1) == y).sum().item() for x, y in loader.to_torch(device))
    print(f"accuracy {right / len(valid):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    with tempfile.TemporaryDirectory() as folder:
        main(stand_ins(folder), **vars(parser.parse_args()))
