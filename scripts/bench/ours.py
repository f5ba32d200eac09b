"""tensorgen on a workload."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import numpy as np

from bench.page_cache import drop_from_page_cache
from bench.timing import Effort, Epochs, Rate, first_epoch_rate, steady_rate
from bench.workloads import SHUFFLE_BUFFER, WORKERS, Workload
from tensorgen import Loader


def loader_for(workload: Workload, paths: list[str], **changes: Any) -> Loader:
    # The small buffer draws a warning about mixing, which would only clutter the table.
    logging.getLogger("tensorgen").setLevel(logging.ERROR)
    settings: dict[str, Any] = {"batch_size": workload.batch, "num_workers": WORKERS, "shuffle_buffer": SHUFFLE_BUFFER}
    return Loader(workload.source(paths), seed=0, **workload.arguments() | settings | changes)


def warm_rate(workload: Workload, paths: list[str], effort: Effort, workers: int = WORKERS) -> Rate:
    with loader_for(workload, paths, num_workers=workers) as loader:
        return steady_rate(lambda: loader, np.arange(workload.samples), effort, workload.check(paths))


def cold_rate(workload: Workload, paths: list[str], effort: Effort) -> Rate:
    """The first epoch, with the start of the loader and its workers. The index is cached, as on every later run."""
    loader_for(workload, paths).close()
    check = workload.check(paths)
    drop_from_page_cache(paths)
    with contextlib.ExitStack() as stack:

        def start() -> Epochs:
            loader = stack.enter_context(loader_for(workload, paths))
            return lambda: loader

        return first_epoch_rate(start, np.arange(workload.samples), workload.samples, check)
