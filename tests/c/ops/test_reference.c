/* The reference's ops against their textbook forms in double precision. Each bound is the rounding
 * that the profile allows, times the sum of the magnitudes that are added. */
#include "ops/textbook.h"

enum { MOST_COLUMNS = 1100, OUTPUTS = 5, MOST_KEYS = 400, MOST_HEAD = 64, PAGE_SIZE = 7 };

static double inverse_rms(const float *values, int32_t count, double epsilon) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    return 1 / sqrt(squares / count + epsilon);
}

/* The value that a profile multiplies in place of `value`. */
static double operand(float value, kl_numerics numerics) {
    return numerics != KL_PORTABLE ? kl_from_bf16(kl_to_bf16(value)) : value;
}

/* The error of a chain of `count` products. A step of `hopper` truncates 17 terms to half a
 * rounding each and one of `ampere` 9 to a whole one, and both truncate the sum to two. */
static double chain_error(int32_t count, kl_numerics numerics) {
    const int32_t long_steps = KL_CEIL_DIV(count, 16), short_steps = KL_CEIL_DIV(count, 8);
    if (numerics == KL_HOPPER) return long_steps * 10.5 * ROUNDING;
    if (numerics == KL_AMPERE) return short_steps * 11.0 * ROUNDING;
    const int32_t additions = KL_MIN(count, KL_MATMUL_RUN) + KL_CEIL_DIV(count, KL_MATMUL_RUN);
    return additions * ROUNDING;
}

/* ---- Matmul ---- */

/* Stores random weights in `bytes` and their values in `values`. */
static void random_weights(void *bytes, float *values, int32_t count, kl_dtype dtype,
                           uint64_t *seed) {
    fill(values, count, seed);
    if (dtype == KL_F32) memcpy(bytes, values, (size_t)count * sizeof *values);
    for (int32_t i = 0; dtype != KL_F32 && i < count; i++) {
        const uint16_t half =
            dtype == KL_BF16 ? kl_to_bf16(values[i]) : kl_to_f16_saturating(values[i]);
        memcpy((char *)bytes + (size_t)i * sizeof half, &half, sizeof half);
        values[i] = dtype == KL_BF16 ? kl_from_bf16(half) : kl_from_f16(half);
    }
}

static void check_matmul(kl_dtype dtype, int32_t columns, bool with_extras, kl_numerics numerics,
                         uint64_t *seed) {
    static float stored[OUTPUTS * MOST_COLUMNS], weights[OUTPUTS * MOST_COLUMNS];
    float in[MOST_COLUMNS], gain[MOST_COLUMNS], staged[MOST_COLUMNS];
    float bias[OUTPUTS], before[OUTPUTS], out[OUTPUTS];
    random_weights(stored, weights, OUTPUTS * columns, dtype, seed);
    fill(in, columns, seed), fill(gain, columns, seed);
    fill(bias, OUTPUTS, seed), fill(before, OUTPUTS, seed);
    memcpy(out, before, sizeof out);
    const kl_tensor weight = {.dtype = dtype, .rows = OUTPUTS, .columns = columns, .data = stored};
    const kl_op op = {.weight = &weight,
                      .gain = with_extras ? gain : NULL,
                      .epsilon = 0.25F,
                      .bias = with_extras ? bias : NULL,
                      .adds_to_output = with_extras};
    const float factor = kl_reference_matmul_input(staged, &op, in, numerics);
    kl_reference_matmul(out, &op, staged, factor, 0, OUTPUTS, numerics);
    const double norm = with_extras ? inverse_rms(in, columns, op.epsilon) : 1;
    for (int32_t row = 0; row < OUTPUTS; row++) {
        double exact = with_extras ? (double)before[row] + bias[row] : 0;
        double magnitude = with_extras ? fabsf(before[row]) + fabsf(bias[row]) : 0;
        for (int32_t i = 0; i < columns; i++) {
            const double term = operand(weights[row * columns + i], numerics) *
                                operand(with_extras ? in[i] * gain[i] : in[i], numerics) * norm;
            exact += term;
            magnitude += fabs(term);
        }
        assert_close(out[row], exact, (chain_error(columns, numerics) + 16 * ROUNDING) * magnitude);
    }
}

