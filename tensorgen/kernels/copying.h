/* The loops that copy elements from one place to another. */
#include "vectors.h"

/* ---- gather ---- */

enum { RANGES_AHEAD = 4, LEAST_STREAMED_RANGE = 256 << 10 };

static void stream_range(byte *target, const byte *source, int64_t size) {
    int64_t at = bytes_to_next_line(target);
    memcpy(target, source, at);
    for (; at + CACHE_LINE <= size; at += CACHE_LINE) {
        __builtin_prefetch(source + at + BYTES_AHEAD);
        stream_line(target + at, source + at);
    }
    memcpy(target + at, source + at, size - at);
    end_streaming();
}

static void gather(const byte **sources, const int64_t *sizes, byte *target, const int64_t *offsets, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        /* The processor cannot guess where the next ranges lie, so it is told. */
        int64_t ahead = i + RANGES_AHEAD;
        if (ahead < count)
            for (int64_t at = 0; at < sizes[ahead] && at < BYTES_AHEAD; at += CACHE_LINE)
                __builtin_prefetch(sources[ahead] + at);
        if (sizes[i] >= LEAST_STREAMED_RANGE)
            stream_range(target + offsets[i], sources[i], sizes[i]);
        else if (sizes[i])
            memmove(target + offsets[i], sources[i], sizes[i]);
    }
}

/* ---- scatter ---- */

enum { MOST_AXES = 64, ROWS_AHEAD = 8, PLANES_AHEAD = 3 };

/* A copy between two strided arrays of one shape, which has at least two axes. Its elements have `element` bytes. */
typedef struct {
    int axes;
    int64_t element, shape[MOST_AXES + 2], source_strides[MOST_AXES + 2], target_strides[MOST_AXES + 2];
    /* For `masked_rows`: how many elements one store writes, which source byte goes to each place, and which count. */
    int64_t store_count;
    byte store_places[64];
    uint64_t store_mask;
} Scatter;

INLINE void scatter_rows(const Scatter *copy, const byte *source, byte *target, int64_t ahead, int64_t size) {
    int axis = copy->axes - 2;
    int64_t rows = copy->shape[axis], count = copy->shape[axis + 1];
    int64_t from_row = copy->source_strides[axis], from = copy->source_strides[axis + 1];
    int64_t to_row = copy->target_strides[axis], to = copy->target_strides[axis + 1];
    for (int64_t row = 0; row < rows; row++, source += from_row, target += to_row) {
        __builtin_prefetch(target + ahead, 1);
        __builtin_prefetch(target + ahead + (count - 1) * to, 1);
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; i++)
            memcpy(target + i * to, source + i * from, size);
    }
}

#if defined(__x86_64__)
/* The same for small elements that are contiguous in the source and close in the target, as where each channel of an
 * image has a chunk of its own. A masked store writes many of them at once, and touches no byte between them. */
static __attribute__((target("avx512bw,avx512vl"))) void masked_rows(const Scatter *copy, const byte *source,
                                                                     byte *target, int64_t ahead) {
    int axis = copy->axes - 2;
    int64_t rows = copy->shape[axis], count = copy->shape[axis + 1], step = copy->store_count;
    int64_t from_row = copy->source_strides[axis], to_row = copy->target_strides[axis];
    int64_t size = copy->element, to = copy->target_strides[axis + 1];
    __m512i places = _mm512_loadu_si512(copy->store_places);
    for (int64_t at = 0; at < count; at += step) {
        int64_t now = count - at < step ? count - at : step;
        uint64_t read = UINT64_MAX >> (64 - now * size), written = copy->store_mask & UINT64_MAX >> (64 - now * to);
        for (int64_t row = 0; row < rows; row++) {
            byte *place = target + row * to_row + at * to;
            __builtin_prefetch(place + ahead, 1);
            __m128i elements = _mm_maskz_loadu_epi8(read, source + row * from_row + at * size);
            _mm512_mask_storeu_epi8(place, written, _mm512_shuffle_epi8(_mm512_broadcast_i32x4(elements), places));
        }
    }
}
#endif

static void scatter_axis(const Scatter *copy, int axis, const byte *source, byte *target) {
    if (axis < copy->axes - 2) {
        for (int64_t i = 0; i < copy->shape[axis]; i++)
            scatter_axis(copy, axis + 1, source + i * copy->source_strides[axis],
                         target + i * copy->target_strides[axis]);
        return;
    }
    /* The place to fetch early: the same row of a later plane, or else a later row. */
    int64_t ahead = axis ? PLANES_AHEAD * copy->target_strides[axis - 1] : ROWS_AHEAD * copy->target_strides[axis];
#if defined(__x86_64__)
    if (copy->store_count) {
        masked_rows(copy, source, target, ahead);
        return;
    }
#endif
    switch (copy->element) {
    case 1: scatter_rows(copy, source, target, ahead, 1); break;
    case 2: scatter_rows(copy, source, target, ahead, 2); break;
    case 4: scatter_rows(copy, source, target, ahead, 4); break;
    case 8: scatter_rows(copy, source, target, ahead, 8); break;
    case 12: scatter_rows(copy, source, target, ahead, 12); break;
    case 16: scatter_rows(copy, source, target, ahead, 16); break;
    default: scatter_rows(copy, source, target, ahead, copy->element);
    }
}

static void scatter(Scatter *copy, const byte *source, byte *target) {
    int64_t size = copy->element, from = copy->source_strides[copy->axes - 1];
    int64_t to = copy->target_strides[copy->axes - 1];
    if (HAS_AVX512 && from == size && size <= 4 && size < to && to <= 16) {
        copy->store_count = 16 / size < 64 / to ? 16 / size : 64 / to;
        for (int i = 0; i < copy->store_count * size; i++) {
            int place = i / size * to + i % size;
            copy->store_places[place] = i;
            copy->store_mask |= (uint64_t)1 << place;
        }
    }
    scatter_axis(copy, 0, source, target);
}

