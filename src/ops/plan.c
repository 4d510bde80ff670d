#include "ops/plan.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"

enum { OPS_PER_GROWTH = 256 };

static const struct {
    const char *name;
    int32_t version;
} PROFILES[KL_NUMERICS_COUNT] = {[KL_PORTABLE] = {"portable", 1}, [KL_HOPPER] = {"hopper", 1}};

const char *kl_numerics_name(kl_numerics numerics) {
    return PROFILES[numerics].name;
}

int32_t kl_numerics_version(kl_numerics numerics) {
    return PROFILES[numerics].version;
}

float kl_score_scale(int32_t head_size) {
    return (float)(M_LOG2E / sqrt(head_size));
}

int32_t kl_plan_add_buffer(kl_plan *plan, int32_t width) {
    assert(plan->buffer_count < KL_MAX_BUFFERS);
    plan->buffer_widths[plan->buffer_count] = width;
    return plan->buffer_count++;
}

keel_status kl_plan_add_op(kl_plan *plan, const kl_op *op, keel_error *error) {
    if (plan->op_count % OPS_PER_GROWTH == 0) {
        kl_op *ops = realloc(plan->ops, ((size_t)plan->op_count + OPS_PER_GROWTH) * sizeof *ops);
        if (!ops) return KL_FAIL_MEMORY(error);
        plan->ops = ops;
    }
    plan->ops[plan->op_count++] = *op;
    return KEEL_OK;
}

void kl_plan_free(kl_plan *plan) {
    free(plan->ops);
    *plan = (kl_plan){0};
}
