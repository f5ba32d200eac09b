"""Which device a framework is to use, and why it has no GPU where it has none."""

from __future__ import annotations

import importlib
import logging
import math
import os
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorgen.devices import probes
from tensorgen.devices.probes import CUDA, FRAMEWORKS, METAL, ROCM, Driver, FrameworkGpuInfo
from tensorgen.errors import ConfigError, DeviceError
from tensorgen.settings import one_of, whole_number
from tensorgen.util.text import counted

logger = logging.getLogger("tensorgen")

TITLES = {"tensorflow": "TensorFlow", "torch": "PyTorch", "jax": "JAX", CUDA: "CUDA", ROCM: "ROCm", METAL: "Metal"}

_VISIBILITY_VARIABLES = {
    CUDA: ["CUDA_VISIBLE_DEVICES"],
    ROCM: ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
}
_DEVICE_NAME = re.compile(r"/?(?:device:)?(?P<kind>cpu|gpu|tpu|cuda|rocm|mps|metal)(?::(?P<index>\d+))?", re.IGNORECASE)

# The frameworks that `warn_if_idle` has checked.
_warned: set[str] = set()


@dataclass(frozen=True)
class Device:
    """A CPU, a GPU or JAX's TPU, as one framework sees it. With no framework, it is that of whichever is handed it.

    >>> str(Device("gpu", 1, "torch", "cuda"))
    'gpu:1'

    Attributes:
        kind: "cpu", "gpu" or "tpu".
        index: Its number among those of its kind.
        framework: "tensorflow", "torch" or "jax".
        platform: For a GPU: "cuda", "rocm", "metal", or the name of another of JAX's plugins.
    """

    kind: Literal["cpu", "gpu", "tpu"]
    index: int = 0
    framework: str | None = None
    platform: str | None = None

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ("cpu", "gpu", "tpu"))
        whole_number("index", self.index, 0)
        if self.framework is not None:
            one_of("framework", self.framework, FRAMEWORKS)
            _require_known_kind(self.framework, self.kind)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    @property
    def native(self) -> Any:
        """What its framework calls it: for `model.to(...)`, `tf.device(...)` or `jax.device_put(...)`."""
        if self.framework == "tensorflow":
            return f"/{self.kind.upper()}:{self.index}"
        if self.framework == "torch":
            if self.kind == "cpu":
                return "cpu"
            return "mps" if self.platform == METAL else f"cuda:{self.index}"
        if self.framework is None:
            raise ConfigError("This Device belongs to no framework. Pass it through get_device(framework, device).")
        import jax

        return jax.local_devices(backend="cpu" if self.kind == "cpu" else None)[self.index]


class Diagnosis(NamedTuple):
    """The finding of `diagnose`: whether a framework has a GPU, and if not, why not."""

    #: "gpu", "tpu", "hidden", "cpu-only build", "no driver" or "unseen".
    state: str
    #: The same in sentences, for the user.
    explanation: str
    #: Whether the machine has a GPU that nobody has chosen to leave idle.
    gpu_left_idle: bool = False


def get_device(framework: str, device: Any = "auto") -> Device:
    """The device that a framework really has. "gpu" raises `DeviceError` where it has none, and never falls back.

    `device` is "auto", "cpu", "gpu", JAX's "tpu", one with an index like "gpu:1", a `Device`, or the framework's own.

    >>> get_device("jax", "cpu")
    Device(kind='cpu', index=0, framework='jax', platform=None)
    """
    one_of("framework", framework, FRAMEWORKS)
    kind, index = _parse_device(framework, device)
    _require_known_kind(framework, kind)
    try:
        if (framework, kind, index or 0) == ("torch", "cpu", 0):  # Asking starts CUDA, which a later fork cannot use.
            require_installed(framework)
            return Device("cpu", 0, framework)
        gpu_info = probes.ask_framework(framework)
    except ImportError as error:
        raise _not_installed(framework, error) from error
    if not (gpu_info.gpus or gpu_info.tpus or gpu_info.cpus):
        raise DeviceError(f"{TITLES[framework]} has no device at all. {gpu_info.error}")
    if kind == "auto":
        return _choose_automatically(framework, gpu_info)
    if kind == "tpu":
        if (index or 0) >= len(gpu_info.tpus):
            raise DeviceError(f"There is no tpu:{index or 0}: JAX has {counted(len(gpu_info.tpus), 'TPU')}.")
        return Device("tpu", index or 0, framework)
    if kind != "cpu" and not gpu_info.gpus:
        raise DeviceError(f"A GPU was asked for. {diagnose(framework, gpu_info, probes.ask_driver()).explanation}")
    if kind in (ROCM, METAL) and kind != gpu_info.build:  # PyTorch says "cuda" for AMD's cards too.
        raise DeviceError(f"{TITLES[kind]} was asked for. {diagnose(framework, gpu_info, None).explanation}")
    kind = "cpu" if kind == "cpu" else "gpu"
    if index is None:
        index = gpu_info.current if kind == "gpu" else 0
    count = len(gpu_info.gpus) if kind == "gpu" else gpu_info.cpus
    if index >= count:
        raise DeviceError(f"There is no {kind}:{index}: {TITLES[framework]} has {counted(count, kind.upper())}.")
    return Device("gpu", index, framework, gpu_info.build) if kind == "gpu" else Device("cpu", index, framework)


