"""Reading ranges from storage with a long latency: neighbours are merged into spans, and many are in flight."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.storage.base import ByteRanges, RangeReader, RangeReads
from tensorgen.util.arrays import Bytes, Integers, starts_of
from tensorgen.util.sizes import KiB, MiB

# Reading across a gap this small costs less than another request.
_GAP = 32 * KiB
# Ranges are merged within stretches of a file of this size, or a few times `read_size`. Longer ones are read in parts.
_STRETCH_BYTES = 4 * MiB
# So many bytes are fetched ahead of the range that is being taken, and so many of those before it are kept.
_AHEAD_BYTES = _BEHIND_BYTES = 64 * MiB
_NO_SPAN = -1


class Fetcher(ABC):
    """A way to have many reads of some files under way at once."""

    @abstractmethod
    def start(self, file: int, start: int, stop: int) -> Future[Bytes]:
        """Begin to read a range that is not empty."""

    @abstractmethod
    def wait(self, answer: Future[Bytes]) -> Bytes:
        """The bytes of a read that was begun."""

    def close(self) -> None:
        """Let go of whatever it holds."""
        return


@dataclass(slots=True)
class _FileSpan:
    """Neighbouring ranges of one file, with the gaps between them."""

    file: int
    start: int
    stop: int
    #: How many bytes the spans before it have.
    position: int
    #: The reads of its parts. There are none before it is begun, and none once it has been dropped.
    answers: list[Future[Bytes]] | None = None
    data: memoryview | None = None


class SpanReader(RangeReader):
    """A `RangeReader` that fetches spans ahead of their use, in the order in which they were asked for.

    It keeps the latest until `release`, since finding a value in HDF5's heap reads the same bytes up to three times.
    """

    capacity = 1 << 20

    def __init__(self, fetcher: Fetcher, file_sizes: Integers, read_size: int) -> None:
        self._fetcher = fetcher
        self._file_sizes = file_sizes
        # A range's key is its offset, were the files laid end to end with more than a gap between them.
        self._file_keys = starts_of(file_sizes + _GAP + 1)
        self._stretch = max(_STRETCH_BYTES, -(-4 * read_size // MiB) * MiB)
        self._spans: list[_FileSpan] = []
        #: The keys at which each span starts and stops.
        self._keys = np.empty((0, 2), np.int64)
        #: The spans before the first number have been dropped, and those before the second have been begun.
        self._kept = self._begun = 0
        self._is_hinted = False

    @contextlib.contextmanager
    def prefetch(self, ranges: Iterable[ByteRanges]) -> Iterator[None]:
        if listed := list(ranges):
            self._add_spans(ByteRanges(*(np.concatenate(columns) for columns in zip(*listed, strict=True))))
        was_hinted, self._is_hinted = self._is_hinted, True
        try:
            yield
        finally:
            self._is_hinted = was_hinted

    def read_ranges(self, ranges: ByteRanges) -> RangeReads:
        numbers, held = self._spans_at(ranges)
        # A range that a hint left out altogether is one that will most likely not be taken.
        is_wanted = (held < ranges.sizes) & ((held > 0) | (not self._is_hinted))
        if is_wanted.any():
            self._add_spans(ByteRanges(*(column[is_wanted] for column in ranges)))
            numbers, held = self._spans_at(ranges)
        return _SpanReads(self, np.stack([numbers, *ranges], axis=1).tolist())

    def release(self) -> None:
        self._drop_before(len(self._spans))
        self._spans, self._keys, self._kept, self._begun = [], self._keys[:0], 0, 0

    def forget(self, file: int) -> None:
        self.release()

    def close(self) -> None:
        self.release()
        self._fetcher.close()

    def take(self, number: int, file: int, offset: int, size: int) -> Bytes:
        """The bytes of a range, from the span with this number and those that continue it, or else by itself."""
        if not size:
            return b""
        if offset < 0 or offset + size > self._file_sizes.item(file):
            raise ReadError(Cause(FaultKind.UNREADABLE, "the file is truncated"))
        parts: list[Bytes] = []
        stop = offset + size
        while number >= self._kept:
            span = self._spans[number]
            if span.data is None:
                self._advance_to(number)
            parts.append(self._data_of(span)[offset - span.start : stop - span.start])
            if stop <= span.stop:
                break
            offset = span.stop
            number = self._spans_at(ByteRanges(*np.array([[file], [offset], [stop - offset]])))[0].item()
        else:
            parts.append(self._data_of(_FileSpan(file, offset, stop, 0)))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _data_of(self, span: _FileSpan) -> memoryview:
        if span.data is None:
            if not span.answers or any(answer.cancelled() for answer in span.answers):  # As when a task has ended.
                span.answers = self._begin(span)
            parts = [self._fetcher.wait(answer) for answer in span.answers]
            span.data, span.answers = memoryview(parts[0] if len(parts) == 1 else b"".join(parts)), None
        return span.data

    def _begin(self, span: _FileSpan) -> list[Future[Bytes]]:
        count = max((span.stop - span.start) // self._stretch, 1)
        edges = [span.start + (span.stop - span.start) * part // count for part in range(count + 1)]
        return [self._fetcher.start(span.file, edges[part], edges[part + 1]) for part in range(count)]

    def _advance_to(self, number: int) -> None:
        """Drop the spans far before this one, and begin those shortly after it."""
        spans, position = self._spans, self._spans[number].position
        self._drop_before(
            next(n for n in range(self._kept, number + 1) if spans[n].position >= position - _BEHIND_BYTES)
        )
        self._begun = max(self._begun, number)
        while self._begun < len(spans) and spans[self._begun].position < position + _AHEAD_BYTES:
            with contextlib.suppress(*READ_ERRORS):  # Taking its ranges meets the error again.
                spans[self._begun].answers = self._begin(spans[self._begun])
            self._begun += 1

    def _drop_before(self, number: int) -> None:
        for span in self._spans[self._kept : number]:
            if span.answers is not None:
                for answer in span.answers:
                    answer.cancel()
            span.answers = span.data = None
        self._kept = number

    def _spans_at(self, ranges: ByteRanges) -> tuple[Integers, Integers]:
        """For each range, the number of a kept span that holds its start, or `_NO_SPAN`, and how many of its bytes."""
        if self._kept == len(self._spans):
            return np.full(len(ranges.files), _NO_SPAN), np.zeros(len(ranges.files), np.int64)
        numbers = self._kept + np.argsort(self._keys[self._kept :, 0], kind="stable")
        starts, stops = self._keys[numbers].T
        # Spans may overlap, so of those that start early enough, the one that reaches farthest is tried.
        is_farthest = stops == np.maximum.accumulate(stops)
        farthest = np.maximum.accumulate(np.where(is_farthest, np.arange(len(stops)), 0))
        keys = self._file_keys[ranges.files] + ranges.offsets
        tried = farthest[np.maximum(starts.searchsorted(keys, "right") - 1, 0)]
        held = np.where(starts[tried] <= keys, np.maximum(np.minimum(stops[tried] - keys, ranges.sizes), 0), 0)
        return np.where(held > 0, numbers[tried], _NO_SPAN), held

    def _add_spans(self, ranges: ByteRanges) -> None:
        """Merge what no span holds of these ranges into new spans, and begin the first of those."""
        is_in_file = (ranges.offsets >= 0) & (ranges.offsets + ranges.sizes <= self._file_sizes[ranges.files])
        while (held := self._spans_at(ranges)[1]).any():
            ranges = ByteRanges(ranges.files, ranges.offsets + held, ranges.sizes - held)
        wanted = np.flatnonzero((ranges.sizes > 0) & is_in_file)
        if not len(wanted):
            return
        wanted = wanted[np.lexsort((ranges.offsets[wanted], ranges.files[wanted]))]
        files, offsets, sizes = (column[wanted] for column in ranges)
        keys = self._file_keys[files] + offsets
        is_far = keys[1:] > np.maximum.accumulate(keys + sizes)[:-1] + _GAP
        firsts = np.flatnonzero(np.append(True, is_far | (np.diff(offsets // self._stretch) != 0)))
        order = np.argsort(np.minimum.reduceat(wanted, firsts))
        files, starts, stops = (
            files[firsts][order],
            offsets[firsts][order],
            np.maximum.reduceat(offsets + sizes, firsts),
        )
        stops = stops[order]
        last = self._spans[-1] if self._spans else _FileSpan(0, 0, 0, 0)
        positions = last.position + last.stop - last.start + starts_of(stops - starts)[:-1]
        first_new = len(self._spans)
        self._spans += map(_FileSpan, files.tolist(), starts.tolist(), stops.tolist(), positions.tolist())
        self._keys = np.concatenate(
            [self._keys, np.stack([starts, stops], axis=1) + self._file_keys[files, np.newaxis]]
        )
        self._advance_to(first_new)


class _SpanReads(RangeReads):
    """The `RangeReads` of a `SpanReader`. Each range is its span's number, its file, its offset and its size."""

    def __init__(self, reader: SpanReader, ranges: list[list[int]]) -> None:
        self._reader = reader
        self._ranges = ranges

    def read(self, number: int) -> Bytes:
        return self._reader.take(*self._ranges[number])
