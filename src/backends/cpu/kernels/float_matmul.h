/* Products with float weights. Each lane is one output's chain through a run, so no tiling changes
 * a bit.
 *
 * A few rows wait on memory: they stream the weights, widening them in registers. Many rows wait on
 * arithmetic: they widen one run of one panel into the first-level cache and all go over that. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_FLOAT_MATMUL_H
#define KEEL_BACKENDS_CPU_KERNELS_FLOAT_MATMUL_H

#include "backends/cpu/kernels/totals.h"

enum {
    MOST_STREAMS = 4,
    MOST_STREAMING_ROWS = 3 * TILE_HEIGHT,
    STREAM_AHEAD_BYTES = 4096, /* over all the streams */
    COLUMNS_PER_TURN = 4       /* of the loop over a widened run */
};

static inline float *staged_run(const kl_staged_rows *staged, int32_t row, int32_t column) {
    const size_t run = (size_t)(column / KL_MATMUL_RUN);
    return staged->values + (run * (size_t)staged->count + (size_t)row) * KL_MATMUL_RUN;
}

static void stage_floats(const kl_staged_rows *staged, int32_t row, const kl_op *op,
                         const float *in) {
    const int32_t count = op->weight->columns;
    const float *gain = op->gain;
    for (int32_t start = 0; start < count; start += KL_MATMUL_RUN) {
        float *run = staged_run(staged, row, start);
        for (int32_t i = start; i < KL_MIN(count, start + KL_MATMUL_RUN); i += LANES) {
            const vec value = v_load_up_to(in + i, count - i);
            v_store(run + i - start, gain ? value * v_load_up_to(gain + i, count - i) : value);
        }
    }
    stage_norm(staged, row, op, in);
}

/* Some rows times one run of some panels. */
typedef struct tile {
    const unsigned char *weights; /* the first panel's */
    size_t panel_bytes;
    const float *inputs; /* [height][KL_MATMUL_RUN] */
    float *totals;       /* [panels][block's rows][PANEL], at the first panel and row */
    size_t panel_totals;
    int32_t columns;
    bool is_first_run;
    /* Weights to fetch from memory meanwhile: `upcoming_step` bytes for each column. */
    const unsigned char *upcoming;
    size_t upcoming_step;
} tile;

typedef vec tile_sums[MOST_STREAMS][TILE_HEIGHT][2];

SPECIALIZED void clear_sums(tile_sums sums, int32_t panels, int32_t height) {
    UNROLL
    for (int32_t panel = 0; panel < panels; panel++) {
        UNROLL
        for (int32_t row = 0; row < height; row++) {
            sums[panel][row][0] = sums[panel][row][1] = v_splat(0);
        }
    }
}

SPECIALIZED void add_column(vec (*sums)[2], const unsigned char *column, const float *inputs,
                            int32_t height, kl_dtype dtype) {
    vec low, high;
    load_column(&low, &high, column, dtype);
    UNROLL
    for (int32_t row = 0; row < height; row++) {
        const vec input = v_splat(inputs[row * KL_MATMUL_RUN]);
        sums[row][0] = v_fma(low, input, sums[row][0]);
        sums[row][1] = v_fma(high, input, sums[row][1]);
    }
}

SPECIALIZED void add_to_totals(const tile *work, tile_sums sums, int32_t panels, int32_t height) {
    const bool is_first_run = work->is_first_run;
    UNROLL
    for (int32_t panel = 0; panel < panels; panel++) {
        float *totals = work->totals + (size_t)panel * work->panel_totals;
        UNROLL
        for (int32_t row = 0; row < height; row++, totals += PANEL) {
            v_store(totals, (is_first_run ? v_splat(0) : v_load(totals)) + sums[panel][row][0]);
            v_store(totals + LANES,
                    (is_first_run ? v_splat(0) : v_load(totals + LANES)) + sums[panel][row][1]);
        }
    }
}

/* The tile at a block's first row. `panel` counts from the block's first. */
static inline tile tile_at(const kl_matmul_block *block, kl_matmul_scratch *scratch, int32_t panel,
                           int32_t column) {
    const kl_tensor *weight = block->op->weight;
    const size_t step = column_bytes(weight->dtype), panel_bytes = (size_t)weight->columns * step;
    const size_t panel_totals = (size_t)block->row_count * PANEL;
    const size_t offset =
        (size_t)(block->first_output / PANEL + panel) * panel_bytes + (size_t)column * step;
    return (tile){.weights = (const unsigned char *)block->packed + offset,
                  .panel_bytes = panel_bytes,
                  .inputs = staged_run(block->input, block->first_row, column),
                  .totals = scratch->totals + (size_t)panel * panel_totals,
                  .panel_totals = panel_totals,
                  .columns = KL_MIN(KL_MATMUL_RUN, weight->columns - column),
                  .is_first_run = column == 0};
}

