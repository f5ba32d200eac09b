"""Behaviour cloning in JAX: from the last two states of an episode to its next four actions."""

import argparse
import tempfile

import h5py
import jax
import jax.numpy as jnp
import numpy as np

from tensorgen import Field, Loader, Samples, Windows, get_device


def stand_ins(folder):
    """In place of your files. A point circles the origin, and each action is its next move."""
    rng = np.random.default_rng(0)
    with h5py.File(f"{folder}/demos.h5", "w") as file:
        for number in range(20):
            angles = rng.uniform(0, 6) + 0.3 * np.arange(rng.integers(20, 50))
            path = rng.uniform(0.5, 2) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
            file[f"data/demo_{number}/states"], file[f"data/demo_{number}/actions"] = path[:-1], np.diff(path, axis=0)
    return f"{folder}/demos.h5"


def loss(weights, states, actions, real):
    errors = jnp.einsum("bij,ijkl->bkl", states, weights) - actions
    return (jnp.square(errors).sum(axis=-1) * real).sum() / real.sum()  # Steps past the episode's end do not count.


@jax.jit
def step(weights, *batch):
    return weights - 0.2 * jax.grad(loss)(weights, *batch)


def main(path, workers, device):
    device = get_device("jax", device)
    # The files hold float64, which JAX would round. So the fields ask for float32.
    states = Field("states", offsets=[-1, 0], dtype="float32")
    actions = Field("actions", offsets=range(4), dtype="float32")
    layout = Windows(1, within="/data", pad="edge")
    train, valid = Samples(path, states, actions, layout, actions.mask(), num_workers=workers).split([0.8, 0.2])

    untrained = weights = jax.device_put(jnp.zeros((2, 2, 4, 2)), device.native)
    with Loader(train, seed=0, drop_last=True, num_workers=workers) as loader:
        batches = loader.to_jax(device)
        for _ in range(10):
            for batch in batches:
                weights = step(weights, *batch)
        print(loader.stats)

    with Loader(valid, batch_size=len(valid), num_workers=0) as loader:
        (batch,) = loader.to_jax(device)
    print(f"explained {1 - loss(weights, *batch) / loss(untrained, *batch):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    with tempfile.TemporaryDirectory() as folder:
        main(stand_ins(folder), **vars(parser.parse_args()))
