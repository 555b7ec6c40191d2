/* Sixteen floats as four NEON registers. lanes_256.h and reduce_256.h describe the operations. */
#pragma once

#include <arm_neon.h>

typedef float32x4x4_t Lanes;

/* Evaluates `part` for each register `i`. */
#define EACH_PART(part)                                         \
    ({                                                          \
        Lanes parts;                                            \
        UNROLL for (int i = 0; i < 4; i++) parts.val[i] = part; \
        parts;                                                  \
    })

INLINE Lanes splat(float x) { return EACH_PART(vdupq_n_f32(x)); }
INLINE Lanes load(const float *x) { return EACH_PART(vld1q_f32(x + 4 * i)); }
INLINE Lanes add(Lanes a, Lanes b) { return EACH_PART(vaddq_f32(a.val[i], b.val[i])); }
INLINE Lanes subtract(Lanes a, Lanes b) { return EACH_PART(vsubq_f32(a.val[i], b.val[i])); }
INLINE Lanes multiply(Lanes a, Lanes b) { return EACH_PART(vmulq_f32(a.val[i], b.val[i])); }
INLINE Lanes maximum(Lanes a, Lanes b) { return EACH_PART(vmaxq_f32(a.val[i], b.val[i])); }
INLINE Lanes minimum(Lanes a, Lanes b) { return EACH_PART(vminq_f32(a.val[i], b.val[i])); }
INLINE Lanes magnitude(Lanes x) { return EACH_PART(vabsq_f32(x.val[i])); }
INLINE Lanes swap_neighbours(Lanes x) { return EACH_PART(vrev64q_f32(x.val[i])); }
INLINE Lanes swap_pairs(Lanes x) { return EACH_PART(vextq_f32(x.val[i], x.val[i], 2)); }
INLINE Lanes load_sums(const int32_t *x) { return EACH_PART(vcvtq_f32_s32(vld1q_s32(x + 4 * i))); }

INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) {
    return EACH_PART(vfmaq_f32(c.val[i], a.val[i], b.val[i]));
}

INLINE Lanes multiply_subtract(Lanes a, Lanes b, Lanes c) {
    return EACH_PART(vfmsq_f32(c.val[i], a.val[i], b.val[i]));
}

INLINE Lanes bits_to_exponent(Lanes x) {
    return EACH_PART(vreinterpretq_f32_s32(vshlq_n_s32(vreinterpretq_s32_f32(x.val[i]), 23)));
}

INLINE void store(float *to, Lanes x) {
    UNROLL for (int i = 0; i < 4; i++) vst1q_f32(to + 4 * i, x.val[i]);
}

/* The first or the second eight. */
INLINE int16x8_t round_to_words(Lanes x, int half) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x.val[2 * half])),
                           vcvtnq_s32_f32(x.val[2 * half + 1]));
}

INLINE void store_words(int16_t *to, Lanes x) {
    UNROLL for (int half = 0; half < 2; half++) vst1q_s16(to + 8 * half, round_to_words(x, half));
}

INLINE void store_word_pairs(int16_t *to, Lanes a, Lanes b) {
    UNROLL for (int half = 0; half < 2; half++) {
        int16x8x2_t pairs = {{round_to_words(a, half), round_to_words(b, half)}};
        vst2q_s16(to + 16 * half, pairs);
    }
}

INLINE int8x16_t round_to_bytes(Lanes x) {
    return vqmovn_high_s16(vqmovn_s16(round_to_words(x, 0)), round_to_words(x, 1));
}

INLINE void store_bytes(uint8_t *to, Lanes a, Lanes b) {
    vst1q_s8((int8_t *)to, round_to_bytes(a));
    vst1q_s8((int8_t *)to + LANES, round_to_bytes(b));
}

INLINE float sum_of(Lanes x) {
    float32x4_t four = vaddq_f32(vaddq_f32(x.val[0], x.val[2]), vaddq_f32(x.val[1], x.val[3]));
    return vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}

typedef float32x2_t Halves;

INLINE Halves sum_halves(Lanes x) {
    float32x4_t pairs = vpaddq_f32(vaddq_f32(x.val[0], x.val[2]), vaddq_f32(x.val[1], x.val[3]));
    return vadd_f32(vget_low_f32(pairs), vget_high_f32(pairs));
}

INLINE Halves larger_halves(Halves a, Halves b) { return vmax_f32(a, b); }
INLINE float larger_half(Halves x) { return vpmaxs_f32(x); }

INLINE float largest_of(Lanes x) {
    return vmaxvq_f32(vmaxq_f32(vmaxq_f32(x.val[0], x.val[2]), vmaxq_f32(x.val[1], x.val[3])));
}
