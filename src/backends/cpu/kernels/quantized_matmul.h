/* Matrix products with quantized weights. As with floats a lane is one output, a few rows unpack
 * the weights in registers, and many rows unpack a run once into the first-level cache. The
 * compiler makes a copy of this for each type's description. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_MATMUL_H
#define KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_MATMUL_H

#include "backends/cpu/kernels/integer_products.h"
#include "backends/cpu/kernels/totals.h"

enum {
    INTEGER_HEIGHT = 4,       /* of a tile; the rows left over go one by one */
    FEWEST_SHARING_ROWS = 12, /* that gain from unpacking a run for all of them */
    /* How far fewer rows prefetch. The scales of small blocks lie all through a span and are read
     * first, so this is well over a span. */
    AHEAD_BYTES = 16384
};

/* One group's factors for each half of a panel. */
typedef struct group_scales {
    vec scale[2], minus_min[2];
} group_scales;

/* All of a block's rows times one span of one panel. */
typedef struct span_product {
    const kl_matmul_block *block;
    const vec_bits *weights;
    int32_t column, columns;
    float *totals;                 /* [rows][PANEL] */
    vec_bits *levels;              /* room for an unpacked run */
    const unsigned char *upcoming; /* as in a tile */
    size_t upcoming_step;
    int32_t first_output;
    bool is_last; /* of its panel */
} span_product;

/* Some rows times one run of one panel. */
typedef struct integer_tile {
    const vec_bits *weights; /* codes, or if unpacked [slices][quads][parts][halves] */
    const group_scales *scales;
    const unsigned char *inputs;
    float *totals;
    int32_t slices;
    /* Weights to fetch from memory meanwhile: `upcoming_step` bytes for each slice. */
    const unsigned char *upcoming;
    size_t upcoming_step;
    const span_product *finishing; /* if its results are to be fetched too */
    int32_t row;
} integer_tile;

/* What the compiler specializes a tile for. */
typedef struct tile_kind {
    kl_quantization form;
    int32_t height;
    bool is_unpacked;
} tile_kind;

typedef vec_bits integer_sums[INTEGER_HEIGHT][2];

SPECIALIZED const staged_slice *input_of(const integer_tile *work, int32_t row, tile_kind kind) {
    return (const staged_slice *)(work->inputs +
                                  (size_t)row * RUN_SLICES * staged_slice_bytes(kind.form));
}

/* Spread over the quads, or memory would idle between bursts. Tiles over an unpacked run are many,
 * so each fetches only a part. */
SPECIALIZED void fetch_for_quad(const integer_tile *work, int32_t quad, tile_kind kind) {
    const int32_t lines =
        KL_CEIL_DIV(run_bytes(kind.form) / RUN_SLICES, KL_CACHE_LINE * (kind.is_unpacked ? 4 : 1));
    const int32_t end = (quad + 1) * lines / SLICE_QUADS;
    UNROLL
    for (int32_t line = quad * lines / SLICE_QUADS; line < end; line++) {
        PREFETCH_FAR(work->upcoming, line * KL_CACHE_LINE);
    }
    __asm__ volatile(""); /* keeps the compiler from bunching them again */
}

SPECIALIZED void add_quad(integer_sums sums, const integer_tile *work, int32_t quad,
                          tile_kind kind) {
    const kl_quantization form = kind.form;
    fetch_for_quad(work, quad, kind);
    UNROLL
    for (int32_t part = 0; part < part_count(form); part++) {
        vec_bits levels[2];
        UNROLL
        for (int32_t half = 0; half < 2; half++) {
            levels[half] =
                kind.is_unpacked
                    ? work->weights[(quad * part_count(form) + part) * 2 + half]
                    : part_of_levels(read_levels(work->weights, quad, half, form), part, form);
        }
        UNROLL
        for (int32_t row = 0; row < kind.height; row++) {
            const vec_bits inputs = (vec_bits){0} + input_of(work, row, kind)->quads[part][quad];
            sums[row][0] = add_products(sums[row][0], levels[0], inputs, form);
            sums[row][1] = add_products(sums[row][1], levels[1], inputs, form);
        }
    }
}

/* Adds the products of one of a slice's stretches to those of its group. */
SPECIALIZED void add_stretch(integer_sums products, const integer_tile *work, int32_t stretch,
                             tile_kind kind) {
    const int32_t quads = stretch_of(kind.form) / QUAD;
    integer_sums sums;
    UNROLL
    for (int32_t row = 0; row < kind.height; row++) {
        sums[row][0] = sums[row][1] = start_sum(input_of(work, row, kind), stretch, kind.form);
    }
    UNROLL
    for (int32_t i = 0; i < quads; i++) add_quad(sums, work, stretch * quads + i, kind);
    UNROLL
    for (int32_t row = 0; row < kind.height; row++) {
        products[row][0] += settle_sum(sums[row][0], kind.form);
        products[row][1] += settle_sum(sums[row][1], kind.form);
    }
}

