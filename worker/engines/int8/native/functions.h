/* GELU, powers of two and layer norm, on `Lanes`. */
#pragma once

/* The coefficients run from the highest power down. */
INLINE Lanes polynomial(Lanes x, const float *coefficients, int count) {
    Lanes y = splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) y = multiply_add(y, x, splat(coefficients[i]));
    return y;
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

static inline void normalize(const float *row, float *to, int width, const Norm *norm) {
    Lanes even = splat(0), odd = splat(0); /* two chains, so that neither waits on itself */
    for (int i = 0; i < width; i += 2 * LANES) {
        even = add(even, load(row + i));
        odd = add(odd, load(row + i + LANES));
    }
    Lanes mean = splat(sum_of(add(even, odd)) / width);
    even = odd = splat(0);
    for (int i = 0; i < width; i += 2 * LANES) {
        Lanes a = subtract(load(row + i), mean), b = subtract(load(row + i + LANES), mean);
        even = multiply_add(a, a, even);
        odd = multiply_add(b, b, odd);
    }
    Lanes scale = splat(1 / __builtin_sqrtf(sum_of(add(even, odd)) / width + norm->epsilon));
    for (int i = 0; i < width; i += LANES) {
        Lanes unit = multiply(subtract(load(row + i), mean), scale);
        store(to + i, multiply_add(unit, load(norm->weight + i), load(norm->bias + i)));
    }
}
