/* From what a check has gathered to its verdict. Each rule returns whether it applies, and if so
 * has written the evidence and what to do next. The first rule that applies wins. */
#include <math.h>

#include "openai/request.h"
#include "verify/gate_state.h"

static const char *const PASS_WORDS[GATE_PASSES] = {"", " across page boundaries"};

static float tolerance_of(const gate_state *state) {
    return gate_tolerance(state->setting, document_text(state->runtime, "numerics"));
}

static void add_token_ids(buffer *next, const buffer *prompt, const buffer *tokens,
                          size_t position) {
    buffer_text(next, " --token-ids ");
    for (size_t i = 0; i < id_count(prompt); i++) {
        buffer_format(next, i ? ",%d" : "%d", ids_in(prompt)[i]);
    }
    for (size_t i = 0; i < position; i++) buffer_format(next, ",%d", token_at(tokens, i)->token);
}

static void suggest_trace(gate_state *state, const buffer *prompt, const buffer *tokens,
                          size_t position) {
    buffer_text(&state->next, "  keel trace");
    write_shell_word(&state->next, state->setting->model_path);
    add_token_ids(&state->next, prompt, tokens, position);
}

static void add_profile_flags(buffer *next, const json_t *runtime) {
    buffer_text(next, " --numerics");
    write_shell_word(next, document_text(runtime, "numerics"));
    if (json_is_true(json_object_get(runtime, "dequantized")))
        buffer_text(next, " --expand-weights");
}

static void suggest_device_trace(gate_state *state, size_t pass, const buffer *prompt,
                                 const buffer *tokens, size_t position) {
    const char *isa = state->setting->options.cpu_isa;
    buffer_text(&state->next, "See the values:\n");
    suggest_trace(state, prompt, tokens, position);
    add_profile_flags(&state->next, state->runtime);
    if (isa) buffer_format(&state->next, " --cpu-isa %s", isa);
    buffer_format(&state->next, " --device %s --block-size %d -o device.npz\n",
                  document_text(state->runtime, "device"), state->passes[pass].block_size);
}

/* The script takes a GGUF file itself, and not its folder. */
static void start_oracle_command(gate_state *state, const char *subcommand) {
    const char *gguf = state->setting->hashes->gguf;
    buffer_text(&state->next, "  ");
    oracle_write_program(&state->next);
    write_shell_word(&state->next, subcommand);
    write_shell_word(&state->next, gguf[0] ? gguf : state->setting->model_path);
}

static void suggest_oracle(gate_state *state) {
    const oracle_output output = oracle_choose_output("json");
    buffer_format(&state->next, "Ask the oracle, and check again with --oracle %s:\n", output.name);
    start_oracle_command(state, "score");
    write_shell_word(&state->next, state->expected->path);
    buffer_format(&state->next, " %s\n", output.name);
}

static void suggest_oracle_trace(gate_state *state, const buffer *prompt, const buffer *tokens,
                                 size_t position) {
    const oracle_output output = oracle_choose_output("npz");
    start_oracle_command(state, "trace");
    add_token_ids(&state->next, prompt, tokens, position);
    buffer_format(&state->next, " -o %s\n  keel diff device.npz %s\n", output.name, output.name);
}

/* ---- artifact ---- */

static bool fits_vocabulary(gate_state *state) {
    const uint32_t size = (uint32_t)keel_model_get_info(state->setting->model)->vocabulary_size;
    for (size_t i = 0; i < state->count; i++) {
        const anchor_case *one = state->cases[i].expected;
        const size_t prompt_count = id_count(&one->prompt);
        for (size_t k = 0; k < prompt_count + token_count(&one->tokens); k++) {
            const int32_t token = k < prompt_count
                                      ? ids_in(&one->prompt)[k]
                                      : token_at(&one->tokens, k - prompt_count)->token;
            if ((uint32_t)token < size) continue;
            buffer_format(&state->evidence,
                          "Case %zu has the token %d, and this model has only %u tokens.\n", i,
                          token, size);
            return false;
        }
    }
    return true;
}

static bool is_model_of(gate_state *state, const anchor *file, const char *owner) {
    return !file || !file->document ||
           anchor_compare_models(json_object_get(state->runtime, "model"),
                                 json_object_get(file->document, "model"),
                                 (const char *const[]){"this model's", owner}, &state->evidence);
}

