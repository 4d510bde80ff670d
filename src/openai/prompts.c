/* Turns `prompt`, `input` or `messages` into token ids. */
#include <stdlib.h>
#include <string.h>

#include "openai/request.h"
#include "openai/tool_history.h"
#include "json/json.h"

static bool allocate_prompts(request *parsed, size_t count, openai_error *error) {
    if (count * (size_t)parsed->options.n > OPENAI_MAX_CHOICES) {
        return openai_fail(error, OPENAI_INVALID_VALUE, prompt_field(parsed),
                           "%zu prompts with n = %d make more than %d choices", count,
                           parsed->options.n, OPENAI_MAX_CHOICES);
    }
    parsed->prompts = calloc(count, sizeof *parsed->prompts);
    if (!parsed->prompts) return fail_for_memory(error);
    parsed->prompt_count = count;
    return true;
}

/* A prompt that is only somewhat too long is counted, since that tells a client how much to cut. */
static size_t token_limit(const request *parsed) {
    return 2 * parsed->context;
}

static bool fail_to_encode(const request *parsed, const keel_error *cause, const char *param,
                           openai_error *error) {
    if (strcmp(cause->field, "token_limit") != 0) return fail_from_library(error, cause, param);
    return openai_fail(
        error, OPENAI_CONTEXT_EXCEEDED, param,
        "the prompt has more than %zu tokens but the context holds %zu (--max-model-len)",
        token_limit(parsed), parsed->context);
}

static bool encode(const request *parsed, const char *text, size_t length, bool add_special,
                   buffer *ids, openai_error *error) {
    keel_error cause;
    int32_t *tokens;
    size_t count;
    uint32_t flags = add_special ? KEEL_ENCODE_ADD_SPECIAL : 0;
    if (keel_tokenizer_encode_within(parsed->tokenizer, text, length, flags, token_limit(parsed),
                                     &tokens, &count, &cause)) {
        fail_to_encode(parsed, &cause, prompt_field(parsed), error);
        return false;
    }
    buffer_append(ids, tokens, count * sizeof *tokens);
    keel_free(tokens);
    return !ids->failed || fail_for_memory(error);
}

/* ---- Completions ---- */

static bool read_text_prompt(const request *parsed, const json_t *value, request_prompt *prompt,
                             openai_error *error) {
    if (!parsed->tokenizer) {
        return openai_fail(error, OPENAI_INVALID_VALUE, prompt_field(parsed),
                           "this model has no tokenizer, so a prompt must be a list of token ids");
    }
    const char *text = json_string_value(value);
    size_t length = json_string_length(value);
    if (parsed->echo) buffer_append(&prompt->text, text, length);
    return encode(parsed, text, length, parsed->add_special_tokens, &prompt->ids, error);
}

static bool read_id_prompt(const request *parsed, const json_t *value, request_prompt *prompt,
                           openai_error *error) {
    if (!json_is_array(value)) {
        return openai_fail(error, OPENAI_INVALID_VALUE, prompt_field(parsed),
                           "%s must be a string, a list of token ids, or a list of either",
                           prompt_field(parsed));
    }
    if (!read_token_ids(value, prompt_field(parsed), &prompt->ids, error)) return false;
    if (!parsed->echo || !parsed->tokenizer || !prompt->ids.length) return true;
    keel_error cause;
    char *text;
    size_t length;
    if (keel_tokenizer_decode(parsed->tokenizer, ids_in(&prompt->ids), id_count(&prompt->ids), 0,
                              &text, &length, &cause)) {
        return fail_from_library(error, &cause, prompt_field(parsed));
    }
    buffer_append(&prompt->text, text, length);
    keel_free(text);
    return true;
}

