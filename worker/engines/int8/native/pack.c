/* Weights to panels, once, at start. Each output has its own scale. */
#include "model.h"

#ifdef __x86_64__
BEGIN_TARGET("avx2,fma")
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 16
#endif
#include "lanes.h"
#include "quantize.h"

static float dot(const float *a, const float *b, int width) {
    Lanes sum = splat(0);
    for (int i = 0; i < width; i += LANES) sum = multiply_add(load(a + i), load(b + i), sum);
    return sum_of(sum);
}

static void store_column(Linear *linear, int output, const uint8_t *integers) {
    ptrdiff_t bytes = row_bytes(linear);
    uint8_t *to = linear->panels + output / LANES * LANES * bytes + output % LANES * STEP_BYTES;
    for (int i = 0; i < bytes; i += STEP_BYTES) memcpy(to + i * LANES, integers + i, STEP_BYTES);
}

static void smooth_and_mix(const Linear *linear, const float *weight, float *row) {
    for (int i = 0; i < linear->inputs; i++) row[i] = weight[i] / linear->gains[i];
    for (int i = 0; i < linear->inputs; i += MIX_WIDTH) {
        Lanes span[MIX_WIDTH / LANES];
        UNROLL for (int j = 0; j < MIX_WIDTH / LANES; j++) span[j] = load(row + i + j * LANES);
        mix(span, row + i);
    }
}

/* AVX2 adds the products of two neighbours with saturation at 32767, and an input is 255 at
 * most. So two weights may add up to 128: to just under that here, plus 1 from rounding. */
static float pair_scale(const float *row, int width) {
    Lanes peak = splat(0);
    for (int i = 0; i < width; i += LANES) {
        Lanes x = load(row + i);
        peak = maximum(peak, magnitude(add(x, swapped(x, 1))));
    }
    return largest_of(peak) / 127.9f;
}

static void store_starts(Linear *linear, int output, const int8_t *integers) {
    int groups = linear->inputs / GROUP_WIDTH, total = 0;
    uint16_t *to = linear->group_starts + (ptrdiff_t)(output / LANES) * groups * 2 * LANES +
                   output % LANES * 2;
    for (int group = 0; group < groups; group++, to += 2 * LANES, integers += GROUP_WIDTH) {
        for (int half = 0; half < 2; half++) {
            int sum = 0;
            for (int i = 2 * half; i < GROUP_WIDTH; i += STEP_BYTES)
                sum += integers[i] + integers[i + 1];
            to[half] = (uint16_t)(-INPUT_ZERO * sum);
            total += sum;
        }
    }
    linear->starts[output] = -INPUT_ZERO * total;
}

bool pack(Linear *linear, const float *weight, const float *means) {
    int width = linear->inputs;
    float row[width];
    uint8_t *integers = (uint8_t *)row; /* in place: they are written behind the floats read */
    for (int i = 0; means && i < width; i++) linear->shifts[i] = -means[i] * linear->gains[i];
    for (int output = 0; output < linear->outputs; output++, weight += width) {
        if (linear->narrow) {
            linear->bias[output] += dot(weight, means, width); /* what centring takes away */
            smooth_and_mix(linear, weight, row);
            if (!__builtin_isfinite(dot(row, row, width))) return false;
            float scale =
                larger_float(narrow_scale(row, width, WEIGHT_GROUP_LIMIT), pair_scale(row, width));
            linear->scales[output] = scale / MIX_GAIN;
            round_to_bytes(row, width, scale, integers);
            for (int i = 0; i < width; i++) integers[i] -= INPUT_ZERO;
            store_starts(linear, output, (int8_t *)integers);
        } else {
            if (!__builtin_isfinite(dot(weight, weight, width))) return false;
            linear->scales[output] = quantize_wide(weight, width, (int16_t *)integers);
        }
        store_column(linear, output, integers);
    }
    return true;
}

#ifdef __x86_64__
END_TARGET
#endif
