#include "models/blocks.h"

#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"

enum { COMPARED_ROWS = 1024 };

/* A linear layer between two buffers, whose widths give its shape. */
typedef struct projection {
    const char *name, *module;
    int32_t output, input;
    const float *gain;
    bool bias;
} projection;

static void add_projection(kl_builder *builder, projection linear) {
    const int32_t rows = builder->plan->buffer_widths[linear.output];
    const int32_t columns = builder->plan->buffer_widths[linear.input];
    kl_op op = {.kind = KL_OP_MATMUL,
                .output = linear.output,
                .inputs = {linear.input},
                .weight = kl_bind_matrix(builder, linear.module, rows, columns),
                .gain = linear.gain,
                .epsilon = builder->config->norm_epsilon,
                .adds_to_output = linear.output == builder->residual};
    if (linear.bias) op.bias = kl_bind_vector(builder, linear.module, "bias", rows);
    kl_builder_add(builder, linear.name, op);
}

static const float *bind_norm(kl_builder *builder, const char *module) {
    return kl_bind_vector(builder, module, "weight", builder->config->hidden_size);
}

static void add_head_norm(kl_builder *builder, const char *name, const char *module,
                          int32_t heads) {
    const kl_op op = {.kind = KL_OP_HEAD_NORM,
                      .output = heads,
                      .inputs = {heads},
                      .gain = kl_bind_vector(builder, module, "weight", builder->config->head_size),
                      .head_size = builder->config->head_size,
                      .epsilon = builder->config->norm_epsilon};
    kl_builder_add(builder, name, op);
}

static void add_rotation(kl_builder *builder, const char *name, int32_t heads) {
    kl_builder_add(builder, name,
                   (kl_op){.kind = KL_OP_ROTATE, .output = heads, .inputs = {heads}});
}

void kl_add_attention(kl_builder *builder, kl_attention_options options) {
    const int32_t x = builder->residual, q = builder->queries, k = builder->keys;
    const int32_t v = builder->values, attended = builder->attended;
    const float *gain = bind_norm(builder, "input_layernorm");
    const bool bias = options.qkv_bias;
    add_projection(builder, (projection){"attn.q", "self_attn.q_proj", q, x, gain, bias});
    add_projection(builder, (projection){"attn.k", "self_attn.k_proj", k, x, gain, bias});
    add_projection(builder, (projection){"attn.v", "self_attn.v_proj", v, x, gain, bias});
    if (options.head_norms) {
        add_head_norm(builder, "attn.q_norm", "self_attn.q_norm", q);
        add_head_norm(builder, "attn.k_norm", "self_attn.k_norm", k);
    }
    add_rotation(builder, "attn.q_rope", q);
    add_rotation(builder, "attn.k_rope", k);
    kl_builder_add(builder, "attn.attend",
                   (kl_op){.kind = KL_OP_ATTEND,
                           .output = attended,
                           .inputs = {q, k, v},
                           .cache_layer = builder->plan->attention.layers++});
    add_projection(
        builder, (projection){"attn.out", "self_attn.o_proj", x, attended, NULL, options.out_bias});
}

void kl_add_mlp(kl_builder *builder, kl_mlp_options options) {
    const int32_t x = builder->residual, gate = builder->gate, up = builder->up;
    const int32_t activated = builder->activated;
    const float *gain = bind_norm(builder, "post_attention_layernorm");
    const bool bias = options.bias;
    add_projection(builder, (projection){"mlp.gate", "mlp.gate_proj", gate, x, gain, bias});
    add_projection(builder, (projection){"mlp.up", "mlp.up_proj", up, x, gain, bias});
    kl_builder_add(builder, "mlp.swiglu",
                   (kl_op){.kind = KL_OP_SWIGLU, .output = activated, .inputs = {gate, up}});
    add_projection(builder, (projection){"mlp.down", "mlp.down_proj", x, activated, NULL, bias});
}

