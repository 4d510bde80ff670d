/* The body of OpenAI's /v1/responses, without stored state. */
#include <string.h>

#include "openai/request.h"
#include "openai/translation.h"

enum { MOST_PIECES = 256 }; /* of one turn's reasoning, which are joined one by one */

static bool refuse_item(openai_error *error, size_t index, const char *why) {
    return openai_fail(error, OPENAI_INVALID_VALUE, "input", "input[%zu] %s", index, why);
}

/* ---- Tools ---- */

/* The name by which the model knows a function, to be taken over. */
static json_t *full_name(translation *self, const json_t *space, json_t *name) {
    const char *prefix = json_string_value(space);
    if (!json_string_length(space) || !json_is_string(name)) return json_incref(name);
    const bool has_gap = prefix[json_string_length(space) - 1] == '_';
    json_t *joined = json_sprintf("%s%s%s", prefix, has_gap ? "" : "__", json_string_value(name));
    self->failed |= !joined;
    return joined;
}

static void add_tool(translation *self, const json_t *tool, json_t *space) {
    if (!is_word(given_field(tool, "type"), "function")) {
        translation_skip_tool(self, tool);
        return;
    }
    json_t *own_name = given_field(tool, "name"), *name = full_name(self, space, own_name);
    translation_add_tool(self, name, tool, given_field(tool, "parameters"));
    if (json_is_string(space) && json_is_string(name)) {
        if (!self->namespaced) self->namespaced = json_object();
        translation_set(self, self->namespaced, json_string_value(name),
                        json_pack("[OO]", space, own_name));
    }
    json_decref(name);
}

static bool add_tools(translation *self, const json_t *tools, openai_error *error) {
    if (tools && !json_is_array(tools))
        return openai_fail(error, OPENAI_INVALID_VALUE, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *members = given_field(tool, "tools");
        const bool is_namespace = is_word(given_field(tool, "type"), "namespace");
        if (!is_namespace) add_tool(self, tool, NULL);
        for (size_t m = 0; is_namespace && m < json_array_size(members); m++)
            add_tool(self, json_array_get(members, m), given_field(tool, "name"));
    }
    return true;
}

static json_t *chosen_function(translation *self, const json_t *choice) {
    return json_pack(
        "{s:s, s:{s:o?}}", "type", "function", "function", "name",
        full_name(self, given_field(choice, "namespace"), given_field(choice, "name")));
}

static void set_tool_choice(translation *self, const json_t *choice) {
    if (!json_is_object(choice)) return; /* a word passes as it is */
    if (!is_word(given_field(choice, "type"), "allowed_tools")) {
        translation_set(self, self->chat, "tool_choice", chosen_function(self, choice));
        return;
    }
    json_t *subset = json_pack("{s:O?}", "mode", given_field(choice, "mode"));
    const json_t *tools = given_field(choice, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (given_field(tool, "name"))
            translation_append(self, translation_list(self, subset, "tools"),
                               chosen_function(self, tool));
    }
    translation_set(self, self->chat, "tool_choice",
                    json_pack("{s:s, s:o}", "type", "allowed_tools", "allowed_tools", subset));
}

/* ---- Input ---- */

static bool add_content(translation *self, json_t *message, json_t *content, size_t index,
                        openai_error *error) {
    const size_t count = json_is_array(content) ? json_array_size(content) : content != NULL;
    for (size_t i = 0; i < count; i++) {
        json_t *text = content;
        if (json_is_array(content)) {
            const json_t *part = json_array_get(content, i);
            text = given_field(part,
                               is_word(given_field(part, "type"), "refusal") ? "refusal" : "text");
        }
        if (!json_is_string(text))
            return refuse_item(error, index,
                               "holds something other than text; only text is supported");
        translation_append(self, json_object_get(message, "content"),
                           json_pack("{s:s, s:O}", "type", "text", "text", text));
    }
    return true;
}

/* One turn of the assistant's is several items. */
static json_t *assistant_turn(translation *self) {
    json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    return is_word(given_field(last, "role"), "assistant")
               ? last
               : translation_add_message(self, "assistant");
}

static bool add_reasoning(translation *self, const json_t *item, size_t index,
                          openai_error *error) {
    const json_t *pieces = given_field(item, "content");
    if (!json_array_size(pieces)) pieces = given_field(item, "summary");
    if (json_array_size(pieces) > MOST_PIECES)
        return refuse_item(error, index, "has too many parts");
    json_t *message = json_array_size(pieces) ? assistant_turn(self) : NULL;
    if (given_field(message, "reasoning_content"))
        message = translation_add_message(self, "assistant");
    for (size_t i = 0; i < json_array_size(pieces); i++)
        translation_add_text(self, message, "reasoning_content",
                             given_field(json_array_get(pieces, i), "text"));
    return true;
}

