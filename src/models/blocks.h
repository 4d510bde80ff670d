/* The blocks that families are made of. Each reads the residual stream through an RMSNorm and adds
 * its result to it. Backends fuse neighbouring ops, so they rely on the order within a block. */
#ifndef KEEL_MODELS_BLOCKS_H
#define KEEL_MODELS_BLOCKS_H

#include "models/builder.h"

typedef struct kl_attention_options {
    bool qkv_bias, out_bias;
    bool head_norms; /* an RMSNorm on each query and key head */
} kl_attention_options;

typedef struct kl_mlp_options {
    bool bias;
} kl_mlp_options;

/* attn.q, attn.k, attn.v, [attn.q_norm, attn.k_norm], attn.q_rope, attn.k_rope, attn.attend and
 * attn.out. */
void kl_add_attention(kl_builder *builder, kl_attention_options options);

/* mlp.gate, mlp.up, mlp.swiglu and mlp.down. */
void kl_add_mlp(kl_builder *builder, kl_mlp_options options);

/* The whole plan: embed, the family's layers, and lm_head. */
keel_status kl_build_plan(kl_builder *builder);

#endif
