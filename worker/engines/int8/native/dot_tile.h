/* The 8-bit tile of a kernel whose `add_byte_products` sums straight into 32 bits. */
#pragma once

#include "tile.h"

enum { NARROW_ROWS = TILE_ROWS, NARROW_PANELS = LINEAR_PANELS };

static __attribute__((noinline)) void narrow_tile(const Tile *tile, const Linear *linear,
                                                  int column) {
    sum_tile(*tile, linear->starts + column, add_byte_products, LINEAR_VECTORS);
}
