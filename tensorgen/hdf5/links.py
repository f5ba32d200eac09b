"""Opening a dataset, and finding the other files that its values come from.

HDF5 reads fill values from a virtual source that is absent, and zeros past the end of an external file, with
no error. So each of them is found and checked here.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import h5py
from h5py import h5d, h5p, h5s

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.chunk_listing import may_use_filter
from tensorgen.hdf5.library_errors import LibraryError, newer_format, why_unopened
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.hdf5.plugins import hdf5_has_filter, missing_filter
from tensorgen.storage.base import FileVersion
from tensorgen.storage.file_watch import with_checksum
from tensorgen.storage.local import FileLocked
from tensorgen.storage.registry import storage_for

NO_DATASET = Cause(FaultKind.ABSENT, "the file has no such dataset")
# Given a file object, HDF5 opens that same object again for every other file that it wants.
_LEAVES_FILE = Cause(FaultKind.UNREADABLE, "it refers to another file, which only a local file may do")

_DEEPEST_VIRTUAL = 8
# Where a virtual dataset's rows are out of step with its sources' chunks, this many chunks are read together.
_CHUNKS_OUT_OF_STEP = 8


def open_dataset(file: h5py.File, name: str) -> h5d.DatasetID:
    try:
        dataset = h5d.open(file.id, name.encode(errors="surrogateescape"))
    except (KeyError, ValueError, RuntimeError, OSError) as error:
        raise _why_no_dataset(file, name, error) from None
    creation = dataset.get_create_plist()
    externals = _externals(dataset, creation)
    if (externals or _leaves_file(file, dataset, creation)) and file.driver == "fileobj":
        raise ReadError(_LEAVES_FILE)
    folder = os.path.dirname(_local_path_of(dataset))
    if externals and all(_exists(os.path.join(folder, path)) for path, _ in externals):
        # Left alone, HDF5 would look only in the working directory.
        dataset.close()
        access = h5p.create(h5p.DATASET_ACCESS)
        access.set_efile_prefix(os.fsencode(folder))
        dataset = h5d.open(file.id, name.encode(errors="surrogateescape"), access)
    return dataset


def _leaves_file(file: h5py.File, dataset: h5d.DatasetID, creation: h5p.PropDCID) -> bool:
    """Whether a dataset was reached by an external link, or has a virtual source in another file."""
    sources = range(creation.get_virtual_count() if creation.get_layout() == h5d.VIRTUAL else 0)
    if any(creation.get_virtual_filename(number) != "." for number in sources):
        return True
    return bool(h5py.h5f.get_name(dataset) != h5py.h5f.get_name(file.id))


def _why_no_dataset(file: h5py.File, name: str, error: Exception) -> ReadError:
    if cause := newer_format(error):
        return ReadError(cause)
    link = None
    with contextlib.suppress(KeyError, RuntimeError, OSError, UnicodeError):
        link = file.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink) and file.driver == "fileobj":
        return ReadError(_LEAVES_FILE)
    if LibraryError.LINK_CYCLE.matches(error):
        return ReadError(Cause(FaultKind.UNREADABLE, "its links go round in a cycle, or are more than 16 deep"))
    if link is None:
        return ReadError(NO_DATASET)
    if isinstance(file.get(name), h5py.Group):
        return ReadError(Cause(FaultKind.ABSENT, "it is a group, not a dataset"))
    if isinstance(link, h5py.ExternalLink):
        return ReadError(
            Cause(FaultKind.UNREADABLE, f"it is a link to {link.path!r} in {link.filename}, which cannot be opened")
        )
    if isinstance(link, h5py.SoftLink):
        return ReadError(Cause(FaultKind.UNREADABLE, f"it is a link to {link.path!r}, which does not exist"))
    return ReadError(why_unopened(error))


def _local_path_of(dataset: h5d.DatasetID) -> str:
    """The path by which HDF5 has opened the file that really holds a dataset."""
    return os.path.abspath(os.fsdecode(h5py.h5f.get_name(dataset)))


def filter_pipeline(creation: h5p.PropDCID) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    return [creation.get_filter(number) for number in range(creation.get_nfilters())]


def require_filters(dataset: h5d.DatasetID, creation: h5p.PropDCID) -> None:
    """Raise if h5py would need a filter that HDF5 does not have to read some chunk."""
    for number, (code, _, _, name) in enumerate(filter_pipeline(creation)):
        if not hdf5_has_filter(code) and may_use_filter(dataset, number):
            raise missing_filter(code, name.decode(errors="replace").split(";")[0].strip())


class LinkResolver:
    """The follower of one file's links, virtual sources and external storage.

    It checks each other file that a dataset draws on, and collects it with its version in `linked_files`.
    """

    def __init__(self, path: str, file: h5py.File, *, isolated: bool) -> None:
        self.path = path
        self.linked_files: dict[str, FileVersion] = {}
        self._name = h5py.h5f.get_name(file.id)
        self._isolated = isolated
        self._sources: dict[tuple[str, str], tuple[tuple[int, ...], int]] = {}

    def file_of(self, thing: Any) -> str:
        """The path of the file that really holds a group or a dataset."""
        return self.path if h5py.h5f.get_name(thing) == self._name else _local_path_of(thing)

    def note_file_of(self, thing: Any) -> None:
        """Note the file that really holds a group or a dataset."""
        self._note(self.file_of(thing))

    def follow(self, dataset: h5d.DatasetID, creation: h5p.PropDCID, depth: int = 0) -> int:
        """Check all that a dataset draws on. The result is how many rows are best read together."""
        holder_path = self.file_of(dataset)
        self._note(holder_path)
        if depth:  # A virtual dataset's sources are read through h5py.
            require_filters(dataset, creation)
        for name, needed in _externals(dataset, creation):
            prefix = os.fsdecode(dataset.get_access_plist().get_efile_prefix())
            path = os.path.abspath(os.path.join(_prefixes("HDF5_EXTFILE_PREFIX", holder_path, prefix)[0], name))
            if not _exists(path):
                raise ReadError(Cause(FaultKind.UNREADABLE, f"its values are in {name}, which is not beside the file"))
            self._note(path)
            if storage_for(path).version(path).size < needed:
                raise ReadError(Cause(FaultKind.UNREADABLE, f"its values are in {path}, which is truncated"))
        if creation.get_layout() != h5d.VIRTUAL:
            return 1
        if depth >= _DEEPEST_VIRTUAL:
            raise ReadError(
                Cause(
                    FaultKind.UNREADABLE,
                    f"its virtual sources go round in a cycle, or are over {_DEEPEST_VIRTUAL} deep",
                )
            )
        numbers = range(creation.get_virtual_count())
        return max((self._follow_source(creation, number, holder_path, depth) for number in numbers), default=1)

    def _follow_source(self, creation: h5p.PropDCID, number: int, holder_path: str, depth: int) -> int:
        """Check one mapping of a virtual dataset, and give how many rows are best read together."""
        wanted = creation.get_virtual_vspace(number)
        rows = 1
        for file_name, name in _source_names(creation, number, holder_path):
            path = _find_source(file_name, holder_path)
            if path is None:
                raise ReadError(Cause(FaultKind.UNREADABLE, f"it is virtual, and its source {file_name} is missing"))
            shape, rows = self._source(path, name, depth)
            if not _is_unlimited(wanted) and not _covers(shape, creation.get_virtual_srcspace(number), wanted):
                raise ReadError(
                    Cause(
                        FaultKind.UNREADABLE, f"it is virtual, and its source {name!r} in {path} is too small: {shape}"
                    )
                )
        spaces = wanted, creation.get_virtual_srcspace(number)
        in_step = rows == 1 or (_first_row(spaces[0]) - _first_row(spaces[1])) % rows == 0
        return rows if in_step else rows * _CHUNKS_OUT_OF_STEP

    def _source(self, path: str, name: str, depth: int) -> tuple[tuple[int, ...], int]:
        """The shape of a virtual dataset's source, and how many of its rows are best read together."""
        if (path, name) not in self._sources:
            try:
                self._note(path)
                with open_hdf5(path, isolated=self._isolated) as file:
                    source = open_dataset(file, name)
                    creation = source.get_create_plist()
                    rows = self.follow(source, creation, depth + 1)
                    if creation.get_layout() == h5d.CHUNKED:
                        rows = min(creation.get_chunk()[0], source.shape[0])
                    self._sources[path, name] = source.shape, rows
            except (ReadError, OSError) as error:
                preface = f"it is virtual, and its source {name!r} in {path} cannot be read: " if depth == 0 else ""
                raise ReadError(Cause(FaultKind.UNREADABLE, f"{preface}{error}")) from None
        return self._sources[path, name]

    def _note(self, path: str) -> None:
        if path != self.path and path not in self.linked_files:
            try:
                self.linked_files[path] = with_checksum(path, storage_for(path).check_readable(path))
            except ReadError as error:
                # The writer may be this very program.
                why = FileLocked.words("a program") if isinstance(error, FileLocked) else error.cause
                raise ReadError(Cause(FaultKind.UNREADABLE, f"it refers to {path}, and {why}")) from None


