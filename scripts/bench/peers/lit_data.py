"""LitData on its own chunks, in a local folder or in a bucket.

A sample is stored as plain bytes, which LitData has the least to do for, and the work is done a batch at a time.
"""

from __future__ import annotations

import importlib
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from bench.peers.conversion import records
from bench.timing import Epochs
from bench.workloads.base import WORKERS, Workload
from bench.workloads.images import Jpeg

# LitData's default is 64 MB. Each worker takes whole chunks, and smaller ones share these files out more evenly.
_CHUNK_BYTES = "16MB"


def import_litdata() -> Any:
    """The package, with its check for a newer version turned off. It reads that setting once, when it is imported."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    return importlib.import_module("litdata")


def convert(paths: list[str], folder: Path) -> None:
    # This is the writer that `litdata.optimize` uses, without the processes and the cloud features around it.
    cache = import_litdata().streaming.Cache(str(folder), chunk_bytes=_CHUNK_BYTES)
    for number, record in enumerate(itertools.chain.from_iterable(map(records, paths))):
        cache[number] = record
    cache.done()
    cache.merge()


def epochs(workload: Workload, files: list[str], **dataset_arguments: Any) -> Epochs:
    litdata = import_litdata()
    import torch

    work = workload.tuned_collate(files)

    def collate(samples: list[tuple[bytes, int]]) -> Any:
        stored, labels = zip(*samples, strict=True)
        if isinstance(workload, Jpeg):
            x = work(stored)
        else:
            x = work(np.frombuffer(bytearray().join(stored), workload.dtype).reshape(-1, *workload.shape))
        return [torch.from_numpy(x)], torch.from_numpy(np.array(labels))

    torch.set_num_threads(1)
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(os.path.dirname(files[0]), shuffle=True, **dataset_arguments),
        batch_size=workload.batch,
        num_workers=WORKERS,
        collate_fn=collate,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return lambda: loader
