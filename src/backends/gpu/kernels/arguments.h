/* What the host and the kernels agree on: each kernel's one argument, and the layouts in memory.
 * Every pointer is a device address.
 *
 * Matrices are padded with zeros to multiples of KL_GPU_PADDING both ways, and so are the rows of
 * f32 buffers; a zero product changes no sum in either profile. Narrow data lies in blocks of 8 by
 * 8, which 16-byte loads, ldmatrix and wgmma all read as they are:
 *
 *   weights        [outputs / 16][inputs / 8][16][8], in their stored type; 16 rows are a "strip"
 *   staged inputs  [width / 64][rows / 8][8][min(rows, 8)][8] in BF16, for `hopper` matmuls
 *   KV cache       [layer][slot / 16][KV head][K, V][2][padded head size / 8][8][8]; 16 slots are
 *                  a "tile" */
#ifndef KEEL_KERNELS_ARGUMENTS_H
#define KEEL_KERNELS_ARGUMENTS_H

#include "base/tensor.h"
#include "ops/sampling.h"

enum {
    KL_GPU_PADDING = 128,
    KL_GPU_STRIP = 16,
    KL_GPU_TILE_KEYS = 16,
    KL_GPU_MAX_HEAD = 256,
    KL_GPU_BLOCK_HEADS = 8,      /* query heads that one block attends for, in one row */
    KL_GPU_TILE_QUERIES = 128,   /* (row, head) pairs that one prefill block attends for */
    KL_GPU_SIMPLE_THREADS = 128, /* of the kernels that give each thread one element */
    KL_GPU_PREPARE_THREADS = 8 * 32,
    KL_GPU_SAMPLE_THREADS = 1024,
    KL_GPU_THIN_ROWS = 8,   /* rows of a block of the `portable` matmul for few rows */
    KL_GPU_BROAD_ROWS = 64, /* and of the one for many, which takes KL_GPU_PADDING outputs */
    KL_GPU_MATMUL_THREADS = 256,
    KL_GPU_RING_HEADER = 1024 /* shared bytes before a `hopper` kernel's ring of stages */
};

/* ---- A step's inputs ---- */

typedef enum kl_row_role {
    KL_ROW_PADDING, /* fills a graph's batch; it touches no cache */
    KL_ROW_ALONE,   /* its sequence's only row in this step */
    KL_ROW_INNER,
    KL_ROW_LAST
} kl_row_role;

typedef struct kl_gpu_row {
    int32_t token, position, role;
    int32_t first_page; /* where its sequence's page table starts in the step's `pages` */
} kl_gpu_row;

/* Some splits of a lone row's keys. A long row is cut into several spans so that it keeps the whole
 * GPU busy; these save each split's result, and the last to finish folds them in order. */
typedef struct kl_gpu_span {
    int32_t row, position, first_page;
    int32_t first_split, split_count; /* no splits: nothing to do */
    int32_t first_span, span_count;   /* of this row */
    int32_t first_partial;            /* where the row's split 0 is saved */
} kl_gpu_span;

/* Queries of one segment and KV head, numbered row * group size + head within the group. */
typedef struct kl_gpu_query_tile {
    int32_t first_row, first_query, query_count;
} kl_gpu_query_tile;

typedef struct kl_gpu_readout {
    kl_sampling sampling;
    int32_t row;
    int32_t edits_offset; /* in bytes from the step's first readout */
    int32_t mask_offset;  /* likewise; 0 without a mask */
} kl_gpu_readout;

typedef struct kl_gpu_step {
    kl_gpu_readout *readouts;
    const kl_gpu_row *rows;
    const kl_gpu_span *spans;
    const kl_gpu_query_tile *query_tiles;
    const int32_t *pages;
    int32_t readout_count, row_count, span_count, query_tile_count;
} kl_gpu_step;

/* ---- Kernel arguments ---- */

/* One f32 vector for each row, with room for whole groups of 8 rows. A blocked buffer lies as a
 * tensor core holds its sums, so that a warp moves 512 adjacent bytes at once:
 * [rows / 8][stride / 16][column % 8][row % 8 / 2][column % 16 / 8][row % 2]. */
typedef struct kl_gpu_buffer {
    float *data;
    int32_t stride, blocked;
} kl_gpu_buffer;

