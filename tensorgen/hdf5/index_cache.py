"""Keeping the index between runs. The cache is disposable: whatever goes wrong, the files are scanned."""

from __future__ import annotations

import ast
import contextlib
import io
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr, read_array, write_array

from tensorgen.codecs.base import Filter
from tensorgen.codecs.registry import can_decode
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.cache_files import CacheFile
from tensorgen.hdf5.index import DatasetFormat, DatasetIndex, DatasetKey, H5pyReason, ShardIndex
from tensorgen.hdf5.meaning import Meaning
from tensorgen.hdf5.plugins import hdf5_has_filter
from tensorgen.storage.registry import storage_for

logger = logging.getLogger("tensorgen")

# Other faults can mend while the file stays as it is, as when a filter is installed.
_LASTING_FAULTS = FaultKind.ABSENT, FaultKind.MIXED_RECORDS


class IndexCache:
    """One cache file, for some datasets in the files below one folder. `scope` says what their shards are."""

    def __init__(self, folder: str, dataset_keys: Sequence[DatasetKey], scope: object) -> None:
        self.file = CacheFile([folder, sorted(map(repr, dataset_keys)), scope])
        self._known: ShardIndex | None = None

    def recall(self, paths: Sequence[str]) -> ShardIndex | None:
        """The index of those among `paths` that are just as they were."""
        try:
            known = self._known = _parse(self.file.read())
        except (OSError, ValueError) as error:
            logger.debug("No index from %s: %s", self.file.path, error)
            return None
        usable = _files_where(known, _has_its_filters)
        numbers = {known.paths[file]: file for file in usable}
        fresh = []
        for path in paths:
            with contextlib.suppress(OSError, ReadError):
                file = numbers.get(path)
                if file is not None and storage_for(path).check_readable(path).stamp == known.version_of(file).stamp:
                    fresh.append(file)
        return _shards_of(known, fresh)

    def remember(self, scanned: ShardIndex) -> None:
        """Add newly scanned files, and drop those that are gone or changed."""
        sound = _files_where(
            scanned, lambda dataset_format: not dataset_format.fault or dataset_format.has_fault(*_LASTING_FAULTS)
        )
        index = _shards_of(scanned, [file for file in sound if self._is_settled(scanned, file)])
        if not len(index):
            return
        if self._known is not None:
            known, rescanned = self._known, set(scanned.paths)
            keep = [
                file for file in known.files.tolist() if known.paths[file] not in rescanned and _is_current(known, file)
            ]
            index = ShardIndex.join([_shards_of(known, keep), index])
        self.file.write(_serialise(index))

    def _is_settled(self, index: ShardIndex, file: int) -> bool:
        """Whether a file's version can be trusted to change if what was scanned does."""
        # Where a link leads can depend on the working directory, and on files that appear later.
        return index.paths[file] not in index.linked_files and self.file.is_settled(index.version_of(file))


def _is_current(index: ShardIndex, file: int) -> bool:
    """Whether a file still has the very version that was scanned. A remote one is not worth a request."""
    path = index.paths[file]
    if storage_for(path).is_remote:
        return True
    try:
        return storage_for(path).version(path).stamp == index.version_of(file).stamp
    except OSError:
        return False


def _has_its_filters(dataset_format: DatasetFormat) -> bool:
    """Whether the libraries that are installed now would have it read as the scan decided."""
    filters = dataset_format.filters
    if dataset_format.needs_h5py is None:
        return can_decode(filters)
    has_gained_codec = dataset_format.needs_h5py is H5pyReason.FILTERS and can_decode(filters)
    return not has_gained_codec and all(hdf5_has_filter(each.id) for each in filters)


def _files_where(index: ShardIndex, holds: Callable[[DatasetFormat], bool]) -> list[int]:
    """The files in which something holds for every dataset of every shard."""
    fine = np.ones(len(index), bool)
    for dataset_index in index.datasets.values():
        fine &= dataset_index.per_shard(list(map(holds, dataset_index.formats))) > 0
    files: list[int] = np.setdiff1d(index.files, index.file_of_shard[~fine]).tolist()
    return files


