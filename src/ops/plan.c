#include "ops/plan.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/error.h"

enum { OPS_PER_GROWTH = 256 };

static const struct {
    const char *name;
    int32_t version;
} PROFILES[KL_NUMERICS_COUNT] = {
    [KL_PORTABLE] = {"portable", 1}, [KL_HOPPER] = {"hopper", 1}, [KL_AMPERE] = {"ampere", 1}};

static const struct {
    const char *name;
    int32_t inputs;
} KINDS[KL_OP_KIND_COUNT] = {
    [KL_OP_EMBED] = {"embed", 0},           [KL_OP_MATMUL] = {"matmul", 1},
    [KL_OP_HEAD_NORM] = {"head_norm", 1},   [KL_OP_ROTATE] = {"rotate", 1},
    [KL_OP_ATTEND] = {"attend", 3},         [KL_OP_SWIGLU] = {"swiglu", 2},
    [KL_OP_SPLIT_GATE] = {"split_gate", 1}, [KL_OP_GATE] = {"gate", 2},
    [KL_OP_CONVOLVE] = {"convolve", 1},     [KL_OP_DELTA_RULE] = {"delta_rule", 3},
    [KL_OP_ROUTE] = {"route", 1},           [KL_OP_EXPERT_MATMUL] = {"expert_matmul", 2},
    [KL_OP_COMBINE] = {"combine", 2},
};

const char *kl_op_kind_name(kl_op_kind kind) {
    assert(KINDS[kind].name);
    return KINDS[kind].name;
}

int32_t kl_op_input_count(const kl_plan *plan, const kl_op *op) {
    const bool adds_shared = op->kind == KL_OP_COMBINE && plan->experts.has_shared;
    return KINDS[op->kind].inputs + (adds_shared ? 2 : 0);
}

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