def _exists(path: str) -> bool:
    return storage_for(path).exists(path)


def _externals(dataset: h5d.DatasetID, creation: h5p.PropDCID) -> list[tuple[str, int]]:
    """Each external file that holds some of the values, and how long it must be."""
    count = creation.get_external_count()
    left = dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size() if count else 0
    found = []
    for name, offset, size in map(creation.get_external, range(count)):
        if left > 0:
            found.append((os.fsdecode(name), offset + min(size, left)))
        left -= size
    return found


def _prefixes(variable: str, holder_path: str, otherwise: str) -> list[str]:
    """The folders that HDF5 searches, as an environment variable or a property lists them."""
    setting = os.environ.get(variable) or otherwise
    return setting.replace("${ORIGIN}", os.path.dirname(holder_path) + os.sep).split(os.pathsep)


def _source_names(creation: h5p.PropDCID, number: int, holder_path: str) -> Iterator[tuple[str, str]]:
    """The sources of one mapping. A pattern stands for as many files as exist in a row."""
    names = creation.get_virtual_filename(number), creation.get_virtual_dsetname(number)

    def numbered(name: str, block: int) -> str:
        return "%".join(part.replace("%b", str(block)) for part in name.split("%%"))

    if numbered(names[0], 0) != numbered(names[0], 1):
        block = 0
        while _find_source(numbered(names[0], block), holder_path):
            yield numbered(names[0], block), numbered(names[1], block)
            block += 1
    else:
        yield numbered(names[0], 0), numbered(names[1], 0)


