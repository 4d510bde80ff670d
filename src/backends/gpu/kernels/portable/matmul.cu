/* The `portable` matmuls for weights of a float type. */
#include "backends/gpu/kernels/portable/matmul.cuh"
#include "backends/gpu/kernels/quads.cuh"

/* Eight weights as they are stored. Only F32 needs the second half. */
typedef struct stored_weights {
    kl_four_words halves[2];
} stored_weights;

/* Loads `count` pieces of a row, from `column` on. Nothing waits for them until they are widened.
 */
KL_INLINE void load_weights(stored_weights *pieces, int count, const kl_matmul *p,
                            const kl_block_rows *rows, int output, int column) {
    const kl_four_words *words = (const kl_four_words *)rows->weights;
    const size_t first = kl_weight_index(output, column, p->runs * KL_MATMUL_RUN) / 8;
    if (p->dtype == KL_F32) {
        FOR_UNROLLED (int i = 0; i < 2 * count; i++)
            pieces[i / 2].halves[i % 2] = words[2 * (first + i / 2 * KL_GPU_STRIP) + i % 2];
    } else {
        FOR_UNROLLED (int i = 0; i < count; i++)
            pieces[i].halves[0] = words[first + i * KL_GPU_STRIP];
    }
}

KL_INLINE void widen_weights(float *out, const stored_weights *pieces, int count, int dtype) {
    if (dtype == KL_F32) {
        FOR_UNROLLED (int i = 0; i < 8 * count; i++)
            out[i] = kl_from_bits(pieces[i / 8].halves[i / 4 % 2].at[i % 4]);
    } else if (dtype == KL_BF16) {
        FOR_UNROLLED (int i = 0; i < 8 * count; i++)
            out[i] = kl_from_bf16(pieces[i / 8].halves[0].at[i / 2 % 4] >> i % 2 * 16);
    } else {
        FOR_UNROLLED (int i = 0; i < 8 * count; i++)
            out[i] = kl_native_from_f16(pieces[i / 8].halves[0].at[i / 2 % 4] >> i % 2 * 16);
    }
}

KL_INLINE const kl_four_floats *inputs_of(const kl_matmul *p, const kl_block_rows *rows,
                                          int index) {
    return (const kl_four_floats *)((const float *)p->in + kl_input_offset(p, rows, index));
}

/* ---- Thin ---- */

enum { THIN_PIECES = 8, THIN_WEIGHTS = 8 * THIN_PIECES }; /* that a thread holds at a time */

KL_INLINE void chain_run(const kl_matmul *p, kl_thin_shared *shared, const kl_block_rows *rows,
                         int run) {
#pragma unroll 1
    for (int done = 0; done < KL_MATMUL_RUN; done += THIN_WEIGHTS) {
        const int column = run * KL_MATMUL_RUN + done;
        stored_weights pieces[THIN_PIECES] = {};
        load_weights(pieces, THIN_PIECES, p, rows, KL_BLOCK_X * KL_GPU_STRIP + KL_THIN_OUTPUT,
                     column);
        float weights[THIN_WEIGHTS];
        widen_weights(weights, pieces, THIN_PIECES, p->dtype);
#pragma unroll 1
        for (int row = 0; row < rows->count; row++) {
            const kl_four_floats *in = inputs_of(p, rows, row) + column / 4;
            float *chain = &shared->chains[KL_THIN_SLOT][row][KL_THIN_OUTPUT];
            float sum = done ? *chain : 0.0F;
            FOR_UNROLLED (int i = 0; i < THIN_WEIGHTS / 4; i++) {
                const kl_four_floats x = in[i];
                FOR_UNROLLED (int j = 0; j < 4; j++) sum = fmaf(weights[4 * i + j], x.at[j], sum);
            }
            *chain = sum;
        }
    }
}

KL_KERNEL(KL_GPU_MATMUL_THREADS) portable_thin(const kl_matmul p) {
    KL_SHARED kl_thin_shared shared;
    const kl_block_rows rows = kl_start_matmul(&p, KL_GPU_THIN_ROWS);
    for (int first = 0; rows.count && first < p.runs; first += p.runs_at_once) {
        if (first + KL_THIN_SLOT < p.runs) chain_run(&p, &shared, &rows, first + KL_THIN_SLOT);
        kl_add_chains(&p, &shared, &rows, first);
    }
}

/* ---- Small: for a matrix like a router's, whose time is all waiting. Grid (outputs / 8, rows). A
 * thread has its run's weights before the previous kernel ends. Threads of runs past the last
 * repeat it. ---- */

enum {
    RUN_FOURS = KL_MATMUL_RUN / 4,
    OWN_QUADS = RUN_FOURS / KL_GPU_SMALL_OUTPUTS,
    RUN_GROUPS = KL_MATMUL_RUN / KL_SQUARES_GROUP
};

