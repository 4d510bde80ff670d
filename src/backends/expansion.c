#include "backends/expansion.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/system.h"
#include "ops/reference.h"

static void widen(kl_tensor *wide, float *values, const kl_tensor *stored) {
    *wide = (kl_tensor){.name = stored->name,
                        .dtype = KL_F32,
                        .rows = stored->rows,
                        .columns = stored->columns,
                        .data = values,
                        .source = stored};
    for (int32_t row = 0; row < stored->rows; row++) {
        kl_reference_widen(values + (size_t)row * (size_t)stored->columns, stored, row, 0,
                           stored->columns);
    }
    kl_tensor_release_rows(stored, 0, stored->rows);
}

static const kl_tensor *take_weights(kl_arena *arena, const kl_tensor *stored, int32_t count) {
    kl_tensor *wide = kl_arena_take(arena, (size_t)count, sizeof *wide);
    for (int32_t i = 0; i < count; i++) {
        float *values =
            kl_arena_take(arena, (size_t)stored->rows * (size_t)stored->columns, sizeof *values);
        if (wide) widen(&wide[i], values, &stored[i]);
    }
    return wide;
}

/* Until the arena is reserved, this only measures. */
static void lay_out(kl_expansion *expansion, const kl_plan *plan) {
    kl_arena *arena = &expansion->arena;
    kl_op *ops = expansion->plan.ops = kl_arena_take(arena, (size_t)plan->op_count, sizeof *ops);
    const kl_tensor *embedding = NULL;
    for (int32_t i = 0; i < plan->op_count; i++) {
        kl_op op = plan->ops[i];
        if (i && op.weight == plan->ops->weight) {
            op.weight = embedding; /* a tied head */
        } else if (op.weight) {
            expansion->dequantizes |= kl_dtype_is_quantized(op.weight->dtype);
            const int32_t count = op.kind == KL_OP_EXPERT_MATMUL ? plan->experts.count : 1;
            op.weight = take_weights(arena, op.weight, count);
        }
        if (i == 0) embedding = op.weight;
        if (ops) ops[i] = op;
    }
}

keel_status kl_expand(kl_expansion **expanded, const kl_plan *plan, keel_error *error) {
    kl_expansion *expansion = *expanded = malloc(sizeof *expansion);
    if (!expansion) return KL_FAIL_MEMORY(error);
    *expansion = (kl_expansion){.plan = *plan};
    lay_out(expansion, plan);
    const size_t needed = expansion->arena.used, available = kl_probe_memory(KL_THIS_SYSTEM);
    if (needed > available || !kl_arena_reserve(&expansion->arena)) {
        return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "expand_weights",
                             "--expand-weights needs %.0f MB for the weights in F32, and %.0f MB "
                             "are available",
                             (double)needed / 1e6, (double)available / 1e6);
    }
    const fenv_t host_mode = kl_enter_default_float_mode();
    lay_out(expansion, plan);
    kl_restore_float_mode(&host_mode);
    return KEEL_OK;
}

void kl_expansion_free(kl_expansion *expansion) {
    if (expansion) kl_arena_free(&expansion->arena);
    free(expansion);
}
