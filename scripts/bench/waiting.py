"""The share of each training step that is spent waiting for its batch, on a GPU if there is one."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.ours import loader_for
from bench.peers.around_h5py import H5pyBatches, torch_epochs
from bench.timing import Effort, isolated
from bench.workloads import WORKLOADS, Reads, warm_paths
from tensorgen import get_device
from tensorgen.devices.probes import ask_in_subprocess


def _shares(contender: str, paths: list[str], effort: Effort) -> tuple[list[float], float]:
    """Each round's share, against the same steps on one batch that is already on the device."""
    workload = WORKLOADS["images"]
    if contender == "DataLoader":
        epochs = torch_epochs(
            H5pyBatches(workload, paths, Reads.BY_SAMPLE), np.arange(workload.samples), workload.batch, pinned=True
        )
    import torch
    from torch import nn

    device = get_device("torch")
    if contender == "tensorgen":
        batches = loader_for(workload, paths).to_torch(device)
        epochs = lambda: batches  # noqa: E731
    width = 64 if device.kind == "gpu" else 4
    model = nn.Sequential(
        nn.Conv2d(3, width, 4, 4),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, 10),
    ).to(device.native)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.set_num_threads(1)

    def step_seconds(batches: Callable[[], Iterable[Any]]) -> float:
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - began < effort.seconds:
            for (x,), y in batches():
                x, y = x.to(device.native, non_blocking=True), y.to(device.native, non_blocking=True)
                loss = nn.functional.cross_entropy(model(x.permute(0, 3, 1, 2) / 255), y.flatten() % 10)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                steps += 1
            loss.item()  # Wait for the device.
        return (time.perf_counter() - began) / steps

    (x,), y = next(iter(epochs()))
    held = (x.to(device.native),), y.to(device.native)
    pairs = [
        (step_seconds(lambda: itertools.repeat(held, 128)), step_seconds(epochs)) for _ in range(effort.rounds + 1)
    ][1:]
    return [1 - alone / fed for alone, fed in pairs], statistics.median(alone for alone, _ in pairs)


def waits(data: Path, effort: Effort) -> Iterator[str]:
    paths = warm_paths(WORKLOADS["images"], data)
    sight = ask_in_subprocess("torch")
    gpus = () if isinstance(sight, str) else sight.gpus
    yield f"on {gpus[0]}" if gpus else "on the CPU, whose cores the workers share"
    for contender in "tensorgen", "DataLoader":
        shares, step = isolated(_shares, contender, paths, effort)
        yield (
            f"{contender}: {statistics.median(shares):.0%} of each step is spent waiting "
            f"({min(shares):.0%} to {max(shares):.0%}), with steps of {step * 1000:.1f} ms"
        )
