/* Matrix products with quantized weights. As with floats a lane is one output, a few rows unpack
 * the weights in registers, and many rows unpack a run once into the first-level cache. The
 * compiler makes a copy of this for each type's description. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_MATMUL_H
#define KEEL_BACKENDS_CPU_KERNELS_QUANTIZED_MATMUL_H

#include "backends/cpu/kernels/integer_products.h"
#include "backends/cpu/kernels/totals.h"

enum { INTEGER_TILE_HEIGHT = 4, MOST_UNPACKING_ROWS = 2 * INTEGER_TILE_HEIGHT - 1 };

/* One group's factors for each half of a panel. */
typedef struct group_scales {
    vec scale[2], min[2];
} group_scales;

/* Weights to fetch from memory meanwhile. */
typedef struct fetcher {
    const unsigned char *next;
    size_t step; /* the bytes for each slice that a tile multiplies */
} fetcher;

/* All of a block's rows times one span of one panel. */
typedef struct span_product {
    const kl_matmul_block *block;
    const vec_bits *weights;
    int32_t column, columns;
    float *totals;    /* [rows][PANEL] */
    vec_bits *levels; /* room for an unpacked run */
    fetcher fetch;
} span_product;

/* Some rows times one run of one panel. */
typedef struct integer_tile {
    const vec_bits *weights; /* codes, or if unpacked [slices][quads][parts][halves] */
    const group_scales *scales;
    const unsigned char *inputs;
    float *totals;
    int32_t slices;
} integer_tile;

/* What the compiler specializes a tile for. */
typedef struct tile_kind {
    kl_quantization form;
    int32_t height;
    bool is_unpacked;
} tile_kind;

typedef vec_bits integer_sums[INTEGER_TILE_HEIGHT][2];

SPECIALIZED const staged_slice *input_of(const integer_tile *work, int32_t row, tile_kind kind) {
    return (const staged_slice *)(work->inputs +
                                  (size_t)row * RUN_SLICES * staged_slice_bytes(kind.form));
}

SPECIALIZED void add_quad(integer_sums sums, const integer_tile *work, int32_t quad,
                          tile_kind kind) {
    const kl_quantization form = kind.form;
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
    for (int32_t i = 0; i < stretches; i++)
        add_stretch(products, work, group * stretches + i, kind);
    UNROLL
    for (int32_t row = 0; row < kind.height; row++) {
        const staged_slice *input = input_of(work, row, kind);
        UNROLL
        for (int32_t half = 0; half < 2; half++) {
            vec chain = v_fma(__builtin_convertvector((vec_whole)products[row][half], vec),
                              scales->scale[half] * input->step, chains[row][half]);
            if (kind.form.has_min)
                chain = v_fma(-scales->min[half], v_splat(input->sums[group]), chain);
            chains[row][half] = chain;
        }
    }
}

SPECIALIZED void multiply_tile(integer_tile work, fetcher *fetch, tile_kind kind) {
    const kl_quantization form = kind.form;
    vec chains[INTEGER_TILE_HEIGHT][2] = {0};
    for (int32_t slice = 0; slice < work.slices; slice++) {
        for (size_t i = 0; i < fetch->step; i += KL_CACHE_LINE) PREFETCH_FAR(fetch->next, i);
        fetch->next += fetch->step;
        UNROLL
        for (int32_t group = 0; group < SLICE / form.group; group++) {
            add_group(chains, &work, group, kind);
        }
        work.weights += kind.is_unpacked ? SLICE_QUADS * part_count(form) * 2 : slice_stride(form);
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
SPECIALIZED int32_t multiply_tiles(integer_tile *work, int32_t rows, fetcher *fetch,
                                   tile_kind kind) {
    for (; rows >= kind.height; rows -= kind.height) {
        multiply_tile(*work, fetch, kind);
        work->inputs += (size_t)kind.height * RUN_SLICES * staged_slice_bytes(kind.form);
        work->totals += kind.height * PANEL;
    }
    return rows;
}

SPECIALIZED void multiply_run(integer_tile work, int32_t rows, vec_bits *levels, fetcher *fetch,
                              kl_quantization form) {
    if (rows > MOST_UNPACKING_ROWS) {
        const vec_bits *codes = work.weights;
        unpack_run(levels, &work, form);
        work.weights = levels;
        rows = multiply_tiles(&work, rows, fetch, (tile_kind){form, INTEGER_TILE_HEIGHT, true});
        work.weights = codes;
    }
    rows = multiply_tiles(&work, rows, fetch, (tile_kind){form, INTEGER_TILE_HEIGHT, false});
    multiply_tiles(&work, rows, fetch, (tile_kind){form, 1, false});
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
                if (form.has_min) out->min[half] = read_min(block, i, half, form);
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
            .slices = KL_MIN(KL_MATMUL_RUN, span.columns - done) / SLICE};
        multiply_run(work, block->row_count, span.levels, &span.fetch, form);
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

/* A few rows read the weights in the order of memory. Many rows keep one span of their inputs in
 * the second-level cache while each panel goes over it. */
static void multiply_quantized(const kl_matmul_block *block, kl_matmul_scratch *scratch) {
    const kl_tensor *weight = block->op->weight;
    const int32_t rows = block->row_count, panels = KL_CEIL_DIV(block->output_count, PANEL);
    const int32_t spans = KL_CEIL_DIV(weight->columns, SPAN);
    const size_t panel_bytes = kl_panel_bytes(weight, PANEL);
    const size_t span_bytes = PANEL * kl_dtype_bytes(weight->dtype, SPAN);
    const unsigned char *first = block->packed;
    first += (size_t)(block->first_output / PANEL) * panel_bytes;
    const size_t fetches =
        (size_t)(rows / INTEGER_TILE_HEIGHT + rows % INTEGER_TILE_HEIGHT) * (SPAN / SLICE);
    span_product work = {.block = block,
                         .levels = (vec_bits *)scratch->widened,
                         .fetch.step = KL_CEIL_DIV(span_bytes, fetches)};
    memset(scratch->totals, 0, (size_t)(panels * rows) * PANEL * sizeof(float));
    const bool by_panel = rows <= 32;
    for (int32_t i = 0; i < panels * spans; i++) {
        const int32_t panel = by_panel ? i / spans : i % panels;
        const int32_t span = by_panel ? i % spans : i / panels;
        const unsigned char *weights =
            first + (size_t)panel * panel_bytes + (size_t)span * span_bytes;
        work.weights = (const vec_bits *)weights;
        work.column = span * SPAN;
        work.columns = KL_MIN(SPAN, weight->columns - work.column);
        work.totals = scratch->totals + panel * rows * PANEL;
        work.fetch.next = by_panel ? weights + span_bytes
                          : panel + 1 < panels || span + 1 == spans
                              ? weights + panel_bytes
                              : first + (size_t)(span + 1) * span_bytes;
        MULTIPLY_SPAN[weight->dtype](&work);
        if (span + 1 == spans) {
            finish_tile(block, work.totals, block->first_output + panel * PANEL, block->first_row,
                        rows);
        }
    }
}

#endif
