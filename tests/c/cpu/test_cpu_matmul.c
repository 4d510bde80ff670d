/* Packing, staging and matrix products against the reference. */
#include <stdlib.h>

#include "cpu/each_isa.h"

enum { NORMED = 1, BIASED = 2, RESIDUAL = 4, ALL_OPTIONS = 7 };

typedef struct product {
    kl_dtype dtype;
    int32_t rows, outputs, columns;
    unsigned options;
    value_kind kind;
} product;

/* Any bytes are a block, with units from subnormal to NaN. Only EXTREME keeps a few of those that
 * are not finite. */
static void fill_with_blocks(unsigned char *data, uint64_t *seed, const product *shape) {
    const size_t size = kl_dtype_size(shape->dtype);
    const size_t bytes =
        kl_dtype_bytes(shape->dtype, (size_t)shape->outputs * (size_t)shape->columns);
    for (size_t offset = 0; offset < bytes;) {
        for (size_t i = 0; i < size; i++) data[offset + i] = (unsigned char)test_random(seed);
        kl_block block;
        kl_unpack_block(&block, shape->dtype, data + offset);
        if (isfinite(kl_from_f16(block.scale_unit) + kl_from_f16(block.min_unit)) ||
            (shape->kind == EXTREME && test_random(seed) % 4 == 0)) {
            offset += size;
        }
    }
}

static void fill_with_floats(unsigned char *data, uint64_t *seed, const product *shape) {
    const size_t count = (size_t)shape->outputs * (size_t)shape->columns;
    const size_t size = kl_dtype_size(shape->dtype);
    float *values = random_floats(seed, (int32_t)count, shape->kind);
    for (size_t i = 0; i < count; i++) {
        uint16_t half =
            shape->dtype == KL_BF16 ? kl_to_bf16(values[i]) : kl_to_f16_saturating(values[i]);
        if (shape->dtype == KL_F16 && isinf(values[i])) half++;
        memcpy(data + i * size, shape->dtype == KL_F32 ? (void *)&values[i] : &half, size);
    }
    free(values);
}

/* The data starts at an odd address, as a file's may. */
static kl_tensor random_weight(uint64_t *seed, const product *shape) {
    const size_t bytes =
        kl_dtype_bytes(shape->dtype, (size_t)shape->outputs * (size_t)shape->columns);
    unsigned char *data = (unsigned char *)test_allocate(bytes + 1, 1) + 1;
    (kl_dtype_is_quantized(shape->dtype) ? fill_with_blocks : fill_with_floats)(data, seed, shape);
    return (kl_tensor){
        .dtype = shape->dtype, .rows = shape->outputs, .columns = shape->columns, .data = data};
}

static void free_weight(const kl_tensor *weight) {
    free((unsigned char *)weight->data - 1);
}

static void *pack(const kl_cpu_kernels *kernels, const kl_tensor *weight) {
    const int32_t panels = KL_CEIL_DIV(weight->rows, kernels->panel_width);
    void *packed = NULL;
    assert_int_equal(
        posix_memalign(&packed, KL_CACHE_LINE, kl_packed_bytes(weight, kernels->panel_width)), 0);
    for (int32_t panel = 0; panel < panels; panel++) kernels->pack_panel(packed, weight, panel);
    return packed;
}

static void multiply_tuned(const kl_cpu_kernels *kernels, float *out, const kl_op *op,
                           const float *in, int32_t rows, kl_numerics numerics) {
    static kl_matmul_scratch scratch;
    const kl_product_kernels *products = kl_products_for(kernels, op, numerics);
    const int32_t outputs = op->weight->rows, columns = op->weight->columns;
    const size_t staged_count = (size_t)rows * KL_ROUND_UP((size_t)columns, KL_MATMUL_RUN);
    const kl_staged_rows staged = {test_allocate(staged_count, sizeof(float)),
                                   test_allocate((size_t)rows, sizeof(float)), rows};
    memset(staged.values, 0xff, staged_count * sizeof(float));
    for (int32_t row = 0; row < rows; row++)
        products->stage_row(&staged, row, op, in + row * columns);
    void *packed = pack(kernels, op->weight);
    for (int32_t row = 0; row < rows; row += KL_BLOCK_ROWS) {
        for (int32_t output = 0; output < outputs; output += KL_BLOCK_OUTPUTS) {
            kl_matmul_block block = {.op = op,
                                     .packed = packed,
                                     .input = &staged,
                                     .out_stride = (size_t)outputs,
                                     .first_row = row,
                                     .row_count = KL_MIN(KL_BLOCK_ROWS, rows - row),
                                     .first_output = output,
                                     .output_count = KL_MIN(KL_BLOCK_OUTPUTS, outputs - output)};
            block.out = out;
            memset(&scratch, 0xff, sizeof scratch);
            products->matmul(&block, &scratch);
        }
    }
    free(packed);
    free(staged.values);
    free(staged.inverse_rms);
}

