/* The loops that read HDF5's own formats. */
#include "vectors.h"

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
