/* A request's body, checked and tokenized. */
#ifndef KEEL_OPENAI_REQUEST_H
#define KEEL_OPENAI_REQUEST_H

#include "openai/openai.h"

typedef struct request_prompt {
    buffer ids;     /* int32_t */
    buffer text;    /* kept only for echo */
    int32_t *marks; /* a chat's, from the library */
    size_t mark_count;
    uint64_t seed;
    bool negative_seed; /* how the request spelled it */
} request_prompt;

/* What a reply may be, from when it is read until it is compiled. */
typedef struct reply_shape {
    char *tools, *answer;     /* JSON as in keel_reply_options, or NULL */
    const char *answer_param; /* the field that asked for `answer` */
    keel_tool_choice tool_choice;
    buffer allowed_tools; /* char *, each allocated */
} reply_shape;

typedef struct request {
    openai_route route;              /* never one that is translated */
    const keel_tokenizer *tokenizer; /* NULL if the model has none */
    request_prompt *prompts;
    size_t prompt_count;
    bool one_seed; /* all prompts have the same */

    /* Everything but the prompt, its marks, the seed and the callback. It points into the buffers.
     */
    keel_request_options options;
    buffer stop_text, stops, stop_ids, biases, cache_salt, resumed_ids;
    int32_t choice_index; /* of the one choice that is wanted, or -1 for all */

    reply_shape shape;
    keel_reply_format *format; /* of a chat */
    keel_grammar *grammar;     /* of a completion */
    int32_t thinking_budget;   /* or -1 */
    bool single_call, keep_reasoning_in_content;

    bool base64, echo, return_token_ids, return_tokens_as_token_ids;
    bool stream, include_usage, continuous_usage_stats;

    /* How the prompts were made. */
    size_t context; /* a text far beyond so many tokens is refused half read; 0 to read any */
    bool add_special_tokens, add_generation_prompt, continue_final_message;
    bool parse_control_tokens, hoist_system_messages;
} request;

/* Fills in a zeroed request. Free it whether or not this succeeds. */
bool request_parse(request *parsed, const openai_service *service, openai_route route, json_t *body,
                   openai_error *error);

/* All of that but compile_reply_shape, which no longer needs the body. */
bool request_read(request *parsed, const openai_service *service, openai_route route, json_t *body,
                  openai_error *error);

/* Only as much of that as gives the prompts. `context` may have been set. */
bool request_parse_prompts(request *parsed, const openai_service *service, openai_route route,
                           json_t *body, openai_error *error);
void request_free(request *parsed);

/* The steps of request_parse: the options over their defaults, the prompts, then what the
 * reply may be. */
bool read_fields(request *parsed, json_t *body, openai_error *error);
bool read_prompts(request *parsed, keel_model *model, const json_t *body, openai_error *error);
bool read_reply_shape(request *parsed, const json_t *body, openai_error *error);
bool compile_reply_shape(request *parsed, keel_model *model, openai_error *error);

void reply_shape_free(reply_shape *shape);

/* The field that holds the prompts. */
const char *prompt_field(const request *parsed);

const char *skip_byte_order_mark(const char *text, size_t length);

/* Whether a value is absent, null, false or has a length of 0. */
bool is_empty_value(const json_t *value);

/* Writes a value with these flags of Jansson's, or null for NULL. */
void write_json(buffer *out, const json_t *value, size_t flags);

/* Appends the elements of a JSON array to `ids` unless one cannot be a token id. */
bool read_token_ids(const json_t *array, const char *param, buffer *ids, openai_error *error);

static inline const int32_t *ids_in(const buffer *ids) {
    return (const int32_t *)ids->data;
}

static inline size_t id_count(const buffer *ids) {
    return ids->length / sizeof(int32_t);
}

/* Fills in `error` and returns false. `param` counts only if the request is at fault. */
bool fail_from_library(openai_error *error, const keel_error *cause, const char *param);

#endif
