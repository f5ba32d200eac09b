/* The loops that cast values, subtract a mean and divide by a deviation. */
#include "vectors.h"

enum { LEAST_STREAMED_RESULT = 2 << 20 };

/* Value i takes the figures at (i / run) % period. */
typedef struct {
    const void *values, *mean, *deviation;
    void *out;
    int64_t count, period, run;
} Scaling;

/* In a stretch, the figures move on by `step`, which is 0 or 1, from each value to the next. */
#define STANDARDIZE(name, From, To)                                                                               \
    INLINE void name##_values(const From *restrict values, const To *restrict mean, const To *restrict deviation, \
                              int step, To *restrict out, int64_t from, int64_t count) {                          \
        for (int64_t i = 0; i < count; i++)                                                                       \
            out[i] = ((To)values[from + i] - mean[(from + i) * step]) / deviation[(from + i) * step];             \
    }                                                                                                             \
    INLINE void name##_stretch(const From *values, const To *mean, const To *deviation, int step, To *out,        \
                               int64_t count, int is_streamed) {                                                  \
        enum { LINE = CACHE_LINE / sizeof(To) };                                                                  \
        int64_t at = 0;                                                                                           \
        if (is_streamed && count >= 4 * LINE) {                                                                   \
            at = bytes_to_next_line(out) / sizeof(To);                                                            \
            name##_values(values, mean, deviation, step, out, 0, at);                                             \
            for (To lines[2 * LINE]; at + 2 * LINE <= count; at += 2 * LINE) {                                    \
                name##_values(values, mean, deviation, step, lines, at, 2 * LINE);                                \
                stream_line(out + at, lines);                                                                     \
                stream_line(out + at + LINE, lines + LINE);                                                       \
            }                                                                                                     \
        }                                                                                                         \
        name##_values(values, mean, deviation, step, out + at, at, count - at);                                   \
    }                                                                                                             \
    INLINE void name##_loop(const Scaling *scaling) {                                                             \
        const From *values = scaling->values;                                                                     \
        const To *mean = scaling->mean, *deviation = scaling->deviation;                                          \
        To *out = scaling->out;                                                                                   \
        int is_streamed = scaling->count * sizeof(To) >= LEAST_STREAMED_RESULT;                                   \
        int64_t length = scaling->run > 1 ? scaling->run : scaling->period;                                       \
        for (int64_t at = 0, figure = 0; at < scaling->count; at += length) {                                     \
            int64_t count = scaling->count - at < length ? scaling->count - at : length;                          \
            if (scaling->run > 1) {                                                                               \
                name##_stretch(values + at, mean + figure, deviation + figure, 0, out + at, count, is_streamed);  \
                figure = (figure + 1) % scaling->period;                                                          \
            } else {                                                                                              \
                name##_stretch(values + at, mean, deviation, 1, out + at, count, is_streamed);                    \
            }                                                                                                     \
        }                                                                                                         \
        end_streaming();                                                                                          \
    }                                                                                                             \
    VECTORIZED(name, (const Scaling *scaling), (scaling))

STANDARDIZE(standardize_uint8, uint8_t, float)
STANDARDIZE(standardize_int8, int8_t, float)
STANDARDIZE(standardize_uint16, uint16_t, float)
STANDARDIZE(standardize_int16, int16_t, float)
STANDARDIZE(standardize_float32, float, float)
STANDARDIZE(standardize_int32, int32_t, double)
STANDARDIZE(standardize_float64, double, double)
