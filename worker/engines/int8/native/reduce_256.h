/* From sixteen floats to one, on x86. lanes_neon.h adds them in the same order. */
#pragma once

INLINE float sum_of(Lanes x) {
    __m256 eight = _mm256_add_ps(low_half(x), high_half(x));
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

/* Two sums: of values 0 and 1 of every four, and of values 2 and 3. */
typedef __m256 Halves;

INLINE Halves sum_halves(Lanes x) {
    __m256 sums = _mm256_add_ps(low_half(x), high_half(x));
    sums = _mm256_add_ps(sums, _mm256_permute_ps(sums, 0xB1));
    return _mm256_add_ps(sums, _mm256_permute2f128_ps(sums, sums, 1));
}

INLINE Halves larger_halves(Halves a, Halves b) { return _mm256_max_ps(a, b); }

INLINE float larger_half(Halves eight) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

INLINE float largest_of(Lanes x) { return larger_half(_mm256_max_ps(low_half(x), high_half(x))); }
