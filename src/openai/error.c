#include <stdarg.h>
#include <stdio.h>

#include "openai/request.h"

enum { FIRST_SERVER_STATUS = 500 };

static const struct {
    const char *name;
    int http_status;
} codes[] = {
    [OPENAI_INVALID_JSON] = {"invalid_json", 400},
    [OPENAI_TOO_LARGE] = {"request_too_large", 413},
    [OPENAI_MISSING_PARAMETER] = {"missing_required_parameter", 400},
    [OPENAI_INVALID_VALUE] = {"invalid_value", 400},
    [OPENAI_UNSUPPORTED_PARAMETER] = {"unsupported_parameter", 400},
    [OPENAI_CONTEXT_EXCEEDED] = {"context_length_exceeded", 400},
    [OPENAI_OUT_OF_MEMORY] = {"out_of_memory", 503},
    [OPENAI_ENGINE_FAILURE] = {"engine_failure", 500},
    [OPENAI_INVALID_HTTP] = {"invalid_http", 400},
    [OPENAI_INVALID_API_KEY] = {"invalid_api_key", 401},
    [OPENAI_FORBIDDEN] = {"forbidden", 403},
    [OPENAI_ROUTE_NOT_FOUND] = {"unknown_url", 404},
    [OPENAI_MODEL_NOT_FOUND] = {"model_not_found", 404},
    [OPENAI_WRONG_METHOD] = {"method_not_allowed", 405},
    [OPENAI_TIMEOUT] = {"request_timeout", 408},
    [OPENAI_UNSUPPORTED_ENCODING] = {"unsupported_encoding", 415},
    [OPENAI_QUEUE_FULL] = {"queue_full", 429},
    [OPENAI_HEADERS_TOO_LARGE] = {"headers_too_large", 431},
    [OPENAI_OVERLOADED] = {"overloaded", 503},
    [OPENAI_SHUTTING_DOWN] = {"shutting_down", 503},
    [OPENAI_ENGINE_STUCK] = {"engine_stuck", 503},
    [OPENAI_DEVICE_FAILED] = {"device_failed", 503},
};

bool openai_fail(openai_error *error, openai_error_code code, const char *param, const char *format,
                 ...) {
    error->code = code;
    snprintf(error->param, sizeof error->param, "%s", param ? param : "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

bool fail_for_memory(openai_error *error) {
    return openai_fail(error, OPENAI_OUT_OF_MEMORY, NULL, "out of memory");
}

bool fail_for_size(openai_error *error) {
    return openai_fail(error, OPENAI_TOO_LARGE, NULL, "the request is larger than %d MiB",
                       OPENAI_MAX_BODY_BYTES >> 20);
}

bool fail_from_library(openai_error *error, const keel_error *cause, const char *param) {
    openai_error_code code = OPENAI_ENGINE_FAILURE;
    if (cause->status == KEEL_INVALID_ARGUMENT) code = OPENAI_INVALID_VALUE;
    if (cause->status == KEEL_UNSUPPORTED) code = OPENAI_UNSUPPORTED_PARAMETER;
    if (cause->status == KEEL_OUT_OF_MEMORY) code = OPENAI_OUT_OF_MEMORY;
    bool client_at_fault = codes[code].http_status < FIRST_SERVER_STATUS;
    return openai_fail(error, code, client_at_fault ? param : NULL, "%s", cause->message);
}

int openai_error_http_status(const openai_error *error) {
    return codes[error->code].http_status;
}

void openai_write_error_members(buffer *out, const openai_error *error) {
    bool client_at_fault = openai_error_http_status(error) < FIRST_SERVER_STATUS;
    buffer_member(out, "message", error->message);
    buffer_member(out, "type", client_at_fault ? "invalid_request_error" : "server_error");
    buffer_member(out, "param", error->param[0] ? error->param : NULL);
    buffer_member(out, "code", codes[error->code].name);
}

void openai_write_error(buffer *out, const openai_error *error) {
    buffer_text(out, "{\"error\":{");
    openai_write_error_members(out, error);
    buffer_text(out, "}}");
}

/* Claude Code shortens its conversation when it reads "prompt is too long". */
void openai_write_messages_error(buffer *out, const openai_error *error) {
    static const struct {
        int status;
        const char *type;
    } types[] = {{401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
                 {413, "request_too_large"},    {429, "rate_limit_error"}, {500, "api_error"},
                 {503, "overloaded_error"}};
    const char *type = "invalid_request_error";
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        if (types[i].status == openai_error_http_status(error)) type = types[i].type;
    }
    char message[sizeof error->message + 32];
    snprintf(message, sizeof message, "%s%s",
             error->code == OPENAI_CONTEXT_EXCEEDED ? "prompt is too long: " : "", error->message);
    buffer_text(out, "{\"type\":\"error\",\"error\":{");
    buffer_member(out, "type", type);
    buffer_member(out, "message", message);
    buffer_text(out, "}}");
}
