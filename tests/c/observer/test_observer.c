/* The observer of keel.h, on the reference and on this CPU's tuned kernels. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backends/observer.h"
#include "engine/harness.h"
#include "models/model.h"

enum { ROWS = 10, VOCABULARY = 32, MOST_SIGHTINGS = 1024 };

/* One row of one op. */
typedef struct sighting {
    char name[48], kernel[64];
    keel_row row;
    bool head, unfused, in_memory;
    uint64_t hash;
} sighting;

typedef struct pass {
    sighting seen[MOST_SIGHTINGS];
    size_t count;
    uint64_t logits_hashes[ROWS];
} pass;

/* Keys and values are as wide as the vocabulary. */
static int set_up(void **state) {
    tiny_model shape = tiny_model_default();
    shape.heads = 2;
    shape.kv_heads = 1;
    shape.head_size = shape.vocabulary = VOCABULARY;
    shape.tied = true;
    test_model *tiny = test_allocate(1, sizeof *tiny);
    *tiny = open_model(tiny_model_write(&shape));
    *state = tiny;
    return 0;
}

static void note(void *argument, const keel_op *op) {
    pass *log = argument;
    const keel_op_output *output = op->outputs[0];
    for (size_t i = 0; i < op->row_count; i++) {
        assert_true(log->count < MOST_SIGHTINGS);
        sighting *seen = &log->seen[log->count++];
        *seen = (sighting){.row = op->rows[i], .head = op->head, .unfused = op->unfused};
        snprintf(seen->name, sizeof seen->name, "%s", op->name);
        snprintf(seen->kernel, sizeof seen->kernel, "%s", op->kernel);
        if (!output->values) continue;
        seen->in_memory = true;
        seen->hash = output->hashes[i];
        assert_true(seen->hash ==
                    keel_hash_logits(output->values + i * output->stride, (size_t)output->width));
    }
}

/* Two interleaved sequences, of which some rows want logits. */
static keel_row row_at(int32_t index) {
    return (keel_row){index * 7 % VOCABULARY, index / 2, index % 2, index % 3 == 0};
}

static keel_context *open_context(const test_model *tiny, const char *isa) {
    const keel_options options = complete_options(
        (keel_options){.cpu_isa = isa, .max_num_seqs = 2, .max_num_batched_tokens = 6});
    keel_context *context;
    keel_error error;
    assert_ok(keel_context_create(tiny->model, &options, &context, &error));
    return context;
}

static void forward(keel_context *context, pass *log) {
    keel_row rows[ROWS];
    for (int32_t i = 0; i < ROWS; i++) rows[i] = row_at(i);
    keel_error error;
    assert_ok(keel_context_forward(context, rows, ROWS, &error));
    for (size_t i = 0; i < ROWS; i++) {
        if (!rows[i].wants_logits) continue;
        const float *logits;
        assert_ok(keel_context_get_logits(context, i, &logits, &error));
        log->logits_hashes[i] = keel_hash_logits(logits, VOCABULARY);
    }
}

static pass *observe(const test_model *tiny, const char *isa, bool every_output) {
    pass *log = test_allocate(1, sizeof *log);
    keel_context *context = open_context(tiny, isa);
    const keel_observer observer = {
        .size = sizeof observer, .on_op = note, .argument = log, .every_output = every_output};
    keel_error error;
    assert_ok(keel_context_observe(context, &observer, &error));
    forward(context, log);
    keel_context_destroy(context);
    return log;
}

static const sighting *find(const pass *log, const char *name, keel_row row) {
    for (const sighting *seen = log->seen; seen < log->seen + log->count; seen++) {
        if (strcmp(seen->name, name) == 0 && memcmp(&seen->row, &row, sizeof row) == 0) return seen;
    }
    return NULL;
}

static void the_reference_reports_every_row_of_every_op(void **state) {
    const test_model *tiny = *state;
    const kl_plan *plan = kl_model_plan(tiny->model);
    pass *log = observe(tiny, "scalar", false);
    size_t expected = 0;
    for (const kl_op *op = plan->ops; op <= kl_plan_head(plan); op++) {
        for (int32_t i = 0; i < ROWS; i++) {
            if (op == kl_plan_head(plan) && !row_at(i).wants_logits) continue;
            const sighting *seen = find(log, op->name, row_at(i));
            assert_true(seen && seen->in_memory && strncmp(seen->kernel, "reference/", 10) == 0);
            expected++;
        }
    }
    assert_int_equal(log->count, expected);
    free(log);
}