static void multiply_by_reference(float *out, const kl_op *op, const float *in, int32_t rows,
                                  kl_numerics numerics) {
    const int32_t outputs = op->weight->rows, columns = op->weight->columns;
    float *staged = test_allocate(2 * (size_t)columns, sizeof *staged);
    for (int32_t row = 0; row < rows; row++) {
        const float factor = kl_reference_matmul_input(staged, op, in + row * columns, numerics);
        kl_reference_matmul(out + row * outputs, op, staged, factor, 0, outputs, numerics);
    }
    free(staged);
}

static void check_in_profile(const kl_cpu_kernels *kernels, uint64_t *seed, product shape,
                             kl_numerics numerics) {
    const int32_t count = shape.rows * shape.outputs;
    const kl_tensor weight = random_weight(seed, &shape);
    float *gain = random_floats(seed, shape.columns, ORDINARY);
    float *bias = random_floats(seed, shape.outputs, shape.kind);
    float *in = random_floats(seed, shape.rows * shape.columns, shape.kind);
    float *actual = random_floats(seed, count, shape.kind);
    float *expected = test_allocate((size_t)count, sizeof *expected);
    memcpy(expected, actual, (size_t)count * sizeof *actual);
    const kl_op op = {.kind = KL_OP_MATMUL,
                      .weight = &weight,
                      .gain = shape.options & NORMED ? gain : NULL,
                      .epsilon = 1e-6F,
                      .bias = shape.options & BIASED ? bias : NULL,
                      .adds_to_output = shape.options & RESIDUAL};
    multiply_tuned(kernels, actual, &op, in, shape.rows, numerics);
    multiply_by_reference(expected, &op, in, shape.rows, numerics);
    assert_same_or_both_nan(actual, expected, count);
    free_weight(&weight);
    free(gain), free(bias), free(in), free(actual), free(expected);
}

static void check_product(const kl_cpu_kernels *kernels, uint64_t *seed, product shape) {
    check_in_profile(kernels, seed, shape, KL_PORTABLE);
}

static void check_each_type(const kl_cpu_kernels *kernels, uint64_t *seed, int32_t rows,
                            int32_t outputs, int32_t columns) {
    for (kl_dtype dtype = 0; dtype <= KL_F32; dtype++) {
        const unsigned options = (unsigned)test_random_between(seed, 0, ALL_OPTIONS);
        check_product(kernels, seed, (product){dtype, rows, outputs, columns, options, ORDINARY});
    }
}

static void every_number_of_rows(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 1;
    for (int32_t rows = 1; rows <= 5 * kernels->tile_height + 1; rows++) {
        const int32_t panels = rows <= kernels->tile_height ? 5 : 1;
        check_each_type(kernels, &seed, rows, panels * kernels->panel_width + 3, KL_MATMUL_RUN + 7);
    }
    for (int32_t rows = KL_BLOCK_ROWS - 1; rows <= KL_BLOCK_ROWS + 1; rows++) {
        check_each_type(kernels, &seed, rows, KL_BLOCK_OUTPUTS + 1, 9);
    }
}

static void every_number_of_outputs(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 2;
    for (int32_t outputs = 1; outputs <= KL_BLOCK_OUTPUTS + 1; outputs++) {
        check_each_type(kernels, &seed, 1, outputs, 19);
        check_each_type(kernels, &seed, 3 * kernels->tile_height + 1, outputs, 5);
    }
}

static void columns_around_each_boundary(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const int32_t BOUNDARIES[] = {2, 4, 8, 16, KL_MATMUL_RUN, 2 * KL_MATMUL_RUN, 512, 1040};
    uint64_t seed = 3;
    for (size_t i = 0; i < KL_COUNT(BOUNDARIES); i++) {
        for (int32_t columns = BOUNDARIES[i] - 1; columns <= BOUNDARIES[i] + 1; columns++) {
            check_each_type(kernels, &seed, 2, 2 * kernels->panel_width, columns);
            check_each_type(kernels, &seed, 3 * kernels->tile_height + 1, 3, columns);
        }
    }
}

