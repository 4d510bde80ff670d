#include "verify/probe_rows.h"

#include <stdlib.h>

#include "verify/failure.h"
#include "verify/probe_distance.h"
#include "verify/probe_prompts.h"

enum { WAYS = 3 };

typedef struct probe_run {
    probe_engine *engine;
    probe_record *record;
    probe_prompts prompts;
    probe_plan plan;
    probe_shape shape;
} probe_run;

probe_settings probe_default_settings(void) {
    return (probe_settings){
        .prompt_count = 4, .lengths = {6, 5, 6, 7}, .repeats = 2, .microbatch_limit = 512};
}

/* ---- Batches ---- */

/* Runs one batch to its end, and copies each row of logits to its sequence's row of `saved`. */
static keel_status run_batch(probe_engine *engine, const keel_row *rows, size_t count, float *saved,
                             keel_error *error) {
    const size_t width = (size_t)engine->vocabulary;
    VERIFY_TRY(engine->forward(engine, rows, count, error));
    VERIFY_TRY(engine->synchronize(engine, error));
    for (size_t i = 0; i < count; i++) {
        if (!rows[i].wants_logits) continue;
        const float *logits;
        VERIFY_TRY(engine->logits(engine, i, &logits, error));
        memcpy(saved + (size_t)rows[i].sequence * width, logits, width * sizeof *logits);
    }
    return KEEL_OK;
}

/* Runs the rows as `count` batches of these sizes, on a fresh context. */
static keel_status run_fresh(const probe_run *run, const keel_row *rows, const int32_t *sizes,
                             int32_t count, float *saved, keel_error *error) {
    keel_status status = run->engine->start(run->engine, &run->shape, NULL, error);
    for (int32_t i = 0; i < count && status == KEEL_OK; rows += sizes[i++]) {
        status = run_batch(run->engine, rows, (size_t)sizes[i], saved, error);
    }
    run->engine->stop(run->engine);
    return status;
}

static keel_status run_way(const probe_run *run, probe_way way, float *saved, keel_error *error) {
    const probe_plan *plan = &run->plan;
    if (way == PROBE_COMBINED) {
        return run_fresh(run, plan->combined, &plan->row_count, 1, saved, error);
    }
    if (way == PROBE_MICROBATCHED) {
        return run_fresh(run, plan->microbatched, plan->microbatches, plan->microbatch_count, saved,
                         error);
    }
    const keel_row *rows = plan->combined;
    for (int32_t i = 0; i < run->prompts.count; rows += run->prompts.lengths[i++]) {
        VERIFY_TRY(run_fresh(run, rows, &run->prompts.lengths[i], 1, saved, error));
    }
    return KEEL_OK;
}

static keel_status run_pass(const probe_run *run, probe_pass pass, keel_error *error) {
    probe_record *record = run->record;
    const size_t width = record->vocabulary;
    float *saved = record->logits + json_array_size(record->samples) * width;
    const keel_status status = run_way(run, pass.way, saved, error);
    if (status != KEEL_OK) {
        return VERIFY_FAIL_AS(error, status, "%s, repeat %d: %s", probe_way_name(pass.way),
                              pass.repeat, error->message);
    }
    for (int32_t prompt = 0; prompt < run->prompts.count; prompt++, saved += width) {
        json_t *sample = probe_record_add(record, pass, prompt);
        probe_record_set(record, sample, "token", json_integer(probe_best_token(saved, width)));
        probe_record_set(record, sample, "logits_hash",
                         document_hash(keel_hash_logits(saved, width)));
    }
    return record->lacked_memory ? VERIFY_FAIL_MEMORY(error) : KEEL_OK;
}

