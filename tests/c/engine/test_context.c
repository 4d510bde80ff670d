/* The row-level API, held to what the engine gives for the same tokens. */
#include <stdlib.h>

#include "backend_spy.h"
#include "base/sizes.h"
#include "harness.h"

enum { SEQUENCES = 3, LENGTH = 24 };

typedef struct fixture {
    const test_model *tiny;
    int32_t tokens[SEQUENCES][LENGTH + 1];
    transcript scored[SEQUENCES];
    keel_context *context;
} fixture;

/* Steps of 7 rows, and a pool that holds two whole sequences and half of a third. */
static fixture *open_fixture(void **state) {
    fixture *test = test_allocate(1, sizeof *test);
    test->tiny = *state;
    for (int32_t i = 0; i < SEQUENCES; i++) {
        fill_tokens(test->tokens[i], LENGTH + 1, test->tiny->vocabulary, (uint64_t)i);
        keel_request_options options =
            greedy_request(test->tiny->model, test->tokens[i], LENGTH + 1, 0);
        options.prompt_logprobs = true;
        test->scored[i] = run_solo(test->tiny->model, &options);
    }
    const keel_options options = complete_options((keel_options){.max_model_len = LENGTH,
                                                                 .max_num_seqs = SEQUENCES,
                                                                 .max_num_batched_tokens = 7,
                                                                 .block_size = 4,
                                                                 .num_blocks = 15});
    keel_error error;
    assert_ok(keel_context_create(test->tiny->model, &options, &test->context, &error));
    return test;
}

static void close_fixture(fixture *test) {
    keel_context_destroy(test->context);
    for (int32_t i = 0; i < SEQUENCES; i++) free_transcript(&test->scored[i]);
    free(test);
}

static keel_row row_of(const fixture *test, int32_t sequence, int32_t position) {
    return (keel_row){test->tokens[sequence][position], position, sequence, true};
}

static void expect_logits(const fixture *test, size_t index, keel_row row) {
    const float *logits;
    keel_error error;
    assert_ok(keel_context_get_logits(test->context, index, &logits, &error));
    assert_same_floats(logits, test->scored[row.sequence].prompt.tokens[row.position].logits,
                       (size_t)test->tiny->vocabulary);
}

/* Runs positions `first` to `end` - 1 of a sequence as one batch, and checks their logits. */
static void advance(const fixture *test, int32_t sequence, int32_t first, int32_t end) {
    keel_row rows[LENGTH];
    const size_t count = (size_t)(end - first);
    for (int32_t i = first; i < end; i++) rows[i - first] = row_of(test, sequence, i);
    keel_error error;
    assert_ok(keel_context_forward(test->context, rows, count, &error));
    for (size_t i = 0; i < count; i++) expect_logits(test, i, rows[i]);
}

static void test_interleaved_rows_run_as_steps_with_no_wait_between(void **state) {
    fixture *test = open_fixture(state);
    keel_row rows[SEQUENCES * 20];
    int32_t lengths[SEQUENCES] = {0};
    uint64_t random = 1;
    for (size_t count = 0; count < KL_COUNT(rows);) {
        const int32_t sequence = test_random_between(&random, 0, SEQUENCES - 1);
        if (lengths[sequence] == 20) continue;
        rows[count] = row_of(test, sequence, lengths[sequence]++);
        rows[count++].wants_logits = test_random_between(&random, 0, 2) > 0;
    }
    keel_error error;
    assert_ok(keel_context_forward(test->context, rows, KL_COUNT(rows), &error));
    assert_int_equal(spy.submits, 9);
    assert_int_equal(spy.waits, 1); /* to make room for the logits, before any step */
    for (size_t i = 0; i < KL_COUNT(rows); i++) {
        const float *logits;
        if (rows[i].wants_logits) {
            expect_logits(test, i, rows[i]);
        } else {
            assert_int_equal(keel_context_get_logits(test->context, i, &logits, &error),
                             KEEL_INVALID_ARGUMENT);
        }
    }
    close_fixture(test);
}

