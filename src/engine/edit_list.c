#include "engine/edit_list.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/sizes.h"

enum { VACANT = -1 };

/* A power of two that leaves the table less than half full. */
static size_t slots_for(size_t count) {
    size_t slots = 16;
    while (slots <= 2 * count) slots *= 2;
    return slots;
}

/* The slot that holds `token`, or the vacant one where it belongs. */
static int32_t *slot_of(const kl_edit_list *list, int32_t token) {
    for (size_t i = (uint64_t)token * 0x9e3779b97f4a7c15U >> 32;; i++) {
        int32_t *slot = &list->slots[i & (list->slot_count - 1)];
        if (*slot == VACANT || list->edits[*slot].token == token) return slot;
    }
}

static void rebuild_table(kl_edit_list *list) {
    list->slot_count = slots_for((size_t)list->count);
    for (size_t i = 0; i < list->slot_count; i++) list->slots[i] = VACANT;
    for (int32_t i = 0; i < list->count; i++) *slot_of(list, list->edits[i].token) = i;
}

/* Adds a neutral edit if the token has none. */
static kl_logit_edit *edit_of(kl_edit_list *list, int32_t token) {
    int32_t *slot = slot_of(list, token);
    if (*slot != VACANT) return &list->edits[*slot];
    *slot = list->count++;
    kl_logit_edit *edit = &list->edits[*slot];
    *edit = (kl_logit_edit){.token = token};
    if (2 * (size_t)list->count >= list->slot_count) rebuild_table(list);
    return edit;
}

keel_status kl_edit_list_init(kl_edit_list *list, const keel_request_options *options,
                              int32_t vocabulary, keel_error *error) {
    /* Of the three penalties, only repetition looks at the prompt. */
    const bool counts_prompt = options->repetition_penalty != 1;
    *list = (kl_edit_list){.counts_output = counts_prompt || options->presence_penalty != 0 ||
                                            options->frequency_penalty != 0};
    const size_t prompt_count = counts_prompt ? options->prompt_count : 0;
    const size_t output_count = list->counts_output ? (size_t)options->max_tokens : 0;
    const size_t capacity =
        KL_MIN(options->logit_bias_count + prompt_count + output_count, (size_t)vocabulary);
    if (!capacity) return KEEL_OK;
    list->edits = malloc(capacity * sizeof *list->edits);
    list->slots = malloc(slots_for(capacity) * sizeof *list->slots);
    if (!list->edits || !list->slots) return KL_FAIL_MEMORY(error);
    rebuild_table(list);
    for (size_t i = 0; i < options->logit_bias_count; i++) {
        const keel_logit_bias entry = options->logit_bias[i];
        if (*slot_of(list, entry.token) != VACANT) {
            return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "logit_bias",
                                 "logit_bias lists token %d twice", entry.token);
        }
        edit_of(list, entry.token)->bias = entry.bias;
    }
    for (size_t i = 0; i < prompt_count; i++) edit_of(list, options->prompt[i])->seen = 1;
    return KEEL_OK;
}

void kl_edit_list_free(kl_edit_list *list) {
    free(list->edits);
    free(list->slots);
}

void kl_edit_list_add_output(kl_edit_list *list, int32_t token) {
    if (!list->counts_output) return;
    kl_logit_edit *edit = edit_of(list, token);
    edit->seen = 1;
    edit->generated++;
}
