/* Making an anchor, and what it takes to replace one. */
#include <stdlib.h>

#include "verify/case_run.h"
#include "verify/failure.h"
#include "verify/gate_state.h"
#include "verify/source.h"

static keel_status take_tokens(anchor *cases, case_run *runs, keel_error *error) {
    for (size_t i = 0; i < case_count(cases); i++) {
        if (runs[i].status != KEEL_OK) {
            return VERIFY_FAIL_AS(error, runs[i].status, "case %zu: %s", i,
                                  case_run_message(&runs[i]));
        }
        if (!runs[i].tokens.length) {
            return VERIFY_FAIL(error, "case %zu: the prompt leaves no room for a token", i);
        }
        case_at(cases, i)->tokens = runs[i].tokens;
        runs[i].tokens = (buffer){0};
    }
    return KEEL_OK;
}

static keel_status run_cases(const openai_service *service, anchor *cases, keel_error *error) {
    const size_t count = case_count(cases);
    case_job *jobs = calloc(count, sizeof *jobs);
    case_run *runs = calloc(count, sizeof *runs);
    keel_status status = jobs && runs ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
    if (status == KEEL_OK) {
        for (size_t i = 0; i < count; i++) {
            jobs[i] = (case_job){.source = case_at(cases, i), .run = &runs[i]};
        }
        case_run_all(service, jobs, count);
        status = take_tokens(cases, runs, error);
        for (size_t i = 0; i < count; i++) case_run_free(&runs[i]);
    }
    free(jobs);
    free(runs);
    return status;
}

keel_status gate_record(const gate_setting *setting, keel_engine *engine, anchor *cases,
                        keel_error *error) {
    json_t *runtime = gate_note_runtime(setting, keel_engine_get_info(engine));
    json_t *origin = json_pack("{ss ss? s[]}", "keel", keel_version(), "commit",
                               source_commit[0] ? source_commit : NULL, "replaces");
    cases->document = document_new(ANCHOR_FORMAT);
    const bool has_runtime = json_object_update_new(cases->document, runtime) == 0;
    if (json_object_update_new(cases->document, origin) != 0 || !has_runtime) {
        return VERIFY_FAIL_MEMORY(error);
    }
    const openai_service service = case_service(setting->model, engine);
    return run_cases(&service, cases, error);
}

bool gate_oracle_agrees(const gate_setting *setting, const anchor *recorded, buffer *text) {
    const anchor *oracle = setting->oracle;
    if (!anchor_compare_models(json_object_get(recorded->document, "model"),
                               json_object_get(oracle->document, "model"),
                               (const char *const[]){"this model's", "the oracle's"}, text)) {
        return false;
    }
    const float tolerance = gate_tolerance(setting, document_text(recorded->document, "numerics"));
    bool agrees = true;
    for (size_t i = 0; i < case_count(recorded); i++) {
        const anchor_case *one = case_at(recorded, i);
        const oracle_error found = oracle_compare(oracle, &one->prompt, &one->tokens);
        if (found.nats > tolerance) {
            oracle_describe(text, "Keel's", i, &found, tolerance);
        } else if (found.covered < token_count(&one->tokens)) {
            buffer_format(text,
                          "The oracle has not scored case %zu from position %zu on. Record an "
                          "anchor under another name, and make the oracle from that.\n",
                          i, found.covered);
        } else {
            continue;
        }
        agrees = false;
    }
    return agrees;
}

keel_status gate_note_replacement(const gate_setting *setting, anchor *recorded, const anchor *old,
                                  const char *reason, keel_error *error) {
    sha256 old_hash, oracle_hash;
    uint64_t size;
    VERIFY_TRY(sha256_of_file(old->path, &old_hash, &size, error));
    VERIFY_TRY(sha256_of_file(setting->oracle->path, &oracle_hash, &size, error));
    json_t *history = json_object_get(recorded->document, "replaces");
    json_t *earlier = json_object_get(old->document, "replaces");
    if (json_is_array(earlier) && json_array_extend(history, earlier) != 0) {
        return VERIFY_FAIL_MEMORY(error);
    }
    json_t *entry = json_pack("{ss so ss}", "sha256", old_hash.text, "reason",
                              document_string(reason), "oracle_sha256", oracle_hash.text);
    return json_array_append_new(history, entry) == 0 ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}
