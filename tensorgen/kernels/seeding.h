/* The loops that make the seeds of random generators. */
#include "vectors.h"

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

/* ---- twister_states ---- */

enum { TWISTER_WORDS = 624, KEY_WORDS = 4, LANES = 32 };

/* The Mersenne Twister's seeding from an array, for up to LANES keys. Each word depends on the one before it, so the
 * vector instructions run across the keys. */
INLINE void twister_states_loop(const uint32_t *keys, int64_t count, uint32_t *out) {
    uint32_t words[TWISTER_WORDS][LANES], key[KEY_WORDS][LANES] = {{0}}, word = 19650218u;
    for (int lane = 0; lane < count; lane++)
        for (int i = 0; i < KEY_WORDS; i++)
            key[i][lane] = keys[lane * KEY_WORDS + i] + i;
    for (int i = 0; i < TWISTER_WORDS; word = 1812433253u * (word ^ word >> 30) + ++i)
        for (int lane = 0; lane < LANES; lane++)
            words[i][lane] = word;
    /* The first pass mixes in the key, and the second the position. Both skip word 0, which follows the last. */
    for (int step = 0, i = 1; step < 2 * TWISTER_WORDS - 1; step++) {
        uint32_t *restrict now = words[i];
        const uint32_t *restrict before = words[i > 1 || !step ? i - 1 : TWISTER_WORDS - 1];
        if (step < TWISTER_WORDS)
            for (int lane = 0; lane < LANES; lane++)
                now[lane] = (now[lane] ^ (before[lane] ^ before[lane] >> 30) * 1664525u) + key[step % KEY_WORDS][lane];
        else
            for (int lane = 0; lane < LANES; lane++)
                now[lane] = (now[lane] ^ (before[lane] ^ before[lane] >> 30) * 1566083941u) - i;
        i = i + 1 < TWISTER_WORDS ? i + 1 : 1;
    }
    for (int lane = 0; lane < count; lane++, out += TWISTER_WORDS + 1) {
        out[0] = 0x80000000u;
        for (int i = 1; i < TWISTER_WORDS; i++)
            out[i] = words[i][lane];
        out[TWISTER_WORDS] = TWISTER_WORDS;
    }
}
VECTORIZED(twister_states, (const uint32_t *keys, int64_t count, uint32_t *out), (keys, count, out))
