/* A linear layer on a block of rows: quantise, multiply, and finish each tile while it is hot. */
#pragma once

typedef enum { PLAIN, WITH_GELU, ADD_TO_OUTPUT, MULTIPLY_OUTPUT } Finish;

INLINE float *row_of(Rows rows, int index) { return rows.values + index * rows.stride; }

INLINE Rows rows_from(Rows rows, int first, int count) {
    return (Rows){row_of(rows, first), rows.stride, count};
}

INLINE Rows columns_from(Rows rows, int first) {
    return (Rows){rows.values + first, rows.stride, rows.count};
}

static void quantize_rows(const Pass *pass, const Linear *linear, Rows rows) {
    for (int i = 0; i < rows.count; i++) {
        uint8_t *to = pass->inputs + (ptrdiff_t)i * (row_bytes(linear) + LINE_BYTES);
        pass->input_scales[i] =
            linear->narrow ? quantize_narrow(row_of(rows, i), linear, pass->mixed, to)
                           : quantize_wide(row_of(rows, i), linear->inputs, (int16_t *)to);
    }
}

/* max(x, 0) - |x| * Phi(-|x|), within 4e-6. The polynomial is a minimax fit of the eighth root
 * of Phi(-t) for t from 0 to 5, which needs neither an exponential nor a division. */
INLINE Lanes gelu(Lanes x) {
    static const float fit[] = {-0.000185544514f, 0.00190019309f, -0.00100520527f,
                                -0.0318384166f,   -0.0914358081f, 0.916995416f};
    Lanes t = minimum(splat(5), magnitude(x));
    Lanes tail = polynomial(t, fit, 6);
    UNROLL for (int i = 0; i < 3; i++) tail = multiply(tail, tail);
    return multiply_add(negative(t), tail, maximum(splat(0), x));
}

INLINE void finish_tile(const Tile *tile, const float *input_scales, const Linear *linear,
                        int column, Rows out, Finish finish) {
    for (int i = 0; i < tile->sum_stride; i += LANES) {
        Lanes scales = load(linear->scales + column + i), bias = load(linear->bias + column + i);
        for (int row = 0; row < out.count; row++) {
            float *to = row_of(out, row) + column + i;
            Lanes sums = load_sums(tile->sums + row * tile->sum_stride + i);
            Lanes y = multiply_add(sums, multiply(scales, splat(input_scales[row])), bias);
            if (finish == WITH_GELU) y = gelu(y);
            if (finish == ADD_TO_OUTPUT) y = add(y, load(to));
            if (finish == MULTIPLY_OUTPUT) y = multiply(y, load(to));
            store(to, y);
        }
    }
}

/* A tile's outputs lie far apart. Asked for now, they arrive while it multiplies. */
INLINE void prefetch_outputs(Rows out, int column, int width) {
    for (int row = 0; row < out.count; row++) {
        for (int i = 0; i < width; i += LANES) prefetch_to_l1(row_of(out, row) + column + i);
    }
}

/* Columns `first` to `last` of the product of the rows that were quantised last. */
static void multiply_rows(const Pass *pass, const Linear *linear, int first, int last, Rows out,
                          Finish finish) {
    _Alignas(LINE_BYTES) int32_t sums[SPARE_ROWS * 2 * LANES];
    int height = linear->narrow ? NARROW_ROWS : TILE_ROWS;
    int width = (linear->narrow ? NARROW_PANELS : LINEAR_PANELS) * LANES;
    int bytes = row_bytes(linear), tiles = (out.count + height - 1) / height;
    Tile tile = {.sums = sums,
                 .input_stride = bytes + LINE_BYTES,
                 .panel_stride = bytes * LANES,
                 .sum_stride = width,
                 .steps = bytes / STEP_BYTES,
                 .ahead_stride = (width * STEP_BYTES + tiles - 1) / tiles};
    for (int column = first; column < last; column += width) {
        tile.panels = linear->panels + (ptrdiff_t)column * bytes;
        for (int i = 0, row = 0; i < tiles; i++, row += height) {
            tile.inputs = pass->inputs + row * tile.input_stride;
            tile.ahead = tile.panels + width * bytes + i * tile.steps * tile.ahead_stride;
            Rows rows = rows_from(out, row, smaller(height, out.count - row));
            prefetch_outputs(rows, column, width);
            if (linear->narrow) narrow_tile(&tile, linear, column);
            else wide_tile(&tile);
            finish_tile(&tile, pass->input_scales + row, linear, column, rows, finish);
        }
    }
}