/* ---- pick_members ---- */

INLINE void pick(const byte *records, int64_t count, int64_t record_size, const int64_t *offsets, int64_t members,
                 byte *target, int64_t size) {
    for (int64_t i = 0; i < count; i++, records += record_size)
        for (int64_t member = 0; member < members; member++, target += size)
            memmove(target, records + offsets[member], size);
}

static void pick_members(const byte *records, int64_t count, int64_t record_size, const int64_t *offsets,
                         int64_t members, byte *target, int64_t size) {
    switch (size) {
    case 2: pick(records, count, record_size, offsets, members, target, 2); break;
    case 4: pick(records, count, record_size, offsets, members, target, 4); break;
    case 8: pick(records, count, record_size, offsets, members, target, 8); break;
    default: pick(records, count, record_size, offsets, members, target, size);
    }
}

/* ---- crop_flip ---- */

/* One sample's crop. After `axes` axes comes an element of `element` bytes, which is copied whole. */
typedef struct {
    int axes;
    int64_t element;
    int64_t source_shape[MOST_AXES], target_shape[MOST_AXES], source_strides[MOST_AXES], target_strides[MOST_AXES];
    const int64_t *starts, *flips;
} Crop;

INLINE void reverse(const byte *restrict source, byte *restrict target, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * size, source + (count - 1 - i) * size, size);
}

INLINE void reverse_pixels(const byte *restrict source, byte *restrict target, int64_t count) {
    /* Two pixels move as eight bytes, of which the next move overwrites the last two. The two ends have no room. */
    int64_t i = 0;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    memcpy(target, source + (count - 1) * 3, 3);
    for (i = 1; i + 2 < count; i += 2) {
        uint64_t pair;
        memcpy(&pair, source + (count - 2 - i) * 3, 8);
        pair = (pair >> 24 & 0xffffff) | pair << 24;
        memcpy(target + i * 3, &pair, 8);
    }
#endif
    reverse(source, target + i * 3, count - i, 3);
}

/* Copy `rows` runs of `count` elements, each reversed if `flip` says so. */
INLINE void copy_rows_loop(const byte *source, int64_t from, byte *target, int64_t to, int64_t rows, int64_t count,
                           int64_t size, int flip) {
    for (int64_t row = 0; row < rows; row++, source += from, target += to) {
        __builtin_prefetch(source + ROWS_AHEAD * from);
        __builtin_prefetch(source + ROWS_AHEAD * from + CACHE_LINE);
        __builtin_prefetch(target + ROWS_AHEAD * to, 1);
        __builtin_prefetch(target + ROWS_AHEAD * to + CACHE_LINE, 1);
        switch (flip ? size : 0) {
        case 0: memcpy(target, source, count * size); break;
        case 1: reverse(source, target, count, 1); break;
        case 2: reverse(source, target, count, 2); break;
        case 3: reverse_pixels(source, target, count); break;
        case 4: reverse(source, target, count, 4); break;
        case 8: reverse(source, target, count, 8); break;
        case 12: reverse(source, target, count, 12); break;
        default: reverse(source, target, count, size);
        }
    }
}
VECTORIZED(copy_rows,
           (const byte *source, int64_t from, byte *target, int64_t to, int64_t rows, int64_t count, int64_t size,
            int flip),
           (source, from, target, to, rows, count, size, flip))

/* The part of a crop that lies inside the source, along one axis. A flipped axis goes backwards through the source. */
typedef struct {
    int64_t count, source_offset, source_step, target_offset, target_step;
} Overlap;

static Overlap overlap_along(const Crop *crop, int axis) {
    int64_t start = crop->starts[axis], size = crop->target_shape[axis], room = crop->source_shape[axis];
    if (start <= -size || start >= room)
        return (Overlap){0};
    int64_t low = start < 0 ? -start : 0, high = room - start < size ? room - start : size;
    int64_t from = crop->source_strides[axis], to = crop->target_strides[axis];
    if (crop->flips[axis])
        return (Overlap){high - low, (start + high - 1) * from, -from, (size - high) * to, to};
    return (Overlap){high - low, (start + low) * from, from, low * to, to};
}

/* Copy along `axes` axes. The last two are the rows of `copy_rows`, and their elements. */
static void crop_axes(const Overlap *axis, int axes, const byte *source, byte *target) {
    source += axis->source_offset;
    target += axis->target_offset;
    if (axes > 2) {
        for (int64_t i = 0; i < axis->count; i++)
            crop_axes(axis + 1, axes - 1, source + i * axis->source_step, target + i * axis->target_step);
        return;
    }
    const Overlap *run = axis + 1;
    int flip = run->source_step < 0;
    source += run->source_offset + (flip ? (run->count - 1) * run->source_step : 0);
    copy_rows(source, axis->source_step, target + run->target_offset, axis->target_step, axis->count, run->count,
              run->target_step, flip);
}

static void crop_flip(const Crop *crop, const byte *source, byte *target) {
    Overlap overlaps[1 + MOST_AXES];
    int leaves_source = 0, misses_source = 0;
    overlaps[0] = (Overlap){.count = 1}; /* So that there are at least two axes. */
    for (int axis = 0; axis < crop->axes; axis++) {
        overlaps[1 + axis] = overlap_along(crop, axis);
        leaves_source |= overlaps[1 + axis].count < crop->target_shape[axis];
        misses_source |= !overlaps[1 + axis].count;
    }
    if (leaves_source)
        memset(target, 0, crop->target_shape[0] * crop->target_strides[0]);
    if (!misses_source)
        crop_axes(overlaps, 1 + crop->axes, source, target);
}
