/* JSON text to Jansson's values and back, for the library and the program alike.
 *
 * Jansson 2.14's own reader and writer ignore some failed allocations: they then drop bytes from a
 * string, overrun a buffer or call valid text invalid. These report each one. */
#ifndef KEEL_JSON_JSON_H
#define KEEL_JSON_JSON_H

#include <jansson.h>
#include <stdbool.h>

/* Reads an integer beyond json_int_t as the nearest double. Schemas have them as bounds: 2^64 - 1,
 * or 2^63 - 1 once JavaScript has rounded it. */
enum { KL_JSON_WIDE_AS_REAL = 1 << 16 };

/* As json_loadb, with its error codes, and its flags and that one. */
json_t *kl_json_parse(const char *text, size_t length, size_t flags, json_error_t *error);

/* Whether that is why kl_json_parse, or one of Jansson's functions, failed. */
static inline bool kl_json_lacked_memory(const json_error_t *error) {
    return json_error_code(error) == json_error_out_of_memory;
}

/* As json_dumps. */
char *kl_json_print(const json_t *value, size_t flags);

#endif
