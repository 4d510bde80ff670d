#include "openai/request.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_COMPLETION_TOKENS = 16 };

/* A double holds every whole number below this. */
static const uint64_t EXACT_LIMIT = UINT64_C(1) << DBL_MANT_DIG;

keel_request_options openai_default_options(const keel_model *model,
                                            const openai_defaults *defaults) {
    keel_request_options options;
    keel_request_defaults(model, &options, sizeof options);
    if (defaults->max_tokens >= 0) options.max_tokens = defaults->max_tokens;
    if (defaults->top_k >= 0) options.top_k = defaults->top_k;
    if (defaults->temperature >= 0) options.temperature = defaults->temperature;
    if (defaults->top_p >= 0) options.top_p = defaults->top_p;
    options.seed %= EXACT_LIMIT;
    if (defaults->seed.given) options.seed = defaults->seed.value;
    return options;
}

static bool read_seed(const json_t *value, request_prompt *prompt) {
    /* Data frames export 1 as 1.0, which is unambiguous as long as a double is exact. */
    double real = json_real_value(value);
    bool exact = json_is_real(value) && real == floor(real) && fabs(real) < (double)EXACT_LIMIT;
    if (exact || json_is_integer(value)) {
        json_int_t seed = exact ? (json_int_t)real : json_integer_value(value);
        prompt->seed = (uint64_t)seed;
        prompt->negative_seed = seed < 0;
        return true;
    }
    const char *text = json_string_value(value);
    if (!text || strlen(text) != json_string_length(value)) return false;
    prompt->negative_seed = text[0] == '-';
    return openai_parse_seed(text, &prompt->seed);
}

/* To vLLM and llama.cpp -1 means no seed, and some clients send it unless they are given one. */
static const json_t *given_seed(const json_t *body) {
    const json_t *seed = given_field(body, "seed");
    request_prompt read;
    bool none = read_seed(seed, &read) && read.negative_seed && read.seed == UINT64_MAX;
    return none ? NULL : seed;
}

/* Under one seed a prompt gets what it would get alone. Unseeded prompts each need their own, or
 * equal prompts would get equal samples, so a list of seeds is what replays them. */
static bool read_seeds(request *parsed, const openai_service *service, const json_t *body,
                       openai_error *error) {
    const json_t *seed = given_seed(body);
    bool listed = json_is_array(seed);
    if (listed && json_array_size(seed) != parsed->prompt_count) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "seed",
                           "a list of seeds needs one for each prompt: %zu, not %zu",
                           parsed->prompt_count, json_array_size(seed));
    }
    parsed->one_seed = seed ? !listed : service->defaults.seed.given || parsed->prompt_count == 1;
    for (size_t i = 0; i < parsed->prompt_count; i++) {
        request_prompt *prompt = &parsed->prompts[i];
        if (!seed) {
            prompt->seed = openai_default_options(service->model, &service->defaults).seed;
        } else if (!read_seed(listed ? json_array_get(seed, i) : seed, prompt)) {
            return openai_fail(error, OPENAI_INVALID_VALUE, "seed",
                               "seed must be a whole number from -2^63 to 2^64 - 1");
        }
    }
    return true;
}

/* Checks the fields that depend on one another. */
static bool check_combinations(request *parsed, const json_t *body, openai_error *error) {
    const json_t *best_of = given_field(body, "best_of");
    double candidates = json_number_value(best_of);
    if (best_of && candidates != 1 && candidates != parsed->options.n) {
        return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, "best_of",
                           "best_of is not supported unless it equals n");
    }
    if (parsed->options.top_logprobs && !parsed->options.logprobs) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "top_logprobs",
                           "top_logprobs needs logprobs to be true");
    }
    if (json_object_size(given_field(body, "stream_options")) && !parsed->stream) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "stream_options",
                           "stream_options needs stream to be true");
    }
    if (parsed->continue_final_message &&
        json_is_true(given_field(body, "add_generation_prompt"))) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "continue_final_message",
                           "continue_final_message and add_generation_prompt cannot both be true");
    }
    return true;
}

