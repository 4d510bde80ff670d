/* Exact sums of (level - level_zero) * input, a quad at a time, and the inputs staged for them.
 *
 * A sum runs over a stretch of columns. It starts from an offset that takes out level_zero, adds
 * the products of the plain levels, and is then settled into 32 bits. It goes one of three ways:
 *
 *   by dots    one instruction adds a quad's products, where the CPU has that
 *   by bytes   levels below 128 give two 16-bit sums in each lane, which may wrap on the way
 *   by halves  larger levels would saturate those, so both sides are split into 16-bit parts */
#ifndef KEEL_BACKENDS_CPU_KERNELS_INTEGER_PRODUCTS_H
#define KEEL_BACKENDS_CPU_KERNELS_INTEGER_PRODUCTS_H

#include "backends/cpu/kernels/quantized_panels.h"
#include "backends/cpu/kernels/totals.h"

enum { LARGEST_INPUT = 127, SHORTEST_STRETCH = 16, RUN_SLICES = KL_MATMUL_RUN / SLICE };

/* One slice of one row of inputs. Only the parts that the type uses take up room. */
typedef struct staged_slice {
    float step;
    float sums[SLICE / SHORTEST_STRETCH];       /* step * the sum of each group's levels */
    uint32_t offsets[SLICE / SHORTEST_STRETCH]; /* of each stretch */
    uint32_t quads[2][SLICE_QUADS];             /* [parts] */
} staged_slice;

_Static_assert(sizeof(staged_slice) <= SLICE * sizeof(float), "no larger than staged floats");

SPECIALIZED int32_t largest_level(kl_quantization form) {
    return form.has_table ? UINT8_MAX : (1 << form.code_bits) - 1;
}

SPECIALIZED bool by_bytes(kl_quantization form) {
    return !HAS_DOT && largest_level(form) <= INT8_MAX;
}

SPECIALIZED bool by_halves(kl_quantization form) {
    return !HAS_DOT && !by_bytes(form);
}

/* What is taken from a level so that it fits a dot product's signed bytes. */
SPECIALIZED int32_t level_shift(kl_quantization form) {
    return DOT_IS_SIGNED && largest_level(form) > INT8_MAX ? 128 : 0;
}

SPECIALIZED int32_t part_count(kl_quantization form) {
    return by_halves(form) ? 2 : 1;
}

/* A group, or half of one if the 16-bit sums could not hold a whole one. */
SPECIALIZED int32_t stretch_of(kl_quantization form) {
    const int32_t farthest = KL_MAX(form.level_zero, largest_level(form) - form.level_zero);
    const bool fits = farthest * LARGEST_INPUT * (form.group / 2) <= INT16_MAX;
    return by_bytes(form) && !fits ? form.group / 2 : form.group;
}

SPECIALIZED size_t staged_slice_bytes(kl_quantization form) {
    return offsetof(staged_slice, quads) + (size_t)part_count(form) * SLICE;
}

/* Staged inputs are [runs][rows][RUN_SLICES]. */
SPECIALIZED unsigned char *staged_slices(const kl_staged_rows *staged, int32_t row, int32_t column,
                                         kl_quantization form) {
    const size_t run = (size_t)(column / KL_MATMUL_RUN) * (size_t)staged->count + (size_t)row;
    return (unsigned char *)staged->values +
           (run * RUN_SLICES + (size_t)(column % KL_MATMUL_RUN / SLICE)) * staged_slice_bytes(form);
}

/* ---- Sums ---- */

/* One part of a quad of levels, as add_products takes it. */
SPECIALIZED vec_bits part_of_levels(vec_bits levels, int32_t part, kl_quantization form) {
    if (!by_halves(form)) return level_shift(form) ? levels ^ 0x80808080U : levels;
    return part ? (vec_bits)((vec_halves)levels >> 8) : levels & 0x00ff00ffU;
}

SPECIALIZED vec_bits start_sum(const staged_slice *input, int32_t stretch, kl_quantization form) {
    const bool has_offset = form.level_zero != level_shift(form);
    return (vec_bits){0} + (has_offset ? input->offsets[stretch] : 0U);
}

SPECIALIZED vec_bits add_products(vec_bits sum, vec_bits levels, vec_bits inputs,
                                  kl_quantization form) {
#if HAS_DOT
    (void)form;
    return v_dot(sum, levels, inputs);
#else
    sum = by_halves(form)
              ? sum + v_half_products(levels, inputs)
              : (vec_bits)((vec_halves)sum + (vec_halves)v_byte_products(levels, inputs));
    /* Or the compiler puts off the additions, and spills every product. */
    __asm__("" : "+" VECTOR_REGISTER(sum));
    return sum;
#endif
}

