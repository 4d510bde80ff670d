/* Responses and Messages bodies become the body of a chat completion. */
#ifndef KEEL_OPENAI_TRANSLATION_H
#define KEEL_OPENAI_TRANSLATION_H

#include "openai/openai.h"

/* Where the client declared a function: tools[index], or within it tools[member]. */
typedef struct tool_place {
    size_t index, member;
    bool in_namespace;
} tool_place;

/* Zero-initialize it, and free it whether or not translating succeeds. */
typedef struct translation {
    openai_route route;
    json_t *chat;         /* the new body */
    json_t *messages;     /* its list */
    size_t thought_count; /* in the last message */
    buffer tool_places;   /* a tool_place for each of its tools */
    buffer renamings;     /* the client's names for its fields */
    json_t *skipped;      /* the type of each skipped tool that has a name; may be NULL */
    json_t *namespaced;   /* [namespace, name] by the name that the model knows; may be NULL */
    buffer echoed;        /* members that a response repeats, each after a comma */
    buffer warning;       /* what was skipped */
    bool failed;          /* for lack of memory */
} translation;

/* For OPENAI_RESPONSES and OPENAI_MESSAGES. */
bool translate(translation *self, openai_route route, json_t *body, openai_error *error);
void translation_free(translation *self);

/* Restates an error about the chat in terms of the fields that the client sent. It does nothing if
 * there was no translation. */
void translation_explain(const translation *self, openai_error *error);

/* ---- For the two translators ---- */

/* Starts `chat` with every field of `body` but those listed, so that Keel's own pass through. */
void translation_begin(translation *self, json_t *body, const char *const *own_fields);

/* These take over `value`, and note a NULL one as a lack of memory. */
void translation_set(translation *self, json_t *object, const char *key, json_t *value);
void translation_append(translation *self, json_t *array, json_t *value);

/* The array under `key`, which is first made if there is none. */
json_t *translation_list(translation *self, json_t *object, const char *key);

/* Sets the chat's field `inner` to the value, if any, that the client gave as `outer`. Names must
 * outlive the translation. */
void translation_pass(translation *self, const char *inner, const char *outer, json_t *value);

/* The same for a format, whose schema the client knows as `outer_schema`. */
void translation_pass_format(translation *self, const char *outer, const char *outer_schema,
                             json_t *format);

/* Has errors say `outer` for `inner`. Of two that fit an error, the first counts. */
void translation_rename(translation *self, const char *inner, const char *outer);

/* Whether a value is a string with this ending. */
bool has_suffix(const json_t *value, const char *suffix);

/* Adds a message with no content, and gives it; NULL if there is no memory. */
json_t *translation_add_message(translation *self, const char *role);

/* The last message if it has this role, and otherwise a new one. */
json_t *translation_turn(translation *self, const char *role);

/* Adds a part to a message's content, and takes over `text`. */
void translation_add_text(translation *self, json_t *message, json_t *text);

/* Adds a line to the reasoning of the assistant's turn, which came from `param`[`index`]. */
bool translation_add_thought(translation *self, const json_t *text, const char *param, size_t index,
                             openai_error *error);

/* Adds a call to the assistant's turn, and takes over `name` and `arguments`. The id and the
 * arguments may be NULL. */
void translation_add_call(translation *self, json_t *id, json_t *name, json_t *arguments);

/* As translation_add_message, for the result of the call with this id, which may be NULL. */
json_t *translation_add_result(translation *self, json_t *id);

/* Adds a function to the tools, from an object with its description and strictness. */
void translation_add_tool(translation *self, tool_place place, json_t *name, const json_t *tool,
                          json_t *parameters);

/* Warns of a tool that is no function. */
void translation_skip_tool(translation *self, const json_t *tool);

/* Fails for a tool_choice that asks for a tool of this type. */
bool refuse_skipped_choice(openai_error *error, const json_t *type);

bool translate_responses(translation *self, json_t *body, openai_error *error);
bool translate_messages(translation *self, json_t *body, openai_error *error);

#endif
