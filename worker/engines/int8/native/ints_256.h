/* Integers in a 256-bit register. */
#pragma once

typedef __m256i Ints;
enum { TILE_PANELS = 1, LINEAR_PANELS = 1 };

INLINE Ints splat_ints(int32_t x) { return _mm256_set1_epi32(x); }
INLINE Ints load_ints(const void *x) { return _mm256_loadu_si256((const Ints *)x); }
INLINE void store_ints(void *to, Ints x) { _mm256_storeu_si256((Ints *)to, x); }
INLINE Ints repeat_step(const void *x) { return splat_ints(*(const int32_t *)x); }
