/* Other engines' tokens: JSON lines, and an .npy array with a file beside it for each prompt. */
#include <endian.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verify/anchor.h"
#include "verify/failure.h"
#include "verify/json_lines.h"
#include "verify/npy.h"
#include "verify/probe_record.h"
#include "verify/receipt.h"
#include "verify/trace.h"
#include "verify/whole_file.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define LINE_FORM "each line must be one whole object, {\"prompt\": [ids], \"token_ids\": [ids]}"

/* A token takes far more memory than file, so narrow ids may be no more than 32-bit ones can be. */
enum { LARGEST_FILE = 32 << 20, MOST_ARRAY_IDS = LARGEST_FILE / sizeof(int32_t) };

/* ---- JSON lines ---- */

static keel_status read_line(const char *text, size_t length, anchor *read, keel_error *error) {
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0) {
        text += strlen(BYTE_ORDER_MARK);
        length -= strlen(BYTE_ORDER_MARK);
    }
    if (strspn(text, " \t\r") >= length) return KEEL_OK;
    json_error_t cause;
    json_t *object = json_loadb(text, length, JSON_ALLOW_NUL, &cause);
    if (!json_is_object(object)) {
        const char *problem = object ? "it is an array" : cause.text;
        const char *hint = json_lines_mistake(text, length);
        json_decref(object);
        return VERIFY_FAIL(error, "%s; %s", problem, hint ? hint : LINE_FORM);
    }
    anchor_case *added;
    keel_status status = anchor_add_case(read, &added, error);
    if (status == KEEL_OK) status = anchor_read_ids(object, added, error);
    json_decref(object);
    return status;
}

/* The rest of the file may be its last line, or an anchor that has lost its "format". */
static keel_status refuse_line(const char *path, const char *rest, size_t number,
                               keel_error *error) {
    json_error_t cause;
    json_t *whole = json_loads(rest, JSON_ALLOW_NUL, &cause);
    const bool is_cut = !whole && json_error_code(&cause) == json_error_premature_end_of_input;
    json_decref(whole);
    if (!is_cut) return VERIFY_FAIL(error, "%s: line %zu: %s", path, number, error->message);
    return VERIFY_FAIL(error, "%s is cut short at line %zu", path, number + (size_t)cause.line - 1);
}

static keel_status read_lines(const buffer *file, anchor *read, keel_error *error) {
    if (memchr(file->data, '\0', file->length)) {
        return VERIFY_FAIL(error, "%s is UTF-16 or binary; save it as UTF-8", read->path);
    }
    for (size_t start = 0, number = 1; start < file->length; number++) {
        const size_t length = strcspn(file->data + start, "\n");
        if (read_line(file->data + start, length, read, error) != KEEL_OK) {
            return refuse_line(read->path, file->data + start, number, error);
        }
        start += length + 1;
    }
    return KEEL_OK;
}

/* ---- The npy layout ---- */

