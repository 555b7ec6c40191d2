/* The encoder, from token IDs to one pooled row a ticket. Each kernel compiles its own copy. */
#pragma once

#include "functions.h"
#include "quantize.h"
#include "linear.h"
#include "attention.h"

/* One layer's work on a few whole tickets, whose tokens are the rows of `x`. */
typedef struct {
    const Encoder *encoder;
    const Scratch *scratch;
    const Layer *layer;
    const int32_t *lengths;
    int tickets;
    Rows x, qkv, context;
    Rows normed; /* what the next product reads: `x`, or after a pre-norm `context` */
    float *moments;
} Pass;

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
    quantize_rows(linear, in, pass->scratch);
    multiply_rows(linear, first, last, out, finish, pass->scratch);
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

static void normalize_rows(Rows from, Rows to, int width, const Norm *norm) {
    for (int row = 0; row < from.count; row++) {
        if (to.values != from.values)
            __builtin_memcpy(row_of(to, row), row_of(from, row), width * sizeof(float));
        normalize(row_of(to, row), width, norm);
    }
}

/* The gate's columns follow the activations', and read the rows that were quantised for those. */
static void multiply_by_gate(const Pass *pass, Rows activations) {
    int inner = pass->encoder->inner;
    activations.values -= inner;
    multiply_rows(&pass->layer->linears[UP], inner, 2 * inner, activations, MULTIPLY_OUTPUT,
                  pass->scratch);
}

/* All that follows attention. A block's context is read first, so a pre-norm may write there. */
static void feed_forward(Pass *pass) {
    int hidden = pass->encoder->hidden, inner = pass->encoder->inner;
    pass->normed = rows_from(pass->encoder->pre_norm ? pass->context : pass->x, 0, pass->x.count);
    for (int row = 0, step = block_rows(pass->x.count); row < pass->x.count; row += step) {
        int count = smaller(step, pass->x.count - row);
        Rows x = rows_from(pass->x, row, count), context = rows_from(pass->context, row, count);
        Rows normed = rows_from(pass->normed, row, count);
        Rows activations = {pass->scratch->inner, inner + LANES, count};
        project(pass, ATTENTION_OUT, 0, hidden, context, x, ADD_TO_OUTPUT);
        normalize_rows(x, normed, hidden, &pass->layer->attention_norm);
        project(pass, UP, 0, inner, normed, activations, WITH_GELU);
        if (pass->encoder->gated) multiply_by_gate(pass, activations);
        project(pass, DOWN, 0, hidden, activations, x, ADD_TO_OUTPUT);
        normalize_rows(x, normed, hidden, &pass->layer->output_norm);
    }
}

static void run_layer(Pass *pass) {
    project_qkv(pass, 0, 3 * pass->encoder->hidden, pass->normed, pass->qkv);
    for (int ticket = 0, row = 0; ticket < pass->tickets; row += pass->lengths[ticket++]) {
        int tokens = pass->lengths[ticket];
        attend(pass->encoder, pass->layer, rows_from(pass->qkv, row, tokens),
               rows_from(pass->context, row, tokens), pass->scratch);
    }
    feed_forward(pass);
}

/* The last layer under a head that reads first tokens: the others give only keys and values.
 * Leaves a row a ticket in `x`. */
static void run_layer_for_first_tokens(Pass *pass) {
    int hidden = pass->encoder->hidden;
    size_t bytes = hidden * sizeof(float);
    project_qkv(pass, hidden, 3 * hidden, pass->normed, pass->qkv);
    for (int ticket = 0, row = 0; ticket < pass->tickets; row += pass->lengths[ticket++]) {
        __builtin_memmove(row_of(pass->x, ticket), row_of(pass->x, row), bytes);
        if (pass->normed.values != pass->x.values)
            __builtin_memmove(row_of(pass->normed, ticket), row_of(pass->normed, row), bytes);
    }
    pass->x.count = pass->normed.count = pass->tickets;
    /* A block is quantised before its outputs are written, so these two may be the same rows. */
    project_qkv(pass, 0, hidden, pass->normed, pass->context);
    for (int ticket = 0, row = 0; ticket < pass->tickets; row += pass->lengths[ticket++]) {
        __builtin_memcpy(row_of(pass->qkv, row), row_of(pass->context, ticket), bytes);
        attend(pass->encoder, pass->layer, rows_from(pass->qkv, row, pass->lengths[ticket]),
               rows_from(pass->context, ticket, 1), pass->scratch);
    }
    feed_forward(pass);
}

static void embed(Pass *pass, const int32_t *token_ids) {
    const Encoder *encoder = pass->encoder;
    ptrdiff_t hidden = encoder->hidden;
    for (int ticket = 0, row = 0; ticket < pass->tickets; ticket++) {
        for (int position = 0; position < pass->lengths[ticket]; position++, row++) {
            const float *word = encoder->words + token_ids[row] * hidden;
            for (int i = 0; i < hidden; i += LANES) {
                Lanes x = load(word + i);
                if (encoder->positions) x = add(x, load(encoder->positions + position * hidden + i));
                store(row_of(pass->x, row) + i, x);
            }
        }
    }
    pass->normed = pass->x;
    normalize_rows(pass->x, pass->normed, encoder->hidden, &encoder->embedding_norm);
}

static void pool(const Pass *pass, float *pooled) {
    ptrdiff_t hidden = pass->encoder->hidden;
    for (int ticket = 0, first = 0; ticket < pass->tickets; ticket++) {
        int count = pass->encoder->pools_first ? 1 : pass->lengths[ticket];
        for (int i = 0; i < hidden; i += LANES) {
            Lanes sum = splat(0);
            for (int row = 0; row < count; row++)
                sum = add(sum, load(row_of(pass->normed, first + row) + i));
            store(pooled + ticket * hidden + i, multiply(sum, splat(1.0f / count)));
        }
        first += count;
    }
}

static void encode_chunk(const Encoder *encoder, const Job *job, int tokens,
                         const Scratch *scratch) {
    int hidden = encoder->hidden;
    Pass pass = {
        .encoder = encoder,
        .scratch = scratch,
        .lengths = job->lengths,
        .tickets = job->tickets,
        .x = {scratch->x, hidden + LANES, tokens},
        .qkv = {scratch->qkv, 3 * hidden + LANES, tokens},
        .context = {scratch->context, hidden + LANES, tokens},
    };
    embed(&pass, job->token_ids);
    for (int i = 0; i < encoder->depth; i++) {
        pass.layer = &encoder->layers[i];
        if (job->moments) pass.moments = job->moments + (ptrdiff_t)i * LINEARS * 3 * encoder->inner;
        if (encoder->pools_first && i == encoder->depth - 1) run_layer_for_first_tokens(&pass);
        else run_layer(&pass);
    }
    pool(&pass, job->pooled);
}

/* A chunk of tickets at a time, so that working memory is the same for any batch. */
static void encode(const Encoder *encoder, const Job *job, const Scratch *scratch) {
    Job chunk = *job;
    for (int left = job->tickets; left > 0; left -= chunk.tickets) {
        int tokens = 0;
        for (chunk.tickets = 0; chunk.tickets < left; chunk.tickets++) {
            if (tokens && tokens + chunk.lengths[chunk.tickets] > CHUNK_TOKENS) break;
            tokens += chunk.lengths[chunk.tickets];
        }
        encode_chunk(encoder, &chunk, tokens, scratch);
        chunk.token_ids += tokens;
        chunk.lengths += chunk.tickets;
        chunk.pooled += (ptrdiff_t)chunk.tickets * encoder->hidden;
    }
}