static bool read_completion_prompts(request *parsed, const json_t *value, openai_error *error) {
    const json_t *first = json_array_get(value, 0);
    bool batched = json_is_string(first) || json_is_array(first);
    if (!allocate_prompts(parsed, batched ? json_array_size(value) : 1, error)) return false;
    for (size_t i = 0; i < parsed->prompt_count; i++) {
        const json_t *one = batched ? json_array_get(value, i) : value;
        request_prompt *prompt = &parsed->prompts[i];
        bool read = json_is_string(one) ? read_text_prompt(parsed, one, prompt, error)
                                        : read_id_prompt(parsed, one, prompt, error);
        if (!read) return false;
        if (prompt->text.failed) return fail_for_memory(error);
        /* The engine would refuse it too, but only once all the others are tokenized. */
        if (parsed->prompt_count > 1 && parsed->context &&
            id_count(&prompt->ids) > parsed->context) {
            return openai_fail(error, OPENAI_CONTEXT_EXCEEDED, prompt_field(parsed),
                               "prompt[%zu]: the prompt has %zu tokens but the context holds %zu "
                               "(--max-model-len)",
                               i, id_count(&prompt->ids), parsed->context);
        }
    }
    return true;
}

/* ---- Chat ---- */

/* Appends the tokens inside whatever the tokenizer puts around a text, which a sample shows. */
static bool append_wrapped(const request *parsed, const int32_t *tokens, size_t count, buffer *ids,
                           openai_error *error) {
    buffer bare = {0}, wrapped = {0};
    bool encoded = encode(parsed, "a", 1, false, &bare, error) &&
                   encode(parsed, "a", 1, true, &wrapped, error);
    if (encoded) {
        size_t start = 0;
        while (start + bare.length < wrapped.length &&
               memcmp(wrapped.data + start, bare.data, bare.length) != 0) {
            start += sizeof *tokens;
        }
        size_t end = start + bare.length;
        buffer_append(ids, wrapped.data, start);
        buffer_append(ids, tokens, count * sizeof *tokens);
        buffer_append(ids, wrapped.data + end, wrapped.length - end);
    }
    buffer_free(&bare);
    buffer_free(&wrapped);
    return encoded;
}

static bool encode_chat(request *parsed, const keel_chat_template *chat_template,
                        const keel_chat *chat, openai_error *error) {
    keel_error cause;
    request_prompt *prompt = &parsed->prompts[0];
    int32_t *tokens;
    size_t count;
    if (keel_chat_encode_with_marks(chat_template, chat, &tokens, &count, &prompt->marks,
                                    &prompt->mark_count, &cause)) {
        const char *param = "messages";
        if (strcmp(cause.field, "template_arguments") == 0) param = "chat_template_kwargs";
        if (strcmp(cause.field, "continue_final_message") == 0 || strcmp(cause.field, "tools") == 0)
            param = cause.field;
        return fail_to_encode(parsed, &cause, param, error);
    }
    buffer *ids = &prompt->ids;
    bool appended = true;
    if (parsed->add_special_tokens) {
        appended = append_wrapped(parsed, tokens, count, ids, error);
    } else {
        buffer_append(ids, tokens, count * sizeof *tokens);
    }
    keel_free(tokens);
    return appended && (!ids->failed || fail_for_memory(error));
}

/* The template's variables, with those that fields of the request stand for. */
static bool read_template_arguments(const json_t *body, json_t **arguments, openai_error *error) {
    json_t *given = given_field(body, "chat_template_kwargs"),
           *thinks = given_field(body, "enable_thinking");
    json_t *effort = given_field(body, "reasoning_effort");
    if (is_empty_value(effort)) effort = NULL;
    if (given && !json_is_object(given))
        return openai_fail(error, OPENAI_INVALID_VALUE, "chat_template_kwargs",
                           "chat_template_kwargs must be an object");
    if (thinks && !json_is_boolean(thinks))
        return openai_fail(error, OPENAI_INVALID_VALUE, "enable_thinking",
                           "enable_thinking must be true or false");
    if (effort && !json_is_string(effort))
        return openai_fail(error, OPENAI_INVALID_VALUE, "reasoning_effort",
                           "reasoning_effort must be a string");
    if (effort && !thinks) thinks = json_boolean(!is_word(effort, "none"));
    *arguments = json_pack("{s:O*, s:O*}", "enable_thinking", thinks, "reasoning_effort",
                           is_word(effort, "none") ? NULL : effort);
    return (*arguments && (!given || json_object_update(*arguments, given) == 0)) ||
           fail_for_memory(error);
}

