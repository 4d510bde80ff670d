#include "models/blocks.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"

enum { COMPARED_ROWS = 1024 };

void kl_add_projection(kl_builder *builder, kl_projection linear) {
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

void kl_add_head_norm(kl_builder *builder, const char *name, int32_t heads, int32_t head_size,
                      const float *gain) {
    const kl_op op = {.kind = KL_OP_HEAD_NORM,
                      .output = heads,
                      .inputs = {heads},
                      .gain = gain,
                      .head_size = head_size,
                      .epsilon = builder->config->norm_epsilon};
    kl_builder_add(builder, name, op);
}

static void add_rotation(kl_builder *builder, const char *name, int32_t heads) {
    kl_builder_add(builder, name,
                   (kl_op){.kind = KL_OP_ROTATE, .output = heads, .inputs = {heads}});
}

/* From the projections to each query head's weighted sum of values, whose buffer this gives. */
static int32_t add_attending(kl_builder *builder, int32_t q, int32_t k, int32_t v,
                             bool head_norms) {
    const int32_t size = builder->config->head_size;
    const int32_t attended = kl_builder_buffer(builder, "attended", builder->config->heads * size);
    if (head_norms) {
        kl_add_head_norm(builder, "attn.q_norm", q, size,
                         kl_bind_gain(builder, "self_attn.q_norm", size));
        kl_add_head_norm(builder, "attn.k_norm", k, size,
                         kl_bind_gain(builder, "self_attn.k_norm", size));
    }
    add_rotation(builder, "attn.q_rope", q);
    add_rotation(builder, "attn.k_rope", k);
    kl_builder_add(builder, "attn.attend",
                   (kl_op){.kind = KL_OP_ATTEND,
                           .output = attended,
                           .inputs = {q, k, v},
                           .cache_layer = builder->plan->attention.layers++});
    return attended;
}

/* The same, where each head of `pairs` is a query and its gate. */
static int32_t add_gated_attending(kl_builder *builder, int32_t pairs, int32_t k, int32_t v,
                                   bool head_norms) {
    const int32_t width = builder->plan->buffer_widths[pairs] / 2;
    const int32_t q = kl_builder_buffer(builder, "queries", width);
    const int32_t gates = kl_builder_buffer(builder, "query gates", width);
    const int32_t gated = kl_builder_buffer(builder, "gated attention", width);
    kl_builder_add(
        builder, "attn.split",
        (kl_op){.kind = KL_OP_SPLIT_GATE, .output = q, .gate_output = gates, .inputs = {pairs}});
    const int32_t attended = add_attending(builder, q, k, v, head_norms);
    kl_builder_add(builder, "attn.gate",
                   (kl_op){.kind = KL_OP_GATE, .output = gated, .inputs = {attended, gates}});
    return gated;
}

void kl_add_attention(kl_builder *builder, kl_attention_options options) {
    const kl_config *config = builder->config;
    const int32_t x = builder->residual, width = config->heads * config->head_size;
    const int32_t q = kl_builder_buffer(builder, "queries", options.gated ? 2 * width : width);
    const int32_t k = kl_builder_buffer(builder, "keys", config->kv_heads * config->head_size);
    const int32_t v = kl_builder_buffer(builder, "values", config->kv_heads * config->head_size);
    const float *gain = kl_bind_gain(builder, "input_layernorm", config->hidden_size);
    const bool bias = options.qkv_bias;
    kl_add_projection(builder, (kl_projection){"attn.q", "self_attn.q_proj", q, x, gain, bias});
    kl_add_projection(builder, (kl_projection){"attn.k", "self_attn.k_proj", k, x, gain, bias});
    kl_add_projection(builder, (kl_projection){"attn.v", "self_attn.v_proj", v, x, gain, bias});
    const int32_t attended = options.gated
                                 ? add_gated_attending(builder, q, k, v, options.head_norms)
                                 : add_attending(builder, q, k, v, options.head_norms);
    kl_add_projection(builder, (kl_projection){"attn.out", "self_attn.o_proj", x, attended, NULL,
                                               options.out_bias});
}

static void add_network_part(kl_builder *builder, const kl_swiglu_network *network,
                             const char *part, int32_t output, int32_t input) {
    char name[32], module[48];
    snprintf(name, sizeof name, "%s.%s", network->name, part);
    snprintf(module, sizeof module, "%s.%s_proj", network->module, part);
    const float *gain = input == builder->residual ? network->gain : NULL;
    kl_add_projection(builder, (kl_projection){name, module, output, input, gain, network->bias});
}

void kl_add_swiglu_network(kl_builder *builder, kl_swiglu_network network) {
    const int32_t gate = kl_builder_buffer(builder, "gate", network.width);
    const int32_t up = kl_builder_buffer(builder, "up", network.width);
    const int32_t activated = kl_builder_buffer(builder, "activated", network.width);
    char name[32];
    snprintf(name, sizeof name, "%s.swiglu", network.name);
    add_network_part(builder, &network, "gate", gate, builder->residual);
    add_network_part(builder, &network, "up", up, builder->residual);
    kl_builder_add(builder, name,
                   (kl_op){.kind = KL_OP_SWIGLU, .output = activated, .inputs = {gate, up}});
    add_network_part(builder, &network, "down", network.output, activated);
}

void kl_add_mlp(kl_builder *builder, kl_mlp_options options) {
    const kl_config *config = builder->config;
    const float *gain = kl_bind_gain(builder, "post_attention_layernorm", config->hidden_size);
    kl_add_swiglu_network(builder, (kl_swiglu_network){.name = "mlp",
                                                       .module = "mlp",
                                                       .output = builder->residual,
                                                       .width = config->feed_forward_size,
                                                       .gain = gain,
                                                       .bias = options.bias});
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
    } else if (kl_builder_is_headless(builder)) {
        kl_warn(builder->warnings,
                "%s: the model was saved without a head, so it only gives embeddings",
                builder->weights->listing.text);
        return embedding; /* a plan ends with a head, but this one's logits are never given out */
    }
    return bind_token_matrix(builder, "lm_head");
}

