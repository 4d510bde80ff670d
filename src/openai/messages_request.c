/* The body of Anthropic's /v1/messages. */
#include <stdio.h>
#include <string.h>

#include "openai/request.h"
#include "openai/translation.h"

/* Claude Code sends this as the first system block. It changes with every request, so it would
 * defeat the prefix cache, and it says nothing to a model. */
static const char BILLING_HEADER[] = "x-anthropic-billing-header:";

/* No template has a place for a result's is_error, so its text says it. */
static const char FAILED_CALL[] = "Error: the call failed.";

/* Content is a string or a list of blocks. */
static size_t block_count(const json_t *content) {
    return json_is_array(content) ? json_array_size(content) : content != NULL;
}

static json_t *block_at(json_t *content, size_t index) {
    return json_is_array(content) ? json_array_get(content, index) : content;
}

/* NULL unless the block is text. */
static json_t *text_of(json_t *block) {
    const bool names_tool = is_word(given_field(block, "type"), "tool_reference");
    json_t *text =
        json_is_string(block) ? block : given_field(block, names_tool ? "tool_name" : "text");
    return json_is_string(text) ? text : NULL;
}

static bool refuse_block(openai_error *error, const char *param, const char *place,
                         const json_t *block) {
    const char *type = json_string_value(given_field(block, "type"));
    return openai_fail(error, OPENAI_INVALID_VALUE, param,
                       "%s has a block of the type '%.64s' that Keel cannot read; only text and "
                       "tools are supported",
                       place, type ? type : "");
}

static bool refuse_message_block(openai_error *error, size_t index, const json_t *block) {
    char place[32];
    snprintf(place, sizeof place, "messages[%zu]", index);
    return refuse_block(error, "messages", place, block);
}

static bool refuse_message(openai_error *error, size_t index, const char *why) {
    return openai_fail(error, OPENAI_INVALID_VALUE, "messages", "messages[%zu] %s", index, why);
}

/* ---- Blocks ---- */

static void add_text(translation *self, json_t *message, json_t *text) {
    const char *bytes = json_string_value(text);
    const bool is_billed = is_word(given_field(message, "role"), "system") &&
                           strncmp(bytes, BILLING_HEADER, strlen(BILLING_HEADER)) == 0;
    if (!is_billed) {
        translation_add_text(self, message, json_incref(text));
    } else if (strchr(bytes, '\n')) {
        translation_add_text(self, message, json_string(strchr(bytes, '\n') + 1));
    }
}

/* Gives the first block that is no text, or NULL if all were added. */
static const json_t *add_texts(translation *self, json_t *message, json_t *content) {
    for (size_t i = 0; i < block_count(content); i++) {
        json_t *block = block_at(content, i);
        if (!text_of(block)) return block;
        add_text(self, message, text_of(block));
    }
    return NULL;
}

static bool add_result(translation *self, const json_t *block, size_t index, openai_error *error) {
    json_t *result = translation_add_result(self, given_field(block, "tool_use_id"));
    if (json_is_true(given_field(block, "is_error")) ||
        is_word(given_field(block, "status"), "failed"))
        translation_add_text(self, result, json_string(FAILED_CALL));
    const json_t *unread = add_texts(self, result, given_field(block, "content"));
    return !unread || refuse_message_block(error, index, unread);
}

static bool add_call(translation *self, const json_t *block, size_t index, openai_error *error) {
    json_t *name = given_field(block, "name");
    if (!json_is_string(name)) return refuse_message(error, index, "has a tool_use with no name");
    translation_add_call(self, given_field(block, "id"), json_incref(name),
                         json_incref(given_field(block, "input")));
    return true;
}

/* What only Anthropic can read, and the calls and results of the tools that it runs itself. */
static bool is_skipped(const json_t *type) {
    return is_word(type, "redacted_thinking") || has_suffix(type, "_tool_use") ||
           has_suffix(type, "_tool_result");
}

static bool check_speaker(const json_t *type, const char *role, size_t index, openai_error *error) {
    const bool is_assistants = is_word(type, "tool_use") || is_word(type, "thinking");
    const char *speaker = is_assistants                  ? "assistant"
                          : is_word(type, "tool_result") ? "user"
                                                         : role;
    return strcmp(role, speaker) == 0 ||
           openai_fail(error, OPENAI_INVALID_VALUE, "messages",
                       "messages[%zu] has a %s block, so its role must be %s", index,
                       json_string_value(type), speaker);
}

/* Results are added apart from the other blocks. */
static bool add_block(translation *self, json_t *block, const char *role, size_t index,
                      openai_error *error) {
    const json_t *type = given_field(block, "type");
    if (!check_speaker(type, role, index, error)) return false;
    if (is_word(type, "tool_result") || is_skipped(type)) return true;
    if (is_word(type, "tool_use")) return add_call(self, block, index, error);
    if (is_word(type, "thinking"))
        return translation_add_thought(self, given_field(block, "thinking"), "messages", index,
                                       error);
    json_t *text = text_of(block);
    if (!text) return refuse_message_block(error, index, block);
    if (json_string_length(text)) add_text(self, translation_turn(self, role), text);
    return true;
}

/* ---- Turns ---- */

