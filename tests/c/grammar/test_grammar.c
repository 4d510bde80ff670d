/* Grammars under strain: damaged sources, failing allocations, full caches and many threads. What
 * they accept is tested from Python, against jsonschema and re. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "tokenizer/tiny_tokenizer.h"

/* Every kind of part and most keywords. ` stands for ". */
static const char EVERYTHING[] =
    "{`sequence`:[{`free`:{`until`:`<think>`,`max_tokens`:3,`forbid`:[`ab`]}},{`any_of`:["
    "{`json`:{`$defs`:{`n`:{`type`:`number`,`exclusiveMinimum`:-2.5,`maximum`:40}},`type`:`object`,"
    "`properties`:{`a`:{`$ref`:`#/$defs/"
    "n`},`b`:{`type`:`array`,`prefixItems`:[{`const`:{`c`:[1.0]}}"
    "],`items`:{`$ref`:`#`},`maxItems`:2},`c`:{`oneOf`:[{`type`:`string`,`maxLength`:3,`pattern`:"
    "`^(?!b)[a-c\\\\u00e9]+$`},{`type`:`integer`,`multipleOf`:3}]}},`required`:[`c`],"
    "`patternProperties`:{`^x`:{`enum`:[`y`,2]}},`maxProperties`:3}},"
    "{`repeat`:{`json`:{`required`:[`p`]},`tags`:[`<`,`=`,`;`],`any_order`:true,`strict`:false},"
    "`max`:2}]},{`optional`:{`choice`:[`a`,`bc`]}}]}";

/* ---- Allocations are counted, and one of them can be made to fail. ---- */

static _Thread_local long allocations, failing;

void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t size), *__wrap_realloc(void *memory, size_t size);

void *__wrap_malloc(size_t size) {
    return ++allocations == failing ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return ++allocations == failing ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t size) {
    return ++allocations == failing ? NULL : __real_realloc(memory, size);
}

/* ---- Helpers ---- */

static keel_status compile(const keel_tokenizer *tokenizer, keel_grammar_kind kind,
                           const char *text, keel_grammar **grammar, keel_error *error) {
    char source[sizeof EVERYTHING];
    size_t length = 0;
    for (; text[length]; length++)
        source[length] = (char)(text[length] == '`' ? '"' : text[length]);
    return keel_grammar_compile(tokenizer, kind, source, length, grammar, error);
}

/* The matcher alone keeps its grammar alive. */
static keel_status start(const keel_tokenizer *tokenizer, keel_grammar_kind kind, const char *text,
                         keel_matcher **matcher, keel_error *error) {
    const keel_matcher_options options = {sizeof options, IDS(B_END), 0, {0}};
    keel_grammar *grammar;
    *matcher = NULL;
    keel_status status = compile(tokenizer, kind, text, &grammar, error);
    if (status == KEEL_OK) status = keel_matcher_create(grammar, &options, matcher, error);
    keel_grammar_release(grammar);
    return status;
}

static bool allows(const uint32_t *mask, int32_t token) {
    return !mask || mask[token / 32] >> token % 32 & 1;
}

/* Takes random tokens, and gives a digest of the masks; 0 if a mask and `accept` ever disagree. */
static uint64_t wander(keel_matcher *matcher, uint64_t seed, int steps) {
    uint64_t digest = 1;
    keel_matcher_reset(matcher);
    for (int step = 0; step < steps; step++) {
        const uint32_t *mask;
        if (keel_matcher_get_mask(matcher, &mask, NULL) != KEEL_OK) return 0;
        for (int32_t token = 0; token < B_SIZE; token++) digest = 3 * digest + allows(mask, token);
        int32_t token = test_random_between(&seed, 0, B_SIZE - 1);
        for (; !allows(mask, token); token = (token + 1) % B_SIZE) {
            if (keel_matcher_accept(matcher, token, NULL) != KEEL_INVALID_ARGUMENT) return 0;
        }
        if (keel_matcher_accept(matcher, token, NULL) != KEEL_OK) return 0;
        if (keel_matcher_is_finished(matcher)) keel_matcher_reset(matcher);
    }
    return digest;
}

/* ---- Tests ---- */

