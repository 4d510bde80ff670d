/* The mixture of experts, which stands in for the MLP. */
#include <stdio.h>

#include "models/blocks.h"

#define EXPERTS "mlp.experts"

/* One of an expert's three matrices. */
typedef struct matrix {
    const char *name;
    int32_t rows, columns;
    int32_t fused_place; /* in each expert's part of gate_up_proj, or -1 */
} matrix;

/* Each expert has `places` matrices in `stack`, of which this takes the one at `place`. */
static void slice_stack(kl_tensor *experts, kl_builder *builder, const char *stack, matrix wanted,
                        int32_t place, int32_t places) {
    const int32_t count = builder->plan->experts.count;
    const kl_tensor *whole =
        kl_bind_rows(builder, EXPERTS, stack, count * places * wanted.rows, wanted.columns);
    const kl_stored_tensor *stored = kl_builder_find(builder, EXPERTS, stack);
    if (whole && stored->rank == 3 && stored->matrices != count) {
        builder->status = KL_FAIL(builder->error, KEEL_BAD_FILE,
                                  "%s: tensor %s stacks %d matrices, but there are %d experts",
                                  stored->file->path.text, whole->name, stored->matrices, count);
    }
    for (int32_t i = 0; whole && i < count; i++) {
        experts[i] = *whole;
        experts[i].rows = wanted.rows;
        experts[i].data = kl_tensor_row(whole, (i * places + place) * wanted.rows);
    }
}

static void gather_separate(kl_tensor *experts, kl_builder *builder, matrix wanted) {
    for (int32_t i = 0; i < builder->plan->experts.count; i++) {
        char module[64];
        snprintf(module, sizeof module, EXPERTS ".%d.%s", i, wanted.name);
        const kl_tensor *tensor = kl_bind_matrix(builder, module, wanted.rows, wanted.columns);
        if (!tensor) return;
        experts[i] = *tensor;
        if (tensor->dtype != experts->dtype) {
            kl_builder_refuse(builder, tensor, "the experts of a layer must have one type");
        }
    }
}

/* A checkpoint has a tensor for each expert or one for them all, where gate and up may be fused. */
static const kl_tensor *bind_experts(kl_builder *builder, matrix wanted) {
    kl_tensor *experts =
        kl_builder_allocate(builder, (size_t)builder->plan->experts.count * sizeof *experts);
    if (!experts) return NULL;
    if (wanted.fused_place >= 0 && kl_builder_find(builder, EXPERTS, "gate_up_proj")) {
        slice_stack(experts, builder, "gate_up_proj", wanted, wanted.fused_place, 2);
    } else if (kl_builder_find(builder, EXPERTS, wanted.name)) {
        slice_stack(experts, builder, wanted.name, wanted, 0, 1);
    } else {
        gather_separate(experts, builder, wanted);
    }
    return experts;
}

/* Adds a matmul that decides on experts or their weights, and gives its output. */
static int32_t add_scorer(kl_builder *builder, const char *name, const char *module, int32_t count,
                          const float *gain) {
    const kl_op op = {
        .kind = KL_OP_MATMUL,
        .output = kl_builder_buffer(builder, name, count),
        .inputs = {builder->residual},
        .weight = kl_bind_rows(builder, module, "weight", count, builder->config->hidden_size),
        .gain = gain,
        .epsilon = builder->config->norm_epsilon,
        .in_f32 = true};
    if (op.weight && kl_dtype_is_quantized(op.weight->dtype)) {
        kl_builder_refuse(builder, op.weight, "a router must not be quantized");
    }
    kl_builder_add(builder, name, op);
    return op.output;
}

/* Adds a matmul of the routed experts, and gives its output. */
static int32_t add_expert_matmul(kl_builder *builder, const char *name, matrix weights,
                                 int32_t input, int32_t routes, const float *gain) {
    const int32_t width = builder->plan->experts.used * weights.rows;
    const kl_op op = {.kind = KL_OP_EXPERT_MATMUL,
                      .output = kl_builder_buffer(builder, name, width),
                      .inputs = {input, routes},
                      .weight = bind_experts(builder, weights),
                      .gain = gain,
                      .epsilon = builder->config->norm_epsilon};
    kl_builder_add(builder, name, op);
    return op.output;
}

/* Gives the buffer with each slot's result. */
static int32_t add_routed_experts(kl_builder *builder, int32_t routes, const float *gain) {
    const int32_t hidden = builder->config->hidden_size, size = builder->config->expert_size;
    const int32_t x = builder->residual, width = builder->plan->experts.used * size;
    const int32_t gate = add_expert_matmul(builder, "moe.gate",
                                           (matrix){"gate_proj", size, hidden, 0}, x, routes, gain);
    const int32_t up =
        add_expert_matmul(builder, "moe.up", (matrix){"up_proj", size, hidden, 1}, x, routes, gain);
    const int32_t activated = kl_builder_buffer(builder, "moe.swiglu", width);
    kl_builder_add(builder, "moe.swiglu",
                   (kl_op){.kind = KL_OP_SWIGLU, .output = activated, .inputs = {gate, up}});
    return add_expert_matmul(builder, "moe.down", (matrix){"down_proj", hidden, size, -1},
                             activated, routes, NULL);
}

void kl_add_experts(kl_builder *builder) {
    const kl_config *config = builder->config;
    const kl_expert_shape *shape = &config->experts;
    builder->plan->experts = *shape;
    const float *gain = kl_bind_gain(builder, "post_attention_layernorm", config->hidden_size);
    const int32_t logits = add_scorer(builder, "moe.router", "mlp.gate", shape->count, gain);
    const int32_t routes = kl_builder_buffer(builder, "routes", 2 * shape->used);
    kl_op combine = {.kind = KL_OP_COMBINE, .output = builder->residual, .inputs[1] = routes};
    if (shape->has_shared) {
        combine.inputs[3] =
            add_scorer(builder, "moe.shared.logit", "mlp.shared_expert_gate", 1, gain);
    }
    kl_builder_add(builder, "moe.route",
                   (kl_op){.kind = KL_OP_ROUTE, .output = routes, .inputs = {logits}});
    combine.inputs[0] = add_routed_experts(builder, routes, gain);
    if (shape->has_shared) {
        combine.inputs[2] = kl_builder_buffer(builder, "shared result", config->hidden_size);
        kl_add_swiglu_network(builder, (kl_swiglu_network){.name = "moe.shared",
                                                           .module = "mlp.shared_expert",
                                                           .output = combine.inputs[2],
                                                           .width = config->shared_expert_size,
                                                           .gain = gain});
    }
    kl_builder_add(builder, "moe.combine", combine);
}
