/* Products with quantized weights, against the weights' exact values. */
#include "ops/quantized.h"
#include "ops/textbook.h"

enum { COLUMNS = 2 * KL_MAX_BLOCK, MOST_BYTES = 2 * COLUMNS };

/* Random blocks whose units are finite. They may be huge, subnormal or negative. */
static kl_tensor random_row(uint8_t *bytes, kl_dtype dtype, uint64_t *seed) {
    const size_t size = kl_dtype_size(dtype);
    for (uint8_t *next = bytes; next < bytes + kl_dtype_bytes(dtype, COLUMNS);) {
        for (size_t i = 0; i < size; i++) next[i] = (uint8_t)test_random(seed);
        kl_block block;
        kl_unpack_block(&block, dtype, next);
        if (isfinite(kl_from_f16(block.scale_unit) + kl_from_f16(block.min_unit))) next += size;
    }
    return (kl_tensor){.dtype = dtype, .rows = 1, .columns = COLUMNS, .data = bytes};
}

static float product(const kl_tensor *row, const float *in, kl_numerics numerics) {
    float staged[COLUMNS + COLUMNS / KL_INPUT_BLOCK], out;
    const kl_op op = {.weight = row};
    kl_reference_matmul_input(staged, &op, in, numerics);
    kl_reference_matmul(&out, &op, staged, 1, 0, 1, numerics);
    return out;
}

static void inputs_round_to_even_within_127(void **state) {
    (void)state;
    float values[2 * KL_INPUT_BLOCK] = {-254, 254, 1, 3, 5, -3, 0.9F, 253}, steps[2];
    values[KL_INPUT_BLOCK] = 0x1p-121F;
    const float levels[2 * KL_INPUT_BLOCK] = {-127, 127, 0, 2, 2, -2, 0, 126};
    kl_quantize_inputs(values, steps, 2 * KL_INPUT_BLOCK);
    assert_same_floats(values, levels, KL_COUNT(levels));
    assert_close(steps[0], 2, 0);
    static const float EXTREMES[] = {FLT_MAX, 0x1p-120F, 0.1F};
    for (size_t i = 0; i < KL_COUNT(EXTREMES); i++) {
        float block[KL_INPUT_BLOCK] = {-EXTREMES[i]};
        kl_quantize_inputs(block, steps, KL_INPUT_BLOCK);
        assert_close(block[0], -127, 0);
    }
}

static void any_part_of_a_row_widens_alike(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (kl_dtype dtype = KL_F32 + 1; dtype < KL_DTYPE_COUNT; dtype++) {
        uint8_t bytes[MOST_BYTES];
        float whole[COLUMNS], part[COLUMNS];
        const kl_tensor row = random_row(bytes, dtype, &seed);
        kl_reference_widen(whole, &row, 0, 0, COLUMNS);
        for (int32_t first = 1; first < COLUMNS; first += 37) {
            const int32_t count = test_random_between(&seed, 1, COLUMNS - first);
            kl_reference_widen(part, &row, 0, first, count);
            assert_same_floats(part, whole + first, (size_t)count);
        }
    }
}

/* The size of a weight's two terms, which may nearly cancel. */
static double magnitude_of(const kl_tensor *row, int32_t column, float weight) {
    const kl_quantization *form = kl_dtype_quantization(row->dtype);
    const size_t offset = (size_t)(column / form->block) * kl_dtype_size(row->dtype);
    kl_block block;
    kl_unpack_block(&block, row->dtype, (const uint8_t *)row->data + offset);
    const uint8_t min_code = block.mins[column % form->block / form->group];
    const double min = (double)kl_from_f16(block.min_unit) * min_code;
    return fabs(weight + min) + fabs(min);
}

/* The inputs are whole numbers that neither profile rounds, in one block at a time so that a small
 * unit does not hide behind a large one. `hopper` rounds the scale and min, and then the weight. */
static void products_are_those_of_the_exact_weights(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (kl_dtype dtype = KL_F32 + 1; dtype < KL_DTYPE_COUNT; dtype++) {
        for (int32_t start = 0; start < COLUMNS; start += KL_INPUT_BLOCK) {
            uint8_t bytes[MOST_BYTES];
            float weights[COLUMNS], in[COLUMNS] = {0};
            const kl_tensor row = random_row(bytes, dtype, &seed);
            kl_reference_widen(weights, &row, 0, 0, COLUMNS);
            double exact = 0, magnitude = 0;
            for (int32_t i = start; i < start + KL_INPUT_BLOCK; i++) {
                in[i] = (float)(i == start ? 127 : test_random_between(&seed, -127, 127)) / 8;
                exact += (double)weights[i] * in[i];
                magnitude += magnitude_of(&row, i, weights[i]) * fabsf(in[i]);
            }
            assert_close(product(&row, in, KL_PORTABLE), exact, 8 * ROUNDING * magnitude);
            assert_close(product(&row, in, KL_HOPPER), exact, 2 * BF16_ROUNDING * magnitude);
        }
    }
}

static void an_input_that_is_not_finite_shows_in_the_product(void **state) {
    (void)state;
    uint64_t seed = 3;
    for (kl_dtype dtype = KL_F32 + 1; dtype < KL_DTYPE_COUNT; dtype++) {
        uint8_t bytes[MOST_BYTES];
        float in[COLUMNS];
        const kl_tensor row = random_row(bytes, dtype, &seed);
        fill(in, COLUMNS, &seed);
        in[test_random_between(&seed, 0, COLUMNS - 1)] = dtype % 2 ? NAN : -INFINITY;
        assert_true(isnan(product(&row, in, KL_PORTABLE)));
        assert_true(!isfinite(product(&row, in, KL_HOPPER)));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(inputs_round_to_even_within_127),
        cmocka_unit_test(any_part_of_a_row_widens_alike),
        cmocka_unit_test(products_are_those_of_the_exact_weights),
        cmocka_unit_test(an_input_that_is_not_finite_shows_in_the_product),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
