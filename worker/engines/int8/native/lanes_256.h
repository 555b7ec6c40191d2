/* Sixteen floats as two 256-bit registers. The other lanes_*.h have the same operations. */
#pragma once

typedef struct {
    __m256 low, high;
} Lanes;

#define BOTH(operation, a, b) ((Lanes){operation(a.low, b.low), operation(a.high, b.high)})

INLINE Lanes splat(float x) { return (Lanes){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE Lanes load(const float *x) { return (Lanes){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
INLINE Lanes add(Lanes a, Lanes b) { return BOTH(_mm256_add_ps, a, b); }
INLINE Lanes subtract(Lanes a, Lanes b) { return BOTH(_mm256_sub_ps, a, b); }
INLINE Lanes multiply(Lanes a, Lanes b) { return BOTH(_mm256_mul_ps, a, b); }
INLINE Lanes maximum(Lanes a, Lanes b) { return BOTH(_mm256_max_ps, a, b); }
INLINE Lanes minimum(Lanes a, Lanes b) { return BOTH(_mm256_min_ps, a, b); }
INLINE Lanes magnitude(Lanes x) { return BOTH(_mm256_andnot_ps, splat(-0.0f), x); }
INLINE __m256 low_half(Lanes x) { return x.low; }
INLINE __m256 high_half(Lanes x) { return x.high; }

INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) {
    return (Lanes){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

/* c - a * b */
INLINE Lanes multiply_subtract(Lanes a, Lanes b, Lanes c) {
    return (Lanes){_mm256_fnmadd_ps(a.low, b.low, c.low), _mm256_fnmadd_ps(a.high, b.high, c.high)};
}

INLINE Lanes swap_neighbours(Lanes x) {
    return (Lanes){_mm256_permute_ps(x.low, 0xB1), _mm256_permute_ps(x.high, 0xB1)};
}

INLINE Lanes swap_pairs(Lanes x) {
    return (Lanes){_mm256_permute_ps(x.low, 0x4E), _mm256_permute_ps(x.high, 0x4E)};
}

/* Moves each lane's lowest bits into its exponent. */
INLINE Lanes bits_to_exponent(Lanes x) {
    return (Lanes){_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.low), 23)),
                   _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x.high), 23))};
}

INLINE Lanes load_sums(const int32_t *x) {
    return (Lanes){_mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i *)x)),
                   _mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i *)(x + 8)))};
}

INLINE void store(float *to, Lanes x) {
    _mm256_storeu_ps(to, x.low);
    _mm256_storeu_ps(to + 8, x.high);
}

INLINE __m256i round_to_words(__m256 a, __m256 b) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
}

INLINE void store_words(int16_t *to, Lanes x) {
    __m256i words = round_to_words(x.low, x.high);
    _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(words, 0xD8));
}

/* a[0], b[0], a[1], b[1] and so on */
INLINE void store_word_pairs(int16_t *to, Lanes a, Lanes b) {
    __m256i first = round_to_words(a.low, a.high), second = round_to_words(b.low, b.high);
    _mm256_storeu_si256((__m256i *)to, _mm256_unpacklo_epi16(first, second));
    _mm256_storeu_si256((__m256i *)(to + 16), _mm256_unpackhi_epi16(first, second));
}

/* a then b, with INPUT_ZERO added */
INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    __m256i bytes =
        _mm256_packs_epi16(round_to_words(a.low, a.high), round_to_words(b.low, b.high));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)to, _mm256_xor_si256(bytes, _mm256_set1_epi8(-INPUT_ZERO)));
}

#include "reduce_256.h"
