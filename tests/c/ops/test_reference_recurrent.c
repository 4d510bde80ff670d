/* The ops of gated attention and of Gated DeltaNet. */
#include "ops/textbook.h"

enum { KEY_HEADS = 2, VALUE_HEADS = 6, KEY_SIZE = 19, VALUE_SIZE = 5, TOKENS = 100 };
enum { KEY_WIDTH = KEY_HEADS * KEY_SIZE, CHANNELS = 2 * KEY_WIDTH + VALUE_HEADS * VALUE_SIZE };

static kl_recurrent_shape shape_with(int32_t taps, bool tiled_heads) {
    return (kl_recurrent_shape){1,          KEY_HEADS, VALUE_HEADS, KEY_SIZE,
                                VALUE_SIZE, taps,      tiled_heads, 1 / sqrtf(KEY_SIZE)};
}

static void each_head_splits_into_a_query_and_a_gate(void **state) {
    (void)state;
    const float in[] = {1, 2, -1, -2, 3, 4, -3, -4};
    float queries[4], gates[4], out[4];
    kl_reference_split_gate(queries, gates, in, &(kl_attention_shape){.heads = 2, .head_size = 2});
    kl_reference_gate(out, queries, gates, 4);
    for (int32_t i = 0; i < 4; i++) {
        assert_close(queries[i], i + 1, 0);
        assert_close(gates[i], -(i + 1), 0);
        assert_close(out[i], (i + 1) * sigmoid(-(i + 1)), 8 * ROUNDING * out[i]);
    }
}

/* An exponent's own rounding is multiplied by its size. */
static void softplus_and_the_decay(void **state) {
    (void)state;
    for (int32_t i = -8000; i <= 8000; i++) {
        const float x = (float)i / 100;
        const double softplus = log1p(exp((double)x)), exponent = fmax(-0.7F * softplus, -44);
        assert_close(kl_softplus(x), softplus, (8 + 2 * fabsf(x)) * ROUNDING * softplus);
        assert_close(kl_decay(x, -0.7F), exp(exponent),
                     (4 - 12 * exponent) * ROUNDING * exp(exponent));
    }
    assert_close(kl_decay(-INFINITY, -1), 1, 0);
    assert_close(kl_decay(3, 5), 1, 0);
    assert_true(isnormal(kl_decay(INFINITY, -1) * 0x1p-60F));
    assert_true(isnan(kl_decay(NAN, -1)) && isnan(kl_decay(1, NAN)));
}

static void the_convolution_looks_back_from_zeros(void **state) {
    (void)state;
    static float in[2 * KL_MAX_TAPS][CHANNELS], taps[KL_MAX_TAPS][CHANNELS];
    uint64_t seed = 1;
    for (size_t t = 0; t < KL_COUNT(in); t++) fill(in[t], CHANNELS, &seed);
    for (size_t tap = 0; tap < KL_MAX_TAPS; tap++) fill(taps[tap], CHANNELS, &seed);
    for (int32_t count = 1; count <= KL_MAX_TAPS; count++) {
        const kl_recurrent_shape shape = shape_with(count, false);
        float history[KL_MAX_TAPS * CHANNELS] = {0}, out[CHANNELS];
        for (int32_t t = 0; t < (int32_t)KL_COUNT(in); t++) {
            kl_reference_convolve(out, history, in[t], &(kl_op){.taps = (float *)taps}, &shape);
            for (int32_t c = 0; c < CHANNELS; c++) {
                double sum = 0, magnitude = 0;
                for (int32_t back = 0; back < count && back <= t; back++) {
                    const double term = (double)taps[count - 1 - back][c] * in[t - back][c];
                    sum += term;
                    magnitude += fabs(term);
                }
                assert_close(out[c], sum * sigmoid(sum), (count + 8) * ROUNDING * magnitude);
            }
        }
    }
}

static void to_length(double *out, const float *in, double length) {
    double squares = 1e-6;
    for (int32_t i = 0; i < KEY_SIZE; i++) squares += (double)in[i] * in[i];
    for (int32_t i = 0; i < KEY_SIZE; i++) out[i] = in[i] / sqrt(squares) * length;
}

/* Decays one column, writes what it lacks of `value`, and reads it, as transformers does. */
static double textbook_step(double *column, const float *query, double value, double decay,
                            double beta) {
    double q[KEY_SIZE], k[KEY_SIZE], remembered = 0, result = 0;
    to_length(q, query, 1 / sqrt(KEY_SIZE));
    to_length(k, query + KEY_WIDTH, 1);
    for (int32_t i = 0; i < KEY_SIZE; i++) {
        column[i] *= decay;
        remembered += column[i] * k[i];
    }
    for (int32_t i = 0; i < KEY_SIZE; i++) {
        column[i] += k[i] * (value - remembered) * beta;
        result += column[i] * q[i];
    }
    return result;
}

/* A step never stretches the state, which is of about size 1, so errors at most add up. */
static void check_head(int32_t head, int32_t key_head, bool tiled_heads, uint64_t *seed) {
    static const float RATES[VALUE_HEADS] = {-1e-4F, -0.01F, -0.1F, -1, -16, -200};
    const kl_recurrent_shape shape = shape_with(4, tiled_heads);
    float bias[VALUE_HEADS], mixed[CHANNELS], out[VALUE_SIZE], state[KEY_SIZE * VALUE_SIZE] = {0};
    double exact[VALUE_SIZE][KEY_SIZE] = {{0}};
    fill(bias, VALUE_HEADS, seed);
    const kl_op op = {.bias = bias, .decay_rates = RATES};
    for (int32_t t = 0; t < TOKENS; t++) {
        const float a = test_random_uniform(seed), b = test_random_uniform(seed);
        const double decay = exp(RATES[head] * log1p(exp((double)a + bias[head])));
        fill(mixed, CHANNELS, seed);
        kl_reference_delta_rule(out, state, mixed, a, b, head, &op, &shape);
        for (int32_t j = 0; j < VALUE_SIZE; j++) {
            const float value = mixed[2 * KEY_WIDTH + head * VALUE_SIZE + j];
            assert_close(
                out[j],
                textbook_step(exact[j], mixed + key_head * KEY_SIZE, value, decay, sigmoid(b)),
                16 * (t + 1) * ROUNDING);
        }
    }
}

static void the_delta_rule_with_either_order_of_heads(void **state) {
    (void)state;
    static const int32_t GROUPED[] = {0, 0, 0, 1, 1, 1}, TILED[] = {0, 1, 0, 1, 0, 1};
    uint64_t seed = 2;
    for (int32_t head = 0; head < VALUE_HEADS; head++) {
        check_head(head, GROUPED[head], false, &seed);
        check_head(head, TILED[head], true, &seed);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_head_splits_into_a_query_and_a_gate),
        cmocka_unit_test(softplus_and_the_decay),
        cmocka_unit_test(the_convolution_looks_back_from_zeros),
        cmocka_unit_test(the_delta_rule_with_either_order_of_heads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
