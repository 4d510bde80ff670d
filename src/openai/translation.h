/* Responses and Messages bodies become the body of a chat completion. */
#ifndef KEEL_OPENAI_TRANSLATION_H
#define KEEL_OPENAI_TRANSLATION_H

#include "openai/openai.h"

/* Zero-initialize it, and free it whether or not translating succeeds. */
typedef struct translation {
    json_t *chat;       /* the new body */
    json_t *messages;   /* its list */
    json_t *namespaced; /* [namespace, name] by the name that the model knows; may be NULL */
    buffer echoed;      /* members that a response repeats, each after a comma */
    buffer warning;     /* what was skipped */
    bool failed;        /* for lack of memory */
} translation;

/* For OPENAI_RESPONSES and OPENAI_MESSAGES. */
bool translate(translation *self, openai_route route, json_t *body, openai_error *error);
void translation_free(translation *self);

/* ---- For the two translators ---- */

/* Starts `chat` with every field of `body` but those listed, so that Keel's own pass through. */
void translation_begin(translation *self, json_t *body, const char *const *own_fields);

/* These take over `value`, and note a NULL one as a lack of memory. */
void translation_set(translation *self, json_t *object, const char *key, json_t *value);
void translation_append(translation *self, json_t *array, json_t *value);

/* The array under `key`, which is first made if there is none. */
json_t *translation_list(translation *self, json_t *object, const char *key);

/* Adds a line to the string under `key`. */
void translation_add_text(translation *self, json_t *object, const char *key, const json_t *text);

/* Adds a message with no content, and gives it; NULL if there is no memory. */
json_t *translation_add_message(translation *self, const char *role);

/* Adds a function to the tools, from an object with its description and strictness. */
void translation_add_tool(translation *self, json_t *name, const json_t *tool, json_t *parameters);

/* Warns of a tool that its API's own servers would have run. */
void translation_skip_tool(translation *self, const json_t *tool);

bool translate_responses(translation *self, json_t *body, openai_error *error);
bool translate_messages(translation *self, json_t *body, openai_error *error);

#endif
