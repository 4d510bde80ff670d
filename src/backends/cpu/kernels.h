/* The tuned kernels, one table for each instruction set. Each gives the
 * bits of ops/reference.h, runs on the calling thread and allocates nothing. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_H
#define KEEL_BACKENDS_CPU_KERNELS_H

#include "base/memory.h"
#include "base/sizes.h"
#include "ops/reference.h"

enum {
    KL_WIDEST_PANEL = 32,   /* every panel's width divides this */
    KL_BLOCK_ROWS = 288,    /* the most rows of a kl_matmul_block */
    KL_BLOCK_OUTPUTS = 128, /* and the most outputs */
    KL_DELTA_ROWS = 16,     /* the most rows of a kl_delta_block */
    KL_CACHE_OVERREAD = 64, /* attention may load, and ignore, this many halves past a page */
    KL_SAMPLER_BYTES_PER_TOKEN = 2 * sizeof(uint64_t) + sizeof(float)
};

/* The input of a matmul, cut into runs so that what a tile reads is contiguous. */
typedef struct kl_staged_rows {
    float *values;      /* [runs][count][KL_MATMUL_RUN], or less for quantized weights */
    float *inverse_rms; /* [count] */
    int32_t count;
} kl_staged_rows;

/* A rectangle of a MATMUL's result. */
typedef struct kl_matmul_block {
    const kl_op *op;
    const void *packed; /* op->weight, or another matrix of its type and shape */
    const kl_staged_rows *input;
    float *out; /* output 0 of row 0 */
    size_t out_stride;
    float *const *scattered_out; /* if not NULL, output 0 of each row, in place of those two */
    int32_t first_row, row_count;
    int32_t first_output, output_count; /* the first is the first of a panel */
} kl_matmul_block;

typedef struct kl_matmul_scratch {
    _Alignas(KL_CACHE_LINE) float widened[KL_MATMUL_RUN * KL_WIDEST_PANEL];
    float totals[KL_BLOCK_ROWS * KL_BLOCK_OUTPUTS];
} kl_matmul_scratch;

/* kl_rotary_turn of each pair of a head, at one position. */
typedef struct kl_turns {
    float cosines[KL_MAX_HEAD_SIZE / 2], sines[KL_MAX_HEAD_SIZE / 2];
} kl_turns;

typedef struct kl_query {
    _Alignas(KL_CACHE_LINE) float values[KL_MAX_HEAD_SIZE];
    int32_t length; /* it sees the positions before this */
} kl_query;

/* A query's weighted sum of values over some splits, and the sum of the weights, both relative to
 * 2^exponent. */
typedef struct kl_weighted_sum {
    _Alignas(KL_CACHE_LINE) float values[KL_MAX_HEAD_SIZE];
    float weight, exponent;
} kl_weighted_sum;

/* A matmul stages each row of its input, and then computes blocks. */
typedef struct kl_product_kernels {
    void (*stage_row)(const kl_staged_rows *staged, int32_t row, const kl_op *op, const float *in);
    void (*matmul)(const kl_matmul_block *block, kl_matmul_scratch *scratch);
    /* Runs only the instructions that multiply and add weights of this type, at full speed, and
     * gives the number of products. May be NULL. */
    int64_t (*rehearse)(kl_dtype dtype);
} kl_product_kernels;

/* The kernels in which the numerics profiles differ. */
typedef struct kl_profile_kernels {
    const kl_product_kernels *floats, *quantized; /* see kl_products_for */

    /* Unlike the reference's, a page's keys are [head_size][page_size]. Its values are the same. */
    void (*to_cache)(uint16_t *out, size_t out_stride, const float *in, int32_t count);
    /* Each query's sum over the split from position `start`, of which it sees at least one key.
     * The queries come by rising length. */
    void (*attend_split)(kl_weighted_sum *parts, const kl_query *queries, int32_t query_count,
                         const kl_head_cache *cache, int32_t start,
                         const kl_attention_shape *shape);
} kl_profile_kernels;

/* Consecutive rows of a DELTA_RULE, for some columns of one value head's state. Columns from `c` on
 * start at c * key_size in a state, if `c` is the first of a panel. */
