/* Attention within one ticket, a head at a time, with 16-bit products. */
#pragma once

/* A row of shares adds up to SHARE_TOTAL at most (plus rounding), so its product with values
 * of VALUE_LIMIT fits 32 bits. */
#define SHARE_TOTAL 0x1p18f
#define VALUE_LIMIT 7900.0f
#define LOG2_E 1.44269504f

/* One scale for a head's rows, which brings their largest value to `limit`. */
INLINE float head_scale(Rows rows, int width, float limit) {
    Lanes even = splat(0), odd = splat(0);
    for (int row = 0; row < rows.count; row++) {
        for (int i = 0; i < width; i += 2 * LANES) {
            even = maximum(even, magnitude(load(row_of(rows, row) + i)));
            odd = maximum(odd, magnitude(load(row_of(rows, row) + i + LANES)));
        }
    }
    return larger_float(1e-12f, largest_of(maximum(even, odd)) / limit);
}

INLINE float pack_rows(Rows rows, int width, int16_t *to) {
    float scale = head_scale(rows, width, 46000 / __builtin_sqrtf(width));
    Lanes inverse = splat(1 / scale);
    for (int row = 0; row < rows.count; row++) {
        for (int i = 0; i < width; i += LANES) {
            store_words(to + row * width + i, multiply(load(row_of(rows, row) + i), inverse));
        }
    }
    return scale;
}

/* Keys become panels in which a column is a token. `spare` is room for them as rows. */
INLINE float pack_keys(Rows keys, int width, int16_t *spare, int16_t *panels) {
    float scale = pack_rows(keys, width, spare);
    for (int token = 0; token < keys.count; token++) {
        int16_t *column = panels + token / LANES * LANES * width + token % LANES * 2;
        PRAGMA(GCC unroll 8)
        for (int i = 0; i < width; i += 2) {
            __builtin_memcpy(column + i * LANES, spare + token * width + i, STEP_BYTES);
        }
    }
    return scale;
}

/* Values become panels in which a step is two tokens. */
INLINE float pack_values(Rows values, int width, int16_t *panels) {
    float scale = head_scale(values, width, VALUE_LIMIT);
    Lanes inverse = splat(1 / scale);
    for (int token = 0; token < values.count; token += 2) {
        const float *first = row_of(values, token);
        const float *second = token + 1 < values.count ? row_of(values, token + 1) : first;
        for (int i = 0; i < width; i += LANES) {
            store_word_pairs(panels + i * round_up(values.count, 2) + token * LANES,
                             multiply(load(first + i), inverse),
                             multiply(load(second + i), inverse));
        }
    }
    return scale;
}

/* 2 to the power of x <= 0, within 3e-6 of the result, and never under 2^-60. */
INLINE Lanes power_of_two(Lanes x) {
    static const float fit[] = {0.00957012071f, 0.0559179167f, 0.240247449f, 0.693121808f,
                                0.999999261f};
    /* Adding this rounds to an integer, and leaves its biased exponent in the lowest bits. */
    Lanes rounder = splat(0x1.8p23f + 127);
    x = maximum(x, splat(-60));
    Lanes whole = add(x, rounder);
    Lanes fraction = subtract(x, subtract(whole, rounder));
    return multiply(polynomial(fraction, fit, 5), low_bits_to_exponent(whole));
}

#define EACH_ROW UNROLL for (int row = 0, at = 0; row < rows; row++, at += stride)

/* Softmax of a few rows of scores, as 16-bit shares, and the worth of one share in each. The rows
 * go side by side, since one alone would wait on its own results. */
INLINE void share_out(int rows, int stride, const int32_t *scores, int tokens, float to_exponent,
                      float *exponentials, int16_t *shares, float *worths) {
    static const float edge[2 * LANES] = {[LANES... 2 * LANES - 1] = -0x1p100f};
    int last = (tokens - 1) / LANES * LANES;
    Lanes peaks[TILE_ROWS], totals[TILE_ROWS], gains[TILE_ROWS];
    /* The scores past the last token are left over from other tickets. */
    Lanes mask = load(edge + LANES - (tokens - last)), scale = splat(to_exponent);
    EACH_ROW peaks[row] = totals[row] = add(load_sums(scores + at + last), mask);
    for (int i = 0; i < last; i += LANES) {
        EACH_ROW peaks[row] = maximum(peaks[row], load_sums(scores + at + i));
    }
    EACH_ROW {
        peaks[row] = splat(largest_of(peaks[row]));
        totals[row] = power_of_two(multiply(subtract(totals[row], peaks[row]), scale));
        store(exponentials + at + last, totals[row]);
    }
    for (int i = 0; i < last; i += LANES) {
        EACH_ROW {
            Lanes x = subtract(load_sums(scores + at + i), peaks[row]);
            x = power_of_two(multiply(x, scale));
            store(exponentials + at + i, x);
            totals[row] = add(totals[row], x);
        }
    }
    EACH_ROW {
        float sum = sum_of(totals[row]), gain = -larger_float(-32767, -SHARE_TOTAL / sum);
        gains[row] = splat(gain);
        worths[row] = 1 / (gain * sum);
    }
    for (int i = 0; i <= last; i += LANES) {
        EACH_ROW store_words(shares + at + i, multiply(load(exponentials + at + i), gains[row]));
    }
}

