"""Importing a library that only some uses need."""

from __future__ import annotations

import importlib
from typing import Any

from tensorgen.errors import ConfigError


def require_library(module: str, purpose: str) -> Any:
    """A module of a library whose name on PyPI is that of its package. `purpose` begins the error if it is absent."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ConfigError(f"{purpose} needs the library {library} ({error}). Run: pip install {library}") from None
