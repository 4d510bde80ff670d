#include "openai/translation.h"

#include "openai/request.h"

enum { LONGEST_WARNING = 512 };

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
    const bool valid =
        (route == OPENAI_RESPONSES ? translate_responses : translate_messages)(self, body, error);
    return self->failed || self->echoed.failed || self->warning.failed ? fail_for_memory(error)
                                                                       : valid;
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

void translation_add_text(translation *self, json_t *object, const char *key, const json_t *text) {
    const json_t *before = json_object_get(object, key);
    if (!json_string_length(text)) return;
    translation_set(self, object, key,
                    json_pack("s%+%+%", before ? json_string_value(before) : "",
                              json_string_length(before), "\n", (size_t)(before != NULL),
                              json_string_value(text), json_string_length(text)));
}

json_t *translation_add_message(translation *self, const char *role) {
    json_t *message = json_pack("{s:s, s:[]}", "role", role, "content");
    translation_append(self, self->messages, message);
    return self->failed ? NULL : message;
}

void translation_add_tool(translation *self, json_t *name, const json_t *tool, json_t *parameters) {
    json_t *strict = json_is_true(given_field(tool, "strict")) ? json_true() : NULL;
    translation_append(self, translation_list(self, self->chat, "tools"),
                       json_pack("{s:s, s:{s:O?, s:O*, s:O*, s:o*}}", "type", "function",
                                 "function", "name", name, "description",
                                 given_field(tool, "description"), "parameters", parameters,
                                 "strict", strict));
}

void translation_skip_tool(translation *self, const json_t *tool) {
    if (self->warning.length > LONGEST_WARNING) return;
    buffer_text(&self->warning,
                self->warning.length ? ", " : "skipped tools that Keel cannot run: ");
    const char *type = json_string_value(given_field(tool, "type"));
    buffer_format(&self->warning, "%.64s", type ? type : "one without a type");
}