bool gate_judge_artifacts(gate_state *state) {
    const json_t *document = state->expected->document;
    const char *const owners[] = {"this run's", "the anchor's"};
    if (!is_model_of(state, state->expected, owners[1]) || !fits_vocabulary(state)) {
        buffer_text(&state->next, "Check the model that the anchor was made with.\n");
    }
    const bool has_profile = json_object_get(state->runtime, "numerics");
    if (document && has_profile &&
        !anchor_compare_profiles(state->runtime, document, owners, &state->evidence)) {
        buffer_text(&state->next, "Check again with");
        add_profile_flags(&state->next, document);
        buffer_text(&state->next, ", on a release that has the anchor's version of it.\n");
    }
    if (!is_model_of(state, state->setting->oracle, "the oracle's")) suggest_oracle(state);
    if (state->next.length || state->next.failed) state->verdict = "artifact";
    return state->verdict;
}

/* ---- execution ---- */

static bool device_does_not_start(gate_state *state) {
    if (!state->failed_to_start) return false;
    buffer_format(&state->evidence, "The device did not start: %s.\n",
                  case_run_message(&state->cases->runs[ACROSS_PAGES].free));
    buffer_text(&state->next, "Check the device by itself:\n  keel doctor\n");
    return true;
}

static void describe_op(buffer *evidence, const json_t *op) {
    const bool not_finite = json_is_true(json_object_get(op, "not_finite"));
    buffer_format(evidence, "The first op %s is %s",
                  not_finite ? "whose output is not finite" : "that differs",
                  document_text(op, "name"));
    if (document_text(op, "kernel")[0]) {
        buffer_format(evidence, ", at row %lld of the sequence, on the kernel %s",
                      document_integer(op, "row"), document_text(op, "kernel"));
    }
    if (document_text(op, "weight")[0]) {
        buffer_format(evidence, ", with the weight %s", document_text(op, "weight"));
    }
    buffer_text(evidence, ".\n");
}

static bool departs_from_reference(gate_state *state) {
    const gate_departure *departure = &state->departure;
    if (!departure->found) return false;
    buffer_format(&state->evidence, "At case %zu%s, position %zu, %s.\n", departure->case_index,
                  PASS_WORDS[departure->pass], departure->position,
                  departure->reference_agrees
                      ? "neither this device nor the CPU reference gives finite logits"
                      : "this device departs from the CPU reference");
    if (!departure->op) {
        buffer_text(&state->evidence, "No op was seen to differ when the case ran alone.\n");
        buffer_text(&state->next, "Look for a fault that depends on the batch: keel probe");
        write_shell_word(&state->next, state->setting->model_path);
        buffer_text(&state->next, "\n");
        return true;
    }
    describe_op(&state->evidence, departure->op);
    if (departure->reference_agrees) {
        buffer_text(&state->next, "Compare the model's files with their source.\n");
    } else if (document_text(departure->op, "kernel")[0]) {
        const gate_case *one = &state->cases[departure->case_index];
        const buffer *tokens = departure->tokens;
        suggest_device_trace(state, departure->pass, &one->expected->prompt, tokens,
                             departure->position);
        suggest_trace(state, &one->expected->prompt, tokens, departure->position);
        add_profile_flags(&state->next, state->runtime);
        buffer_text(&state->next, " --device cpu --cpu-isa scalar -o reference.npz\n"
                                  "  keel diff device.npz reference.npz\n");
    }
    return true;
}

/* Describes the first run that ended in an error: the device's own, or else any. */
static bool find_failure(gate_state *state, bool of_device) {
    for (size_t i = 0; i < state->count * GATE_PASSES; i++) {
        const gate_run *both = &state->cases[i / GATE_PASSES].runs[i % GATE_PASSES];
        const case_run *run = both->free.status != KEEL_OK ? &both->free : &both->forced;
        const bool is_device = run->status == KEEL_DEVICE_FAILURE || run->status == KEEL_NOT_FINITE;
        if (of_device ? !is_device : run->status == KEEL_OK) continue;
        buffer_format(&state->evidence, "Case %zu%s did not run to its end: %s.\n", i / GATE_PASSES,
                      PASS_WORDS[i % GATE_PASSES], case_run_message(run));
        return true;
    }
    return false;
}

static bool device_fails(gate_state *state) {
    return find_failure(state, true);
}

static bool departs_from_itself(gate_state *state) {
    for (size_t i = 0; i < state->count; i++) {
        const case_run *first = &state->cases[i].runs[AS_GIVEN].free;
        const case_run *second = &state->cases[i].runs[ACROSS_PAGES].free;
        const size_t position = first_difference(&first->tokens, &second->tokens);
        if (!token_at(&first->tokens, position) || !token_at(&second->tokens, position)) continue;
        buffer_format(&state->evidence,
                      "At case %zu, position %zu, this device's result depends on its pages.\n", i,
                      position);
        buffer_text(&state->next, "Check again without --reference-cases, to name the op.\n");
        return true;
    }
    return false;
}

