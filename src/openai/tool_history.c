#include "openai/tool_history.h"

#include "openai/request.h"

static const char INSTRUCTIONS[] =
    "You can call the functions below. To call one, write\n"
    "<tool_call>\n{\"name\": \"NAME\", \"arguments\": {...}}\n</tool_call>\n"
    "Each result will come back between <tool_response> and </tool_response>.\n\nFunctions:";

static bool has_role(const json_t *message, const char *role) {
    return is_word(given_field(message, "role"), role);
}

/* ---- The generic format ---- */

/* Appends a text part, which takes over `text`. The template joins parts with line breaks. */
static bool add_text(json_t *parts, buffer *text) {
    json_t *part = text->failed
                       ? NULL
                       : json_pack("{s:s, s:s%}", "type", "text", "text", text->data, text->length);
    buffer_free(text);
    return json_array_append_new(parts, part) == 0;
}

static bool add_line(json_t *parts, const char *line) {
    return json_array_append_new(parts, json_pack("{s:s, s:s}", "type", "text", "text", line)) == 0;
}

static bool add_content(json_t *parts, const json_t *message) {
    json_t *content = given_field(message, "content");
    if (is_empty_value(content)) return true;
    if (json_is_array(content)) return json_array_extend(parts, content) == 0;
    return json_array_append_new(parts, json_pack("{s:s, s:O}", "type", "text", "text", content)) ==
           0;
}

static bool add_call(json_t *parts, const json_t *function) {
    const json_t *arguments = given_field(function, "arguments");
    buffer text = {0};
    buffer_text(&text, "<tool_call>\n{\"name\": ");
    write_json(&text, given_field(function, "name"), 0);
    buffer_text(&text, ", \"arguments\": ");
    if (is_empty_value(arguments)) {
        buffer_text(&text, "{}");
    } else if (json_is_string(arguments)) {
        buffer_append(&text, json_string_value(arguments), json_string_length(arguments));
    } else {
        write_json(&text, arguments, 0);
    }
    buffer_text(&text, "}\n</tool_call>");
    return add_text(parts, &text);
}

/* Gives the new message's list of parts, or NULL. */
static json_t *add_message(json_t *messages, const char *role) {
    json_t *message = json_pack("{s:s, s:[]}", "role", role, "content");
    return json_array_append_new(messages, message) ? NULL : json_object_get(message, "content");
}

static bool has_sound_calls(const json_t *message) {
    const json_t *calls = given_field(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = given_field(json_array_get(calls, i), "function");
        if (!json_is_string(given_field(function, "name"))) return false;
    }
    return json_array_size(calls) && has_role(message, "assistant");
}

static bool spell_out(json_t *spelled, json_t *messages) {
    json_t *results = NULL; /* the user message that the last results went into */
    bool added = true;
    for (size_t i = 0; added && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (has_role(message, "tool")) {
            if (!results) results = add_message(spelled, "user");
            added = add_line(results, "<tool_response>") && add_content(results, message) &&
                    add_line(results, "</tool_response>");
        } else if (results && has_role(message, "user")) {
            added = add_content(results, message); /* some templates want the two to take turns */
        } else if (has_sound_calls(message)) {
            const json_t *calls = given_field(message, "tool_calls");
            json_t *parts = add_message(spelled, "assistant");
            added = parts && add_content(parts, message);
            for (size_t c = 0; added && c < json_array_size(calls); c++)
                added = add_call(parts, given_field(json_array_get(calls, c), "function"));
        } else {
            added = json_array_append(spelled, message) == 0;
        }
        if (!has_role(message, "tool")) results = NULL;
    }
    return added;
}

static bool add_instructions(json_t *parts, const json_t *tools) {
    buffer text = {0};
    buffer_text(&text, INSTRUCTIONS);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        buffer_text(&text, "\n");
        write_json(&text, given_field(json_array_get(tools, i), "function"), 0);
    }
    return add_text(parts, &text);
}

static size_t count_leading_system_messages(const json_t *messages) {
    size_t count = 0;
    while (has_role(json_array_get(messages, count), "system") ||
           has_role(json_array_get(messages, count), "developer"))
        count++;
    return count;
}

bool insert_tool_instructions(json_t *messages, const json_t *tools) {
    json_t *message = json_pack("{s:s, s:[]}", "role", "system", "content");
    return json_array_insert_new(messages, count_leading_system_messages(messages), message) == 0 &&
           add_instructions(json_object_get(message, "content"), tools);
}

/* ---- Llama, whose template takes one call in a message ---- */

/* Takes the result of `call` out of those that start at `first`, or gives NULL. */
static json_t *take_result(json_t *messages, size_t first, const json_t *call) {
    for (size_t i = first; has_role(json_array_get(messages, i), "tool"); i++) {
        json_t *result = json_array_get(messages, i);
        if (!json_equal(given_field(result, "tool_call_id"), given_field(call, "id"))) continue;
        json_incref(result);
        json_array_remove(messages, i);
        return result;
    }
    return NULL;
}

static bool split_calls(json_t *split, json_t *given) {
    json_t *messages = json_array();
    bool added = json_array_extend(messages, given) == 0;
    for (size_t i = 0; added && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        const json_t *calls = given_field(message, "tool_calls");
        const bool splits = json_array_size(calls) > 1 && json_array_size(calls) <= KEEL_MAX_TOOLS;
        if (!splits) added = json_array_append(split, message) == 0;
        for (size_t c = 0; splits && added && c < json_array_size(calls); c++) {
            json_t *call = json_array_get(calls, c), *result = take_result(messages, i + 1, call);
            added = json_array_append_new(split, json_pack("{s:s, s:[O]}", "role", "assistant",
                                                           "tool_calls", call)) == 0 &&
                    (!result || json_array_append(split, result) == 0);
            json_decref(result);
        }
    }
    json_decref(messages);
    return added;
}

json_t *adapt_tool_history(json_t *messages, keel_tool_format format) {
    const bool generic = format == KEEL_TOOLS_GENERIC;
    if (!generic && format != KEEL_TOOLS_LLAMA) return json_incref(messages);
    json_t *adapted = json_array();
    if (adapted && (generic ? spell_out : split_calls)(adapted, messages)) return adapted;
    json_decref(adapted);
    return NULL;
}
