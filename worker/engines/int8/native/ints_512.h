/* Integers in a 512-bit register, with VNNI. */
#pragma once

typedef __m512i Ints;
/* Of 32 registers, a linear layer keeps sums in 24. Attention has too few columns for that. */
enum { TILE_PANELS = 2, LINEAR_PANELS = 4 };

INLINE Ints splat_ints(int32_t x) { return _mm512_set1_epi32(x); }
INLINE Ints load_ints(const void *x) { return _mm512_loadu_si512(x); }
INLINE void store_ints(void *to, Ints x) { _mm512_storeu_si512(to, x); }
INLINE Ints repeat_step(const void *x) { return splat_ints(*(const int32_t *)x); }

/* In assembly, because GCC copies a register for each of these intrinsics. */
#define ADD_PRODUCTS(instruction)               \
    UNROLL for (int v = 0; v < 2; v++) __asm__( \
        instruction " %2, %1, %0" : "+v"(sums[v]) : "v"(inputs), "v"(weights[v]))

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpdpwssd");
}

INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpdpbusd");
}
