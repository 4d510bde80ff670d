/* The `portable` matmul: runs of KL_MATMUL_RUN products, each a chain from zero, added in order. */
#include "backends/gpu/kernels/common.cuh"

KL_INLINE void write_output(const kl_matmul_arguments *p, int row, int output, float value) {
    if (row >= p->rows) return;
    if (p->inverse_rms) value *= p->inverse_rms[row];
    if (p->bias) value += p->bias[output];
    float *out = p->out.data + (size_t)row * p->out.stride + output;
    *out = p->adds_to_output ? *out + value : value;
}

/* ---- Few rows: a thread for each run of each output. Grid (strips, rows / 8). ---- */

enum { RUNS_AT_ONCE = KL_GPU_MATMUL_THREADS / KL_GPU_STRIP };

typedef struct thin_shared {
    float runs[RUNS_AT_ONCE][KL_GPU_THIN_ROWS][KL_GPU_STRIP];
} thin_shared;

/* Rows past the last repeat it. `rows` is a constant where this is inlined. */
KL_INLINE void chain_run(const kl_matmul_arguments *p, thin_shared *shared, int column, int rows,
                         int dtype) {
    const int output = KL_BLOCK_X * KL_GPU_STRIP + KL_THREAD % KL_GPU_STRIP;
    const size_t first = kl_weight_index(output, column, p->inputs);
    const kl_four_floats *in[KL_GPU_THIN_ROWS];
    float sums[KL_GPU_THIN_ROWS];
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        const int row = KL_MIN(KL_BLOCK_Y * KL_GPU_THIN_ROWS + r, p->rows - 1);
        in[r] =
            (const kl_four_floats *)((const float *)p->in + (size_t)row * p->in_stride + column);
        sums[r] = 0;
    }
#pragma unroll 4
    for (int block = 0; block < KL_MATMUL_RUN / 8; block++) {
        float weights[8];
        kl_load_weights(weights, p->weights.data, first + block * 8 * KL_GPU_STRIP, dtype);
        FOR_UNROLLED (int r = 0; r < rows; r++) {
            const kl_four_floats x[2] = {in[r][2 * block], in[r][2 * block + 1]};
            FOR_UNROLLED (int i = 0; i < 8; i++)
                sums[r] = fmaf(weights[i], x[i / 4].at[i % 4], sums[r]);
        }
    }
    FOR_UNROLLED (int r = 0; r < rows; r++) {
        shared->runs[KL_THREAD / KL_GPU_STRIP][r][KL_THREAD % KL_GPU_STRIP] = sums[r];
    }
}

KL_INLINE void thin_matmul(const kl_matmul_arguments *p, thin_shared *shared, int dtype) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int first_row = KL_BLOCK_Y * KL_GPU_THIN_ROWS, runs = p->inputs / KL_MATMUL_RUN;
    const int rows = KL_MIN(p->rows - first_row, KL_GPU_THIN_ROWS);
    const int slot = KL_THREAD / KL_GPU_STRIP, output = KL_THREAD % KL_GPU_STRIP;
    float total = 0; /* of row `slot` */
    for (int first = 0; first < runs; first += RUNS_AT_ONCE) {
        const int count = KL_MIN(runs - first, RUNS_AT_ONCE),
                  column = (first + slot) * KL_MATMUL_RUN;
        if (slot < count && rows == 1) chain_run(p, shared, column, 1, dtype);
        if (slot < count && rows > 1 && rows <= 4) chain_run(p, shared, column, 4, dtype);
        if (slot < count && rows > 4) chain_run(p, shared, column, KL_GPU_THIN_ROWS, dtype);
        kl_sync_block();
        for (int run = 0; slot < rows && run < count; run++)
            total += shared->runs[run][slot][output];
        kl_sync_block();
    }
    if (slot < rows) write_output(p, first_row + slot, KL_BLOCK_X * KL_GPU_STRIP + output, total);
}

/* ---- Many rows: 8 outputs by 4 rows to a thread. Grid (outputs / 128, rows / 64). ---- */

enum { SLICE = 16 }; /* inputs in shared memory at a time */