static void matmul_with_norm_bias_and_residual(void **state) {
    (void)state;
    static const int32_t COLUMNS[] = {1, 15, 16, 17, 127, 128, 129, 513, MOST_COLUMNS};
    uint64_t seed = 1;
    for (kl_numerics numerics = 0; numerics < KL_NUMERICS_COUNT; numerics++) {
        for (kl_dtype dtype = 0; dtype <= KL_F32; dtype++) {
            for (size_t i = 0; i < KL_COUNT(COLUMNS); i++) {
                check_matmul(dtype, COLUMNS[i], false, numerics, &seed);
                check_matmul(dtype, COLUMNS[i], true, numerics, &seed);
            }
        }
    }
}

/* ---- Heads ---- */

static void head_norm_is_rms_norm(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int32_t size = 2; size <= KL_MAX_HEAD_SIZE; size += 2) {
        float in[KL_MAX_HEAD_SIZE], out[KL_MAX_HEAD_SIZE], gain[KL_MAX_HEAD_SIZE];
        fill(in, size, &seed), fill(gain, size, &seed);
        memcpy(out, in, (size_t)size * sizeof *in);
        kl_reference_head_norm(out, &(kl_op){.gain = gain, .epsilon = 0.25F}, size);
        const double norm = inverse_rms(in, size, 0.25);
        for (int32_t i = 0; i < size; i++) {
            const double exact = in[i] * norm * gain[i];
            assert_close(out[i], exact, 12 * ROUNDING * fabs(exact));
        }
    }
}

/* The angle is a float, as it is in transformers. */
static void rotation_turns_each_pair(void **state) {
    (void)state;
    enum { PAIRS = 12, SIZE = 2 * PAIRS + 4 };
    uint64_t seed = 3;
    kl_rotary rotary = {.width = 2 * PAIRS, .amplitude = 1.25F};
    for (int32_t i = 0; i < PAIRS; i++) rotary.frequencies[i] = powf(1e4F, -(float)i / PAIRS);
    for (int32_t position = 0; position < KL_MAX_POSITIONS; position = position * 2 + 1) {
        float in[SIZE], out[SIZE];
        fill(in, SIZE, &seed);
        memcpy(out, in, sizeof in);
        kl_reference_rotate(out, &rotary, position);
        for (int32_t i = 0; i < PAIRS; i++) {
            const double angle = (float)position * rotary.frequencies[i];
            const double a = in[i] * 1.25, b = in[i + PAIRS] * 1.25;
            const double bound = (fabs(a) + fabs(b)) * (2e-7 + 3 * ROUNDING);
            assert_close(out[i], a * cos(angle) - b * sin(angle), bound);
            assert_close(out[i + PAIRS], b * cos(angle) + a * sin(angle), bound);
        }
        assert_same_floats(out + 2 * PAIRS, in + 2 * PAIRS, SIZE - 2 * PAIRS);
    }
}

/* ---- Attention ---- */

typedef struct history {
    int32_t length, size;
    double keys[MOST_KEYS][MOST_HEAD], values[MOST_KEYS][MOST_HEAD];
    int32_t pages[KL_CEIL_DIV(MOST_KEYS, PAGE_SIZE)];
    uint16_t cached[KL_CEIL_DIV(MOST_KEYS, PAGE_SIZE)][2][PAGE_SIZE * MOST_HEAD];
} history;

static double cache_random(uint16_t *slot, kl_numerics numerics, uint64_t *seed) {
    *slot = kl_reference_to_cache(test_random_uniform(seed), numerics);
    return numerics != KL_PORTABLE ? kl_from_bf16(*slot) : kl_from_f16(*slot);
}

/* The pages are in reverse order, and hold NaN where nothing is written. */
static kl_head_cache write_history(history *past, kl_numerics numerics, uint64_t *seed) {
    const int32_t page_count = KL_COUNT(past->pages);
    memset(past->cached, 0xff, sizeof past->cached);
    for (int32_t i = 0; i < page_count; i++) past->pages[i] = page_count - 1 - i;
    for (int32_t j = 0; j < past->length; j++) {
        const int32_t page = past->pages[j / PAGE_SIZE], first = j % PAGE_SIZE * past->size;
        for (int32_t d = 0; d < past->size; d++) {
            past->keys[j][d] = cache_random(&past->cached[page][0][first + d], numerics, seed);
            past->values[j][d] = cache_random(&past->cached[page][1][first + d], numerics, seed);
        }
    }
    const uint16_t *data = (const uint16_t *)past->cached;
    return (kl_head_cache){data, data + KL_COUNT(past->cached[0][0]), past->pages, PAGE_SIZE,
                           2 * KL_COUNT(past->cached[0][0])};
}

