"""Simulated GPUs, so that code which chooses a device can be tested on any machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

from tensorgen.devices import device, probes
from tensorgen.devices.probes import Driver, FrameworkGpuInfo


@contextlib.contextmanager
def simulated_gpus(cards: int = 1, platform: str = "cuda", **frameworks: int | None) -> Iterator[None]:
    """Pretend, within a `with` block, that the driver has so many `cards` and that each framework sees them all.

    `torch=0` makes that framework see none, and `torch=None` makes it a CPU-only build. The same goes for
    `tensorflow` and `jax`. Only the choice of a device and its diagnosis are simulated: no tensor can go there.
    """
    if unknown := frameworks.keys() - set(probes.FRAMEWORKS):
        raise TypeError(f"simulated_gpus knows no framework {min(unknown)!r}.")

    def gpu_info(name: str) -> FrameworkGpuInfo:
        count = frameworks.get(name, cards)
        if count is None:  # A CPU-only build
            return FrameworkGpuInfo("(simulated)", None, ())
        if device.hidden_by(platform, cards):
            count = 0
        return FrameworkGpuInfo("(simulated)", platform, ("simulated GPU",) * count)

    with (
        mock.patch.multiple(
            probes,
            ask_framework=gpu_info,
            ask_in_subprocess=gpu_info,
            ask_driver=lambda: Driver(platform, cards) if cards else None,
        ),
        mock.patch.object(device, "_warned", set()),
    ):
        yield