const buffer *gate_find_oracle_departure(const gate_state *state, const gate_case *one,
                                         size_t pass) {
    const anchor *oracle = state->setting->oracle;
    const gate_run *run = &one->runs[pass];
    for (int forced = 0; oracle && forced <= 1; forced++) {
        const buffer *tokens = forced ? &run->forced.tokens : &run->free.tokens;
        if (oracle_compare(oracle, &one->expected->prompt, tokens).nats > tolerance_of(state))
            return tokens;
    }
    return NULL;
}

static bool departs_from_oracle(gate_state *state) {
    for (size_t i = 0; i < state->count; i++) {
        const buffer *prompt = &state->cases[i].expected->prompt;
        const buffer *tokens = gate_find_oracle_departure(state, &state->cases[i], AS_GIVEN);
        if (!tokens) continue;
        const oracle_error found = oracle_compare(state->setting->oracle, prompt, tokens);
        oracle_describe(&state->evidence, "Keel's", i, &found, tolerance_of(state));
        suggest_device_trace(state, AS_GIVEN, prompt, tokens, found.position);
        suggest_oracle_trace(state, prompt, tokens, found.position);
        return true;
    }
    return false;
}

/* ---- anchor ---- */

static bool oracle_prefers_keel(gate_state *state, size_t index) {
    const gate_case *one = &state->cases[index];
    const size_t position = one->runs->token_difference;
    const buffer *tokens = &one->runs->free.tokens;
    const oracle_error found =
        oracle_compare(state->setting->oracle, &one->expected->prompt, tokens);
    if (position >= found.covered || !token_at(&one->expected->tokens, position)) return false;
    const int32_t ours = token_at(tokens, position)->token;
    if (token_at(found.scores, position)->top[0].token != ours) return false;
    buffer_format(&state->evidence,
                  "At case %zu, position %zu, this device, the CPU reference and the oracle all "
                  "give %d, and the anchor has %d.\n",
                  index, position, ours, token_at(&one->expected->tokens, position)->token);
    return true;
}

/* Keel and the oracle may part on a near-tie of their own, and yet both reject the anchor's token.
 */
static bool both_reject(const scored_token *ours, const scored_token *oracles, float near_tie) {
    float logprob;
    if (!is_gap(ours)) return false;
    if (oracles->top[0].token == ours->top[0].token) return true;
    return find_logprob(oracles, ours->token, &logprob) &&
           fminf(gap_of(ours), oracles->top[0].logprob - logprob) > near_tie;
}

/* Keel's own anchors may be sampled, so a gap says nothing against them. */
static bool oracle_confirms_a_gap(gate_state *state, size_t index) {
    if (state->expected->document) return false;
    const gate_case *one = &state->cases[index];
    const buffer *forced = &one->runs->forced.tokens;
    const oracle_error found =
        oracle_compare(state->setting->oracle, &one->expected->prompt, forced);
    for (size_t position = one->runs->difference; position < found.covered; position++) {
        const scored_token *ours = token_at(forced, position);
        if (!both_reject(ours, token_at(found.scores, position), state->setting->near_tie))
            continue;
        buffer_format(
            &state->evidence,
            "At case %zu, position %zu, this device, the CPU reference and the oracle all "
            "reject the anchor's %d, which is %.3g nat below %d.\n",
            index, position, ours->token, (double)gap_of(ours), ours->top[0].token);
        return true;
    }
    return false;
}

static bool oracle_rejects_logprobs(gate_state *state, size_t index) {
    const anchor_case *expected = state->cases[index].expected;
    const oracle_error found =
        oracle_compare(state->setting->oracle, &expected->prompt, &expected->tokens);
    if (found.nats <= tolerance_of(state)) return false;
    oracle_describe(&state->evidence, "the anchor's", index, &found, tolerance_of(state));
    buffer_text(&state->evidence, "This device and the CPU reference agree with the oracle.\n");
    return true;
}

static bool anchor_is_outvoted(gate_state *state) {
    bool outvoted = false;
    for (size_t i = 0; state->setting->oracle && i < state->count; i++) {
        if (state->cases[i].reference != REFERENCE_AGREES) continue;
        outvoted |= oracle_prefers_keel(state, i) || oracle_confirms_a_gap(state, i) ||
                    oracle_rejects_logprobs(state, i);
    }
    if (!outvoted) return false;
    buffer_text(&state->next, state->expected->document
                                  ? "Replace the anchor, with keel gate replace.\n"
                                  : "Look at the run that made the anchor.\n");
    return true;
}

/* ---- The rest ---- */

static bool case_is_refused(gate_state *state) {
    if (!find_failure(state, false)) return false;
    buffer_text(&state->next, "Check again with options under which every case runs, such as a "
                              "larger --max-model-len.\n");
    return true;
}

