/* The JSON that src/openai reads and writes. */
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "openai/openai.h"
#include "support/testing.h"

static void expect_float(float value, const char *expected) {
    buffer out = {0};
    buffer_float(&out, value);
    assert_string_equal(out.data, expected);
    buffer_free(&out);
}

static void floats_are_short(void **state) {
    (void)state;
    expect_float(0.1F, "0.1");
    expect_float(-0.0F, "-0.0");
    expect_float(3, "3.0");
    expect_float(-1.0000001F, "-1.0000001");
    expect_float(1e-45F, "1e-45");
    expect_float(-INFINITY, "-3.4028235e+38");
    expect_float(NAN, "null");
}

static void floats_read_back(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 20000; i++) {
        /* The first is the float whose shortest form a double rounds to its neighbour. */
        uint32_t bits = i ? (uint32_t)test_random(&seed) : 0x15ae43fd;
        float value;
        memcpy(&value, &bits, sizeof value);
        if (!isfinite(value)) continue;
        buffer out = {0};
        buffer_float(&out, value);
        const float read[] = {strtof(out.data, NULL), (float)strtod(out.data, NULL)};
        assert_same_floats(read, ((const float[]){value, value}), 2);
        buffer_free(&out);
    }
}

static void strings_are_escaped(void **state) {
    (void)state;
    static const char text[] = "\"\\\n\0\x1b\xc2\x9b\xe2\x80\xa8é\xff\xf0\x9f";
    buffer out = {0};
    buffer_string(&out, text, sizeof text - 1);
    assert_string_equal(out.data,
                        "\"\\\"\\\\\\n\\u0000\\u001b\\u009b\\u2028é\\ufffd\\ufffd\\ufffd\"");
    buffer_free(&out);
}

/* Parses a copy with nothing after it, so that a sanitizer sees any read past the end. */
static json_t *parse_exactly(const char *text, size_t length, openai_error *error) {
    char *copy = test_allocate(length ? length : 1, 1);
    memcpy(copy, text, length);
    json_t *body = openai_parse_json(copy, length, error);
    free(copy);
    return body;
}

static const char AWKWARD[] = "{\"a\": \"\\ud83e\\ud83e\\udd8a\\udd8a\\\\ud83e\\\"[\\uD83E\","
                              "\"b\": [\"seed\", 1], \"seed\" : 18446744073709551615}";

static void what_jansson_refuses_is_mended(void **state) {
    (void)state;
    openai_error error;
    json_t *body = parse_exactly(AWKWARD, strlen(AWKWARD), &error);
    assert_non_null(body);
    assert_string_equal(json_string_value(json_object_get(body, "a")),
                        "\ufffd🦊\ufffd\\ud83e\"[\ufffd");
    assert_string_equal(json_string_value(json_object_get(body, "seed")), "18446744073709551615");
    json_decref(body);
}

static void every_cut_body_is_refused(void **state) {
    (void)state;
    for (size_t length = 0; length < strlen(AWKWARD); length++) {
        openai_error error;
        assert_null(parse_exactly(AWKWARD, length, &error));
        assert_int_equal(openai_error_http_status(&error), 400);
    }
}

/* The HTTP status for {"a": before... 0 after...}, with each part repeated. */
static int status_of_repeated(const char *before, const char *after, size_t count) {
    buffer text = {0};
    buffer_text(&text, "{\"a\":");
    for (size_t i = 0; i < count; i++) buffer_text(&text, before);
    buffer_text(&text, "0");
    for (size_t i = 0; i < count; i++) buffer_text(&text, after);
    buffer_text(&text, "}");
    openai_error error;
    json_t *body = openai_parse_json(text.data, text.length, &error);
    int status = body ? 200 : openai_error_http_status(&error);
    json_decref(body);
    buffer_free(&text);
    return status;
}

static void limits_hold(void **state) {
    (void)state;
    assert_int_equal(status_of_repeated("[", "]", OPENAI_MAX_NESTING - 1), 200);
    assert_int_equal(status_of_repeated("[", "]", OPENAI_MAX_NESTING), 400);
    assert_int_equal(status_of_repeated("", ",\"a\":0", OPENAI_MAX_VALUES), 413);
    assert_int_equal(status_of_repeated("        ", "        ", OPENAI_MAX_BODY_BYTES / 16), 413);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_are_short),
        cmocka_unit_test(floats_read_back),
        cmocka_unit_test(strings_are_escaped),
        cmocka_unit_test(what_jansson_refuses_is_mended),
        cmocka_unit_test(every_cut_body_is_refused),
        cmocka_unit_test(limits_hold),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