typedef struct kl_delta_block {
    const kl_op *op;
    const kl_recurrent_shape *shape;
    int32_t head, first_column, column_count, row_count;
    const float *mixed, *steps, *strengths; /* the op's inputs, at the first row */
    float *out;
    size_t mixed_stride, head_stride, out_stride; /* the second is that of steps and strengths */
    const float *state_from;
    float *state_to; /* may be the same */
} kl_delta_block;

typedef struct kl_delta_scratch {
    _Alignas(KL_CACHE_LINE) float queries[KL_DELTA_ROWS * KL_MAX_HEAD_SIZE];
    float keys[KL_DELTA_ROWS * KL_MAX_HEAD_SIZE];
    float decays[KL_DELTA_ROWS], strengths[KL_DELTA_ROWS];
} kl_delta_scratch;

typedef struct kl_cpu_kernels {
    /* A packed matrix is panels of kl_panel_bytes, each that many rows of weights in their stored
     * type, the last one filled up. It must start on a cache line. */
    int32_t panel_width;
    int32_t tile_height; /* the rows that a kernel keeps in registers at once */
    void (*pack_panel)(void *packed, const kl_tensor *weight, int32_t panel);
    void (*unpack_row)(float *out, const void *packed, const kl_tensor *weight, int32_t row);

    kl_profile_kernels profiles[KL_NUMERICS_COUNT];
    void (*swiglu)(float *out, const float *gate, const float *up, int32_t count);

    void (*head_norm)(float *head, const kl_op *op, int32_t head_size);
    void (*find_turns)(kl_turns *turns, const kl_rotary *rotary, int32_t position);
    void (*rotate)(float *head, const kl_turns *turns, int32_t pairs);

    void (*fold_split)(kl_weighted_sum *total, const kl_weighted_sum *part, int32_t head_size);

    void (*split_gate)(float *queries, float *gates, const float *in,
                       const kl_attention_shape *shape);
    void (*apply_gate)(float *out, const float *in, const float *gates, int32_t count);

    /* `count` channels of one row. `inputs` has a row for each tap, the oldest first. */
    void (*convolve)(float *out, const float *const *inputs, const float *taps,
                     const kl_recurrent_shape *shape, int32_t count);
    void (*delta_rule)(const kl_delta_block *block, kl_delta_scratch *scratch);

    void (*route)(float *routes, const float *logits, const kl_expert_shape *shape);
    void (*combine)(float *out, const float *results, const float *routes, const float *shared,
                    float shared_gate, int32_t width, const kl_expert_shape *shape);

    /* `scratch` has KL_SAMPLER_BYTES_PER_TOKEN for each token of the vocabulary. */
    void (*sample)(kl_sample *sample, const float *logits, void *scratch, int32_t vocabulary,
                   const kl_sampling *how, const kl_logit_edit *edits, const uint32_t *mask);

    /* Loads memory as fast as one thread can. */
    void (*read_through)(const unsigned char *data, size_t bytes);
} kl_cpu_kernels;

static inline size_t kl_panel_bytes(const kl_tensor *weight, int32_t panel_width) {
    return (size_t)panel_width * kl_tensor_row_bytes(weight);
}

static inline size_t kl_packed_bytes(const kl_tensor *weight, int32_t panel_width) {
    return (size_t)KL_CEIL_DIV(weight->rows, panel_width) * kl_panel_bytes(weight, panel_width);
}

static inline const kl_product_kernels *kl_products_for(const kl_cpu_kernels *kernels,
                                                        const kl_op *op, kl_numerics numerics) {
    const kl_profile_kernels *profile = &kernels->profiles[op->in_f32 ? KL_PORTABLE : numerics];
    return kl_dtype_is_quantized(op->weight->dtype) ? profile->quantized : profile->floats;
}

/* Whether inputs that were staged for one matrix serve another. */
static inline bool kl_share_staging(const kl_tensor *a, const kl_tensor *b) {
    return a->dtype == b->dtype ||
           !(kl_dtype_is_quantized(a->dtype) || kl_dtype_is_quantized(b->dtype));
}

/* Each is defined only in a build for its architecture. */
extern const kl_cpu_kernels kl_avx2_kernels, kl_avx512_kernels, kl_avx512_vnni_kernels,
    kl_neon_kernels;
extern const kl_product_kernels kl_vnni_products;

#endif