def _require_known_kind(framework: str, kind: str) -> None:
    if kind == "tpu" and framework != "jax":
        raise ConfigError(
            f"Only JAX is given batches on a TPU. For {TITLES[framework]}, ask for 'cpu', and let it move them there."
        )


def require_installed(framework: str) -> None:
    try:
        importlib.import_module(framework)
    except ImportError as error:
        raise _not_installed(framework, error) from error


def _not_installed(framework: str, error: ImportError) -> ConfigError:
    return ConfigError(f"{TITLES[framework]} cannot be imported ({error}). Run: pip install {framework}")


def diagnose(framework: str, gpu_info: FrameworkGpuInfo, driver: Driver | None) -> Diagnosis:
    """Say which GPUs a framework has, or why it has none, from its own answer and the driver's."""
    title = f"{TITLES[framework]} {gpu_info.version}"
    names = ", ".join(dict.fromkeys(gpu_info.gpus or gpu_info.tpus))
    if gpu_info.gpus:
        platform = TITLES.get(gpu_info.build or CUDA, gpu_info.build)
        return Diagnosis("gpu", f"{title} has {counted(len(gpu_info.gpus), 'GPU')} through {platform}: {names}.")
    if gpu_info.tpus:
        return Diagnosis("tpu", f"{title} has no GPU, but {counted(len(gpu_info.tpus), 'TPU')}: {names}.")
    hiding_setting = gpu_info.hidden_by or (
        hidden_by(driver.platform, driver.cards) if driver else hidden_by(gpu_info.build)
    )
    if hiding_setting and (gpu_info.build or driver):
        also = "" if gpu_info.build else " It is a CPU-only build as well."
        return Diagnosis("hidden", f"{title} has no GPU, since {hiding_setting} hides them all.{also}")
    driver_sees = "" if driver is None else f"The {TITLES[driver.platform]} driver sees {counted(driver.cards, 'GPU')}"
    if gpu_info.build is None:
        cure = f" {driver_sees}, so install a build for that." if driver else " No driver sees a GPU either."
        return Diagnosis("cpu-only build", f"{title} is a CPU-only build.{cure}", gpu_left_idle=driver is not None)
    if driver is None:
        return Diagnosis(
            "no driver",
            f"{title} is built for {TITLES[gpu_info.build]}, but there is no driver for a GPU here. "
            "In a container, the GPU must be passed in.",
        )
    cause = f"It is built for {TITLES[gpu_info.build]}." if gpu_info.build != driver.platform else gpu_info.error
    cause = cause or "Its libraries may be missing, or newer than the driver; its own log says which."
    return Diagnosis("unseen", f"{driver_sees}, but {title} does not. {cause}", gpu_left_idle=True)


def hidden_by(platform: str | None, cards: float = math.inf) -> str:
    """The setting in the environment that leaves no GPU of that platform visible, if there is one."""
    for name in _VISIBILITY_VARIABLES.get(platform or "", []):
        if (value := os.environ.get(name)) is None:
            continue
        # The list ends at its first entry that names no card.
        first = re.match(r"\s*(?:(?P<index>\d+)|GPU-|MIG-)", value)
        if first is None or int(first["index"] or 0) >= cards:
            return f"{name}={value!r}"
    return ""


def warn_if_idle(framework: str) -> None:
    """Warn once if a framework will use the CPU beside a GPU. The framework is asked only if a driver has one."""
    if framework in FRAMEWORKS and framework not in _warned:
        _warned.add(framework)
        driver = probes.ask_driver()
        if driver is None:
            return
        diagnosis = diagnose(framework, probes.ask_framework(framework), driver)
        if diagnosis.gpu_left_idle:
            logger.warning("Training will run on the CPU. %s", diagnosis.explanation)


def _choose_automatically(framework: str, gpu_info: FrameworkGpuInfo) -> Device:
    """The device for "auto": the framework's current GPU, its first TPU, or else the CPU. The choice is logged."""
    if gpu_info.gpus:
        diagnosis = diagnose(framework, gpu_info, None)
        device = Device("gpu", gpu_info.current, framework, gpu_info.build)
    elif gpu_info.tpus:
        diagnosis = diagnose(framework, gpu_info, None)
        device = Device("tpu", 0, framework)
    else:
        diagnosis = diagnose(framework, gpu_info, probes.ask_driver())
        device = Device("cpu", 0, framework)
    logger.log(
        logging.WARNING if diagnosis.gpu_left_idle else logging.INFO, "Using %s. %s", device, diagnosis.explanation
    )
    return device


def _parse_device(framework: str, device: Any) -> tuple[str, int | None]:
    """The kind that a `device` argument names ("auto", a `Device`'s or a platform), and its index if it has one."""
    if isinstance(device, Device):
        if device.framework not in (None, framework):
            raise ConfigError(f"{device!r} is another framework's, and says nothing of what {TITLES[framework]} has.")
        return device.kind, device.index
    if isinstance(device, str) and device == "auto":
        return "auto", None
    if framework == "jax" and hasattr(device, "client"):
        kind = device.platform if device.platform in ("cpu", "tpu") else "gpu"
        return kind, device.client.local_devices().index(device)
    if match := _DEVICE_NAME.fullmatch(str(getattr(device, "name", device))):
        index = None if match["index"] is None else int(match["index"])
        return match["kind"].lower().replace("mps", METAL), index
    raise ConfigError(f"device must be 'auto', 'cpu', 'gpu', 'tpu', one such as 'gpu:1', or a Device, not {device!r}.")
