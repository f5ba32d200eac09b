"""Generated data that compresses about as well as photographs, recordings and scans do."""

from __future__ import annotations

import numpy as np

from bench.check import Array


def pink_noise(rng: np.random.Generator, shape: tuple[int, ...], slope: float) -> Array:
    """Noise with a deviation of 1, whose amplitude falls with the frequency to the power of `slope`."""
    axes = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    frequency = np.sqrt(sum(np.square(axis) for axis in np.meshgrid(*axes, indexing="ij", sparse=True)))
    frequency.flat[0] = np.inf
    spectrum = np.fft.rfftn(rng.standard_normal(shape)) / frequency**slope
    noise = np.fft.irfftn(spectrum, shape, range(len(shape)))
    return np.asarray(noise / noise.std(), np.float32)


def scene(rng: np.random.Generator, side: int) -> Array:
    """A square RGB image with the spectrum of a photograph: fine detail in brightness, and less in colour."""
    brightness = pink_noise(rng, (side, side), 1.25)[..., np.newaxis]
    colour = np.stack([pink_noise(rng, (side, side), 1.6) for _ in range(3)], axis=-1)
    return np.asarray(np.clip((124, 116, 104) + 52 * brightness + 20 * colour, 0, 250), np.uint8)


def photographs(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> Array:
    """Views from random places in one scene."""
    height, width, _ = shape
    whole = scene(rng, 4 * max(height, width))
    corners = rng.integers(0, len(whole) - max(height, width), (count, 2))
    return np.stack([whole[top : top + height, left : left + width] for top, left in corners])


def video(rng: np.random.Generator, whole: Array, shape: tuple[int, ...]) -> Array:
    """Frames from a camera that moves over a scene, with sensor noise."""
    count, height, width, _ = shape
    room = len(whole) - max(height, width)
    corners = np.clip(rng.integers(0, room, 2) + rng.integers(-1, 2, (count, 2)).cumsum(axis=0), 0, room)
    frames = np.stack([whole[top : top + height, left : left + width] for top, left in corners])
    return np.asarray(frames + rng.integers(0, 3, shape, np.uint8))


def recordings(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> Array:
    """Traces from a 16-bit converter: slow waves of some hundred steps, and noise of a few."""
    length = shape[-1]
    waves = (200 * pink_noise(rng, (256 * length,), 0.9)).astype(np.int16)
    starts = rng.integers(0, len(waves) - length, (count, *shape[:-1]))
    traces = np.lib.stride_tricks.sliding_window_view(waves, length)[starts]
    return np.asarray(traces + rng.integers(-4, 5, traces.shape, np.int16))


def scan(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """A noisy 12-bit volume, and the mask of its bright blobs in three classes. Each size is a multiple of 4."""
    coarse = pink_noise(rng, tuple(size // 4 for size in shape), 2.5)

    def enlarged(array: Array) -> Array:
        return array.repeat(4, 2).repeat(4, 1).repeat(4, 0)

    volume = enlarged(np.clip(1200 + 250 * coarse, 0, 4000).astype(np.uint16))
    volume += rng.integers(0, 32, shape, np.uint8)
    return volume, enlarged(np.digitize(coarse, (0.8, 1.4, 2.0)).astype(np.uint8))
