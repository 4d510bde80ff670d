#include "verify/probe_plan.h"

#include <stdlib.h>

#include "verify/failure.h"

static void combine(const probe_prompts *prompts, probe_plan *plan) {
    int32_t row = 0;
    for (int32_t prompt = 0; prompt < prompts->count; prompt++) {
        const int32_t length = prompts->lengths[prompt];
        for (int32_t position = 0; position < length; position++, row++) {
            plan->combined[row] = (keel_row){.token = prompts->tokens[row],
                                             .position = position,
                                             .sequence = prompt,
                                             .wants_logits = position == length - 1};
        }
        plan->last_rows[prompt] = row - 1;
    }
}

/* As llama.cpp's split_equal does for a KV cache with a stream for each sequence: a microbatch has
 * the first unfinished sequence and those that follow it without a gap, and takes from each the
 * same number of rows, as many as they all have and the limit allows. */
static void partition(const probe_prompts *prompts, int32_t limit, probe_plan *plan) {
    int32_t left[PROBE_MOST_PROMPTS];
    memcpy(left, prompts->lengths, sizeof left);
    for (int32_t placed = 0, first = 0; placed < plan->row_count;) {
        while (!left[first]) first++;
        int32_t end = first + 1;
        while (end < prompts->count && left[end]) end++;
        int32_t each = limit / (end - first);
        for (int32_t i = first; i < end; i++) each = left[i] < each ? left[i] : each;

        for (int32_t i = first; i < end; i++) {
            const keel_row *next = plan->combined + plan->last_rows[i] + 1 - left[i];
            memcpy(plan->microbatched + placed, next, (size_t)each * sizeof *next);
            placed += each;
            left[i] -= each;
        }
        plan->microbatches[plan->microbatch_count++] = each * (end - first);
    }
}

keel_status probe_plan_make(const probe_prompts *prompts, int32_t limit, probe_plan *plan,
                            keel_error *error) {
    *plan = (probe_plan){0};
    if (limit < prompts->count) {
        return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                              "--ubatch-size must be at least the number of prompts, %d",
                              prompts->count);
    }
    for (int32_t i = 0; i < prompts->count; i++) plan->row_count += prompts->lengths[i];
    if (!plan->row_count) return VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT, "there is no prompt");
    const size_t rows = (size_t)plan->row_count;
    plan->combined = calloc(rows, sizeof *plan->combined);
    plan->microbatched = calloc(rows, sizeof *plan->microbatched);
    plan->microbatches = calloc(rows, sizeof *plan->microbatches);
    if (!plan->combined || !plan->microbatched || !plan->microbatches) {
        return VERIFY_FAIL_MEMORY(error);
    }
    combine(prompts, plan);
    partition(prompts, limit, plan);
    return KEEL_OK;
}

void probe_plan_free(probe_plan *plan) {
    free(plan->combined);
    free(plan->microbatched);
    free(plan->microbatches);
    *plan = (probe_plan){0};
}
