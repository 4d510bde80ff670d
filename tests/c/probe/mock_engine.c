#include "probe/mock_engine.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "support/testing.h"

static mock_engine *own(probe_engine *engine) {
    return (mock_engine *)engine;
}

static void note(mock_engine *mock, const char *text) {
    const size_t used = strlen(mock->log);
    snprintf(mock->log + used, sizeof mock->log - used, "%s", text);
}

static uint64_t extend(uint64_t history, int32_t token, int32_t position) {
    history += (uint64_t)token << 32 | (uint64_t)position;
    return test_random(&history);
}

static void fill_logits(const mock_engine *mock, uint64_t history, float *logits) {
    for (int i = 0; i < MOCK_VOCABULARY; i++)
        logits[i] = mock->scale * test_random_uniform(&history);
}

void mock_expected_logits(const mock_engine *mock, const int32_t *tokens, int32_t count,
                          float *logits) {
    uint64_t history = 0;
    for (int32_t i = 0; i < count; i++) history = extend(history, tokens[i], i);
    fill_logits(mock, history, logits);
}

static void spoil_logits(mock_engine *mock) {
    memset(mock->logits, 0xff, sizeof mock->logits);
}

static keel_status start(probe_engine *engine, const probe_shape *shape, probe_counter *counter,
                         keel_error *error) {
    mock_engine *mock = own(engine);
    assert_in_range(shape->rows, 1, MOCK_ROWS);
    note(mock, "(");
    memset(mock->histories, 0, sizeof mock->histories);
    mock->counter = counter;
    if (++mock->contexts != 6 || mock->fault != MOCK_LOSES_DEVICE) return KEEL_OK;
    *error = (keel_error){.status = KEEL_DEVICE_FAILURE, .message = "the device is lost"};
    return error->status;
}

static bool has_unequal_sequences(const keel_row *rows, size_t count) {
    size_t lengths[MOCK_SEQUENCES] = {0};
    for (size_t i = 0; i < count; i++) lengths[rows[i].sequence]++;
    return lengths[rows[0].sequence] != lengths[rows[count - 1].sequence];
}

static keel_status forward(probe_engine *engine, const keel_row *rows, size_t count,
                           keel_error *error) {
    (void)error;
    mock_engine *mock = own(engine);
    for (size_t i = 0; i < count; i++) {
        char text[48];
        snprintf(text, sizeof text, "%s%d:%d=%d%s", i ? " " : "[", rows[i].sequence,
                 rows[i].position, rows[i].token, rows[i].wants_logits ? "!" : "");
        note(mock, text);
    }
    note(mock, "]");
    spoil_logits(mock);
    memcpy(mock->queued, rows, count * sizeof *rows);
    mock->queued_count = count;
    if (mock->fault == MOCK_FORGETS) memset(mock->histories, 0, sizeof mock->histories);
    if (!has_unequal_sequences(rows, count)) return KEEL_OK;
    if (mock->fault == MOCK_REUSES_INPUT) mock->queued[0].token++;
    if (mock->fault == MOCK_RACES) mock->queued[0].token += mock->contexts;
    if (mock->fault == MOCK_FAILS_WHEN_COLD) mock->queued[0].token += mock->contexts == 1;
    return KEEL_OK;
}

static void damage(const mock_engine *mock, float *logits) {
    if (mock->fault == MOCK_ROUNDS_BY_BATCH) logits[3] += 1e-4f * (float)mock->queued_count;
    if (mock->fault == MOCK_ROUNDS_BY_CONTEXT) logits[3] += 1e-4f * (float)mock->contexts;
    if (mock->fault == MOCK_GIVES_NAN) logits[MOCK_VOCABULARY - 1] = NAN;
    if (mock->fault == MOCK_GIVES_ZEROS) memset(logits, 0, MOCK_VOCABULARY * sizeof *logits);
}

static keel_status synchronize(probe_engine *engine, keel_error *error) {
    (void)error;
    mock_engine *mock = own(engine);
    for (size_t i = 0; i < mock->queued_count; i++) {
        const keel_row *row = &mock->queued[i];
        uint64_t *history = &mock->histories[row->sequence];
        *history = extend(*history, row->token, row->position);
        if (mock->fault == MOCK_MIXES_SEQUENCES)
            history = &mock->histories[mock->queued[0].sequence];
        if (!row->wants_logits) continue;
        fill_logits(mock, *history, mock->logits[i]);
        damage(mock, mock->logits[i]);
    }
    if (mock->counter) mock->counter->count(mock->counter->argument, "mock");
    mock->queued_count = 0;
    return KEEL_OK;
}

static keel_status get_logits(probe_engine *engine, size_t row, const float **logits,
                              keel_error *error) {
    (void)error;
    *logits = own(engine)->logits[row];
    return KEEL_OK;
}

static void stop(probe_engine *engine) {
    note(own(engine), ")");
    spoil_logits(own(engine));
}

mock_engine *mock_engine_create(mock_fault fault) {
    mock_engine *mock = test_allocate(1, sizeof *mock);
    mock->engine = (probe_engine){.name = "mock",
                                  .vocabulary = MOCK_VOCABULARY,
                                  .start = start,
                                  .forward = forward,
                                  .synchronize = synchronize,
                                  .logits = get_logits,
                                  .stop = stop};
    mock->fault = fault;
    mock->scale = 4;
    return mock;
}