typedef struct broad_shared {
    kl_four_floats weights[SLICE][KL_GPU_PADDING / 4], in[SLICE][KL_GPU_BROAD_ROWS / 4];
} broad_shared;

/* One thread's share of a slice, on its way to shared memory. */
typedef struct slice_share {
    float weights[8];
    kl_four_floats in;
} slice_share;

KL_INLINE slice_share load_share(const kl_matmul_arguments *p, int column, int dtype) {
    slice_share share;
    const int output = KL_BLOCK_X * KL_GPU_PADDING + KL_THREAD % KL_GPU_PADDING;
    const size_t index =
        kl_weight_index(output, column + KL_THREAD / KL_GPU_PADDING * 8, p->inputs);
    kl_load_weights(share.weights, p->weights.data, index, dtype);
    const int row =
        KL_MIN(KL_BLOCK_Y * KL_GPU_BROAD_ROWS + KL_THREAD % KL_GPU_BROAD_ROWS, p->rows - 1);
    const float *in = (const float *)p->in + (size_t)row * p->in_stride + column;
    share.in = ((const kl_four_floats *)in)[KL_THREAD / KL_GPU_BROAD_ROWS];
    return share;
}

KL_INLINE void store_share(broad_shared *shared, const slice_share *share) {
    const int output = KL_THREAD % KL_GPU_PADDING, row = KL_THREAD % KL_GPU_BROAD_ROWS;
    FOR_UNROLLED (int i = 0; i < 8; i++) {
        shared->weights[KL_THREAD / KL_GPU_PADDING * 8 + i][output / 4].at[output % 4] =
            share->weights[i];
    }
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        shared->in[KL_THREAD / KL_GPU_BROAD_ROWS * 4 + i][row / 4].at[row % 4] = share->in.at[i];
    }
}

KL_INLINE void broad_matmul(const kl_matmul_arguments *p, broad_shared *shared, int dtype) {
    kl_let_next_kernel_start();
    kl_wait_for_previous_kernel();
    const int across = KL_THREAD % 16, down = KL_THREAD / 16;
    float totals[32] = {0};
    slice_share share = load_share(p, 0, dtype);
    for (int start = 0; start < p->inputs; start += KL_MATMUL_RUN) {
        float sums[32] = {0};
#pragma unroll 1
        for (int column = start; column < start + KL_MATMUL_RUN; column += SLICE) {
            broad_shared *slice = &shared[column / SLICE % 2];
            store_share(slice, &share);
            kl_sync_block();
            if (column + SLICE < p->inputs) share = load_share(p, column + SLICE, dtype);
            FOR_UNROLLED (int k = 0; k < SLICE; k++) {
                const kl_four_floats w[2] = {slice->weights[k][across],
                                             slice->weights[k][16 + across]};
                const kl_four_floats x = slice->in[k][down];
                FOR_UNROLLED (int i = 0; i < 32; i++) {
                    sums[i] = fmaf(w[i / 4 % 2].at[i % 4], x.at[i / 8], sums[i]);
                }
            }
        }
        FOR_UNROLLED (int i = 0; i < 32; i++) totals[i] += sums[i];
    }
    FOR_UNROLLED (int i = 0; i < 32; i++) {
        write_output(p, KL_BLOCK_Y * KL_GPU_BROAD_ROWS + down * 4 + i / 8,
                     KL_BLOCK_X * KL_GPU_PADDING + i / 4 % 2 * 64 + across * 4 + i % 4, totals[i]);
    }
}

#define MATMUL_KERNELS(type)                                                                       \
    KL_KERNEL(KL_GPU_MATMUL_THREADS) portable_thin_##type(const kl_matmul_arguments p) {           \
        KL_SHARED thin_shared shared;                                                              \
        thin_matmul(&p, &shared, KL_##type);                                                       \
    }                                                                                              \
    KL_KERNEL(KL_GPU_MATMUL_THREADS) portable_broad_##type(const kl_matmul_arguments p) {          \
        KL_SHARED broad_shared shared[2];                                                          \
        broad_matmul(&p, shared, KL_##type);                                                       \
    }

MATMUL_KERNELS(BF16)
MATMUL_KERNELS(F16)
MATMUL_KERNELS(F32)
