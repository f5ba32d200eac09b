"""The files that samples come from, and the names that their shards go by."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorgen.hdf5.index import ShardIndex
from tensorgen.storage.paths import common_folder, relative_paths, unique_names


@dataclass(frozen=True)
class FileSet:
    """Some files, whose shards are the children of `parent`, or the groups `listed` for each, or themselves."""

    files: list[str]
    parent: str | None = None
    listed: Mapping[str, list[str]] | None = None

    @property
    def has_groups(self) -> bool:
        return self.parent is not None or self.listed is not None


@dataclass(frozen=True, eq=False)
class IdNames:
    """Names come from all the files, so that an id does not depend on which of them can be read."""

    file_set: FileSet

    @cached_property
    def relative(self) -> dict[str, str]:
        """Each file's path below the folder of them all."""
        files = self.file_set.files
        return dict(zip(files, relative_paths(files, common_folder(files)), strict=True))

    @cached_property
    def stems(self) -> dict[str, str]:
        return dict(zip(self.relative, unique_names(list(self.relative.values())), strict=True))

    def key(self, path: str, group: str) -> str:
        """What a shard that is left out is recorded as."""
        return f"{self.relative[path]}:{group}" if group else self.relative[path]

    def shard_names(self, index: ShardIndex) -> list[str]:
        if not any(index.groups):
            return [self.stems[path] for path in index.paths]
        short = list(map(posixpath.basename, index.groups))
        stems = [self.stems[path] for path in index.paths]
        for names in (short,), (stems, short), (index.groups,), (stems, index.groups):
            joined = list(map("/".join, zip(*names, strict=True)))
            if len(set(joined)) == len(joined):
                break
        return joined
