/* The ops that choose experts and join their results. */
#include "ops/reference.h"

/* The highest rank below `ceiling`. */
static uint64_t next_rank(const float *logits, int32_t count, uint64_t ceiling) {
    uint64_t best = 0;
    for (int32_t expert = 0; expert < count; expert++) {
        const uint64_t rank = kl_token_rank(logits[expert], expert);
        if (rank < ceiling && rank > best) best = rank;
    }
    return best;
}

static float total_share(const float *logits, int32_t count, float top) {
    float lanes[KL_ROUTER_LANES] = {0};
    for (int32_t expert = 0; expert < count; expert++) {
        lanes[expert % KL_ROUTER_LANES] += kl_router_share(logits[expert], top);
    }
    return kl_reference_fold(lanes, KL_ROUTER_LANES);
}

void kl_reference_route(float *routes, const float *logits, const kl_expert_shape *shape) {
    float *weights = routes + shape->used;
    bool finite = true;
    for (int32_t expert = 0; expert < shape->count; expert++)
        finite &= isfinite(logits[expert]) != 0;
    if (!finite) {
        for (int32_t slot = 0; slot < shape->used; slot++) {
            routes[slot] = (float)slot;
            weights[slot] = NAN;
        }
        return;
    }
    const float top = kl_rank_logit(next_rank(logits, shape->count, UINT64_MAX));
    uint64_t rank = UINT64_MAX;
    float total = 0;
    for (int32_t slot = 0; slot < shape->used; slot++) {
        rank = next_rank(logits, shape->count, rank);
        routes[slot] = (float)kl_rank_token(rank);
        weights[slot] = kl_router_share(kl_rank_logit(rank), top);
        total += weights[slot];
    }
    if (!shape->normalizes) total = total_share(logits, shape->count, top);
    for (int32_t slot = 0; slot < shape->used; slot++) weights[slot] /= total;
}

void kl_reference_combine(float *out, const float *results, const float *routes,
                          const float *shared, float shared_gate, int32_t width,
                          const kl_expert_shape *shape) {
    const float *weights = routes + shape->used;
    for (int32_t i = 0; i < width; i++) {
        float sum = 0;
        for (int32_t slot = 0; slot < shape->used; slot++) {
            sum = fmaf(weights[slot], results[(size_t)slot * (size_t)width + (size_t)i], sum);
        }
        if (shape->has_shared) sum = fmaf(kl_sigmoid(shared_gate), shared[i], sum);
        out[i] += sum;
    }
}
