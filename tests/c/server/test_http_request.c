/* The request parser, on RFC 9112's cases and on damaged input, however it is cut into pieces. */
#include <stdlib.h>
#include <string.h>

#include "server/http/request.h"
#include "support/testing.h"

#define POST "POST /p HTTP/1.1\r\nHost: h\r\n"
#define CHUNKED POST "Transfer-Encoding: chunked\r\n\r\n"

typedef struct example {
    const char *input, *outcome;
} example;

static const example examples[] = {
    {"GET /a?b=/c HTTP/1.1\r\nHost: h\r\n\r\n", "GET /a h keep [] []"},
    {"\r\nGET /a HTTP/1.1\nhOST: \t h \t\n\nGET", "GET /a h keep [] [GET]"},
    {"GET http://h:1/a?b HTTP/1.1\r\nHost: h\r\n\r\n", "GET /a h keep [] []"},
    {"GET / HTTP/1.0\r\n\r\n", "GET / - close [] []"},
    {POST "Connection: TE, Close\r\nA:\r\nA: \xc3\xa9\r\n\r\n", "POST /p h close [] []"},
    {POST "Content-Length: 003\r\n\r\na\r\nb", "POST /p h keep [a\r\n] [b]"},
    {POST "Content-Length: 0\r\nContent-Encoding: identity\r\n\r\n", "POST /p h keep [] []"},
    {CHUNKED "2;a=b\r\nab\r\nA \r\n0123456789\r\n0\r\nHost: x\r\n\r\nc",
     "POST /p h keep [ab0123456789] [c]"},
    {POST "Content-Length: 16777216\r\n\r\n", "unfinished"},
    {CHUNKED "0\r\n", "unfinished"},

    {"GET\r\n", "400"},
    {"GET /\r\n", "400"},
    {" / HTTP/1.1\r\n", "400"},
    {"GET /a b HTTP/1.1\r\n", "400"},
    {"PRI * HTTP/2.0\r\n", "400"},
    {"GET / HTTP/1.1\r\n\r\n", "400"},
    {POST "Host: i\r\n", "400"},
    {POST "Name : v\r\n", "400"},
    {POST "Name: v\r\n folded\r\n", "400"},
    {POST ": v\r\n", "400"},
    {POST "Origin: a\rb\r\n", "400"},
    {POST "Origin: a\x01", "400"},
    {POST "Content-Length:\r\n\r\n", "400"},
    {POST "Content-Length: +1\r\n\r\n", "400"},
    {POST "Content-Length: 1, 1\r\n\r\n", "400"},
    {POST "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", "400"},
    {POST "Transfer-Encoding: gzip, chunked\r\n\r\n", "400"},
    {"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", "400"},
    {CHUNKED "0x1\r\n", "400"},
    {CHUNKED "\r\n", "400"},
    {CHUNKED "1\na", "400"},
    {CHUNKED "1\r\nab\r\n", "400"},
    {POST "Content-Length: 16777217\r\n\r\n", "413"},
    {POST "Content-Length: 18446744073709551617\r\n\r\n", "413"},
    {CHUNKED "1\r\na\r\n1000000\r\n", "413"},
    {CHUNKED "10000000000000001\r\n", "413"},
    {POST "Content-Encoding: br\r\n\r\n", "415"},
};

enum { EXAMPLE_COUNT = sizeof examples / sizeof *examples };

/* Reads the input `step` bytes at a time, each piece from memory of exactly its size. */
static buffer outcome_of(const char *input, size_t length, size_t step) {
    http_request request = {0};
    openai_error error;
    http_progress progress = HTTP_NEEDS_MORE;
    size_t used = 0, heads = 0;
    while (used < length && progress == HTTP_NEEDS_MORE) {
        size_t size = length - used < step ? length - used : step;
        char *piece = memcpy(test_allocate(size, 1), input + used, size);
        const char *at = piece;
        while ((progress = http_request_read(&request, &at, piece + size, &error)) ==
               HTTP_HEAD_READ) {
            assert_int_equal(request.body.length + heads++, 0);
        }
        used += (size_t)(at - piece);
        free(piece);
    }
    buffer outcome = {0};
    if (progress == HTTP_ALL_READ) {
        const char *host = request.headers[HTTP_HOST];
        assert_int_equal(heads, 1);
        buffer_format(&outcome, "%s %s %s %s [%s] [%.*s]", request.method, request.path,
                      host ? host : "-", request.wants_close ? "close" : "keep",
                      request.body.length ? request.body.data : "", (int)(length - used),
                      input + used);
    } else if (progress == HTTP_REFUSED) {
        buffer_format(&outcome, "%d", openai_error_http_status(&error));
    } else {
        buffer_text(&outcome, "unfinished");
    }
    http_request_clear(&request);
    return outcome;
}

static void expect_outcome(const char *input, size_t length, size_t step, const char *expected) {
    buffer outcome = outcome_of(input, length, step);
    if (strcmp(outcome.data, expected) != 0) {
        fail_msg("in pieces of %zu, %.200s gives %s", step, input, outcome.data);
    }
    buffer_free(&outcome);
}

static void test_examples_in_pieces_of_every_size(void **state) {
    (void)state;
    for (size_t i = 0; i < EXAMPLE_COUNT; i++) {
        size_t length = strlen(examples[i].input);
        for (size_t step = 1; step <= length; step++) {
            expect_outcome(examples[i].input, length, step, examples[i].outcome);
        }
    }
}

static void expect_padded(const char *start, size_t length, const char *end, const char *expected) {
    buffer input = {0};
    buffer_format(&input, "%s%*s", start, (int)(length - strlen(start)), end);
    expect_outcome(input.data, input.length, 1000, expected);
    buffer_free(&input);
}

static void test_the_limit_on_lines(void **state) {
    (void)state;
    expect_padded(POST "A:", HTTP_MAX_HEAD_BYTES, "\r\n\r\n", "POST /p h keep [] []");
    expect_padded(POST "A:", HTTP_MAX_HEAD_BYTES + 1, "\r\n\r\n", "431");
    expect_padded(CHUNKED "1;", 2 * HTTP_MAX_HEAD_BYTES, "", "431");
    expect_padded(CHUNKED "0\r\nA:", 2 * HTTP_MAX_HEAD_BYTES, "", "431");
}

static void test_damaged_input_reads_the_same_in_any_pieces(void **state) {
    (void)state;
    static const char bytes[] = "\r\n\r\n :;?019fx\t\xff";
    uint64_t random = 1;
    for (int round = 0; round < 20000; round++) {
        buffer input = {0};
        buffer_text(&input, examples[round % EXAMPLE_COUNT].input);
        for (int32_t changes = test_random_between(&random, 1, 3); changes > 0; changes--) {
            size_t at = test_random(&random) % input.length;
            input.data[at] = bytes[test_random(&random) % sizeof bytes];
        }
        buffer whole = outcome_of(input.data, input.length, input.length);
        expect_outcome(input.data, input.length, 1 + test_random(&random) % 16, whole.data);
        buffer_free(&whole);
        buffer_free(&input);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_examples_in_pieces_of_every_size),
        cmocka_unit_test(test_the_limit_on_lines),
        cmocka_unit_test(test_damaged_input_reads_the_same_in_any_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
