/* An engine that works as a GPU does: a batch is done only once it is waited for, and its logits
 * lie in a buffer that the next call spoils. A test can plant a fault in it. */
#ifndef KEEL_TESTS_MOCK_ENGINE_H
#define KEEL_TESTS_MOCK_ENGINE_H

#include "verify/probe_engine.h"

enum { MOCK_VOCABULARY = 64, MOCK_SEQUENCES = 16, MOCK_ROWS = 128, MOCK_LOG = 8192 };

typedef enum mock_fault {
    MOCK_SOUND,
    MOCK_ROUNDS_BY_BATCH,   /* the last bits depend on the number of rows */
    MOCK_ROUNDS_BY_CONTEXT, /* ... on which context this is */
    MOCK_REUSES_INPUT,      /* a batch that it must split loses its first token */
    MOCK_RACES,             /* the same, in another way on each context */
    MOCK_FAILS_WHEN_COLD,   /* the same, but only on the first context */
    MOCK_MIXES_SEQUENCES,   /* in a batch of several, each gets the first one's logits */
    MOCK_FORGETS,           /* a batch does not see the ones before it */
    MOCK_GIVES_NAN,
    MOCK_GIVES_ZEROS,
    MOCK_LOSES_DEVICE /* on the sixth context */
} mock_fault;

typedef struct mock_engine {
    probe_engine engine;
    mock_fault fault;
    float scale; /* of the logits */
    /* "(" for a new context, ")" for its end, and "[sequence:position=token ...]" for a batch, with
     * a "!" after a row that wants logits. */
    char log[MOCK_LOG];

    int32_t contexts;
    probe_counter *counter;
    keel_row queued[MOCK_ROWS];
    size_t queued_count;
    uint64_t histories[MOCK_SEQUENCES];
    float logits[MOCK_ROWS][MOCK_VOCABULARY];
} mock_engine;

/* Free it with free(). */
mock_engine *mock_engine_create(mock_fault fault);

/* The logits that a sound engine gives after these tokens. */
void mock_expected_logits(const mock_engine *mock, const int32_t *tokens, int32_t count,
                          float *logits);

#endif
