/* A check's result as text, as JSON, and as the cases of a receipt. */
#include <math.h>

#include "openai/request.h"
#include "verify/failure.h"
#include "verify/gate_state.h"

enum { GAPS_SHOWN = 8 };

static const char *const PASS_NAMES[GATE_PASSES] = {"anchor", "page-boundary"};

static size_t pages_used(const gate_state *state, const gate_case *one, size_t pass) {
    const size_t size = (size_t)state->passes[pass].block_size;
    const size_t generated = token_count(&one->runs[pass].free.tokens);
    /* The last token is never cached. */
    return generated ? (id_count(&one->expected->prompt) + generated - 2) / size + 1 : 0;
}

/* ---- Text ---- */

/* These words stay the same as long as the fault does. */
static void describe_difference(buffer *text, const gate_case *one, size_t pass) {
    const gate_run *run = &one->runs[pass];
    if (run->difference < run->token_difference) {
        buffer_format(text, "the logits differ from position %zu on", run->difference);
        if (run->token_difference == NOWHERE) return;
        buffer_text(text, "; ");
    }
    const scored_token *ours = token_at(&run->free.tokens, run->token_difference);
    const scored_token *theirs = token_at(&one->expected->tokens, run->token_difference);
    buffer_format(text, "at position %zu ", run->token_difference);
    if (ours) {
        buffer_format(text, "Keel gives %d", ours->token);
    } else {
        buffer_text(text, run->free.status == KEEL_OK ? "Keel has stopped" : "Keel has failed");
    }
    if (theirs) buffer_format(text, " and the anchor has %d", theirs->token);
}

static void describe_gaps(buffer *text, const gate_run *run) {
    size_t count = 0;
    for (size_t i = run->difference; i < token_count(&run->forced.tokens); i++) {
        const scored_token *forced = token_at(&run->forced.tokens, i);
        if (!is_gap(forced) || ++count > GAPS_SHOWN) continue;
        buffer_format(text, "  position %zu: the anchor's %d is %.4g nat below %d\n", i,
                      forced->token, (double)gap_of(forced), forced->top[0].token);
    }
    if (count > GAPS_SHOWN) {
        buffer_format(text, "  and %zu more, which --json lists\n", count - GAPS_SHOWN);
    }
}

static void describe_case(buffer *text, const gate_case *one, size_t index) {
    const gate_run *first = &one->runs[AS_GIVEN], *second = &one->runs[ACROSS_PAGES];
    const bool alike = first_difference(&first->free.tokens, &second->free.tokens) == NOWHERE;
    for (size_t pass = 0; pass < (alike ? 1 : GATE_PASSES); pass++) {
        if (one->runs[pass].difference == NOWHERE) continue;
        buffer_format(text, "case %zu%s: ", index, pass ? " across page boundaries" : "");
        describe_difference(text, one, pass);
        buffer_text(text, "\n");
        describe_gaps(text, &one->runs[pass]);
    }
}

static void describe_passes(buffer *text, const gate_state *state) {
    for (size_t pass = 0; pass < GATE_PASSES; pass++) {
        size_t differing = 0, crossing = 0;
        for (size_t i = 0; i < state->count; i++) {
            differing += state->cases[i].runs[pass].difference != NOWHERE;
            crossing += pages_used(state, &state->cases[i], pass) > 1;
        }
        buffer_format(text, "In pages of %d tokens, %zu of %zu cases differ; %zu crossed a page.\n",
                      state->passes[pass].block_size, differing, state->count, crossing);
    }
}

static const char *text_of(const buffer *lines) {
    return lines->length ? lines->data : "";
}

static void describe_runs(buffer *text, const gate_state *state) {
    const json_t *runtime = state->runtime;
    buffer_format(text, "%s against %s (%s), %s v%lld\n", state->expected->path,
                  document_text(runtime, "device"), document_text(runtime, "device_name"),
                  document_text(runtime, "numerics"),
                  document_integer(runtime, "numerics_version"));
    if (state->notice.length) buffer_format(text, "%s\n", state->notice.data);
    for (size_t i = 0; i < state->count; i++) describe_case(text, &state->cases[i], i);
    describe_passes(text, state);
    buffer_text(text, "\n");
}

static void describe(buffer *text, const gate_state *state) {
    if (!state->failed_to_start) describe_runs(text, state);
    buffer_format(text, "verdict: %s\n%s%s", state->verdict, text_of(&state->evidence),
                  text_of(&state->next));
}

/* ---- JSON ---- */

static json_t *gaps_json(const gate_run *run) {
    json_t *gaps = json_array();
    for (size_t i = run->difference; i < token_count(&run->forced.tokens); i++) {
        const scored_token *forced = token_at(&run->forced.tokens, i);
        if (!is_gap(forced)) continue;
        json_t *gap =
            json_pack("{sI si si so}", "position", (json_int_t)i, "token", forced->token, "best",
                      forced->top[0].token, "nats", document_float(gap_of(forced)));
        if (json_array_append_new(gaps, gap) == 0) continue;
        json_decref(gaps);
        return NULL;
    }
    return gaps;
}

