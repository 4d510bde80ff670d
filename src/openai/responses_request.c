/* The body of OpenAI's /v1/responses, without stored state. */
#include <string.h>

#include "openai/request.h"
#include "openai/translation.h"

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

static void add_tool(translation *self, tool_place place, const json_t *tool, json_t *space) {
    if (!is_word(given_field(tool, "type"), "function")) {
        translation_skip_tool(self, tool);
        return;
    }
    json_t *own_name = given_field(tool, "name"), *name = full_name(self, space, own_name);
    translation_add_tool(self, place, name, tool, given_field(tool, "parameters"));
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
        if (!is_namespace) add_tool(self, (tool_place){.index = i}, tool, NULL);
        for (size_t m = 0; is_namespace && m < json_array_size(members); m++)
            add_tool(self, (tool_place){i, m, true}, json_array_get(members, m),
                     given_field(tool, "name"));
    }
    return true;
}

static json_t *chosen_function(translation *self, const json_t *choice) {
    return json_pack(
        "{s:s, s:{s:o?}}", "type", "function", "function", "name",
        full_name(self, given_field(choice, "namespace"), given_field(choice, "name")));
}

static bool is_skipped_tool(const json_t *tool) {
    const json_t *type = given_field(tool, "type");
    return type && !is_word(type, "function") && !is_word(type, "namespace");
}

static bool set_allowed_tools(translation *self, const json_t *choice, openai_error *error) {
    const json_t *tools = given_field(choice, "tools"), *skipped = NULL;
    json_t *mode = given_field(choice, "mode"), *functions = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (is_skipped_tool(tool)) {
            skipped = tool;
        } else {
            translation_append(self, functions, chosen_function(self, tool));
        }
    }
    const bool leaves_none = skipped && !json_array_size(functions);
    translation_set(self, self->chat, "tool_choice",
                    leaves_none ? json_string("none")
                                : json_pack("{s:s, s:{s:O?, s:O}}", "type", "allowed_tools",
                                            "allowed_tools", "mode", mode, "tools", functions));
    json_decref(functions);
    return !leaves_none || !is_word(mode, "required") ||
           refuse_skipped_choice(error, given_field(skipped, "type"));
}

static bool set_tool_choice(translation *self, const json_t *choice, openai_error *error) {
    if (!json_is_object(choice)) return true; /* a word passes as it is */
    const json_t *type = given_field(choice, "type");
    if (is_word(type, "allowed_tools")) return set_allowed_tools(self, choice, error);
    if (is_skipped_tool(choice)) return refuse_skipped_choice(error, type);
    translation_set(self, self->chat, "tool_choice", chosen_function(self, choice));
    return true;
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
        translation_add_text(self, message, json_incref(text));
    }
    return true;
}

/* Several items in a row are one turn of the user's or the assistant's. */
static bool add_message(translation *self, const json_t *item, size_t index, openai_error *error) {
    const json_t *role = given_field(item, "role");
    const bool takes_turns = is_word(role, "user") || is_word(role, "assistant");
    if (!takes_turns && !is_word(role, "system") && !is_word(role, "developer"))
        return refuse_item(error, index, "must have the role user, assistant, system or developer");
    json_t *message =
        (takes_turns ? translation_turn : translation_add_message)(self, json_string_value(role));
    return add_content(self, message, given_field(item, "content"), index, error);
}

static bool add_reasoning(translation *self, const json_t *item, size_t index,
                          openai_error *error) {
    const json_t *pieces = given_field(item, "content");
    if (!json_array_size(pieces)) pieces = given_field(item, "summary");
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *text = given_field(json_array_get(pieces, i), "text");
        if (!translation_add_thought(self, text, "input", index, error)) return false;
    }
    return true;
}

/* A freeform call becomes that of a function, so that the model knows what it has done. */
static bool add_call(translation *self, const json_t *item, size_t index, openai_error *error) {
    if (!json_is_string(given_field(item, "name")))
        return refuse_item(error, index, "must have a name");
    json_t *name = full_name(self, given_field(item, "namespace"), given_field(item, "name"));
    json_t *arguments = json_incref(given_field(item, "arguments"));
    if (!arguments && is_word(given_field(item, "type"), "custom_tool_call")) {
        arguments = json_pack("{s:O*}", "input", given_field(item, "input"));
        self->failed |= !arguments;
    }
    translation_add_call(self, given_field(item, "call_id"), name, arguments);
    return true;
}

static bool add_result(translation *self, const json_t *item, size_t index, openai_error *error) {
    json_t *result = translation_add_result(self, given_field(item, "call_id"));
    return add_content(self, result, given_field(item, "output"), index, error);
}

/* What OpenAI's built-in tools leave in a conversation. */
static bool is_skipped_item(const json_t *type) {
    return has_suffix(type, "_call") || has_suffix(type, "_call_output") ||
           is_word(type, "tool_search_output") || is_word(type, "mcp_list_tools") ||
           is_word(type, "mcp_approval_request") || is_word(type, "mcp_approval_response");
}

static bool add_item(translation *self, const json_t *item, size_t index, openai_error *error) {
    const json_t *type = given_field(item, "type");
    if (!type || is_word(type, "message")) return add_message(self, item, index, error);
    if (is_word(type, "reasoning")) return add_reasoning(self, item, index, error);
    if (is_word(type, "function_call") || is_word(type, "custom_tool_call"))
        return add_call(self, item, index, error);
    if (is_word(type, "function_call_output") || is_word(type, "custom_tool_call_output"))
        return add_result(self, item, index, error);
    if (is_word(type, "item_reference"))
        return refuse_item(error, index,
                           "refers to a stored item, but Keel stores none; send the item itself");
    return is_skipped_item(type) ||
           refuse_item(error, index, "must be a message, reasoning, or a tool's call or output");
}

static bool add_input(translation *self, const json_t *body, openai_error *error) {
    json_t *input = given_field(body, "input"), *instructions = given_field(body, "instructions");
    if (!input)
        return openai_fail(error, OPENAI_MISSING_PARAMETER, "input", "the request has no input");
    if (!json_is_string(input) && !json_is_array(input))
        return openai_fail(error, OPENAI_INVALID_VALUE, "input",
                           "input must be a string or a list of items");
    if (instructions && !json_is_string(instructions))
        return openai_fail(error, OPENAI_INVALID_VALUE, "instructions",
                           "instructions must be a string");
    if (json_string_length(instructions))
        add_content(self, translation_add_message(self, "system"), instructions, 0, error);
    if (json_is_string(input))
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
        !add_tools(self, given_field(body, "tools"), error) ||
        !set_tool_choice(self, given_field(body, "tool_choice"), error))
        return false;
    translation_rename(self, "messages", "input");
    translation_pass(self, "max_tokens", "max_output_tokens",
                     given_field(body, "max_output_tokens"));
    translation_pass(self, "reasoning_effort", "reasoning.effort",
                     given_field(given_field(body, "reasoning"), "effort"));
    translation_pass_format(self, "text.format", "text.format.schema",
                            given_field(given_field(body, "text"), "format"));
    for (size_t i = 0; i < sizeof echoed / sizeof *echoed; i++)
        echo_setting(self, body, echoed[i][0], echoed[i][1]);
    return true;
}
