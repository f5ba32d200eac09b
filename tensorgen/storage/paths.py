"""From what the user typed to a list of files, and the names that samples take from them."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensorgen.errors import ConfigError
from tensorgen.util.text import natural_key

Path = str | os.PathLike[str]

SUFFIXES = (".h5", ".hdf5", ".hd5", ".hdf", ".he5", ".h5ad")


def find_files(paths: Path | Iterable[Path]) -> list[str]:
    """Absolute paths. A listed file that does not exist is kept, to be judged with the unreadable ones."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    elif isinstance(paths, set | frozenset):
        paths = sorted(paths, key=lambda path: natural_key(str(path)))
    elif not isinstance(paths, Iterable) or isinstance(paths, bytes | dict) or hasattr(paths, "filename"):
        raise ConfigError(f"paths must be a file, a folder, a glob or a list of those, not {paths!r}.")
    files = [os.path.abspath(file) for entry in paths for file in _expand(entry)]
    if not files:
        raise ConfigError("paths is empty: give at least one file, folder or glob.")
    if not any(map(os.path.lexists, files)):
        others = f", nor any other of the {len(files):,} in paths" if len(files) > 1 else ""
        raise ConfigError(f"There is no file or folder {files[0]}{others}.")
    file, times = Counter(files).most_common(1)[0]
    if times > 1:
        raise ConfigError(f"paths names {file} {times} times, but an epoch has each sample once.")
    return files


def _expand(entry: object) -> list[str]:
    if not isinstance(entry, str | os.PathLike) or not os.fspath(entry):
        raise ConfigError(f"Each of paths must be a file, a folder or a glob, not {entry!r}.")
    path = os.path.expanduser(os.fsdecode(entry))
    if re.match(r"\w+://", path):
        raise ConfigError(f"{path} is a URL. tensorgen reads files: mount the storage, or copy them.")
    if os.path.isdir(path):
        found = list(_walk(path))
        if not found:
            raise ConfigError(
                f"The folder {os.path.abspath(path)} has no file ending in {', '.join(SUFFIXES)}. "
                f"For another ending use a glob, such as {os.path.join(path, '*.nc')!r}."
            )
    elif os.path.lexists(path) or not re.search(r"[*?[]", path):
        return [path]
    else:
        matches = glob.glob(path, recursive=True)
        found = list({file for m in matches for file in (_walk(m) if os.path.isdir(m) else [m])})
        if not found:
            where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
            raise ConfigError(f"No file matches {path!r}{where}.")
    return sorted(found, key=natural_key)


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


def common_folder(files: Sequence[str]) -> str:
    return os.path.commonpath(list({os.path.dirname(file) for file in files}))


def relative_paths(files: Sequence[str], folder: str) -> list[str]:
    skip = len(os.path.join(folder, ""))
    return [file[skip:] for file in files]


def unique_names(relative: Sequence[str]) -> list[str]:
    """The files' stems or, if those collide, as much more of their paths as tells them apart."""
    stems = [os.path.splitext(path)[0] for path in relative]
    for names in list(map(os.path.basename, stems)), stems:
        if len(set(names)) == len(names):
            return names
    return list(relative)
