"""Finding the HDF5 files that a name, a folder or a glob stands for on a file system."""

from __future__ import annotations

import glob
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator

from tensorgen.errors import ConfigError
from tensorgen.util.file_names import OTHER_SUFFIXES, SUFFIXES
from tensorgen.util.text import natural_key

logger = logging.getLogger("tensorgen")

_WILDCARD = re.compile(r"[*?[]")
_CHARACTER_CLASS = re.compile(r"\[!?[^/][^]/]*]")
_MOST_READINGS = 64


def list_local_files(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        found = _files_in([path])
        if not found:
            raise ConfigError(
                f"The folder {os.path.abspath(path)} has no file ending in {', '.join(SUFFIXES + OTHER_SUFFIXES)}. "
                f"For another ending use a glob, such as {os.path.join(path, '*.dat')!r}."
            )
    elif os.path.lexists(path) or not _WILDCARD.search(path):
        return [os.path.abspath(path)]
    else:
        matches = glob_matches(path)
        folder, name = os.path.split(path)
        if not matches and os.path.isdir(folder) and not _WILDCARD.search(name):
            return [os.path.abspath(path)]  # A file that is missing from a folder with brackets in its name.
        _warn_if_folder_is_passed_over(path, matches)
        folders = [match for match in matches if os.path.isdir(match)]
        found = _files_in(folders, set(matches).difference(folders))
        if not found:
            where = "" if os.path.isabs(path) else f" in {os.getcwd()}"
            raise ConfigError(f"No file matches {path!r}{where}.")
    return [os.path.abspath(file) for file in sorted(found, key=natural_key)]


def glob_matches(pattern: str) -> list[str]:
    """What a glob matches. If that is nothing, brackets are taken as parts of names: as few as give a match."""
    starts = [found.start() for found in _CHARACTER_CLASS.finditer(pattern)]
    choices = (chosen for count in range(len(starts)) for chosen in itertools.combinations(starts, count))
    for literal in [*itertools.islice(choices, _MOST_READINGS), starts]:
        reading = "".join("[[]" if place in literal else character for place, character in enumerate(pattern))
        if matches := glob.glob(reading, recursive=True):
            return matches
    return []


def _warn_if_folder_is_passed_over(pattern: str, matches: list[str]) -> None:
    """Warn if a glob spells out a folder that exists, but its brackets, as a set of characters, match only others."""
    for found in reversed(list(_CHARACTER_CLASS.finditer(pattern))):
        end = pattern.find("/", found.end())
        folder = pattern[: end + 1]
        if matches and os.path.isdir(folder) and not any(match.startswith(folder) for match in matches):
            logger.warning(
                "The brackets in %r are taken as a set of characters, so it matches %s and nothing in the folder %s. "
                "For that folder pass %r. To keep what it matches now, pass sorted(glob.glob(%r)).",
                pattern,
                min(matches),
                folder,
                glob.escape(folder) + pattern[end + 1 :],
                pattern,
            )
            return


def _files_in(folders: list[str], matched: Iterable[str] = ()) -> list[str]:
    """The files that a glob has `matched`, with the folders' files of `SUFFIXES`. Failing both, the folders' others."""
    below = [file for folder in folders for file in _walk(folder)]
    usual = {*matched, *(file for file in below if file.lower().endswith(SUFFIXES))}
    return list(usual or set(below))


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
            if name.lower().endswith(SUFFIXES + OTHER_SUFFIXES) and not name.startswith("."):
                yield os.path.join(folder, name)
