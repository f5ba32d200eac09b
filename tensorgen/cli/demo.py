"""`tensorgen demo`: synthetic shards, a model that learns them, and the loader's statistics."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
from rich.console import Console
from rich.table import Table

from tensorgen.frameworks.keras.demo_model import build_model, require_keras
from tensorgen.pipeline.stats import Stats
from tensorgen.util.sizes import format_size

_CLASSES = 4
# A sample is a heartbeat of so many time steps, recorded on so many leads.
_LENGTH = 128
_LEADS = 2
_SHARDS = 4
_ROWS = 1024
_EPOCHS = 5
_WORKERS = 2


def run(_: argparse.Namespace) -> int:
    require_keras()
    from tensorgen import TensorGenerator

    console = Console(highlight=False)
    with tempfile.TemporaryDirectory(prefix="tensorgen-demo-") as folder:
        for shard in range(_SHARDS):
            _write_shard(Path(folder, f"train_{shard}.h5"), seed=shard)
        _write_shard(Path(folder, "valid.h5"), seed=_SHARDS)
        console.print(f"Wrote {_SHARDS} shards of {_ROWS:,} synthetic heartbeats, in {_CLASSES} classes.")
        console.print(f"Training with {_WORKERS} workers. Guessing would be right {1 / _CLASSES:.0%} of the time.\n")
        with (
            TensorGenerator(f"{folder}/train_*.h5", batch_size=64, seed=0, num_workers=_WORKERS) as train,
            TensorGenerator(f"{folder}/valid.h5", batch_size=256, shuffle=False, num_workers=0) as valid,
        ):
            model = build_model((_LENGTH, _LEADS), _CLASSES)
            history = model.fit(train, validation_data=valid, epochs=_EPOCHS, verbose=2).history
    first, *_, last = history["val_accuracy"]
    console.print(f"\nValidation accuracy went from {first:.0%} after one epoch to {last:.0%}.\n")
    console.print(_stats_table(train.stats))
    return 0


def _write_shard(path: Path, seed: int) -> None:
    """Write a shard of noisy beats, whose class sets how long after the first peak a second one comes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(_CLASSES, size=_ROWS)
    time = np.arange(_LENGTH) - rng.uniform(15, 60, (_ROWS, 1))
    beats = 2 * np.exp(-((time / 2) ** 2)) + np.exp(-(((time - 12 - 9 * labels[:, None]) / 4) ** 2))
    traces = beats[:, :, None] * [1.0, -0.7] + rng.normal(0, 0.6, (_ROWS, _LENGTH, _LEADS))
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=traces.astype("f4"), chunks=(1, _LENGTH, _LEADS), compression="gzip")
        file["y"] = labels


def _stats_table(stats: Stats) -> Table:
    table = Table(title="The loader's last epoch", show_header=False, title_justify="left")
    table.add_column()
    table.add_column(justify="right")
    table.add_row("samples", f"{stats.samples:,}")
    table.add_row("batches", f"{stats.batches:,}")
    table.add_row("bytes read", format_size(stats.bytes_read))
    table.add_row("chunks decoded", f"{stats.chunks_decoded:,}")
    table.add_row("skipped samples", f"{stats.skipped:,}")
    table.add_row("worker restarts", f"{stats.restarts:,}")
    table.add_row("waiting for batches", f"{stats.wait_seconds:.3f} s of {stats.seconds:.3f} s")
    return table
