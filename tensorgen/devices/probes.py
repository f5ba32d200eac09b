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

_SMI_SECONDS = 10
_IMPORT_SECONDS = 120


class FrameworkGpuInfo(NamedTuple):
    """A framework's own account of its build and its devices."""

    version: str
    #: The kind of GPU that it was built for, or None for a CPU-only build.
    build: str | None
    #: The names of the GPUs that it can use.
    gpus: tuple[str, ...] = ()
    #: How many CPU devices it has. More than one are simulated.
    cpus: int = 1
    #: Its own setting that hides the GPUs, if there is one.
    hidden_by: str = ""
    #: The error that it met while looking for devices, if any.
    error: str = ""
    #: The GPU that the program has chosen for itself.
    current: int = 0
    #: The names of the TPUs that it can use. Only JAX is asked.
    tpus: tuple[str, ...] = ()


class Driver(NamedTuple):
    """A GPU driver on this machine, and how many cards it offers, whatever any framework sees."""

    #: `CUDA`, `ROCM` or `METAL`.
    platform: str
    cards: int


def ask_framework(name: str) -> FrameworkGpuInfo:
    """Import a framework and ask it for its devices. Raises `ImportError` if it is not installed."""
    return _ASK[name](importlib.import_module(name))


def ask_in_subprocess(name: str) -> FrameworkGpuInfo | str:
    """Run `ask_framework` in another process, and return its answer or else why there is none.

    Frameworks print much as they start, and may crash.
    """
    try:
        command = [sys.executable, "-m", "tensorgen.devices.probes", name]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_IMPORT_SECONDS} s"
    if result.returncode:
        error_lines = result.stderr.strip().splitlines()
        return error_lines[-1] if error_lines else f"it ended with status {result.returncode}"
    version, build, gpus, *rest, tpus = json.loads(result.stdout.splitlines()[-1])
    return FrameworkGpuInfo(version, build, tuple(gpus), *rest)._replace(tpus=tuple(tpus))


def ask_driver() -> Driver | None:
    """The cards that a driver offers to this process, whatever the environment hides."""
    cards = len(glob.glob("/dev/nvidia[0-9]*")) or _listed_by_nvidia_smi()
    if cards:
        return Driver(CUDA, cards)
    if os.path.exists("/dev/kfd"):
        nodes = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties")
        # CPUs are nodes too, but have no SIMD units.
        cards = sum(1 for node in nodes if re.search(r"simd_count [1-9]", _text_of(node)))
        if cards:
            return Driver(ROCM, cards)
    return Driver(METAL, 1) if sys.platform == "darwin" and platform.machine() == "arm64" else None


def _listed_by_nvidia_smi() -> int:
    """How many cards `nvidia-smi` lists, for machines with no device files, as under WSL."""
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
    """Whether the name of any installed distribution matches a regular expression."""
    names = (str(distribution.name).lower().replace("_", "-") for distribution in metadata.distributions())
    return any(re.fullmatch(pattern, name) for name in names)


def _ask_torch(torch: Any) -> FrameworkGpuInfo:
    if torch.backends.mps.is_built():
        return FrameworkGpuInfo(torch.__version__, METAL, ("Apple GPU",) if torch.backends.mps.is_available() else ())
    build = None
    if torch.version.hip:  # PyTorch reaches AMD's cards through torch.cuda too.
        build = ROCM
    elif torch.version.cuda:
        build = CUDA
    try:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        names = tuple(map(torch.cuda.get_device_name, range(count)))
        return FrameworkGpuInfo(torch.__version__, build, names, current=torch.cuda.current_device() if count else 0)
    except (RuntimeError, AssertionError) as error:
        return FrameworkGpuInfo(torch.__version__, build, error=str(error))


def _ask_tensorflow(tf: Any) -> FrameworkGpuInfo:
    present = tf.config.list_physical_devices("GPU")
    visible = tf.config.get_visible_devices("GPU")
    build = None
    if tf.test.is_built_with_rocm():
        build = ROCM
    elif tf.test.is_built_with_cuda():
        build = CUDA
    elif present:  # A plugin adds Apple's GPU to a CPU-only build.
        build = METAL

    def logical_names(physical_devices: list[Any]) -> list[str]:
        """A name for each logical device. Having TensorFlow list those would forbid configuring them."""
        names = []
        for device in physical_devices:
            configured = tf.config.get_logical_device_configuration(device)
            count = len(configured) if configured else 1
            names += [tf.config.experimental.get_device_details(device).get("device_name", "GPU")] * count
        return names

    gpus = tuple(logical_names(visible))
    cpus = len(logical_names(tf.config.get_visible_devices("CPU")))
    hidden_by = "tf.config.set_visible_devices" if present and not visible else ""
    return FrameworkGpuInfo(tf.__version__, build, gpus, cpus, hidden_by)


def _ask_jax(jax: Any) -> FrameworkGpuInfo:
    plugins = {CUDA: r"jax-cuda\d*-plugin", ROCM: r"jax-rocm\d*-plugin", METAL: "jax-metal"}
    build = next((kind for kind, pattern in plugins.items() if _installed(pattern)), None)
    hidden_by = "JAX_PLATFORMS=cpu" if jax.config.jax_platforms == "cpu" else ""
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # Then it has no CPU either.
        cause = str(error) or f"No back end starts with JAX_PLATFORMS={jax.config.jax_platforms}."
        return FrameworkGpuInfo(jax.__version__, build, cpus=0, error=cause)
    cpus = 0
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        cpus = len(jax.local_devices(backend="cpu"))
    names = tuple(device.device_kind for device in devices)
    default = devices[0].platform.lower() if devices else "cpu"
    if default == "cpu":
        return FrameworkGpuInfo(jax.__version__, build, (), cpus, hidden_by)
    if default == "tpu":
        return FrameworkGpuInfo(jax.__version__, build, (), cpus, tpus=names)
    # Any other plugin's accelerator counts as a GPU, under its own platform's name.
    return FrameworkGpuInfo(jax.__version__, (build or CUDA) if default == "gpu" else default, names, cpus, hidden_by)


_ASK: dict[str, Callable[[Any], FrameworkGpuInfo]] = {
    "tensorflow": _ask_tensorflow,
    "torch": _ask_torch,
    "jax": _ask_jax,
}
FRAMEWORKS = tuple(_ASK)

if __name__ == "__main__":
    print(json.dumps(ask_framework(sys.argv[1])))
