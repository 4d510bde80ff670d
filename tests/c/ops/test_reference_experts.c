/* Routing, and joining the experts' results. */
#include "ops/textbook.h"

static void ties_go_to_the_lower_index(void **state) {
    (void)state;
    const float logits[] = {-1, -0.0F, 2, 0.0F, 2, -1, -0.0F}, order[] = {2, 4, 1, 3, 6, 0};
    float routes[12];
    kl_reference_route(routes, logits, &(kl_expert_shape){.count = 7, .used = 6});
    assert_same_floats(routes, order, 6);
    assert_same_floats(routes + 6, routes + 7, 1);
    assert_same_floats(routes + 8, routes + 9, 2);
}

static void check_routes(const kl_expert_shape *shape, uint64_t *seed) {
    float logits[KL_MAX_EXPERTS], routes[2 * KL_MAX_USED_EXPERTS];
    fill(logits, shape->count, seed);
    kl_reference_route(routes, logits, shape);
    double total = 0;
    for (int32_t i = 0; i < (shape->normalizes ? shape->used : shape->count); i++) {
        total += exp((double)logits[shape->normalizes ? (int32_t)routes[i] : i]);
    }
    for (int32_t slot = 0; slot < shape->used; slot++) {
        const float logit = logits[(int32_t)routes[slot]];
        int32_t better = 0;
        for (int32_t i = 0; i < shape->count; i++) better += logits[i] > logit;
        assert_int_equal(better, slot);
        const double weight = exp((double)logit) / total;
        assert_close(routes[shape->used + slot], weight, 64 * ROUNDING * weight);
    }
}

static void weights_are_the_softmax_of_all_experts_or_of_the_chosen(void **state) {
    (void)state;
    static const int32_t SIZES[][2] = {
        {1, 1}, {5, 5}, {33, 2}, {128, 8}, {KL_MAX_EXPERTS, KL_MAX_USED_EXPERTS}};
    uint64_t seed = 1;
    for (size_t i = 0; i < KL_COUNT(SIZES); i++) {
        check_routes(&(kl_expert_shape){SIZES[i][0], SIZES[i][1], false, false}, &seed);
        check_routes(&(kl_expert_shape){SIZES[i][0], SIZES[i][1], true, false}, &seed);
    }
}

/* Even one that would not be chosen: nothing may hide a NaN, or index by it. */
static void a_logit_that_is_not_finite_spoils_the_weights_but_not_the_indices(void **state) {
    (void)state;
    static const float BAD[] = {NAN, INFINITY, -INFINITY}, FIRST[] = {0, 1};
    for (size_t i = 0; i < KL_COUNT(BAD); i++) {
        const float logits[] = {1, 2, 3, BAD[i]};
        float routes[4];
        kl_reference_route(routes, logits, &(kl_expert_shape){.count = 4, .used = 2});
        assert_same_floats(routes, FIRST, 2);
        assert_true(isnan(routes[2]) && isnan(routes[3]));
    }
}

/* In the first column, the reverse order would keep the 1, and starting from `out` lose the 3. */
static void results_are_summed_best_first_and_then_added(void **state) {
    (void)state;
    const float results[] = {2, 8, 0x1p30F, 16, -0x1p31F, 32}, shared[] = {0, 10};
    const float routes[] = {6, 0, 3, 0.5F, 0.25F, 0.125F};
    kl_expert_shape shape = {.count = 7, .used = 3};
    float out[] = {3, 100};
    kl_reference_combine(out, results, routes, NULL, NAN, 2, &shape);
    assert_same_floats(out, ((float[]){3, 112}), 2);
    shape.has_shared = true;
    kl_reference_combine(out, results, routes, shared, 1, 2, &shape);
    assert_close(out[1], 124 + 10 * sigmoid(1), 256 * ROUNDING);
}

static void a_router_has_portables_bits_in_hopper(void **state) {
    (void)state;
    enum { COLUMNS = 300 };
    float weights[COLUMNS], in[COLUMNS], staged[COLUMNS], out[KL_NUMERICS_COUNT];
    uint64_t seed = 2;
    fill(weights, COLUMNS, &seed), fill(in, COLUMNS, &seed);
    const kl_tensor weight = {.dtype = KL_F32, .rows = 1, .columns = COLUMNS, .data = weights};
    for (int32_t in_f32 = 0; in_f32 < 2; in_f32++) {
        const kl_op op = {.weight = &weight, .gain = in, .in_f32 = in_f32};
        for (kl_numerics numerics = 0; numerics < KL_NUMERICS_COUNT; numerics++) {
            const float factor = kl_reference_matmul_input(staged, &op, in, numerics);
            kl_reference_matmul(&out[numerics], &op, staged, factor, 0, 1, numerics);
        }
        assert_int_equal(out[KL_HOPPER] == out[KL_PORTABLE], in_f32);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ties_go_to_the_lower_index),
        cmocka_unit_test(weights_are_the_softmax_of_all_experts_or_of_the_chosen),
        cmocka_unit_test(a_logit_that_is_not_finite_spoils_the_weights_but_not_the_indices),
        cmocka_unit_test(results_are_summed_best_first_and_then_added),
        cmocka_unit_test(a_router_has_portables_bits_in_hopper),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
