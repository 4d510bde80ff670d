/* What a GGUF file says about generating: the tokens that end a reply, and how to sample. */
#include <string.h>

#include "base/sizes.h"
#include "models/generation.h"
#include "models/gguf_model.h"

/* generation_config.json may list several end tokens, but a converted file keeps only one. These
 * control tokens are the others that the supported families have; llama.cpp stops at them too. */
static bool ends_a_reply(const char *token, size_t length) {
    static const char *const NAMES[] = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>",
                                        "<|eot_id|>", "<|eom_id|>"};
    for (size_t i = 0; i < KL_COUNT(NAMES); i++) {
        if (length == strlen(NAMES[i]) && memcmp(token, NAMES[i], length) == 0) return true;
    }
    return false;
}

static keel_status add_known_end_tokens(kl_config *config, const kl_fields *fields,
                                        const kl_gguf *gguf) {
    kl_gguf_array tokens, types;
    if (kl_gguf_find_array(gguf, "tokenizer.ggml.tokens", KL_GGUF_STRINGS, &tokens, NULL) ||
        kl_gguf_find_array(gguf, "tokenizer.ggml.token_type", KL_GGUF_NUMBERS, &types, NULL))
        return KEEL_OK; /* the tokenizer reports it */
    const size_t count = KL_MIN(KL_MIN(tokens.count, types.count), (size_t)config->vocabulary_size);
    for (size_t id = 0; id < count; id++) {
        size_t length;
        const char *token = kl_gguf_next_string(&tokens, &length);
        if (kl_gguf_next_number(&types) != KL_GGUF_CONTROL || !ends_a_reply(token, length))
            continue;
        KL_TRY(kl_config_add_eos_token(config, fields, "tokenizer.ggml.tokens", (double)id));
    }
    return KEEL_OK;
}

keel_status kl_config_read_gguf_generation(kl_config *config, const kl_fields *fields,
                                           const kl_gguf *gguf) {
    static const char *const END_KEYS[] = {"tokenizer.ggml.eos_token_id",
                                           "tokenizer.ggml.eot_token_id",
                                           "tokenizer.ggml.eom_token_id"};
    static const kl_sampling_keys SAMPLING_KEYS = {.temperature = "general.sampling.temp",
                                                   .top_p = "general.sampling.top_p",
                                                   .min_p = "general.sampling.min_p",
                                                   .repetition_penalty =
                                                       "general.sampling.penalty_repeat",
                                                   .top_k = "general.sampling.top_k"};
    for (size_t i = 0; i < KL_COUNT(END_KEYS); i++) {
        KL_TRY(kl_config_read_eos_tokens(config, fields, END_KEYS[i]));
    }
    KL_TRY(add_known_end_tokens(config, fields, gguf));
    return kl_config_read_sampling(config, fields, &SAMPLING_KEYS);
}
