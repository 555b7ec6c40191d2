/* The packed encoder, and what the files of this library call in one another.
 *
 * Every kernel reads the same weights and does the same arithmetic in the same order, so all
 * give the same bits. Integer sums are exact, and the compiler may not fuse or reorder floats.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define PRAGMA(text) _Pragma(#text)

enum {
    LANES = 16,        /* floats in a `Lanes`, and output columns in a panel of weights */
    STEP_BYTES = 4,    /* a step multiplies this much of an input row: 4 int8 or 2 int16 */
    LINE_BYTES = 64,   /* one step of a panel, which is also a cache line */
    MIX_WIDTH = 128,   /* inputs are mixed in spans of this many, which must divide every width */
    HEAD_STEP = 32,    /* must divide the width of an attention head */
    BLOCK_ROWS = 192,  /* tokens that pass through a layer's products together */
    SPARE_ROWS = 32,   /* the tallest tile, which may run past the last token */
    CHUNK_TOKENS = 576 /* tickets run together up to this many tokens, and a longer one alone */
};

/* AVX2 adds GROUP_STEPS steps of 8-bit products in 16-bit lanes before it widens them. By
 * Cauchy-Schwarz a lane cannot overflow if the lengths of the inputs and of the weights that
 * meet in it multiply to 32767 at most, so quantising keeps each within its limit. */
#define GROUP_STEPS 16
#define INPUT_GROUP_LIMIT 190
#define WEIGHT_GROUP_LIMIT (32767 / INPUT_GROUP_LIMIT)
#define GROUP_WIDTH (GROUP_STEPS * STEP_BYTES)
/* x86 multiplies unsigned 8-bit inputs, and Arm signed ones. */
#ifdef __x86_64__
#include <immintrin.h>
#define INPUT_ZERO 128
#else
#include <arm_neon.h>
#define INPUT_ZERO 0
#endif

typedef struct {
    int inputs, outputs;
    bool narrow;          /* 8-bit; otherwise 16-bit */
    uint8_t *panels;      /* [outputs / LANES][steps][LANES][STEP_BYTES] */
    float *scales, *bias; /* [outputs] */
    /* The rest serve 8-bit layers only. */
    float *gains, *shifts;  /* [inputs]: x * gain + shift is centred and smoothed */
    int32_t *starts;        /* [outputs]: what cancels INPUT_ZERO over a whole row */
    uint16_t *group_starts; /* [outputs / LANES][groups][LANES][2]: the same for each group */
} Linear;

typedef struct {
    const float *weight, *bias;
    float epsilon;
} Norm;

enum { QKV, ATTENTION_OUT, UP, DOWN, LINEARS };

typedef struct {
    Linear linears[LINEARS];
    Norm attention_norm, output_norm;
    const float *rotation; /* NULL, or [window][2][head / 2]: cosines, then sines */
    int reach;             /* a token attends to those up to this many places away */
} Layer;

typedef struct {
    int hidden, inner, heads, depth, window;
    bool pools_first;               /* the head reads the first token; otherwise the mean */
    bool pre_norm;                  /* the residual stream goes round the layers' norms */
    bool gated;                     /* UP has `inner` more outputs, which multiply the first */
    const float *words, *positions; /* [vocabulary][hidden]; NULL or [window][hidden] */
    Norm embedding_norm;
    size_t bytes;   /* of the mapping that it begins */
    uintptr_t free; /* where the next linear layer goes in that */
    Layer layers[];
} Encoder;

typedef struct {
    float *values;
    ptrdiff_t stride;
    int count;
} Rows;

/* The work on a chunk of whole tickets, and its memory. */
typedef struct {
    const Encoder *encoder;
    const int32_t *token_ids, *lengths;
    int tickets;
    float *pooled;  /* [tickets][hidden] */
    float *moments; /* NULL, or [layers left][LINEARS][3][inner]: sums of 1, x and x * x */
    const Layer *layer;
    Rows x, qkv, context; /* a row a token */
    Rows normed;          /* what the next product reads: `x`, or after a pre-norm `context` */
    Rows inner;           /* a block's activations */
    uint8_t *inputs;      /* a block's quantised rows */
    float *input_scales, *mixed;
    int16_t *queries, *keys, *values, *shares; /* one head of one ticket */
    int32_t *scores;
    float *exponentials;
} Pass;

typedef struct {
    const char *name;
    void (*encode)(Pass *pass);
} Kernel;

/* cpu.c: those that this CPU and system can run, slowest first, and then NULL. */
enum { MAX_KERNELS = 4 };
extern const Kernel *kernels[MAX_KERNELS + 1];

/* Older compilers lack the intrinsics of AVX-VNNI and AMX. */
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_RECENT_KERNELS 1
#endif

/* pack.c, which needs a kernel. False if a weight is not finite. */
bool pack(Linear *linear, const float *weight, const float *means);

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE float larger_float(float a, float b) { return a > b ? a : b; }
INLINE int larger(int a, int b) { return a > b ? a : b; }
INLINE int round_up(int count, int step) { return (count + step - 1) / step * step; }
INLINE int row_bytes(const Linear *linear) { return linear->inputs * (linear->narrow ? 1 : 2); }

/* Hints, which may point past the end of an array: they never fault. */
INLINE void prefetch_to_l1(const void *memory) { __builtin_prefetch(memory, 0, 3); }
INLINE void prefetch_to_l2(const void *memory) { __builtin_prefetch(memory, 0, 2); }

/* Code between BEGIN_TARGET and END_TARGET may use the named instructions. All other code runs on
 * any x86-64. Given a count, Clang unrolls before it inlines, and leaves sums in memory. */
#ifdef __clang__
#define UNROLL PRAGMA(clang loop unroll(full))
#define SHUFFLE __builtin_shufflevector
#define BEGIN_TARGET(names) \
    PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define UNROLL PRAGMA(GCC unroll 16)
#define SHUFFLE __builtin_shuffle
#define BEGIN_TARGET(names)  \
    PRAGMA(GCC push_options) \
    PRAGMA(GCC target(names))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
