/* What comes before and after the expert matmuls. */
#include "backends/gpu/lowering.h"

int32_t kl_gpu_place_count(const kl_expert_shape *shape, int32_t rows) {
    const int32_t slots = rows * shape->used;
    return (slots + 7 * KL_MIN(slots, shape->count)) / 8 * 8;
}

static void allocate_routing(kl_lowering *state, kl_gpu_buffer routes) {
    const kl_expert_shape *shape = &state->plan->experts;
    const size_t places = (size_t)kl_gpu_place_count(shape, state->capacity.rows);
    kl_gpu_memory *memory = state->memory;
    state->program->routing = (kl_gpu_routing){
        .routes = routes,
        .places = kl_gpu_allocate(memory, places * sizeof(int32_t)),
        .sources = kl_gpu_allocate(memory, places * sizeof(int32_t)),
        .experts = shape->count,
        .used = shape->used,
    };
    state->program->tiles = kl_gpu_allocate(memory, places / 8 * sizeof(kl_gpu_expert_tile));
    state->slot_ranks = kl_gpu_allocate(memory, places * sizeof(int32_t));
    state->expert_totals =
        kl_gpu_allocate_zeroed(memory, ((size_t)shape->count + 1) * sizeof(uint32_t));
    state->gathered_inverse_rms =
        kl_gpu_allocate_zeroed(memory, (places + KL_GPU_WIDEST_TILE) * sizeof(float));
}

/* The experts' input is the router's, which is still staged in f32 with its norm finished. */
int kl_lower_route(kl_lowering *state, const kl_op *op) {
    const kl_op *router = state->staged_for;
    const kl_op *experts = kl_following(state, op, 1, KL_OP_EXPERT_MATMUL);
    if (router != op - 1 && router != op - 2) return 0;
    if (!experts || !router->in_f32 || !router->gain || router->gain != experts->gain ||
        router->inputs[0] != experts->inputs[0] || router->epsilon != experts->epsilon) {
        return 0;
    }
    const kl_gpu_buffer routes = kl_output_of(state, op);
    if (!state->program->routing.used) allocate_routing(state, routes);
    if (routes.data != state->program->routing.routes.data) return 0;
    kl_add_task(state, KL_TASK_ROUTE, op, 1)->route =
        (kl_route_arguments){.logits = kl_buffer_of(state, op->inputs[0]),
                             .ranks = state->slot_ranks,
                             .totals = state->expert_totals,
                             .normalizes = state->plan->experts.normalizes};

    kl_gpu_task *gather = kl_add_task(state, KL_TASK_GATHER, op, 0);
    gather->on_places = true;
    gather->gather = (kl_gather_arguments){.sources = state->program->routing.sources,
                                           .in = state->staging[state->current_staging],
                                           .inverse_rms = state->program->inverse_rms,
                                           .gathered_inverse_rms = state->gathered_inverse_rms};
    gather->gather.result = kl_stage_for(state, experts);
    return 1;
}

int kl_lower_combine(kl_lowering *state, const kl_op *op) {
    if (!state->by_place[op->inputs[0]]) return 0;
    const kl_op *reader = kl_reading_matmul(state, op);
    kl_combine_arguments arguments = {.results = kl_buffer_of(state, op->inputs[0]),
                                      .result.width = kl_padded_width(state, op->output)};
    if (state->plan->experts.has_shared) {
        arguments.shared = kl_buffer_of(state, op->inputs[2]);
        arguments.shared_gate = kl_buffer_of(state, op->inputs[3]);
    }
    if (reader) arguments.result = kl_stage_for(state, reader);
    arguments.result.out = kl_output_of(state, op);
    kl_add_task(state, KL_TASK_COMBINE, op, 1)->combine = arguments;
    return 1;
}
