/* The body of Anthropic's /v1/messages. */
#include <string.h>

#include "openai/request.h"
#include "openai/translation.h"

enum { MOST_THOUGHTS = 256 }; /* in one message, which are joined one by one */

/* Claude Code sends this as the first system block. It changes with every request, so it would
 * defeat the prefix cache, and it says nothing to a model. */
static const char BILLING_HEADER[] = "x-anthropic-billing-header:";

static bool refuse_block(openai_error *error, const char *param, const json_t *block) {
    const char *type = json_string_value(given_field(block, "type"));
    return openai_fail(error, OPENAI_INVALID_VALUE, param,
                       "%s has a block of the type '%.64s' that Keel cannot read; only text and "
                       "tools are supported",
                       param, type ? type : "");
}

static bool is_billing_header(const json_t *text) {
    return strncmp(json_string_value(text), BILLING_HEADER, strlen(BILLING_HEADER)) == 0;
}

/* Adds a string, or a block that must be text. */
static bool add_text(translation *self, json_t *message, json_t *block, const char *param,
                     openai_error *error) {
    json_t *text = json_is_string(block) ? block : given_field(block, "text");
    if (!json_is_string(text)) return refuse_block(error, param, block);
    if (is_word(given_field(message, "role"), "system") && is_billing_header(text)) {
        const char *rest = strchr(json_string_value(text), '\n');
        if (!rest) return true;
        text = json_string(rest + 1);
    } else {
        json_incref(text);
    }
    translation_append(self, json_object_get(message, "content"),
                       json_pack("{s:s, s:o}", "type", "text", "text", text));
    return true;
}

/* Content is a string or a list of blocks. */
static size_t block_count(const json_t *content) {
    return json_is_array(content) ? json_array_size(content) : content != NULL;
}

static json_t *block_at(json_t *content, size_t index) {
    return json_is_array(content) ? json_array_get(content, index) : content;
}

static bool add_texts(translation *self, json_t *message, json_t *content, const char *param,
                      openai_error *error) {
    for (size_t i = 0; i < block_count(content); i++) {
        if (!add_text(self, message, block_at(content, i), param, error)) return false;
    }
    return true;
}

static bool add_result(translation *self, const json_t *block, openai_error *error) {
    json_t *result = translation_add_message(self, "tool"), *id = given_field(block, "tool_use_id");
    if (id) translation_set(self, result, "tool_call_id", json_incref(id));
    return add_texts(self, result, given_field(block, "content"), "messages", error);
}

static void add_call(translation *self, json_t *message, const json_t *block) {
    translation_append(self, translation_list(self, message, "tool_calls"),
                       json_pack("{s:O*, s:s, s:{s:O?, s:O*}}", "id", given_field(block, "id"),
                                 "type", "function", "function", "name", given_field(block, "name"),
                                 "arguments", given_field(block, "input")));
}

/* A user's message holds the results of tools, which become messages of their own before it. */
static bool add_message(translation *self, const json_t *given, openai_error *error) {
    json_t *content = given_field(given, "content"), *message = NULL;
    const char *role = json_string_value(given_field(given, "role"));
    if (!role || !content)
        return openai_fail(error, OPENAI_INVALID_VALUE, "messages",
                           "each of the messages must have a role and content");
    size_t thoughts = 0;
    for (size_t i = 0; i < block_count(content); i++) {
        json_t *block = block_at(content, i);
        const json_t *type = given_field(block, "type");
        if (is_word(type, "tool_result")) {
            if (!add_result(self, block, error)) return false;
            continue;
        }
        if (!message) message = translation_add_message(self, role);
        if (is_word(type, "tool_use")) {
            add_call(self, message, block);
        } else if (is_word(type, "thinking") && thoughts++ < MOST_THOUGHTS) {
            translation_add_text(self, message, "reasoning_content",
                                 given_field(block, "thinking"));
        } else if (!is_word(type, "redacted_thinking") &&
                   !add_text(self, message, block, "messages", error)) {
            return false;
        }
    }
    return true;
}

static bool add_messages(translation *self, const json_t *body, openai_error *error) {
    const json_t *messages = given_field(body, "messages");
    json_t *system = translation_add_message(self, "system");
    if (!add_texts(self, system, given_field(body, "system"), "system", error)) return false;
    if (is_empty_value(given_field(system, "content"))) json_array_clear(self->messages);
    if (!json_array_size(messages))
        return openai_fail(error, OPENAI_MISSING_PARAMETER, "messages",
                           "the request has no messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        if (!add_message(self, json_array_get(messages, i), error)) return false;
    }
    const json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    if (is_word(given_field(last, "role"), "assistant") && !given_field(last, "tool_calls"))
        translation_set(self, self->chat, "continue_final_message", json_true());
    return true;
}

static bool add_tools(translation *self, const json_t *tools, openai_error *error) {
    if (tools && !json_is_array(tools))
        return openai_fail(error, OPENAI_INVALID_VALUE, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = given_field(tool, "type");
        if (type && !is_word(type, "custom")) {
            translation_skip_tool(self, tool);
        } else {
            translation_add_tool(self, given_field(tool, "name"), tool,
                                 given_field(tool, "input_schema"));
        }
    }
    return true;
}

static bool set_tool_choice(translation *self, const json_t *choice, openai_error *error) {
    if (!choice) return true;
    json_t *type = given_field(choice, "type"), *chosen;
    if (is_word(type, "tool")) {
        chosen = json_pack("{s:s, s:{s:O?}}", "type", "function", "function", "name",
                           given_field(choice, "name"));
    } else if (is_word(type, "any")) {
        chosen = json_string("required");
    } else if (is_word(type, "auto") || is_word(type, "none")) {
        chosen = json_incref(type);
    } else {
        return openai_fail(error, OPENAI_INVALID_VALUE, "tool_choice",
                           "tool_choice must have the type auto, any, tool or none");
    }
    translation_set(self, self->chat, "tool_choice", chosen);
    translation_set(self, self->chat, "parallel_tool_calls",
                    json_boolean(!json_is_true(given_field(choice, "disable_parallel_tool_use"))));
    return true;
}

/* As with Anthropic, thinking is off unless it is asked for. */
static void set_thinking(translation *self, const json_t *thinking) {
    json_t *budget = given_field(thinking, "budget_tokens");
    if (thinking || !given_field(self->chat, "enable_thinking"))
        translation_set(
            self, self->chat, "enable_thinking",
            json_boolean(thinking && !is_word(given_field(thinking, "type"), "disabled")));
    if (budget) translation_set(self, self->chat, "thinking_token_budget", json_incref(budget));
}

bool translate_messages(translation *self, json_t *body, openai_error *error) {
    static const char *const own_fields[] = {"system",   "tools",          "tool_choice",
                                             "thinking", "stop_sequences", NULL};
    translation_begin(self, body, own_fields);
    if (!add_messages(self, body, error) || !add_tools(self, given_field(body, "tools"), error) ||
        !set_tool_choice(self, given_field(body, "tool_choice"), error)) {
        return false;
    }
    set_thinking(self, given_field(body, "thinking"));
    json_t *stops = given_field(body, "stop_sequences"),
           *format = given_field(given_field(body, "output_config"), "format");
    if (stops) translation_set(self, self->chat, "stop", json_incref(stops));
    if (!format) format = given_field(body, "output_format");
    if (format)
        translation_set(
            self, self->chat, "response_format",
            json_pack("{s:O?, s:O}", "type", given_field(format, "type"), "json_schema", format));
    return true;
}
