#include "backends/gpu/program.h"

#include <stdlib.h>

#include "backends/gpu/hopper_matmul.h"
#include "backends/gpu/lowering.h"
#include "backends/gpu/portable_matmul.h"
#include "base/error.h"

enum { TASKS_PER_OP = 2 };

static int lower_gated(kl_lowering *state, const kl_op *op) {
    const bool is_swiglu = op->kind == KL_OP_SWIGLU;
    kl_add_task(state, is_swiglu ? KL_TASK_SWIGLU : KL_TASK_GATE, op, 1)->gated =
        (kl_gated_arguments){.gates = kl_buffer_of(state, op->inputs[is_swiglu ? 0 : 1]),
                             .values = kl_buffer_of(state, op->inputs[is_swiglu ? 1 : 0]),
                             .result = kl_result_of(state, op)};
    return 1;
}

static int lower(kl_lowering *state, const kl_op *op) {
    if (op == kl_plan_head(state->plan)) return kl_lower_head(state, op);
    switch (op->kind) {
    case KL_OP_EMBED: return kl_lower_embed(state, op);
    case KL_OP_MATMUL:
    case KL_OP_EXPERT_MATMUL: return kl_lower_matmuls(state, op);
    case KL_OP_SWIGLU:
    case KL_OP_GATE: return lower_gated(state, op);
    case KL_OP_HEAD_NORM:
        return op[1].kind == KL_OP_SWIGLU ? kl_lower_gated_norm(state, op)
                                          : kl_lower_attention(state, op);
    case KL_OP_ROTATE:
    case KL_OP_ATTEND: return kl_lower_attention(state, op);
    case KL_OP_SPLIT_GATE: return kl_lower_split_gate(state, op);
    case KL_OP_CONVOLVE: return kl_lower_recurrence(state, op);
    case KL_OP_ROUTE: return kl_lower_route(state, op);
    case KL_OP_COMBINE: return kl_lower_combine(state, op);
    default: return 0;
    }
}

static void classify_buffers(kl_lowering *state) {
    for (const kl_op *op = state->plan->ops; op < kl_plan_head(state->plan); op++) {
        const kl_op_kind kind = op->kind;
        state->by_place[op->output] |=
            kind == KL_OP_EXPERT_MATMUL || (kind == KL_OP_SWIGLU && state->by_place[op->inputs[0]]);
        state->by_row[op->output] |= op->in_f32 || state->by_place[op->output] ||
                                     kind == KL_OP_CONVOLVE || kind == KL_OP_DELTA_RULE ||
                                     kind == KL_OP_ROUTE;
        if (kind == KL_OP_CONVOLVE || kind == KL_OP_SPLIT_GATE) state->by_row[op->inputs[0]] = true;
        if (kind == KL_OP_SPLIT_GATE)
            state->by_row[op->output] = state->by_row[op->gate_output] = true;
        if (kind == KL_OP_GATE) state->by_row[op->inputs[0]] = true;
    }
}

static void allocate_shared_buffers(kl_lowering *state) {
    const kl_plan *plan = state->plan;
    const size_t rows = (size_t)KL_ROUND_UP(state->capacity.rows, 8);
    const size_t places = (size_t)kl_gpu_place_count(&plan->experts, state->capacity.rows);
    size_t most_values = 0, most_bytes = 0;
    for (const kl_op *op = plan->ops + 1; op <= kl_plan_head(plan); op++) {
        if (!op->weight) continue;
        const size_t values = (op->kind == KL_OP_EXPERT_MATMUL ? places : rows) *
                              (size_t)kl_gpu_padded(op->weight->columns);
        const size_t value_bytes = state->hopper && !op->in_f32 ? sizeof(uint16_t) : sizeof(float);
        most_values = KL_MAX(most_values, values);
        most_bytes = KL_MAX(most_bytes, values * value_bytes);
    }
    for (int i = 0; i < 2; i++)
        state->staging[i] = kl_gpu_allocate_zeroed(state->memory, most_bytes);
    state->squares =
        kl_gpu_allocate_zeroed(state->memory, most_values / KL_SQUARES_GROUP * sizeof(float));
    state->program->inverse_rms =
        kl_gpu_allocate_zeroed(state->memory, (rows + KL_GPU_WIDEST_TILE) * sizeof(float));
    state->program->norm_counters = kl_gpu_allocate_zeroed(state->memory, 2 * sizeof(uint32_t));
    state->frequencies = kl_gpu_upload_vector(state->memory, plan->rotary.frequencies,
                                              KL_COUNT(plan->rotary.frequencies));
}

keel_status kl_gpu_program_create(kl_gpu_program *program, const kl_plan *plan,
                                  kl_numerics numerics, kl_gpu_capacity capacity,
                                  kl_gpu_memory *memory, keel_error *error) {
    const bool hopper = numerics != KL_PORTABLE;
    *program = (kl_gpu_program){
        .plan = plan,
        .numerics = numerics,
        .matmuls = hopper ? &kl_hopper_matmuls : &kl_portable_matmuls,
        .tasks = calloc((size_t)plan->op_count * TASKS_PER_OP, sizeof *program->tasks),
        .sites = calloc((size_t)plan->op_count, sizeof *program->sites),
    };
    if (!program->tasks || !program->sites) return KL_FAIL_MEMORY(error);
    kl_lowering state = {
        .program = program, .plan = plan, .memory = memory, .capacity = capacity, .hopper = hopper};
    classify_buffers(&state);
    allocate_shared_buffers(&state);
    for (const kl_op *op = plan->ops; op <= kl_plan_head(plan);) {
        const int taken = lower(&state, op);
        KL_TRY(kl_gpu_status(memory->gpu, error));
        if (!taken) {
            return KL_FAIL(error, KEEL_UNSUPPORTED, "the %s has no `%s` kernel for the op %s",
                           memory->gpu->name, kl_numerics_name(numerics), op->name);
        }
        op += taken;
    }
    return KEEL_OK;
}

void kl_gpu_program_free(kl_gpu_program *program) {
    free(program->tasks);
    free(program->sites);
}