static const json_t *role_at(const json_t *messages, size_t index) {
    return given_field(json_array_get(messages, index), "role");
}

static json_t *content_at(const json_t *messages, size_t index) {
    return given_field(json_array_get(messages, index), "content");
}

static bool check_messages(const json_t *messages, openai_error *error) {
    if (!json_array_size(messages))
        return openai_fail(error, OPENAI_MISSING_PARAMETER, "messages",
                           "the request has no messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *role = role_at(messages, i);
        if (!is_word(role, "user") && !is_word(role, "assistant") && !is_word(role, "system"))
            return refuse_message(error, i, "must have the role user, assistant or system");
        if (!content_at(messages, i)) return refuse_message(error, i, "must have content");
    }
    return true;
}

static bool add_results(translation *self, json_t *content, size_t index, openai_error *error) {
    for (size_t i = 0; i < block_count(content); i++) {
        const json_t *block = block_at(content, i);
        if (is_word(given_field(block, "type"), "tool_result") &&
            !add_result(self, block, index, error))
            return false;
    }
    return true;
}

static bool add_blocks(translation *self, json_t *content, const char *role, size_t index,
                       openai_error *error) {
    for (size_t i = 0; i < block_count(content); i++) {
        if (!add_block(self, block_at(content, i), role, index, error)) return false;
    }
    return true;
}

/* The messages from `first` to before `end` have one role. The results of tools in them become
 * messages of their own, before the rest. */
static bool add_turn(translation *self, const json_t *messages, size_t first, size_t end,
                     openai_error *error) {
    const char *role = json_string_value(role_at(messages, first));
    const size_t count_before = json_array_size(self->messages);
    for (size_t i = first; i < end; i++) {
        if (!add_results(self, content_at(messages, i), i, error)) return false;
    }
    for (size_t i = first; i < end; i++) {
        if (!add_blocks(self, content_at(messages, i), role, i, error)) return false;
    }
    /* An empty turn of the user's still asks for a new reply. Some templates refuse the
     * assistant's. */
    if (json_array_size(self->messages) == count_before && strcmp(role, "user") == 0)
        translation_turn(self, role);
    return true;
}

static bool add_system(translation *self, json_t *content, openai_error *error) {
    json_t *system = translation_add_message(self, "system");
    const json_t *unread = add_texts(self, system, content);
    if (is_empty_value(given_field(system, "content"))) json_array_clear(self->messages);
    return !unread || refuse_block(error, "system", "system", unread);
}

static bool add_messages(translation *self, const json_t *messages, openai_error *error) {
    if (!check_messages(messages, error)) return false;
    for (size_t first = 0, end = 0; first < json_array_size(messages); first = end) {
        while (json_equal(role_at(messages, end), role_at(messages, first))) end++;
        if (!add_turn(self, messages, first, end, error)) return false;
    }
    const json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    if (is_word(given_field(last, "role"), "assistant") && !given_field(last, "tool_calls"))
        translation_set(self, self->chat, "continue_final_message", json_true());
    return true;
}

/* ---- Settings ---- */

static bool add_tools(translation *self, const json_t *tools, openai_error *error) {
    if (tools && !json_is_array(tools))
        return openai_fail(error, OPENAI_INVALID_VALUE, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = given_field(tool, "type");
        if (type && !is_word(type, "custom")) {
            translation_skip_tool(self, tool);
        } else {
            translation_add_tool(self, (tool_place){.index = i}, given_field(tool, "name"), tool,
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
static bool set_thinking(translation *self, const json_t *thinking, openai_error *error) {
    const json_t *type = given_field(thinking, "type");
    const bool thinks =
        is_word(type, "enabled") || is_word(type, "adaptive") || is_word(type, "between_tools");
    if (thinking && !thinks && !is_word(type, "disabled")) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "thinking",
                           "thinking must be an object whose type is enabled, adaptive, "
                           "between_tools or disabled");
    }
    if (thinking || !given_field(self->chat, "enable_thinking"))
        translation_set(self, self->chat, "enable_thinking", json_boolean(thinks));
    translation_pass(self, "thinking_token_budget", "thinking.budget_tokens",
                     given_field(thinking, "budget_tokens"));
    return true;
}

static void set_format(translation *self, const json_t *body) {
    json_t *format = given_field(given_field(body, "output_config"), "format");
    if (format) {
        translation_pass_format(self, "output_config.format", "output_config.format.schema",
                                format);
    } else {
        translation_pass_format(self, "output_format", "output_format.schema",
                                given_field(body, "output_format"));
    }
}

bool translate_messages(translation *self, json_t *body, openai_error *error) {
    static const char *const own_fields[] = {"system",   "tools",          "tool_choice",
                                             "thinking", "stop_sequences", NULL};
    translation_begin(self, body, own_fields);
    translation_pass(self, "stop", "stop_sequences", given_field(body, "stop_sequences"));
    set_format(self, body);
    return add_system(self, given_field(body, "system"), error) &&
           add_messages(self, given_field(body, "messages"), error) &&
           add_tools(self, given_field(body, "tools"), error) &&
           set_tool_choice(self, given_field(body, "tool_choice"), error) &&
           set_thinking(self, given_field(body, "thinking"), error);
}