static void test_truncating_forgets_tokens_and_frees_pages(void **state) {
    fixture *test = open_fixture(state);
    keel_error error;
    advance(test, 0, 0, 6);
    const keel_row detour[] = {{1, 6, 0, 0}, {2, 7, 0, 0}, {3, 8, 0, 0}};
    assert_ok(keel_context_forward(test->context, detour, KL_COUNT(detour), &error));
    assert_ok(keel_context_truncate(test->context, 0, 6, &error));
    advance(test, 0, 6, LENGTH);
    advance(test, 1, 0, LENGTH);
    assert_ok(keel_context_truncate(test->context, 0, 9, &error));
    advance(test, 2, 0, LENGTH);
    advance(test, 0, 9, 12);

    assert_int_equal(keel_context_truncate(test->context, 0, 13, &error), KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.message, "sequence 0 holds 12 tokens and cannot be cut to 13");
    assert_int_equal(keel_context_truncate(test->context, 0, -1, &error), KEEL_INVALID_ARGUMENT);
    assert_int_equal(keel_context_truncate(test->context, 3, 0, &error), KEEL_INVALID_ARGUMENT);
    assert_string_equal(error.field, "sequence");
    close_fixture(test);
}

static void test_a_refused_batch_changes_nothing(void **state) {
    fixture *test = open_fixture(state);
    advance(test, 0, 0, LENGTH);
    advance(test, 1, 0, 20);
    advance(test, 2, 0, 12);
    const struct {
        keel_row row;
        keel_status status;
        const char *field, *words;
    } faults[] = {
        {{61, 13, 2, 1}, KEEL_INVALID_ARGUMENT, "token", "row 1: the token must be from 0 to 60"},
        {{-1, 13, 2, 1}, KEEL_INVALID_ARGUMENT, "token", "not -1"},
        {{1, 13, 2, 2}, KEEL_INVALID_ARGUMENT, "wants_logits", "must be 0 or 1"},
        {{1, 12, 2, 1}, KEEL_INVALID_ARGUMENT, "position", "of sequence 2 is 13, not 12"},
        {{1, 0, 3, 1}, KEEL_INVALID_ARGUMENT, "sequence", "from 0 to 2"},
        {{1, 0, -1, 1}, KEEL_INVALID_ARGUMENT, "sequence", "not -1"},
        {{1, LENGTH, 0, 1}, KEEL_INVALID_ARGUMENT, "position", "full at 24 tokens"},
        {{1, 20, 1, 1}, KEEL_OUT_OF_MEMORY, "num_blocks", "2 more KV pages but 1 are free"},
    };
    for (size_t i = 0; i < KL_COUNT(faults); i++) {
        const keel_row rows[] = {row_of(test, 2, 12), faults[i].row};
        keel_error error;
        assert_int_equal(keel_context_forward(test->context, rows, 2, &error), faults[i].status);
        assert_string_equal(error.field, faults[i].field);
        assert_non_null(strstr(error.message, faults[i].words));
        expect_logits(test, 11, row_of(test, 2, 11));
    }
    assert_int_equal(keel_context_forward(test->context, NULL, 1, NULL), KEEL_INVALID_ARGUMENT);
    advance(test, 2, 12, 16);
    close_fixture(test);
}

static void test_a_failed_batch_is_taken_back(void **state) {
    fixture *test = open_fixture(state);
    advance(test, 0, 0, 3);
    keel_row rows[16];
    for (int32_t i = 0; i < 16; i++) rows[i] = row_of(test, 0, 3 + i);
    spy.failing_submit = spy.submits + 2;
    assert_int_equal(keel_context_forward(test->context, rows, 16, NULL), KEEL_DEVICE_FAILURE);
    const float *logits;
    assert_int_equal(keel_context_get_logits(test->context, 0, &logits, NULL),
                     KEEL_INVALID_ARGUMENT);
    advance(test, 0, 3, LENGTH);

    spy.failing_wait = spy.waits + 1;
    assert_int_equal(keel_context_get_logits(test->context, 0, &logits, NULL), KEEL_DEVICE_FAILURE);
    assert_int_not_equal(keel_context_get_logits(test->context, 0, &logits, NULL), KEEL_OK);
    close_fixture(test);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_interleaved_rows_run_as_steps_with_no_wait_between),
        cmocka_unit_test(test_truncating_forgets_tokens_and_frees_pages),
        cmocka_unit_test(test_a_refused_batch_changes_nothing),
        cmocka_unit_test(test_a_failed_batch_is_taken_back),
    };
    return cmocka_run_group_tests(tests, set_up_cheap_model, tear_down_model);
}