static json_t *oracle_error_json(const gate_state *state, const gate_case *one, size_t pass) {
    if (!state->setting->oracle) return json_null();
    const oracle_error found = oracle_compare(state->setting->oracle, &one->expected->prompt,
                                              &one->runs[pass].free.tokens);
    return document_float(found.covered ? found.nats : NAN);
}

static json_t *case_json(const gate_state *state, size_t index, size_t pass) {
    static const char *const REFERENCE_WORDS[] = {NULL, "agrees", "departs"};
    const gate_case *one = &state->cases[index];
    const gate_run *run = &one->runs[pass];
    const case_run *failed = run->free.status != KEEL_OK ? &run->free : &run->forced;
    return json_pack("{sI ss si sI sI so so so so so so ss? so so}", "case", (json_int_t)index,
                     "run", PASS_NAMES[pass], "block_size", state->passes[pass].block_size, "pages",
                     (json_int_t)pages_used(state, one, pass), "tokens",
                     (json_int_t)token_count(&run->free.tokens), "first_difference",
                     position_json(run->difference), "first_token_difference",
                     position_json(run->token_difference), "expected",
                     token_json(token_at(&one->expected->tokens, run->token_difference)), "actual",
                     token_json(token_at(&run->free.tokens, run->token_difference)), "gaps",
                     gaps_json(run), "largest_gap", document_float(gate_largest_gap(one, pass)),
                     "reference", REFERENCE_WORDS[one->reference], "oracle_error",
                     oracle_error_json(state, one, pass), "error",
                     document_string(failed->status != KEEL_OK ? case_run_message(failed) : NULL));
}

static json_t *departure_json(const gate_departure *departure) {
    if (!departure->found) return json_null();
    return json_pack("{sI ss sI sO?}", "case", (json_int_t)departure->case_index, "run",
                     PASS_NAMES[departure->pass], "position", (json_int_t)departure->position, "op",
                     departure->op);
}

static json_t *result_json(const gate_state *state) {
    json_t *cases = json_array();
    json_t *result = json_pack("{ss so so so sO so so so}", "verdict", state->verdict, "evidence",
                               document_string(text_of(&state->evidence)), "next",
                               document_string(state->next.data), "anchor",
                               document_string(state->expected->path), "runtime", state->runtime,
                               "notice", document_string(state->notice.data), "departure",
                               departure_json(&state->departure), "cases", cases);
    for (size_t i = 0; result && i < GATE_PASSES * state->count; i++) {
        if (json_array_append_new(cases, case_json(state, i % state->count, i / state->count))) {
            json_decref(result);
            return NULL;
        }
    }
    return result;
}

/* ---- All three ---- */

static bool has_verdict(const gate_state *state, const char *verdict) {
    return strcmp(state->verdict, verdict) == 0;
}

/* Any other verdict has found a fault, which a small gap does not excuse. */
static bool is_excused_as_near_tie(const gate_state *state, const gate_case *one, size_t pass) {
    if (!has_verdict(state, "near-tie") && !has_verdict(state, "inconclusive")) return false;
    return !state->expected->document && gate_largest_gap(one, pass) <= state->setting->near_tie;
}

/* Writes nothing for a run that passes. */
static void describe_failure(buffer *text, const gate_state *state, const gate_case *one,
                             size_t pass) {
    if (one->runs[pass].difference != NOWHERE && !is_excused_as_near_tie(state, one, pass)) {
        describe_difference(text, one, pass);
    }
    if (has_verdict(state, "execution") && gate_find_oracle_departure(state, one, pass)) {
        buffer_format(text, "%sthe logprobs depart from the oracle's", text->length ? "; " : "");
    }
}

static void add_to_receipt(const gate_state *state, size_t index, size_t pass) {
    char name[64];
    snprintf(name, sizeof name, "%s case %zu", PASS_NAMES[pass], index);
    buffer failure = {0};
    describe_failure(&failure, state, &state->cases[index], pass);
    const bool fails = failure.length || failure.failed;
    receipt_add_case(state->setting->receipt, name, fails ? text_of(&failure) : NULL);
    buffer_free(&failure);
}

keel_status gate_report(const gate_state *state, finding *found, keel_error *error) {
    for (size_t i = 0; i < GATE_PASSES * state->count; i++) {
        add_to_receipt(state, i % state->count, i / state->count);
    }
    found->passed = has_verdict(state, "pass") || has_verdict(state, "near-tie");
    describe(&found->text, state);
    found->json = result_json(state);
    const bool whole =
        found->json && !state->notice.failed && !state->evidence.failed && !state->next.failed;
    return whole ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}