def _find_source(name: str, holder_path: str) -> str | None:
    """The file that HDF5 will take for a virtual source, by its order of search."""
    if name == ".":
        return holder_path
    candidates = [name] if os.path.isabs(name) else []
    name = os.path.basename(name) if os.path.isabs(name) else name
    folders = [
        *filter(None, _prefixes("HDF5_VDS_PREFIX", holder_path, "")),
        os.path.dirname(holder_path),
        os.curdir,
        os.path.dirname(os.path.realpath(holder_path)),
    ]
    candidates += [os.path.join(folder, name) for folder in folders]
    return next((os.path.abspath(path) for path in candidates if _exists(path)), None)


def _is_unlimited(space: Any) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    _, _, count, block = space.get_regular_hyperslab()
    return h5s.UNLIMITED in (*count, *block)


def _first_row(space: Any) -> int:
    if space.get_select_type() != h5s.SEL_HYPERSLABS:
        return 0
    return int((space.get_regular_hyperslab() if space.is_regular_hyperslab() else space.get_select_bounds())[0][0])


def _covers(shape: tuple[int, ...], selection: Any, wanted: Any) -> bool:
    """Whether a source of this shape has all that a mapping takes from it."""
    if selection.get_select_type() != h5s.SEL_HYPERSLABS:
        return bool(h5s.create_simple(shape).get_select_npoints() >= wanted.get_select_npoints())
    last = selection.get_select_bounds()[1]
    return len(last) == len(shape) and all(end < size for end, size in zip(last, shape, strict=True))
