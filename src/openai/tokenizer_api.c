/* The routes that only tokenize: /tokenize, /detokenize, /tokenizer_info, count_tokens and render.
 */
#include "openai/request.h"
#include "openai/translation.h"

static const keel_tokenizer *require_tokenizer(const openai_service *service, openai_error *error) {
    const keel_tokenizer *tokenizer;
    keel_error cause;
    if (keel_model_get_tokenizer(service->model, &tokenizer, &cause) != KEEL_OK) {
        fail_from_library(error, &cause, NULL);
        return NULL;
    }
    if (!tokenizer) {
        openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, NULL, "this model has no tokenizer");
    }
    return tokenizer;
}

static void write_token_text(buffer *out, const keel_tokenizer *tokenizer, int32_t token) {
    size_t length;
    const char *bytes = keel_tokenizer_token_bytes(tokenizer, token, &length);
    if (bytes) {
        buffer_string(out, bytes, length);
    } else {
        buffer_text(out, "null");
    }
}

static void write_tokens(buffer *out, const openai_service *service, const request *parsed,
                         bool with_texts) {
    const buffer *ids = &parsed->prompts[0].ids;
    buffer_format(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":[", id_count(ids),
                  keel_engine_get_info(service->engine)->max_model_len);
    buffer_ids(out, ids_in(ids), id_count(ids));
    buffer_text(out, with_texts ? "],\"token_strs\":[" : "],\"token_strs\":null}");
    if (!with_texts) return;
    for (size_t i = 0; i < id_count(ids); i++) {
        buffer_comma(out);
        write_token_text(out, parsed->tokenizer, ids_in(ids)[i]);
    }
    buffer_text(out, "]}");
}

/* The body is read as a request for a completion, so the ids are those that it would run on. */
bool openai_tokenize(const openai_service *service, json_t *body, buffer *out,
                     openai_error *error) {
    if (!require_tokenizer(service, error)) return false;
    const json_t *prompt = given_field(body, "prompt");
    const json_t *with_texts = given_field(body, "return_token_strs");
    if (prompt && !json_is_string(prompt)) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "prompt", "prompt must be a string");
    }
    if (with_texts && !json_is_boolean(with_texts)) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "return_token_strs",
                           "return_token_strs must be true or false");
    }
    request parsed = {0};
    openai_route route = given_field(body, "messages") ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    bool valid = request_parse_prompts(&parsed, service, route, body, error);
    if (valid) write_tokens(out, service, &parsed, json_is_true(with_texts));
    request_free(&parsed);
    return valid;
}

static bool write_text(buffer *out, const keel_tokenizer *tokenizer, const buffer *ids,
                       int32_t vocabulary, openai_error *error) {
    for (size_t i = 0; i < id_count(ids); i++) {
        int32_t id = ids_in(ids)[i];
        if (id < vocabulary || id < keel_tokenizer_size(tokenizer)) continue;
        return openai_fail(error, OPENAI_INVALID_VALUE, "tokens",
                           "element %zu of tokens, %d, is outside the vocabulary", i, id);
    }
    keel_error cause;
    char *text;
    size_t length;
    if (keel_tokenizer_decode(tokenizer, ids_in(ids), id_count(ids), 0, &text, &length, &cause)) {
        return fail_from_library(error, &cause, "tokens");
    }
    buffer_text(out, "{\"prompt\":");
    buffer_string(out, text, length);
    buffer_text(out, "}");
    keel_free(text);
    return true;
}

bool openai_detokenize(const openai_service *service, const json_t *body, buffer *out,
                       openai_error *error) {
    const keel_tokenizer *tokenizer = require_tokenizer(service, error);
    if (!tokenizer) return false;
    buffer ids = {0};
    int32_t vocabulary = keel_model_get_info(service->model)->vocabulary_size;
    bool valid = read_token_ids(given_field(body, "tokens"), "tokens", &ids, error) &&
                 write_text(out, tokenizer, &ids, vocabulary, error);
    buffer_free(&ids);
    return valid;
}

bool openai_tokenizer_info(const openai_service *service, buffer *out, openai_error *error) {
    static const char *const roles[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    const keel_tokenizer *tokenizer = require_tokenizer(service, error);
    if (!tokenizer) return false;
    buffer_text(out, "{\"tokenizer_class\":\"PreTrainedTokenizerFast\"");
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++) {
        buffer_key(out, roles[i]);
        write_token_text(out, tokenizer, keel_tokenizer_special_token(tokenizer, roles[i]));
    }
    const keel_chat_template *chat_template;
    bool has_template = !keel_model_get_chat_template(service->model, &chat_template, NULL);
    buffer_member(out, "chat_template",
                  has_template ? keel_chat_template_source(chat_template) : NULL);
    buffer_text(out, "}");
    return true;
}

bool openai_count_tokens(const openai_service *service, json_t *body, buffer *out,
                         openai_error *error) {
    translation translated = {0};
    request parsed = {0};
    bool valid = translate(&translated, OPENAI_MESSAGES, body, error) &&
                 request_parse_prompts(&parsed, service, OPENAI_CHAT, translated.chat, error);
    if (valid) buffer_format(out, "{\"input_tokens\":%zu}", id_count(&parsed.prompts[0].ids));
    if (!valid) translation_explain(&translated, error);
    request_free(&parsed);
    translation_free(&translated);
    return valid;
}

/* A completion has a list, since it may have several prompts. */
static void write_rendering(buffer *out, const openai_service *service, const request *parsed) {
    const bool listed = parsed->route == OPENAI_COMPLETIONS;
    if (listed) buffer_text(out, "[");
    for (size_t i = 0; i < parsed->prompt_count; i++) {
        buffer_comma(out);
        buffer_text(out, "{");
        buffer_member(out, "model", service->model_name);
        buffer_text(out, ",\"token_ids\":[");
        buffer_ids(out, ids_in(&parsed->prompts[i].ids), id_count(&parsed->prompts[i].ids));
        buffer_text(out, "]}");
    }
    if (listed) buffer_text(out, "]");
}

bool openai_render(const openai_service *service, openai_route route, json_t *body, buffer *out,
                   openai_error *error) {
    translation translated = {0};
    request parsed = {.context = (size_t)keel_engine_get_info(service->engine)->max_model_len};
    const bool valid =
        route == OPENAI_RESPONSES
            ? translate(&translated, route, body, error) &&
                  request_parse_prompts(&parsed, service, OPENAI_CHAT, translated.chat, error)
            : request_parse_prompts(&parsed, service, route, body, error);
    if (valid) write_rendering(out, service, &parsed);
    if (!valid) translation_explain(&translated, error);
    request_free(&parsed);
    translation_free(&translated);
    return valid;
}
