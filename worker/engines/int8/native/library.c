/* What ../encoder.py calls, through ctypes. This trusts the sizes and indexes that it checks. */
#include <sys/mman.h>

#include "model.h"

#define EXPORT __attribute__((visibility("default")))

/* Of those that this CPU runs, slowest first. NULL after the last. */
EXPORT const char *kernel_name(int index) { return kernels[index] ? kernels[index]->name : NULL; }

/* Takes the next whole cache lines from a block of memory. */
static void *take(uintptr_t *next, size_t count, size_t item_bytes) {
    uintptr_t start = (*next + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
    *next = start + count * item_bytes;
    return (void *)start;
}

/* One mapping holds the encoder and its linear layers. Tables and norms are borrowed.
 * It has room for 16-bit layers, which 8-bit ones fit too: untouched pages cost nothing. */
EXPORT Encoder *new_encoder(int hidden, int inner, int heads, int depth, int window,
                            int pools_first, int pre_norm, int gated, const float *words,
                            const float *positions) {
    size_t outputs = 5 * hidden + inner * (gated ? 2 : 1);
    size_t weights = (outputs - hidden + inner) * hidden;
    size_t header = sizeof(Encoder) + depth * sizeof(Layer);
    size_t bytes = header + LINE_BYTES + depth * (2 * weights + 2 * outputs * sizeof(float));
    Encoder *encoder = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (encoder == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(encoder, bytes, MADV_HUGEPAGE); /* every batch reads all of it */
#endif
    *encoder = (Encoder){hidden, inner, heads, depth, window, pools_first, pre_norm, gated, words,
                         positions, .bytes = bytes, .free = (uintptr_t)encoder + header};
    return encoder;
}

EXPORT void free_encoder(Encoder *encoder) { munmap(encoder, encoder->bytes); }

/* Norm 0 follows the embeddings, and then each layer has two. */
EXPORT void set_norm(Encoder *encoder, int index, const float *weight, const float *bias,
                     float epsilon) {
    Layer *layer = &encoder->layers[(index - 1) / 2];
    Norm *own = index % 2 ? &layer->attention_norm : &layer->output_norm;
    *(index ? own : &encoder->embedding_norm) = (Norm){weight, bias, epsilon};
}

EXPORT void set_attention(Encoder *encoder, int layer, const float *rotation, int reach) {
    encoder->layers[layer].rotation = rotation;
    encoder->layers[layer].reach = reach;
}

/* 8-bit with its inputs' gains and means, and else 16-bit. False if a weight is not finite. */
EXPORT int set_linear(Encoder *encoder, int layer, int which, int outputs, int inputs,
                      const float *weight, const float *bias, const float *gains,
                      const float *means) {
    uintptr_t *next = &encoder->free;
    Linear *linear = &encoder->layers[layer].linears[which];
    *linear = (Linear){.inputs = inputs, .outputs = outputs, .narrow = gains != NULL};
    linear->panels = take(next, outputs, row_bytes(linear));
    linear->scales = take(next, outputs, sizeof(float));
    linear->bias = memcpy(take(next, outputs, sizeof(float)), bias, outputs * sizeof(float));
    if (!gains) return pack(linear, weight, NULL);
    linear->gains = memcpy(take(next, inputs, sizeof(float)), gains, inputs * sizeof(float));
    linear->shifts = take(next, inputs, sizeof(float));
    linear->starts = take(next, outputs, sizeof(int32_t));
    linear->group_starts = take(next, outputs * (inputs / GROUP_WIDTH) * 2, sizeof(uint16_t));
    return pack(linear, weight, means);
}

/* A line longer than they need be, which keeps a tile's rows from landing in the same cache set. */
static Rows take_rows(uintptr_t *next, size_t most, int width, int count) {
    return (Rows){take(next, most * (width + LANES), sizeof(float)), width + LANES, count};
}

/* Gives a pass of this many tokens its memory, and returns where that ends. */
static uintptr_t lay_out(Pass *pass, int tokens, uintptr_t next) {
    const Encoder *encoder = pass->encoder;
    size_t chunk = larger(CHUNK_TOKENS, encoder->window);
    size_t hidden = encoder->hidden, inner = encoder->inner, head = hidden / encoder->heads;
    size_t window = round_up(encoder->window, HEAD_STEP) + SPARE_ROWS;
    pass->x = pass->normed = take_rows(&next, chunk, hidden, tokens);
    pass->context = take_rows(&next, chunk, hidden, tokens);
    pass->qkv = take_rows(&next, chunk, 3 * hidden, tokens);
    pass->inner = take_rows(&next, BLOCK_ROWS, inner, BLOCK_ROWS);
    pass->inputs = take(&next, BLOCK_ROWS + SPARE_ROWS, inner * sizeof(int16_t) + LINE_BYTES);
    pass->input_scales = take(&next, BLOCK_ROWS, sizeof(float));
    pass->mixed = take(&next, inner, sizeof(float));
    pass->queries = take(&next, window * head, sizeof(int16_t));
    pass->keys = take(&next, window * head, sizeof(int16_t));
    pass->values = take(&next, window * head, sizeof(int16_t));
    pass->shares = take(&next, SPARE_ROWS * window, sizeof(int16_t));
    pass->scores = take(&next, SPARE_ROWS * window, sizeof(int32_t));
    pass->exponentials = take(&next, SPARE_ROWS * window, sizeof(float));
    return next;
}

EXPORT size_t scratch_bytes(const Encoder *encoder) {
    return lay_out(&(Pass){encoder}, 0, 0) + LINE_BYTES;
}

/* Calls may overlap if each has its own `scratch`. It runs a chunk of tickets at a time, so that
 * `scratch_bytes` serve any batch. */
EXPORT void run_encoder(const Encoder *encoder, int kernel, const int32_t *token_ids,
                        const int32_t *lengths, int tickets, float *pooled, void *scratch,
                        float *moments) {
    for (int first = 0, end = 0; first < tickets; first = end) {
        int tokens = lengths[end++];
        while (end < tickets && tokens + lengths[end] <= CHUNK_TOKENS) tokens += lengths[end++];
        float *rows = pooled + (ptrdiff_t)first * encoder->hidden;
        Pass pass = {encoder, token_ids, lengths + first, end - first, rows, moments};
        lay_out(&pass, tokens, (uintptr_t)scratch);
        kernels[kernel]->encode(&pass);
        token_ids += tokens;
    }
}