/* The body's messages as the template can take them, in JSON; NULL if there is no memory. */
static char *print_adapted_messages(const json_t *body, keel_tool_format format) {
    const json_t *tools = given_field(body, "tools");
    json_t *messages = adapt_tool_history(given_field(body, "messages"), format);
    bool adapted = messages != NULL;
    if (adapted && format == KEEL_TOOLS_GENERIC && json_array_size(tools))
        adapted = insert_tool_instructions(messages, tools);
    char *text = adapted ? kl_json_print(messages, JSON_COMPACT) : NULL;
    json_decref(messages);
    return text;
}

static bool blames_a_message(const char *explanation) {
    return strncmp(explanation, "messages[", strlen("messages[")) == 0;
}

/* Adapting moves messages, so the place of a fault is taken from those that the client sent. */
static void locate_in_given_messages(const keel_chat_template *chat_template, keel_chat chat,
                                     const json_t *body, openai_error *error) {
    char *given = kl_json_print(given_field(body, "messages"), JSON_COMPACT), *prompt = NULL;
    keel_error cause;
    chat.messages = given;
    if (given && keel_chat_render(chat_template, &chat, &prompt, NULL, &cause) != KEEL_OK &&
        blames_a_message(cause.message))
        fail_from_library(error, &cause, "messages");
    keel_free(prompt);
    free(given);
}

static bool render_chat(request *parsed, const keel_chat_template *chat_template,
                        const json_t *body, const json_t *arguments, openai_error *error) {
    const keel_tool_format format = keel_chat_template_tool_format(chat_template);
    const json_t *tools = given_field(body, "tools");
    const bool passes_tools = !is_empty_value(tools) && format != KEEL_TOOLS_GENERIC;
    char *arguments_text = kl_json_print(arguments, JSON_COMPACT);
    char *tools_text = passes_tools ? kl_json_print(tools, JSON_COMPACT | JSON_ENCODE_ANY) : NULL;
    keel_chat chat = {
        .size = sizeof chat,
        .tools = tools_text,
        .template_arguments = arguments_text,
        .omit_generation_prompt = !parsed->add_generation_prompt || parsed->continue_final_message,
        .continue_final_message = parsed->continue_final_message,
        .parse_control_tokens = parsed->parse_control_tokens,
        .hoist_system_messages = parsed->hoist_system_messages,
        .token_limit = token_limit(parsed),
    };
    char *messages_text = print_adapted_messages(body, format);
    chat.messages = messages_text;
    bool dumped = messages_text && arguments_text && (tools_text || !passes_tools);
    bool encoded =
        dumped ? encode_chat(parsed, chat_template, &chat, error) : fail_for_memory(error);
    if (!encoded && blames_a_message(error->message))
        locate_in_given_messages(chat_template, chat, body, error);
    free(messages_text);
    free(arguments_text);
    free(tools_text);
    return encoded;
}

static bool read_chat_prompt(request *parsed, keel_model *model, const json_t *body,
                             openai_error *error) {
    if (!json_array_size(given_field(body, "messages"))) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "messages",
                           "messages must be a list of at least one message");
    }
    json_t *arguments = NULL;
    const keel_chat_template *chat_template;
    keel_error cause;
    bool valid =
        read_template_arguments(body, &arguments, error) && allocate_prompts(parsed, 1, error);
    if (valid) {
        valid = keel_model_get_chat_template(model, &chat_template, &cause)
                    ? fail_from_library(error, &cause, "messages")
                    : render_chat(parsed, chat_template, body, arguments, error);
    }
    json_decref(arguments);
    return valid;
}

const char *prompt_field(const request *parsed) {
    return parsed->route == OPENAI_CHAT         ? "messages"
           : parsed->route == OPENAI_EMBEDDINGS ? "input"
                                                : "prompt";
}

bool read_prompts(request *parsed, keel_model *model, const json_t *body, openai_error *error) {
    const char *name = prompt_field(parsed);
    const json_t *value = given_field(body, name);
    if (!value) {
        return openai_fail(error, OPENAI_MISSING_PARAMETER, name, "the request has no %s", name);
    }
    return parsed->route == OPENAI_CHAT ? read_chat_prompt(parsed, model, body, error)
                                        : read_completion_prompts(parsed, value, error);
}