SPECIALIZED void add_group(vec (*chains)[2], const integer_tile *work, int32_t group,
                           tile_kind kind) {
    const int32_t stretches = kind.form.group / stretch_of(kind.form);
    const group_scales *scales = &work->scales[group];
    integer_sums products = {0};
    UNROLL
    for (int32_t i = 0; i < stretches; i++) {
        add_stretch(products, work, group * stretches + i, kind);
    }
    UNROLL
    for (int32_t row = 0; row < kind.height; row++) {
        const staged_slice *input = input_of(work, row, kind);
        UNROLL
        for (int32_t half = 0; half < 2; half++) {
            vec chain = v_fma(__builtin_convertvector((vec_whole)products[row][half], vec),
                              scales->scale[half] * input->step, chains[row][half]);
            if (kind.form.has_min) {
                chain = v_fma(scales->minus_min[half], v_splat(input->sums[group]), chain);
            }
            chains[row][half] = chain;
        }
    }
}

SPECIALIZED void multiply_tile(integer_tile work, tile_kind kind) {
    const kl_quantization form = kind.form;
    vec chains[INTEGER_HEIGHT][2] = {0};
    for (int32_t slice = 0; slice < work.slices; slice++) {
        UNROLL
        for (int32_t group = 0; group < SLICE / form.group; group++) {
            add_group(chains, &work, group, kind);
        }
        work.weights += kind.is_unpacked ? SLICE_QUADS * part_count(form) * 2 : slice_stride(form);
        work.upcoming += work.upcoming_step;
        work.scales += SLICE / form.group;
        work.inputs += staged_slice_bytes(form);
    }
    UNROLL
    for (int32_t row = 0; row < kind.height; row++, work.totals += PANEL) {
        v_store(work.totals, v_load(work.totals) + chains[row][0]);
        v_store(work.totals + LANES, v_load(work.totals + LANES) + chains[row][1]);
    }
}

SPECIALIZED void unpack_run(vec_bits *out, const integer_tile *work, kl_quantization form) {
    for (int32_t slice = 0; slice < work->slices; slice++) {
        const vec_bits *codes = work->weights + slice * slice_stride(form);
        UNROLL
        for (int32_t quad = 0; quad < SLICE_QUADS; quad++) {
            const vec_bits low = read_levels(codes, quad, 0, form);
            const vec_bits high = read_levels(codes, quad, 1, form);
            UNROLL
            for (int32_t part = 0; part < part_count(form); part++) {
                *out++ = part_of_levels(low, part, form);
                *out++ = part_of_levels(high, part, form);
            }
        }
    }
}

/* Takes as many tiles of one kind as the rows allow, and gives the number of rows that are left. */
SPECIALIZED int32_t multiply_tiles(integer_tile *work, int32_t rows, tile_kind kind) {
    for (; rows >= kind.height; rows -= kind.height) {
        if (kind.is_unpacked && work->finishing)
            fetch_results(work->finishing->block, work->finishing->first_output, work->row,
                          kind.height);
        multiply_tile(*work, kind);
        work->inputs += (size_t)kind.height * RUN_SLICES * staged_slice_bytes(kind.form);
        work->totals += kind.height * PANEL;
        work->row += kind.height;
        work->upcoming += RUN_SLICES * work->upcoming_step;
    }
    return rows;
}

SPECIALIZED void multiply_run(integer_tile work, int32_t rows, vec_bits *levels,
                              kl_quantization form) {
    if (rows >= FEWEST_SHARING_ROWS) {
        const vec_bits *codes = work.weights;
        unpack_run(levels, &work, form);
        work.weights = levels;
        rows = multiply_tiles(&work, rows, (tile_kind){form, INTEGER_HEIGHT, true});
        work.weights = codes;
    }
    rows = multiply_tiles(&work, rows, (tile_kind){form, INTEGER_HEIGHT, false});
    multiply_tiles(&work, rows, (tile_kind){form, 1, false});
}

SPECIALIZED void read_scales(group_scales *out, const span_product *span, kl_quantization form) {
    const int32_t groups = form.block / form.group;
    const vec_bits *block = span->weights;
    for (int32_t done = 0; done < span->columns; done += form.block, block += block_vectors(form)) {
        UNROLL
        for (int32_t i = 0; i < groups; i++, out++) {
            UNROLL
            for (int32_t half = 0; half < 2; half++) {
                out->scale[half] = read_scale(block, i, half, form);
                if (form.has_min) out->minus_min[half] = read_minus_min(block, i, half, form);
            }
        }
    }
}

