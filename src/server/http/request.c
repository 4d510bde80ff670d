/* Whatever a proxy in front might frame differently is refused: two lengths, a folded header, a
 * space before a colon, a bare LF around a chunk. */
#include "server/http/request.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

static const char *const header_names[HTTP_HEADER_COUNT] = {
    [HTTP_HOST] = "Host",
    [HTTP_ORIGIN] = "Origin",
    [HTTP_AUTHORIZATION] = "Authorization",
    [HTTP_API_KEY] = "X-Api-Key",
    [HTTP_CONTENT_LENGTH] = "Content-Length",
    [HTTP_CONTENT_ENCODING] = "Content-Encoding",
    [HTTP_TRANSFER_ENCODING] = "Transfer-Encoding",
    [HTTP_EXPECT] = "Expect",
    [HTTP_REQUESTED_HEADERS] = "Access-Control-Request-Headers",
};

static bool malformed(openai_error *error, const char *reason) {
    return openai_fail(error, OPENAI_INVALID_HTTP, NULL, "invalid HTTP: %s", reason);
}

static bool keep(char **place, const char *text, size_t length, openai_error *error) {
    *place = strndup(text, length);
    return *place || fail_for_memory(error);
}

/* The length of the method or header name that `text` starts with. */
static size_t token_length(const char *text) {
    return strspn(text,
                  "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS "!#$%&'*+-.^_`|~");
}

/* ---- The head ---- */

/* A target may be a whole URL. */
static const char *skip_authority(const char *target) {
    static const char scheme[] = "http://";
    if (strncasecmp(target, scheme, strlen(scheme)) != 0) return target;
    target += strlen(scheme);
    return target + strcspn(target, "/? ");
}

static bool read_request_line(http_request *request, const char *line, openai_error *error) {
    if (!*line) return true;
    size_t method_length = token_length(line);
    const char *target = line + method_length + 1;
    const char *version = method_length && line[method_length] == ' ' ? strchr(target, ' ') : NULL;
    if (!version) return malformed(error, "the first line must be like GET /health HTTP/1.1");
    request->is_http_1_0 = request->wants_close = strcmp(version, " HTTP/1.0") == 0;
    if (!request->is_http_1_0 && strcmp(version, " HTTP/1.1") != 0) {
        return malformed(error, "the version must be HTTP/1.1 or HTTP/1.0");
    }
    request->next = HTTP_HEADERS;
    const char *path = skip_authority(target);
    return keep(&request->method, line, method_length, error) &&
           keep(&request->path, path, strcspn(path, "? "), error);
}

static bool read_header(http_request *request, char *line, openai_error *error) {
    size_t name_length = token_length(line);
    if (!name_length || line[name_length] != ':') {
        return malformed(error, "a header must be a name, a colon and a value");
    }
    line[name_length] = '\0';
    const char *value = line + name_length + 1;
    value += strspn(value, " \t");
    size_t length = strlen(value);
    while (length && strchr(" \t", value[length - 1])) length--;

    if (strcasecmp(line, "Connection") == 0 && strcasestr(value, "close")) {
        request->wants_close = true;
    }
    for (int i = 0; i < HTTP_HEADER_COUNT; i++) {
        if (strcasecmp(line, header_names[i]) != 0) continue;
        if (!request->headers[i]) return keep(&request->headers[i], value, length, error);
        return openai_fail(error, OPENAI_INVALID_HTTP, NULL, "invalid HTTP: %s is given twice",
                           header_names[i]);
    }
    return true;
}

/* strtoull gives its largest value for a number that is larger still. */
static bool announce_bytes(http_request *request, unsigned long long count, openai_error *error) {
    if (count > OPENAI_MAX_BODY_BYTES - request->body.length) return fail_for_size(error);
    request->remaining = (size_t)count;
    return true;
}

static bool choose_framing(http_request *request, openai_error *error) {
    const char *length = request->headers[HTTP_CONTENT_LENGTH];
    const char *transfer = request->headers[HTTP_TRANSFER_ENCODING];
    if (transfer) {
        if (length || request->is_http_1_0 || strcasecmp(transfer, "chunked") != 0) {
            return malformed(error, "Transfer-Encoding must be chunked, in HTTP/1.1 and with no "
                                    "Content-Length");
        }
        request->next = HTTP_CHUNK_SIZE;
        return true;
    }
    if (length && (!*length || length[strspn(length, DIGITS)])) {
        return malformed(error, "Content-Length must be a whole number");
    }
    if (length && !announce_bytes(request, strtoull(length, NULL, 10), error)) return false;
    request->next = request->remaining ? HTTP_CONTENT : HTTP_END;
    return true;
}

static bool finish_head(http_request *request, openai_error *error) {
    if (!request->headers[HTTP_HOST] && !request->is_http_1_0) {
        return malformed(error, "the request has no Host header");
    }
    const char *encoding = request->headers[HTTP_CONTENT_ENCODING];
    if (encoding && strcasecmp(encoding, "identity") != 0) {
        return openai_fail(error, OPENAI_UNSUPPORTED_ENCODING, NULL,
                           "Content-Encoding is not supported; send the body uncompressed");
    }
    return choose_framing(request, error);
}

/* ---- Chunks ---- */

static bool read_chunk_size(http_request *request, const char *line, openai_error *error) {
    size_t digits = strspn(line, DIGITS "abcdefABCDEF");
    char after = line[digits + strspn(line + digits, " \t")];
    if (!digits || (after && after != ';')) {
        return malformed(error, "a chunk must start with its size in hexadecimal");
    }
    if (!announce_bytes(request, strtoull(line, NULL, 16), error)) return false;
    request->next = request->remaining ? HTTP_CHUNK_DATA : HTTP_TRAILERS;
    return true;
}

/* ---- Lines and data ---- */

static bool read_line(http_request *request, char *line, openai_error *error) {
    switch (request->next) {
    case HTTP_REQUEST_LINE: return read_request_line(request, line, error);
    case HTTP_HEADERS:
        return *line ? read_header(request, line, error) : finish_head(request, error);
    case HTTP_CHUNK_SIZE: return read_chunk_size(request, line, error);
    case HTTP_CHUNK_END:
        request->next = HTTP_CHUNK_SIZE;
        return !*line || malformed(error, "a chunk is longer than its size");
    default:
        if (!*line) request->next = HTTP_END;
        return true;
    }
}

static bool has_control_bytes(const char *text, size_t length) {
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)text[i];
        if ((byte < ' ' && !strchr("\t\r\n", byte)) || byte == '\0' || byte == 0x7f) return true;
    }
    return false;
}

