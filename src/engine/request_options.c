#include "engine/request_options.h"

#include <float.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/error.h"
#include "base/options.h"
#include "base/sizes.h"
#include "models/model.h"

#define REFUSE(field, ...) KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, field, __VA_ARGS__)

static const float LARGEST_BIAS = 100;

/* 53 bits, so that the seed survives a trip through any JSON reader. A sandbox may withhold
 * entropy, and keel_request_defaults cannot fail. */
static uint64_t fresh_seed(void) {
    uint64_t seed;
    if (getentropy(&seed, sizeof seed) != 0) {
        struct timespec now;
        timespec_get(&now, TIME_UTC);
        seed = (uint64_t)now.tv_sec << 30 | (uint64_t)now.tv_nsec;
    }
    return seed % ((uint64_t)1 << DBL_MANT_DIG);
}

void keel_request_defaults(const keel_model *model, keel_request_options *options, size_t size) {
    const kl_sampling_defaults *sampling = kl_model_sampling_defaults(model);
    const keel_request_options defaults = {
        .size = size,
        .max_tokens = INT32_MAX,
        .n = 1,
        .seed = fresh_seed(),
        .temperature = sampling->temperature,
        .top_k = sampling->top_k,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .repetition_penalty = sampling->repetition_penalty,
    };
    memset(options, 0, size);
    memcpy(options, &defaults, KL_MIN(size, sizeof defaults));
}

static keel_status check_counts(const keel_request_options *options, keel_error *error) {
    const struct {
        const char *field;
        int32_t value, least, most;
    } counts[] = {
        {"max_tokens", options->max_tokens, 0, INT32_MAX},
        {"n", options->n, 1, KEEL_MAX_CHOICES},
        {"first_choice", options->first_choice, 0, KEEL_MAX_CHOICES - 1},
        {"top_k", options->top_k, 0, INT32_MAX},
        {"top_logprobs", options->top_logprobs, 0, KEEL_MAX_TOP_LOGPROBS},
    };
    for (size_t i = 0; i < KL_COUNT(counts); i++) {
        if (counts[i].value < counts[i].least || counts[i].value > counts[i].most) {
            return REFUSE(counts[i].field, "%s must be from %d to %d, not %d", counts[i].field,
                          counts[i].least, counts[i].most, counts[i].value);
        }
    }
    if (options->top_logprobs && !options->logprobs && !options->prompt_logprobs) {
        return REFUSE("top_logprobs", "top_logprobs needs logprobs or prompt_logprobs");
    }
    return KEEL_OK;
}

static keel_status check_sampling(const keel_request_options *options, keel_error *error) {
    const struct {
        const char *field;
        float value, least, most;
        const char *range;
    } numbers[] = {
        {"temperature", options->temperature, 0, FLT_MAX, "finite and at least 0"},
        {"top_p", options->top_p, 0, 1, "from 0 to 1"},
        {"min_p", options->min_p, 0, 1, "from 0 to 1"},
        {"repetition_penalty", options->repetition_penalty, FLT_MIN, FLT_MAX, "finite and above 0"},
        {"presence_penalty", options->presence_penalty, -2, 2, "from -2 to 2"},
        {"frequency_penalty", options->frequency_penalty, -2, 2, "from -2 to 2"},
    };
    for (size_t i = 0; i < KL_COUNT(numbers); i++) {
        if (!(numbers[i].value >= numbers[i].least && numbers[i].value <= numbers[i].most)) {
            return REFUSE(numbers[i].field, "%s must be %s, not %g", numbers[i].field,
                          numbers[i].range, numbers[i].value);
        }
    }
    return KEEL_OK;
}

static keel_status check_list(const char *field, const void *list, size_t count, size_t limit,
                              keel_error *error) {
    if (count > limit) {
        return REFUSE(field, "%s may have at most %zu entries, not %zu", field, limit, count);
    }
    if (count && !list) return REFUSE(field, "%s is NULL but its count is %zu", field, count);
    return KEEL_OK;
}

static keel_status check_token(const kl_request_setting *setting, const char *field, int32_t token,
                               keel_error *error) {
    if (token >= 0 && token < setting->vocabulary) return KEEL_OK;
    return REFUSE(field, "%s has token %d, but the model's tokens are 0 to %d", field, token,
                  setting->vocabulary - 1);
}

static keel_status check_tokens(const kl_request_setting *setting, const char *field,
                                const int32_t *tokens, size_t count, size_t limit,
                                keel_error *error) {
    KL_TRY(check_list(field, tokens, count, limit, error));
    for (size_t i = 0; i < count; i++) KL_TRY(check_token(setting, field, tokens[i], error));
    return KEEL_OK;
}

static keel_status check_prompt(const kl_request_setting *setting,
                                const keel_request_options *options, keel_error *error) {
    const size_t count = options->prompt_count, limit = (size_t)setting->max_model_len;
    const int32_t model_limit = keel_model_get_info(setting->model)->context_length;
    if (!count) return REFUSE("prompt", "the prompt is empty");
    if (count > limit) {
        return REFUSE("prompt",
                      "the prompt has %zu tokens but the context holds %zu (--max-model-len, which "
                      "for this model can be at most %d)",
                      count, limit, model_limit);
    }
    return check_tokens(setting, "prompt", options->prompt, count, limit, error);
}

