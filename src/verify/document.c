#include "verify/document.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

#include "verify/failure.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { INDENT = 2, DEEPEST_BREAK = 3, HEAD_BYTES = 256, LARGEST_GIB = 1 };

json_t *document_new(document_format format) {
    return json_pack("{ss si}", "format", format.name, "version", format.version);
}

/* ---- Reading ---- */

static keel_status open_document(const char *path, FILE **stream, keel_error *error) {
    struct stat file;
    if (stat(path, &file) != 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    if (!S_ISREG(file.st_mode)) return VERIFY_FAIL(error, "%s is not a regular file", path);
    *stream = fopen(path, "re");
    if (!*stream) return VERIFY_FAIL_ERRNO(error, "read", path);
    char start[sizeof BYTE_ORDER_MARK] = "";
    const size_t count = fread(start, 1, strlen(BYTE_ORDER_MARK), *stream);
    if (strcmp(start, BYTE_ORDER_MARK) != 0) rewind(*stream);
    if (!memchr(start, '\0', count) && start[0] != '\xff') return KEEL_OK;
    fclose(*stream);
    return VERIFY_FAIL(error, "%s is UTF-16 or binary; it must be JSON in UTF-8", path);
}

keel_status document_check_format(const char *path, document_format format, const json_t *document,
                                  keel_error *error) {
    const char *name = document_text(document, "format");
    if (!name[0]) return VERIFY_FAIL(error, "%s is not a %s file", path, format.name);
    if (strcmp(name, format.name) != 0) {
        return VERIFY_FAIL(error, "%s is a %s file, not a %s file", path, name, format.name);
    }
    const json_int_t version = json_integer_value(json_object_get(document, "version"));
    if (version < 1) return VERIFY_FAIL(error, "%s has no valid version", path);
    if (version <= format.version) return KEEL_OK;
    return VERIFY_FAIL_AS(error, KEEL_UNSUPPORTED,
                          "%s is version %lld of %s, and this Keel reads up to %d; upgrade Keel",
                          path, version, name, format.version);
}

keel_status document_read(const char *path, document_format format, json_t **document,
                          keel_error *error) {
    *document = NULL;
    struct stat file;
    if (stat(path, &file) == 0 && file.st_size > (off_t)LARGEST_GIB << 30) {
        return VERIFY_FAIL(error, "%s is larger than %d GiB", path, LARGEST_GIB);
    }
    FILE *stream;
    VERIFY_TRY(open_document(path, &stream, error));
    json_error_t cause;
    json_t *root = json_loadf(stream, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &cause);
    const bool at_end = feof(stream);
    fclose(stream);
    if (!root && at_end) return VERIFY_FAIL(error, "%s is cut short at line %d", path, cause.line);
    if (!root) {
        return VERIFY_FAIL(error, "%s is not a valid %s file: line %d: %s", path, format.name,
                           cause.line, cause.text);
    }
    const keel_status status = document_check_format(path, format, root, error);
    if (status == KEEL_OK) *document = json_incref(root);
    json_decref(root);
    return status;
}

bool document_has_format(const char *path, document_format format) {
    FILE *stream;
    if (open_document(path, &stream, NULL) != KEEL_OK) return false;
    char head[HEAD_BYTES + 1], quoted[HEAD_BYTES];
    head[fread(head, 1, HEAD_BYTES, stream)] = '\0';
    fclose(stream);
    snprintf(quoted, sizeof quoted, "\"%s\"", format.name);
    if (strstr(head, quoted)) return true;
    /* A tool that sorts keys moves the format away from the start. */
    json_t *document;
    const keel_status status = document_read(path, format, &document, NULL);
    json_decref(document);
    return status != KEEL_BAD_FILE;
}

/* ---- Writing ---- */

static void write_scalar(buffer *out, const json_t *value) {
    const double real = json_real_value(value);
    if (json_is_string(value)) {
        buffer_string(out, json_string_value(value), json_string_length(value));
    } else if (json_is_integer(value)) {
        buffer_format(out, "%lld", json_integer_value(value));
    } else if (!json_is_real(value)) {
        buffer_text(out, json_is_true(value) ? "true" : json_is_false(value) ? "false" : "null");
    } else if ((float)real == real) {
        buffer_float(out, (float)real);
    } else {
        buffer_format(out, "%.17g", real);
    }
}

static bool is_container(const json_t *value) {
    return json_is_object(value) || json_is_array(value);
}

/* Starts an element or a closing bracket at `depth`, or on the same line if that is negative. */
static void break_line(buffer *out, int depth) {
    if (depth >= 0) buffer_format(out, "\n%*s", INDENT * depth, "");
}

/* The members of an object, and an array's objects and arrays, get a line each down to
 * DEEPEST_BREAK. A negative depth keeps everything on one line. */
static void write_value(buffer *out, const json_t *value, int depth) {
    if (!is_container(value)) {
        write_scalar(out, value);
        return;
    }
    const bool breaks = depth >= 0 && depth <= DEEPEST_BREAK &&
                        (json_object_size(value) || is_container(json_array_get(value, 0)));
    const int inner = breaks ? depth + 1 : -1;
    buffer_text(out, json_is_array(value) ? "[" : "{");
    for (size_t i = 0; i < json_array_size(value); i++) {
        buffer_comma(out);
        break_line(out, inner);
        write_value(out, json_array_get(value, i), inner);
    }
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) {
        buffer_comma(out);
        break_line(out, inner);
        buffer_string(out, key, strlen(key));
        buffer_text(out, breaks ? ": " : ":");
        write_value(out, member, inner);
    }
    break_line(out, breaks ? depth : -1);
    buffer_text(out, json_is_array(value) ? "]" : "}");
}

void document_print(buffer *out, const json_t *value) {
    write_value(out, value, -1);
}

keel_status document_write(const char *path, output_mode mode, const json_t *document,
                           keel_error *error) {
    buffer text = {0};
    write_value(&text, document, 0);
    buffer_text(&text, "\n");
    const keel_status status = !document || text.failed
                                   ? VERIFY_FAIL_MEMORY(error)
                                   : output_write(path, mode, text.data, text.length, error);
    buffer_free(&text);
    return status;
}

keel_status document_check_replaceable(const char *path, document_format format,
                                       keel_error *error) {
    return output_check_replaceable(path, document_has_format(path, format), format.name, error);
}

/* ---- Values ---- */

json_t *document_string(const char *text) {
    if (!text) return json_null();
    buffer quoted = {0};
    buffer_string(&quoted, text, strlen(text));
    json_t *string = quoted.failed ? NULL : json_loads(quoted.data, JSON_DECODE_ANY, NULL);
    buffer_free(&quoted);
    return string;
}

json_t *document_float(float value) {
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *document_hash(uint64_t hash) {
    return json_sprintf("%016" PRIx64, hash);
}

json_t *document_ids(const int32_t *ids, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(array, json_integer(ids[i])) == 0) continue;
        json_decref(array);
        return NULL;
    }
    return array;
}

json_int_t document_integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

const char *document_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}