#define OWN_RUN (KL_THREAD / KL_GPU_SMALL_OUTPUTS)
#define OWN_OUTPUT (KL_THREAD % KL_GPU_SMALL_OUTPUTS)

typedef struct small_shared {
    kl_four_floats in[KL_GPU_SMALL_RUNS][RUN_FOURS + 1]; /* spaced into different banks */
    float squares[KL_GPU_SMALL_RUNS * RUN_GROUPS], chains[KL_GPU_SMALL_RUNS][KL_GPU_SMALL_OUTPUTS];
} small_shared;

/* The threads of a run share out its inputs, which start at `first`. */
KL_INLINE void stage_run(const kl_small_matmul_arguments *p, small_shared *shared, int first) {
    kl_four_floats quads[OWN_QUADS], gains[OWN_QUADS];
    int columns[OWN_QUADS];
    FOR_UNROLLED (int i = 0; i < OWN_QUADS; i++) {
        columns[i] = kl_quad_column(i * KL_GPU_SMALL_OUTPUTS + OWN_OUTPUT);
        gains[i] = kl_load_gain(&p->staged, first + columns[i]);
    }
    kl_wait_for_previous_kernel();
    FOR_UNROLLED (int i = 0; i < OWN_QUADS; i++)
        quads[i] = kl_load_quad(p->in, KL_BLOCK_Y, first + columns[i]);
    FOR_UNROLLED (int i = 0; i < OWN_QUADS; i++) {
        const kl_four_floats gained = kl_times_gain(quads[i], gains[i]);
        const float squares = kl_quad_squares(quads[i]);
        kl_store_quad_at((float *)shared->in[OWN_RUN] + columns[i], gained);
        if (KL_LANE % 4 == 0)
            shared->squares[OWN_RUN * RUN_GROUPS + columns[i] / KL_SQUARES_GROUP] = squares;
    }
}

/* Other kernels read the staged row too. */
KL_INLINE void copy_out_staged(const kl_small_matmul_arguments *p, const small_shared *shared) {
    for (int four = KL_THREAD - 32; four < p->matmul.runs * RUN_FOURS;
         four += KL_GPU_SMALL_THREADS - 32)
        ((kl_four_floats *)p->staged.staged)[KL_BLOCK_Y * p->matmul.runs * RUN_FOURS + four] =
            shared->in[four / RUN_FOURS][four % RUN_FOURS];
    for (int group = KL_THREAD - 32; group < p->norm.groups; group += KL_GPU_SMALL_THREADS - 32)
        p->staged.squares[kl_squares_index(KL_BLOCK_Y, group, p->norm.groups)] =
            shared->squares[group];
}

/* The lanes are the KL_SQUARES_LANES running sums. */
KL_INLINE float finish_norm(const kl_gpu_norm *norm, const float *squares) {
    float sum = 0;
    FOR_UNROLLED (int first = 0; first < KL_GPU_SMALL_RUNS * RUN_GROUPS; first += 32)
        sum += first + KL_LANE < norm->groups ? squares[first + KL_LANE] : 0.0F;
    return kl_inverse_rms(kl_warp_total(sum), norm->width, norm->epsilon);
}

KL_KERNEL(KL_GPU_SMALL_THREADS) portable_small(const kl_small_matmul_arguments p) {
    KL_SHARED small_shared shared;
    kl_let_next_kernel_start();
    const int row = KL_BLOCK_Y, output = KL_BLOCK_X * KL_GPU_SMALL_OUTPUTS + OWN_OUTPUT;
    const int first = KL_MIN(OWN_RUN, p.matmul.runs - 1) * KL_MATMUL_RUN;
    const kl_block_rows rows = {(const char *)p.matmul.weights, row, 1};
    float weights[KL_MATMUL_RUN], sum = 0, total = 0;
    FOR_UNROLLED (int done = 0; done < KL_MATMUL_RUN; done += THIN_WEIGHTS) {
        stored_weights pieces[THIN_PIECES] = {};
        load_weights(pieces, THIN_PIECES, &p.matmul, &rows, output, first + done);
        widen_weights(weights + done, pieces, THIN_PIECES, p.matmul.dtype);
    }
    stage_run(&p, &shared, first);
    kl_sync_warp();
    FOR_UNROLLED (int i = 0; i < RUN_FOURS; i++) {
        const kl_four_floats x = shared.in[OWN_RUN][i];
        FOR_UNROLLED (int j = 0; j < 4; j++) sum = fmaf(weights[4 * i + j], x.at[j], sum);
    }
    shared.chains[OWN_RUN][OWN_OUTPUT] = sum;
    kl_sync_block();
    if (KL_WARP && !KL_BLOCK_X) copy_out_staged(&p, &shared);
    if (KL_WARP) return;
    const float inverse_rms = finish_norm(&p.norm, shared.squares);
    FOR_UNROLLED (int run = 0; run < KL_GPU_SMALL_RUNS; run++) {
        if (run < p.matmul.runs) total += shared.chains[run][OWN_OUTPUT];
    }
    if (KL_THREAD < KL_GPU_SMALL_OUTPUTS)
        kl_write_output(&p.matmul, row, output, total * inverse_rms);
    if (!output && !KL_THREAD) p.inverse_rms[row] = inverse_rms;
}

