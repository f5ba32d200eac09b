"""Workloads of images that are standardised, augmented or decoded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import h5py
import numpy as np
import simplejpeg

import tensorgen
from bench.check import Array, Check, low_byte
from bench.workloads import synthetic
from bench.workloads.base import Collate, Workload, write_ragged

CROP = 32
MEAN = np.array([125.3, 123.0, 113.9], np.float32)
DEVIATION = np.array([63.0, 62.1, 66.7], np.float32)


def _standardised_check(pixel: int, mean: Array, deviation: Array) -> Check:
    """The mark is the first channel of a pixel on the diagonal, standardised."""
    return Check(
        lambda inputs, y: (np.asarray(y).flatten(), np.asarray(inputs[0])[:, pixel, pixel, 0].copy()),
        lambda numbers: (low_byte(numbers) - mean[0]) / deviation[0],
        tolerance=0.1 / deviation[0],
    )


def _standardise_tiled(images: Array, mean: Array, deviation: Array) -> Array:
    """NumPy is slow to broadcast over a last axis of 3, so the figures are tiled to the size of an image."""
    flat = images.reshape(len(images), -1).astype(np.float32)
    flat -= np.tile(mean, flat.shape[1] // len(mean))
    flat /= np.tile(deviation, flat.shape[1] // len(mean))
    return flat.reshape(images.shape)


class Standardize(Workload):
    """Images that are standardised by channel. tensorgen computes the figures, and the peer is given them."""

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        x = synthetic.photographs(rng, len(labels), self.shape)
        x[:, 0, 0, 0] = labels % 256
        file["x"], file["y"] = x, labels
        file.attrs["histograms"] = [np.bincount(x[..., channel].ravel(), minlength=256) for channel in range(3)]

    def _figures(self, paths: list[str]) -> tuple[Array, Array]:
        counts = np.zeros((3, 256))
        for path in paths:
            with h5py.File(path, "r") as file:
                counts += file.attrs["histograms"]
        mean, square = (counts @ np.arange(256) ** power / counts.sum(axis=1) for power in (1, 2))
        return mean.astype(np.float32), np.sqrt(square - mean**2).astype(np.float32)

    def check(self, paths: list[str]) -> Check:
        return _standardised_check(0, *self._figures(paths))

    def arguments(self) -> dict[str, Any]:
        return {"inputs": [tensorgen.Field("x", standardize="channels")], "outputs": "y"}

    def collate(self, paths: list[str]) -> Collate:
        mean, deviation = self._figures(paths)

        def standardise(images: Any) -> Array:
            batch = np.array(images, np.float32)
            batch -= mean
            batch /= deviation
            return batch

        return standardise

    def tuned_collate(self, paths: list[str]) -> Collate:
        mean, deviation = self._figures(paths)
        return lambda images: _standardise_tiled(np.asarray(images), mean, deviation)


def _augment(image: Array, rng: np.random.Generator) -> Array:
    top, left = rng.integers(0, len(image) - CROP + 1, 2)
    crop = image[top : top + CROP, left : left + CROP]
    if rng.random() < 0.5:
        crop = crop[:, ::-1]
    return np.asarray((crop.astype(np.float32) - MEAN) / DEVIATION)


def _augment_sample(sample: Any, rng: np.random.Generator) -> Any:
    (image,), label = sample
    return (_augment(image, rng),), label


def _augment_each(images: Any) -> Array:
    rng = np.random.default_rng()
    return np.stack([_augment(image, rng) for image in images])


def _augment_batch(images: Any) -> Array:
    rng, count = np.random.default_rng(), len(images)
    # With a pixel as one item, the copies move three bytes at a time.
    pixels = np.ascontiguousarray(images).view("V3")[..., 0]
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (CROP, CROP), (1, 2))
    top, left = rng.integers(0, windows.shape[1], (2, count))
    crops, flipped = windows[np.arange(count), top, left], rng.random(count) < 0.5
    crops[flipped] = crops[flipped].take(np.arange(CROP)[::-1], axis=2)
    return _standardise_tiled(crops.view(np.uint8).reshape(count, CROP, CROP, 3), MEAN, DEVIATION)


class Augment(Workload):
    """Square images that a transform crops, flips and normalises. The peer calls the same function.

    The mark fills the square that a crop's central pixel can come from.
    """

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), shape=self.shape)

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        x = synthetic.photographs(rng, len(labels), self.shape)
        centre = slice(CROP // 2 - 1, self.shape[0] - CROP // 2 + 1)
        x[:, centre, centre, 0] = labels.reshape(-1, 1, 1) % 256
        file["x"], file["y"] = x, labels

    def check(self, paths: list[str]) -> Check:
        return _standardised_check(CROP // 2, MEAN, DEVIATION)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"transform": _augment_sample}

    def collate(self, paths: list[str]) -> Collate:
        return _augment_each


class Ops(Augment):
    """The same work, declared with `tensorgen.ops`."""

    needs = "ops"

    def arguments(self) -> dict[str, Any]:
        from tensorgen import ops

        steps: dict[str, Any] = {
            "ops": [ops.RandomCrop((CROP, CROP)), ops.RandomFlip(axis=1)],
            "standardize": (MEAN, DEVIATION),
        }
        return {"inputs": [tensorgen.Field("x", **steps)], "outputs": "y", "augment": True}

    def tuned_collate(self, paths: list[str]) -> Collate:
        return _augment_batch


def _decode_sample(sample: Any, rng: np.random.Generator) -> Any:
    (encoded,), label = sample
    return (simplejpeg.decode_jpeg(encoded),), label


def _grey(numbers: Array) -> Array:
    return (numbers & 63) * 4


class Jpeg(Workload):
    """JPEGs in variable-length rows, which a transform decodes. The peer decodes straight into its batch.

    The mark is the grey of the first block of 16 by 16 pixels, which compression changes by one level at most.
    """

    def shrunk(self) -> Workload:
        return replace(super().shrunk(), shape=(32, 32, 3))

    def write(self, file: h5py.File, labels: Array, rng: np.random.Generator) -> None:
        x = synthetic.photographs(rng, len(labels), self.shape)
        x[:, :16, :16] = _grey(labels).reshape(-1, 1, 1, 1)
        encoded = [simplejpeg.encode_jpeg(image, quality=85, colorsubsampling="420") for image in x]
        write_ragged(file, "x", [np.frombuffer(image, np.uint8) for image in encoded])
        file["y"] = labels

    def check(self, paths: list[str]) -> Check:
        return Check(marks=_grey, tolerance=1)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"transform": _decode_sample}

    def collate(self, paths: list[str]) -> Collate:
        def decode(rows: Any) -> Array:
            batch = np.empty((len(rows), *self.shape), np.uint8)
            for image, encoded in zip(batch, rows, strict=True):
                simplejpeg.decode_jpeg(encoded, buffer=image)
            return batch

        return decode


class Decoded(Jpeg):
    """The same work, declared with `decode="image"`."""

    needs = "decode"

    def arguments(self) -> dict[str, Any]:
        steps: dict[str, Any] = {"decode": "image"}
        return {"inputs": [tensorgen.Field("x", **steps)], "outputs": "y"}