static bool add_call(translation *self, const json_t *item, size_t index, openai_error *error) {
    if (!json_is_string(given_field(item, "name")))
        return refuse_item(error, index, "must have a name");
    json_t *name = full_name(self, given_field(item, "namespace"), given_field(item, "name"));
    translation_append(self, translation_list(self, assistant_turn(self), "tool_calls"),
                       json_pack("{s:O*, s:s, s:{s:o, s:O*}}", "id", given_field(item, "call_id"),
                                 "type", "function", "function", "name", name, "arguments",
                                 given_field(item, "arguments")));
    return true;
}

static bool add_item(translation *self, const json_t *item, size_t index, openai_error *error) {
    const json_t *type = given_field(item, "type"), *role = given_field(item, "role");
    if (is_word(type, "reasoning")) return add_reasoning(self, item, index, error);
    if (is_word(type, "function_call")) return add_call(self, item, index, error);
    if (is_word(type, "function_call_output")) {
        json_t *result = translation_add_message(self, "tool"), *id = given_field(item, "call_id");
        if (id) translation_set(self, result, "tool_call_id", json_incref(id));
        return add_content(self, result, given_field(item, "output"), index, error);
    }
    if (is_word(type, "web_search_call")) return true;
    if (is_word(type, "item_reference"))
        return refuse_item(error, index,
                           "refers to a stored item, but Keel stores none; send the item itself");
    if ((type && !is_word(type, "message")) || !json_is_string(role))
        return refuse_item(
            error, index,
            "must be a message, reasoning, a function_call or a function_call_output");
    json_t *message = is_word(role, "assistant")
                          ? assistant_turn(self)
                          : translation_add_message(self, json_string_value(role));
    return add_content(self, message, given_field(item, "content"), index, error);
}

static bool add_input(translation *self, const json_t *body, openai_error *error) {
    json_t *input = given_field(body, "input"), *instructions = given_field(body, "instructions");
    if (!input)
        return openai_fail(error, OPENAI_MISSING_PARAMETER, "input", "the request has no input");
    if (instructions && !json_is_string(instructions))
        return openai_fail(error, OPENAI_INVALID_VALUE, "instructions",
                           "instructions must be a string");
    if (json_string_length(instructions))
        add_content(self, translation_add_message(self, "system"), instructions, 0, error);
    if (!json_is_array(input))
        return add_content(self, translation_add_message(self, "user"), input, 0, error);
    for (size_t i = 0; i < json_array_size(input); i++) {
        if (!add_item(self, json_array_get(input, i), i, error)) return false;
    }
    return true;
}

/* ---- Settings ---- */

static bool check_stateless(const json_t *body, openai_error *error) {
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt",
                                           "background"};
    for (size_t i = 0; i < sizeof stateful / sizeof *stateful; i++) {
        if (is_empty_value(given_field(body, stateful[i]))) continue;
        return openai_fail(
            error, OPENAI_UNSUPPORTED_PARAMETER, stateful[i],
            "%s is not supported, since Keel stores nothing; send the whole conversation as input",
            stateful[i]);
    }
    return true;
}

static void copy_setting(translation *self, const char *name, json_t *value) {
    if (value) translation_set(self, self->chat, name, json_incref(value));
}

static void echo_setting(translation *self, const json_t *body, const char *name,
                         const char *otherwise) {
    const json_t *value = given_field(body, name);
    buffer_format(&self->echoed, ",\"%s\":%s", name, value ? "" : otherwise);
    if (value) write_json(&self->echoed, value, JSON_COMPACT);
}

bool translate_responses(translation *self, json_t *body, openai_error *error) {
    static const char *const own_fields[] = {"input",          "instructions", "tools",
                                             "text",           "reasoning",    "max_output_tokens",
                                             "stream_options", "prompt",       NULL};
    static const char *const echoed[][2] = {
        {"instructions", "null"}, {"max_output_tokens", "null"},
        {"metadata", "{}"},       {"parallel_tool_calls", "true"},
        {"temperature", "null"},  {"tool_choice", "\"auto\""},
        {"tools", "[]"},          {"top_p", "null"}};
    translation_begin(self, body, own_fields);
    if (!check_stateless(body, error) || !add_input(self, body, error) ||
        !add_tools(self, given_field(body, "tools"), error))
        return false;
    set_tool_choice(self, given_field(body, "tool_choice"));
    copy_setting(self, "max_tokens", given_field(body, "max_output_tokens"));
    copy_setting(self, "reasoning_effort", given_field(given_field(body, "reasoning"), "effort"));
    json_t *format = given_field(given_field(body, "text"), "format");
    if (format)
        translation_set(
            self, self->chat, "response_format",
            json_pack("{s:O?, s:O}", "type", given_field(format, "type"), "json_schema", format));
    for (size_t i = 0; i < sizeof echoed / sizeof *echoed; i++)
        echo_setting(self, body, echoed[i][0], echoed[i][1]);
    return true;
}
