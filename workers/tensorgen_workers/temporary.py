"""Finding a temporary folder that works. The one that a job began with may have been removed, or have filled up."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_OTHER_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def in_temporary_folder(make: Callable[[str], T]) -> T:
    """What `make` gives for the usual temporary folder or, if it raises `OSError`, for the first other that works."""
    try:
        return make(tempfile.gettempdir())
    except OSError:
        for folder in _OTHER_FOLDERS:
            with contextlib.suppress(OSError):
                return make(folder)
        raise
