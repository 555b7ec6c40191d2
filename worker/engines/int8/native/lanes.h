/* Sixteen floats, in as many registers as that takes. Whoever includes this sets REGISTER_BYTES.
 * One vector type of all sixteen would be simpler, but GCC keeps a vector in memory if no register
 * holds it. */
#pragma once

enum { PART_LANES = REGISTER_BYTES / sizeof(float), PARTS = LANES / PART_LANES };

typedef float Floats __attribute__((vector_size(REGISTER_BYTES)));
typedef int32_t Ints __attribute__((vector_size(REGISTER_BYTES)));
typedef Ints UnalignedInts __attribute__((aligned(1)));
typedef Floats UnalignedFloats __attribute__((aligned(1)));

typedef struct {
    Floats part[PARTS];
} Lanes;

/* What C has no operator for. The stores round and saturate, and `store_bytes` adds INPUT_ZERO. */
#if REGISTER_BYTES == 64
#define MAXIMUM _mm512_max_ps
#define MINIMUM _mm512_min_ps
#define MULTIPLY_ADD _mm512_fmadd_ps
#define ROUND (Ints) _mm512_cvtps_epi32
#define TO_FLOATS(x) _mm512_cvtepi32_ps((__m512i)x)

INLINE void store_words(int16_t *to, Lanes x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x.part[0])));
}

INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    __m256i bytes = _mm256_set_m128i(_mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(b.part[0])),
                                     _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(a.part[0])));
    _mm256_storeu_si256((__m256i *)to, bytes ^ _mm256_set1_epi8(-INPUT_ZERO));
}
#elif REGISTER_BYTES == 32
#define MAXIMUM _mm256_max_ps
#define MINIMUM _mm256_min_ps
#define MULTIPLY_ADD _mm256_fmadd_ps
#define ROUND (Ints) _mm256_cvtps_epi32
#define TO_FLOATS(x) _mm256_cvtepi32_ps((__m256i)x)

INLINE __m256i round_to_words(Lanes x) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(x.part[0]), _mm256_cvtps_epi32(x.part[1]));
}

INLINE void store_words(int16_t *to, Lanes x) {
    _mm256_storeu_si256((__m256i *)to, _mm256_permute4x64_epi64(round_to_words(x), 0xD8));
}

INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    __m256i bytes = _mm256_packs_epi16(round_to_words(a), round_to_words(b));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)to, bytes ^ _mm256_set1_epi8(-INPUT_ZERO));
}
#else
#define MAXIMUM vmaxq_f32
#define MINIMUM vminq_f32
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define ROUND vcvtnq_s32_f32
#define TO_FLOATS vcvtq_f32_s32

INLINE int16x8_t round_to_words(Lanes x, int half) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x.part[2 * half])),
                           vcvtnq_s32_f32(x.part[2 * half + 1]));
}

INLINE void store_words(int16_t *to, Lanes x) {
    UNROLL for (int half = 0; half < 2; half++) vst1q_s16(to + 8 * half, round_to_words(x, half));
}

INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    int8_t *bytes = (int8_t *)to;
    vst1q_s8(bytes, vqmovn_high_s16(vqmovn_s16(round_to_words(a, 0)), round_to_words(a, 1)));
    vst1q_s8(bytes + 16, vqmovn_high_s16(vqmovn_s16(round_to_words(b, 0)), round_to_words(b, 1)));
}
#endif

#define EACH_PART UNROLL for (int i = 0; i < PARTS; i++)
/* The lanes whose part `i` is `value`. */
#define LANES_OF(value)                            \
    ({                                             \
        Lanes lanes;                               \
        EACH_PART lanes.part[i] = (Floats)(value); \
        lanes;                                     \
    })

INLINE Ints load_ints(const void *x) { return *(const UnalignedInts *)x; }
INLINE void store_ints(void *to, Ints x) { *(UnalignedInts *)to = x; }
INLINE Lanes splat(float x) { return LANES_OF(x - (Floats){0}); }
INLINE Lanes load(const float *x) { return LANES_OF(((const UnalignedFloats *)x)[i]); }
INLINE Lanes load_sums(const int32_t *x) { return LANES_OF(TO_FLOATS(((UnalignedInts *)x)[i])); }
INLINE void store(float *to, Lanes x) { EACH_PART((UnalignedFloats *)to)[i] = x.part[i]; }
INLINE Lanes add(Lanes a, Lanes b) { return LANES_OF(a.part[i] + b.part[i]); }
INLINE Lanes subtract(Lanes a, Lanes b) { return LANES_OF(a.part[i] - b.part[i]); }
INLINE Lanes multiply(Lanes a, Lanes b) { return LANES_OF(a.part[i] * b.part[i]); }
INLINE Lanes negative(Lanes x) { return LANES_OF(-x.part[i]); }
INLINE Lanes maximum(Lanes a, Lanes b) { return LANES_OF(MAXIMUM(a.part[i], b.part[i])); }
INLINE Lanes minimum(Lanes a, Lanes b) { return LANES_OF(MINIMUM(a.part[i], b.part[i])); }
INLINE Lanes magnitude(Lanes x) { return LANES_OF((Ints)x.part[i] & INT32_MAX); }
INLINE Lanes low_bits_to_exponent(Lanes x) { return LANES_OF((Ints)x.part[i] << 23); }

INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) {
    return LANES_OF(MULTIPLY_ADD(a.part[i], b.part[i], c.part[i]));
}

/* The coefficients run from the highest power down. */
INLINE Lanes polynomial(Lanes x, const float *coefficients, int count) {
    Lanes y = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) y = multiply_add(y, x, splat(coefficients[i]));
    return y;
}

/* a[0], b[0], a[1], b[1] and so on */
INLINE void store_word_pairs(int16_t *to, Lanes a, Lanes b) {
    EACH_PART((UnalignedInts *)to)[i] = (ROUND(a.part[i]) & 0xFFFF) | ROUND(b.part[i]) << 16;
}

/* Each lane changes places with the one `distance` away, which is a power of two. */
INLINE Lanes swapped(Lanes x, int distance) {
    static const int32_t places[LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints from = load_ints(places) ^ distance % PART_LANES;
    return LANES_OF(SHUFFLE(x.part[i ^ distance / PART_LANES], from));
}

INLINE float sum_of(Lanes x) {
    UNROLL for (int level = 3; level >= 0; level--) x = add(x, swapped(x, 1 << level));
    return x.part[0][0];
}

INLINE float largest_of(Lanes x) {
    UNROLL for (int level = 3; level >= 0; level--) x = maximum(x, swapped(x, 1 << level));
    return x.part[0][0];
}
