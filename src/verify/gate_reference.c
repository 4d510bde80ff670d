/* Holds the device to the scalar reference, first as requests and then op by op. */
#include "openai/request.h"
#include "verify/failure.h"
#include "verify/gate_state.h"
#include "verify/trace_diff.h"

static keel_options reference_options(const gate_state *state) {
    keel_options options = state->setting->options;
    options.device = "cpu";
    options.cpu_isa = "scalar";
    options.numerics = document_text(state->runtime, "numerics");
    options.block_size = options.num_blocks = options.num_state_slots = 0;
    options.max_num_seqs = options.max_num_batched_tokens = 0;
    return options;
}

/* ---- Op by op ---- */

/* Traces the prompt, and then `count` of the tokens one at a time, as they were generated. */
static keel_status replay(keel_model *model, const keel_options *options, bool every_output,
                          const buffer *prompt, const buffer *tokens, size_t count, trace *traced,
                          keel_error *error) {
    buffer ids = {0};
    buffer_append(&ids, prompt->data, prompt->length);
    for (size_t i = 0; i < count; i++) {
        buffer_append(&ids, &token_at(tokens, i)->token, sizeof(int32_t));
    }
    const trace_request rows = {ids_in(&ids), id_count(&ids), id_count(prompt), every_output,
                                false};
    const keel_status status =
        ids.failed ? VERIFY_FAIL_MEMORY(error) : trace_run(model, options, &rows, traced, error);
    buffer_free(&ids);
    return status;
}

void gate_count_kernels(const gate_setting *setting, const buffer *prompt, const buffer *tokens) {
    if (!setting->receipt || !tokens->length) return;
    trace traced = {0};
    keel_error error;
    if (replay(setting->model, &setting->options, false, prompt, tokens, token_count(tokens) > 1,
               &traced, &error) != KEEL_OK) {
        setting->report("the receipt has no kernel counts: %s", error.message);
    }
    size_t index;
    json_t *tally;
    json_array_foreach(json_object_get(traced.document, "kernels"), index, tally) {
        receipt_count_kernel(setting->receipt, document_text(tally, "kernel"),
                             (uint64_t)document_integer(tally, "ops"));
    }
    trace_free(&traced);
}

static json_t *op_json(const trace_comparison *result) {
    const json_t *op = result->ops[0];
    return json_pack("{sO sO sO si sb}", "name", json_object_get(op, "name"), "kernel",
                     json_object_get(op, "kernel"), "weight", json_object_get(op, "weight"), "row",
                     result->position, "not_finite", result->first.not_finite);
}

/* An unfused pass shows the most, but a fault may lie in the fused kernel alone. */
static keel_status find_op(gate_state *state, keel_error *error) {
    gate_departure *departure = &state->departure;
    keel_model *model = state->setting->model;
    const gate_case *one = &state->cases[departure->case_index];
    const buffer *prompt = &one->expected->prompt, *tokens = departure->tokens;
    const keel_options options = reference_options(state);
    trace reference = {0};
    keel_status status =
        replay(model, &options, false, prompt, tokens, departure->position, &reference, error);
    for (int unfused = 1; unfused >= 0 && status == KEEL_OK && !departure->op; unfused--) {
        trace device = {0};
        status = replay(model, &state->passes[departure->pass].options, unfused, prompt, tokens,
                        departure->position, &device, error);
        const trace_comparison result =
            trace_compare(&device, &reference, (trace_tolerance){0}, NULL);
        if (status == KEEL_OK && result.ops[0]) departure->op = op_json(&result);
        trace_free(&device);
    }
    trace_free(&reference);
    return status;
}

/* ---- As requests ---- */

static bool was_refused(const case_run *run) {
    return run->status != KEEL_OK && run->status != KEEL_NOT_FINITE;
}

/* The tokens that the reference must generate to see all that is amiss with a case; 0 for none. */
static size_t doubtful_length(const gate_case *one) {
    const buffer *tokens[] = {&one->runs[AS_GIVEN].free.tokens,
                              &one->runs[ACROSS_PAGES].free.tokens};
    size_t length = first_difference(tokens[0], tokens[1]) + 1; /* NOWHERE wraps to 0 */
    for (size_t pass = 0; pass < GATE_PASSES; pass++) {
        const gate_run *run = &one->runs[pass];
        if (was_refused(&run->free)) return 0;
        const size_t last =
            run->free.status == KEEL_NOT_FINITE ? token_count(tokens[pass]) : run->difference;
        if (last != NOWHERE && last >= length) length = last + 1;
    }
    return length;
}