static void tuned_kernels_show_the_outputs_of_the_reference(void **state) {
    pass *reference = observe(*state, "scalar", false);
    for (int every_output = 0; every_output < 2; every_output++) {
        pass *log = observe(*state, "auto", every_output);
        for (const sighting *seen = log->seen; seen < log->seen + log->count; seen++) {
            const sighting *expected = find(reference, seen->name, seen->row);
            assert_true(expected &&
                        (seen->in_memory ? seen->hash == expected->hash : !every_output));
            assert_true(every_output || !seen->unfused);
        }
        /* The rotation overwrites the norm's output unless the two run apart. */
        const sighting *norm = find(log, "layers.0.attn.q_norm", row_at(0));
        assert_true(norm && (strncmp(norm->kernel, "reference/", 10) == 0 ||
                             (norm->in_memory == every_output && norm->unfused == every_output)));
        free(log);
    }
    free(reference);
}

static void only_the_returned_logits_are_the_head(void **state) {
    pass *log = observe(*state, "auto", false);
    size_t heads = 0, wanted = 0;
    for (const sighting *seen = log->seen; seen < log->seen + log->count; seen++) {
        if (!seen->head) continue;
        assert_true(seen->hash == log->logits_hashes[2 * seen->row.position + seen->row.sequence]);
        heads++;
    }
    for (int32_t i = 0; i < ROWS; i++) wanted += (size_t)row_at(i).wants_logits;
    assert_int_equal(heads, wanted);
    free(log);
}

static void the_last_op_is_no_head_if_other_logits_were_returned(void **state) {
    const kl_plan *plan = kl_model_plan(((const test_model *)*state)->model);
    pass *log = test_allocate(1, sizeof *log);
    const keel_observer client = {.size = sizeof client, .on_op = note, .argument = log};
    const keel_runtime_info info = {.device = "cpu", .max_num_batched_tokens = 1};
    kl_observer *observer;
    keel_error error;
    assert_ok(kl_observer_create(&client, plan, &info, &observer, &error));
    float output[VOCABULARY] = {0}, returned[VOCABULARY] = {0};
    const kl_readout readout = {.logits = returned};
    const kl_op_report report = {.op = kl_plan_head(plan),
                                 .family = "test",
                                 .kernel = "matmul",
                                 .readouts = &readout,
                                 .row_count = 1,
                                 .outputs = {{.values = output}}};
    kl_observer_report(observer, &report);
    returned[VOCABULARY - 1] = 1;
    kl_observer_report(observer, &report);
    assert_true(log->seen[0].head && !log->seen[1].head);
    kl_observer_destroy(observer);
    free(log);
}

static void observing_changes_no_bit_and_can_be_ended(void **state) {
    pass *observed = observe(*state, "auto", true), *plain = test_allocate(1, sizeof *plain);
    keel_context *context = open_context(*state, "auto");
    keel_observer observer = {.size = sizeof observer, .on_op = note, .argument = plain};
    keel_error error;
    assert_ok(keel_context_observe(context, &observer, &error));
    assert_ok(keel_context_observe(context, NULL, &error));
    observer.on_op = NULL;
    assert_int_equal(keel_context_observe(context, &observer, &error), KEEL_INVALID_ARGUMENT);
    forward(context, plain);
    assert_int_equal(plain->count, 0);
    assert_memory_equal(plain->logits_hashes, observed->logits_hashes, sizeof plain->logits_hashes);
    keel_context_destroy(context);
    free(observed);
    free(plain);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_reports_every_row_of_every_op),
        cmocka_unit_test(tuned_kernels_show_the_outputs_of_the_reference),
        cmocka_unit_test(only_the_returned_logits_are_the_head),
        cmocka_unit_test(the_last_op_is_no_head_if_other_logits_were_returned),
        cmocka_unit_test(observing_changes_no_bit_and_can_be_ended),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down_model);
}
