/* What the host and the kernels agree on: each kernel's one argument, and the layouts in memory.
 * Every pointer is a device address.
 *
 * Matrices are padded with zeros to multiples of KL_GPU_PADDING both ways, and so are the rows of
 * f32 buffers; a zero product changes no sum in either profile. Narrow data lies in blocks of 8 by
 * 8, which 16-byte loads, ldmatrix and wgmma all read as they are:
 *
 *   float weights  [outputs / 16][inputs / 8][16][8], in their stored type; 16 rows are a "strip".
 *                  Each profile has a layout of its own for the strips of a quantized type
 *   staged inputs  [width / 64][rows / 8][8][min(rows, 8)][8] in BF16, for `hopper` matmuls
 *   KV cache       [layer][slot / 16][KV head][K, V], each a "tile" of 16 slots. In `portable` that
 *                  is [2][padded head size / 8][8][8]; kl_swizzled_index has the others' */
#ifndef KEEL_KERNELS_ARGUMENTS_H
#define KEEL_KERNELS_ARGUMENTS_H

#include "base/dtype.h"
#include "ops/sampling.h"

enum {
    KL_GPU_PADDING = 128,
    KL_GPU_STRIP = 16,
    KL_GPU_MAX_PARTS = 4, /* matrices that one matmul stacks */
    KL_GPU_TILE_KEYS = 16,
    KL_GPU_MAX_HEAD = 256,
    KL_GPU_MAX_TAPS = 8,
    KL_GPU_BLOCK_HEADS = 8,    /* query heads that one block attends for, in one row */
    KL_GPU_TILE_QUERIES = 128, /* (row, head) pairs that one prefill block attends for */
    KL_GPU_PACK_THREADS = 128,
    KL_GPU_QUAD_THREADS = 8 * KL_GPU_PADDING / 4, /* of the kernels that kernels/quads.cuh serves */
    KL_GPU_GATHERED_PLACES = 32, /* that one block copies KL_GPU_PADDING columns for */
    KL_GPU_GATHER_THREADS = 256,
    KL_GPU_PREPARE_THREADS = 8 * 32,
    KL_GPU_SAMPLE_THREADS = 1024,
    KL_GPU_SAMPLE_BLOCKS = 8, /* at most, for one readout */
    KL_GPU_ROUTE_THREADS = 1024,
    KL_GPU_CONVOLVED_ROWS = 4, /* by one warp, at most */
    KL_GPU_DELTA_THREADS = 128,
    KL_GPU_DELTA_COLUMNS = 32, /* of a state's matrix, that one block updates */
    KL_GPU_WIDEST_TILE = 256,  /* rows; a tile reads inverse_rms for all of them */
    KL_GPU_RING_HEADER = 1024  /* shared bytes before a `hopper` kernel's ring of stages */
};

/* ---- A step's inputs ---- */

typedef enum kl_row_role {
    KL_ROW_PADDING, /* fills a graph's batch; it touches no cache */
    KL_ROW_ALONE,   /* its sequence's only row in this step */
    KL_ROW_INNER,
    KL_ROW_LAST
} kl_row_role;

typedef struct kl_gpu_row {
    int32_t token; /* or a carried one, as in kl_step */
    int32_t position, role;
    int32_t first_page; /* where its sequence's page table starts in the step's `pages` */
    int32_t segment;
} kl_gpu_row;

/* Only a model with recurrent layers has these. */
typedef struct kl_gpu_segment {
    int32_t first_row, row_count; /* no rows: nothing to do */
    int32_t source, destination;  /* state slots; a source below 0 is all zeros */
} kl_gpu_segment;

/* Some splits of a lone row's keys. A long row is dealt out to several spans so that it keeps the
 * whole GPU busy. These save each split's result, to be folded in order. */
typedef struct kl_gpu_span {
    int32_t row, position, first_page;
    int32_t first_split, split_count;
    int32_t split_step;    /* 1 if the span has the whole row, and 0 if it is not in use */
    int32_t first_partial; /* where the row's split 0 is saved */
    int32_t folds;         /* the last of a row's several spans, which may have no splits */
} kl_gpu_span;

enum { KL_GPU_FOLDED_SPLITS = 16 }; /* that a `hopper` block waits for at a time */
#define KL_GPU_UNSAVED 0xffffffffU

/* Queries of one segment and KV head, numbered row * group size + head within the group. */
typedef struct kl_gpu_query_tile {
    int32_t first_row, first_query, query_count;
} kl_gpu_query_tile;

typedef struct kl_gpu_readout {
    kl_sampling sampling;
    int32_t row;
    int32_t edits_offset;   /* in bytes from the step's first readout */
    int32_t mask_offset;    /* likewise; 0 without a mask */
    kl_sample *host_sample; /* a second place for the result, or NULL */
} kl_gpu_readout;

