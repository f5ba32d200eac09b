"""A wheel, a source archive and a git URL each install outside the checkout and train, with a compiler and without."""

import os
import shutil
import subprocess

import pytest

from support import ROOT, run_python, run_script, write_shards

pytestmark = pytest.mark.slow

TRAIN = """
    import numpy as np, tensorgen
    from tensorgen import Field, Loader, kernels

    weight = 0.0
    with Loader("shards", Field("x", standardize=True), Field("y", standardize=True), seed=0, num_workers=1) as loader:
        for _ in range(10):
            for x, y in loader:
                x = x.mean(axis=(1, 2))
                weight -= 0.5 * np.mean((weight * x - y) * x)
    print(tensorgen.__file__, kernels.KIND, f"{weight:.1f}")
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip is given for each kind of install, from a copy of the checkout with nothing built in it."""
    folder = tmp_path_factory.mktemp("sources")
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "*.so", "build", "site", "__pycache__")
    copy = shutil.copytree(ROOT, folder / "copy", ignore=ignored)
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in ("init",), ("add", "."), (*identity, "commit", "--message", "All"):
        subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
    # This builds the archive, and then the wheel from that.
    run_python("-m", "build", "--no-isolation", "--outdir", folder, copy)
    return {
        "wheel": next(folder.glob("*.whl")),
        "archive": next(folder.glob("*.tar.gz")),
        "git": f"git+{copy.as_uri()}",
    }


@pytest.mark.parametrize("has_compiler", [True, False], ids=["compiler", "no compiler"])
@pytest.mark.parametrize("kind", ["wheel", "archive", "git"])
def test_it_installs_and_trains(sources, tmp_path, kind, has_compiler):
    target = tmp_path / "installed"
    environment = os.environ if has_compiler else os.environ | {"CC": str(tmp_path / "no compiler")}
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
    run_python("-m", "pip", "install", *offline, "--no-compile", "--target", target, sources[kind], env=environment)
    write_shards(tmp_path / "shards")
    out, err = run_script(tmp_path, TRAIN, {"PYTHONPATH": str(target), "TENSORGEN_KERNELS": ""})
    kernels = "compiled" if has_compiler or kind == "wheel" else "numpy"
    assert (out.split(), err) == ([str(target / "tensorgen/__init__.py"), kernels, "1.0"], "")