static keel_status run_passes(const probe_run *run, const probe_settings *settings,
                              keel_error *error) {
    static const probe_way orders[][WAYS] = {{PROBE_ALONE, PROBE_COMBINED, PROBE_MICROBATCHED},
                                             {PROBE_COMBINED, PROBE_ALONE, PROBE_MICROBATCHED}};
    const probe_way *order = orders[settings->combined_first];
    probe_record *record = run->record;
    probe_record_set(record, record->document, "first", json_string(probe_way_name(order[0])));
    record->vocabulary = (size_t)run->engine->vocabulary;
    const size_t samples = (size_t)settings->repeats * WAYS * (size_t)run->prompts.count;
    record->logits = calloc(samples, record->vocabulary * sizeof *record->logits);
    if (!record->logits) return VERIFY_FAIL_MEMORY(error);
    for (int32_t repeat = 0; repeat < settings->repeats; repeat++) {
        for (size_t i = 0; i < WAYS; i++) {
            VERIFY_TRY(run_pass(run, (probe_pass){order[i], order[0], repeat}, error));
        }
    }
    return KEEL_OK;
}

static void count_kernel(void *kept, const char *kernel) {
    receipt_count_kernel(kept, kernel, 1);
}

static keel_status count_kernels(const probe_run *run, receipt *kept, keel_error *error) {
    probe_engine *engine = run->engine;
    probe_counter counter = {count_kernel, kept};
    keel_status status = engine->start(engine, &run->shape, &counter, error);
    if (status == KEEL_OK) {
        status = engine->forward(engine, run->plan.combined, (size_t)run->plan.row_count, error);
    }
    if (status == KEEL_OK) status = engine->synchronize(engine, error);
    engine->stop(engine);
    return status;
}

/* ---- The setting ---- */

static void note_setting(const probe_run *run, const probe_settings *settings) {
    probe_record *record = run->record;
    const probe_prompts *prompts = &run->prompts;
    const probe_plan *plan = &run->plan;
    json_t *lists = json_array();
    const int32_t *tokens = prompts->tokens;
    for (int32_t i = 0; i < prompts->count; tokens += prompts->lengths[i++]) {
        json_t *list = document_ids(tokens, (size_t)prompts->lengths[i]);
        record->lacked_memory |= json_array_append_new(lists, list) != 0;
    }
    json_t *setting =
        json_pack("{si so so so so si si}", "vocabulary", run->engine->vocabulary, "prompts", lists,
                  "lengths", document_ids(prompts->lengths, (size_t)prompts->count), "last_rows",
                  document_ids(plan->last_rows, (size_t)prompts->count), "microbatches",
                  document_ids(plan->microbatches, (size_t)plan->microbatch_count), "ubatch_size",
                  settings->microbatch_limit, "repeats", settings->repeats);
    record->lacked_memory |= json_object_update_new(record->document, setting) != 0;
}

static keel_status prepare(probe_run *run, const probe_settings *settings, keel_error *error) {
    probe_prompts *prompts = &run->prompts;
    prompts->count = settings->prompt_count;
    memcpy(prompts->lengths, settings->lengths, sizeof prompts->lengths);
    VERIFY_TRY(probe_tokenize(run->engine, settings->texts, prompts, error));
    VERIFY_TRY(probe_plan_make(prompts, settings->microbatch_limit, &run->plan, error));
    run->shape = (probe_shape){.sequences = prompts->count,
                               .rows = run->plan.row_count,
                               .microbatch_limit = settings->microbatch_limit};
    for (int32_t i = 0; i < prompts->count; i++) {
        if (prompts->lengths[i] > run->shape.longest) run->shape.longest = prompts->lengths[i];
    }
    note_setting(run, settings);
    return KEEL_OK;
}

keel_status probe_rows(probe_engine *engine, const probe_settings *settings, probe_record *record,
                       receipt *kept, keel_error *error) {
    probe_run run = {.engine = engine, .record = record};
    probe_record_set(record, record->document, "engine", json_string(engine->name));
    keel_status status = prepare(&run, settings, error);
    if (status == KEEL_OK) status = run_passes(&run, settings, error);
    if (status == KEEL_OK && kept) status = count_kernels(&run, kept, error);
    probe_record_set(record, record->document, "device", document_string(engine->device));
    probe_plan_free(&run.plan);
    free(run.prompts.tokens);
    return status;
}
