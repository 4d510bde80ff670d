/* Runs every case of an anchor twice on the device. */
#include <math.h>
#include <stdlib.h>

#include "verify/failure.h"
#include "verify/gate_state.h"

/* Steps of a prime number of rows end at every place in a page. A GPU has no smaller page. */
enum { SMALL_STEP = 37, SMALL_CPU_PAGE = 3, SMALL_GPU_PAGE = 16 };

static keel_options options_across_pages(const gate_state *state) {
    const gate_pass *first = &state->passes[AS_GIVEN];
    const bool on_cpu = strcmp(document_text(state->runtime, "device"), "cpu") == 0;
    keel_options options = first->options;
    options.max_num_batched_tokens = SMALL_STEP;
    options.block_size = on_cpu ? SMALL_CPU_PAGE : SMALL_GPU_PAGE;
    if (on_cpu && first->block_size == SMALL_CPU_PAGE) options.block_size--;
    const int64_t chosen_tokens = (int64_t)options.num_blocks * first->block_size;
    options.num_blocks = (int32_t)fmin(ceil((double)chosen_tokens / options.block_size), INT32_MAX);
    return options;
}

static void run_freely(const gate_state *state, size_t pass, const openai_service *service,
                       case_job *jobs) {
    for (size_t i = 0; i < state->count; i++) {
        gate_case *one = &state->cases[i];
        jobs[i] = (case_job){.source = one->expected,
                             .length = token_count(&one->expected->tokens),
                             .run = &one->runs[pass].free};
    }
    case_run_all(service, jobs, state->count);
}

static void force_differing(const gate_state *state, size_t pass, const openai_service *service,
                            case_job *jobs) {
    size_t count = 0;
    for (size_t i = 0; i < state->count; i++) {
        const anchor_case *expected = state->cases[i].expected;
        gate_run *run = &state->cases[i].runs[pass];
        run->token_difference = first_token_difference(&expected->tokens, &run->free.tokens);
        run->difference = state->expected->document
                              ? first_difference(&expected->tokens, &run->free.tokens)
                              : run->token_difference;
        if (run->difference == NOWHERE) continue;
        jobs[count++] = (case_job){.source = expected, .forced = true, .run = &run->forced};
    }
    case_run_all(service, jobs, count);
}

json_t *gate_note_runtime(const gate_setting *setting, const keel_runtime_info *runtime) {
    receipt_add_runtime(setting->receipt, runtime, &setting->options);
    if (runtime->notice) setting->report("%s", runtime->notice);
    return json_pack("{so ss si sb ss so}", "model", model_hashes_json(setting->hashes), "numerics",
                     runtime->numerics, "numerics_version", runtime->numerics_version,
                     "dequantized", runtime->dequantized, "device", runtime->device, "device_name",
                     document_string(runtime->device_name));
}

/* Every run from this pass on has failed at position 0. */
static keel_status note_failure_to_start(gate_state *state, size_t pass, keel_error *error) {
    state->failed_to_start = true;
    for (; pass < GATE_PASSES; pass++) {
        for (size_t i = 0; i < state->count; i++)
            case_run_fail(&state->cases[i].runs[pass].free, error);
    }
    if (!state->runtime)
        state->runtime = json_pack("{so}", "model", model_hashes_json(state->setting->hashes));
    return state->runtime ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

static keel_status run_pass(gate_state *state, size_t pass, keel_options options, case_job *jobs,
                            keel_error *error) {
    const gate_setting *setting = state->setting;
    keel_engine *engine;
    const keel_status status = keel_engine_create(setting->model, &options, &engine, error);
    if (status == KEEL_DEVICE_FAILURE) return note_failure_to_start(state, pass, error);
    VERIFY_TRY(status);
    const keel_runtime_info *runtime = keel_engine_get_info(engine);
    state->passes[pass] = (gate_pass){options, runtime->block_size, runtime->max_model_len};
    if (pass == AS_GIVEN) state->runtime = gate_note_runtime(setting, runtime);
    if (pass == AS_GIVEN && runtime->notice) buffer_text(&state->notice, runtime->notice);
    setting->report("running %zu case%s on %s, in pages of %d tokens", state->count,
                    state->count == 1 ? "" : "s", runtime->device, runtime->block_size);
    const openai_service service = case_service(setting->model, engine);
    run_freely(state, pass, &service, jobs);
    force_differing(state, pass, &service, jobs);
    keel_engine_destroy(engine);
    return state->runtime ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

static keel_status check(gate_state *state, case_job *jobs, finding *found, keel_error *error) {
    for (size_t i = 0; i < state->count; i++) {
        state->cases[i].expected = case_at(state->expected, i);
        if (state->cases[i].expected->prompt.length) continue;
        return VERIFY_FAIL(error, "%s has no p%zu_prompt.i32 beside it", state->expected->path,
                           i / state->expected->repeats);
    }
    VERIFY_TRY(run_pass(state, AS_GIVEN, state->setting->options, jobs, error));
    if (!state->failed_to_start) {
        VERIFY_TRY(run_pass(state, ACROSS_PAGES, options_across_pages(state), jobs, error));
    }
    gate_count_kernels(state->setting, &state->cases->expected->prompt,
                       &state->cases->runs[AS_GIVEN].free.tokens);
    if (!gate_judge_artifacts(state)) {
        gate_consult_reference(state);
        gate_judge(state);
    }
    return gate_report(state, found, error);
}

static void free_state(gate_state *state) {
    for (size_t i = 0; state->cases && i < state->count; i++) {
        for (size_t pass = 0; pass < GATE_PASSES; pass++) {
            case_run_free(&state->cases[i].runs[pass].free);
            case_run_free(&state->cases[i].runs[pass].forced);
        }
    }
    free(state->cases);
    json_decref(state->runtime);
    json_decref(state->departure.op);
    buffer_free(&state->notice);
    buffer_free(&state->evidence);
    buffer_free(&state->next);
}

keel_status gate_check(const gate_setting *setting, const anchor *expected, const char **verdict,
                       finding *found, keel_error *error) {
    gate_state state = {.setting = setting, .expected = expected, .count = case_count(expected)};
    state.cases = calloc(state.count, sizeof *state.cases);
    case_job *jobs = calloc(state.count, sizeof *jobs);
    const keel_status status =
        state.cases && jobs ? check(&state, jobs, found, error) : VERIFY_FAIL_MEMORY(error);
    if (status == KEEL_OK) *verdict = state.verdict;
    free(jobs);
    free_state(&state);
    return status;
}
