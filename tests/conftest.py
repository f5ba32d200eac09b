import logging
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from bench.object_server import ObjectServer
from support import CORPUS, write_shards

# On a GPU, each of these frameworks would otherwise take most of the memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def requests_stay_on_loopback():
    """A request for any other host goes to a proxy that refuses it, so a URL with no endpoint cannot reach a cloud."""
    with socket.socket() as refusing, pytest.MonkeyPatch.context() as patch:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}.items():
            patch.setenv(name, value)
            patch.setenv(name.upper(), value)
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TENSORGEN_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def calls_are_printed_for_keras(monkeypatch):
    """The commands print a call for the framework that is installed, and the tests' environments differ in that."""
    monkeypatch.setattr("tensorgen.tools.pasted_code.installed_framework", lambda: "keras")


@pytest.fixture(autouse=True)
def no_plugin_path(monkeypatch):
    """Importing netCDF4 sets this to its own filters, which the processes of later tests would then load."""
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)  # A loader with no seed draws one from here.


@pytest.fixture(autouse=True)
def log_level_is_put_back():
    """The benchmark turns warnings off, which would hide them from the tests that come after its own."""
    logger = logging.getLogger("tensorgen")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(autouse=True)
def no_worker_is_left(tensorgen_no_leaks):
    pass


@pytest.fixture
def shards(tmp_path):
    """100 samples in three contiguous shards."""
    return write_shards(tmp_path / "shards")


@pytest.fixture
def short_folder():
    """A folder whose path is short enough to hold sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def corpus():
    if not CORPUS.is_dir():
        pytest.skip(f"the public files are not at {CORPUS}")
    return CORPUS


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An object store on loopback, whose bucket `bucket` is `store.folder`. No real credentials are in reach."""
    pytest.importorskip("obstore")
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "HF_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with ObjectServer(tmp_path / "store") as server:
        server.folder = server.root / "bucket"
        server.folder.mkdir(parents=True)
        yield server
