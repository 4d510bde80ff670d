#include "openai/translation.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "openai/request.h"

enum { LONGEST_WARNING = 512 };
enum { MOST_THOUGHTS = 256 }; /* in one turn, which are joined one by one */

typedef struct renaming {
    const char *inner, *outer;
} renaming;

bool refuse_skipped_choice(openai_error *error, const json_t *type) {
    return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, "tool_choice",
                       "tool_choice asks for a tool of the type '%.64s', but Keel skips every tool "
                       "that is no function",
                       json_is_string(type) ? json_string_value(type) : "");
}

static const json_t *function_name(const json_t *tool) {
    return given_field(given_field(tool, "function"), "name");
}

/* The chat would say only that there is no such tool. */
static bool check_choice_is_not_skipped(const translation *self, openai_error *error) {
    const json_t *choice = given_field(self->chat, "tool_choice"), *name = function_name(choice);
    const json_t *tools = given_field(self->chat, "tools");
    if (is_word(choice, "required") && !tools && self->warning.length) {
        return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, "tool_choice",
                           "tool_choice asks for a call, but Keel skips every tool that is no "
                           "function, which leaves none");
    }
    const json_t *type = json_object_get(self->skipped, json_string_value(name));
    for (size_t i = 0; type && i < json_array_size(tools); i++) {
        if (json_equal(function_name(json_array_get(tools, i)), name)) return true;
    }
    return !type || refuse_skipped_choice(error, type);
}

bool translate(translation *self, openai_route route, json_t *body, openai_error *error) {
    static const char *const chat_only[] = {"n",
                                            "logprobs",
                                            "top_logprobs",
                                            "return_token_ids",
                                            "return_logits_hash",
                                            "choice_index",
                                            "resume_token_ids"};
    for (size_t i = 0; i < sizeof chat_only / sizeof *chat_only; i++) {
        const json_t *value = given_field(body, chat_only[i]);
        if (is_empty_value(value) ||
            (json_is_number(value) && json_number_value(value) == (i == 0)))
            continue;
        return openai_fail(error, OPENAI_UNSUPPORTED_PARAMETER, chat_only[i],
                           "%s works only in chat completions", chat_only[i]);
    }
    self->route = route;
    const bool valid =
        (route == OPENAI_RESPONSES ? translate_responses : translate_messages)(self, body, error);
    if (self->failed || self->echoed.failed || self->warning.failed || self->tool_places.failed ||
        self->renamings.failed)
        return fail_for_memory(error);
    return valid && check_choice_is_not_skipped(self, error);
}

void translation_begin(translation *self, json_t *body, const char *const *own_fields) {
    self->chat = json_object(); /* json_copy leaves out what it has no memory for */
    self->failed |= json_object_update(self->chat, body) != 0;
    for (; *own_fields; own_fields++) json_object_del(self->chat, *own_fields);
    json_object_del(self->chat, "messages");
    self->messages = translation_list(self, self->chat, "messages");
}

void translation_free(translation *self) {
    json_decref(self->chat);
    json_decref(self->namespaced);
    json_decref(self->skipped);
    buffer_free(&self->tool_places);
    buffer_free(&self->renamings);
    buffer_free(&self->echoed);
    buffer_free(&self->warning);
}

void translation_set(translation *self, json_t *object, const char *key, json_t *value) {
    self->failed |= json_object_set_new(object, key, value) != 0;
}

void translation_append(translation *self, json_t *array, json_t *value) {
    self->failed |= json_array_append_new(array, value) != 0;
}

json_t *translation_list(translation *self, json_t *object, const char *key) {
    if (!json_object_get(object, key)) translation_set(self, object, key, json_array());
    return json_object_get(object, key);
}

void translation_pass(translation *self, const char *inner, const char *outer, json_t *value) {
    if (!value) return;
    translation_set(self, self->chat, inner, json_incref(value));
    translation_rename(self, inner, outer);
}

void translation_pass_format(translation *self, const char *outer, const char *outer_schema,
                             json_t *format) {
    if (!format) return;
    translation_set(
        self, self->chat, "response_format",
        json_pack("{s:O?, s:O}", "type", given_field(format, "type"), "json_schema", format));
    translation_rename(self, "response_format.json_schema.schema", outer_schema);
    translation_rename(self, "response_format", outer);
}

bool has_suffix(const json_t *value, const char *suffix) {
    const size_t length = json_string_length(value), size = strlen(suffix);
    return length >= size && memcmp(json_string_value(value) + length - size, suffix, size) == 0;
}

/* ---- Messages ---- */

json_t *translation_add_message(translation *self, const char *role) {
    json_t *message = json_pack("{s:s, s:[]}", "role", role, "content");
    translation_append(self, self->messages, message);
    self->thought_count = 0;
    return self->failed ? NULL : message;
}

