"""Looking up ids as tables write them."""

from __future__ import annotations

import array
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorgen.tables.cells import without_point
from tensorgen.tables.columns import BATCH_SIZE, batches, flags_of
from tensorgen.tables.known_ids import NO_ROW, HashedIds, KnownIds, RepeatedIds, steps
from tensorgen.util.arrays import Flags, Integers

_FILE_ENDING = re.compile(r"\.(h5|hdf5|hd5|hdf|he5|h5ad|mat|nc)$", re.IGNORECASE)
# How every key ends that `without_point` or the removal of a file's ending would change.
_ADDED_ENDING = re.compile(rf"[.,]00?$|\+[0-9][0-9]$|{_FILE_ENDING.pattern}", re.IGNORECASE)
_FOLDER = re.compile(r"[^/\\]*[/\\]")


class IdMatcher:
    """A look-up of known ids that forgives the ways in which tables change them.

    A spreadsheet adds `.0` and drops leading zeros, and people write paths.
    """

    def __init__(self, ids: KnownIds | Sequence[str]) -> None:
        self._ids = ids if isinstance(ids, KnownIds) else HashedIds.of(ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(map(self._ids.at, steps(len(self), BATCH_SIZE)))

    @property
    def repeated(self) -> RepeatedIds:
        """The ids that `find` never gives, since it gives the last of those with the same text."""
        return self._ids.repeated

    @property
    def distinct_count(self) -> int:
        return len(self) - len(self.repeated.earlier)

    def id_at(self, number: int) -> str:
        return self._ids.at(np.array([number]))[0]

    def find(self, keys: Iterable[str]) -> Integers:
        """For each key the number of its id, or `NO_ROW`. An id that some key spells exactly has no loose match."""
        # These grow in place, where joining the batches would take twice the memory.
        all_numbers, all_exact, all_loose = array.array("q"), bytearray(), bytearray()
        for batch in batches(keys):
            distinct = set(batch)
            if 2 * len(distinct) > len(batch):
                results = self._find_each(batch)
            else:
                position_of = {key: position for position, key in enumerate(distinct)}
                positions = np.fromiter(map(position_of.__getitem__, batch), np.int64)
                results = tuple(result[positions] for result in self._find_each(list(position_of)))
            all_numbers.frombytes(results[0].tobytes())
            all_exact += results[1].tobytes()
            all_loose += results[2].tobytes()
        numbers = np.frombuffer(all_numbers, np.int64)
        loose = np.flatnonzero(np.frombuffer(all_loose, bool))
        if len(loose):
            numbers[loose[np.isin(numbers[loose], numbers[np.frombuffer(all_exact, bool)])]] = NO_ROW
        return numbers

    def _find_each(self, keys: list[str]) -> tuple[Integers | Flags, ...]:
        """Each key's number, which keys are exact, and which match only if leading zeros are ignored."""
        numbers = self._ids.numbers_of(keys)
        exact = numbers != NO_ROW
        loose = np.zeros(len(keys), bool)
        if exact.all():
            return numbers, exact, loose
        names = list(keys)
        rows = np.flatnonzero(~exact & flags_of(map(_ADDED_ENDING.search, keys))).tolist()
        for row in rows:
            names[row] = _FILE_ENDING.sub("", without_point(keys[row]))
        while rows:  # A path loses one folder after another.
            numbers[rows] = self._ids.numbers_of([names[row] for row in rows])
            missed = itertools.compress(rows, (numbers[rows] == NO_ROW).tolist())
            rows = [row for row in missed if _FOLDER.match(names[row]) and _FILE_ENDING.search(keys[row])]
            for row in rows:
                names[row] = _FOLDER.sub("", names[row], count=1)
        is_number = (numbers == NO_ROW) & flags_of(map(str.isdigit, names))
        if is_number.any():
            numbers[is_number] = self._with_any_zeros(list(itertools.compress(names, is_number.tolist())))
            loose = is_number & (numbers != NO_ROW)
        return numbers, exact, loose

    def _with_any_zeros(self, names: list[str]) -> Integers:
        """For each whole number, the id that differs from it only in leading zeros. `NO_ROW` unless just one does."""
        bare = [name.lstrip("0") or "0" for name in names]
        numbers = self._ids.numbers_of(bare)
        hits = (numbers != NO_ROW).astype(int)
        for size in self._ids.padded_sizes:
            padded = [name.encode().rjust(size, b"0").decode() for name in bare]
            found = self._ids.numbers_of(padded)
            is_new = (found != NO_ROW) & (found != numbers)
            numbers = np.where(is_new & (hits == 0), found, numbers)
            hits += is_new
        return np.where(hits == 1, numbers, NO_ROW)
