#include "hub/api.h"

#include "hub/failure.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_LISTING_BYTES = 64 << 20 };

/* ---- Files ---- */

keel_status hub_api_describe(hub_client *client, hub_file *file, keel_error *error) {
    const hub_request request = {.kind = HUB_DESCRIPTION,
                                 .revision = file->commit.id,
                                 .file = file->name,
                                 .subject = file->name};
    HUB_TRY(hub_client_send(client, &request, error));
    const char *etag = hub_client_linked_header(client, "X-Linked-Etag", "ETag");
    etag += strspn(etag, "W/\"");
    const size_t digits = strcspn(etag, "\"");
    snprintf(file->etag, sizeof file->etag, "%.*s", (int)digits, etag);
    if ((digits != HUB_SHA1_DIGITS && digits != HUB_SHA256_DIGITS) ||
        !hub_is_hash(file->etag, digits)) {
        return HUB_FAIL(error, "%s gave no hash (ETag) to check %s against",
                        hub_client_host(client), file->name);
    }
    const char *size = hub_client_linked_header(client, "X-Linked-Size", "Content-Length");
    char *end;
    file->size = strtoll(size, &end, 10);
    if (end == size || *end || file->size < 0) {
        return HUB_FAIL(error, "%s gave no size for %s", hub_client_host(client), file->name);
    }
    return KEEL_OK;
}

keel_status hub_api_download(hub_client *client, const hub_file *file, hub_sink *sink,
                             keel_error *error) {
    if (sink->length == file->size) return KEEL_OK;
    const hub_request request = {.kind = HUB_CONTENT,
                                 .revision = file->commit.id,
                                 .file = file->name,
                                 .subject = file->name,
                                 .sink = sink,
                                 .max_length = file->size};
    return hub_client_send(client, &request, error);
}

/* ---- Listings ---- */

typedef struct memory_sink {
    hub_sink base;
    char *data;
} memory_sink;

static keel_status write_to_memory(hub_sink *sink, int64_t offset, const char *data, size_t count,
                                   keel_error *error) {
    memory_sink *memory = (memory_sink *)sink;
    char *grown = realloc(memory->data, (size_t)offset + count + 1);
    if (!grown) return HUB_FAIL_MEMORY(error);
    memcpy(grown + offset, data, count);
    memory->data = grown;
    sink->length = offset + (int64_t)count;
    return KEEL_OK;
}

static keel_status read_listing(const hub_client *client, const json_t *reply, hub_commit *commit,
                                json_t **files, keel_error *error) {
    const char *id = json_string_value(json_object_get(reply, "sha"));
    const json_t *siblings = json_object_get(reply, "siblings");
    if (!id || !hub_parse_commit(id, commit) || !json_is_array(siblings)) {
        return HUB_FAIL(error,
                        "%s did not answer with a commit and its files; check HF_ENDPOINT and any "
                        "proxy",
                        hub_client_host(client));
    }
    *files = json_object();
    for (size_t i = 0; *files && i < json_array_size(siblings); i++) {
        const json_t *name = json_object_get(json_array_get(siblings, i), "rfilename");
        if (json_is_string(name) &&
            json_object_set_new(*files, json_string_value(name), json_null())) {
            json_decref(*files);
            *files = NULL;
        }
    }
    return *files ? KEEL_OK : HUB_FAIL_MEMORY(error);
}

keel_status hub_api_list(hub_client *client, const char *revision, hub_commit *commit,
                         json_t **files, keel_error *error) {
    char subject[HUB_NAME_MAX + 16];
    snprintf(subject, sizeof subject, "revision %s", revision);
    memory_sink body = {.base.write = write_to_memory};
    const hub_request request = {.kind = HUB_LISTING,
                                 .revision = revision,
                                 .subject = subject,
                                 .sink = &body.base,
                                 .max_length = MAX_LISTING_BYTES};
    keel_status status = hub_client_send(client, &request, error);
    if (status == KEEL_OK) {
        json_t *reply = json_loadb(body.data, (size_t)body.base.length,
                                   JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
        status = read_listing(client, reply, commit, files, error);
        json_decref(reply);
    }
    free(body.data);
    return status;
}
