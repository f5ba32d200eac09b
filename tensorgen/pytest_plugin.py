"""The pytest plugin: fixtures for suites that use tensorgen.

pytest loads it in every run, so it imports the rest of tensorgen only when a test takes a fixture.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tensorgen.devices.device import Device

_DEVICES_VARIABLE = "TENSORGEN_TEST_DEVICES"
_FIXTURE = "tensorgen_device"
_FRAMEWORK_MARK = "tensorgen_framework"
_KINDS = ("cpu", "gpu")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_FRAMEWORK_MARK}(name): the framework that {_FIXTURE} is asked of")
    config.addinivalue_line("markers", f"{_FIXTURE}: set on every test that takes that fixture")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make each test that takes `tensorgen_device` run once for each kind of device."""
    if _FIXTURE in metafunc.fixturenames:
        kinds = _requested_kinds()
        if not kinds:
            kinds = ["cpu", "gpu"] if _has_gpu(_marked_framework(metafunc.definition)) else ["cpu"]
        marked = [pytest.param(kind, marks=getattr(pytest.mark, _FIXTURE)) for kind in kinds]
        metafunc.parametrize(_FIXTURE, marked, indirect=True)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Drop the GPU cases whose framework has no GPU. A framework's mark on one parameter is not visible any earlier."""

    def is_wanted(item: pytest.Item) -> bool:
        kind = getattr(getattr(item, "callspec", None), "params", {}).get(_FIXTURE)
        return kind != "gpu" or bool(_requested_kinds()) or _has_gpu(_marked_framework(item))

    items[:] = filter(is_wanted, items)


@pytest.fixture
def tensorgen_device(request: pytest.FixtureRequest) -> Device:
    """The `Device` to test on. The test runs once for each kind that there is, or that TENSORGEN_TEST_DEVICES names."""
    from tensorgen.devices.device import Device, get_device
    from tensorgen.errors import DeviceError

    named = _marked_framework(request.node)
    if named:
        frameworks = [named]
    elif request.param == "gpu":
        frameworks = _installed_frameworks()
    else:
        frameworks = []
    causes = []
    for framework in frameworks:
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
    before = _worker_pids()
    yield
    if _worker_pids() - before:
        gc.collect()
    if leaked := _worker_pids() - before:
        pytest.fail(
            f"The test left {len(leaked)} tensorgen workers running: {sorted(leaked)}. Close its loaders.",
            pytrace=False,
        )


def _requested_kinds() -> list[str]:
    """Return the kinds of device that TENSORGEN_TEST_DEVICES names, which are none if it is not set."""
    value = os.environ.get(_DEVICES_VARIABLE, "")
    names = set(value.lower().replace("both", ",".join(_KINDS)).replace(",", " ").split())
    if not names <= set(_KINDS):
        pytest.fail(f"{_DEVICES_VARIABLE} must be cpu, gpu or cpu,gpu, not {value!r}.", pytrace=False)
    return [kind for kind in _KINDS if kind in names]


def _marked_framework(node: pytest.Item) -> str | None:
    mark = node.get_closest_marker(_FRAMEWORK_MARK)
    return None if mark is None else str(mark.args[0])


def _installed_frameworks() -> list[str]:
    from importlib.util import find_spec

    from tensorgen.devices.probes import FRAMEWORKS

    return list(filter(find_spec, FRAMEWORKS))


def _has_gpu(framework: str | None) -> bool:
    """Whether the framework sees a GPU or, with None, whether any does. It imports no framework without a driver."""
    from tensorgen.devices import probes

    if probes.ask_driver() is None:
        return False
    return any(probes.ask_framework(name).gpus for name in _installed_frameworks() if framework in (None, name))


def _worker_pids() -> set[int]:
    import psutil

    pids = set()
    for child in psutil.Process().children():
        try:
            if "tensorgen_workers" in child.cmdline():
                pids.add(child.pid)
        except psutil.Error:
            continue
    return pids
