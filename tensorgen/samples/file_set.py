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
    """The files to take samples from, and which of their groups are shards. With no groups, each file is one."""

    files: list[str]
    #: The group whose children are the shards.
    parent: str | None = None
    #: Otherwise, the groups of each file that a table lists as shards.
    listed_groups: Mapping[str, list[str]] | None = None

    @property
    def has_groups(self) -> bool:
        return self.parent is not None or self.listed_groups is not None


@dataclass(frozen=True, eq=False)
class IdNames:
    """The names that files and shards have in sample ids.

    They are worked out from all the files, so that an id does not depend on which of them can be read.
    """

    file_set: FileSet

    @cached_property
    def relative(self) -> dict[str, str]:
        """Each file's path below the folder of them all."""
        files = self.file_set.files
        return dict(zip(files, relative_paths(files, common_folder(files)), strict=True))

    @cached_property
    def stems(self) -> dict[str, str]:
        """Each file's short name, which no other of the files has."""
        return dict(zip(self.relative, unique_names(list(self.relative.values())), strict=True))

    def key(self, path: str, group: str) -> str:
        """The key by which a shard that is left out is recorded. With no group, that of a whole file."""
        return f"{self.relative[path]}:{group}" if group else self.relative[path]

    def shard_names(self, index: ShardIndex) -> list[str]:
        """A name for each shard, in the shortest form that tells all of them apart."""
        if not any(index.groups):
            return [self.stems[path] for path in index.paths]
        group_names = list(map(posixpath.basename, index.groups))
        stems = [self.stems[path] for path in index.paths]
        for pieces in (group_names,), (stems, group_names), (index.groups,), (stems, index.groups):
            names = list(map("/".join, zip(*pieces, strict=True)))
            if len(set(names)) == len(names):
                break
        return names