typedef struct {
    int first, end;
} Span;

/* The keys that `count` queries attend to between them. */
INLINE Span keys_within(int reach, int query, int count, int tokens) {
    return (Span){larger(query - reach, 0), smaller(query + count + reach, tokens)};
}

/* As many rows of `out` as there are queries. A tile of them reads only the keys in its reach. */
static void attend_head(const Pass *pass, Rows queries, Rows keys, Rows values, int width,
                        Rows out) {
    enum { COLUMNS = TILE_PANELS * LANES };
    _Alignas(LINE_BYTES) int32_t sums[TILE_ROWS * COLUMNS];
    int tokens = keys.count, padded = round_up(tokens, HEAD_STEP), reach = pass->layer->reach;
    float key_scale = pack_keys(keys, width, pass->queries, pass->keys);
    float value_scale = pack_values(values, width, pass->values);
    float query_scale = pack_rows(queries, width, pass->queries);
    float to_exponent = query_scale * key_scale * LOG2_E / __builtin_sqrtf(width);

    Tile scoring = {.ahead = (uint8_t *)sums,
                    .input_stride = 2 * width,
                    .panel_stride = 2 * width * LANES,
                    .sum_stride = padded,
                    .steps = width / 2};
    Tile blending = {.ahead = (uint8_t *)sums,
                     .sums = sums,
                     .input_stride = 2 * padded,
                     .panel_stride = 2 * round_up(tokens, 2) * LANES,
                     .sum_stride = COLUMNS};
    for (int first = 0; first < queries.count; first += TILE_ROWS) {
        int height = smaller(TILE_ROWS, queries.count - first);
        prefetch_outputs(rows_from(out, first, height), 0, width);
        /* The next head: a thin column of wide rows, which the CPU does not foresee. */
        for (int row = first; row < first + height; row++) {
            for (int i = 0; i < width; i += LANES) {
                prefetch_to_l2(row_of(queries, row) + width + i);
                prefetch_to_l2(row_of(keys, row) + width + i);
                prefetch_to_l2(row_of(values, row) + width + i);
            }
        }
        Span near = keys_within(reach, first, height, tokens);
        near = (Span){near.first / HEAD_STEP * HEAD_STEP, round_up(near.end, 2)};
        scoring.inputs = (uint8_t *)(pass->queries + first * width);
        for (int token = near.first; token < near.end; token += COLUMNS) {
            scoring.panels = (uint8_t *)(pass->keys + token * width);
            scoring.sums = pass->scores + token;
            attention_tile(&scoring);
        }
        float worths[TILE_ROWS];
        bool is_whole = reach >= tokens && height > 1; /* spare rows do no harm */
        if (is_whole) {
            share_out(TILE_ROWS, padded, pass->scores, tokens, to_exponent, pass->exponentials,
                      pass->shares, worths);
        }
        for (int row = 0; row < height && !is_whole; row++) {
            Span own = keys_within(reach, first + row, 1, tokens);
            int16_t *shares = pass->shares + row * padded;
            __builtin_memset(shares + near.first, 0, (near.end - near.first) * sizeof *shares);
            share_out(1, 0, pass->scores + row * padded + own.first, own.end - own.first,
                      to_exponent, pass->exponentials, shares + own.first, worths + row);
        }
        blending.inputs = (uint8_t *)(pass->shares + near.first);
        blending.steps = (near.end - near.first) / 2;
        for (int column = 0; column < width; column += COLUMNS) {
            blending.panels = (uint8_t *)(pass->values + near.first * LANES) +
                              column / LANES * blending.panel_stride;
            attention_tile(&blending);
            for (int row = 0; row < height; row++) {
                float *to = row_of(out, first + row) + column;
                Lanes worth = splat(value_scale * worths[row]);
                UNROLL for (int i = 0; i < COLUMNS; i += LANES)
                    store(to + i, multiply(load_sums(sums + row * COLUMNS + i), worth));
            }
        }
    }
}

/* Turns values i and i + head / 2 of each head by the angles of its token's position. */
static void rotate(Rows rows, int hidden, int head, const float *rotation) {
    for (int row = 0, half = head / 2; row < rows.count; row++, rotation += head) {
        for (int i = 0; i < half; i += LANES) {
            Lanes cosines = load(rotation + i), sines = load(rotation + half + i);
            for (int at = i; at < hidden; at += head) {
                float *x = row_of(rows, row) + at;
                Lanes a = load(x), b = load(x + half);
                store(x, multiply_add(negative(b), sines, multiply(a, cosines)));
                store(x + half, multiply_add(a, sines, multiply(b, cosines)));
            }
        }
    }
}

/* `qkv` is a ticket's rows, of which only the first `out.count` queries are read. */
static void attend(const Pass *pass, Rows qkv, Rows out) {
    int hidden = pass->encoder->hidden, width = hidden / pass->encoder->heads;
    Rows queries = rows_from(qkv, 0, out.count), keys = columns_from(qkv, hidden);
    if (pass->layer->rotation) {
        rotate(queries, hidden, width, pass->layer->rotation);
        rotate(keys, hidden, width, pass->layer->rotation);
    }
    for (int i = 0; i < hidden; i += width) {
        attend_head(pass, columns_from(queries, i), columns_from(keys, i),
                    columns_from(keys, hidden + i), width, columns_from(out, i));
    }
}