json_t *translation_turn(translation *self, const char *role) {
    json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    return is_word(given_field(last, "role"), role) ? last : translation_add_message(self, role);
}

void translation_add_text(translation *self, json_t *message, json_t *text) {
    translation_append(self, json_object_get(message, "content"),
                       json_pack("{s:s, s:o}", "type", "text", "text", text));
}

bool translation_add_thought(translation *self, const json_t *text, const char *param, size_t index,
                             openai_error *error) {
    if (!json_string_length(text)) return true;
    json_t *message = translation_turn(self, "assistant");
    if (++self->thought_count > MOST_THOUGHTS) {
        return openai_fail(error, OPENAI_INVALID_VALUE, param,
                           "%s[%zu] is past the limit of %d parts of thinking in one turn", param,
                           index, MOST_THOUGHTS);
    }
    const json_t *before = json_object_get(message, "reasoning_content");
    translation_set(self, message, "reasoning_content",
                    json_pack("s%+%+%", before ? json_string_value(before) : "",
                              json_string_length(before), "\n", (size_t)(before != NULL),
                              json_string_value(text), json_string_length(text)));
    return true;
}

/* ---- Tools ---- */

void translation_add_call(translation *self, json_t *id, json_t *name, json_t *arguments) {
    translation_append(self,
                       translation_list(self, translation_turn(self, "assistant"), "tool_calls"),
                       json_pack("{s:O*, s:s, s:{s:o, s:o*}}", "id", id, "type", "function",
                                 "function", "name", name, "arguments", arguments));
}

json_t *translation_add_result(translation *self, json_t *id) {
    json_t *result = translation_add_message(self, "tool");
    if (id) translation_set(self, result, "tool_call_id", json_incref(id));
    return result;
}

void translation_add_tool(translation *self, tool_place place, json_t *name, const json_t *tool,
                          json_t *parameters) {
    buffer_append(&self->tool_places, &place, sizeof place);
    json_t *strict = json_is_true(given_field(tool, "strict")) ? json_true() : NULL;
    translation_append(self, translation_list(self, self->chat, "tools"),
                       json_pack("{s:s, s:{s:O?, s:O*, s:O*, s:o*}}", "type", "function",
                                 "function", "name", name, "description",
                                 given_field(tool, "description"), "parameters", parameters,
                                 "strict", strict));
}

void translation_skip_tool(translation *self, const json_t *tool) {
    const char *name = json_string_value(given_field(tool, "name"));
    if (name) {
        if (!self->skipped) self->skipped = json_object();
        translation_set(self, self->skipped, name, json_pack("O?", given_field(tool, "type")));
    }
    if (self->warning.length > LONGEST_WARNING) return;
    buffer_text(&self->warning,
                self->warning.length ? ", " : "skipped tools that Keel cannot run: ");
    const char *type = json_string_value(given_field(tool, "type"));
    buffer_format(&self->warning, "%.64s", type ? type : "one without a type");
}

/* ---- Errors ---- */

void translation_rename(translation *self, const char *inner, const char *outer) {
    buffer_append(&self->renamings, &(renaming){inner, outer}, sizeof(renaming));
}

/* Renames the field, or the path into it, with which an error's message starts. */
static void rename_field(openai_error *error, const char *inner, const char *outer) {
    if (strcmp(error->param, inner) == 0) snprintf(error->param, sizeof error->param, "%s", outer);
    if (strncmp(error->message, inner, strlen(inner)) != 0) return;
    const openai_error before = *error;
    const char *rest = before.message + strlen(inner);
    if (isalnum((unsigned char)*rest) || *rest == '_') return;
    openai_fail(error, before.code, before.param, "%s%s", outer, rest);
}

static void rename_tool(const translation *self, openai_error *error) {
    static const char start[] = "tools[";
    if (strncmp(error->message, start, strlen(start)) != 0) return;
    const size_t index = strtoul(error->message + strlen(start), NULL, 10);
    if (index >= self->tool_places.length / sizeof(tool_place)) return;
    const tool_place place = ((const tool_place *)self->tool_places.data)[index];
    const renaming members[] = {
        {"name", "name"},
        {"parameters", self->route == OPENAI_MESSAGES ? "input_schema" : "parameters"}};
    char within[32] = "", inner[64], outer[96];
    if (place.in_namespace) snprintf(within, sizeof within, ".tools[%zu]", place.member);
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) {
        snprintf(inner, sizeof inner, "tools[%zu].function.%s", index, members[i].inner);
        snprintf(outer, sizeof outer, "tools[%zu]%s.%s", place.index, within, members[i].outer);
        rename_field(error, inner, outer);
    }
}

void translation_explain(const translation *self, openai_error *error) {
    const renaming *names = (const renaming *)self->renamings.data;
    for (size_t i = 0; i < self->renamings.length / sizeof *names; i++)
        rename_field(error, names[i].inner, names[i].outer);
    rename_tool(self, error);
}
