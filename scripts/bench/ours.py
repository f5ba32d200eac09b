"""tensorgen on a workload."""

from __future__ import annotations

import logging
import time
from typing import Any

import numpy as np

from bench.timing import Effort, Rate, steady_rate, timed_epoch
from bench.workloads import SHUFFLE_BUFFER, WORKERS, Workload, drop_from_page_cache
from tensorgen import Loader


def loader_for(workload: Workload, paths: list[str], **changes: Any) -> Loader:
    # The design's small buffer draws a warning about mixing, which would only clutter the table.
    logging.getLogger("tensorgen").setLevel(logging.ERROR)
    settings: dict[str, Any] = {"batch_size": workload.batch, "num_workers": WORKERS, "shuffle_buffer": SHUFFLE_BUFFER}
    return Loader(paths, workload.inputs, "y", seed=0, **settings | changes)


def warm_rate(workload: Workload, paths: list[str], effort: Effort, workers: int = WORKERS) -> Rate:
    with loader_for(workload, paths, num_workers=workers) as loader:
        return steady_rate(lambda: loader, np.arange(workload.samples), effort)


def cold_rate(workload: Workload, paths: list[str]) -> float:
    """The first epoch, including the start of the workers. The index is cached, as on every run but the first."""
    loader_for(workload, paths).close()
    drop_from_page_cache(paths)
    began = time.perf_counter()
    with loader_for(workload, paths) as loader:
        start = time.perf_counter() - began
        return workload.samples / (start + timed_epoch(lambda: loader, np.arange(workload.samples)))
