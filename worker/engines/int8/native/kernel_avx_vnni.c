/* AVX-VNNI: 256-bit registers, and instructions that sum products straight into 32 bits. */
#include "model.h"

#ifdef HAS_RECENT_KERNELS
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,avxvnni")
#include "ints_256.h"
#include "lanes_256.h"

/* In assembly, because GCC copies a register for each of these intrinsics. */
#define ADD_PRODUCTS(instruction)               \
    UNROLL for (int v = 0; v < 2; v++) __asm__( \
        "%{vex%} " instruction " %2, %1, %0" : "+x"(sums[v]) : "x"(inputs), "x"(weights[v]))

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpdpwssd");
}

INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpdpbusd");
}

#include "dot_tile.h"
#include "encoder.h"

void encode_avx_vnni(const Encoder *encoder, const Job *job, const Scratch *scratch) {
    encode(encoder, job, scratch);
}
END_TARGET
#endif