/* Takes bytes up to the end of a line, and reads the line if that is there. */
static bool take_line(http_request *request, const char **at, const char *end,
                      openai_error *error) {
    const char *newline = memchr(*at, '\n', (size_t)(end - *at));
    size_t length = (size_t)((newline ? newline + 1 : end) - *at);
    buffer *line = &request->line;
    bool around_chunk = request->next == HTTP_CHUNK_SIZE || request->next == HTTP_CHUNK_END;
    if (!around_chunk) request->head_bytes += length;
    if (request->head_bytes > HTTP_MAX_HEAD_BYTES || line->length + length > HTTP_MAX_HEAD_BYTES) {
        return openai_fail(error, OPENAI_HEADERS_TOO_LARGE, NULL,
                           "the headers are larger than %d KiB", HTTP_MAX_HEAD_BYTES >> 10);
    }
    if (has_control_bytes(*at, length)) {
        return malformed(error, "a line holds a control character; is this https:// for http://?");
    }
    buffer_append(line, *at, length);
    *at += length;
    if (line->failed) return fail_for_memory(error);
    if (!newline) return true;

    char *ending = line->data + strcspn(line->data, "\r\n");
    if (strcmp(ending, "\r\n") != 0 && (around_chunk || *ending != '\n')) {
        return malformed(error, "a line must end with CR LF");
    }
    *ending = '\0';
    line->length = 0;
    return read_line(request, line->data, error);
}

static bool take_data(http_request *request, const char **at, const char *end,
                      openai_error *error) {
    size_t length = (size_t)(end - *at);
    if (length > request->remaining) length = request->remaining;
    buffer_append(&request->body, *at, length);
    *at += length;
    request->remaining -= length;
    if (!request->remaining) {
        request->next = request->next == HTTP_CONTENT ? HTTP_END : HTTP_CHUNK_END;
    }
    return !request->body.failed || fail_for_memory(error);
}

http_progress http_request_read(http_request *request, const char **at, const char *end,
                                openai_error *error) {
    while (request->next != HTTP_END) {
        if (*at == end) return HTTP_NEEDS_MORE;
        http_part part = request->next;
        bool is_data = part == HTTP_CONTENT || part == HTTP_CHUNK_DATA;
        if (!(is_data ? take_data : take_line)(request, at, end, error)) return HTTP_REFUSED;
        if (part == HTTP_HEADERS && request->next != HTTP_HEADERS) return HTTP_HEAD_READ;
    }
    return HTTP_ALL_READ;
}

void http_request_clear(http_request *request) {
    free(request->method);
    free(request->path);
    for (int i = 0; i < HTTP_HEADER_COUNT; i++) free(request->headers[i]);
    buffer_free(&request->body);
    buffer_free(&request->line);
    *request = (http_request){0};
}
