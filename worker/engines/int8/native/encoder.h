/* The encoder, from token IDs to one pooled row a ticket. Each kernel compiles its own copy. */
#pragma once

#include "tile.h"
#include "quantize.h"
#include "linear.h"
#include "attention.h"

/* Each ticket, and the first of its rows. */
#define EACH_TICKET(ticket, row) \
    for (int ticket = 0, row = 0; ticket < pass->tickets; row += pass->lengths[ticket++])

static void add_moments(Rows rows, int width, float *moments, int stride) {
    for (int row = 0; row < rows.count; row++) {
        for (int i = 0; i < width; i += LANES) {
            float *counts = moments + i, *sums = counts + stride, *squares = sums + stride;
            Lanes x = load(row_of(rows, row) + i);
            store(counts, add(load(counts), splat(1)));
            store(sums, add(load(sums), x));
            store(squares, multiply_add(x, x, load(squares)));
        }
    }
}

/* The given columns of one of the layer's products, for a block of rows. */
static void project(const Pass *pass, int which, int first, int last, Rows in, Rows out,
                    Finish finish) {
    const Linear *linear = &pass->layer->linears[which];
    int inner = pass->encoder->inner;
    if (pass->moments) add_moments(in, linear->inputs, pass->moments + which * 3 * inner, inner);
    quantize_rows(pass, linear, in);
    multiply_rows(pass, linear, first, last, out, finish);
}

/* Equal blocks of whole tiles, since a small last block would read every weight for little. */
INLINE int block_rows(int rows) {
    int blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    return round_up((rows + blocks - 1) / blocks, NARROW_ROWS);
}

static void project_qkv(const Pass *pass, int first, int last, Rows in, Rows out) {
    for (int row = 0, step = block_rows(in.count); row < in.count; row += step) {
        int count = smaller(step, in.count - row);
        project(pass, QKV, first, last, rows_from(in, row, count), rows_from(out, row, count),
                PLAIN);
    }
}

static void normalize_rows(Rows from, Rows out, int width, const Norm *norm) {
    for (int number = 0; number < from.count; number++) {
        float *row = row_of(from, number), *to = row_of(out, number);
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
}

/* The gate's columns follow the activations', and read the rows that were quantised for those. */
static void multiply_by_gate(const Pass *pass, Rows activations) {
    int inner = pass->encoder->inner;
    Rows out = columns_from(activations, -inner);
    multiply_rows(pass, &pass->layer->linears[UP], inner, 2 * inner, out, MULTIPLY_OUTPUT);
}

/* All that follows attention. A block's context is read first, so a pre-norm may write there. */
static void feed_forward(Pass *pass) {
    int hidden = pass->encoder->hidden, inner = pass->encoder->inner;
    pass->normed = rows_from(pass->encoder->pre_norm ? pass->context : pass->x, 0, pass->x.count);
    for (int row = 0, step = block_rows(pass->x.count); row < pass->x.count; row += step) {
        int count = smaller(step, pass->x.count - row);
        Rows x = rows_from(pass->x, row, count), context = rows_from(pass->context, row, count);
        Rows normed = rows_from(pass->normed, row, count);
        Rows activations = rows_from(pass->inner, 0, count);
        project(pass, ATTENTION_OUT, 0, hidden, context, x, ADD_TO_OUTPUT);
        normalize_rows(x, normed, hidden, &pass->layer->attention_norm);
        project(pass, UP, 0, inner, normed, activations, WITH_GELU);
        if (pass->encoder->gated) multiply_by_gate(pass, activations);
        project(pass, DOWN, 0, hidden, activations, x, ADD_TO_OUTPUT);
        normalize_rows(x, normed, hidden, &pass->layer->output_norm);
    }
}

/* For the last layer under a head that reads first tokens, where the others give only keys and
 * values. Leaves a row a ticket in `x`. */
static void project_first_queries(Pass *pass) {
    int hidden = pass->encoder->hidden;
    size_t bytes = hidden * sizeof(float);
    EACH_TICKET (ticket, row) {
        memmove(row_of(pass->x, ticket), row_of(pass->x, row), bytes);
        if (pass->normed.values != pass->x.values)
            memmove(row_of(pass->normed, ticket), row_of(pass->normed, row), bytes);
    }
    pass->x.count = pass->normed.count = pass->tickets;
    /* A block is quantised before its outputs are written, so these two may be the same rows. */
    project_qkv(pass, 0, hidden, pass->normed, pass->context);
    EACH_TICKET (ticket, row) memcpy(row_of(pass->qkv, row), row_of(pass->context, ticket), bytes);
}

static void run_layer(Pass *pass, bool first_only) {
    int hidden = pass->encoder->hidden;
    project_qkv(pass, first_only ? hidden : 0, 3 * hidden, pass->normed, pass->qkv);
    if (first_only) project_first_queries(pass);
    EACH_TICKET (ticket, row) {
        int tokens = pass->lengths[ticket];
        Rows out = rows_from(pass->context, first_only ? ticket : row, first_only ? 1 : tokens);
        attend(pass, rows_from(pass->qkv, row, tokens), out);
    }
    feed_forward(pass);
}

static void embed(const Pass *pass) {
    const Encoder *encoder = pass->encoder;
    const float *positions = encoder->positions;
    ptrdiff_t hidden = encoder->hidden;
    EACH_TICKET (ticket, first) {
        for (int position = 0; position < pass->lengths[ticket]; position++) {
            const float *word = encoder->words + pass->token_ids[first + position] * hidden;
            for (int i = 0; i < hidden; i += LANES) {
                Lanes x = load(word + i);
                if (positions) x = add(x, load(positions + position * hidden + i));
                store(row_of(pass->x, first + position) + i, x);
            }
        }
    }
    normalize_rows(pass->x, pass->x, encoder->hidden, &encoder->embedding_norm);
}

static void pool(const Pass *pass) {
    ptrdiff_t hidden = pass->encoder->hidden;
    for (int ticket = 0, first = 0; ticket < pass->tickets; ticket++) {
        int count = pass->encoder->pools_first ? 1 : pass->lengths[ticket];
        for (int i = 0; i < hidden; i += LANES) {
            Lanes sum = splat(0);
            for (int row = 0; row < count; row++)
                sum = add(sum, load(row_of(pass->normed, first + row) + i));
            store(pass->pooled + ticket * hidden + i, multiply(sum, splat(1.0f / count)));
        }
        first += count;
    }
}

static void encode(Pass *pass) {
    const Encoder *encoder = pass->encoder;
    embed(pass);
    for (int i = 0; i < encoder->depth; i++) {
        pass->layer = &encoder->layers[i];
        run_layer(pass, encoder->pools_first && i == encoder->depth - 1);
        if (pass->moments) pass->moments += LINEARS * 3 * encoder->inner;
    }
    pool(pass);
}
