/* What the kernels' loops share. They know nothing of Python, and trust their arguments: _compiled.c checks those.
 *
 * A loop that gains from vector instructions is compiled twice on x86, with AVX2 and without, and the processor is
 * asked at run time which it can run. Neither version may fuse or reorder floating-point operations.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2")))
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#define HAS_AVX512 (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
#else
#define WITH_AVX2
#define HAS_AVX2 0
#define HAS_AVX512 0
#endif

/* Define `name`, which runs `name_loop` as compiled for this processor. */
#define VECTORIZED(name, parameters, arguments)                          \
    static WITH_AVX2 void name##_avx2 parameters { name##_loop arguments; } \
    static void name parameters { if (HAS_AVX2) name##_avx2 arguments; else name##_loop arguments; }

typedef uint8_t byte;

/* ---- streaming stores ---- */

/* An ordinary store first reads its cache line from memory, and a streaming store does not. That halves the time to
 * write what is too large to stay in the cache. */
enum { CACHE_LINE = 64, BYTES_AHEAD = 1024 };

INLINE void stream_line(void *aligned_target, const void *source) {
#if defined(__x86_64__)
    for (int part = 0; part < 4; part++)
        _mm_stream_si128((__m128i *)aligned_target + part, _mm_loadu_si128((const __m128i *)source + part));
#else
    memcpy(aligned_target, source, CACHE_LINE);
#endif
}

/* Make the streaming stores visible to other processes before any later store is. */
INLINE void end_streaming(void) {
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

INLINE int64_t bytes_to_next_line(const void *pointer) { return -(uintptr_t)pointer % CACHE_LINE; }
