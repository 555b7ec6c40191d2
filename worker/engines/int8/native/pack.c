/* Weights to panels, once, at start. Each output has its own scale. */
#include <string.h>

#include "model.h"

#ifdef __x86_64__
#include <immintrin.h>
BEGIN_TARGET("avx2,fma")
#include "lanes_256.h"
#else
#include "lanes_neon.h"
#endif
#include "functions.h"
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

bool pack_wide(Linear *linear, const float *weight, float *row) {
    for (int output = 0; output < linear->outputs; output++, weight += linear->inputs) {
        if (!__builtin_isfinite(dot(weight, weight, linear->inputs))) return false;
        linear->scales[output] = quantize_wide(weight, linear->inputs, (int16_t *)row);
        store_column(linear, output, (uint8_t *)row);
    }
    return true;
}

static void smooth_and_mix(const Linear *linear, const float *weight, float *row) {
    for (int i = 0; i < linear->inputs; i++) row[i] = weight[i] / linear->gains[i];
    for (int i = 0; i < linear->inputs; i += MIX_WIDTH) {
        Lanes span[MIX_WIDTH / LANES];
        UNROLL for (int j = 0; j < MIX_WIDTH / LANES; j++) span[j] = load(row + i + j * LANES);
        mix(span);
        UNROLL for (int j = 0; j < MIX_WIDTH / LANES; j++) store(row + i + j * LANES, span[j]);
    }
}

/* AVX2 adds the products of two neighbours with saturation at 32767, and an input is 255 at
 * most. So two weights may add up to 128: to just under that here, plus 1 from rounding. */
static float pair_scale(const float *row, int width) {
    Lanes peak = splat(0);
    for (int i = 0; i < width; i += LANES) {
        Lanes x = load(row + i);
        peak = maximum(peak, magnitude(add(x, swap_neighbours(x))));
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

bool pack_narrow(Linear *linear, const float *weight, const float *means, float *row) {
    int width = linear->inputs;
    for (int i = 0; i < width; i++) linear->shifts[i] = -means[i] * linear->gains[i];
    for (int output = 0; output < linear->outputs; output++, weight += width) {
        linear->bias[output] += dot(weight, means, width); /* what centring takes away */
        smooth_and_mix(linear, weight, row);
        if (!__builtin_isfinite(dot(row, row, width))) return false;
        float scale =
            larger_float(narrow_scale(row, width, WEIGHT_GROUP_LIMIT), pair_scale(row, width));
        linear->scales[output] = scale / MIX_GAIN;

        uint8_t *bytes = (uint8_t *)row; /* in place: bytes are written behind the floats read */
        Lanes inverse = splat(1 / scale);
        for (int i = 0; i < width; i += 2 * LANES) {
            store_bytes(bytes + i, multiply(load(row + i), inverse),
                        multiply(load(row + i + LANES), inverse));
        }
        for (int i = 0; i < width; i++) bytes[i] -= INPUT_ZERO;
        store_column(linear, output, bytes);
        store_starts(linear, output, (int8_t *)bytes);
    }
    return true;
}

#ifdef __x86_64__
END_TARGET
#endif
