"""The kernels in NumPy. Each gives the same bytes as its compiled twin, and says what both do.

Arrays are C-contiguous, and a target does not overlap its source. A range that is out of bounds is a `ValueError`.
"""

from __future__ import annotations

import struct

import numpy as np

from tensorgen.util.arrays import Array, Bytes, Integers

_CHECKSUM_ROW = 256
# Fewer ranges of one source than this are copied sooner one by one.
_FEW_RANGES = 8
_HEAP_OBJECT_HEADER = struct.Struct("<H6xQ")


def gather(
    sources: dict[int, memoryview],
    numbers: Integers,
    offsets: Integers,
    sizes: Integers,
    target: Array,
    target_offsets: Integers,
) -> None:
    """Copy `sizes[i]` bytes from `offsets[i]` of `sources[numbers[i]]` to `target_offsets[i]` of the bytes `target`."""
    _require_within(target_offsets, sizes, len(target))
    distinct = np.unique(numbers).tolist()
    if not sources.keys() >= set(distinct):
        raise ValueError("A range is in no source.")
    lengths = np.array([len(sources[number]) for number in distinct], np.int64)
    _require_within(offsets, sizes, lengths[np.searchsorted(distinct, numbers)])
    if len(numbers) > _FEW_RANGES * len(distinct) and sizes.min() == sizes.max() > 0:
        size = sizes.item(0)
        for number in distinct:
            chosen = np.flatnonzero(numbers == number)
            _at_every_byte(target, size)[target_offsets[chosen]] = _at_every_byte(sources[number], size)[
                offsets[chosen]
            ]
        return
    flat = target.data
    columns = (column.tolist() for column in (numbers, offsets, sizes, target_offsets))
    for number, offset, size, target_offset in zip(*columns, strict=True):
        flat[target_offset : target_offset + size] = sources[number][offset : offset + size]


def _at_every_byte(data: memoryview | Array, size: int) -> Array:
    """A view in which element i is the `size` bytes from offset i."""
    return np.ndarray(len(data) - size + 1, f"V{size}", data, 0, (1,))


def _require_within(offsets: Integers, sizes: Integers | int, room: Integers | int) -> None:
    if np.any((offsets < 0) | (sizes < 0) | (sizes > room) | (offsets > room - sizes)):
        raise ValueError("A range is out of bounds.")


def scatter(source: Array, target: Array) -> None:
    """Copy the bytes of each element to an array of the same shape. These two arrays may have any strides."""
    if (source.shape, source.itemsize) != (target.shape, target.itemsize):
        raise ValueError("The arrays differ in shape or in the size of their elements.")
    if not target.size:
        return
    # NumPy is slow over many short runs, so a last axis that is contiguous in both is copied as one element.
    is_run = source.ndim > 0 and source.strides[-1] == target.strides[-1] == source.itemsize
    element = np.dtype((np.void, source.itemsize * (source.shape[-1] if is_run else 1)))
    target.view(element)[...] = source.view(element)


def unshuffle(source: Bytes, target: memoryview, width: int) -> None:
    """Undo the byte shuffle of elements of `width` bytes. Bytes after the last whole element are as they were."""
    planes, elements, count = np.frombuffer(source, np.uint8), np.frombuffer(target, np.uint8), len(source) // width
    whole = count * width
    for byte in range(min(width, whole)):  # Several times quicker than one transposing copy.
        elements[byte:whole:width] = planes[byte * count : (byte + 1) * count]
    elements[whole:] = planes[whole:]


