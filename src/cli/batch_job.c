#include "cli/batch_job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "verify/json_lines.h"

/* ---- Answers ---- */

static void open_answer(batch_job *job) {
    buffer_text(&job->answer, "{");
    if (!job->enveloped) return;
    buffer_format(&job->answer,
                  "\"id\":\"batch_req_%" PRIu64 "\",\"custom_id\":", job->line_number);
    if (job->custom_id) {
        buffer_string(&job->answer, json_string_value(job->custom_id),
                      json_string_length(job->custom_id));
    } else {
        buffer_text(&job->answer, "null");
    }
}

static void answer_with_error(batch_job *job, const openai_error *cause) {
    openai_error error;
    openai_fail(&error, cause->code, cause->param, "line %" PRIu64 ": %s", job->line_number,
                cause->message);
    buffer_text(&job->complaint, error.message);
    open_answer(job);
    if (job->enveloped) buffer_member(&job->answer, "response", NULL);
    buffer_key(&job->answer, "error");
    buffer_text(&job->answer, "{");
    openai_write_error_members(&job->answer, &error);
    buffer_format(&job->answer, ",\"line\":%" PRIu64 "}}", job->line_number);
}

static void answer_with_response(batch_job *job) {
    job->usage = openai_call_usage(job->call);
    if (job->enveloped) {
        open_answer(job);
        buffer_text(&job->answer, ",\"response\":{\"status_code\":200");
        buffer_member(&job->answer, "request_id", openai_call_id(job->call));
        buffer_key(&job->answer, "body");
    }
    openai_call_response(job->call, &job->answer);
    if (job->enveloped) buffer_text(&job->answer, "},\"error\":null}");
}

/* ---- Requests ---- */

static json_t *parse_line(const input_line *line, openai_error *error) {
    openai_error cause;
    json_t *object = openai_parse_json(line->text, line->length, &cause);
    if (object) return object;
    const char *hint = json_lines_mistake(line->text, line->length);
    openai_fail(error, cause.code, NULL, "%s%s%s", cause.message, hint ? "; " : "",
                hint ? hint : "");
    return NULL;
}

/* Checks an envelope. Its url, if it has one, decides the route. */
static bool read_envelope(const json_t *envelope, openai_route *route, openai_error *error) {
    const json_t *custom_id = given_field(envelope, "custom_id");
    const json_t *method = given_field(envelope, "method"), *url = given_field(envelope, "url");
    if (custom_id && !json_is_string(custom_id)) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "custom_id", "custom_id must be a string");
    }
    if (method && !is_word(method, "POST")) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "method", "method must be POST");
    }
    if (!json_is_object(given_field(envelope, "body"))) {
        return openai_fail(error, OPENAI_INVALID_VALUE, "body", "body must be a JSON object");
    }
    if (!url) return true;
    static const char *const urls[] = {[OPENAI_COMPLETIONS] = "/v1/completions",
                                       [OPENAI_CHAT] = "/v1/chat/completions",
                                       [OPENAI_EMBEDDINGS] = "/v1/embeddings",
                                       [OPENAI_RESPONSES] = "/v1/responses"};
    for (*route = 0; *route < sizeof urls / sizeof *urls; ++*route) {
        if (is_word(url, urls[*route])) return true;
    }
    return openai_fail(
        error, OPENAI_INVALID_VALUE, "url",
        "url must be /v1/completions, /v1/chat/completions, /v1/responses or /v1/embeddings");
}

bool batch_read_line(const input_line *line, batch_line *read, openai_error *error) {
    json_t *object = parse_line(line, error);
    *read = (batch_line){.object = object};
    if (!object) return false;
    json_t *custom_id = given_field(object, "custom_id"), *body = given_field(object, "body");
    bool bare = given_field(object, "prompt") || given_field(object, "messages");
    read->enveloped = !bare && (body || custom_id);
    read->body = read->enveloped ? body : object;
    read->route = given_field(read->body, "messages") ? OPENAI_CHAT : OPENAI_COMPLETIONS;
    if (read->enveloped) return read_envelope(object, &read->route, error);
    return bare || openai_fail(error, OPENAI_MISSING_PARAMETER, "prompt",
                               "the request has neither prompt nor messages");
}

static bool submit(batch_job *job, const openai_service *service, const batch_line *read,
                   waker *wake, openai_error *error) {
    job->call = openai_call_create(service, read->route, read->body, error);
    if (!job->call) return false;
    openai_call_decline_stream(job->call);
    return openai_call_submit(job->call, waker_notify, wake, error);
}

static void end_call(batch_job *job) {
    openai_call_destroy(job->call);
    job->call = NULL;
}

batch_job *batch_job_start(const openai_service *service, const input_line *line, waker *wake) {
    batch_job *job = calloc(1, sizeof *job);
    if (!job) return NULL;
    job->line_number = line->number;
    job->line_end = line->end;
    openai_error error;
    batch_line read;
    bool valid = batch_read_line(line, &read, &error);
    json_t *custom_id = given_field(read.object, "custom_id");
    if (json_is_string(custom_id)) job->custom_id = json_incref(custom_id);
    job->enveloped = read.enveloped;
    if (!valid || !submit(job, service, &read, wake, &error)) {
        answer_with_error(job, &error);
        end_call(job);
    }
    json_decref(read.object);
    return job;
}

bool batch_job_advance(batch_job *job) {
    if (!openai_call_pump(job->call)) return false;
    const openai_error *error = openai_call_error(job->call);
    if (error) {
        answer_with_error(job, error);
    } else {
        answer_with_response(job);
    }
    end_call(job);
    return true;
}

void batch_job_destroy(batch_job *job) {
    end_call(job);
    json_decref(job->custom_id);
    buffer_free(&job->answer);
    buffer_free(&job->complaint);
    free(job);
}