/* The blocks count their layers as they are added. */
static void set_shapes(kl_plan *plan, const kl_config *config) {
    plan->attention = (kl_attention_shape){.heads = config->heads,
                                           .kv_heads = config->kv_heads,
                                           .head_size = config->head_size,
                                           .score_scale = kl_score_scale(config->head_size)};
    plan->rotary = kl_rotary_compute(&config->rotary);
    plan->recurrent = config->recurrent;
    if (config->recurrent.key_size) {
        plan->recurrent.query_scale = (float)(1 / sqrt(config->recurrent.key_size));
    }
}

keel_status kl_build_plan(kl_builder *builder) {
    const kl_config *config = builder->config;
    set_shapes(builder->plan, config);
    builder->residual = kl_builder_buffer(builder, "residual", config->hidden_size);

    const kl_tensor *embedding = bind_embedding(builder);
    kl_builder_add(builder, "embed",
                   (kl_op){.kind = KL_OP_EMBED, .output = builder->residual, .weight = embedding});
    for (builder->layer = 0; builder->layer < config->layers; builder->layer++) {
        snprintf(builder->scope, sizeof builder->scope, "layers.%d.", builder->layer);
        config->family->add_layer(builder);
    }
    builder->scope[0] = '\0';
    const float *gain = kl_bind_gain(builder, "norm", config->hidden_size);
    const int32_t logits = kl_builder_buffer(builder, "logits", config->vocabulary_size);
    kl_builder_add(builder, "lm_head",
                   (kl_op){.kind = KL_OP_MATMUL,
                           .output = logits,
                           .inputs = {builder->residual},
                           .weight = bind_head(builder, embedding),
                           .gain = gain,
                           .epsilon = config->norm_epsilon});
    return kl_builder_finish(builder);
}
