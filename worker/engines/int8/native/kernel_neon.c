/* Arm's NEON with the dot-product instructions, which sum four 8-bit products into 32 bits. */
#include "model.h"

#ifdef __aarch64__
#ifdef __clang__
BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("+dotprod") /* GCC cannot lower a level that the build's flags have set */
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define REGISTER_BYTES 16
#include "lanes.h"

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    int16x8_t pair = (int16x8_t)inputs, low = (int16x8_t)weights[0], high = (int16x8_t)weights[1];
    int16x8_t firsts = vuzp1q_s16(low, high), seconds = vuzp2q_s16(low, high);
    sums[0] = vmlal_laneq_s16(sums[0], vget_low_s16(firsts), pair, 0);
    sums[1] = vmlal_high_laneq_s16(sums[1], firsts, pair, 0);
    sums[0] = vmlal_laneq_s16(sums[0], vget_low_s16(seconds), pair, 1);
    sums[1] = vmlal_high_laneq_s16(sums[1], seconds, pair, 1);
}

/* In assembly, because older compilers offer the intrinsic only to a whole build for newer CPUs. */
INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    UNROLL for (int v = 0; v < 2; v++) {
        __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums[v]) : "w"(weights[v]), "w"(inputs));
    }
}

#include "encoder.h"

const Kernel neon_kernel = {"neon", encode};
END_TARGET
#endif
