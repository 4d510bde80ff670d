#include "verify/anchor_diff.h"

#include <assert.h>
#include <math.h>

#include "verify/anchor.h"
#include "verify/failure.h"

/* How the runs of one prompt in A compare with those in B. */
typedef struct pairing {
    size_t runs, differing_runs;
    bool other_prompt;
    size_t position, token_position; /* the first differences, or NOWHERE */
    const buffer *tokens[2];         /* of the pair of runs that differs first */
} pairing;

static bool both_have_scores(const anchor files[2]) {
    return files[0].document && files[1].document;
}

static pairing pair_runs(const anchor files[2], size_t prompt) {
    pairing result = {.runs = files[0].repeats * files[1].repeats,
                      .position = NOWHERE,
                      .token_position = NOWHERE};
    assert(result.runs);
    for (size_t run = 0; run < result.runs; run++) {
        const size_t in_a = run % files[0].repeats, in_b = run / files[0].repeats;
        const anchor_case *a = case_at(&files[0], prompt * files[0].repeats + in_a);
        const anchor_case *b = case_at(&files[1], prompt * files[1].repeats + in_b);
        const size_t token_position = first_token_difference(&a->tokens, &b->tokens);
        const size_t position =
            both_have_scores(files) ? first_difference(&a->tokens, &b->tokens) : token_position;
        result.other_prompt =
            a->prompt.length && b->prompt.length && !same_bytes(&a->prompt, &b->prompt);
        result.differing_runs += position != NOWHERE;
        if (run && position >= result.position) continue;
        result.position = position;
        result.token_position = token_position;
        result.tokens[0] = &a->tokens;
        result.tokens[1] = &b->tokens;
    }
    return result;
}

/* The largest change in the logprob of a token that both list; NAN if they list none. */
static float logprob_change(const pairing *pair, size_t position) {
    const scored_token *a = token_at(pair->tokens[0], position);
    const scored_token *b = token_at(pair->tokens[1], position);
    float largest = NAN, other;
    for (int32_t i = 0; a && b && i < a->top_count; i++) {
        if (!find_logprob(b, a->top[i].token, &other)) continue;
        largest = fmaxf(largest, fabsf(a->top[i].logprob - other));
    }
    return largest;
}

/* Past a token that differs, the two runs no longer have the same input. */
static void draw(heat_map *map, size_t prompt, const pairing *pair) {
    char row[32];
    const int length = snprintf(row, sizeof row, "%zu", prompt);
    for (size_t i = 0; i < token_count(pair->tokens[0]) && i < pair->token_position; i++) {
        const float change = i < pair->position ? 0 : logprob_change(pair, i);
        heat_map_mark(map, row, (size_t)length, i, isnan(change) ? INFINITY : change, "logprobs");
    }
    heat_map_mark(map, row, (size_t)length, pair->token_position, INFINITY, "another token");
}

static void describe_token(buffer *text, const scored_token *scored, char letter) {
    if (scored) {
        buffer_format(text, "%d in %c", scored->token, letter);
    } else {
        buffer_format(text, "the end of %c", letter);
    }
}

static void describe_pair(buffer *text, size_t prompt, const pairing *pair) {
    if (pair->other_prompt) {
        buffer_format(text, "prompt %zu is not the same in A and B\n", prompt);
        return;
    }
    if (pair->position < pair->token_position) {
        buffer_format(text,
                      "prompt %zu, position %zu: the logits differ, logprobs by up to %.3g nat\n",
                      prompt, pair->position, (double)logprob_change(pair, pair->position));
    }
    if (pair->token_position == NOWHERE) return;
    buffer_format(text, "prompt %zu, position %zu: ", prompt, pair->token_position);
    describe_token(text, token_at(pair->tokens[0], pair->token_position), 'A');
    buffer_text(text, ", ");
    describe_token(text, token_at(pair->tokens[1], pair->token_position), 'B');
    if (pair->runs > 1) {
        buffer_format(text, " (%zu of %zu runs differ)", pair->differing_runs, pair->runs);
    }
    buffer_text(text, "\n");
}

static json_t *pair_json(size_t prompt, const pairing *pair) {
    return json_pack("{sI sb so so s[oo] so sI sI}", "prompt", (json_int_t)prompt, "same_prompt",
                     !pair->other_prompt, "first_difference", position_json(pair->position),
                     "first_token_difference", position_json(pair->token_position), "tokens",
                     token_json(token_at(pair->tokens[0], pair->token_position)),
                     token_json(token_at(pair->tokens[1], pair->token_position)), "logprob_change",
                     document_float(logprob_change(pair, pair->position)), "runs",
                     (json_int_t)pair->runs, "differing_runs", (json_int_t)pair->differing_runs);
}

static bool describe_bindings(buffer *text, const anchor files[2]) {
    if (!both_have_scores(files)) return true;
    const json_t *a = files[0].document, *b = files[1].document;
    const char *const owners[] = {"A's", "B's"};
    const bool same_model = anchor_compare_models(json_object_get(a, "model"),
                                                  json_object_get(b, "model"), owners, text);
    return anchor_compare_profiles(a, b, owners, text) && same_model;
}

static size_t longest_case(const anchor *file) {
    size_t longest = 0;
    for (size_t i = 0; i < case_count(file); i++) {
        const size_t count = token_count(&case_at(file, i)->tokens);
        if (count > longest) longest = count;
    }
    return longest;
}

static keel_status report_on(const anchor files[2], heat_map *map, finding *found,
                             keel_error *error) {
    map->row_title = "prompt";
    map->measure = "the largest change in a logprob, in nats, up to the first token that differs";
    map->positions = longest_case(&files[0]) + 1;
    buffer *text = &found->text;
    const size_t counts[] = {case_count(&files[0]) / files[0].repeats,
                             case_count(&files[1]) / files[1].repeats};
    buffer_format(text, "A: %s\nB: %s\n", files[0].path, files[1].path);
    const bool same_bindings = describe_bindings(text, files);
    if (counts[0] != counts[1]) {
        buffer_format(text, "A has %zu prompts, and B has %zu.\n", counts[0], counts[1]);
    }
    json_t *cases = json_array();
    size_t prompt = 0, differing = 0;
    for (; prompt < counts[0] && prompt < counts[1]; prompt++) {
        const pairing pair = pair_runs(files, prompt);
        differing += pair.other_prompt || pair.position != NOWHERE;
        describe_pair(text, prompt, &pair);
        draw(map, prompt, &pair);
        text->failed |= json_array_append_new(cases, pair_json(prompt, &pair)) != 0;
    }
    buffer_format(text, "%zu of %zu prompts differ.\n", differing, prompt);
    found->passed = !differing && same_bindings && counts[0] == counts[1];
    found->json = json_pack("{ss sb sb sI sI so}", "kind", "anchors", "same", found->passed,
                            "same_model", same_bindings, "compared", (json_int_t)prompt,
                            "differing", (json_int_t)differing, "cases", cases);
    return found->json && !text->failed ? KEEL_OK : VERIFY_FAIL_MEMORY(error);
}

keel_status anchor_diff(const char *const paths[2], heat_map *map, finding *found,
                        keel_error *error) {
    anchor files[2] = {0};
    keel_status status = anchor_read(paths[0], &files[0], error);
    if (status == KEEL_OK) status = anchor_read(paths[1], &files[1], error);
    if (status == KEEL_OK) status = report_on(files, map, found, error);
    anchor_free(&files[0]);
    anchor_free(&files[1]);
    return status;
}
