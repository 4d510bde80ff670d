/* The JSON files that users keep. Each is an object that starts {"format": ..., "version": ...}. */
#ifndef KEEL_VERIFY_DOCUMENT_H
#define KEEL_VERIFY_DOCUMENT_H

#include <jansson.h>

#include "openai/buffer.h"
#include "verify/output_file.h"

typedef struct document_format {
    const char *name; /* such as "keel-receipt" */
    int version;      /* the one that is written; it and all before it are read */
} document_format;

/* NULL if there is no memory. */
json_t *document_new(document_format format);

/* Reads a file of this format, with or without a byte order mark. The error says if the file is cut
 * short, is of another format or comes from a later release. */
keel_status document_read(const char *path, document_format format, json_t **document,
                          keel_error *error);

/* The checks of document_read, for a document that came inside another file. */
keel_status document_check_format(const char *path, document_format format, const json_t *document,
                                  keel_error *error);

/* Whether the file says that it has this format. It may yet be damaged. */
bool document_has_format(const char *path, document_format format);

/* Writes atomically, with lines for people and for diff. NULL counts as a lack of memory. */
keel_status document_write(const char *path, output_mode mode, const json_t *document,
                           keel_error *error);

/* Fails if `path` holds something other than a document of this format, which a mistyped name would
 * otherwise destroy. */
keel_status document_check_replaceable(const char *path, document_format format, keel_error *error);

/* Writes any value on one line. A number that a float holds exactly is written as that float. */
void document_print(buffer *out, const json_t *value);

/* ---- Values ---- */

/* A new string, with U+FFFD for bytes that are not UTF-8; null for NULL. */
json_t *document_string(const char *text);

/* A new number that reads back as this float; null for NaN and the infinities. */
json_t *document_float(float value);

/* A new string of 16 hexadecimal digits. */
json_t *document_hash(uint64_t hash);

/* A new array of token ids. */
json_t *document_ids(const int32_t *ids, size_t count);

/* An object's member if it is a whole number, or else 0. */
json_int_t document_integer(const json_t *object, const char *key);

/* An object's member if it is a string, or else "". */
const char *document_text(const json_t *object, const char *key);

#endif
