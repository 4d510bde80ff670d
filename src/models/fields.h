/* Typed reads from a JSON file of settings. A key that is absent or null leaves `*value` alone. A
 * failure names the file, the key and its value. */
#ifndef KEEL_MODELS_FIELDS_H
#define KEEL_MODELS_FIELDS_H

#include <jansson.h>

#include "formats/warnings.h"

typedef struct kl_fields {
    json_t *object;
    const char *path;
    char prefix[48]; /* put before keys in messages: "" or, say, "rope_scaling." */
    kl_warnings *warnings;
    keel_error *error;
} kl_fields;

/* The numbers from `least` to `most`, which `words` describes. */
typedef struct kl_range {
    double least, most;
    const char *words;
} kl_range;

/* Release `fields->object` with json_decref. `path` is borrowed. */
keel_status kl_fields_load(kl_fields *fields, const char *path, kl_warnings *warnings,
                           keel_error *error);

/* NULL if the key is absent or null. */
json_t *kl_field(const kl_fields *fields, const char *key);
bool kl_field_is_null(const kl_fields *fields, const char *key);

/* Fails with "<path>: <key> is <value>; <reason>". */
keel_status kl_field_fail(const kl_fields *fields, keel_status status, const char *key,
                          const char *reason, ...) KL_PRINTF(4);

/* Fails if the key is absent or null. */
keel_status kl_field_require(const kl_fields *fields, const char *key);

keel_status kl_field_bool(const kl_fields *fields, const char *key, bool *value);
keel_status kl_field_string(const kl_fields *fields, const char *key, const char **value);
keel_status kl_field_integer(const kl_fields *fields, const char *key, int32_t least, int32_t most,
                             int32_t *value);
keel_status kl_field_double(const kl_fields *fields, const char *key, kl_range range,
                            double *value);
keel_status kl_field_float(const kl_fields *fields, const char *key, kl_range range, float *value);

/* A whole number from 1 to `most`. */
typedef struct kl_size_field {
    const char *key;
    int32_t most, *value;
} kl_size_field;

keel_status kl_field_sizes(const kl_fields *fields, const kl_size_field *sizes, size_t count);

/* The object under `key`, which reads as an empty one if it is absent or null. */
keel_status kl_field_section(kl_fields *section, const kl_fields *fields, const char *key);

bool kl_is_whole_number(const json_t *value);
bool kl_is_string(const json_t *value, const char *text);

#endif
