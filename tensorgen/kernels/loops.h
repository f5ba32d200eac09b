/* The loops of the compiled kernels. They know nothing of Python, and trust their arguments: _compiled.c checks those.
 *
 * A loop that gains from vector instructions is compiled twice on x86, with AVX2 and without, and the processor is
 * asked at run time which it can run. Neither version may fuse or reorder floating-point operations.
 */
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#define WITH_AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#else
#define WITH_AVX2
#define HAS_AVX2 0
#endif

/* Define `name`, which runs `name_loop` as compiled for this processor. */
#define VECTORIZED(name, parameters, arguments)                          \
    static WITH_AVX2 void name##_avx2 parameters { name##_loop arguments; } \
    static void name parameters { if (HAS_AVX2) name##_avx2 arguments; else name##_loop arguments; }

typedef uint8_t byte;

/* ---- gather ---- */

enum { CACHE_LINE = 64, RANGES_AHEAD = 4, BYTES_AHEAD = 1024 };

static void gather(const byte **sources, const int64_t *sizes, byte *target, const int64_t *offsets, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        /* The processor cannot guess where the next ranges lie, so it is told. */
        int64_t ahead = i + RANGES_AHEAD;
        if (ahead < count)
            for (int64_t at = 0; at < sizes[ahead] && at < BYTES_AHEAD; at += CACHE_LINE)
                __builtin_prefetch(sources[ahead] + at);
        if (sizes[i])
            memmove(target + offsets[i], sources[i], sizes[i]);
    }
}

/* ---- unshuffle ---- */

INLINE void interleave(const byte *restrict planes, byte *restrict target, int64_t count, int64_t width) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t plane = 0; plane < width; plane++)
            target[i * width + plane] = planes[plane * count + i];
}

INLINE void unshuffle_loop(const byte *source, byte *target, int64_t size, int64_t width) {
    int64_t count = size / width;
    switch (width) { /* The compiler makes vector code only for a width that it knows. */
    case 2: interleave(source, target, count, 2); break;
    case 4: interleave(source, target, count, 4); break;
    case 8: interleave(source, target, count, 8); break;
    default: interleave(source, target, count, width);
    }
    for (int64_t at = count * width; at < size; at++)
        target[at] = source[at];
}
VECTORIZED(unshuffle, (const byte *source, byte *target, int64_t size, int64_t width), (source, target, size, width))

/* ---- fletcher32 ---- */

/* So many words, each times its weight, add up in 32 bits. */
enum { CHECKSUM_WORDS = 256 };

INLINE void fletcher32_loop(const byte *data, int64_t size, uint32_t *checksum) {
    uint64_t total = 0, running = 0, any = 0;
    for (int64_t left = size / 2; left > 0; left -= CHECKSUM_WORDS) {
        uint32_t count = left < CHECKSUM_WORDS ? left : CHECKSUM_WORDS, sum = 0, weighted = 0;
        for (uint32_t i = 0; i < count; i++, data += 2) {
            uint32_t word = data[0] << 8 | data[1];
            sum += word;
            weighted += word * (count - i);
        }
        running = (running + total * count + weighted) % 65535;
        total = (total + sum) % 65535;
        any |= sum;
    }
    if (size % 2) { /* An odd last byte is the high half of a word. */
        total = (total + (*data << 8)) % 65535;
        running = (running + total) % 65535;
        any |= *data;
    }
    *checksum = any ? (running ? running : 65535) << 16 | (total ? total : 65535) : 0;
}
VECTORIZED(fletcher32, (const byte *data, int64_t size, uint32_t *checksum), (data, size, checksum))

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

enum { MOST_AXES = 64 };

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

INLINE void reverse_elements_loop(const byte *source, byte *target, int64_t count, int64_t size) {
    switch (size) {
    case 1: reverse(source, target, count, 1); break;
    case 2: reverse(source, target, count, 2); break;
    case 3: /* A pixel moves as four bytes, of which the next one overwrites the last. The two ends have no room. */
        memcpy(target, source + (count - 1) * 3, 3);
        for (int64_t i = 1; i < count - 1; i++)
            memcpy(target + i * 3, source + (count - 1 - i) * 3, 4);
        memcpy(target + (count - 1) * 3, source, 3);
        break;
    case 4: reverse(source, target, count, 4); break;
    case 8: reverse(source, target, count, 8); break;
    case 12: reverse(source, target, count, 12); break;
    default: reverse(source, target, count, size);
    }
}
VECTORIZED(reverse_elements, (const byte *source, byte *target, int64_t count, int64_t size),
           (source, target, count, size))

/* Copy what lies inside the source, along `axis` and those after it. */
static void crop_axis(const Crop *crop, int axis, const byte *source, byte *target) {
    int64_t start = crop->starts[axis], size = crop->target_shape[axis], room = crop->source_shape[axis];
    if (start <= -size || start >= room)
        return;
    int64_t low = start < 0 ? -start : 0, high = room - start < size ? room - start : size, count = high - low;
    int64_t from = crop->source_strides[axis], to = crop->target_strides[axis], flip = crop->flips[axis];
    source += (start + low) * from;
    target += (flip ? size - high : low) * to;
    if (axis < crop->axes - 1)
        for (int64_t i = 0; i < count; i++)
            crop_axis(crop, axis + 1, source + (flip ? count - 1 - i : i) * from, target + i * to);
    else if (count > 0 && flip)
        reverse_elements(source, target, count, crop->element);
    else if (count > 0)
        memcpy(target, source, count * crop->element);
}