def fletcher32(data: Bytes) -> int:
    """HDF5's checksum: over big-endian 16-bit words, their sum and the sum of their running sums."""
    count = (len(data) + 1) // 2
    rows = -(-count // _CHECKSUM_ROW)
    # Zeros in front change neither sum, and an odd last byte is the high half of a word.
    padded = np.zeros(rows * _CHECKSUM_ROW * 2, np.uint8)
    padded[len(padded) - 2 * count :][: len(data)] = np.frombuffer(data, np.uint8)
    words = padded.view(">u2").reshape(rows, _CHECKSUM_ROW)
    by_row, by_column = words.sum(axis=1, dtype=np.int64), words.sum(axis=0, dtype=np.int64)
    total = int(by_column.sum())
    if not total:
        return 0
    # A word counts once for itself and for each word after it: those in later rows, and those in its own.
    running = int((by_row % 65535) @ (np.arange(rows)[::-1] % 65535)) * _CHECKSUM_ROW
    running += int(by_column @ np.arange(_CHECKSUM_ROW, 0, -1))
    return ((running - 1) % 65535 + 1) << 16 | ((total - 1) % 65535 + 1)


def pick_members(records: Array, offsets: Integers, target: Array) -> None:
    """Copy the member at each of `offsets` out of each record.

    Both arrays hold bytes: `records` as (records, bytes), and `target` as (records, members, bytes).
    """
    size = target.shape[2]
    _require_within(offsets, size, records.shape[1])
    if not target.size:
        return
    for member, offset in enumerate(offsets.tolist()):
        target[:, member].view(f"V{size}")[...] = records[:, offset : offset + size].view(f"V{size}")


def densify(values: Array, columns: Array, lengths: Integers, targets: Integers, out: Array) -> None:
    """Make each row of `out` from the first `lengths` of its row of `values`, which are added up by their `columns`.

    Unless `targets` is empty, it has the column of `out` for each stored column, or -1 to leave that out.
    """
    _require_within(np.zeros_like(lengths), lengths, min(values.shape[1], columns.shape[1]))
    longest = int(lengths.max(initial=0))
    is_used = np.arange(longest) < lengths[:, np.newaxis]
    values, columns = values[:, :longest][is_used], columns[:, :longest][is_used].astype(np.int64)
    row_starts = (np.arange(len(out)) * out.shape[1]).repeat(lengths)
    if len(targets):
        _require_within(columns, 1, len(targets))
        wanted = np.flatnonzero(targets[columns] >= 0)
        values, columns, row_starts = values[wanted], targets[columns[wanted]], row_starts[wanted]
    _require_within(columns, 1, out.shape[1])
    out[...] = 0
    np.add.at(out.reshape(-1), row_starts + columns, values)


def crop_flip(source: Array, starts: Integers, flips: Integers, target: Array) -> None:
    """Copy a box of each sample, and reverse it along the axes that `flips` marks.

    Both arrays hold bytes, as (samples, *axes, bytes of an element). `starts` and `flips` have a row for each sample.
    Where a box leaves its sample, it gets zeros.
    """
    if not target.size:
        return
    element = f"V{target.shape[-1]}"
    source, target = source.view(element)[..., 0], target.view(element)[..., 0]
    for sample, box, corner, flipped in zip(source, target, starts.tolist(), flips.tolist(), strict=True):
        box = box[tuple(slice(None, None, -1 if flip else 1) for flip in flipped)]
        inside = sample[tuple(slice(max(at, 0), max(at + size, 0)) for at, size in zip(corner, box.shape, strict=True))]
        if inside.shape != box.shape:
            box[...] = np.zeros((), element)
        box[tuple(slice(max(-at, 0), max(-at, 0) + size) for at, size in zip(corner, inside.shape, strict=True))] = (
            inside
        )


def standardize(values: Array, mean: Array, deviation: Array, run: int, out: Array) -> None:
    """Compute `(values - mean) / deviation` in the type of `out` and of the figures. All arrays have one axis.

    Value i takes the figures at `i // run % len(mean)`. The pairs of types are those in `STANDARDIZED_TYPES`.
    """
    period = len(mean) * run
    whole = len(values) // period * period
    rest = np.arange(len(values) - whole) // run
    by_figure = (-1, len(mean), run) if run > 1 else (-1, 1, len(mean))
    figure_shape = (-1, 1) if run > 1 else (-1,)
    stretches = (
        (values[:whole].reshape(by_figure), out[:whole].reshape(by_figure), np.arange(len(mean)).reshape(figure_shape)),
        (values[whole:], out[whole:], rest),
    )
    with np.errstate(all="ignore"):
        for stretch, result, figures in stretches:
            np.subtract(stretch, mean[figures], out=result, dtype=out.dtype)
            result /= deviation[figures]


def seed_words(entropy: Array, out: Array) -> None:
    """Fill each row of `out` with the 32-bit words that a `SeedSequence` generates from that row of `entropy`."""
    for words, row in zip(entropy, out, strict=True):
        row[:] = np.random.SeedSequence(words).generate_state(len(row))


def twister_states(keys: Array, out: Array) -> None:
    """Fill each row of `out` with the 624 words and the position that `numpy.random.seed` makes of four key words."""
    twister = np.random.RandomState(0)
    for key, row in zip(keys, out, strict=True):
        twister.seed(key)
        _, row[:-1], row[-1], *_ = twister.get_state()


def heap_objects(data: Bytes, found: Integers) -> int:
    """List the objects in some bytes of an HDF5 global heap collection, which begin at an object's header.

    A row of `found` gets each one's index, offset and size. The result is how many there are, or -1 if one is
    malformed or they do not fit in `found`.
    """
    count = at = 0
    while len(data) - at >= _HEAP_OBJECT_HEADER.size:
        index, size = _HEAP_OBJECT_HEADER.unpack_from(data, at)
        if not index:  # Free space, whose size counts its header.
            if not _HEAP_OBJECT_HEADER.size <= size <= len(data) - at:
                return -1
            at += size
            continue
        at += _HEAP_OBJECT_HEADER.size
        if size > len(data) - at or count == len(found):
            return -1
        found[count] = index, at, size
        count += 1
        at += -(-size // 8) * 8
    return count
