import pytest

import streams


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    streams.write_all(folder)
    return folder


@pytest.fixture
def files(written, monkeypatch):
    """The working directory, with the files that the recipes in `streams` read."""
    monkeypatch.chdir(written)
    return written