static void every_option_on_unusual_values(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 4;
    for (int32_t trial = 0; trial < 6; trial++) {
        const int32_t rows = trial ? 3 : 3 * kernels->tile_height + 1;
        for (kl_dtype dtype = 0; dtype <= KL_F32; dtype++) {
            for (unsigned options = 0; options <= ALL_OPTIONS; options++) {
                const int32_t outputs = kernels->panel_width + 1;
                check_product(kernels, &seed, (product){dtype, rows, outputs, 20, options, TINY});
                check_product(kernels, &seed,
                              (product){dtype, rows, outputs, 130, options, EXTREME});
            }
        }
    }
}

/* ---- Quantized types ---- */

/* Each height of a tile, packed and unpacked, over a span and a bit. */
static void quantized_types_at_every_height(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const int32_t ROWS[] = {1, 2, 4, 9, 17};
    uint64_t seed = 6;
    for (kl_dtype dtype = KL_Q4_0; dtype < KL_DTYPE_COUNT; dtype++) {
        for (size_t i = 0; i < KL_COUNT(ROWS); i++) {
            const int32_t outputs = kernels->panel_width + test_random_between(&seed, -1, 2);
            const unsigned options = (unsigned)test_random_between(&seed, 0, ALL_OPTIONS);
            check_product(kernels, &seed,
                          (product){dtype, ROWS[i], outputs, KL_MAX_BLOCK + kl_dtype_block(dtype),
                                    options, ORDINARY});
        }
    }
}

static void quantized_blocks_of_every_shape(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 7;
    for (int32_t columns = 32; columns <= 2 * KL_MAX_BLOCK; columns += 32) {
        check_product(kernels, &seed,
                      (product){KL_Q5_0, 1, kernels->panel_width + 1, columns, NORMED, ORDINARY});
        check_product(kernels, &seed, (product){KL_Q8_0, 13, 2, columns, 0, ORDINARY});
    }
    check_product(
        kernels, &seed,
        (product){KL_Q4_K, 41, kernels->panel_width + 1, 2 * KL_MAX_BLOCK, ALL_OPTIONS, ORDINARY});
    check_product(
        kernels, &seed,
        (product){KL_Q4_0, KL_BLOCK_ROWS + 1, KL_BLOCK_OUTPUTS + 1, 32, ALL_OPTIONS, ORDINARY});
}

static void quantized_types_on_unusual_values(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 8;
    for (kl_dtype dtype = KL_Q4_0; dtype < KL_DTYPE_COUNT; dtype++) {
        for (unsigned options = 0; options <= ALL_OPTIONS; options++) {
            check_product(kernels, &seed, (product){dtype, 2, 3, KL_MAX_BLOCK, options, TINY});
            check_product(kernels, &seed, (product){dtype, 3, 7, KL_MAX_BLOCK, options, EXTREME});
        }
    }
}

/* Sets every byte that does not belong to a unit, and makes the units ordinary numbers. */
static void fill_block(unsigned char *stored, kl_dtype dtype, unsigned char byte) {
    const size_t size = kl_dtype_size(dtype);
    kl_block before, after;
    memset(stored, 0x3c, size);
    kl_unpack_block(&before, dtype, stored);
    for (size_t i = 0; i < size; i++) {
        stored[i] = byte;
        kl_unpack_block(&after, dtype, stored);
        if (after.scale_unit != before.scale_unit || after.min_unit != before.min_unit)
            stored[i] = 0x3c;
    }
}

/* Rows of one byte repeated hold the lowest and the highest levels, Q8_0's -128 among them. Against
 * inputs that are all 127 or all -127, they would overflow any sum that is too narrow. */
