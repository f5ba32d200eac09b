"""Fixtures for suites that use tensorgen. Until a test takes one, nothing more than this is imported."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tensorgen.devices.device import Device

_VARIABLE, _FIXTURE, _MARK = "TENSORGEN_TEST_DEVICES", "tensorgen_device", "tensorgen_framework"
_KINDS = ("cpu", "gpu")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK}(name): the framework that {_FIXTURE} is asked of")
    config.addinivalue_line("markers", f"{_FIXTURE}: set on every test that takes that fixture")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _FIXTURE in metafunc.fixturenames:
        kinds = _asked_for() or ["cpu", *["gpu"] * _has_gpu(_framework(metafunc.definition))]
        marked = [pytest.param(kind, marks=getattr(pytest.mark, _FIXTURE)) for kind in kinds]
        metafunc.parametrize(_FIXTURE, marked, indirect=True)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """A framework's mark on one parameter is seen only now."""

    def is_wanted(item: pytest.Item) -> bool:
        kind = getattr(getattr(item, "callspec", None), "params", {}).get(_FIXTURE)
        return kind != "gpu" or bool(_asked_for()) or _has_gpu(_framework(item))

    items[:] = filter(is_wanted, items)


@pytest.fixture
def tensorgen_device(request: pytest.FixtureRequest) -> Device:
    """A `Device`. The test is made once for each kind that there is, or that TENSORGEN_TEST_DEVICES names."""
    from tensorgen.devices.device import Device, get_device
    from tensorgen.errors import DeviceError

    causes = []
    for framework in [named] if (named := _framework(request.node)) else _installed() if request.param == "gpu" else []:
        try:
            device = get_device(framework, request.param)
        except DeviceError as error:
            causes.append(str(error))
        else:
            return device if named else Device("gpu", platform=device.platform)
    if request.param == "gpu":
        pytest.fail("\n".join(causes) or "A GPU was asked for, but no framework is installed.", pytrace=False)
    return Device("cpu")


@pytest.fixture
def tensorgen_no_leaks() -> Iterator[None]:
    """Fails a test that leaves workers behind. A loader that nothing refers to any more has left none."""
    before = _workers()
    yield
    if _workers() - before:
        gc.collect()
    if left := _workers() - before:
        pytest.fail(
            f"The test left {len(left)} tensorgen workers running: {sorted(left)}. Close its loaders.", pytrace=False
        )


def _asked_for() -> list[str]:
    value = os.environ.get(_VARIABLE, "")
    names = set(value.lower().replace("both", ",".join(_KINDS)).replace(",", " ").split())
    if not names <= set(_KINDS):
        pytest.fail(f"{_VARIABLE} must be cpu, gpu or cpu,gpu, not {value!r}.", pytrace=False)
    return [kind for kind in _KINDS if kind in names]


def _framework(node: pytest.Item) -> str | None:
    mark = node.get_closest_marker(_MARK)
    return None if mark is None else str(mark.args[0])


def _installed() -> list[str]:
    from importlib.util import find_spec

    from tensorgen.devices.probes import FRAMEWORKS

    return list(filter(find_spec, FRAMEWORKS))


def _has_gpu(framework: str | None) -> bool:
    """No framework is imported on a machine with no GPU."""
    from tensorgen.devices import probes

    if probes.ask_driver() is None:
        return False
    return any(probes.ask_framework(name).gpus for name in _installed() if framework in (None, name))


def _workers() -> set[int]:
    import psutil

    found = set()
    for child in psutil.Process().children():
        try:
            found |= {child.pid} if "tensorgen_workers" in child.cmdline() else set()
        except psutil.Error:
            continue
    return found
