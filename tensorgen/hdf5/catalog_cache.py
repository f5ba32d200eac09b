"""Keeping the catalogs of remote files between runs, beside their index. It is as disposable as that."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from tensorgen.faults import Cause, FaultKind
from tensorgen.hdf5.cache_files import CacheFile
from tensorgen.hdf5.catalog import Catalog, CatalogEntry, Role, UnopenedEntry
from tensorgen.storage.base import FileVersion


class CatalogCache:
    """The cache file for one group of one version of a file."""

    def __init__(self, path: str, group: str, version: FileVersion) -> None:
        self._file = CacheFile(["catalog", path, group, version.stamp])
        self._version = version

    def recall(self) -> Catalog | None:
        with contextlib.suppress(OSError, ValueError):
            kept = json.loads(bytes(self._file.read()))
            unopened = (UnopenedEntry(name, Cause(FaultKind[kind], *words)) for name, kind, *words in kept["unopened"])
            return Catalog(
                kept["path"],
                list(map(_entry, kept["entries"])),
                kept["complete"],
                tuple(kept["attributes"]),
                tuple(unopened),
                tuple(map(_entry, kept["stored"])),
                tuple(kept["tables"]),
            )
        return None

    def remember(self, catalog: Catalog) -> None:
        if not self._file.is_settled(self._version):
            return
        unopened = [
            (name, cause.kind.name, cause.problem, cause.advice, cause.detail) for name, cause in catalog.unopened
        ]
        described = catalog._asdict() | {"unopened": unopened}
        self._file.write(json.dumps(described, default=lambda role: role.name).encode())


def _entry(described: list[Any]) -> CatalogEntry:
    name, shape, dtype, role, *others = described
    return CatalogEntry(name, None if shape is None else tuple(shape), dtype, Role[role], *others)