bool request_parse_prompts(request *parsed, const openai_service *service, openai_route route,
                           json_t *body, openai_error *error) {
    keel_error cause;
    if (keel_model_get_tokenizer(service->model, &parsed->tokenizer, &cause) != KEEL_OK) {
        return fail_from_library(error, &cause, NULL);
    }
    keel_request_options *options = &parsed->options;
    *options = openai_default_options(service->model, &service->defaults);
    if (route == OPENAI_COMPLETIONS && service->defaults.max_tokens < 0) {
        options->max_tokens = DEFAULT_COMPLETION_TOKENS;
    }
    parsed->route = route;
    parsed->add_special_tokens = route != OPENAI_CHAT;
    parsed->thinking_budget = parsed->choice_index = -1;
    options->embedding = route == OPENAI_EMBEDDINGS;
    parsed->add_generation_prompt = true;
    if (!read_fields(parsed, body, error) || !check_combinations(parsed, body, error)) return false;
    options->prompt_logprobs = parsed->echo && (options->logprobs || options->logits_hash);
    return read_prompts(parsed, service->model, body, error) &&
           read_seeds(parsed, service, body, error);
}

static void free_prompt(request_prompt *prompt) {
    buffer_free(&prompt->ids);
    buffer_free(&prompt->text);
    keel_free(prompt->marks);
}

static bool check_resumption(const request *parsed, const openai_service *service,
                             const json_t *body, openai_error *error) {
    if (!parsed->options.resume_token_count) return true;
    if (parsed->choice_index < 0 && (parsed->prompt_count > 1 || parsed->options.n > 1)) {
        return openai_fail(error, OPENAI_MISSING_PARAMETER, "choice_index",
                           "resume_token_ids needs choice_index, the index of their choice");
    }
    return parsed->options.temperature == 0 || given_seed(body) || service->defaults.seed.given ||
           openai_fail(error, OPENAI_MISSING_PARAMETER, "seed",
                       "resume_token_ids needs the seed that the stream's first chunk gave");
}

/* Leaves a request for one choice of one prompt, if that is all that is wanted. */
static bool narrow_to_choice(request *parsed, openai_error *error) {
    if (parsed->choice_index < 0) return true;
    const int32_t n = parsed->options.n;
    const size_t kept = (size_t)(parsed->choice_index / n);
    if (kept >= parsed->prompt_count) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "choice_index",
                           "choice_index must be below %zu, the number of prompts times n",
                           parsed->prompt_count * (size_t)n);
    }
    for (size_t i = 0; i < parsed->prompt_count; i++) {
        if (i != kept) free_prompt(&parsed->prompts[i]);
    }
    parsed->prompts[0] = parsed->prompts[kept];
    parsed->prompt_count = 1;
    parsed->one_seed = true;
    parsed->options.first_choice = parsed->choice_index % n;
    parsed->options.n = 1;
    return true;
}

bool request_read(request *parsed, const openai_service *service, openai_route route, json_t *body,
                  openai_error *error) {
    parsed->context = (size_t)keel_engine_get_info(service->engine)->max_model_len;
    return request_parse_prompts(parsed, service, route, body, error) &&
           check_resumption(parsed, service, body, error) && narrow_to_choice(parsed, error) &&
           (route == OPENAI_EMBEDDINGS || read_reply_shape(parsed, body, error));
}

bool request_parse(request *parsed, const openai_service *service, openai_route route, json_t *body,
                   openai_error *error) {
    return request_read(parsed, service, route, body, error) &&
           compile_reply_shape(parsed, service->model, error);
}

void request_free(request *parsed) {
    reply_shape_free(&parsed->shape);
    keel_reply_format_destroy(parsed->format);
    keel_grammar_release(parsed->grammar);
    for (size_t i = 0; i < parsed->prompt_count; i++) free_prompt(&parsed->prompts[i]);
    free(parsed->prompts);
    buffer_free(&parsed->stop_text);
    buffer_free(&parsed->stops);
    buffer_free(&parsed->stop_ids);
    buffer_free(&parsed->biases);
    buffer_free(&parsed->cache_salt);
    buffer_free(&parsed->resumed_ids);
}
