#include "late_backend.h"

#include <stdlib.h>

#include "base/error.h"
#include "support/testing.h"

typedef struct held_step {
    bool pending;
    int32_t readout_count;
    kl_readout *asked; /* with the caller's destinations */
    kl_sample *samples;
    float *logits;
} held_step;

typedef struct late_backend {
    kl_backend_methods methods; /* first, so that a backend's methods lead back here */
    const kl_backend_methods *real;
    size_t vocabulary;
    held_step steps[2];
    int last;
    int32_t *tokens;
    kl_readout *readouts;
} late_backend;

static late_backend *late_of(const kl_backend *backend) {
    return (late_backend *)backend->methods;
}

static int32_t resolve(const kl_backend *backend, int32_t token) {
    if (token >= 0) return token;
    const held_step *before = &late_of(backend)->steps[late_of(backend)->last];
    const int32_t index = kl_carried_token(token); /* which is its own inverse */
    assert_in_range(before->readout_count, index + 1, backend->carried_readouts);
    assert_int_equal(before->asked[index].sampling.token, KL_DRAW_TOKEN);
    return before->samples[index].finite ? before->samples[index].token : 0;
}

static kl_readout divert(const late_backend *late, held_step *held, kl_readout readout) {
    const size_t index = (size_t)held->readout_count++;
    held->asked[index] = readout;
    if (readout.sample) {
        memset(readout.sample, 0, sizeof *readout.sample);
        readout.sample = &held->samples[index];
    }
    if (readout.logits) {
        memset(readout.logits, 0xff, late->vocabulary * sizeof *readout.logits);
        readout.logits = held->logits + index * late->vocabulary;
    }
    return readout;
}

static keel_status submit_late(kl_backend *backend, const kl_step *step, keel_error *error) {
    late_backend *late = late_of(backend);
    held_step *held = &late->steps[!late->last];
    assert_false(held->pending);
    for (int32_t i = 0; i < step->row_count; i++)
        late->tokens[i] = resolve(backend, step->tokens[i]);
    held->readout_count = 0;
    for (int32_t i = 0; i < step->readout_count; i++) {
        late->readouts[i] = divert(late, held, step->readouts[i]);
    }
    kl_step resolved = *step;
    resolved.tokens = late->tokens;
    resolved.readouts = late->readouts;
    KL_TRY(late->real->submit(backend, &resolved, error));
    held->pending = true;
    late->last = !late->last;
    return KEEL_OK;
}

static void hand_over(const late_backend *late, held_step *held) {
    for (int32_t i = 0; held->pending && i < held->readout_count; i++) {
        const kl_readout *asked = &held->asked[i];
        if (asked->sample) *asked->sample = held->samples[i];
        if (!asked->logits) continue;
        memcpy(asked->logits, held->logits + (size_t)i * late->vocabulary,
               late->vocabulary * sizeof *asked->logits);
    }
    held->pending = false;
}

static keel_status wait_for_earlier(kl_backend *backend, keel_error *error) {
    late_backend *late = late_of(backend);
    hand_over(late, &late->steps[!late->last]);
    return late->real->wait(backend, error);
}

static keel_status wait_for_all(kl_backend *backend, keel_error *error) {
    late_backend *late = late_of(backend);
    const keel_status status = wait_for_earlier(backend, error);
    hand_over(late, &late->steps[late->last]);
    return status;
}

static void destroy(kl_backend *backend) {
    late_backend *late = late_of(backend);
    late->real->destroy(backend);
    for (held_step *held = late->steps; held < late->steps + 2; held++) {
        assert_false(held->pending);
        free(held->asked);
        free(held->samples);
        free(held->logits);
    }
    free(late->tokens);
    free(late->readouts);
    free(late);
}

void deliver_late(keel_engine *engine, int32_t carried_readouts) {
    kl_backend *backend = engine->backend;
    const size_t rows = (size_t)backend->info.max_num_batched_tokens;
    late_backend *late = test_allocate(1, sizeof *late);
    *late = (late_backend){.methods = *backend->methods,
                           .real = backend->methods,
                           .vocabulary = (size_t)engine->setting.vocabulary,
                           .tokens = test_allocate(rows, sizeof *late->tokens),
                           .readouts = test_allocate(rows, sizeof *late->readouts)};
    for (held_step *held = late->steps; held < late->steps + 2; held++) {
        held->asked = test_allocate(rows, sizeof *held->asked);
        held->samples = test_allocate(rows, sizeof *held->samples);
        held->logits = test_allocate(rows * late->vocabulary, sizeof *held->logits);
    }
    late->methods.submit = submit_late;
    late->methods.wait = wait_for_all;
    late->methods.wait_for_earlier = wait_for_earlier;
    late->methods.destroy = destroy;
    backend->methods = &late->methods;
    backend->carried_readouts = carried_readouts;
}
