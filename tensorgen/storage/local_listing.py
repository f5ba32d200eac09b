"""Finding the HDF5 files that a name, a folder or a glob stands for on a file system."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from tensorgen.errors import ConfigError
from tensorgen.util.text import natural_key

#: The endings of the files that a folder is searched for.
SUFFIXES = (".h5", ".hdf5", ".hd5", ".hdf", ".he5", ".h5ad")


def list_local_files(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        found = list(_walk(path))
        if not found:
            raise ConfigError(
                f"The folder {os.path.abspath(path)} has no file ending in {', '.join(SUFFIXES)}. "
                f"For another ending use a glob, such as {os.path.join(path, '*.nc')!r}."
            )
    elif os.path.lexists(path) or not re.search(r"[*?[]", path):
        return [os.path.abspath(path)]
    else:
        matches = glob.glob(path, recursive=True)
        found = list({file for m in matches for file in (_walk(m) if os.path.isdir(m) else [m])})
        if not found:
            where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
            raise ConfigError(f"No file matches {path!r}{where}.")
    return [os.path.abspath(file) for file in sorted(found, key=natural_key)]


def _walk(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"The folder {error.filename} cannot be searched: {error.strerror}.")

    seen = set()
    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "lost+found")
        for name in files:
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield os.path.join(folder, name)