static void crop_flip(const Crop *crop, const byte *source, const byte *fill, byte *target) {
    int64_t size = crop->target_shape[0] * crop->target_strides[0];
    int leaves_source = 0;
    for (int axis = 0; axis < crop->axes; axis++)
        leaves_source |= crop->starts[axis] < 0 ||
                         crop->starts[axis] > crop->source_shape[axis] - crop->target_shape[axis];
    if (leaves_source) {
        memcpy(target, fill, crop->element);
        for (int64_t done = crop->element; done < size; done *= 2)
            memcpy(target + done, target, done < size - done ? done : size - done);
    }
    crop_axis(crop, 0, source, target);
}

/* ---- standardize ---- */

/* Value i takes the figures at (i / run) % period. */
typedef struct {
    const void *values, *mean, *deviation;
    void *out;
    int64_t count, period, run;
} Scaling;

#define STANDARDIZE(name, From, To)                                                     \
    INLINE void name##_loop(const Scaling *scaling) {                                   \
        const From *restrict values = scaling->values;                                  \
        const To *restrict mean = scaling->mean, *restrict deviation = scaling->deviation; \
        To *restrict out = scaling->out;                                                \
        int64_t step = scaling->run > 1 ? scaling->run : scaling->period, figure = 0;   \
        for (int64_t left = scaling->count; left > 0; left -= step) {                   \
            int64_t count = left < step ? left : step;                                  \
            if (scaling->run > 1) {                                                     \
                for (int64_t i = 0; i < count; i++)                                     \
                    out[i] = ((To)values[i] - mean[figure]) / deviation[figure];        \
                figure = (figure + 1) % scaling->period;                                \
            } else {                                                                    \
                for (int64_t i = 0; i < count; i++)                                     \
                    out[i] = ((To)values[i] - mean[i]) / deviation[i];                  \
            }                                                                           \
            values += count;                                                            \
            out += count;                                                               \
        }                                                                               \
    }                                                                                   \
    VECTORIZED(name, (const Scaling *scaling), (scaling))

STANDARDIZE(standardize_uint8, uint8_t, float)
STANDARDIZE(standardize_int8, int8_t, float)
STANDARDIZE(standardize_uint16, uint16_t, float)
STANDARDIZE(standardize_int16, int16_t, float)
STANDARDIZE(standardize_float32, float, float)
STANDARDIZE(standardize_int32, int32_t, double)
STANDARDIZE(standardize_float64, double, double)

/* ---- seed_words ---- */

enum { POOL_WORDS = 4 };

INLINE uint32_t hash_word(uint32_t word, uint32_t *state, uint32_t multiplier) {
    word ^= *state;
    *state *= multiplier;
    word *= *state;
    return word ^ word >> 16;
}

INLINE void mix_into(uint32_t *pool_word, uint32_t word, uint32_t *state) {
    uint32_t mixed = 0xca01f9ddu * *pool_word - 0x4973f715u * hash_word(word, state, 0x931e8875u);
    *pool_word = mixed ^ mixed >> 16;
}

/* Melissa O'Neill's seed sequence, with the constants that NumPy's SeedSequence has fixed. */
static void seed_words(const uint32_t *entropy, int64_t entropy_words, uint32_t *out, int64_t out_words) {
    uint32_t pool[POOL_WORDS], state = 0x43b0d7e5u;
    for (int i = 0; i < POOL_WORDS; i++)
        pool[i] = hash_word(i < entropy_words ? entropy[i] : 0, &state, 0x931e8875u);
    for (int64_t from = 0; from < POOL_WORDS || from < entropy_words; from++)
        for (int to = 0; to < POOL_WORDS; to++)
            if (from != to)
                mix_into(&pool[to], from < POOL_WORDS ? pool[from] : entropy[from], &state);
    state = 0x8b51f9ddu;
    for (int64_t i = 0; i < out_words; i++)
        out[i] = hash_word(pool[i % POOL_WORDS], &state, 0x58f38dedu);
}

/* ---- heap_objects ---- */

enum { HEAP_HEADER = 16 };

INLINE uint64_t little_endian(const byte *data, int size) {
    uint64_t number = 0;
    while (size--)
        number = number << 8 | data[size];
    return number;
}

/* Write each object's index, offset and size to `found`, and count them. -1 if one is malformed, or they do not fit. */
static int64_t heap_objects(const byte *data, int64_t size, int64_t *found, int64_t room) {
    int64_t count = 0;
    for (int64_t at = 0; size - at >= HEAP_HEADER;) {
        uint64_t index = little_endian(data + at, 2), length = little_endian(data + at + 8, 8);
        if (!index) { /* Free space, whose size counts its header. */
            if (length < HEAP_HEADER || length > (uint64_t)(size - at))
                return -1;
            at += length;
            continue;
        }
        at += HEAP_HEADER;
        if (length > (uint64_t)(size - at) || count == room)
            return -1;
        found[3 * count] = index;
        found[3 * count + 1] = at;
        found[3 * count++ + 2] = length;
        at += (length + 7) / 8 * 8;
    }
    return count;
}