SPECIALIZED vec_bits settle_sum(vec_bits sum, kl_quantization form) {
#if HAS_DOT
    (void)form;
    return sum;
#else
    return by_bytes(form) ? v_half_products(sum, (vec_bits){0} + 0x00010001U) : sum;
#endif
}

/* ---- Staging ---- */

enum { SLICE_VECTORS = SLICE / LANES };

/* kl_quantize_inputs of one slice. Gives the step. */
SPECIALIZED float round_to_levels(vec *values) {
    vec largest = v_splat(0), poison = v_splat(0);
    UNROLL
    for (int32_t i = 0; i < SLICE_VECTORS; i++) {
        largest = v_max((vec)((vec_bits)values[i] & 0x7fffffffU), largest);
        poison = v_fma(values[i], v_splat(0), poison);
    }
    const bool finite = v_lanes_at_least(poison, 0) == (1U << LANES) - 1;
    const kl_input_scale scale = kl_input_scale_for(kl_bits(finite ? v_largest(largest) : NAN));
    UNROLL
    for (int32_t i = 0; i < SLICE_VECTORS; i++) {
        values[i] = finite ? (values[i] * scale.inverse + KL_ROUNDER) - KL_ROUNDER : v_splat(0);
    }
    return scale.step;
}

/* Adds up `columns` levels lane by lane. */
SPECIALIZED vec lane_sums(const vec *levels, int32_t columns) {
    vec sums = v_splat(0);
    for (int32_t i = 0; i < columns / LANES; i++) sums += levels[i];
    return sums;
}

SPECIALIZED uint32_t offset_of_stretch(vec sums, kl_quantization form) {
    static const float FIRST_PAIRS[] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    const int32_t factor = level_shift(form) - form.level_zero;
    const uint32_t total = (uint32_t)(factor * (int32_t)v_sum(sums));
    if (!by_bytes(form)) return total;
    const uint32_t first = (uint32_t)(factor * (int32_t)v_sum(sums * v_load(FIRST_PAIRS)));
    return (total - first) << 16 | (first & 0xffffU);
}

/* By halves, part 0 has the even columns and part 1 the odd ones, as in part_of_levels. */
SPECIALIZED void store_quads(unsigned char *out, const vec *levels, kl_quantization form) {
    int8_t bytes[SLICE];
    UNROLL
    for (int32_t i = 0; i < SLICE_VECTORS; i++) v_store_bytes(bytes + i * LANES, levels[i]);
    if (!by_halves(form)) {
        memcpy(out, bytes, sizeof bytes);
        return;
    }
    int16_t parts[2][SLICE / 2];
    for (int32_t i = 0; i < SLICE / 2; i++) {
        parts[0][i] = (int16_t)bytes[2 * i];
        parts[1][i] = (int16_t)bytes[2 * i + 1];
    }
    memcpy(out, parts, sizeof parts);
}

SPECIALIZED void stage_form(const kl_staged_rows *staged, int32_t row, const kl_op *op,
                            const float *in, kl_quantization form) {
    const int32_t stretch = stretch_of(form), columns = op->weight->columns;
    for (int32_t column = 0; column < columns; column += SLICE) {
        unsigned char *out = staged_slices(staged, row, column, form);
        staged_slice *slice = (staged_slice *)out;
        PREFETCH_NEAR(out, RUN_SLICES * staged_slice_bytes(form)); /* the next row's */
        vec levels[SLICE_VECTORS];
        UNROLL
        for (int32_t i = 0; i < SLICE_VECTORS; i++) {
            levels[i] = v_load(in + column + i * LANES);
            if (op->gain) levels[i] *= v_load(op->gain + column + i * LANES);
        }
        const float step = slice->step = round_to_levels(levels);
        for (int32_t i = 0; form.has_min && i < SLICE / form.group; i++) {
            slice->sums[i] = step * v_sum(lane_sums(levels + i * form.group / LANES, form.group));
        }
        for (int32_t i = 0; form.level_zero != level_shift(form) && i < SLICE / stretch; i++) {
            slice->offsets[i] =
                offset_of_stretch(lane_sums(levels + i * stretch / LANES, stretch), form);
        }
        store_quads(out + offsetof(staged_slice, quads), levels, form);
    }
}

static void stage_levels(const kl_staged_rows *staged, int32_t row, const kl_op *op,
                         const float *in) {
    switch (op->weight->dtype) {
#define CASE(name, ...)                                                                            \
    case KL_##name: stage_form(staged, row, op, in, (kl_quantization){__VA_ARGS__}); break;
        KL_QUANTIZED_TYPES(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
    stage_norm(staged, row, op, in);
}

#endif