/* Compares a piece at a time, so that neither matrix stays resident. */
static bool are_equal(const kl_tensor *a, const kl_tensor *b) {
    bool equal = a->dtype == b->dtype && a->rows == b->rows && a->columns == b->columns;
    for (int32_t row = 0; equal && row < a->rows; row += COMPARED_ROWS) {
        const int32_t count = KL_MIN(COMPARED_ROWS, a->rows - row);
        const size_t bytes = (size_t)count * kl_tensor_row_bytes(a);
        equal = memcmp(kl_tensor_row(a, row), kl_tensor_row(b, row), bytes) == 0;
        kl_tensor_release_rows(a, row, count);
        kl_tensor_release_rows(b, row, count);
    }
    return equal;
}

static const kl_tensor *bind_token_matrix(kl_builder *builder, const char *module) {
    const kl_config *config = builder->config;
    return kl_bind_matrix(builder, module, config->vocabulary_size, config->hidden_size);
}

/* A tied model may store its matrix under either name. */
static const kl_tensor *bind_embedding(kl_builder *builder) {
    const bool only_head = builder->config->tied_head &&
                           !kl_builder_find(builder, "embed_tokens", "weight") &&
                           kl_builder_find(builder, "lm_head", "weight");
    return bind_token_matrix(builder, only_head ? "lm_head" : "embed_tokens");
}

static const kl_tensor *bind_head(kl_builder *builder, const kl_tensor *embedding) {
    if (builder->status != KEEL_OK) return NULL;
    if (builder->config->tied_head) {
        const kl_stored_tensor *head = kl_builder_find(builder, "lm_head", "weight");
        if (!head || &head->tensor == embedding || are_equal(&head->tensor, embedding)) {
            return embedding;
        }
        kl_warn(builder->warnings,
                "%s: %s differs from the embedding although tie_word_embeddings is true; it is "
                "used as the head, as in transformers",
                head->file->path.text, head->tensor.name);
    }
    return bind_token_matrix(builder, "lm_head");
}

static void add_buffers(kl_builder *builder) {
    const kl_config *config = builder->config;
    kl_plan *plan = builder->plan;
    builder->residual = kl_plan_add_buffer(plan, config->hidden_size);
    builder->queries = kl_plan_add_buffer(plan, config->heads * config->head_size);
    builder->keys = kl_plan_add_buffer(plan, config->kv_heads * config->head_size);
    builder->values = kl_plan_add_buffer(plan, config->kv_heads * config->head_size);
    builder->attended = kl_plan_add_buffer(plan, config->heads * config->head_size);
    builder->gate = kl_plan_add_buffer(plan, config->feed_forward_size);
    builder->up = kl_plan_add_buffer(plan, config->feed_forward_size);
    builder->activated = kl_plan_add_buffer(plan, config->feed_forward_size);
    builder->logits = kl_plan_add_buffer(plan, config->vocabulary_size);
}

keel_status kl_build_plan(kl_builder *builder) {
    const kl_config *config = builder->config;
    builder->plan->attention =
        (kl_attention_shape){.heads = config->heads,
                             .kv_heads = config->kv_heads,
                             .head_size = config->head_size,
                             .score_scale = kl_score_scale(config->head_size)};
    builder->plan->rotary = kl_rotary_compute(&config->rotary, config->head_size);
    add_buffers(builder);

    const kl_tensor *embedding = bind_embedding(builder);
    kl_builder_add(builder, "embed",
                   (kl_op){.kind = KL_OP_EMBED, .output = builder->residual, .weight = embedding});
    for (int32_t layer = 0; layer < config->layers; layer++) {
        snprintf(builder->scope, sizeof builder->scope, "layers.%d.", layer);
        config->family->add_layer(builder);
    }
    builder->scope[0] = '\0';
    const float *gain = bind_norm(builder, "norm");
    kl_builder_add(builder, "lm_head",
                   (kl_op){.kind = KL_OP_MATMUL,
                           .output = builder->logits,
                           .inputs = {builder->residual},
                           .weight = bind_head(builder, embedding),
                           .gain = gain,
                           .epsilon = config->norm_epsilon});
    return kl_builder_finish(builder);
}
