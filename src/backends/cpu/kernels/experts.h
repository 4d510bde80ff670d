/* Choosing experts, and joining their results. */
#ifndef KEEL_BACKENDS_CPU_KERNELS_EXPERTS_H
#define KEEL_BACKENDS_CPU_KERNELS_EXPERTS_H

#include "backends/cpu/kernels/rows.h"

/* Copies the logits, filling up the last vector with -infinity. False if one is not finite. */
static bool copy_finite(float *copy, const float *logits, int32_t count) {
    vec zeros = v_splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        const vec some = v_load_up_to(logits + i, count - i);
        zeros += some * 0.0F;
        v_store(copy + i, v_first(some, count - i, -INFINITY));
    }
    return v_sum(zeros) == 0;
}

/* Gives the first of the largest, and strikes it out. */
static int32_t take_best(float *logits, int32_t count) {
    vec tops = v_load(logits);
    for (int32_t i = LANES; i < count; i += LANES) tops = v_max(tops, v_load(logits + i));
    const float top = v_largest(tops);
    int32_t best = 0;
    while (!v_lanes_at_least(v_load(logits + best), top)) best += LANES;
    best += __builtin_ctz(v_lanes_at_least(v_load(logits + best), top));
    logits[best] = -INFINITY;
    return best;
}

static float total_share(const float *logits, int32_t count, float top) {
    enum { VECTORS = KL_ROUTER_LANES / LANES };
    vec lanes[VECTORS] = {0};
    for (int32_t i = 0; i < count; i += LANES) {
        const vec below_top = v_load_up_to(logits + i, count - i) - top;
        const vec shares = v_exp2(v_at_least(below_top * KL_LOG2_E, -125.0F));
        lanes[i / LANES % VECTORS] += v_first(shares, count - i, 0);
    }
    return fold_vectors(lanes, VECTORS);
}

static void route(float *routes, const float *logits, const kl_expert_shape *shape) {
    float left[KL_MAX_EXPERTS], *weights = routes + shape->used, top = 0, total = 0;
    const bool finite = copy_finite(left, logits, shape->count);
    for (int32_t slot = 0; slot < shape->used; slot++) {
        const int32_t expert = finite ? take_best(left, shape->count) : slot;
        if (slot == 0) top = logits[expert];
        routes[slot] = (float)expert;
        weights[slot] = finite ? kl_router_share(logits[expert], top) : NAN;
        total += weights[slot];
    }
    if (!shape->normalizes) total = total_share(logits, shape->count, top);
    for (int32_t slot = 0; slot < shape->used; slot++) weights[slot] /= total;
}

static void combine(float *out, const float *results, const float *routes, const float *shared,
                    float shared_gate, int32_t width, const kl_expert_shape *shape) {
    const float *weights = routes + shape->used;
    const vec shared_weight = v_splat(kl_sigmoid(shared_gate));
    for (int32_t i = 0; i < width; i += LANES) {
        const int32_t left = width - i;
        vec sum = v_splat(0);
        for (int32_t slot = 0; slot < shape->used; slot++) {
            sum =
                v_fma(v_splat(weights[slot]), v_load_up_to(results + slot * width + i, left), sum);
        }
        if (shape->has_shared) sum = v_fma(shared_weight, v_load_up_to(shared + i, left), sum);
        v_store_up_to(out + i, v_load_up_to(out + i, left) + sum, left);
    }
}

#endif
