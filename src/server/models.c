#include "server/models.h"

#include <event2/http.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool check_name(const server *owner, const char *name, openai_error *error) {
    const json_t *names = owner->options->model_names;
    for (size_t i = 0; i < json_array_size(names); i++) {
        if (strcmp(json_string_value(json_array_get(names, i)), name) == 0) return true;
    }
    return !names || openai_fail(error, OPENAI_MODEL_NOT_FOUND, "model",
                                 "the model '%.256s' does not exist; this server has '%.256s'",
                                 name, owner->service->model_name);
}

bool check_model_field(const server *owner, const json_t *body, openai_error *error) {
    const json_t *name = given_field(body, "model");
    return !json_string_length(name) || check_name(owner, json_string_value(name), error);
}

static void write_model(buffer *out, const server *owner, const char *name) {
    buffer_comma(out);
    buffer_text(out, "{");
    buffer_member(out, "id", name);
    openai_write_fingerprint(out, owner->service);
    buffer_member(out, "root", owner->options->model);
    buffer_format(out,
                  ",\"object\":\"model\",\"created\":%" PRId64
                  ",\"owned_by\":\"keel\",\"max_model_len\":%d}",
                  owner->started, keel_engine_get_info(owner->service->engine)->max_model_len);
}

void serve_model_list(server *owner, http_connection *connection) {
    const json_t *names = owner->options->model_names;
    buffer body = {0};
    buffer_text(&body, "{\"object\":\"list\",\"data\":[");
    write_model(&body, owner, owner->service->model_name);
    for (size_t i = 1; i < json_array_size(names); i++) {
        write_model(&body, owner, json_string_value(json_array_get(names, i)));
    }
    buffer_text(&body, "]}");
    http_reply(connection, "application/json", &body);
}

void serve_info(server *owner, http_connection *connection) {
    const keel_runtime_info *runtime = keel_engine_get_info(owner->service->engine);
    buffer body = {0};
    buffer_text(&body, "{");
    buffer_member(&body, "model_path", owner->options->model);
    buffer_member(&body, "served_model_name", owner->service->model_name);
    openai_write_fingerprint(&body, owner->service);
    buffer_member(&body, "version", keel_version());
    buffer_member(&body, "device", runtime->device);
    buffer_member(&body, "numerics", runtime->numerics);
    buffer_format(
        &body, ",\"max_model_len\":%d,\"max_num_seqs\":%d,\"block_size\":%d,\"num_blocks\":%d}",
        runtime->max_model_len, runtime->max_num_seqs, runtime->block_size, runtime->num_blocks);
    http_reply(connection, "application/json", &body);
}

void serve_model(server *owner, http_connection *connection) {
    char *name = evhttp_uridecode(http_request_of(connection)->path + strlen(MODEL_PATH), 0, NULL);
    openai_error error;
    if (name ? check_name(owner, name, &error) : fail_for_memory(&error)) {
        buffer body = {0};
        write_model(&body, owner, owner->options->model_names ? name : owner->service->model_name);
        http_reply(connection, "application/json", &body);
    } else {
        http_reply_error(connection, &error);
    }
    free(name);
}
