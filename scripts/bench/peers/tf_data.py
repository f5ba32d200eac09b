"""tf.data on TFRecords, with each step on a whole batch wherever TensorFlow can do that."""

from __future__ import annotations

import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from bench.peers.conversion import records
from bench.timing import Epochs
from bench.workloads.base import SHUFFLE_BUFFER, WORKERS, Workload
from bench.workloads.images import CROP, DEVIATION, MEAN, Augment, Jpeg


def convert(paths: list[str], folder: Path) -> None:
    import tensorflow as tf

    example = tf.train.Example()
    x, y = example.features.feature["x"].bytes_list.value, example.features.feature["y"].int64_list.value
    for number, path in enumerate(paths):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) as writer:
            for stored, label in records(path):
                x[:], y[:] = [stored], [label]
                writer.write(example.SerializeToString())


def epochs(workload: Workload, files: list[str]) -> Epochs:
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    augment = tf.function(_augment, jit_compile=True)  # XLA makes it one pass, in less than half the time.
    features = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}

    def parse(examples: Any) -> Any:
        parsed = tf.io.parse_example(examples, features)
        x = parsed["x"]
        if not isinstance(workload, Jpeg):
            x = tf.reshape(tf.io.decode_raw(x, workload.dtype), (workload.batch, *workload.shape))
        return (augment(x) if isinstance(workload, Augment) else x,), parsed["y"]

    def decode(inputs: Any, label: Any) -> Any:
        image = tf.io.decode_jpeg(inputs[0], channels=3, dct_method="INTEGER_ACCURATE")
        return (tf.ensure_shape(image, workload.shape),), label

    buffered = SHUFFLE_BUFFER * workload.samples // sum(map(os.path.getsize, files))
    dataset = tf.data.Dataset.from_tensor_slices(files).shuffle(len(files))
    dataset = dataset.interleave(tf.data.TFRecordDataset, cycle_length=len(files), block_length=16)
    dataset = dataset.shuffle(min(buffered, workload.samples)).repeat()
    dataset = dataset.batch(workload.batch, drop_remainder=True).map(parse, auto)
    if isinstance(workload, Jpeg):
        dataset = dataset.unbatch().map(decode, auto).batch(workload.batch, drop_remainder=True)
    options = tf.data.Options()
    options.threading.private_threadpool_size = WORKERS
    batches = dataset.prefetch(auto).with_options(options).as_numpy_iterator()
    return lambda: itertools.islice(batches, workload.samples // workload.batch)


def _augment(images: Any) -> Any:
    """Crops, flips and normalises a batch. One gather of pixels does the crop and the flip."""
    import tensorflow as tf

    count, side, _, channels = images.shape
    top, left = tf.unstack(tf.random.uniform((2, count, 1), 0, side - CROP + 1, tf.int32))
    steps = tf.range(CROP)
    rows = top + steps + side * tf.range(count)[:, None]
    columns = left + tf.where(tf.random.uniform((count, 1)) < 0.5, steps[::-1], steps)
    crops = tf.gather(tf.reshape(images, (-1, channels)), (side * rows)[:, :, None] + columns[:, None, :])
    shape = CROP, CROP, channels
    flat = tf.cast(tf.reshape(crops, (count, math.prod(shape))), tf.float32)
    return tf.reshape((flat - np.tile(MEAN, CROP**2)) / np.tile(DEVIATION, CROP**2), (count, *shape))
