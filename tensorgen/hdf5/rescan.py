"""Scanning a file again, to find whether an index still says where its values lie."""

from __future__ import annotations

import numpy as np

from tensorgen.faults import READ_ERRORS
from tensorgen.hdf5.finder import DatasetFinder
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.meaning import Recogniser
from tensorgen.hdf5.opening import open_hdf5
from tensorgen_workers.job import Context


def matches_index(index: ShardIndex, file: int, recognise: Recogniser, context: Context) -> bool:
    """Whether a new scan of a file finds each dataset that is read from it stored just as the index has it."""
    path = index.paths[file]
    try:
        with open_hdf5(path, isolated=context.isolated) as opened:
            finder = DatasetFinder(path, opened, recognise, isolated=context.isolated)
            for shard in np.flatnonzero(index.file_of_shard == file).tolist():
                for dataset_key, dataset_index in index.datasets.items():
                    context.beat()
                    is_read = not dataset_index.format_of(shard).fault
                    if is_read and not dataset_index.has(shard, finder.find(index.groups[shard], dataset_key)):
                        return False
    except READ_ERRORS:
        return False
    return True
