/* JSON as the values that Python's json.loads would give a template. */
#ifndef KEEL_TEXT_CHAT_JSON_VALUE_H
#define KEEL_TEXT_CHAT_JSON_VALUE_H

#include <jansson.h>

#include "text/jinja/value.h"

/* Every string in the result, keys included, has the given origin. */
kl_value kl_value_from_json(kl_run *run, const json_t *json, kl_origin origin);

/* Parses a caller's JSON, with any further flags of kl_json_parse. An escaped surrogate without its
 * partner becomes U+FFFD. Text that cannot be read gives KL_ABSENT, and the reason in `cause`. */
kl_value kl_value_parse_json(kl_run *run, const char *text, size_t length, size_t flags,
                             json_error_t *cause);

#endif
