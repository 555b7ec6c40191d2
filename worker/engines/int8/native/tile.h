/* A tile is the integer product of a few input rows and a few panels, held in registers.
 *
 * A kernel supplies `add_word_products` and `add_byte_products`, which sum straight into 32 bits.
 * One that sets HAS_OWN_NARROW_TILE supplies `narrow_tile`, NARROW_ROWS and NARROW_PANELS instead.
 */
#pragma once

enum {
    TILE_ROWS = 6,
    /* Of 32 wide registers, a linear layer keeps sums in 24. Attention has too few columns. */
    TILE_PANELS = PARTS == 1 ? 2 : 1,
    LINEAR_PANELS = PARTS == 1 ? 4 : 1,
    TILE_VECTORS = TILE_PANELS * PARTS,
    LINEAR_VECTORS = LINEAR_PANELS * PARTS,
};

typedef struct {
    const uint8_t *inputs, *panels;
    int32_t *sums;
    ptrdiff_t input_stride, panel_stride; /* in bytes */
    ptrdiff_t sum_stride;                 /* in sums */
    int steps;
    /* Weights are too many to stay in cache, so each tile asks for a share of the next panels.
     * It does so as it goes, `ahead_stride` bytes a step: a burst of requests would stall it. */
    const uint8_t *ahead;
    ptrdiff_t ahead_stride;
} Tile;

INLINE void prefetch_ahead(Tile *tile, int steps) {
    const uint8_t *end = tile->ahead + steps * tile->ahead_stride;
    do prefetch_to_l2(tile->ahead);
    while ((tile->ahead += LINE_BYTES) < end);
    tile->ahead = end;
}

typedef void Products(Ints sums[2], Ints inputs, const Ints weights[2]);

INLINE Ints repeat_step(const void *x) {
#ifdef __aarch64__
    Ints step; /* its multiplications repeat the first lane by themselves */
    __asm__("ldr %s0, %1" : "=w"(step) : "m"(*(const int32_t *)x));
    return step;
#else
    return (Ints){0} + *(const int32_t *)x;
#endif
}

INLINE Ints load_weights(const Tile *tile, ptrdiff_t step, int vector) {
    return load_ints(tile->panels + vector / PARTS * tile->panel_stride + step * LINE_BYTES +
                     vector % PARTS * REGISTER_BYTES);
}

INLINE void add_step(const Tile *tile, ptrdiff_t step, Products add_products, int vectors,
                     Ints sums[TILE_ROWS][LINEAR_VECTORS]) {
    Ints weights[LINEAR_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load_weights(tile, step, v);
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        Ints inputs = repeat_step(tile->inputs + row * tile->input_stride + step * STEP_BYTES);
        UNROLL for (int v = 0; v < vectors; v += 2)
            add_products(sums[row] + v, inputs, weights + v);
    }
}

#define EACH_SUM(row, v, vectors) \
    UNROLL for (int row = 0; row < TILE_ROWS; row++) UNROLL for (int v = 0; v < vectors; v++)

/* `starts` is NULL, or what each column's sum begins at. */
INLINE void sum_tile(Tile tile, const int32_t *starts, Products add_products, int vectors) {
    Ints sums[TILE_ROWS][LINEAR_VECTORS];
    EACH_SUM (row, v, vectors)
        sums[row][v] = starts ? load_ints(starts + v * PART_LANES) : (Ints){0};
    ptrdiff_t step = 0;
    do {
        prefetch_to_l2(tile.ahead);
        tile.ahead += tile.ahead_stride;
        add_step(&tile, step, add_products, vectors, sums);
    } while (++step < tile.steps);
    EACH_SUM (row, v, vectors)
        store_ints(tile.sums + row * tile.sum_stride + v * PART_LANES, sums[row][v]);
}

/* Never inlined: a tile needs every register. */
static NOINLINE void attention_tile(const Tile *tile) {
    sum_tile(*tile, NULL, add_word_products, TILE_VECTORS);
}

static NOINLINE void wide_tile(const Tile *tile) {
    sum_tile(*tile, NULL, add_word_products, LINEAR_VECTORS);
}

#ifndef HAS_OWN_NARROW_TILE
enum { NARROW_ROWS = TILE_ROWS, NARROW_PANELS = LINEAR_PANELS };

static NOINLINE void narrow_tile(const Tile *tile, const Linear *linear, int column) {
    sum_tile(*tile, linear->starts + column, add_byte_products, LINEAR_VECTORS);
}
#endif