typedef struct kl_gpu_step {
    kl_gpu_readout *readouts;
    const kl_gpu_row *rows;
    const kl_gpu_segment *segments;
    const kl_gpu_span *spans;
    const kl_gpu_query_tile *query_tiles;
    const int32_t *pages;
    int32_t readout_count, row_count, segment_count, span_count, query_tile_count;
} kl_gpu_step;

/* ---- Kernel arguments ---- */

/* One f32 vector for each row, with room for whole groups of 8 rows. A blocked buffer lies so that
 * a warp moves whole sectors of a tensor core's sums, whichever operand the rows were:
 * [rows / 8][stride / 16][row % 8][column % 8][column % 16 / 8]. */
typedef struct kl_gpu_buffer {
    float *data;
    int32_t stride, blocked;
} kl_gpu_buffer;

/* The strips of one stacked matrix, which reach to the next part's. */
typedef struct kl_gpu_part {
    size_t offset;
    int32_t first_strip, strip_bytes, dtype;
} kl_gpu_part;

typedef struct kl_gpu_weights {
    const char *data;
    size_t expert_bytes; /* from one expert's stack to the next */
    kl_gpu_part parts[KL_GPU_MAX_PARTS];
    int32_t part_count;
} kl_gpu_weights;

/* The source is a tensor's stored rows from first_stored_row on. Its row r becomes row
 * first_row + r / 8 * row_spacing + r % 8 of the packed matrix. */
typedef struct kl_pack_arguments {
    const void *source;
    void *packed;
    int32_t value_bytes, columns, padded_columns, first_row, row_spacing;
    int32_t first_stored_row, paired_head_size;
} kl_pack_arguments;

typedef struct kl_embed_arguments {
    const kl_gpu_row *rows;
    const kl_sample *samples; /* of the step before */
    kl_gpu_weights table;
    kl_quantization form; /* if the table is quantized */
    kl_gpu_buffer out;
    int32_t row_count, width;
} kl_embed_arguments;

/* Where a kernel puts its result: in a buffer, or staged as the next matmul's input, or both. */
typedef struct kl_gpu_result {
    kl_gpu_buffer out; /* may have no data */
    void *staged;      /* the staged layout in BF16, or [rows][width] in f32; may be NULL */
    const float *gain; /* that the staged values are multiplied by; may be NULL */
    float *squares;    /* as in kl_gpu_norm; may be NULL */
    int32_t rows, width, to_bf16;
} kl_gpu_result;

typedef struct kl_stage_arguments {
    kl_gpu_buffer in;
    const kl_gpu_readout *readouts; /* if set, row i comes from row readouts[i].row */
    kl_gpu_result result;
} kl_stage_arguments;

/* An expert matmul's rows are "places": each slot of each row has one, and those of one expert lie
 * together from a multiple of 8 on. A tile is some groups of 8 places of one expert. */
typedef struct kl_gpu_expert_tile {
    int32_t expert, first_group, group_count; /* those with no groups come last */
} kl_gpu_expert_tile;

typedef struct kl_gpu_expert_tiles {
    kl_gpu_expert_tile *tiles; /* NULL for a matmul without experts */
    int32_t count, most_groups;
    int32_t expected_count; /* with groups, if the experts are chosen evenly */
} kl_gpu_expert_tiles;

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
    int32_t across, down;   /* the tiles each way, or else the clusters */
    int32_t stages;         /* of the ring */
    int32_t chunk, unit;    /* the inputs in a stage, and from one stage with headers to the next */
    int32_t strip_bytes;    /* a stage's room for one strip */
    /* What a strip of each part has in a stage. */
    int32_t header_bytes[KL_GPU_MAX_PARTS], code_bytes[KL_GPU_MAX_PARTS];
    int32_t keeps_weights; /* in L2, since a later tile reads them again */
    int32_t band;          /* row tiles that are finished together, to stay in L2 */
    int32_t relays;        /* narrow: warps that take turns at one chain */
    /* Not narrow: the blocks of a cluster take this many neighbouring tiles each way, 1 or 2, and
     * load what they have in common once. Only a direct kernel's last cluster across may have a
     * tile to spare. */
    int32_t cluster_across, cluster_down;
} kl_matmul_tiling;

enum { KL_GPU_MAX_PREFETCH = (1 << 20) - 16 }; /* bytes that one instruction can ask for */

/* The start of each strip of the next matmul, or attention's first pages, to be asked into L2 in
 * the gap between two kernels. */
typedef struct kl_matmul_prefetch {
    const char *first;
    int32_t count, stride, bytes;
    uint32_t last_index;
    const int32_t *indices; /* or NULL for 0, 1 and so on; any above the last stand for that */
} kl_matmul_prefetch;

