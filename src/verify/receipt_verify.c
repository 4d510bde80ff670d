/* Reading a receipt, and holding the files that it names to their hashes. */
#include "verify/failure.h"
#include "verify/receipt.h"

#include <unistd.h>

static bool has_shape(json_t *document) {
    json_t *files, *cases, *diagnostic;
    const char *text;
    int completed;
    if (json_unpack(document, "{ss s{sb} so so so}", "command", &text, "outcome", "completed",
                    &completed, "files", &files, "cases", &cases, "diagnostic", &diagnostic) != 0) {
        return false;
    }
    bool valid = json_array_size(files) && json_is_array(cases) && json_is_array(diagnostic);
    for (size_t i = 0; valid && i < json_array_size(files); i++) {
        valid = json_unpack(json_array_get(files, i), "{ss ss ss}", "role", &text, "path", &text,
                            "sha256", &text) == 0;
    }
    for (size_t i = 0; valid && i < json_array_size(cases); i++) {
        json_t *failure;
        valid =
            !json_unpack(json_array_get(cases, i), "{ss so}", "name", &text, "failure", &failure) &&
            (json_is_null(failure) || json_is_string(failure));
    }
    return valid;
}

keel_status receipt_read(const char *path, json_t **document, keel_error *error) {
    VERIFY_TRY(document_read(path, RECEIPT_FORMAT, document, error));
    if (has_shape(*document)) return KEEL_OK;
    json_decref(*document);
    *document = NULL;
    return VERIFY_FAIL(error, "%s is damaged: its command, outcome, cases or files are not valid",
                       path);
}

/* Gives "unchanged", "changed", "cut short", "missing" or "unreadable". */
static const char *state_at(const char *path, const json_t *file) {
    sha256 hash;
    uint64_t size;
    if (access(path, F_OK) != 0) return "missing";
    if (sha256_of_file(path, &hash, &size, NULL) != KEEL_OK) return "unreadable";
    if (strcmp(hash.text, document_text(file, "sha256")) == 0) return "unchanged";
    const json_int_t bytes = json_integer_value(json_object_get(file, "bytes"));
    return (json_int_t)size < bytes ? "cut short" : "changed";
}

/* Evidence that is gone from its place may have travelled with the receipt. */
static json_t *check_file(const char *receipt_path, const json_t *file) {
    const char *path = document_text(file, "path"), *role = document_text(file, "role");
    char beside[2 * PATH_MAX];
    snprintf(beside, sizeof beside, "%.*s%s", (int)(basename(receipt_path) - receipt_path),
             receipt_path, basename(path));
    if (strcmp(role, "evidence") == 0 && access(path, F_OK) != 0 && access(beside, F_OK) == 0) {
        path = beside;
    }
    return json_pack("{ss so ss}", "role", role, "path", document_string(path), "state",
                     state_at(path, file));
}

static keel_status verify_files(const char *path, const json_t *document, finding *found,
                                keel_error *error) {
    const json_t *files = json_object_get(document, "files");
    json_t *outcome = json_object_get(document, "outcome"), *checks = json_array();
    size_t unchanged = 0;
    for (size_t i = 0; i < json_array_size(files); i++) {
        json_t *check = check_file(path, json_array_get(files, i));
        if (json_array_append_new(checks, check) != 0) break;
        const char *state = document_text(check, "state");
        if (strcmp(state, "unchanged") == 0) {
            unchanged++;
        } else {
            buffer_format(&found->text, "%s: %s %s\n", state, document_text(check, "role"),
                          document_text(check, "path"));
        }
    }
    const bool completed = json_is_true(json_object_get(outcome, "completed"));
    const bool all_checked = json_array_size(checks) == json_array_size(files);
    found->passed = completed && unchanged == json_array_size(files);
    buffer_format(&found->text, "%s: %zu of %zu files are unchanged, and keel %s %s%s\n",
                  found->passed ? "verified" : "not verified", unchanged, json_array_size(files),
                  document_text(document, "command"), completed ? "ended with: " : "broke off",
                  document_text(outcome, "verdict"));
    found->json =
        json_pack("{sb sO so}", "verified", found->passed, "outcome", outcome, "files", checks);
    return all_checked && found->json ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

keel_status receipt_verify(const char *path, finding *found, keel_error *error) {
    *found = (finding){0};
    json_t *document;
    VERIFY_TRY(receipt_read(path, &document, error));
    const keel_status status = verify_files(path, document, found, error);
    json_decref(document);
    return status;
}
