/* AVX-512 VNNI: 512-bit registers, and instructions that sum products straight into 32 bits. */
#include <immintrin.h>

#include "model.h"

BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "ints_512.h"
#include "lanes_512.h"
#include "tile.h"

enum { NARROW_ROWS = TILE_ROWS, NARROW_PANELS = TILE_PANELS };

static __attribute__((noinline)) void narrow_tile(const Tile *tile, const Linear *linear,
                                                  int column) {
    sum_tile(*tile, linear->starts + column, add_byte_products);
}

#include "encoder.h"

void encode_avx512_vnni(const Encoder *encoder, const Job *job, const Scratch *scratch) {
    encode(encoder, job, scratch);
}
END_TARGET
