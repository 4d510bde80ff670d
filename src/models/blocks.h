/* The blocks that families are made of. Each reads the residual stream through an RMSNorm and adds
 * its result to it. Backends fuse neighbouring ops, so they rely on the order within a block. */
#ifndef KEEL_MODELS_BLOCKS_H
#define KEEL_MODELS_BLOCKS_H

#include "models/builder.h"

typedef struct kl_attention_options {
    bool qkv_bias, out_bias;
    bool head_norms; /* an RMSNorm on each query and key head */
    bool gated;      /* each query head comes with a gate for its result */
} kl_attention_options;

typedef struct kl_mlp_options {
    bool bias;
} kl_mlp_options;

/* attn.q, attn.k, attn.v, [attn.split], [attn.q_norm, attn.k_norm], attn.q_rope, attn.k_rope,
 * attn.attend, [attn.gate] and attn.out. */
void kl_add_attention(kl_builder *builder, kl_attention_options options);

/* mlp.gate, mlp.up, mlp.swiglu and mlp.down. */
void kl_add_mlp(kl_builder *builder, kl_mlp_options options);

/* delta.qkv, delta.z, delta.a, delta.b, delta.conv, delta.rule, delta.norm, delta.gate and
 * delta.out. */
void kl_add_delta_net(kl_builder *builder);

/* moe.router, [moe.shared.logit], moe.route, moe.gate, moe.up, moe.swiglu, moe.down,
 * [moe.shared.gate, moe.shared.up, moe.shared.swiglu, moe.shared.down] and moe.combine. */
void kl_add_experts(kl_builder *builder);

/* The whole plan: embed, the family's layers, and lm_head. */
keel_status kl_build_plan(kl_builder *builder);

/* ---- What the blocks are made of ---- */

/* A linear layer between two buffers, whose widths give its shape. */
typedef struct kl_projection {
    const char *name, *module;
    int32_t output, input;
    const float *gain;
    bool bias;
} kl_projection;

void kl_add_projection(kl_builder *builder, kl_projection linear);

void kl_add_head_norm(kl_builder *builder, const char *name, int32_t heads, int32_t head_size,
                      const float *gain);

/* <name>.gate, <name>.up, <name>.swiglu and <name>.down, from the residual stream. */
typedef struct kl_swiglu_network {
    const char *name, *module;
    int32_t output, width;
    const float *gain;
    bool bias;
} kl_swiglu_network;

void kl_add_swiglu_network(kl_builder *builder, kl_swiglu_network network);

#endif