/* With equal logits and another token, the fault is the sampler's. */
static void note_departure(gate_state *state, gate_departure departure, const buffer *reference) {
    const scored_token *ours = token_at(departure.tokens, departure.position);
    const scored_token *theirs = token_at(reference, departure.position);
    if (ours && theirs && ours->logits_hash == theirs->logits_hash) {
        departure.op = json_pack("{ss}", "name", "sample");
    }
    state->departure = departure;
}

static keel_status compare_case(gate_state *state, const openai_service *service, size_t index,
                                size_t length, bool forced, keel_error *error) {
    gate_case *one = &state->cases[index];
    case_run reference = {0};
    case_run_all(service, &(case_job){one->expected, length, forced, &reference}, 1);
    const keel_status status =
        was_refused(&reference) ? VERIFY_FAIL(error, "%s", case_run_message(&reference)) : KEEL_OK;
    for (size_t pass = 0; status == KEEL_OK && pass < GATE_PASSES; pass++) {
        const case_run *run = forced ? &one->runs[pass].forced : &one->runs[pass].free;
        const size_t position = first_difference(&run->tokens, &reference.tokens);
        const bool agrees = forced ? position == NOWHERE : position >= length;
        one->reference = agrees ? REFERENCE_AGREES : REFERENCE_DEPARTS;
        if (agrees && run->status == KEEL_OK) continue;
        const gate_departure departure = {.found = true,
                                          .reference_agrees = agrees,
                                          .case_index = index,
                                          .pass = pass,
                                          .position = agrees ? token_count(&run->tokens) : position,
                                          .tokens = &run->tokens};
        note_departure(state, departure, &reference.tokens);
        break;
    }
    case_run_free(&reference);
    return status;
}

/* The oracle may outvote another engine's token at any gap, so the reference must see those too. */
static bool has_later_gap_to_vote_on(const gate_state *state, const gate_case *one) {
    if (!state->setting->oracle || state->expected->document) return false;
    for (size_t pass = 0; pass < GATE_PASSES; pass++) {
        if (!one->runs[pass].forced.tokens.length || was_refused(&one->runs[pass].forced))
            return false;
    }
    const gate_run *run = &one->runs[AS_GIVEN];
    for (size_t i = run->difference + 1; i < token_count(&run->forced.tokens); i++) {
        if (is_gap(token_at(&run->forced.tokens, i))) return true;
    }
    return false;
}

static keel_status compare_cases(gate_state *state, keel_engine **engine, keel_error *error) {
    const gate_setting *setting = state->setting;
    const keel_options options = reference_options(state);
    int32_t left = setting->reference_cases;
    for (size_t i = 0; i < state->count && left && !state->departure.found; i++) {
        const size_t length = doubtful_length(&state->cases[i]);
        if (!length) continue;
        if (!*engine) {
            setting->report("running what differs on the scalar reference, which is slow; "
                            "--reference-cases limits it");
            VERIFY_TRY(keel_engine_create(setting->model, &options, engine, error));
        }
        const openai_service service = case_service(setting->model, *engine);
        VERIFY_TRY(compare_case(state, &service, i, length, false, error));
        if (!state->departure.found && has_later_gap_to_vote_on(state, &state->cases[i])) {
            VERIFY_TRY(compare_case(state, &service, i, 0, true, error));
        }
        left--;
    }
    return KEEL_OK;
}

void gate_consult_reference(gate_state *state) {
    keel_engine *engine = NULL;
    keel_error error;
    keel_status status = compare_cases(state, &engine, &error);
    keel_engine_destroy(engine);
    if (status == KEEL_OK && state->departure.found && !state->departure.op) {
        status = find_op(state, &error);
    }
    if (status == KEEL_OK) return;
    buffer_format(&state->evidence, "The comparison with the reference broke off: %s.\n",
                  error.message);
}
