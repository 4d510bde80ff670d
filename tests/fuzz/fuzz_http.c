/* The input is what a client sends on one connection. The requests that are read from it, and the
 * refusal that ends them, must not depend on how the bytes arrive. */
#include "fuzz.h"
#include "server/http/request.h"
#include "support/testing.h"

void fuzz_set_up(void) {
    static const char *const seeds[] = {
        "GET /health?x=1 HTTP/1.0\n\n\r\nGET http://a/v1/models HTTP/1.1\r\nHost: a\r\n\r\n",
        "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k \r\nOrigin: null\r\n"
        "Content-Length: 2\r\nContent-Encoding: identity\r\nConnection: close\r\n\r\n{}",
        "POST /tokenize HTTP/1.1\r\nhost: a\r\nExpect: 100-continue\r\n"
        "Transfer-Encoding: chunked\r\n\r\n1;x=y\r\n{\r\n0A \r\n\"prompt\":}\r\n0\r\nT: 1\r\n\r\n"};
    for (size_t i = 0; i < KL_COUNT(seeds); i++) fuzz_seed(seeds[i], strlen(seeds[i]));
}

static void note_string(kl_buffer *out, const char *text) {
    for (const char *at = text; at && *at; at++) assert((unsigned char)*at >= ' ' || *at == '\t');
    kl_buffer_append(out, text ? text : "\n", strlen(text ? text : "\n") + 1);
}

static void note_request(kl_buffer *out, const http_request *request) {
    const char *length = request->headers[HTTP_CONTENT_LENGTH];
    assert(!length || strtoull(length, NULL, 10) == request->body.length);
    note_string(out, request->method);
    note_string(out, request->path);
    for (int i = 0; i < HTTP_HEADER_COUNT; i++) note_string(out, request->headers[i]);
    note_string(out, request->wants_close ? "close" : "keep");
    if (request->body.length) kl_buffer_append(out, request->body.data, request->body.length);
}

static kl_buffer read_all(const char *data, size_t size, int32_t longest_step) {
    kl_buffer out = {0};
    http_request request = {0};
    openai_error error;
    uint64_t random = size;
    http_progress progress = HTTP_NEEDS_MORE;
    for (const char *at = data, *end = data; progress != HTTP_REFUSED;) {
        if (progress == HTTP_NEEDS_MORE) {
            assert(at == end);
            const size_t left = size - (size_t)(end - data);
            const size_t step = (size_t)test_random_between(&random, 1, longest_step);
            if (!left) break;
            end += KL_MIN(step, left);
        }
        progress = http_request_read(&request, &at, end, &error);
        if (progress != HTTP_ALL_READ) continue;
        note_request(&out, &request);
        http_request_clear(&request);
    }
    if (progress == HTTP_REFUSED) {
        assert(openai_error_http_status(&error) / 100 == 4);
        note_string(&out, "refused");
    }
    http_request_clear(&request);
    return out;
}

void fuzz_one(const char *data, size_t size) {
    const kl_buffer whole = read_all(data, size, INT32_MAX), split = read_all(data, size, 8);
    assert(fuzz_same(&whole, &split));
    free(whole.data);
    free(split.data);
}
