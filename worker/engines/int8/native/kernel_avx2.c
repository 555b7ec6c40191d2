/* AVX2 has no instruction that sums 8-bit products into 32 bits. Widening every step takes as
 * many multiplications again, so this kernel widens once a group. model.h says why that is safe. */
#include "model.h"

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
#define REGISTER_BYTES 32
#define HAS_OWN_NARROW_TILE
#include "lanes.h"

/* In assembly, because a tile takes all 16 registers, and a compiler that regroups its sums
 * spills them. */
/* clang-format off */
#define ADD_PRODUCTS(multiply, add)                                               \
    Ints product;                                                                 \
    __asm__ volatile(multiply " %4, %3, %2\n"                                     \
                     multiply " %5, %3, %3\n"                                     \
                     add " %2, %0, %0\n"                                          \
                     add " %3, %1, %1"                                            \
                     : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+x"(inputs) \
                     : "x"(weights[0]), "x"(weights[1]))
/* clang-format on */

INLINE void add_word_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpmaddwd", "vpaddd");
}

/* The multiplication would saturate on a large pair of weights, so pack.c makes none. The sum
 * may wrap on the way, which does no harm when its final value fits. */
INLINE void add_byte_products(Ints sums[2], Ints inputs, const Ints weights[2]) {
    ADD_PRODUCTS("vpmaddubsw", "vpaddw");
}

#include "tile.h"

enum { NARROW_ROWS = TILE_ROWS, NARROW_PANELS = TILE_PANELS };

static NOINLINE void narrow_tile(const Tile *whole, const Linear *linear, int column) {
    Tile tile = *whole;
    int groups = tile.steps / GROUP_STEPS;
    const uint16_t *starts = linear->group_starts + (ptrdiff_t)column * groups * 2;
    volatile Ints *totals = (Ints *)tile.sums; /* in memory: there is no register left */
    EACH_SUM (row, v, TILE_VECTORS) totals[row * TILE_VECTORS + v] = (Ints){0};
    for (int group = 0; group < groups; group++) {
        prefetch_ahead(&tile, GROUP_STEPS);
        Ints sums[TILE_ROWS][TILE_VECTORS];
        EACH_SUM (row, v, TILE_VECTORS) sums[row][v] = load_ints(starts + v * LANES);
        UNROLL for (int step = 0; step < GROUP_STEPS; step++) {
            add_step(&tile, step, add_byte_products, TILE_VECTORS, sums);
        }
        EACH_SUM (row, v, TILE_VECTORS) {
            __m256i widened = _mm256_madd_epi16((__m256i)sums[row][v], _mm256_set1_epi16(1));
            totals[row * TILE_VECTORS + v] += (Ints)widened;
        }
        starts += 2 * LANES;
        tile.inputs += GROUP_WIDTH;
        tile.panels += GROUP_STEPS * LINE_BYTES;
    }
}

#include "encoder.h"

const Kernel avx2_kernel = {"avx2", encode};
END_TARGET
#endif
