/* What the `portable` matmuls share, whatever their weights. Each sums runs of KL_MATMUL_RUN inputs
 * as chains from zero, and adds the runs in order. Every type has two shapes:
 *
 *   thin   for few rows: a thread for each run of each output. Grid (strips, rows / 8)
 *   broad  for many: tiles in shared memory. Grid (outputs / 128, rows / 64) */
#pragma once

#include "backends/gpu/kernels/common.cuh"
#include "backends/gpu/kernels/portable/matmul_arguments.h"

typedef kl_portable_matmul_arguments kl_matmul;

/* The rows that a block multiplies, and the matrix that it multiplies them by. */
typedef struct kl_block_rows {
    const char *weights;
    int first, count; /* a block with no rows has nothing to do */
} kl_block_rows;

KL_INLINE kl_block_rows kl_start_matmul(const kl_matmul *p, int most_rows) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int first = KL_BLOCK_Y * most_rows;
    kl_block_rows rows = {(const char *)p->weights, first, KL_MIN(p->rows - first, most_rows)};
    if (p->tiles) {
        const kl_gpu_expert_tile tile = p->tiles[KL_BLOCK_Y];
        rows.weights += tile.expert * p->expert_bytes;
        rows.first = 8 * tile.first_group;
        rows.count = 8 * tile.group_count;
    }
    return rows;
}

/* Where the input of the block's row `index` starts. Rows past the last repeat it. */
KL_INLINE size_t kl_input_offset(const kl_matmul *p, const kl_block_rows *rows, int index) {
    return (size_t)(rows->first + KL_MIN(index, rows->count - 1)) * p->in_stride;
}

KL_INLINE void kl_write_output(const kl_matmul *p, int row, int output, float value) {
    if (p->inverse_rms) value *= p->inverse_rms[row];
    if (p->bias) value += p->bias[output];
    float *out = p->out + (size_t)row * p->out_stride + output;
    *out = p->adds_to_output ? *out + value : value;
}

/* ---- Thin ---- */

#define KL_THIN_SLOT (KL_THREAD / KL_GPU_STRIP) /* which of the runs at once is this thread's */
#define KL_THIN_OUTPUT (KL_THREAD % KL_GPU_STRIP)

typedef struct kl_thin_shared {
    float chains[KL_GPU_MATMUL_THREADS / KL_GPU_STRIP][KL_GPU_THIN_ROWS][KL_GPU_STRIP];
    float totals[KL_GPU_THIN_ROWS][KL_GPU_STRIP];
} kl_thin_shared;

/* Adds the chains of the runs from `first_run` on to the totals, and writes those after the last.
 */
KL_INLINE void kl_add_chains(const kl_matmul *p, kl_thin_shared *shared, const kl_block_rows *rows,
                             int first_run) {
    const int count = KL_MIN(p->runs - first_run, p->runs_at_once);
    kl_sync_block();
#pragma unroll 1
    for (int row = KL_THIN_SLOT; row < rows->count; row += p->runs_at_once) {
        float total = first_run ? shared->totals[row][KL_THIN_OUTPUT] : 0.0F;
#pragma unroll 4
        for (int run = 0; run < count; run++) total += shared->chains[run][row][KL_THIN_OUTPUT];
        shared->totals[row][KL_THIN_OUTPUT] = total;
        if (first_run + count < p->runs) continue;
        kl_write_output(p, rows->first + row, KL_BLOCK_X * KL_GPU_STRIP + KL_THIN_OUTPUT, total);
    }
    if (first_run + count < p->runs) kl_sync_block();
}

/* ---- Broad ---- */

/* Half of a block's results, on their way out. */
typedef struct kl_broad_results {
    float at[KL_GPU_BROAD_ROWS / 2][KL_GPU_PADDING];
} kl_broad_results;

/* Writes the rows from `first` on, a warp to 32 neighbouring outputs. */
KL_INLINE void kl_write_results(const kl_matmul *p, const kl_broad_results *results,
                                const kl_block_rows *rows, int first) {
    const int output = KL_THREAD % KL_GPU_PADDING;
    const int end = KL_MIN(rows->count, first + KL_GPU_BROAD_ROWS / 2);
    kl_sync_block();
#pragma unroll 1
    for (int row = first + KL_THREAD / KL_GPU_PADDING; row < end;
         row += KL_GPU_MATMUL_THREADS / KL_GPU_PADDING) {
        kl_write_output(p, rows->first + row, KL_BLOCK_X * KL_GPU_PADDING + output,
                        results->at[row - first][output]);
    }
}
