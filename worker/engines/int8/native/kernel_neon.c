/* Arm's NEON with the dot-product instructions, which sum four 8-bit products into 32 bits. */
#include "model.h"

#ifdef __aarch64__
#include <arm_neon.h>

#ifdef __clang__
BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("+dotprod") /* GCC cannot lower a level that the build's flags have set */
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "lanes_neon.h"

/* Two registers, so that a tile's sums fill 24 of the 32. */
typedef struct {
    int32x4_t low, high;
} Ints;
enum { TILE_PANELS = 1, LINEAR_PANELS = 1 };

INLINE Ints splat_ints(int32_t x) { return (Ints){vdupq_n_s32(x), vdupq_n_s32(x)}; }
INLINE Ints load_ints(const void *x) { return (Ints){vld1q_s32(x), vld1q_s32((int32_t *)x + 4)}; }

INLINE void store_ints(void *to, Ints x) {
    vst1q_s32(to, x.low);
    vst1q_s32((int32_t *)to + 4, x.high);
}

/* The multiplications repeat the first lane by themselves, so a plain load is enough. */
INLINE Ints repeat_step(const void *x) {
    Ints step = {0};
    __asm__("ldr %s0, %1" : "=w"(step.low) : "m"(*(const int32_t *)x));
    return step;
}

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    int16x8_t pair = vreinterpretq_s16_s32(inputs.low);
    UNROLL for (int v = 0; v < 2; v++) {
        int16x8_t low = vreinterpretq_s16_s32(weights[v].low);
        int16x8_t high = vreinterpretq_s16_s32(weights[v].high);
        int16x8_t firsts = vuzp1q_s16(low, high), seconds = vuzp2q_s16(low, high);
        sums[v].low = vmlal_laneq_s16(sums[v].low, vget_low_s16(firsts), pair, 0);
        sums[v].high = vmlal_high_laneq_s16(sums[v].high, firsts, pair, 0);
        sums[v].low = vmlal_laneq_s16(sums[v].low, vget_low_s16(seconds), pair, 1);
        sums[v].high = vmlal_high_laneq_s16(sums[v].high, seconds, pair, 1);
    }
}

/* In assembly, because older compilers offer the intrinsic only to a whole build for newer CPUs. */
#define ADD_DOT(sums, weights) \
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(inputs.low))

INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    UNROLL for (int v = 0; v < 2; v++) {
        ADD_DOT(sums[v].low, weights[v].low);
        ADD_DOT(sums[v].high, weights[v].high);
    }
}

#include "dot_tile.h"
#include "encoder.h"

void encode_neon(const Encoder *encoder, const Job *job, const Scratch *scratch) {
    encode(encoder, job, scratch);
}
END_TARGET
#endif
