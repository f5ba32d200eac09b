"""Telling a file whose content has changed from one that was only linked or renumbered."""

from __future__ import annotations

import contextlib

import deflate

from tensorgen.storage.base import NO_CHECKSUM, FileVersion
from tensorgen.storage.registry import storage_for
from tensorgen.util.sizes import KiB, MiB

# A scan checksums a whole file if that is tiny, or is within an even share of the second figure.
_WHOLE_FILE_BYTES, _WHOLE_SCAN_BYTES = 128 * KiB, 64 * MiB
# Of another file it checksums both ends, the middle, and a further stretch for each `_BYTES_A_STRETCH` of its size.
_STRETCH_BYTES, _LEAST_STRETCHES, _MOST_STRETCHES, _BYTES_A_STRETCH = 16 * KiB, 3, 32, 16 * MiB


def with_checksum(path: str, version: FileVersion, file_count: int | None = None) -> FileVersion:
    """A file's version with the checksum of its content. `file_count` is how many files are scanned with it."""
    share = 0 if file_count is None else _WHOLE_SCAN_BYTES // file_count
    is_whole = version.size <= max(share, _WHOLE_FILE_BYTES)
    checksum = _checksum(path, version.size, is_whole)
    return version if checksum is None else version._replace(checksum=checksum, is_checksum_whole=is_whole)


def _checksum(path: str, size: int, is_whole: bool) -> int | None:
    """The CRC-32 of a file or of stretches spread over it, or None in a store that has no use for one."""
    if is_whole:
        offsets, length = range(0, size, MiB), min(size, MiB)
    else:
        count = min(_LEAST_STRETCHES + size // _BYTES_A_STRETCH, _MOST_STRETCHES)
        offsets, length = range(0, size - _STRETCH_BYTES + 1, (size - _STRETCH_BYTES) // (count - 1)), _STRETCH_BYTES
    stretches = storage_for(path).stretches_to_checksum(path, offsets, length)
    if stretches is None:
        return None
    checksum = 0
    for stretch in stretches:
        checksum = deflate.crc32(stretch, checksum)
    return checksum


def are_alike(one: FileVersion, other: FileVersion) -> bool:
    """Whether two tasks of one scan saw the same content in a file."""
    return one.checksum == other.checksum and _may_hold_same_bytes(one, other)


def _may_hold_same_bytes(before: FileVersion, after: FileVersion) -> bool:
    """Whether two versions differ only in ways that leave it to the checksum to say if the content has changed."""
    if (before.size, before.modified) != (after.size, after.modified) or before.checksum == NO_CHECKSUM:
        return False
    # A checksum of stretches can miss a rewrite, so something else must then account for a new change time.
    is_relinked = before.inode == after.inode and before.links != after.links
    return bool(before.is_checksum_whole) or before.changed == after.changed or is_relinked


class FileWatch:
    """One process's check that files hold what they held when they were scanned.

    That costs one look at a file's version. Where only its inode or its change time is new, the checksum is taken
    again, once for each such version.
    """

    def __init__(self) -> None:
        #: By path, the latest version that differs from the scan's, and yet was found to hold the same.
        self.accepted: dict[str, FileVersion] = {}
        # By path, the latest version whose checksum differed.
        self._refused: dict[str, FileVersion] = {}
        self._rewritten: set[str] = set()

    def is_unchanged(self, path: str, scanned: FileVersion) -> bool:
        """Whether a file is still there, with the content that it had at this version."""
        if path in self._rewritten:
            return False
        with contextlib.suppress(OSError):
            present = storage_for(path).version(path)
            known = self.accepted.get(path, scanned)
            if present.stamp == known.stamp:
                return True
            if path in self._refused and present.stamp == self._refused[path].stamp:
                return False
            if _may_hold_same_bytes(known, present):
                if _checksum(path, known.size, bool(known.is_checksum_whole)) == known.checksum:
                    self.accepted[path] = present._replace(
                        checksum=known.checksum, is_checksum_whole=known.is_checksum_whole
                    )
                    return True
                self._refused[path] = present
        return False

    def refuse(self, path: str) -> None:
        """Note that a file has changed after all, though its checksum is the same."""
        self._rewritten.add(path)
