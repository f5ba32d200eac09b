"""The pins with which `scripts/test-versions lowest` installs."""

import runpy
from importlib.metadata import requires

from packaging.requirements import Requirement

from support import ROOT


def test_every_library_that_users_install_is_pinned_at_its_minimum(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["lowest_versions.py"])
    runpy.run_path(str(ROOT / "scripts" / "lowest_versions.py"), run_name="__main__")
    pins = [line.split("==") for line in capsys.readouterr().out.split()]
    assert len(dict(pins)) == len(pins)
    for requirement in map(Requirement, requires("tensorgen")):
        if not any(extra in str(requirement.marker) for extra in ("dev", "benchmark")):
            assert requirement.specifier.contains(dict(pins)[requirement.name])
