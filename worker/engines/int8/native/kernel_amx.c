/* AMX for the 8-bit products, and AVX-512 VNNI for the rest. */
#include "model.h"

#ifdef HAS_RECENT_KERNELS
BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8")
#define REGISTER_BYTES 64
#define HAS_OWN_NARROW_TILE
#include "vnni.h"
#include "tile.h"

enum { AMX_ROWS = 16, NARROW_ROWS = 2 * AMX_ROWS, NARROW_PANELS = 2 };

/* All eight registers hold 16 lines: 0 to 3 sums, 4 and 5 inputs, 6 and 7 weights. */
static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} REGISTERS = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .rows = {16, 16, 16, 16, 16, 16, 16, 16},
};

/* GCC's AMX intrinsics don't tell it which memory they touch. */
INLINE void memory_barrier(void) { __asm__ volatile("" ::: "memory"); }

INLINE void narrow_tile(Tile *tile, const Linear *linear, int column) {
    const uint8_t *inputs = tile->inputs, *panels = tile->panels;
    memory_barrier();
    /* A stride of 0 repeats the starts in every row. */
    _tile_loadd(0, linear->starts + column, 0);
    _tile_loadd(1, linear->starts + column + LANES, 0);
    _tile_loadd(2, linear->starts + column, 0);
    _tile_loadd(3, linear->starts + column + LANES, 0);
    for (int step = 0; step < tile->steps; step += AMX_ROWS) {
        prefetch_ahead(tile, AMX_ROWS);
        _tile_loadd(4, inputs, tile->input_stride);
        _tile_loadd(6, panels, LINE_BYTES);
        _tile_dpbusd(0, 4, 6);
        _tile_loadd(7, panels + tile->panel_stride, LINE_BYTES);
        _tile_dpbusd(1, 4, 7);
        _tile_loadd(5, inputs + AMX_ROWS * tile->input_stride, tile->input_stride);
        _tile_dpbusd(2, 5, 6);
        _tile_dpbusd(3, 5, 7);
        inputs += AMX_ROWS * STEP_BYTES;
        panels += AMX_ROWS * LINE_BYTES;
    }
    int32_t *upper = tile->sums, *lower = upper + AMX_ROWS * tile->sum_stride;
    ptrdiff_t stride = tile->sum_stride * (ptrdiff_t)sizeof(int32_t);
    _tile_stored(0, upper, stride);
    _tile_stored(1, upper + LANES, stride);
    _tile_stored(2, lower, stride);
    _tile_stored(3, lower + LANES, stride);
    memory_barrier();
}

#include "encoder.h"

static void encode_in_tiles(Pass *pass) {
    _tile_loadconfig(&REGISTERS);
    encode(pass);
    _tile_release();
}

const Kernel amx_kernel = {"amx", encode_in_tiles};
END_TARGET
#endif
