#!/usr/bin/env python3
"""Kill and stop workers at random, and check that nothing changes and nothing leaks.

Another thread sends the signals, so they land anywhere: at start-up, in a scan, in a shared block, in a message.
Every epoch is compared, byte for byte, with the same epoch made with no workers.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import hashlib
import itertools
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import psutil

from tensorgen import Loader

SIGNALS_A_LOADER = 50
TIMEOUT = 1.0
# A batch, a block or a sample that loses three workers is an error by design, and so is a long run of losses with
# no work done. So the signals pause after this many rounds in which no batch has arrived.
ROUNDS_WITHOUT_A_BATCH = 2
EPOCHS = 3


class Usage(NamedTuple):
    memory: int
    descriptors: int

    @classmethod
    def now(cls) -> Usage:
        gc.collect()
        return cls(psutil.Process().memory_info().rss, psutil.Process().num_fds())


def jitter(sample: Any, rng: np.random.Generator) -> Any:
    return sample[0] + rng.random(), sample[1]


def write_cases(folder: Path) -> dict[str, dict[str, Any]]:
    """For each case, the arguments of its loader."""
    rng = np.random.default_rng(0)
    storages: dict[str, dict[str, Any]] = {
        "contiguous": {},
        "chunk a row": {"chunks": (1, 32, 16), "compression": "gzip"},
        "blocks": {"chunks": (32, 8, 16), "compression": "gzip", "shuffle": True},
        "h5py blocks": {"chunks": (32, 8, 16), "compression": "lzf"},
        "a file a sample": {"compression": "gzip"},
    }
    for name, options in storages.items():
        (folder / name).mkdir()
        files, rows = (200, ()) if name == "a file a sample" else (4, (500,))
        for number in range(files):
            with h5py.File(folder / name / f"{number}.h5", "w") as file:
                file.create_dataset("x", data=rng.random((*rows, 32, 16), np.float32), **options)
                file["y"] = rng.integers(1000, size=rows)
    return {name: {"paths": folder / name, "batch_size": 8, "shuffle_buffer": "1MiB"} for name in storages}


def digest(batch: Iterable[Any]) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in batch)).digest()


def workers() -> list[psutil.Process]:
    """This process starts no others."""
    return psutil.Process().children()


class Saboteur(threading.Thread):
    def __init__(self, seed: int, signals: int) -> None:
        super().__init__(daemon=True)
        self.sent = 0
        self.rounds_since_a_batch = 0
        self.finished = threading.Event()
        self._random = random.Random(seed)
        self._signals = signals
        self._hit: set[psutil.Process] = set()

    def run(self) -> None:
        while self.sent < self._signals and not self.finished.wait(self._random.uniform(0.0, 0.5)):
            # Each signal must have had its effect before the next round, or rounds would be undercounted.
            present = workers()
            if self.rounds_since_a_batch >= ROUNDS_WITHOUT_A_BATCH or not present or self._hit.intersection(present):
                continue
            self.rounds_since_a_batch += 1
            victims = present if self._random.random() < 0.25 else [self._random.choice(present)]
            for victim in victims[: self._signals - self.sent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.send_signal(signal.SIGSTOP if self._random.random() < 0.2 else signal.SIGKILL)
                    self._hit.add(victim)
                    self.sent += 1


def soak(arguments: dict[str, Any], count: int, saboteur: Saboteur, deadline: float) -> tuple[int, int]:
    """One loader's life under fire. The result is its batches and its restarts."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORGEN_CACHE"] = cache
        with Loader(**arguments, num_workers=0) as calm:
            expected = [list(map(digest, calm)) for _ in range(EPOCHS)]
        os.environ["TENSORGEN_CACHE"] = f"{cache}/empty"  # So that the workers have a scan to be killed in.
        saboteur.start()
        batches = restarts = 0
        descriptors = []
        with Loader(**arguments, num_workers=count, timeout=TIMEOUT) as loader:
            for epoch in itertools.cycle(range(EPOCHS)):
                last = not saboteur.is_alive()
                loader.set_epoch(epoch)
                for index, (batch, wanted) in enumerate(zip(loader, expected[epoch], strict=True)):
                    saboteur.rounds_since_a_batch = 0
                    if digest(batch) != wanted:
                        sys.exit(f"Batch {index} of epoch {epoch} differs, with {arguments}.")
                batches, restarts = batches + len(loader), restarts + loader.stats.restarts
                descriptors.append(psutil.Process().num_fds())
                if last:
                    break
                if time.monotonic() > deadline:
                    saboteur.finished.set()
        # A worker that is connecting has up to two fewer, and the arena may grow by a segment or two.
        if max(descriptors) - min(descriptors) > 2 * count + 4:
            sys.exit(f"Open files went from {min(descriptors)} to {max(descriptors)}, with {arguments}.")
    return batches, restarts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=1000, help="kills and stops to send (default: 1000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=20, help="fail if it takes longer (default: 20)")
    options = parser.parse_args()
    logging.getLogger("tensorgen").setLevel(logging.ERROR)
    choose, deadline = random.Random(options.seed), time.monotonic() + 60 * options.minutes
    sent = 0
    usages = []
    with tempfile.TemporaryDirectory() as folder:
        cases = write_cases(Path(folder))
        for name, count in zip(itertools.cycle(cases), itertools.cycle([3, 8, 1, 2])):
            if sent >= options.signals or time.monotonic() > deadline:
                break
            variation = {"transform": choose.choice([None, jitter]), "cache_size": choose.choice([0, "2MiB"])}
            saboteur = Saboteur(choose.getrandbits(32), min(SIGNALS_A_LOADER, options.signals - sent))
            batches, restarts = soak(cases[name] | variation | {"seed": sent}, count, saboteur, deadline)
            sent += saboteur.sent
            usages.append(Usage.now())
            print(
                f"{name:16} {count} workers {saboteur.sent:3} signals {restarts:3} restarts {batches:8,} batches   "
                f"then {usages[-1].memory >> 20} MiB, {usages[-1].descriptors} open files",
                flush=True,
            )
            if workers():
                sys.exit(f"Processes were left: {workers()}")
    settled = usages[min(len(cases), len(usages)) - 1]
    if usages[-1].descriptors > usages[0].descriptors or usages[-1].memory > settled.memory * 1.1:
        sys.exit(f"Memory or open files grew, from {settled} to {usages[-1]}.")
    if sent < options.signals:
        sys.exit(f"Time ran out after {sent} signals.")
    print(f"{sent:,} signals: every stream was identical, no process was left, and memory and open files are level.")


if __name__ == "__main__":
    main()
