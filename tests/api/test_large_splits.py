"""Splits work a piece at a time, so that they take a few bytes for each sample."""

import tracemalloc

import numpy as np
import pytest

from support import loader_of, samples_of, write
from tensorgen.util import arrays

WAYS = [{}, {"by": "group"}, {"stratify": "kind"}, {"by": "group", "stratify": "kind"}]


def samples(path, count):
    numbers = np.arange(count)
    return samples_of(write(path, x=numbers.astype("u1"), group=numbers // 40, kind=numbers * 7 % 10), "x")


@pytest.mark.parametrize("how", [*WAYS, {"stable": True}])
def test_the_length_of_a_piece_changes_no_part_and_no_state(tmp_path, monkeypatch, how):
    def parts_and_states():
        chosen = samples(tmp_path / "a.h5", 400).select(np.arange(400) % 11 > 0)
        return [(part.ids, loader_of(part).state_dict()) for part in chosen.split([0.6, 0.3, 0.1], **how)]

    whole = parts_and_states()
    monkeypatch.setattr(arrays, "_PIECE_LENGTH", 7)
    assert parts_and_states() == whole


def test_a_split_and_its_state_take_under_25_bytes_a_sample(tmp_path, monkeypatch):
    count = 2_000_000
    monkeypatch.setattr(arrays, "_PIECE_LENGTH", count // 100)
    whole = samples(tmp_path / "a.h5", count)
    tracemalloc.start()
    try:
        parts = whole.split([0.8, 0.2])
        assert loader_of(parts[0]).state_dict()["data"]["samples"] == 0.8 * count
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 25 * count
