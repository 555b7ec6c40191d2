/* Where the weights and a call's working memory lie. */
#include <stdlib.h>
#include <sys/mman.h>

#include "model.h"

void *allocate(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, LINE_BYTES, bytes) == 0 ? memory : NULL;
}

/* Takes the next whole cache lines from a block of memory. */
static void *take(uintptr_t *next, size_t count, size_t item_bytes) {
    uintptr_t start = (*next + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
    *next = start + count * item_bytes;
    return (void *)start;
}

/* Returns the bytes that `memory` must hold, wherever it begins. It may be NULL, to ask that. */
size_t lay_out_scratch(const Encoder *encoder, void *memory, Scratch *scratch) {
    size_t chunk = larger(CHUNK_TOKENS, encoder->window);
    size_t hidden = encoder->hidden, inner = encoder->inner;
    size_t window = round_up(encoder->window, HEAD_STEP) + SPARE_ROWS;
    size_t head = hidden / encoder->heads;
    uintptr_t next = (uintptr_t)memory;
    scratch->x = take(&next, chunk * (hidden + LANES), sizeof(float));
    scratch->context = take(&next, chunk * (hidden + LANES), sizeof(float));
    scratch->qkv = take(&next, chunk * (3 * hidden + LANES), sizeof(float));
    scratch->inner = take(&next, BLOCK_ROWS * (inner + LANES), sizeof(float));
    scratch->inputs = take(&next, BLOCK_ROWS + SPARE_ROWS, inner * sizeof(int16_t) + LINE_BYTES);
    scratch->input_scales = take(&next, BLOCK_ROWS, sizeof(float));
    scratch->mixed = take(&next, inner, sizeof(float));
    scratch->queries = take(&next, window * head, sizeof(int16_t));
    scratch->keys = take(&next, window * head, sizeof(int16_t));
    scratch->values = take(&next, window * head, sizeof(int16_t));
    scratch->shares = take(&next, SPARE_ROWS * window, sizeof(int16_t));
    scratch->scores = take(&next, SPARE_ROWS * window, sizeof(int32_t));
    scratch->exponentials = take(&next, window, sizeof(float));
    return next - (uintptr_t)memory + LINE_BYTES;
}

/* Room for 16-bit layers, which 8-bit ones fit too: pages that are never touched cost nothing.
 * Every batch reads all of it, so huge pages make it a few percent faster. */
bool map_arena(Encoder *encoder) {
    size_t hidden = encoder->hidden, inner = encoder->inner;
    size_t outputs = 5 * hidden + up_outputs(encoder), weights = (outputs - hidden + inner) * hidden;
    size_t bytes = encoder->depth * (weights * sizeof(int16_t) + 2 * outputs * sizeof(float));
    void *arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (arena == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
    madvise(arena, bytes, MADV_HUGEPAGE);
#endif
    encoder->arena = arena;
    encoder->arena_bytes = bytes;
    return true;
}

void place_linear(Encoder *encoder, Linear *linear) {
    size_t inputs = linear->inputs, outputs = linear->outputs;
    uintptr_t next = (uintptr_t)encoder->arena + encoder->arena_used;
    linear->panels = take(&next, outputs, row_bytes(linear));
    linear->scales = take(&next, outputs, sizeof(float));
    linear->bias = take(&next, outputs, sizeof(float));
    if (linear->narrow) {
        linear->gains = take(&next, inputs, sizeof(float));
        linear->shifts = take(&next, inputs, sizeof(float));
        linear->starts = take(&next, outputs, sizeof(int32_t));
        linear->group_starts = take(&next, outputs * inputs / GROUP_WIDTH * 2, sizeof(uint16_t));
    }
    encoder->arena_used = next - (uintptr_t)encoder->arena;
}

static void free_norm(Norm *norm) {
    free(norm->weight);
    free(norm->bias);
}

/* Also frees an encoder that was only partly built. */
void free_layers(Encoder *encoder) {
    free_norm(&encoder->embedding_norm);
    for (int i = 0; encoder->layers && i < encoder->depth; i++) {
        Layer *layer = &encoder->layers[i];
        free_norm(&layer->attention_norm);
        free_norm(&layer->output_norm);
    }
    free(encoder->layers);
    if (encoder->arena) munmap(encoder->arena, encoder->arena_bytes);
}