static keel_status check_marks(const keel_request_options *options, keel_error *error) {
    KL_TRY(check_list("marks", options->marks, options->mark_count, KEEL_MAX_MARKS, error));
    for (size_t i = 0; i < options->mark_count; i++) {
        if (options->marks[i] < 0 || (size_t)options->marks[i] > options->prompt_count) {
            return REFUSE("marks",
                          "marks[%zu] must be from 0 to the prompt's length of %zu, not %d", i,
                          options->prompt_count, options->marks[i]);
        }
    }
    return KEEL_OK;
}

static keel_status check_bias(const kl_request_setting *setting,
                              const keel_request_options *options, keel_error *error) {
    KL_TRY(check_list("logit_bias", options->logit_bias, options->logit_bias_count,
                      KEEL_MAX_LOGIT_BIASES, error));
    for (size_t i = 0; i < options->logit_bias_count; i++) {
        const keel_logit_bias entry = options->logit_bias[i];
        KL_TRY(check_token(setting, "logit_bias", entry.token, error));
        if (!(entry.bias >= -LARGEST_BIAS && entry.bias <= LARGEST_BIAS)) {
            return REFUSE("logit_bias", "logit_bias for token %d must be from %g to %g, not %g",
                          entry.token, -LARGEST_BIAS, LARGEST_BIAS, entry.bias);
        }
    }
    return KEEL_OK;
}

static keel_status check_length(const char *field, const char *text, keel_error *error) {
    if (strnlen(text, KEEL_MAX_STRING_BYTES + 1) <= KEEL_MAX_STRING_BYTES) return KEEL_OK;
    return REFUSE(field, "a %s string may have at most %d bytes", field, KEEL_MAX_STRING_BYTES);
}

static bool is_utf8(const char *text) {
    return utf8proc_decompose((const utf8proc_uint8_t *)text, 0, NULL, 0, UTF8PROC_NULLTERM) >= 0;
}

static keel_status check_stops(const kl_request_setting *setting,
                               const keel_request_options *options, keel_error *error) {
    KL_TRY(check_list("stop", options->stop, options->stop_count, KEEL_MAX_STOP_STRINGS, error));
    for (size_t i = 0; i < options->stop_count; i++) {
        const char *stop = options->stop[i];
        if (!stop || !*stop) return REFUSE("stop", "stop[%zu] is empty", i);
        KL_TRY(check_length("stop", stop, error));
        if (!is_utf8(stop)) return REFUSE("stop", "stop[%zu] is not valid UTF-8", i);
    }
    if (options->stop_count && !setting->tokenizer) {
        return REFUSE("stop", "this model has no tokenizer, so there is no text for a stop string "
                              "to match; use stop_token_ids");
    }
    return check_tokens(setting, "stop_token_ids", options->stop_token_ids,
                        options->stop_token_count, KEEL_MAX_STOP_TOKENS, error);
}

/* Whether the choice can have given these tokens shows only as it takes them. */
static keel_status check_resumed(const kl_request_setting *setting,
                                 const keel_request_options *options, keel_error *error) {
    if (options->resume_token_count && options->n != 1)
        return REFUSE("resume_token_ids", "resume_token_ids are one choice's, so n must be 1");
    return check_tokens(setting, "resume_token_ids", options->resume_token_ids,
                        options->resume_token_count, (size_t)setting->max_model_len, error);
}

static keel_status check_embedding(const keel_model_info *model,
                                   const keel_request_options *options, keel_error *error) {
    if (!options->embedding) {
        if (options->embedding_size)
            return REFUSE("embedding_size", "embedding_size needs embedding");
        if (!model->lacks_head) return KEEL_OK;
        return KL_FAIL(error, KEEL_UNSUPPORTED,
                       "this model has no head, so it only gives embeddings");
    }
    if (options->embedding_size < 0 || options->embedding_size > model->hidden_size) {
        return REFUSE("embedding_size",
                      "an embedding of this model has from 1 to %d values, not %d",
                      model->hidden_size, options->embedding_size);
    }
    if (options->n != 1 || options->prompt_logprobs || options->grammar) {
        return REFUSE("embedding",
                      "embedding does not go with n above 1, prompt_logprobs or a grammar");
    }
    return KEEL_OK;
}

keel_status kl_read_request_options(const kl_request_setting *setting,
                                    const keel_request_options *given,
                                    keel_request_options *options, keel_error *error) {
    keel_request_defaults(setting->model, options, sizeof *options);
    KL_TRY(kl_copy_options(options, sizeof *options, given, error));
    if (options->reply_format) {
        if (options->grammar) return REFUSE("grammar", "grammar does not go with reply_format");
        options->grammar = keel_reply_format_get_grammar(options->reply_format);
    }
    KL_TRY(check_prompt(setting, options, error));
    KL_TRY(check_marks(options, error));
    KL_TRY(check_counts(options, error));
    KL_TRY(check_sampling(options, error));
    KL_TRY(check_bias(setting, options, error));
    KL_TRY(check_stops(setting, options, error));
    KL_TRY(check_resumed(setting, options, error));
    if (options->cache_salt) KL_TRY(check_length("cache_salt", options->cache_salt, error));
    const keel_model_info *model = keel_model_get_info(setting->model);
    KL_TRY(check_embedding(model, options, error));
    if (options->embedding && !options->embedding_size)
        options->embedding_size = model->hidden_size;
    const int32_t room =
        options->embedding ? 0 : setting->max_model_len - (int32_t)options->prompt_count;
    options->max_tokens = KL_MIN(options->max_tokens, room);
    options->score_resumed |= options->prompt_logprobs;
    options->top_logprobs = KL_MIN(options->top_logprobs, setting->vocabulary);
    return KEEL_OK;
}
