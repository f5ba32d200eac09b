"""What marks a shard as written by `tensorgen repack`, and reading the ids that it keeps.

Format 1: every dataset has a row for each sample. So has `IDS`, which is contiguous and holds UTF-8 strings of one
length. Its attribute `MARK` is "1:" and then a token that the shards of one run share. Where samples differ
in shape, each is a child of the group `SAMPLES`, which has that attribute instead.

The token ends in `OVERLAPPING` if the rows are windows or patches, whose ids begin with their episode's or volume's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, Fault, FaultKind, ReadError, cause_of, error_for
from tensorgen.hdf5.index import OFFSET, DatasetKey, ShardIndex
from tensorgen.storage.registry import read_file_ranges
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.string_arrays import as_text

FORMAT = 1
IDS, MARK, SAMPLES = "tensorgen_ids", "repack", "samples"
OVERLAPPING = ":windows or patches"
#: Every scan of whole files looks for these as well.
DATASET_KEYS = DatasetKey(IDS), DatasetKey(IDS, attribute=MARK)

# Rows that lie nearer together than this are read in one go.
_GAP_ROWS = 256


def is_repacked(index: ShardIndex) -> bool:
    marks = index.datasets.get(DATASET_KEYS[1])
    return marks is not None and not marks.unreadable.any()


@dataclass(frozen=True, eq=False)
class RepackedIds:
    """The sample ids that repacked shards keep. They are read on demand, so start-up does not grow with their count."""

    index: ShardIndex

    @classmethod
    def of(cls, index: ShardIndex, rows: Integers) -> RepackedIds | None:
        """The ids, or None unless all shards are from one run and as it left them. Only then are the ids unique."""
        if not is_repacked(index):
            return None
        ids, marks = (index.datasets[dataset_key] for dataset_key in DATASET_KEYS)
        runs = {str(marks.inline_values(shard)) for shard in range(len(index))}
        plain = all(s.dtype.kind == "S" and len(s.shape) == 1 and not (s.chunks or s.needs_h5py) for s in ids.formats)
        if len(runs) > 1 or not runs.pop().startswith(f"{FORMAT}:") or not plain:
            return None
        return cls(index) if np.array_equal(ids.per_shard([s.shape[0] for s in ids.formats]), rows) else None

    @cached_property
    def are_of_windows_or_patches(self) -> bool:
        """Whether rows may overlap. Where the mark does not say so, a patch is still known by the corner in its id."""
        if str(self.index.datasets[DATASET_KEYS[1]].inline_values(0)).endswith(OVERLAPPING):
            return True
        first = np.zeros(1, np.int64)
        return bool(re.search(r":\d+(,\d+)+$", self.at(first, first)[0]))

    def source_names(self, shards: Integers, rows: Integers) -> list[str]:
        """For rows that are windows or patches, the ids of their episodes or volumes."""
        return [each.rpartition(":")[0] for each in self.at(shards, rows)]

    def at(self, shards: Integers, rows: Integers) -> list[str]:
        """The ids of these rows of these shards."""
        ids = np.empty(len(rows), object)
        for positions, found in self._by_shard(shards, rows, as_text):
            ids[positions] = found.tolist()
        return ids.tolist()  # type: ignore[no-any-return,unused-ignore]

    def encoded(self, shards: Integers, rows: Integers) -> Array:
        """The same as they are stored, in UTF-8."""
        dtypes = [dataset_format.dtype for dataset_format in self.index.datasets[DATASET_KEYS[0]].formats]
        ids = np.empty(len(rows), f"S{max(dtype.itemsize for dtype in dtypes)}")
        for positions, found in self._by_shard(shards, rows, np.asarray):
            ids[positions] = found
        return ids

    def _by_shard(
        self, shards: Integers, rows: Integers, convert: Callable[[Array], Array]
    ) -> Iterator[tuple[Integers, Array]]:
        """For each of the shards, the positions of its rows among these, and their converted ids."""
        if not len(rows):
            return
        order = np.lexsort((rows, shards))
        for of_one_shard in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = shards.item(of_one_shard[0])
            try:
                yield of_one_shard, convert(self._read(shard, rows[of_one_shard]))
            except READ_ERRORS as error:
                raise error_for(Fault(self.index.paths[shard], IDS, None, cause_of(error))) from None

    def _read(self, shard: int, rows: Integers) -> Array:
        """The ids in these ascending rows."""
        dataset_index = self.index.datasets[DATASET_KEYS[0]]
        dtype = dataset_index.format_of(shard).dtype
        start = dataset_index.chunk_table.item(dataset_index.table_starts.item(shard), OFFSET)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > _GAP_ROWS) + 1)
        firsts, lasts = np.array([(run[0], run[-1]) for run in runs]).T
        offsets, sizes = start + firsts * dtype.itemsize, (lasts - firsts + 1) * dtype.itemsize
        stretches = read_file_ranges(self.index.paths[shard], offsets, sizes)
        found = [np.frombuffer(stretch, dtype)[run - run[0]] for stretch, run in zip(stretches, runs, strict=True)]
        if self.index.changed_file(shard):
            problem = "the file has changed since it was scanned; make a new loader to read it as it is"
            raise ReadError(Cause(FaultKind.CHANGED, problem))
        return np.concatenate(found)
