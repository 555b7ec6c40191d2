/* Rows of floats to integers. Each row gets its own scale, so no token affects another. */
#pragma once

#define SMALLEST_SCALE 1e-20f /* for a row of zeros */
#define MIX_GAIN 32           /* mixing both sides multiplies their product by this */

/* A Hadamard transform of 32 points. It spreads an outlier over 32 values, so that it
 * no longer sets the row's scale. Weights get the same transform, which undoes it. */
INLINE void mix(Lanes span[MIX_WIDTH / LANES], float *to) {
    static const float by_one[] = {1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1};
    static const float by_two[] = {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1};
    UNROLL for (int i = 0; i < MIX_WIDTH / LANES; i++) {
        span[i] = multiply_add(span[i], load(by_one), swapped(span[i], 1));
        span[i] = multiply_add(span[i], load(by_two), swapped(span[i], 2));
    }
    UNROLL for (int gap = 1; gap < MIX_WIDTH / LANES; gap *= 2) {
        UNROLL for (int i = 0; i < MIX_WIDTH / LANES; i++) {
            if (i & gap) continue;
            Lanes a = span[i], b = span[i + gap];
            span[i] = add(a, b);
            span[i + gap] = subtract(a, b);
        }
    }
    UNROLL for (int i = 0; i < MIX_WIDTH / LANES; i++) store(to + i * LANES, span[i]);
}

/* The smallest scale that keeps every value in a byte and every group within `limit`. */
INLINE float narrow_scale(const float *row, int width, float limit) {
    Lanes peak = splat(0), longest = splat(0);
    for (int i = 0; i < width; i += GROUP_WIDTH) {
        Lanes x = load(row + i), group_peak = magnitude(x), squares = multiply(x, x);
        UNROLL for (int j = LANES; j < GROUP_WIDTH; j += LANES) {
            x = load(row + i + j);
            group_peak = maximum(group_peak, magnitude(x));
            squares = multiply_add(x, x, squares);
        }
        peak = maximum(peak, group_peak);
        /* Values 0 and 1 of every step meet in one 16-bit lane, and values 2 and 3 in the next.
         * This leaves the squared lengths of those two halves in lanes 0 and 2. */
        squares = add(squares, swapped(squares, 8));
        squares = add(squares, swapped(squares, 1));
        longest = maximum(longest, add(squares, swapped(squares, 4)));
    }
    /* Rounding moves each value by a half at most. The last term covers float error. */
    float room = limit - __builtin_sqrtf(GROUP_WIDTH / 2) / 2 - 0.01f;
    float scale = __builtin_sqrtf(larger_float(longest.part[0][0], longest.part[0][2])) / room;
    return larger_float(SMALLEST_SCALE, larger_float(largest_of(peak) / 127, scale));
}

INLINE void round_to_bytes(const float *row, int width, float scale, uint8_t *to) {
    Lanes inverse = splat(1 / scale);
    for (int i = 0; i < width; i += 2 * LANES) {
        store_bytes(to + i, multiply(load(row + i), inverse),
                    multiply(load(row + i + LANES), inverse));
    }
}

/* Centres, smooths, mixes and rounds a row to 8 bits. Returns its scale. */
INLINE float quantize_narrow(const float *row, const Linear *linear, float *mixed, uint8_t *to) {
    const float *gains = linear->gains, *shifts = linear->shifts;
    int width = linear->inputs;
    for (int i = 0; i < width; i += MIX_WIDTH) {
        Lanes span[MIX_WIDTH / LANES];
        UNROLL for (int j = 0; j < MIX_WIDTH / LANES; j++) {
            int at = i + j * LANES;
            prefetch_to_l1(row + width + LANES + at); /* the next row */
            span[j] = multiply_add(load(row + at), load(gains + at), load(shifts + at));
        }
        mix(span, mixed + i);
    }
    float scale = narrow_scale(mixed, width, INPUT_GROUP_LIMIT);
    round_to_bytes(mixed, width, scale, to);
    return scale;
}

/* Rounds a row to 16 bits and returns its scale. Its length stays under the square root of 2^31,
 * so the product of two such rows fits 32 bits. */
INLINE float quantize_wide(const float *row, int width, int16_t *to) {
    Lanes peak = splat(0), squares = splat(0);
    for (int i = 0; i < width; i += LANES) {
        Lanes x = load(row + i);
        peak = maximum(peak, magnitude(x));
        squares = multiply_add(x, x, squares);
    }
    float scale = larger_float(largest_of(peak) / 32767, __builtin_sqrtf(sum_of(squares)) / 46000);
    scale = larger_float(SMALLEST_SCALE, scale);
    Lanes inverse = splat(1 / scale);
    for (int i = 0; i < width; i += LANES) store_words(to + i, multiply(load(row + i), inverse));
    return scale;
}
