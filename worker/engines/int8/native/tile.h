/* A tile is the integer product of a few input rows and a few panels, held in registers.
 *
 * A kernel supplies `Ints`, its operations, TILE_PANELS, LINEAR_PANELS and `add_word_products`,
 * from which this file makes the 16-bit tiles. It also supplies `narrow_tile`, NARROW_ROWS and
 * NARROW_PANELS.
 */
#pragma once

enum {
    TILE_ROWS = 6,
    INTS_LANES = sizeof(Ints) / sizeof(int32_t),
    TILE_VECTORS = TILE_PANELS * LANES / INTS_LANES, /* two, at either register width */
    LINEAR_VECTORS = LINEAR_PANELS * LANES / INTS_LANES,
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

typedef void Products(Ints sums[TILE_VECTORS], Ints inputs, const Ints weights[TILE_VECTORS]);

INLINE Ints load_weights(const Tile *tile, ptrdiff_t step, int vector) {
    int column = vector * INTS_LANES;
    return load_ints(tile->panels + column / LANES * tile->panel_stride + step * LINE_BYTES +
                     column % LANES * STEP_BYTES);
}

INLINE void add_step(const Tile *tile, ptrdiff_t step, Products add_products, int vectors,
                     Ints sums[TILE_ROWS][LINEAR_VECTORS]) {
    Ints weights[LINEAR_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) weights[v] = load_weights(tile, step, v);
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        Ints inputs = repeat_step(tile->inputs + row * tile->input_stride + step * STEP_BYTES);
        UNROLL for (int v = 0; v < vectors; v += TILE_VECTORS) {
            add_products(sums[row] + v, inputs, weights + v);
        }
    }
}

#define EACH_SUM(row, v, vectors) \
    UNROLL for (int row = 0; row < TILE_ROWS; row++) UNROLL for (int v = 0; v < vectors; v++)

/* `starts` is NULL, or what each column's sum begins at. */
INLINE void sum_tile(Tile tile, const int32_t *starts, Products add_products, int vectors) {
    Ints sums[TILE_ROWS][LINEAR_VECTORS];
    EACH_SUM (row, v, vectors)
        sums[row][v] = starts ? load_ints(starts + v * INTS_LANES) : splat_ints(0);
    ptrdiff_t step = 0;
    do {
        prefetch_to_l2(tile.ahead);
        tile.ahead += tile.ahead_stride;
        add_step(&tile, step, add_products, vectors, sums);
    } while (++step < tile.steps);
    EACH_SUM (row, v, vectors)
        store_ints(tile.sums + row * tile.sum_stride + v * INTS_LANES, sums[row][v]);
}

/* Never inlined: a tile needs every register. */
static __attribute__((noinline)) void attention_tile(const Tile *tile) {
    sum_tile(*tile, NULL, add_word_products, TILE_VECTORS);
}

static __attribute__((noinline)) void wide_tile(const Tile *tile) {
    sum_tile(*tile, NULL, add_word_products, LINEAR_VECTORS);
}
