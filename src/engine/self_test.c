/* Holds a device to the scalar reference: the same few steps run on both, and are compared op by
 * op. They then run once more unobserved, which is when kernels are fused and graphs replayed. */
#include <stdlib.h>

#include "backends/backend.h"
#include "base/error.h"
#include "base/float_mode.h"
#include "base/options.h"
#include "base/sizes.h"
#include "models/model.h"
#include "ops/reference.h"

enum { SEQUENCES = 3, LONGEST = 160, PAGE = 16, PAGES = LONGEST / PAGE, QUICK_STEPS = 3 };

/* The rows that each sequence gets. The quick form ends before the long prompt, which crosses a
 * tile of rows and a split of keys. A GPU takes that sequence's keys whole in the step after it,
 * and cuts them into spans in the next: see kl_backend_create_small. */
static const int32_t STEPS[][SEQUENCES] = {{17, 2, 0}, {1, 1, 1}, {0, 1, 0}, {1, 132, 5},
                                           {1, 1, 1},  {1, 1, 0}, {9, 0, 1}};

typedef struct results {
    uint64_t logits_hashes[SEQUENCES];
    kl_sample samples[SEQUENCES];
} results;

typedef struct trial {
    const kl_plan *plan;
    keel_self_test options;
    size_t step_count;
    const char *device_name;
    keel_error difference; /* the first */

    bool recording;      /* the reference is running */
    uint64_t *op_hashes; /* [op][output][sequence][position]; 0 if the reference left it out */
    results expected[KL_COUNT(STEPS)];

    /* The step in hand. */
    int32_t lengths[SEQUENCES], pages[SEQUENCES][PAGES], tokens[LONGEST];
    kl_segment segments[SEQUENCES];
    kl_readout readouts[SEQUENCES];
    kl_logit_edit edit;
    float *logits;  /* [SEQUENCES][vocabulary] */
    uint32_t *mask; /* two tokens in each three */
    results actual;
} trial;

#define DIFFER(self, ...)                                                                          \
    ((self)->difference.status == KEEL_OK                                                          \
         ? kl_set_error(&(self)->difference, KEEL_DEVICE_FAILURE, "device", __VA_ARGS__)           \
         : (void)0)

/* ---- Ops ---- */

static void compare_output(trial *self, const keel_op *op, const uint64_t *hashes,
                           uint64_t *expected) {
    for (size_t i = 0; i < op->row_count; i++) {
        const keel_row *row = &op->rows[i];
        uint64_t *hash = &expected[row->sequence * LONGEST + row->position];
        if (self->recording) *hash = hashes[i];
        if (!*hash || *hash == hashes[i]) continue;
        DIFFER(self,
               "on the %s, the op %s (%s%s%s, run by %s) differs from the reference at position %d",
               self->device_name, op->name, op->kind, op->weight ? " of " : "",
               op->weight ? op->stored_type : "", op->kernel, row->position);
    }
}

static void on_op(void *argument, const keel_op *op) {
    trial *self = argument;
    size_t index = 0;
    while (strcmp(self->plan->ops[index].name, op->name) != 0) index++;
    for (size_t i = 0; i < op->output_count; i++) {
        const keel_op_output *output = op->outputs[i];
        if (!output->type || strcmp(output->type, "F32") != 0) continue;
        compare_output(self, op, output->hashes,
                       self->op_hashes + (index * KL_MAX_OP_OUTPUTS + i) * SEQUENCES * LONGEST);
    }
    if (!self->recording && self->difference.status == KEEL_OK && self->options.on_match)
        self->options.on_match(self->options.argument, op);
}

/* ---- Steps ---- */

