#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "models/family.h"
#include "models/gguf_model.h"

/* How a name starts, after any layer, in transformers and in GGUF. */
static const struct {
    const char *ours, *theirs;
} NAMES[] = {
    {"embed_tokens.", "token_embd."},
    {"norm.", "output_norm."},
    {"lm_head.", "output."},
    {"input_layernorm.", "attn_norm."},
    {"self_attn.q_proj.", "attn_q."},
    {"self_attn.k_proj.", "attn_k."},
    {"self_attn.v_proj.", "attn_v."},
    {"self_attn.o_proj.", "attn_output."},
    {"self_attn.q_norm.", "attn_q_norm."},
    {"self_attn.k_norm.", "attn_k_norm."},
    {"mlp.gate_proj.", "ffn_gate."},
    {"mlp.up_proj.", "ffn_up."},
    {"mlp.down_proj.", "ffn_down."},
    {"linear_attn.in_proj_qkv.", "attn_qkv."},
    {"linear_attn.in_proj_z.", "attn_gate."},
    {"linear_attn.in_proj_a.", "ssm_alpha."},
    {"linear_attn.in_proj_b.", "ssm_beta."},
    {"linear_attn.conv1d.", "ssm_conv1d."},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.dt", "ssm_dt"}, /* Ollama's name for the same */
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.norm.", "ssm_norm."},
    {"linear_attn.out_proj.", "ssm_out."},
    {"mlp.gate.", "ffn_gate_inp."},
    {"mlp.experts.gate_proj", "ffn_gate_exps.weight"},
    {"mlp.experts.up_proj", "ffn_up_exps.weight"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
    {"mlp.shared_expert_gate.", "ffn_gate_inp_shexp."},
    {"mlp.shared_expert.gate_proj.", "ffn_gate_shexp."},
    {"mlp.shared_expert.up_proj.", "ffn_up_shexp."},
    {"mlp.shared_expert.down_proj.", "ffn_down_shexp."},
    /* The builder asks for these only if a stack is missing, and so names the stack. */
    {"mlp.experts.0.gate_proj.", "ffn_gate_exps."},
    {"mlp.experts.0.up_proj.", "ffn_up_exps."},
    {"mlp.experts.0.down_proj.", "ffn_down_exps."},
};

static bool skip(const char **text, const char *prefix) {
    if (strncmp(*text, prefix, strlen(prefix)) != 0) return false;
    *text += strlen(prefix);
    return true;
}

/* Takes what it translates off the front of `*name`. */
static const char *translate_start(const kl_family *family, const char **name) {
    if (skip(name, "post_attention_layernorm.")) {
        return kl_family_is_hybrid(family) ? "post_attention_norm." : "ffn_norm.";
    }
    for (size_t i = 0; i < KL_COUNT(NAMES); i++) {
        if (skip(name, NAMES[i].ours)) return NAMES[i].theirs;
    }
    return "";
}

void kl_gguf_translate_name(const kl_family *family, char *name, size_t size) {
    const char *rest = name;
    skip(&rest, "model.");
    const bool in_layer = skip(&rest, "layers.");
    const char *layer = rest;
    const int layer_length = in_layer ? (int)strcspn(layer, ".") + 1 : 0;
    rest += layer_length;
    const char *start = translate_start(family, &rest);
    char translated[128];
    snprintf(translated, sizeof translated, "%s%.*s%s%s", in_layer ? "blk." : "", layer_length,
             layer, start, rest);
    snprintf(name, size, "%s", translated);
}