SPECIALIZED void multiply_span(span_product span, kl_quantization form) {
    const kl_matmul_block *block = span.block;
    group_scales scales[KL_MAX_GROUPS];
    read_scales(scales, &span, form);
    for (int32_t done = 0; done < span.columns; done += KL_MATMUL_RUN) {
        const integer_tile work = {
            .weights = span.weights + codes_of_slice(form, done / SLICE),
            .scales = scales + done / form.group,
            .inputs = staged_slices(block->input, block->first_row, span.column + done, form),
            .totals = span.totals,
            .upcoming = span.upcoming + done / KL_MATMUL_RUN * run_bytes(form),
            .upcoming_step = span.upcoming_step,
            .finishing = span.is_last && !done ? &span : NULL,
            .row = block->first_row,
            .slices = KL_MIN(KL_MATMUL_RUN, span.columns - done) / SLICE};
        multiply_run(work, block->row_count, span.levels, form);
    }
}

#define DEFINE(name, ...)                                                                          \
    static void multiply_span_of_##name(const span_product *span) {                                \
        multiply_span(*span, (kl_quantization){__VA_ARGS__});                                      \
    }
KL_QUANTIZED_TYPES(DEFINE)
#undef DEFINE

#define ENTRY(name, ...) [KL_##name] = multiply_span_of_##name,
static void (*const MULTIPLY_SPAN[KL_DTYPE_COUNT])(const span_product *) = {
    KL_QUANTIZED_TYPES(ENTRY)};
#undef ENTRY

/* The weights of a kl_matmul_block, as panels by spans. */
typedef struct span_grid {
    const unsigned char *weights;
    size_t panel_bytes, span_bytes;
    int32_t panels, spans;
    bool is_by_panel;
} span_grid;

typedef struct span_place {
    int32_t panel, span;
} span_place;

/* A few rows read the weights in the order of memory. Many rows keep one span of their inputs in
 * the second-level cache while each panel goes over it. Past the end comes the next block. */
static span_place place_after(const span_grid *grid, span_place place) {
    const bool is_last_span = place.span + 1 == grid->spans;
    if (grid->is_by_panel) {
        return is_last_span ? (span_place){place.panel + 1, 0}
                            : (span_place){place.panel, place.span + 1};
    }
    if (place.panel + 1 < grid->panels) return (span_place){place.panel + 1, place.span};
    return is_last_span ? (span_place){grid->panels, 0} : (span_place){0, place.span + 1};
}

static const unsigned char *weights_at(const span_grid *grid, span_place place) {
    return grid->weights + (size_t)place.panel * grid->panel_bytes +
           (size_t)place.span * grid->span_bytes;
}

static void multiply_quantized(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    const kl_tensor *weight = block->op->weight;
    const int32_t rows = block->row_count;
    const size_t panel_bytes = kl_panel_bytes(weight, PANEL);
    const span_grid grid = {.weights = (const unsigned char *)block->packed +
                                       (size_t)(block->first_output / PANEL) * panel_bytes,
                            .panel_bytes = panel_bytes,
                            .span_bytes = PANEL * kl_dtype_bytes(weight->dtype, SPAN),
                            .panels = KL_CEIL_DIV(block->output_count, PANEL),
                            .spans = KL_CEIL_DIV(weight->columns, SPAN),
                            .is_by_panel = rows < FEWEST_SHARING_ROWS};
    const size_t slices = (size_t)(rows / INTEGER_HEIGHT + rows % INTEGER_HEIGHT) * (SPAN / SLICE);
    span_product work = {.block = block,
                         .levels = (vec_bits *)scratch->widened,
                         .upcoming_step = KL_CEIL_DIV(grid.span_bytes, slices)};
    memset(scratch->totals, 0, (size_t)(grid.panels * rows) * PANEL * sizeof(float));
    for (span_place place = {0}, next; place.panel < grid.panels; place = next) {
        next = place_after(&grid, place);
        const unsigned char *weights = weights_at(&grid, place);
        work.weights = (const vec_bits *)weights;
        work.column = place.span * SPAN;
        work.columns = KL_MIN(SPAN, weight->columns - work.column);
        work.totals = scratch->totals + place.panel * rows * PANEL;
        work.upcoming = grid.is_by_panel ? weights + AHEAD_BYTES : weights_at(&grid, next);
        work.first_output = block->first_output + place.panel * PANEL;
        work.is_last = place.span + 1 == grid.spans;
        MULTIPLY_SPAN[weight->dtype](&work);
        if (work.is_last)
            finish_tile(block, work.totals, work.first_output, block->first_row, rows);
    }
}

#endif