/* One sequence is greedy, one has every filter, and one has a penalty and a mask. */
static kl_readout readout_for(trial *self, int32_t sequence, int32_t row) {
    const int32_t vocabulary = kl_plan_vocabulary(self->plan);
    kl_readout readout = {
        .row = row,
        .sampling = {.token = KL_DRAW_TOKEN,
                     .wants_logprobs = 1,
                     .top_p = UINT64_MAX,
                     .random = kl_random_draw(0, sequence, self->lengths[sequence])},
        .sample = &self->actual.samples[sequence],
        .logits = self->logits + (size_t)sequence * (size_t)vocabulary};
    kl_sampling *how = &readout.sampling;
    if (sequence == 0) {
        how->top_count = KL_MIN(2, vocabulary);
    } else if (sequence == 1) {
        how->scale = kl_temperature_scale(1.5F);
        how->top_k = vocabulary / 2;
        how->top_p = kl_top_p_fraction(0.9F);
        how->min_mass = kl_min_p_mass(0.01F);
    } else {
        how->scale = kl_temperature_scale(0.7F);
        how->edit_count = 1;
        how->repetition_penalty = how->frequency_penalty = how->presence_penalty = 1.25F;
        readout.edits = &self->edit;
        readout.mask = self->mask;
    }
    return readout;
}

/* Every segment has a readout. */
static kl_step next_step(trial *self, const int32_t *counts, kl_observer *observer) {
    kl_step step = {.tokens = self->tokens, .segments = self->segments, .readouts = self->readouts};
    for (int32_t sequence = 0; sequence < SEQUENCES; sequence++) {
        if (!counts[sequence]) continue;
        self->segments[step.segment_count++] =
            (kl_segment){step.row_count,        counts[sequence], self->lengths[sequence],
                         self->pages[sequence], sequence,         sequence};
        for (int32_t i = 0; i < counts[sequence]; i++, step.row_count++) {
            const int32_t position = self->lengths[sequence]++;
            const int32_t token = (int32_t)(kl_random_draw(1, sequence, position) %
                                            (uint64_t)kl_plan_vocabulary(self->plan));
            self->tokens[step.row_count] = token;
            if (observer)
                observer->step_rows[step.row_count] =
                    (keel_row){token, position, sequence, i + 1 == counts[sequence]};
        }
        self->readouts[step.readout_count++] = readout_for(self, sequence, step.row_count - 1);
    }
    return step;
}

static void compare_results(trial *self, const results *expected) {
    const results *actual = &self->actual;
    if (memcmp(actual->logits_hashes, expected->logits_hashes, sizeof actual->logits_hashes) != 0) {
        DIFFER(self,
               "on the %s, the op %s gives other logits than the reference in a whole step, though "
               "each op agrees alone",
               self->device_name, kl_plan_head(self->plan)->name);
    }
    for (int32_t i = 0; i < SEQUENCES; i++) {
        const kl_sample *a = &actual->samples[i], *b = &expected->samples[i];
        if (a->finite == b->finite && a->token == b->token && a->logit == b->logit &&
            a->top_logit == b->top_logit && a->total_mass == b->total_mass &&
            memcmp(a->top, b->top, sizeof a->top) == 0) {
            continue;
        }
        DIFFER(self, "on the %s, the op sample differs from the reference", self->device_name);
    }
}

static keel_status run_steps(trial *self, kl_backend *backend, kl_observer *observer,
                             keel_error *error) {
    const size_t vocabulary = (size_t)kl_plan_vocabulary(self->plan);
    memset(self->lengths, 0, sizeof self->lengths);
    for (size_t s = 0; s < self->step_count && self->difference.status == KEEL_OK; s++) {
        self->actual = (results){0};
        const kl_step step = next_step(self, STEPS[s], observer);
        KL_TRY(backend->methods->submit(backend, &step, error));
        KL_TRY(backend->methods->wait(backend, error));
        for (size_t i = 0; i < SEQUENCES; i++) {
            if (!STEPS[s][i]) continue;
            self->actual.logits_hashes[i] =
                keel_hash_logits(self->logits + i * vocabulary, vocabulary);
            if (self->recording && !self->actual.samples[i].finite)
                return KL_FAIL(error, KEEL_NOT_FINITE, "the model's logits are not finite");
        }
        if (self->recording) self->expected[s] = self->actual;
        compare_results(self, &self->expected[s]);
    }
    if (self->difference.status != KEEL_OK && error) *error = self->difference;
    return self->difference.status;
}

