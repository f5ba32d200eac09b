"""The warnings for a `Samples` that is used as the dataset of PyTorch's own `DataLoader`."""

from __future__ import annotations

import logging
import mmap
import sys
import time
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

from tensorgen.samples.mixture import Mixture

logger = logging.getLogger("tensorgen")

_LONG_SECONDS = 1.0


def in_data_loader_worker() -> bool:
    """Whether this process is a worker of PyTorch's `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


class DatasetWarnings:
    """The warnings about what a mixture loses if it is read by indices, which come once among all processes.

    Forked workers share a flag in memory. Of spawned ones, only the first is sent the warnings.
    """

    def __init__(self, warnings: list[str]) -> None:
        self._warnings = warnings
        self._is_given = mmap.mmap(-1, 1) if warnings else None

    @classmethod
    def of(cls, mixture: Mixture) -> DatasetWarnings:
        warnings = []
        if augmented := [name for sample_set in mixture.sample_sets for name in sample_set.augments]:
            warnings.append(
                f"{augmented[0]!r} has random ops or augment, but samples that are read by their indices, as a "
                "DataLoader does, are not augmented. To train on augmented ones, use "
                "Loader(samples, augment=True).to_torch(). For evaluation, use a Loader with augment=False."
            )
        if mixture.counts is not None and any(
            0 < count < len(component) for count, component in zip(mixture.counts, mixture.components, strict=True)
        ):
            warnings.append(
                "These samples are drawn anew for each epoch, but their indices always give the first epoch's, so a "
                "DataLoader never sees the others. Use Loader(samples).to_torch(), or give the DataLoader all the "
                "samples and a sampler, such as WeightedRandomSampler."
            )
        return cls(warnings)

    def __reduce__(self) -> tuple[Any, ...]:
        is_due = self._is_given is not None and not self._is_given[0]
        if self._is_given is not None and get_spawning_popen() is not None:
            self._is_given[0] = True
        return DatasetWarnings, (self._warnings if is_due else [],)

    def give(self) -> None:
        if self._is_given is not None and not self._is_given[0]:
            self._is_given[0] = True
            for warning in self._warnings:
                logger.warning("%s", warning)


def timed_figures(standardized: Callable[[], Mixture]) -> Mixture:
    """Call `standardized`, and warn if that takes long in a `DataLoader`'s worker, which cannot share its figures."""
    began = time.monotonic()
    mixture = standardized()
    seconds = time.monotonic() - began
    if seconds > _LONG_SECONDS and in_data_loader_worker():
        logger.warning(
            "This DataLoader worker spent %.0f s computing normalization statistics, as every new worker will. To "
            "compute them once, look at samples.figures before the DataLoader starts.",
            seconds,
        )
    return mixture
