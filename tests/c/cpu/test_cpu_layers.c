/* The kernels of gated attention, Gated DeltaNet and experts, against the reference. */
#include <stdlib.h>

#include "cpu/each_isa.h"

static void gates_of_every_head_size(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 1;
    for (int32_t size = 2; size <= KL_MAX_HEAD_SIZE; size += 2) {
        const kl_attention_shape shape = {.heads = 3, .head_size = size};
        const int32_t width = shape.heads * size;
        float *in = random_floats(&seed, 2 * width, (value_kind)(size % VALUE_KIND_COUNT));
        float *actual = random_floats(&seed, 2 * width, ORDINARY), expected[6 * KL_MAX_HEAD_SIZE];
        kernels->split_gate(actual, actual + width, in, &shape);
        kl_reference_split_gate(expected, expected + width, in, &shape);
        assert_same_or_both_nan(actual, expected, 2 * width);
        kernels->apply_gate(actual, in, in + width, width);
        kl_reference_gate(expected, in, in + width, width);
        assert_same_or_both_nan(actual, expected, 2 * width);
        free(in), free(actual);
    }
}

static void convolutions_of_every_length(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 2;
    for (int32_t channels = 3; channels <= 100; channels++) {
        const kl_recurrent_shape shape = {1,     1, 1, 1, channels - 2, 1 + channels % KL_MAX_TAPS,
                                          false, 1};
        const value_kind kind = (value_kind)(channels % VALUE_KIND_COUNT);
        float *taps = random_floats(&seed, shape.taps * channels, ORDINARY);
        float *in = random_floats(&seed, shape.taps * channels, kind);
        float *actual = random_floats(&seed, channels, ORDINARY), expected[100];
        const float *window[KL_MAX_TAPS] = {0};
        for (int32_t tap = 0; tap < shape.taps; tap++) window[tap] = in + tap * channels;
        kernels->convolve(actual, window, taps, &shape, channels);
        kl_reference_convolve(expected, in, window[shape.taps - 1], &(kl_op){.taps = taps}, &shape);
        assert_same_or_both_nan(actual, expected, channels);
        free(taps), free(in), free(actual);
    }
}

/* Several blocks of rows from a state of zeros, which reads the same in any layout. */
static void check_delta_rule(const kl_cpu_kernels *kernels, const kl_recurrent_shape *shape,
                             value_kind kind, uint64_t *seed) {
    static const int32_t BLOCKS[] = {1, KL_DELTA_ROWS, 2};
    static const float BIASES[] = {0.5F, -3, 1, 2}, RATES[] = {-300, -0.01F, -1, -0.2F};
    static kl_delta_scratch scratch;
    const kl_op op = {.bias = BIASES, .decay_rates = RATES};
    const int32_t head = test_random_between(seed, 0, 3), size = shape->value_size;
    const int32_t channels = kl_recurrent_channels(shape);
    const size_t cells = (size_t)shape->key_size * (size_t)size;
    float *ours = test_allocate(cells, sizeof *ours), *theirs = test_allocate(cells, sizeof *ours);
    for (size_t i = 0; i < KL_COUNT(BLOCKS); i++) {
        const int32_t rows = BLOCKS[i];
        float *mixed = random_floats(seed, rows * channels, kind);
        float *a = random_floats(seed, rows * 4, kind), *b = random_floats(seed, rows * 4, kind);
        float *out = random_floats(seed, rows * 4 * size, ORDINARY), expected[KL_MAX_HEAD_SIZE];
        const kl_delta_block block = {.op = &op,
                                      .shape = shape,
                                      .head = head,
                                      .column_count = size,
                                      .row_count = rows,
                                      .mixed = mixed,
                                      .steps = a,
                                      .strengths = b,
                                      .out = out,
                                      .mixed_stride = (size_t)channels,
                                      .head_stride = 4,
                                      .out_stride = 4 * (size_t)size,
                                      .state_from = ours,
                                      .state_to = ours};
        kernels->delta_rule(&block, &scratch);
        for (int32_t row = 0; row < rows; row++) {
            const int32_t at = row * 4 + head;
            kl_reference_delta_rule(expected, theirs, mixed + row * channels, a[at], b[at], head,
                                    &op, shape);
            assert_same_or_both_nan(out + at * size, expected, size);
        }
        free(mixed), free(a), free(b), free(out);
    }
    free(ours), free(theirs);
}

static void the_delta_rule_at_many_sizes(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    static const int32_t SIZES[][2] = {{1, 1},   {7, 17},   {8, 16},  {9, 32},
                                       {24, 35}, {128, 48}, {256, 3}, {16, 256}};
    uint64_t seed = 3;
    for (size_t i = 0; i < KL_COUNT(SIZES); i++) {
        const kl_recurrent_shape shape = {1, 2, 4, SIZES[i][0], SIZES[i][1], 4, i % 2, 0.3F};
        for (value_kind kind = 0; kind < VALUE_KIND_COUNT; kind++) {
            check_delta_rule(kernels, &shape, kind, &seed);
        }
    }
}

static void routes_among_any_number_of_experts(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 4;
    for (int32_t count = 1; count <= KL_MAX_EXPERTS; count += count < 70 ? 1 : 53) {
        for (int32_t variant = 0; variant < 4 * VALUE_KIND_COUNT; variant++) {
            const int32_t used = test_random_between(&seed, 1, KL_MIN(count, KL_MAX_USED_EXPERTS));
            const kl_expert_shape shape = {count, used, variant & 1, false};
            float *logits = random_floats(&seed, count, (value_kind)(variant / 4));
            /* Rounding makes ties, and zeros of both signs. */
            for (int32_t i = 0; variant & 2 && i < count; i++) logits[i] = roundf(logits[i]);
            float actual[2 * KL_MAX_USED_EXPERTS], expected[2 * KL_MAX_USED_EXPERTS];
            kernels->route(actual, logits, &shape);
            kl_reference_route(expected, logits, &shape);
            assert_same_or_both_nan(actual, expected, 2 * used);
            free(logits);
        }
    }
}

static void combining_at_every_width(void **state) {
    const kl_cpu_kernels *kernels = isa_of(state)->kernels;
    uint64_t seed = 5;
    for (int32_t width = 1; width <= 100; width++) {
        const kl_expert_shape shape = {9, 1 + width % 5, false, width % 2};
        const value_kind kind = (value_kind)(width % VALUE_KIND_COUNT);
        float *results = random_floats(&seed, shape.used * width, kind);
        float *routes = random_floats(&seed, 2 * shape.used, ORDINARY);
        float *shared = random_floats(&seed, width, kind), expected[100];
        float *actual = random_floats(&seed, width, kind);
        memcpy(expected, actual, (size_t)width * sizeof *actual);
        kernels->combine(actual, results, routes, shared, routes[0], width, &shape);
        kl_reference_combine(expected, results, routes, shared, routes[0], width, &shape);
        assert_same_or_both_nan(actual, expected, width);
        free(results), free(routes), free(shared), free(actual);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gates_of_every_head_size),
        cmocka_unit_test(convolutions_of_every_length),
        cmocka_unit_test(the_delta_rule_at_many_sizes),
        cmocka_unit_test(routes_among_any_number_of_experts),
        cmocka_unit_test(combining_at_every_width),
    };
    return run_on_each_isa(tests, KL_COUNT(tests));
}
