"""Asking a framework, and the machine's drivers, what GPUs there are. Nothing here draws a conclusion.

Run as a module with a framework's name, it prints that framework's answer as JSON.
"""

from __future__ import annotations

import contextlib
import glob
import importlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

CUDA, ROCM, METAL = "cuda", "rocm", "metal"

_SMI_SECONDS, _IMPORT_SECONDS = 10, 120


class FrameworkGpuInfo(NamedTuple):
    """What a framework says of itself."""

    version: str
    #: The kind of GPU that it was built for, or None for a CPU-only build.
    build: str | None
    #: The names of the GPUs that it can use.
    gpus: tuple[str, ...] = ()
    #: How many CPU devices it has. More than one are simulated.
    cpus: int = 1
    #: Its own setting that hides the GPUs, or the error that it met.
    hidden_by: str = ""
    error: str = ""
    #: The GPU that the program has chosen for itself.
    current: int = 0


class Driver(NamedTuple):
    platform: str
    cards: int


def ask_framework(name: str) -> FrameworkGpuInfo:
    """It raises ImportError if the framework is not installed."""
    return _ASK[name](importlib.import_module(name))


def ask_in_subprocess(name: str) -> FrameworkGpuInfo | str:
    """The same in another process, or else why there is no answer. Frameworks are loud, and may crash."""
    try:
        command = [sys.executable, "-m", "tensorgen.devices.probes", name]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_IMPORT_SECONDS} s"
    if result.returncode:
        return (result.stderr.strip().splitlines() or [f"it ended with status {result.returncode}"])[-1]
    version, build, gpus, *rest = json.loads(result.stdout.splitlines()[-1])
    return FrameworkGpuInfo(version, build, tuple(gpus), *rest)


def ask_driver() -> Driver | None:
    """The cards that a driver offers to this process, whatever the environment hides."""
    if cards := len(glob.glob("/dev/nvidia[0-9]*")) or _listed_by_nvidia_smi():
        return Driver(CUDA, cards)
    if os.path.exists("/dev/kfd"):
        nodes = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")
        if cards := sum(bool(re.search(r"simd_count [1-9]", _text_of(node))) for node in nodes):
            return Driver(ROCM, cards)
    return Driver(METAL, 1) if sys.platform == "darwin" and platform.machine() == "arm64" else None


def _listed_by_nvidia_smi() -> int:
    """For where there are no device files, as under WSL."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            result = subprocess.run([program, "-L"], capture_output=True, check=True, timeout=_SMI_SECONDS)
            return len(re.findall(rb"^GPU ", result.stdout, re.MULTILINE))
    return 0


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read()
    return ""


def _installed(pattern: str) -> bool:
    names = (str(each.name).lower().replace("_", "-") for each in metadata.distributions())
    return any(re.fullmatch(pattern, name) for name in names)


def _ask_torch(torch: Any) -> FrameworkGpuInfo:
    if torch.backends.mps.is_built():
        return FrameworkGpuInfo(torch.__version__, METAL, ("Apple GPU",) * torch.backends.mps.is_available())
    # PyTorch reaches AMD's cards through torch.cuda too.
    build = ROCM if torch.version.hip else CUDA if torch.version.cuda else None
    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        names = tuple(map(torch.cuda.get_device_name, range(count)))
        return FrameworkGpuInfo(torch.__version__, build, names, current=torch.cuda.current_device() if count else 0)
    except (RuntimeError, AssertionError) as error:
        return FrameworkGpuInfo(torch.__version__, build, error=str(error))


def _ask_tensorflow(tf: Any) -> FrameworkGpuInfo:
    build = ROCM if tf.test.is_built_with_rocm() else CUDA if tf.test.is_built_with_cuda() else None
    present, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    build = build or (METAL if present else None)  # A plugin adds Apple's GPU to a CPU-only build.

    def logical(devices: list[Any]) -> list[str]:  # Listing the logical devices would forbid configuring them.
        counts = [len(tf.config.get_logical_device_configuration(each) or [each]) for each in devices]
        details = [tf.config.experimental.get_device_details(each) for each in devices]
        return [
            each.get("device_name", "GPU") for each, count in zip(details, counts, strict=True) for _ in range(count)
        ]

    hidden_by = "tf.config.set_visible_devices" if present and not visible else ""
    return FrameworkGpuInfo(
        tf.__version__, build, tuple(logical(visible)), len(logical(tf.config.get_visible_devices("CPU"))), hidden_by
    )


def _ask_jax(jax: Any) -> FrameworkGpuInfo:
    plugins = {CUDA: r"jax-cuda\d*-plugin", ROCM: r"jax-rocm\d*-plugin", METAL: "jax-metal"}
    build = next((kind for kind, pattern in plugins.items() if _installed(pattern)), None)
    hidden_by = "JAX_PLATFORMS=cpu" if jax.config.jax_platforms == "cpu" else ""
    try:
        gpus = [each for each in jax.local_devices() if each.platform.lower() in ("gpu", CUDA, ROCM, METAL)]
    except (RuntimeError, AssertionError) as error:  # Then it has no CPU either.
        cause = str(error) or f"No back end starts with JAX_PLATFORMS={jax.config.jax_platforms}."
        return FrameworkGpuInfo(jax.__version__, build, cpus=0, error=cause)
    cpus = 0
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        cpus = len(jax.local_devices(backend="cpu"))
    return FrameworkGpuInfo(
        jax.__version__, build or (CUDA if gpus else None), tuple(each.device_kind for each in gpus), cpus, hidden_by
    )


_ASK: dict[str, Callable[[Any], FrameworkGpuInfo]] = {
    "tensorflow": _ask_tensorflow,
    "torch": _ask_torch,
    "jax": _ask_jax,
}
FRAMEWORKS = tuple(_ASK)

if __name__ == "__main__":
    print(json.dumps(ask_framework(sys.argv[1])))
