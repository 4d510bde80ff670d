/* The probe, on an engine whose calls it can be held to and whose faults are known. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "probe/mock_engine.h"
#include "support/testing.h"
#include "verify/probe_rows.h"
#include "verify/probe_verdict.h"

static const probe_standard USUAL = {PROBE_DRIFT_LIMIT, false}, EXACT = {PROBE_DRIFT_LIMIT, true};

static probe_record run(mock_engine *mock, const probe_settings *settings) {
    keel_error error;
    probe_record record;
    assert_ok(probe_record_start(&record, NULL, &error));
    assert_ok(probe_rows(&mock->engine, settings, &record, NULL, &error));
    return record;
}

static void assert_member(const json_t *object, const char *key, const char *expected) {
    buffer text = {0};
    document_print(&text, json_object_get(object, key));
    assert_string_equal(text.data, expected);
    buffer_free(&text);
}

/* ---- What runs ---- */

static void partitions_are_those_of_split_equal(void **state) {
    (void)state;
    static const struct {
        probe_settings settings;
        const char *microbatches, *last_rows;
    } cases[] = {
        {{4, {6, 5, 6, 7}, .microbatch_limit = 512}, "[20,1,2,1]", "[5,10,16,23]"},
        {{4, {6, 5, 6, 7}, .microbatch_limit = 9}, "[8,8,4,1,2,1]", "[5,10,16,23]"},
        {{3, {4, 4, 4}, .microbatch_limit = 512}, "[12]", "[3,7,11]"},
        {{3, {1, 2, 3}, .microbatch_limit = 512}, "[3,2,1]", "[0,2,5]"},
        {{5, {3, 1, 2, 1, 4}, .microbatch_limit = 5}, "[5,2,1,3]", "[2,3,5,6,10]"},
        {{1, {5}, .microbatch_limit = 2}, "[2,2,1]", "[4]"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        mock_engine *mock = mock_engine_create(MOCK_SOUND);
        probe_settings settings = cases[i].settings;
        settings.repeats = 1;
        probe_record record = run(mock, &settings);
        assert_member(record.document, "microbatches", cases[i].microbatches);
        assert_member(record.document, "last_rows", cases[i].last_rows);
        assert_true(probe_judge(&record, EXACT, NULL));
        probe_record_free(&record);
        free(mock);
    }
}

#define ALONE "([0:0=47 0:1=14!])([1:0=30!])([2:0=13 2:1=44 2:2=11!])"
#define COMBINED "([0:0=47 0:1=14! 1:0=30! 2:0=13 2:1=44 2:2=11!])"
#define MICROBATCHED "([0:0=47 1:0=30! 2:0=13][0:1=14!][2:1=44 2:2=11!])"

static void every_way_sends_the_same_rows_to_fresh_contexts(void **state) {
    (void)state;
    static const char *const logs[] = {ALONE COMBINED MICROBATCHED ALONE COMBINED MICROBATCHED,
                                       COMBINED ALONE MICROBATCHED COMBINED ALONE MICROBATCHED};
    for (int combined_first = 0; combined_first < 2; combined_first++) {
        mock_engine *mock = mock_engine_create(MOCK_SOUND);
        const probe_settings settings = {
            3, {2, 1, 3}, .repeats = 2, .microbatch_limit = 8, .combined_first = combined_first};
        probe_record record = run(mock, &settings);
        assert_member(record.document, "prompts", "[[47,14],[30],[13,44,11]]");
        assert_member(record.document, "first", combined_first ? "\"combined\"" : "\"alone\"");
        assert_string_equal(mock->log, logs[combined_first]);
        probe_record_free(&record);
        free(mock);
    }
}

static void each_sample_keeps_the_whole_of_its_own_logits(void **state) {
    (void)state;
    mock_engine *mock = mock_engine_create(MOCK_SOUND);
    const probe_settings settings = probe_default_settings();
    probe_record record = run(mock, &settings);
    assert_int_equal(json_array_size(record.samples), 24);
    for (size_t i = 0; i < json_array_size(record.samples); i++) {
        const size_t prompt = (size_t)document_integer(json_array_get(record.samples, i), "prompt");
        const json_t *ids = json_array_get(json_object_get(record.document, "prompts"), prompt);
        int32_t tokens[MOCK_ROWS];
        for (size_t k = 0; k < json_array_size(ids); k++) {
            tokens[k] = (int32_t)json_integer_value(json_array_get(ids, k));
        }
        float expected[MOCK_VOCABULARY];
        mock_expected_logits(mock, tokens, settings.lengths[prompt], expected);
        assert_same_floats(record.logits + i * MOCK_VOCABULARY, expected, MOCK_VOCABULARY);
    }
    probe_record_free(&record);
    free(mock);
}

static void an_error_leaves_a_failure_record(void **state) {
    (void)state;
    mock_engine *mock = mock_engine_create(MOCK_LOSES_DEVICE);
    const probe_settings settings = probe_default_settings();
    keel_error error, failure;
    probe_record record;
    assert_ok(probe_record_start(&record, NULL, &error));
    assert_member(record.document, "completed", "false");
    assert_int_equal(probe_rows(&mock->engine, &settings, &record, NULL, &failure),
                     KEEL_DEVICE_FAILURE);
    assert_ok(probe_record_finish(&record, failure.message, NULL, &error));
    assert_member(record.document, "completed", "false");
    assert_member(record.document, "verdict", "null");
    assert_member(record.document, "error", "\"microbatched, repeat 0: the device is lost\"");
    assert_int_equal(json_array_size(record.samples), 8);
    probe_record_free(&record);
    free(mock);
}

/* ---- What it concludes ---- */

typedef struct diagnosis {
    mock_fault fault;
    bool combined_first;
    const char *results; /* of each way as it ran, by initial: identical, drift or corruption */
    const char *ending;  /* of the implication */
} diagnosis;

static void check_diagnosis(const diagnosis *expected, float scale) {
    mock_engine *mock = mock_engine_create(expected->fault);
    mock->scale = scale;
    probe_settings settings = probe_default_settings();
    settings.combined_first = expected->combined_first;
    probe_record record = run(mock, &settings);
    assert_int_equal(probe_judge(&record, USUAL, NULL), !strchr(expected->results, 'c'));
    assert_int_equal(probe_judge(&record, EXACT, NULL), !strpbrk(expected->results, "cd"));

    char results[4] = "";
    for (size_t i = 0; i < 3; i++) {
        const json_t *way = json_array_get(json_object_get(record.document, "ways"), i);
        results[i] = document_text(way, "result")[0];
    }
    assert_string_equal(results, expected->results);
    const char *implication = document_text(record.document, "implication");
    assert_string_equal(implication + strlen(implication) - strlen(expected->ending),
                        expected->ending);
    probe_record_free(&record);
    free(mock);
}

/* At the smaller scale every token has much the same logprob, whatever goes wrong. */
static void each_fault_gets_its_diagnosis(void **state) {
    (void)state;
    static const diagnosis cases[] = {
        {MOCK_SOUND, false, "iii", "longer prompts to show."},
        {MOCK_ROUNDS_BY_BATCH, false, "idd", "on the batch. A near-tie can still flip a token."},
        {MOCK_ROUNDS_BY_CONTEXT, false, "ddd", "that the probe does not control."},
        {MOCK_REUSES_INPUT, false, "ici", "reused too early. The fault lies below sampling."},
        {MOCK_RACES, false, "ici",
         "sampling. The damage varies between repeats, as a race's does."},
        {MOCK_FAILS_WHEN_COLD, false, "iii", "longer prompts to show."},
        {MOCK_FAILS_WHEN_COLD, true, "cii", "as a race's does."},
        {MOCK_MIXES_SEQUENCES, false, "icc", "in the cache. One prompt got another's result."},
        {MOCK_FORGETS, false, "iic", "or a recurrent state."},
        {MOCK_GIVES_NAN, false, "ccc", "Try another device."},
        {MOCK_GIVES_ZEROS, false, "ccc", "Try another device."},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_diagnosis(&cases[i], 4);
        check_diagnosis(&cases[i], 0.05f);
    }
}

/* ---- Distances ---- */

enum { WIDTH = 8 };

static probe_distance measure_change(size_t token, float before, float after) {
    float logits[2][WIDTH] = {{30, 20, 10, 0, -10, -20, -30, -40}};
    memcpy(logits[1], logits[0], sizeof logits[0]);
    logits[0][token] = before;
    logits[1][token] = after;
    const probe_record record = {.logits = logits[0], .vocabulary = WIDTH};
    return probe_measure(&record, 0, &record, 1, PROBE_DRIFT_LIMIT);
}

static void the_limit_parts_drift_from_corruption(void **state) {
    (void)state;
    const probe_distance near = measure_change(4, -10, -11.75f);
    assert_int_equal(near.result, PROBE_DRIFT);
    assert_int_equal(near.first, 4);
    assert_true(fabsf(near.logprob_gap - 1.75f) < 1e-5f);
    assert_int_equal(measure_change(4, -10, -12.25f).result, PROBE_CORRUPTION);
    assert_int_equal(measure_change(5, -20, -22.25f).result, PROBE_DRIFT); /* not among the top */
    assert_int_equal(measure_change(7, -40, -9).result, PROBE_CORRUPTION); /* now it is */
    assert_int_equal(measure_change(7, -40, -400).result, PROBE_CORRUPTION);
    assert_int_equal(measure_change(3, 0.0f, -0.0f).result, PROBE_DRIFT);
}

static void only_a_token_ruled_out_in_both_may_be_infinite(void **state) {
    (void)state;
    assert_int_equal(measure_change(7, -INFINITY, -INFINITY).result, PROBE_IDENTICAL);
    assert_int_equal(measure_change(7, -40, -INFINITY).result, PROBE_CORRUPTION);
    assert_int_equal(measure_change(7, -INFINITY, -40).result, PROBE_CORRUPTION);
    assert_int_equal(measure_change(7, INFINITY, INFINITY).result, PROBE_CORRUPTION);
    assert_int_equal(measure_change(7, NAN, NAN).result, PROBE_CORRUPTION);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(partitions_are_those_of_split_equal),
        cmocka_unit_test(every_way_sends_the_same_rows_to_fresh_contexts),
        cmocka_unit_test(each_sample_keeps_the_whole_of_its_own_logits),
        cmocka_unit_test(an_error_leaves_a_failure_record),
        cmocka_unit_test(each_fault_gets_its_diagnosis),
        cmocka_unit_test(the_limit_parts_drift_from_corruption),
        cmocka_unit_test(only_a_token_ruled_out_in_both_may_be_infinite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