/* The pattern has far more places than a matcher can remember, so it makes room again and again. */
static void masks_depend_only_on_the_tokens_and_allocate_nothing(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    const char *sources[] = {EVERYTHING, "{`repeat`:{`regex`:`[a-y]{4}\\\\p{Lo}`},`max`:9999}"};
    for (size_t i = 0; i < KL_COUNT(sources); i++) {
        keel_error error;
        keel_matcher *fresh, *used;
        assert_ok(start(tokenizer, KEEL_GRAMMAR_PARTS, sources[i], &fresh, &error));
        assert_ok(start(tokenizer, KEEL_GRAMMAR_PARTS, sources[i], &used, &error));
        allocations = 0;
        assert_int_not_equal(wander(used, 1, 3000), 0);
        const uint64_t digest = wander(fresh, 2, 1000);
        assert_int_not_equal(digest, 0);
        assert_int_equal(wander(used, 2, 1000), digest);
        assert_int_equal(allocations, 0);
        keel_matcher_destroy(fresh);
        keel_matcher_destroy(used);
    }
    keel_tokenizer_close(tokenizer);
}

static void endless_nesting_is_a_failure_that_leaves_the_matcher_usable(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    keel_error error;
    keel_matcher *matcher;
    assert_ok(start(tokenizer, KEEL_GRAMMAR_JSON_SCHEMA, "{}", &matcher, &error));
    int depth = 0;
    while (keel_matcher_accept(matcher, '[', &error) == KEEL_OK) depth++;
    assert_true(depth > 2000);
    assert_int_equal(error.status, KEEL_UNSUPPORTED);
    keel_matcher_reset(matcher);
    assert_ok(keel_matcher_accept(matcher, '7', &error));
    assert_true(keel_matcher_is_complete(matcher));
    keel_matcher_destroy(matcher);
    keel_tokenizer_close(tokenizer);
}

static void damaged_sources_are_refused_or_work(void **state) {
    static const char BYTES[] = "0129-.abcxep\\^$()[]{}|*+?,#/~%";
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    uint64_t seed = 3;
    int working = 0;
    for (int round = 0; round < 2000; round++) {
        const bool is_pattern = round % 8;
        char source[sizeof EVERYTHING] = "\\x61(?=b)[a-c\\d]{1,2}|^.$";
        if (!is_pattern) memcpy(source, EVERYTHING, sizeof source);
        for (int i = 0; i < (is_pattern ? 3 : 1); i++)
            source[test_random(&seed) % strlen(source)] = BYTES[test_random(&seed) % strlen(BYTES)];
        keel_error error;
        keel_matcher *matcher;
        const keel_grammar_kind kind = is_pattern ? KEEL_GRAMMAR_REGEX : KEEL_GRAMMAR_PARTS;
        const keel_status status = start(tokenizer, kind, source, &matcher, &error);
        working += status == KEEL_OK;
        if (status == KEEL_OK) assert_int_not_equal(wander(matcher, seed, 10), 0);
        assert_true(!status || status == KEEL_INVALID_ARGUMENT || status == KEEL_UNSUPPORTED);
        keel_matcher_destroy(matcher);
    }
    assert_in_range(working, 200, 1800);
    keel_tokenizer_close(tokenizer);
}

static void any_allocation_may_fail(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    keel_status status = KEEL_OUT_OF_MEMORY;
    long attempt = 0;
    for (; status != KEEL_OK; attempt++) {
        keel_matcher *matcher;
        allocations = 0;
        failing = attempt + 1;
        status = start(tokenizer, KEEL_GRAMMAR_PARTS, EVERYTHING, &matcher, NULL);
        failing = 0;
        assert_true(status == KEEL_OK || status == KEEL_OUT_OF_MEMORY);
        keel_matcher_destroy(matcher);
    }
    assert_true(attempt > 100);
    keel_tokenizer_close(tokenizer);
}

static void *compile_and_wander(void *tokenizer) {
    keel_matcher *matcher;
    const bool worked =
        start(tokenizer, KEEL_GRAMMAR_PARTS, EVERYTHING, &matcher, NULL) == KEEL_OK &&
        wander(matcher, 4, 50);
    keel_matcher_destroy(matcher);
    return worked ? tokenizer : NULL;
}

static void threads_may_race_to_the_first_grammar(void **state) {
    keel_tokenizer *tokenizer = open_tokenizer(*state, byte_level_json, NULL, NULL);
    pthread_t threads[4];
    for (size_t i = 0; i < KL_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, compile_and_wander, tokenizer), 0);
    for (size_t i = 0; i < KL_COUNT(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    keel_tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(masks_depend_only_on_the_tokens_and_allocate_nothing),
        cmocka_unit_test(endless_nesting_is_a_failure_that_leaves_the_matcher_usable),
        cmocka_unit_test(damaged_sources_are_refused_or_work),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(threads_may_race_to_the_first_grammar),
    };
    return cmocka_run_group_tests(tests, create_folder, remove_folder);
}