/* Source row r becomes row first_row + r / 8 * row_spacing + r % 8 of the packed matrix. */
typedef struct kl_pack_arguments {
    const void *source;
    void *packed;
    int32_t value_bytes, columns, padded_columns, first_row, row_spacing;
} kl_pack_arguments;

typedef struct kl_embed_arguments {
    const kl_gpu_row *rows;
    const void *table;
    kl_gpu_buffer out;
    int32_t dtype, width;
} kl_embed_arguments;

/* Makes a matmul's input: times the gain, rounded if the profile rounds. */
typedef struct kl_stage_arguments {
    kl_gpu_buffer in;
    const kl_gpu_readout *readouts; /* if set, row i comes from row readouts[i].row */
    const float *gain;              /* may be NULL */
    void *staged;                   /* the staged layout in BF16, or [rows][width] in f32 */
    float *squares;                 /* as in kl_gpu_norm */
    int32_t rows, width, to_bf16;
} kl_stage_arguments;

typedef struct kl_gpu_norm {
    const float *squares; /* [rows / 8][groups][8]; NULL for no norm */
    int32_t groups, width;
    float epsilon;
} kl_gpu_norm;

typedef struct kl_finish_norm_arguments {
    kl_gpu_norm norm;
    float *inverse_rms;
} kl_finish_norm_arguments;

/* How a `hopper` matmul is shared out. No field changes a bit of the result. */
typedef struct kl_matmul_tiling {
    int32_t strips, groups; /* of one tile; a group is 8 rows */
    int32_t stages;         /* of the ring */
    int32_t band;           /* row tiles that are finished together, to stay in L2 */
} kl_matmul_tiling;

/* The start of each strip of the next matmul, to be asked into L2 in the gap between the two. */
typedef struct kl_matmul_prefetch {
    const char *first;
    int32_t count, stride, bytes;
} kl_matmul_prefetch;

typedef struct kl_matmul_arguments {
    const void *weights, *in;
    int32_t outputs, inputs, rows;
    int32_t in_stride;        /* `portable` */
    kl_gpu_norm norm;         /* for kernels that finish the norm themselves */
    const float *inverse_rms; /* for the others; NULL for no norm */
    const float *bias;        /* may be NULL */
    kl_gpu_buffer out;        /* no data: each strip holds 8 gates and 8 ups, and SwiGLU follows */
    int32_t adds_to_output;

    /* `hopper` also stages the next matmul's input if `staged` is set. */
    uint16_t *staged;
    const float *next_gain;
    float *next_squares;
    kl_matmul_tiling tiling;
    kl_matmul_prefetch prefetch;
} kl_matmul_arguments;

typedef struct kl_swiglu_arguments {
    kl_gpu_buffer out, gate, up;
} kl_swiglu_arguments;

/* Queries or keys as their projection left them, and what is still to be done to them. */
typedef struct kl_gpu_heads {
    kl_gpu_buffer buffer;
    const float *gain; /* NULL for no norm */
    float epsilon;
    int32_t rotary_width;
} kl_gpu_heads;

typedef struct kl_attention_arguments {
    kl_gpu_step step;
    kl_gpu_heads queries, keys;
    kl_gpu_buffer values;
    const float *frequencies;
    float amplitude, score_scale;
    int32_t heads, kv_heads, head_size, padded_head, page_size;
    uint16_t *cache; /* this layer's */

    kl_gpu_buffer out; /* `portable` */

    /* `hopper` */
    uint16_t *staged;
    uint16_t *narrow_queries; /* [rows][heads][padded_head] */
    float *partials;          /* [split][heads][padded_head + 4]: values, exponent, weight */
    uint32_t *arrivals;       /* [span][head block], zero between kernels */
    int32_t staged_width, stages;
} kl_attention_arguments;

typedef struct kl_sample_arguments {
    kl_gpu_readout *readouts;
    kl_gpu_buffer logits;
    kl_sample *samples;
    int32_t vocabulary;
} kl_sample_arguments;

/* Tile t multiplies 16 rows of `a` by 8 rows of `b`, each of 16 BF16 values, into 16 x 8 sums. */
typedef struct kl_tensor_core_arguments {
    const uint32_t *a, *b;
    float *sums;
} kl_tensor_core_arguments;

#endif
