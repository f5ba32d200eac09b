"""The user's own modules, and keeping their source so that a worker which starts later runs the same code."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_OWN_PACKAGES = "tensorgen", "tensorgen_workers"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(resolve(folder), "") for folder in folders for resolve in (str, os.path.realpath))


def is_user_module(module: ModuleType) -> bool:
    """Whether a module is Python source that is neither an installed library's, nor Python's, nor tensorgen's."""
    attributes = object.__getattribute__(module, "__dict__")  # Any other access would load a lazy module.
    path, package = attributes.get("__file__"), str(attributes.get("__name__")).partition(".")[0]
    if not isinstance(path, str) or not path.endswith(".py") or package in _OWN_PACKAGES:
        return False
    return not path.startswith(_library_folders()) and f"{os.sep}site-packages{os.sep}" not in path


class SourceSnapshot:
    """The source of the user's modules that this process has imported, as the files are at this moment.

    Unpickling it makes that process import the same source, even once a file has been edited or removed.
    """

    def __init__(self) -> None:
        self._sources: dict[str, tuple[str, bytes]] = {}
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType) and is_user_module(module) and name != "__main__":
                with contextlib.suppress(OSError):
                    path = os.path.abspath(str(module.__file__))
                    self._sources[name] = path, Path(path).read_bytes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, SourceSnapshot))]

    def find_spec(
        self, name: str, search_path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """As a finder on `sys.meta_path`. A module whose file is unchanged is left to Python, and to its bytecode."""
        if name not in self._sources:
            return None
        path, source = self._sources[name]
        with contextlib.suppress(OSError):
            if Path(path).read_bytes() == source:
                return None
        return importlib.util.spec_from_file_location(name, path, loader=_SnapshotLoader(name, path, source))


class _SnapshotLoader(importlib.machinery.SourceFileLoader):
    """The loader of a module from the source that its file once had."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)
