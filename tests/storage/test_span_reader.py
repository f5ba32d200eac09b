"""Merged reads give each range its own bytes, and hold a bounded number."""

from concurrent.futures import Future
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensorgen.storage import span_reader
from tensorgen.storage.base import ByteRanges
from tensorgen.storage.span_reader import Fetcher, SpanReader

SIZE = 1000
FILES = np.random.default_rng(0).integers(256, size=(3, SIZE), dtype="u1")
SMALL = {"_GAP": 10, "_STRETCH_BYTES": 100, "_AHEAD_BYTES": 200, "_BEHIND_BYTES": 200}


class ArrayFetcher(Fetcher):
    def __init__(self):
        self.started = []

    def start(self, file, start, stop):
        self.started.append((file, start, stop))
        answer = Future()
        answer.set_result(FILES[file, start:stop].tobytes())
        return answer

    def wait(self, answer):
        return answer.result()


def as_ranges(listed):
    return ByteRanges(*np.array(listed, np.int64).reshape(-1, 3).T)


some_ranges = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 700), st.integers(0, 300)), max_size=20)


@given(st.lists(st.tuples(some_ranges, some_ranges), max_size=4), st.randoms())
def test_any_ranges_in_any_order_whatever_was_hinted(calls, random):
    with mock.patch.multiple(span_reader, **SMALL):
        reader = SpanReader(ArrayFetcher(), np.full(3, SIZE), 0)
        for hinted, wanted in calls:
            with reader.prefetch([as_ranges(hinted + wanted[::2])]):
                inside = reader.read_ranges(as_ranges(wanted))
            for reads in inside, reader.read_ranges(as_ranges(wanted)):
                for number in random.sample(range(len(wanted)), len(wanted)):
                    file, offset, size = wanted[number]
                    assert bytes(reads.read(number)) == FILES[file, offset : offset + size].tobytes()


def test_neighbours_are_merged_and_only_so_much_is_fetched_ahead():
    fetcher = ArrayFetcher()
    with mock.patch.multiple(span_reader, **SMALL):
        reads = SpanReader(fetcher, np.full(3, SIZE), 0).read_ranges(
            as_ranges([(1, at, 20) for at in range(0, SIZE, 25)])
        )
        assert fetcher.started == [(1, 0, 95), (1, 100, 195), (1, 200, 295)]
        for number in range(40):
            reads.read(number)
    assert len(fetcher.started) == 10


def test_a_range_that_earlier_spans_hold_in_part_fetches_only_the_rest_and_at_once():
    fetcher = ArrayFetcher()
    reader = SpanReader(fetcher, np.full(3, SIZE), 0)
    reader.read_ranges(as_ranges([(1, 0, 100)]))
    with reader.prefetch([as_ranges([(1, 50, 100)])]):
        reads = reader.read_ranges(as_ranges([(1, 90, 50), (1, 10, 190)]))
        assert fetcher.started == [(1, 0, 100), (1, 100, 150), (1, 150, 200)]
        assert [bytes(reads.read(number)) for number in (0, 1)] == [bytes(FILES[1, 90:140]), bytes(FILES[1, 10:200])]
    assert len(fetcher.started) == 3