static inline void move_down(tile *work, int32_t height) {
    work->inputs += height * KL_MATMUL_RUN;
    work->totals += height * PANEL;
    work->upcoming += work->upcoming_step * KL_MATMUL_RUN;
}

/* Has the tiles of `rows` rows fetch one run between them, so that memory is never idle. */
static inline void fetch_meanwhile(tile *work, const unsigned char *run, int32_t rows,
                                   kl_dtype dtype) {
    const size_t tiles = (size_t)KL_CEIL_DIV(rows, TILE_HEIGHT);
    work->upcoming = run;
    work->upcoming_step = KL_CEIL_DIV(column_bytes(dtype), tiles);
}

/* ---- A few rows ---- */

/* Several panels at once keep more loads in flight, and more chains than a product's latency. */
SPECIALIZED int32_t streams_for(int32_t height) {
    const int32_t fitting = (REGISTERS - 8) / (2 * height);
    return fitting >= MOST_STREAMS ? MOST_STREAMS : fitting >= 2 ? 2 : 1;
}

SPECIALIZED void stream_tile_of(const tile *work, int32_t panels, int32_t height, kl_dtype dtype) {
    tile_sums sums;
    clear_sums(sums, panels, height);
    /* A turn of the loop takes a cache line of each panel, or one column if that is longer. */
    const size_t step = column_bytes(dtype), turn = KL_MAX(1, KL_CACHE_LINE / step);
    const unsigned char *weights = work->weights, *upcoming = work->upcoming;
    const float *inputs = work->inputs, *end = inputs + work->columns;
    for (; inputs + turn <= end; inputs += turn, weights += turn * step) {
        UNROLL
        for (int32_t panel = 0; panel < panels; panel++) {
            const size_t offset = (size_t)panel * work->panel_bytes;
            PREFETCH_NEAR(upcoming, offset);
            UNROLL
            for (size_t i = 0; i < turn; i++) {
                add_column(sums[panel], weights + offset + i * step, inputs + i, height, dtype);
            }
        }
        upcoming += turn * work->upcoming_step;
    }
    for (; turn > 1 && inputs < end; inputs++, weights += step) {
        UNROLL
        for (int32_t panel = 0; panel < panels; panel++) {
            add_column(sums[panel], weights + (size_t)panel * work->panel_bytes, inputs, height,
                       dtype);
        }
    }
    add_to_totals(work, sums, panels, height);
}

SPECIALIZED void stream_typed_tile(const tile *work, int32_t panels, int32_t height,
                                   kl_dtype dtype) {
    switch (height) {
#define CASE(HEIGHT)                                                                               \
    case HEIGHT:                                                                                   \
        if (streams_for(HEIGHT) > 1 && panels > 1) {                                               \
            stream_tile_of(work, streams_for(HEIGHT), HEIGHT, dtype);                              \
        } else {                                                                                   \
            stream_tile_of(work, 1, HEIGHT, dtype);                                                \
        }                                                                                          \
        break;
        EACH_HEIGHT(CASE)
#undef CASE
    }
}

/* `panels` is 1 or streams_for(height). */
static void stream_tile(const tile *work, int32_t panels, int32_t height, kl_dtype dtype) {
    if (dtype == KL_BF16) stream_typed_tile(work, panels, height, KL_BF16);
    if (dtype == KL_F16) stream_typed_tile(work, panels, height, KL_F16);
    if (dtype == KL_F32) stream_typed_tile(work, panels, height, KL_F32);
}

static void multiply_few_rows(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    const kl_tensor *weight = block->op->weight;
    const int32_t rows = block->row_count, panel_count = KL_CEIL_DIV(block->output_count, PANEL);
    for (int32_t first = 0, panels; first < panel_count; first += panels) {
        panels = first + streams_for(rows) <= panel_count ? streams_for(rows) : 1;
        const size_t ahead = rows <= TILE_HEIGHT ? (size_t)(STREAM_AHEAD_BYTES / panels)
                                                 : KL_MATMUL_RUN * column_bytes(weight->dtype);
        for (int32_t column = 0; column < weight->columns; column += KL_MATMUL_RUN) {
            tile work = tile_at(block, scratch, first, column);
            fetch_meanwhile(&work, work.weights + ahead, rows, weight->dtype);
            for (int32_t row = 0, height; row < rows; row += height) {
                height = next_tile_height(rows - row);
                stream_tile(&work, panels, height, weight->dtype);
                move_down(&work, height);
            }
        }
        for (int32_t panel = first; panel < first + panels; panel++) {
            finish_tile(block, tile_at(block, scratch, panel, 0).totals,
                        block->first_output + panel * PANEL, block->first_row, rows);
        }
    }
}