static bool oracle_lacks_a_case(gate_state *state) {
    for (size_t i = 0; state->setting->oracle && i < state->count; i++) {
        const anchor_case *one = state->cases[i].expected;
        const size_t covered =
            oracle_compare(state->setting->oracle, &one->prompt, &one->tokens).covered;
        if (covered == token_count(&one->tokens)) continue;
        buffer_format(&state->evidence,
                      "The oracle has not scored case %zu from position %zu on.\n", i, covered);
        suggest_oracle(state);
        return true;
    }
    return false;
}

static bool all_equal(gate_state *state) {
    size_t positions = 0;
    for (size_t i = 0; i < state->count; i++) {
        const gate_case *one = &state->cases[i];
        if (one->runs[AS_GIVEN].difference != NOWHERE) return false;
        if (one->runs[ACROSS_PAGES].difference != NOWHERE) return false;
        positions += token_count(&one->expected->tokens);
    }
    buffer_format(&state->evidence, "All %zu tokens%s equal the anchor's, in both passes.\n",
                  positions, state->expected->document ? " and their logits" : "");
    if (state->setting->oracle) {
        buffer_format(&state->evidence, "Their logprobs are within %g nat of the oracle's.\n",
                      (double)tolerance_of(state));
    }
    return true;
}

float gate_largest_gap(const gate_case *one, size_t pass) {
    const gate_run *run = &one->runs[pass];
    float largest = 0;
    for (size_t i = run->difference; i < token_count(&one->expected->tokens); i++) {
        const scored_token *forced = token_at(&run->forced.tokens, i);
        if (!forced) return NAN;
        largest = fmaxf(largest, gap_of(forced));
    }
    return largest;
}

static bool note_cases_without_reference(gate_state *state) {
    size_t differing = 0, unseen = 0;
    for (size_t i = 0; i < state->count; i++) {
        const gate_case *one = &state->cases[i];
        if (one->runs->difference == NOWHERE) continue;
        differing++;
        unseen += one->reference == REFERENCE_NOT_RUN;
    }
    if (!unseen) return false;
    buffer_format(&state->evidence,
                  "The CPU reference has not run %zu of the %zu cases that differ.\n", unseen,
                  differing);
    buffer_text(&state->next, "Check again without --reference-cases.\n");
    return true;
}

static bool only_near_ties(gate_state *state) {
    if (state->expected->document) return false;
    float largest = 0;
    for (size_t i = 0; i < state->count * GATE_PASSES; i++) {
        const float gap = gate_largest_gap(&state->cases[i / GATE_PASSES], i % GATE_PASSES);
        largest = fmaxf(largest, isnan(gap) ? INFINITY : gap);
    }
    const bool within = largest <= state->setting->near_tie;
    buffer_format(&state->evidence, "The largest gap is %.3g nat, %s --near-tie %g.\n",
                  (double)largest, within ? "within" : "past", (double)state->setting->near_tie);
    if (within) note_cases_without_reference(state);
    return within;
}

static bool name_what_is_missing(gate_state *state) {
    if (note_cases_without_reference(state)) return true;
    buffer_text(&state->evidence,
                "This device agrees with the CPU reference against the anchor.\n");
    if (!state->setting->oracle) {
        suggest_oracle(state);
        return true;
    }
    buffer_format(&state->evidence, "Within %g nat, the oracle does not decide between them.\n",
                  (double)tolerance_of(state));
    const json_t *recorded = state->expected->document;
    if (!recorded) {
        buffer_text(&state->next,
                    "The gaps may be rounding. Check again with less of it, by --numerics portable "
                    "--expand-weights, or with a larger --near-tie.\n");
        return true;
    }
    buffer_format(&state->next,
                  "Check with --cpu-isa scalar on the Keel that recorded the anchor (%s %.12s). If "
                  "that passes, this Keel has changed the profile's bits; if not, the anchor is "
                  "wrong.\n",
                  document_text(recorded, "keel"), document_text(recorded, "commit"));
    return true;
}

void gate_judge(gate_state *state) {
    static const struct {
        bool (*applies)(gate_state *state);
        const char *verdict;
    } RULES[] = {
        {device_does_not_start, "execution"},
        {departs_from_reference, "execution"},
        {device_fails, "execution"},
        {departs_from_itself, "execution"},
        {departs_from_oracle, "execution"},
        {case_is_refused, "inconclusive"},
        {anchor_is_outvoted, "anchor"},
        {oracle_lacks_a_case, "inconclusive"},
        {all_equal, "pass"},
        {only_near_ties, "near-tie"},
        {name_what_is_missing, "inconclusive"},
    };
    for (size_t i = 0; !state->verdict; i++) {
        if (RULES[i].applies(state)) state->verdict = RULES[i].verdict;
    }
}
