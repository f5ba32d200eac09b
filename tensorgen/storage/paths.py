"""From what the user typed to a list of files, and the names that samples take from them."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from tensorgen.errors import ConfigError
from tensorgen.storage.base import Storage
from tensorgen.storage.registry import storage_for
from tensorgen.util.text import natural_key
from tensorgen.util.urls import Access, as_url, told_apart, url_scheme

Path = str | os.PathLike[str]


def find_files(paths: Path | Iterable[Path], access: Access | None = None) -> list[str]:
    """The full path of each file. A listed file that does not exist is kept, to be judged with the unreadable ones."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    elif isinstance(paths, set | frozenset):
        paths = sorted(paths, key=lambda path: natural_key(str(path)))
    elif not isinstance(paths, Iterable) or isinstance(paths, bytes | dict) or hasattr(paths, "filename"):
        raise ConfigError(f"paths must be a file, a folder, a glob or a list of those, not {paths!r}.")
    access = access or Access.checked(None)
    files = told_apart([file for entry in paths for file in _expand(entry, access)])
    if not files:
        raise ConfigError("paths is empty: give at least one file, folder or glob.")
    storage_of(files).look_up(files)
    if not any(storage_for(file).is_listed(file) for file in files):
        others = f", nor any other of the {len(files):,} in paths" if len(files) > 1 else ""
        raise ConfigError(f"There is no file or folder {files[0]}{others}.")
    file, times = Counter(files).most_common(1)[0]
    if times > 1:
        raise ConfigError(f"paths names {file} {times} times, but an epoch has each sample once.")
    return files


def storage_of(files: Sequence[str]) -> Storage:
    """The one storage that holds all of these files."""
    first, *others = {storage_for(file): file for file in files}.items()
    if others:
        raise ConfigError(
            f"{first[1]} and {others[0][1]} cannot be read together, since only one of them is local. "
            "Make Samples of each kind, and join those with Samples.mix."
        )
    return first[0]


def _expand(entry: object, access: Access) -> list[str]:
    if not isinstance(entry, str | os.PathLike) or not os.fspath(entry):
        raise ConfigError(f"Each of paths must be a file, a folder or a glob, not {entry!r}.")
    pattern = os.fsdecode(entry)
    return storage_for(pattern).list_files(as_url(pattern, access) if url_scheme(pattern) else pattern)


def common_folder(files: Sequence[str]) -> str:
    """The deepest folder that holds all of these full paths."""
    folders = {os.path.dirname(file) for file in files}
    steps = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(step[0] for step in itertools.takewhile(lambda step: len(set(step)) == 1, steps)) or "/"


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
