"""Files that are not HDF5, and files that are locked."""

import fcntl

import pytest

from support import labels, loader_of
from tensorgen import DataError


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("a.h5", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "git lfs pull"),
        ("a.mat", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.h5", b"/annex/objects/MD5E-s12--4d7a.h5\n", "git annex get"),
        ("a.mat", b"MATLAB 5.0 MAT-file, Platform: GLNXA64".ljust(124) + b"\x00\x01IM", "-v7.3"),
        ("version4.mat", bytes(4) + b"\x01\0\0\0\x01\0\0\0" + bytes(4) + b"\x02\0\0\0x\0" + bytes(8), "-v7.3"),
        ("a.nc", b"CDF\x01" + bytes(28), "nccopy"),
        ("a.hdf", b"\x0e\x03\x13\x01" + bytes(28), "h4toh5"),
        ("a.h5", b"<!DOCTYPE html><title>Sign in</title>", "Download it again"),
        ("a.h5", b"?", "file$"),
    ],
)
def test_a_file_of_another_kind_is_named_with_its_cure(tmp_path, name, content, cure):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"it is not an HDF5 .*{cure}"):
        loader_of(tmp_path / name)


@pytest.mark.parametrize(("setting", "workers"), [("FALSE", 0), ("0", 0), ("FALSE", 1)])
def test_a_lock_is_passed_over_if_hdf5_is_told_to(shards, monkeypatch, setting, workers):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    with open(shards[0], "rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(DataError, match="HDF5_USE_FILE_LOCKING=FALSE"):
            loader_of(shards)
        monkeypatch.setenv("HDF5_USE_FILE_LOCKING", setting)
        with loader_of(shards, num_workers=workers) as loader:
            assert labels(loader) == list(range(100))