static keel_status run_observed(trial *self, kl_backend *backend, keel_error *error) {
    const keel_observer client = {sizeof client, on_op, self, .every_output = true};
    kl_observer *observer;
    KL_TRY(kl_observer_create(&client, self->plan, &backend->info, &observer, error));
    keel_status status = backend->methods->observe(backend, observer, error);
    if (status == KEEL_OK) status = run_steps(self, backend, observer, error);
    const keel_status ended =
        backend->methods->observe(backend, NULL, status == KEEL_OK ? error : NULL);
    kl_observer_destroy(observer);
    return status == KEEL_OK ? ended : status;
}

/* ---- The whole test ---- */

static keel_status create_backend(const trial *self, keel_options options, kl_backend **backend,
                                  keel_error *error) {
    options.size = sizeof options;
    options.max_model_len = options.max_num_batched_tokens = LONGEST;
    options.max_num_seqs = options.num_state_slots = SEQUENCES;
    options.expand_weights = false;
    options.block_size = PAGE;
    options.num_blocks = SEQUENCES * PAGES;
    return kl_backend_create_small(self->plan, LONGEST, &options, backend, error);
}

static keel_status record_reference(trial *self, const keel_runtime_info *tested, int32_t threads,
                                    keel_error *error) {
    const keel_options options = {
        .device = "cpu", .cpu_isa = "scalar", .numerics = tested->numerics, .threads = threads};
    kl_backend *reference;
    KL_TRY(create_backend(self, options, &reference, error));
    self->recording = true;
    const keel_status status = run_observed(self, reference, error);
    self->recording = false;
    kl_backend_destroy(reference);
    return status;
}

static keel_status run_trial(trial *self, const keel_options *options, keel_error *error) {
    kl_backend *tested;
    KL_TRY(create_backend(self, *options, &tested, error));
    self->device_name = strcmp(tested->info.device, "cpu") == 0 ? "CPU" : tested->info.device_name;
    keel_status status = record_reference(self, &tested->info, options->threads, error);
    if (status == KEEL_OK) status = run_observed(self, tested, error);
    if (status == KEEL_OK) status = run_steps(self, tested, NULL, error);
    kl_backend_destroy(tested);
    return status;
}

static keel_status prepare_trial(trial *self, keel_error *error) {
    const size_t vocabulary = (size_t)kl_plan_vocabulary(self->plan);
    self->step_count = self->options.quick ? QUICK_STEPS : KL_COUNT(STEPS);
    self->edit = (kl_logit_edit){.token = 0, .bias = 4, .seen = 1, .generated = 2};
    self->op_hashes = calloc((size_t)self->plan->op_count * KL_MAX_OP_OUTPUTS * SEQUENCES * LONGEST,
                             sizeof *self->op_hashes);
    self->logits = calloc(SEQUENCES * vocabulary, sizeof *self->logits);
    self->mask = calloc(KL_CEIL_DIV(vocabulary, 32), sizeof *self->mask);
    if (!self->op_hashes || !self->logits || !self->mask) return KL_FAIL_MEMORY(error);
    for (size_t token = 0; token < vocabulary; token++)
        self->mask[token / 32] |= (uint32_t)(token % 3 != 1) << token % 32;
    for (int32_t i = 0; i < SEQUENCES * PAGES; i++) self->pages[i % SEQUENCES][i / SEQUENCES] = i;
    return KEEL_OK;
}

keel_status keel_run_self_test(keel_model *model, const keel_options *options,
                               const keel_self_test *test, keel_error *error) {
    keel_options own = {0};
    trial self = {.plan = kl_model_plan(model)};
    if (options) KL_TRY(kl_copy_options(&own, sizeof own, options, error));
    if (test) KL_TRY(kl_copy_options(&self.options, sizeof self.options, test, error));
    const fenv_t host_mode = kl_enter_default_float_mode();
    keel_status status = prepare_trial(&self, error);
    if (status == KEEL_OK) status = run_trial(&self, &own, error);
    kl_restore_float_mode(&host_mode);
    free(self.op_hashes);
    free(self.logits);
    free(self.mask);
    return status;
}