def _shards_of(index: ShardIndex, files: list[int]) -> ShardIndex:
    return index.take(np.flatnonzero(np.isin(index.file_of_shard, files)))


def _serialise(index: ShardIndex) -> memoryview:
    """A line of JSON, and then arrays in NumPy's own format."""
    meanings: dict[Meaning, int] = {}  # Many formats may share one that is long.
    formats = [
        (dataset_key, [_format_to_json(each, meanings) for each in dataset_index.formats])
        for dataset_key, dataset_index in index.datasets.items()
    ]
    paths = [index.paths[file] for file in index.files.tolist()]
    body = io.BytesIO()
    header = {"paths": paths, "groups": index.groups, "formats": formats, "meanings": list(map(astuple, meanings))}
    body.write(json.dumps(header).encode() + b"\n")
    write_array(body, index.files.searchsorted(index.file_of_shard), allow_pickle=False)
    write_array(body, index.versions, allow_pickle=False)
    for dataset_index in index.datasets.values():
        for array in dataset_index.arrays:
            write_array(body, array, allow_pickle=False)
    return body.getbuffer()


def _parse(content: memoryview) -> ShardIndex:
    body = io.BytesIO(content)
    header = json.loads(body.readline())
    files, versions = (read_array(body, allow_pickle=False) for _ in range(2))
    meanings = [Meaning(*each) for each in header["meanings"]]
    datasets = {
        DatasetKey(*dataset_key): DatasetIndex(
            tuple(_format_from_json(each, meanings) for each in formats),
            *(read_array(body, allow_pickle=False) for _ in range(5)),
        )
        for dataset_key, formats in header["formats"]
    }
    return ShardIndex([header["paths"][file] for file in files.tolist()], header["groups"], versions, datasets, {})


def _format_to_json(dataset_format: DatasetFormat, meanings: dict[Meaning, int]) -> dict[str, Any]:
    """A format, with its meaning as a number in `meanings`, which gains any that it lacks."""
    fault, needs_h5py, meaning = dataset_format.fault, dataset_format.needs_h5py, dataset_format.meaning
    return {
        "shape": dataset_format.shape,
        "dtype": repr(dtype_to_descr(dataset_format.dtype)),
        "chunks": dataset_format.chunks,
        "filters": dataset_format.filters,
        "fill": dataset_format.fill.hex(),
        "needs_h5py": None if needs_h5py is None else needs_h5py.name,
        "variable_length": dataset_format.variable_length,
        "is_opaque": dataset_format.is_opaque,
        "in_heap": dataset_format.in_heap,
        "inline": dataset_format.inline,
        "fault": None if fault is None else [fault.kind.name, fault],
        "meaning": None if meaning is None else meanings.setdefault(meaning, len(meanings)),
        "stored_at": dataset_format.stored_at,
        "is_split": dataset_format.is_split,
    }


def _format_from_json(fields: dict[str, Any], meanings: list[Meaning]) -> DatasetFormat:
    fault, needs_h5py = fields["fault"], fields["needs_h5py"]
    return DatasetFormat(
        shape=tuple(fields["shape"]),
        dtype=descr_to_dtype(ast.literal_eval(fields["dtype"])),
        chunks=None if fields["chunks"] is None else tuple(fields["chunks"]),
        filters=tuple(Filter(filter_id, tuple(parameters)) for filter_id, parameters in fields["filters"]),
        fill=bytes.fromhex(fields["fill"]),
        needs_h5py=None if needs_h5py is None else H5pyReason[needs_h5py],
        variable_length=fields["variable_length"],
        is_opaque=fields["is_opaque"],
        in_heap=fields["in_heap"],
        inline=fields["inline"],
        fault=None if fault is None else Cause(FaultKind[fault[0]], fault[1]),
        meaning=None if fields["meaning"] is None else meanings[fields["meaning"]],
        stored_at=fields["stored_at"],
        is_split=fields["is_split"],
    )
