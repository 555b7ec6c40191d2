/* The instructions that sum products straight into 32 bits, in registers of either width. */
#pragma once

#include "lanes.h"

/* In assembly, because GCC copies a register for each of these intrinsics. */
#if REGISTER_BYTES == 64
#define VNNI(name, sum, a, b) __asm__(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define VNNI(name, sum, a, b) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    UNROLL for (int v = 0; v < 2; v++) VNNI("vpdpwssd", sums[v], inputs, weights[v]);
}

INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    UNROLL for (int v = 0; v < 2; v++) VNNI("vpdpbusd", sums[v], inputs, weights[v]);
}