static keel_status read_prompt(anchor *read, size_t index, buffer *prompt, keel_error *error) {
    const char *slash = strrchr(read->path, '/');
    char path[PATH_MAX + 48];
    snprintf(path, sizeof path, "%.*sp%zu_prompt.i32", slash ? (int)(slash + 1 - read->path) : 0,
             read->path, index);
    if (access(path, F_OK) != 0) return KEEL_OK;
    VERIFY_TRY(read_whole_file(path, LARGEST_FILE, prompt, error));
    if (!prompt->length || prompt->length % sizeof(uint32_t)) {
        return VERIFY_FAIL(error, "%s is cut short: it must hold whole 32-bit ids", path);
    }
    uint32_t *ids = (uint32_t *)prompt->data;
    for (size_t i = 0; i < prompt->length / sizeof *ids; i++) ids[i] = le32toh(ids[i]);
    const bool listed = json_array_append_new(read->prompt_files, json_string_nocheck(path)) == 0;
    return listed ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

/* Negative ids at the end of a row are padding. */
static keel_status read_row(const npy_array *array, size_t row, size_t repeat, buffer *tokens,
                            keel_error *error) {
    size_t length = array->shape[1];
    while (length && npy_integer(array, row, length - 1, repeat) < 0) length--;
    if (!length) return VERIFY_FAIL(error, "it has no token");
    for (size_t i = 0; i < length; i++) {
        const int64_t token = npy_integer(array, row, i, repeat);
        if (token < 0 || token > INT32_MAX) {
            return VERIFY_FAIL(error, "%lld at position %zu is no token id", (long long)token, i);
        }
        buffer_append(tokens, &(scored_token){.token = (int32_t)token}, sizeof(scored_token));
    }
    return tokens->failed ? VERIFY_FAIL_MEMORY(error) : KEEL_OK;
}

static keel_status read_repeats(const npy_array *array, size_t row, anchor *read,
                                keel_error *error) {
    for (size_t repeat = 0; repeat < read->repeats; repeat++) {
        anchor_case *added;
        VERIFY_TRY(anchor_add_case(read, &added, error));
        VERIFY_TRY(read_row(array, row, repeat, &added->tokens, error));
        if (repeat) buffer_append(&added->prompt, added[-1].prompt.data, added[-1].prompt.length);
        if (!repeat) VERIFY_TRY(read_prompt(read, row, &added->prompt, error));
        if (added->prompt.failed) return VERIFY_FAIL_MEMORY(error);
    }
    return KEEL_OK;
}

static keel_status read_array(const buffer *file, anchor *read, keel_error *error) {
    npy_array array;
    VERIFY_TRY(npy_parse(read->path, file, &array, error));
    if (array.kind == 'f' || array.rank < 2 || !array.size) {
        return VERIFY_FAIL(error,
                           "%s must hold whole numbers, of shape (prompts, positions) or (prompts, "
                           "positions, repeats)",
                           read->path);
    }
    if (array.size / array.item_size > MOST_ARRAY_IDS) {
        return VERIFY_FAIL(error, "%s holds more than %d ids", read->path, MOST_ARRAY_IDS);
    }
    read->repeats = array.shape[2];
    read->prompt_files = json_array();
    for (size_t row = 0; row < array.shape[0]; row++) {
        if (read_repeats(&array, row, read, error) != KEEL_OK) {
            return VERIFY_FAIL(error, "%s: prompt %zu: %s", read->path, row, error->message);
        }
    }
    return KEEL_OK;
}

/* ---- Any of them ---- */

static keel_status find_file(const char *path, anchor *read, keel_error *error) {
    static const char *const USUAL_NAMES[] = {"greedy_ids.npy", "our_ids.npy"};
    struct stat file;
    if (stat(path, &file) != 0) return VERIFY_FAIL_ERRNO(error, "read", path);
    snprintf(read->path, sizeof read->path, "%s", path);
    if (!S_ISDIR(file.st_mode)) return KEEL_OK;
    for (size_t i = 0; i < sizeof USUAL_NAMES / sizeof *USUAL_NAMES; i++) {
        snprintf(read->path, sizeof read->path, "%s/%s", path, USUAL_NAMES[i]);
        if (access(read->path, F_OK) == 0) return KEEL_OK;
    }
    return VERIFY_FAIL(error, "%s is a folder without %s; name the file of tokens", path,
                       USUAL_NAMES[0]);
}

static bool is_keels_own(const char *path) {
    const document_format formats[] = {ANCHOR_FORMAT, ORACLE_FORMAT, PROBE_FORMAT, RECEIPT_FORMAT,
                                       TRACE_FORMAT};
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        if (document_has_format(path, formats[i])) return true;
    }
    return false;
}

keel_status anchor_read(const char *path, anchor *read, keel_error *error) {
    /* Keel's other files are turned down by name. */
    if (is_keels_own(path)) return anchor_read_document(path, ANCHOR_FORMAT, read, error);
    *read = (anchor){.repeats = 1};
    VERIFY_TRY(find_file(path, read, error));
    buffer file = {0};
    keel_status status = read_whole_file(read->path, LARGEST_FILE, &file, error);
    if (status == KEEL_OK) {
        status = file_starts_with(read->path, NPY_MAGIC) ? read_array(&file, read, error)
                                                         : read_lines(&file, read, error);
    }
    buffer_free(&file);
    VERIFY_TRY(status);
    return case_count(read) ? KEEL_OK : VERIFY_FAIL(error, "%s has no cases", read->path);
}
