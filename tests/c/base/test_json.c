/* Holds the reader to Jansson's on valid and damaged texts. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "support/testing.h"
#include "json/json.h"

static const char *const SAMPLES[] = {
    "{\"a\": [1, -0, 2.5e-3, 1E+2, true, false, null], \"b\":{\"a\":{}, \"\":[]},\r\n\t\"a\":0}",
    "[\"\\\"\\\\\\/\\b\\f\\n\\r\\t\", \"\\u00e9\\ud83e\\udd8a\\uFFFF\"]",
    "[\"\xc3\xa9\xf0\x9f\xa6\x8a\x7f\"]",
    "[9223372036854775807, -9223372036854775808, 1.7e308, 4.9e-324, 0.1]",
    "{\"\\u0001\": \"\\u0000\"}",
    " \"text\" ",
    "10",
};

static const size_t FLAGS[] = {JSON_DECODE_ANY, JSON_ALLOW_NUL, JSON_REJECT_DUPLICATES,
                               JSON_DECODE_INT_AS_REAL, JSON_DISABLE_EOF_CHECK};

/* Whether the text is valid. It is copied so that ASan sees a read past its end. */
static bool expect_agreement(const char *text, size_t length, size_t flags) {
    char *exact = memcpy(test_allocate(KL_MAX(length, 1), 1), text, length);
    json_error_t ours, theirs;
    json_t *actual = kl_json_parse(exact, length, flags, &ours);
    json_t *expected = json_loadb(exact, length, flags, &theirs);
    const bool valid = expected != NULL;
    if (valid != (actual != NULL)) fail_msg("flags %zu: %.*s", flags, (int)length, text);
    if (valid) {
        char *printed = kl_json_print(actual, JSON_ENCODE_ANY);
        char *dumped = json_dumps(expected, JSON_ENCODE_ANY);
        assert_string_equal(printed, dumped);
        if (flags & JSON_DISABLE_EOF_CHECK) assert_int_equal(ours.position, theirs.position);
        free(printed);
        free(dumped);
    }
    json_decref(actual);
    json_decref(expected);
    free(exact);
    return valid;
}

static size_t damage(char *text, size_t length, uint64_t *random) {
    static const char bytes[] = "\"\\{}[],:.-+eEu089dDcx \n\x01\x80\xa0\xc0\xed\xf4\xff";
    const size_t at = test_random(random) % length;
    switch (test_random(random) % 8) {
    case 0: return at + 1;
    case 1: memmove(text + at, text + at + 1, length - at); return KL_MAX(length - 1, 1);
    case 2: memmove(text + at + 1, text + at, length++ - at); break;
    default: break;
    }
    text[at] = bytes[test_random(random) % strlen(bytes)];
    return length;
}

static void test_it_agrees_with_jansson(void **state) {
    (void)state;
    enum { ROUNDS = 40000 };
    uint64_t random = 1;
    int valid = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const char *sample = SAMPLES[(size_t)round % KL_COUNT(SAMPLES)];
        char text[256] = {0};
        size_t length = strlen(sample), flags = 0;
        memcpy(text, sample, length + 1);
        for (uint64_t count = test_random(&random) % 3; count--;)
            length = damage(text, length, &random);
        for (size_t i = 0; i < KL_COUNT(FLAGS); i++) flags |= test_random(&random) % 2 * FLAGS[i];
        /* After a bare number or word, Jansson looks at what it is told to ignore. */
        if (!strchr("[{", text[0])) flags &= ~(size_t)JSON_DISABLE_EOF_CHECK;
        valid += expect_agreement(text, length, flags);
    }
    assert_in_range(valid, ROUNDS / 5, ROUNDS / 2);
}

static void test_nesting_has_the_same_limit(void **state) {
    (void)state;
    static char text[2 * 2049];
    for (size_t depth = 2048; depth <= 2049; depth++) {
        memset(text, '[', depth);
        memset(text + depth, ']', depth);
        assert_int_equal(expect_agreement(text, 2 * depth, 0), depth == 2048);
    }
}

static void test_errors_say_what_and_where(void **state) {
    (void)state;
    static const struct {
        const char *text, *reason;
        enum json_error_code code;
        int line, column;
    } cases[] = {
        {"", "expected '{' or '[', but the text ends", json_error_premature_end_of_input, 1, 1},
        {"{\n\"\xc3\xa9\": 1,}", "expected a key in double quotes, not '}'",
         json_error_invalid_syntax, 2, 8},
        {"[\"\xe9\"]", "the byte 0xe9 is not UTF-8", json_error_invalid_utf8, 1, 3},
        {"[9223372036854775808]", "an integer is too large", json_error_numeric_overflow, 1, 21},
    };
    for (size_t i = 0; i < KL_COUNT(cases); i++) {
        json_error_t error;
        assert_null(kl_json_parse(cases[i].text, strlen(cases[i].text), 0, &error));
        assert_string_equal(error.text, cases[i].reason);
        assert_int_equal(json_error_code(&error), cases[i].code);
        assert_int_equal(error.line, cases[i].line);
        assert_int_equal(error.column, cases[i].column);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_it_agrees_with_jansson),
        cmocka_unit_test(test_nesting_has_the_same_limit),
        cmocka_unit_test(test_errors_say_what_and_where),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