/* Gives the largest sum of magnitudes behind a score. */
static double softmax(double *weights, const float *query, const history *past,
                      kl_numerics numerics) {
    double top = -INFINITY, total = 0, largest = 0;
    for (int32_t j = 0; j < past->length; j++) {
        double magnitude = weights[j] = 0;
        for (int32_t d = 0; d < past->size; d++) {
            const double term = operand(query[d], numerics) * past->keys[j][d] / sqrt(past->size);
            weights[j] += term;
            magnitude += fabs(term);
        }
        top = fmax(top, weights[j]);
        largest = fmax(largest, magnitude);
    }
    for (int32_t j = 0; j < past->length; j++) total += weights[j] = exp(weights[j] - top);
    for (int32_t j = 0; j < past->length; j++) weights[j] /= total;
    return largest;
}

static void check_attention(int32_t length, int32_t size, float sharpness, kl_numerics numerics,
                            uint64_t *seed) {
    static history past;
    past.length = length, past.size = size;
    const kl_head_cache cache = write_history(&past, numerics, seed);
    float query[MOST_HEAD], out[MOST_HEAD];
    for (int32_t d = 0; d < size; d++) query[d] = test_random_uniform(seed) * sharpness;
    const kl_attention_shape shape = {.head_size = size, .score_scale = kl_score_scale(size)};
    kl_reference_attend(out, query, &cache, length, &shape, numerics);
    double weights[MOST_KEYS];
    const double score_magnitude = softmax(weights, query, &past, numerics);
    const double weight_error = score_magnitude * (chain_error(size, numerics) + 4 * ROUNDING) +
                                (numerics != KL_PORTABLE ? BF16_ROUNDING + 1.1e-4 : 4 * ROUNDING);
    for (int32_t d = 0; d < size; d++) {
        double exact = 0, magnitude = 0;
        for (int32_t j = 0; j < length; j++) {
            exact += weights[j] * past.values[j][d];
            magnitude += weights[j] * fabs(past.values[j][d]);
        }
        /* Once in the sum of values and once in the sum of weights. */
        assert_close(out[d], exact,
                     2 * (weight_error + chain_error(length, numerics) + ROUNDING) * magnitude);
    }
}

static void attention_is_a_softmax_average(void **state) {
    (void)state;
    static const int32_t LENGTHS[] = {1, 2, 17, 127, 128, 129, 256, 257, MOST_KEYS};
    uint64_t seed = 4;
    for (kl_numerics numerics = 0; numerics < KL_NUMERICS_COUNT; numerics++) {
        for (size_t i = 0; i < KL_COUNT(LENGTHS); i++) {
            check_attention(LENGTHS[i], 6, 1, numerics, &seed);
            check_attention(LENGTHS[i], MOST_HEAD, 3, numerics, &seed);
            check_attention(LENGTHS[i], 18, 60, numerics, &seed);
        }
    }
}

static void attention_keeps_a_nan_key_or_value_visible(void **state) {
    (void)state;
    static history past = {.length = 200, .size = 2};
    const kl_attention_shape shape = {.head_size = 2, .score_scale = kl_score_scale(2)};
    uint64_t seed = 5;
    for (kl_numerics numerics = 0; numerics < KL_NUMERICS_COUNT; numerics++) {
        for (int32_t part = 0; part < 2; part++) {
            const kl_head_cache cache = write_history(&past, numerics, &seed);
            past.cached[past.pages[0]][part][0] = kl_reference_to_cache(NAN, numerics);
            float out[2];
            kl_reference_attend(out, (float[]){500, -500}, &cache, past.length, &shape, numerics);
            assert_true(isnan(out[0]));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmul_with_norm_bias_and_residual),
        cmocka_unit_test(head_norm_is_rms_norm),
        cmocka_unit_test(rotation_turns_each_pair),
        cmocka_unit_test(attention_is_a_softmax_average),
        cmocka_unit_test(attention_keeps_a_nan_key_or_value_visible),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
