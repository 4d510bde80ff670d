#include "verify/probe_record.h"

#include <stdlib.h>

#include "verify/failure.h"

#define LOGITS_ENDING ".f32"

const char *probe_way_name(probe_way way) {
    static const char *const names[PROBE_WAYS] = {"alone", "combined", "microbatched", "concurrent",
                                                  "cached"};
    return names[way];
}

void probe_record_free(probe_record *record) {
    json_decref(record->document);
    json_decref(record->samples);
    free(record->logits);
    *record = (probe_record){0};
}

/* ---- Writing ---- */

void probe_record_set(probe_record *record, json_t *object, const char *key, json_t *value) {
    record->lacked_memory |= json_object_set_new(object, key, value) != 0;
}

json_t *probe_record_add(probe_record *record, probe_pass pass, int32_t prompt) {
    json_t *sample = json_pack("{ss ss si si}", "way", probe_way_name(pass.way), "first",
                               probe_way_name(pass.first), "repeat", pass.repeat, "prompt", prompt);
    if (json_array_append_new(record->samples, sample) == 0) return sample;
    record->lacked_memory = true;
    return NULL;
}

static keel_status save(probe_record *record, const char *failure, keel_error *error) {
    probe_record_set(record, record->document, "completed", json_boolean(!failure));
    if (failure) probe_record_set(record, record->document, "verdict", json_null());
    probe_record_set(record, record->document, "error", document_string(failure));
    if (record->lacked_memory && !failure) return VERIFY_FAIL_MEMORY(error);
    if (!record->path) return KEEL_OK;
    return document_write(record->path, OUTPUT_REPLACE, record->document, error);
}

keel_status probe_record_start(probe_record *record, const char *path, keel_error *error) {
    *record = (probe_record){.document = document_new(PROBE_FORMAT), .samples = json_array()};
    if (path) VERIFY_TRY(document_check_replaceable(path, PROBE_FORMAT, error));
    record->path = path;
    const keel_status status = save(record, "the probe did not finish", error);
    if (status != KEEL_OK) record->path = NULL;
    return status;
}

keel_status probe_record_supersede(const char *path, keel_error *error) {
    if (!document_has_format(path, PROBE_FORMAT)) return KEEL_OK;
    probe_record unfinished;
    const keel_status status = probe_record_start(&unfinished, path, error);
    probe_record_free(&unfinished);
    return status;
}

static keel_status save_logits(probe_record *record, receipt *kept, keel_error *error) {
    if (!record->path || !record->logits) return KEEL_OK;
    char path[PATH_MAX + sizeof LOGITS_ENDING];
    snprintf(path, sizeof path, "%s" LOGITS_ENDING, record->path);
    const size_t bytes = json_array_size(record->samples) * record->vocabulary * sizeof(float);
    sha256 hash;
    VERIFY_TRY(sha256_of_bytes(record->logits, bytes, &hash, error));
    VERIFY_TRY(output_write(path, OUTPUT_REPLACE, record->logits, bytes, error));
    probe_record_set(
        record, record->document, "logits",
        json_pack("{so ss}", "file", document_string(basename(path)), "sha256", hash.text));
    receipt_add_evidence(kept, path);
    return KEEL_OK;
}

keel_status probe_record_finish(probe_record *record, const char *failure, receipt *kept,
                                keel_error *error) {
    keel_status status = save_logits(record, kept, error);
    probe_record_set(record, record->document, "samples", json_incref(record->samples));
    if (status == KEEL_OK) status = save(record, failure, error);
    if (status != KEEL_OK) save(record, failure ? failure : error->message, NULL);
    if (record->path) receipt_add_evidence(kept, record->path);
    return status;
}

/* ---- Reading ---- */

static keel_status read_floats(const char *path, size_t count, float **floats, keel_error *error) {
    *floats = calloc(count, sizeof **floats);
    if (!*floats) return VERIFY_FAIL_MEMORY(error);
    FILE *stream = fopen(path, "rbe");
    if (!stream) return VERIFY_FAIL_ERRNO(error, "read", path);
    const bool whole = fread(*floats, sizeof **floats, count, stream) == count;
    fclose(stream);
    return whole ? KEEL_OK : VERIFY_FAIL(error, "cannot read all of %s", path);
}

static keel_status read_logits(const char *record_path, probe_record *record, keel_error *error) {
    const json_t *named = json_object_get(record->document, "logits");
    const json_int_t vocabulary = document_integer(record->document, "vocabulary");
    if (!named || vocabulary < 1) {
        return VERIFY_FAIL(error, "%s names no logits; write a record with --output", record_path);
    }
    record->vocabulary = (size_t)vocabulary;
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", (int)(basename(record_path) - record_path), record_path,
             basename(document_text(named, "file")));
    const size_t count = json_array_size(record->samples) * record->vocabulary;
    sha256 hash;
    uint64_t bytes;
    VERIFY_TRY(sha256_of_file(path, &hash, &bytes, error));
    if (bytes < count * sizeof(float)) return VERIFY_FAIL(error, "%s is cut short", path);
    if (strcmp(hash.text, document_text(named, "sha256")) != 0) {
        return VERIFY_FAIL(error, "%s does not have the hash that %s gives", path, record_path);
    }
    return read_floats(path, count, &record->logits, error);
}

keel_status probe_record_read(const char *path, probe_record *record, keel_error *error) {
    *record = (probe_record){0};
    VERIFY_TRY(document_read(path, PROBE_FORMAT, &record->document, error));
    if (!json_is_true(json_object_get(record->document, "completed"))) {
        return VERIFY_FAIL(error, "%s is the record of a failed probe: %s", path,
                           document_text(record->document, "error"));
    }
    record->samples = json_incref(json_object_get(record->document, "samples"));
    if (!json_array_size(record->samples)) return VERIFY_FAIL(error, "%s has no samples", path);
    const bool from_server = json_object_get(json_array_get(record->samples, 0), "logprobs");
    return from_server ? KEEL_OK : read_logits(path, record, error);
}
