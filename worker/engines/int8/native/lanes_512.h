/* Sixteen floats as one 512-bit register. lanes_256.h describes the operations. */
#pragma once

typedef __m512 Lanes;

INLINE Lanes splat(float x) { return _mm512_set1_ps(x); }
INLINE Lanes load(const float *x) { return _mm512_loadu_ps(x); }
INLINE Lanes add(Lanes a, Lanes b) { return _mm512_add_ps(a, b); }
INLINE Lanes subtract(Lanes a, Lanes b) { return _mm512_sub_ps(a, b); }
INLINE Lanes multiply(Lanes a, Lanes b) { return _mm512_mul_ps(a, b); }
INLINE Lanes maximum(Lanes a, Lanes b) { return _mm512_max_ps(a, b); }
INLINE Lanes minimum(Lanes a, Lanes b) { return _mm512_min_ps(a, b); }
INLINE Lanes magnitude(Lanes x) { return _mm512_abs_ps(x); }
INLINE __m256 low_half(Lanes x) { return _mm512_castps512_ps256(x); }
INLINE __m256 high_half(Lanes x) { return _mm512_extractf32x8_ps(x, 1); }
INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Lanes multiply_subtract(Lanes a, Lanes b, Lanes c) { return _mm512_fnmadd_ps(a, b, c); }
INLINE Lanes swap_neighbours(Lanes x) { return _mm512_permute_ps(x, 0xB1); }
INLINE Lanes swap_pairs(Lanes x) { return _mm512_permute_ps(x, 0x4E); }
INLINE Lanes load_sums(const int32_t *x) { return _mm512_cvtepi32_ps(_mm512_loadu_si512(x)); }
INLINE void store(float *to, Lanes x) { _mm512_storeu_ps(to, x); }

INLINE Lanes bits_to_exponent(Lanes x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

INLINE void store_words(int16_t *to, Lanes x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
}

INLINE void store_word_pairs(int16_t *to, Lanes a, Lanes b) {
    __m512i second = _mm512_slli_epi32(_mm512_cvtps_epi32(b), 16);
    _mm512_storeu_si512(to, _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_cvtps_epi32(a), second));
}

INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    __m256i bytes = _mm256_set_m128i(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(b)),
                                     _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a)));
    _mm256_storeu_si256((__m256i *)to, _mm256_xor_si256(bytes, _mm256_set1_epi8(-INPUT_ZERO)));
}

#include "reduce_256.h"