/* ---- Broad: 8 outputs by 4 rows to a thread ---- */

enum { SLICE = 16 }; /* inputs in shared memory at a time */

#define ACROSS (KL_THREAD % 16)
#define DOWN (KL_THREAD / 16)

typedef struct broad_slice {
    kl_four_floats weights[SLICE][KL_GPU_PADDING / 4], in[SLICE][KL_GPU_BROAD_ROWS / 4];
} broad_slice;

typedef union broad_shared {
    broad_slice slices[2];
    kl_broad_results results;
} broad_shared;

/* One thread's share of a slice, on its way to shared memory. */
typedef struct slice_share {
    stored_weights weights;
    kl_four_floats in;
} slice_share;

KL_INLINE void load_share(slice_share *share, const kl_matmul *p, const kl_block_rows *rows,
                          const kl_four_floats *in, int column) {
    load_weights(&share->weights, 1, p, rows,
                 KL_BLOCK_X * KL_GPU_PADDING + KL_THREAD % KL_GPU_PADDING,
                 column + KL_THREAD / KL_GPU_PADDING * 8);
    share->in = in[column / 4 + KL_THREAD / KL_GPU_BROAD_ROWS];
}

KL_INLINE void store_share(broad_slice *slice, const slice_share *share, int dtype) {
    const int output = KL_THREAD % KL_GPU_PADDING, row = KL_THREAD % KL_GPU_BROAD_ROWS;
    float weights[8];
    widen_weights(weights, &share->weights, 1, dtype);
    FOR_UNROLLED (int i = 0; i < 8; i++)
        slice->weights[KL_THREAD / KL_GPU_PADDING * 8 + i][output / 4].at[output % 4] = weights[i];
    FOR_UNROLLED (int i = 0; i < 4; i++)
        slice->in[KL_THREAD / KL_GPU_BROAD_ROWS * 4 + i][row / 4].at[row % 4] = share->in.at[i];
}

KL_INLINE void chain_slice(float *sums, const broad_slice *slice) {
#pragma unroll 4
    for (int k = 0; k < SLICE; k++) {
        const kl_four_floats w[2] = {slice->weights[k][ACROSS], slice->weights[k][16 + ACROSS]};
        const kl_four_floats x = slice->in[k][DOWN];
        FOR_UNROLLED (int i = 0; i < 32; i++)
            sums[i] = fmaf(w[i / 4 % 2].at[i % 4], x.at[i / 8], sums[i]);
    }
}

KL_KERNEL(KL_GPU_MATMUL_THREADS) portable_broad(const kl_matmul p) {
    KL_SHARED broad_shared shared;
    const kl_block_rows rows = kl_start_matmul(&p, KL_GPU_BROAD_ROWS);
    if (!rows.count) return;
    const kl_four_floats *in = inputs_of(&p, &rows, KL_THREAD % KL_GPU_BROAD_ROWS);
    const int inputs = p.runs * KL_MATMUL_RUN;
    float totals[32] = {0};
    slice_share share = {};
    load_share(&share, &p, &rows, in, 0);
    for (int start = 0; start < inputs; start += KL_MATMUL_RUN) {
        float sums[32] = {0};
#pragma unroll 1
        for (int column = start; column < start + KL_MATMUL_RUN; column += SLICE) {
            broad_slice *slice = &shared.slices[column / SLICE % 2];
            store_share(slice, &share, p.dtype);
            kl_sync_block();
            if (column + SLICE < inputs) load_share(&share, &p, &rows, in, column + SLICE);
            if (DOWN * 4 < rows.count) chain_slice(sums, slice);
        }
        FOR_UNROLLED (int i = 0; i < 32; i++) totals[i] += sums[i];
    }
#pragma unroll 1
    for (int first = 0; first < rows.count; first += KL_GPU_BROAD_ROWS / 2) {
        kl_sync_block();
        if (DOWN / 8 * 32 == first) {
            FOR_UNROLLED (int i = 0; i < 32; i++)
                shared.results.at[DOWN % 8 * 4 + i / 8][i / 4 % 2 * 64 + ACROSS * 4 + i % 4] =
                    totals[i];
        }
        kl_write_results(&p, &shared.results, &rows, first);
    }
}
