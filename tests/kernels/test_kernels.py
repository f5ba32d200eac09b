"""Each compiled kernel gives the bytes that its NumPy twin does, and refuses what is out of bounds."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgen.kernels import DENSIFIED_TYPES, STANDARDIZED_TYPES, twins

compiled = pytest.importorskip("tensorgen.kernels._compiled")
cases = settings(max_examples=150)
generators = st.integers(0, 2**32).map(np.random.default_rng)
both = pytest.mark.parametrize("kernels", [compiled, twins], ids=["compiled", "numpy"])


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def integers(*values):
    return np.array(values, np.int64)


def assert_alike(run, target):
    """`run(kernels, target)` must do the same with both. Each gets a copy, so that no byte goes uncompared."""
    targets = target.copy(), target.copy()
    assert run(compiled, targets[0]) == run(twins, targets[1])
    assert targets[0].tobytes() == targets[1].tobytes()


@cases
@given(generators, st.integers(0, 40), st.sampled_from([0, 1, 7, 70, 300_000]), st.booleans())
def test_gather(rng, count, longest, all_longest):
    count = min(count, 3) if longest > 1000 else count
    sources = {number: noise(rng, longest + 50).data for number in (0, 5)}
    sizes = np.full(count, longest) if all_longest else rng.integers(0, longest + 1, count)
    ranges = rng.choice([0, 5], count), rng.integers(0, 51, count), sizes
    places = np.cumsum(sizes + 3) - sizes
    assert_alike(lambda kernels, out: kernels.gather(sources, *ranges, out, places), noise(rng, (sizes + 3).sum()))


@cases
@given(generators, st.lists(st.integers(0, 37), max_size=4), st.sampled_from([1, 2, 3, 4, 8, 12, 16]))
def test_scatter(rng, shape, size):
    shape = [min(length, 4) for length in shape[:-1]] + shape[-1:]

    def strided(steps):
        box = (*(slice(None, None, step) for step in steps), ...)
        return noise(rng, *np.multiply(shape, np.abs(steps)).astype(int), size).view(f"V{size}")[..., 0], box

    source, source_box = strided(rng.choice([1, 1, 1, 1, 2, -1], len(shape)))
    target, target_box = strided(rng.choice([1, 1, 2, 3, 4, 7, -1], len(shape)))
    assert_alike(lambda kernels, out: kernels.scatter(source[source_box], out[target_box]), target)


@cases
@given(generators, st.integers(0, 600), st.sampled_from([1, 2, 3, 4, 8, 80, 1000]))
def test_unshuffle(rng, size, width):
    source = noise(rng, size).tobytes()
    assert_alike(lambda kernels, out: kernels.unshuffle(source, out.data, width), noise(rng, size))


@cases
@given(generators, st.integers(0, 3000), st.sampled_from([None, 0, 255]))
def test_fletcher32(rng, size, byte):
    data = noise(rng, size).tobytes() if byte is None else bytes([byte] * size)
    assert compiled.fletcher32(data) == twins.fletcher32(data)


@cases
@given(generators, st.integers(0, 9), st.integers(0, 5), st.sampled_from([1, 2, 4, 8, 16]))
def test_pick_members(rng, count, members, size):
    records, offsets = noise(rng, count, size + 11), rng.integers(0, 12, members)
    assert_alike(lambda kernels, out: kernels.pick_members(records, offsets, out), noise(rng, count, members, size))


@cases
@given(generators, st.sampled_from(sorted(DENSIFIED_TYPES, key=str)), st.sampled_from([1, 9, 70_001]), st.booleans())
def test_densify(rng, dtype, width, has_targets):
    count, column_type = rng.integers(0, 9), "u4" if width > 9 else "u2"
    rows = np.zeros(count, np.dtype([("values", dtype, (20,)), ("columns", column_type, (20,))], align=True))
    rows["values"], rows["columns"] = rng.uniform(0, 120, (count, 20)), rng.integers(0, width, (count, 20))
    arguments = rng.integers(0, 21, count), rng.integers(-1, width, width * has_targets)
    target = np.ones((count, width), dtype)
    assert_alike(lambda kernels, out: kernels.densify(rows["values"], rows["columns"], *arguments, out), target)


@both
@pytest.mark.parametrize(
    ("length", "column", "targets"), [(3, 0, []), (-1, 0, []), (1, 4, []), (1, 1, [0]), (1, 0, [4])]
)
def test_densify_refuses_what_is_out_of_bounds(kernels, length, column, targets):
    values, columns = np.ones((1, 2)), np.full((1, 2), column, "u2")
    with pytest.raises(ValueError, match=r"range|kernel"):
        kernels.densify(values, columns, integers(length), integers(*targets), np.zeros((1, 4)))


@cases
@given(generators, st.integers(1, 4), st.sampled_from([1, 2, 3, 3, 4, 5, 8, 12]), st.sampled_from([0, 2, 50]))
def test_crop_flip(rng, axes, size, overhang):
    shape = rng.integers(0, 40 // axes, axes)
    box = rng.integers(0, shape + overhang % 10 + 1)
    starts = rng.integers(-overhang, np.maximum(shape - box, 0) + overhang + 1, (3, axes))
    source, flips = noise(rng, 3, *shape, size), rng.integers(0, 2, (3, axes))
    assert_alike(lambda kernels, out: kernels.crop_flip(source, starts, flips, out), noise(rng, 3, *box, size))


@cases
@given(
    generators,
    st.sampled_from(sorted(STANDARDIZED_TYPES, key=str)),
    st.sampled_from([0, 1, 100, 5000, 530_001]),
    st.sampled_from([1, 3, 96, 1023]),
    st.sampled_from([1, 1, 5, 333]),
)
def test_standardize(rng, types, count, period, run):
    stored, computed = types
    values = noise(rng, count * stored.itemsize).view(stored)
    values[values != values] = 0  # Which NaN comes of two is the processor's choice.
    mean, deviation = rng.normal(0, 50, (2, period)).astype(computed)
    skipped = rng.integers(0, 16)  # So that the result begins anywhere in a cache line.
    target = np.zeros(skipped + count, computed)
    assert_alike(lambda kernels, out: kernels.standardize(values, mean, deviation, run, out[skipped:]), target)


@cases
@given(generators, st.integers(1, 12), st.integers(0, 20))
def test_seed_words(rng, entropy_words, out_words):
    entropy = noise(rng, 3, 4 * entropy_words).view(np.uint32)
    assert_alike(lambda kernels, out: kernels.seed_words(entropy, out), np.zeros((3, out_words), np.uint32))


@pytest.mark.parametrize("count", [0, 1, 32, 70])
def test_twister_states(count):
    keys = noise(np.random.default_rng(count), count, 16).view(np.uint32)
    assert_alike(lambda kernels, out: kernels.twister_states(keys, out), np.zeros((count, 625), np.uint32))


@cases
@given(generators, st.lists(st.integers(0, 40), max_size=6), st.integers(0, 2), st.integers(0, 8))
def test_heap_objects(rng, sizes, damaged_bytes, room):
    objects = (struct.pack("<H6xQ", index, size) + bytes(-(-size // 8) * 8) for index, size in enumerate(sizes, 1))
    data = np.frombuffer(b"".join(objects) + struct.pack("<H6xQ8x", 0, 24), np.uint8).copy()
    data[rng.integers(0, len(data), damaged_bytes)] = noise(rng, damaged_bytes)
    assert_alike(lambda kernels, out: kernels.heap_objects(data.data, out), np.zeros((room, 3), np.int64))


@both
@pytest.mark.parametrize(
    ("number", "offset", "size", "place"),
    [(1, 0, 1, 0), (0, -1, 1, 0), (0, 8, 1, 0), (0, 0, -1, 0), (0, 0, 4, 5), (0, 0, 1, -1), (0, 2**63 - 1, 2, 0)],
)
def test_a_range_that_is_out_of_bounds_is_refused(kernels, number, offset, size, place):
    target = np.zeros(8, np.uint8)
    with pytest.raises(ValueError, match=r"range|kernel"):
        kernels.gather({0: memoryview(b"12345678")}, *map(integers, (number, offset, size)), target, integers(place))
    assert not target.any()


U8, F4, U4 = np.uint8, np.float32, np.uint32
MISFITS = [
    ("scatter", np.zeros((2, 3)), np.zeros((3, 2))),
    ("scatter", np.zeros(2, F4), np.zeros(2)),
    ("unshuffle", bytes(8), bytearray(7), 2),
    ("unshuffle", bytes(8), bytearray(8), 0),
    ("pick_members", np.zeros((2, 8), U8), integers(5), np.zeros((2, 1, 4), U8)),
    ("pick_members", np.zeros((2, 8), U8), integers(0), np.zeros((3, 1, 4), U8)),
    ("crop_flip", np.zeros((2, 4, 1), U8), integers(0), integers(0), np.zeros((2, 4, 1), U8)),
    ("standardize", np.zeros(5, U8), np.ones(1, F4), np.ones(1, F4), 1, np.zeros(4, F4)),
    ("standardize", np.zeros(4, U8), np.ones(2, F4), np.ones(1, F4), 1, np.zeros(4, F4)),
    ("standardize", np.zeros(4, np.int64), np.ones(1, F4), np.ones(1, F4), 1, np.zeros(4, F4)),
    ("seed_words", np.zeros((2, 4), U4), np.zeros((3, 4), U4)),
    ("twister_states", np.zeros((2, 4), U4), np.zeros((2, 624), U4)),
    ("heap_objects", bytes(32), np.zeros((2, 2), np.int64)),
]


@pytest.mark.parametrize("call", MISFITS, ids=lambda call: call[0])
def test_arrays_that_do_not_fit_one_another_are_refused(call):
    with pytest.raises(ValueError, match="kernel"):
        getattr(compiled, call[0])(*call[1:])