static void the_largest_integer_sums_are_exact(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const unsigned char BYTES[] = {0x00, 0xff, 0x80, 0x7f};
    enum { OUTPUTS = KL_COUNT(BYTES), ROWS = 13, COLUMNS = KL_MAX_BLOCK };
    float in[ROWS * COLUMNS], actual[ROWS * OUTPUTS], expected[ROWS * OUTPUTS];
    for (int32_t i = 0; i < ROWS * COLUMNS; i++) in[i] = i / COLUMNS % 2 ? -1 : 1;
    for (kl_dtype dtype = KL_Q4_0; dtype < KL_DTYPE_COUNT; dtype++) {
        unsigned char data[OUTPUTS * 2 * COLUMNS];
        const size_t size = kl_dtype_size(dtype), row_bytes = kl_dtype_bytes(dtype, COLUMNS);
        for (size_t at = 0; at < OUTPUTS * row_bytes; at += size) {
            fill_block(data + at, dtype, BYTES[at / row_bytes]);
        }
        const kl_tensor weight = {
            .dtype = dtype, .rows = OUTPUTS, .columns = COLUMNS, .data = data};
        const kl_op op = {.kind = KL_OP_MATMUL, .weight = &weight};
        multiply_tuned(kernels, actual, &op, in, ROWS, KL_PORTABLE);
        multiply_by_reference(expected, &op, in, ROWS, KL_PORTABLE);
        assert_same_floats(actual, expected, KL_COUNT(actual));
    }
}

/* ---- The replay of tensor cores ---- */

static void every_type_replays(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 9;
    for (kl_dtype dtype = 0; dtype < KL_DTYPE_COUNT; dtype++) {
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            const int32_t blocks =
                test_random_between(&seed, 1, 2 * KL_MAX_BLOCK / kl_dtype_block(dtype));
            const unsigned options = (unsigned)test_random_between(&seed, 0, ALL_OPTIONS);
            const product shape = {
                dtype, 2, kernels->panel_width + 3, blocks * kl_dtype_block(dtype), options, kind};
            check_in_profile(kernels, &seed, shape, KL_HOPPER);
            check_in_profile(kernels, &seed, shape, KL_AMPERE);
        }
    }
}

/* Products of every size from underflow to overflow, with the fullest mantissas and one sign. */
static void steps_replay_at_every_exponent(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    enum { COLUMNS = 48 };
    uint64_t seed = 10;
    for (int32_t exponent = -170; exponent <= 130; exponent++) {
        float weights[COLUMNS], in[2 * COLUMNS], actual[2], expected[2];
        for (int32_t i = 0; i < COLUMNS; i++) {
            weights[i] = ldexpf(i < 16 ? 0x1.ep-5F : 0x1.fep0F, exponent / 2);
            in[i] = ldexpf(0x1.fep0F, exponent - exponent / 2 - (i < 16));
            in[COLUMNS + i] = in[i] * test_random_uniform(&seed);
        }
        const kl_tensor weight = {.dtype = KL_F32, .rows = 1, .columns = COLUMNS, .data = weights};
        const kl_op op = {.kind = KL_OP_MATMUL, .weight = &weight};
        for (kl_numerics numerics = KL_HOPPER; numerics <= KL_AMPERE; numerics++) {
            multiply_tuned(kernels, actual, &op, in, 2, numerics);
            multiply_by_reference(expected, &op, in, 2, numerics);
            assert_same_or_both_nan(actual, expected, 2);
        }
    }
}

/* ---- Reading back ---- */

static void packed_rows_read_back(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 5;
    for (kl_dtype dtype = 0; dtype < KL_DTYPE_COUNT; dtype++) {
        const int32_t columns = kl_dtype_is_quantized(dtype) ? 2 * kl_dtype_block(dtype) : 21;
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            const product shape = {dtype, 1, kernels->panel_width + 6, columns, 0, kind};
            kl_tensor weight = random_weight(&seed, &shape);
            weight.paired_head_size = kind == TINY ? weight.rows : 0;
            void *packed = pack(kernels, &weight);
            for (int32_t row = 0; row < weight.rows; row++) {
                float actual[2 * KL_MAX_BLOCK], expected[2 * KL_MAX_BLOCK];
                kernels->unpack_row(actual, packed, &weight, row);
                kl_reference_widen(expected, &weight, row, 0, columns);
                assert_same_or_both_nan(actual, expected, columns);
            }
            free(packed);
            free_weight(&weight);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_number_of_rows),
        cmocka_unit_test(every_number_of_outputs),
        cmocka_unit_test(columns_around_each_boundary),
        cmocka_unit_test(every_option_on_unusual_values),
        cmocka_unit_test(quantized_types_at_every_height),
        cmocka_unit_test(quantized_blocks_of_every_shape),
        cmocka_unit_test(quantized_types_on_unusual_values),
        cmocka_unit_test(the_largest_integer_sums_are_exact),
        cmocka_unit_test(every_type_replays),
        cmocka_unit_test(steps_replay_at_every_exponent),
        cmocka_unit_test(packed_rows_read_back),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