typedef struct kl_matmul_arguments {
    kl_gpu_weights weights;
    const void *in;
    kl_gpu_expert_tiles experts; /* which may be read before the previous kernel has ended */
    int32_t outputs, inputs, rows;
    int32_t in_stride;  /* `portable` */
    kl_gpu_norm norm;   /* for kernels that finish the norm themselves */
    float *inverse_rms; /* for the others and for experts; NULL for no norm */
    uint32_t *
        norm_counters; /* if set, a direct kernel fills inverse_rms in; two, zero between kernels */
    const float *bias; /* may be NULL */
    kl_gpu_buffer out; /* no data: each strip holds 8 gates and 8 ups, and SwiGLU follows */
    int32_t adds_to_output;

    /* `hopper` also stages the next matmul's input if `staged` is set. */
    uint16_t *staged;
    const float *next_gain;
    float *next_squares;
    kl_matmul_tiling tiling;
    kl_matmul_prefetch prefetch;
} kl_matmul_arguments;

/* SwiGLU, or a GATE. */
typedef struct kl_gated_arguments {
    kl_gpu_buffer gates, values;
    kl_gpu_result result;
} kl_gated_arguments;

typedef struct kl_split_gate_arguments {
    kl_gpu_buffer in, queries, gates;
    int32_t rows, width, head_size;
} kl_split_gate_arguments;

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
    float *partials; /* for each split and head, padded_head + 4: values, exponent, weight */

    kl_gpu_buffer out; /* unless `staged` is set */

    /* `hopper` */
    uint16_t *staged;
    uint16_t *narrow_queries; /* staged, with padded heads */
    int32_t staged_width, stages;
} kl_attention_arguments;

/* The driver's description of an array, from which a bulk copy takes a box. */
typedef struct __attribute__((aligned(128))) kl_gpu_tensor_map {
    uint64_t opaque[16];
} kl_gpu_tensor_map;

/* A map's coordinates are the value within 8 inputs of a strip, the strip, the head of a pair and
 * the inputs over 8. */
typedef struct kl_direct_arguments {
    kl_matmul_arguments matmul;
    kl_attention_arguments attention; /* if the matmul prepares its heads */
    kl_gpu_tensor_map maps[2];        /* the second is for the keys with their values */
} kl_direct_arguments;

/* The CONVOLVE and the DELTA_RULE of one layer. The first only reads the state. A layer of a state
 * is the history as the reference has it, padded to a multiple of 4, and then for each value head
 * and KL_GPU_DELTA_COLUMNS of its columns, what a block's threads hold: [key parts / 2][thread][4].
 */
typedef struct kl_recurrent_arguments {
    kl_gpu_step step;
    kl_gpu_buffer in, mixed, steps, strengths, out;
    const float *taps, *step_biases, *decay_rates;
    float *factors;     /* [rows][2 * (key_heads + value_heads)]: of queries, keys; decays, betas */
    float *states;      /* this layer of slot 0 */
    size_t slot_length; /* in floats */
    int32_t history_length, key_heads, value_heads, key_size, value_size, tap_count, tiled_heads;
    int32_t warp_rows; /* of the convolution */
    float query_scale;
} kl_recurrent_arguments;

/* A HEAD_NORM of `values`, and a SwiGLU of the gates with that. */
typedef struct kl_gated_norm_arguments {
    kl_gated_arguments gated;
    const float *gain;
    float epsilon;
    int32_t heads, head_size;
} kl_gated_norm_arguments;

/* Which slot of which row has which place. Padding rows have none. */
typedef struct kl_gpu_routing {
    const kl_gpu_row *rows;
    kl_gpu_buffer routes;
    int32_t *places;  /* [rows][used] */
    int32_t *sources; /* [place_count]: the row that has each place, or -1 */
    int32_t row_count, place_count, experts, used;
} kl_gpu_routing;

typedef struct kl_route_arguments {
    kl_gpu_routing routing;
    kl_gpu_buffer logits;
    kl_gpu_expert_tiles tiles;
    int32_t *ranks; /* [rows][used]: each slot's number among its expert's */
    /* Each expert's slots, then the blocks that have read them. Zero between layers. */
    uint32_t *totals;
    int32_t normalizes;
    int32_t routes_first; /* the grouping kernel also does the routing kernel's work */
    int32_t threads;      /* of the grouping kernel */
} kl_route_arguments;

/* Copies each row's f32 staged input and its norm's factor to the row's places. */
typedef struct kl_gather_arguments {
    const int32_t *sources;
    const float *in, *inverse_rms;
    float *gathered_inverse_rms;
    kl_gpu_result result;
} kl_gather_arguments;

typedef struct kl_combine_arguments {
    kl_gpu_routing routing;
    kl_gpu_buffer results, shared, shared_gate; /* the last two may have no data */
    kl_gpu_result result;                       /* `out` is added to */
} kl_combine_arguments;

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
