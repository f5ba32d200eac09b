"""Copies of a workload's files in another loader's format. Writing them is never timed."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py

#: Writes the samples of HDF5 files into an empty folder.
Convert = Callable[[list[str], Path], None]


def converted(paths: list[str], name: str, convert: Convert) -> list[str]:
    """The files of the copy, which lie in a folder beside the HDF5 files and are written the first time."""
    folder = Path(paths[0]).with_name(name)
    complete = folder.with_name(f"{name}-complete")
    if not complete.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        convert(paths, folder)
        os.sync()
        complete.touch()
    return sorted(str(path) for path in folder.iterdir() if path.is_file())


def records(path: str) -> Iterator[tuple[bytes, int]]:
    """Each row's stored bytes, and its label."""
    with h5py.File(path, "r") as file:
        for row, label in zip(file["x"][()], file["y"][()].tolist(), strict=True):
            yield row.tobytes(), label