/* ---- Many rows ---- */

SPECIALIZED void widen_typed_run(float *widened, const tile *work, kl_dtype dtype) {
    for (size_t i = 0; i < (size_t)work->columns; i++) {
        vec low, high;
        load_column(&low, &high, work->weights + i * column_bytes(dtype), dtype);
        v_store(widened + i * PANEL, low);
        v_store(widened + i * PANEL + LANES, high);
    }
}

static void widen_run(float *widened, const tile *work, kl_dtype dtype) {
    if (dtype == KL_BF16) widen_typed_run(widened, work, KL_BF16);
    if (dtype == KL_F16) widen_typed_run(widened, work, KL_F16);
    if (dtype == KL_F32) widen_typed_run(widened, work, KL_F32);
}

SPECIALIZED void widened_tile_of(const tile *work, int32_t height) {
    enum { INPUT_BYTES_PER_TURN = TILE_HEIGHT * COLUMNS_PER_TURN * sizeof(float) };
    tile_sums sums;
    clear_sums(sums, 1, height);
    const unsigned char *column = work->weights, *upcoming = work->upcoming;
    const float *inputs = work->inputs, *end = inputs + work->columns;
    const float *next_inputs = inputs + height * KL_MATMUL_RUN;
    while (end - inputs >= COLUMNS_PER_TURN) {
        PREFETCH_FAR(upcoming, 0);
        upcoming += COLUMNS_PER_TURN * work->upcoming_step;
        UNROLL
        for (int32_t i = 0; i < INPUT_BYTES_PER_TURN; i += KL_CACHE_LINE) {
            PREFETCH_NEAR(next_inputs, i);
        }
        next_inputs += TILE_HEIGHT * COLUMNS_PER_TURN;
        UNROLL
        for (size_t i = 0; i < COLUMNS_PER_TURN; i++) {
            add_column(sums[0], column + i * column_bytes(KL_F32), inputs + i, height, KL_F32);
        }
        column += COLUMNS_PER_TURN * column_bytes(KL_F32);
        inputs += COLUMNS_PER_TURN;
    }
    for (; inputs < end; column += column_bytes(KL_F32)) {
        add_column(sums[0], column, inputs++, height, KL_F32);
    }
    add_to_totals(work, sums, 1, height);
}

static void widened_tile(const tile *work, int32_t height) {
    switch (height) {
#define CASE(HEIGHT)                                                                               \
    case HEIGHT: widened_tile_of(work, HEIGHT); break;
        EACH_HEIGHT(CASE)
#undef CASE
    }
}

/* The run that follows this one in multiply_many_rows; after the last, the next block's first. */
static tile run_after(const kl_matmul_block *block, kl_matmul_scratch *scratch, int32_t panel,
                      int32_t column) {
    if ((panel + 1) * PANEL < block->output_count)
        return tile_at(block, scratch, panel + 1, column);
    if (column + KL_MATMUL_RUN >= block->op->weight->columns)
        return tile_at(block, scratch, panel + 1, 0);
    return tile_at(block, scratch, 0, column + KL_MATMUL_RUN);
}

/* One run of the inputs stays in the second-level cache while each panel goes over it. */
static void multiply_many_rows(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    const kl_tensor *weight = block->op->weight;
    const int32_t rows = block->row_count;
    for (int32_t column = 0; column < weight->columns; column += KL_MATMUL_RUN) {
        for (int32_t panel = 0; panel * PANEL < block->output_count; panel++) {
            tile work = tile_at(block, scratch, panel, column);
            fetch_meanwhile(&work, run_after(block, scratch, panel, column).weights, rows,
                            weight->dtype);
            const bool is_last = column + work.columns == weight->columns;
            const int32_t output = block->first_output + panel * PANEL;
            widen_run(scratch->widened, &work, weight->dtype);
            work.weights = (const unsigned char *)scratch->widened;
            for (int32_t row = 0, height; row < rows; row += height) {
                height = next_tile_height(rows - row);
                if (is_last) fetch_results(block, output, block->first_row + row, height);
                widened_tile(&work, height);
                if (is_last)
                    finish_tile(block, work.totals, output, block->first_row + row, height);
                move_down(&work, height);
            }
        }
    }
}

static void multiply_floats(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    if (block->row_count <= MOST_STREAMING_ROWS) {
        multiply_few_rows(block, scratch);
    } else {
        multiply_many_rows(block, scratch);
    }
}

#endif
