#include "engine/constraint.h"

#include <stdlib.h>

#include "base/error.h"
#include "text/grammar.h"

/* Lists the tokens that stop a choice, and gives their number. */
static size_t list_end_tokens(int32_t *tokens, const kl_request_setting *setting,
                              const keel_request_options *options) {
    const keel_model_info *info = keel_model_get_info(setting->model);
    size_t count = 0;
    for (size_t i = 0; i < options->stop_token_count; i++)
        tokens[count++] = options->stop_token_ids[i];
    for (size_t i = 0; !options->ignore_eos && i <= info->eos_token_count; i++) {
        const int32_t eos =
            i < info->eos_token_count ? info->eos_tokens[i] : setting->tokenizer_eos;
        if (eos >= 0 && eos < setting->vocabulary) tokens[count++] = eos;
    }
    return count;
}

keel_status kl_constraint_init(kl_constraint *constraint, const kl_request_setting *setting,
                               const keel_request_options *options, keel_error *error) {
    *constraint = (kl_constraint){0};
    if (!options->grammar) return KEEL_OK;
    if (kl_grammar_tokenizer(options->grammar) != setting->tokenizer) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "grammar",
                             "the grammar must be compiled for the tokenizer that "
                             "keel_model_get_tokenizer gives for this model");
    }
    const size_t eos_count = keel_model_get_info(setting->model)->eos_token_count + 1;
    int32_t *end_tokens = calloc(options->stop_token_count + eos_count, sizeof *end_tokens);
    if (!end_tokens) return KL_FAIL_MEMORY(error);
    const keel_matcher_options matching = {
        .size = sizeof matching,
        .end_tokens = end_tokens,
        .end_token_count = list_end_tokens(end_tokens, setting, options),
        .vocabulary_size = setting->vocabulary,
    };
    constraint->has_end_tokens = matching.end_token_count > 0;
    const keel_status status =
        keel_matcher_create(options->grammar, &matching, &constraint->matcher, error);
    free(end_tokens);
    KL_TRY(status);
    return keel_matcher_get_mask(constraint->matcher, &constraint->mask, error);
}

void kl_constraint_free(kl_constraint *constraint) {
    keel_matcher_destroy(constraint->matcher);
}
