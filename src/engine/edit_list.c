#include "engine/edit_list.h"

#include <assert.h>
#include <stdlib.h>

#include "base/error.h"

/* By token; a token's bias comes before its places in the prompt. */
static int compare_edits(const void *left, const void *right) {
    const kl_logit_edit *a = left, *b = right;
    return a->token != b->token ? a->token - b->token : a->seen - b->seen;
}

/* Sorts the entries and leaves one for each token. */
static keel_status merge_entries(kl_edit_list *list, keel_error *error) {
    qsort(list->edits, (size_t)list->count, sizeof *list->edits, compare_edits);
    int32_t kept = 0;
    for (int32_t i = 0; i < list->count; i++) {
        const kl_logit_edit edit = list->edits[i];
        if (!kept || list->edits[kept - 1].token != edit.token) {
            list->edits[kept++] = edit;
        } else if (edit.seen) {
            list->edits[kept - 1].seen = 1;
        } else {
            return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "logit_bias",
                                 "logit_bias lists token %d twice", edit.token);
        }
    }
    list->count = kept;
    return KEEL_OK;
}

static keel_status allocate(kl_edit_list *list, keel_error *error) {
    list->edits = malloc((size_t)list->capacity * sizeof *list->edits);
    return list->edits ? KEEL_OK : KL_FAIL_MEMORY(error);
}

keel_status kl_edit_list_init(kl_edit_list *list, const keel_request_options *options,
                              keel_error *error) {
    /* Of the three penalties, only repetition looks at the prompt. */
    const bool counts_prompt = options->repetition_penalty != 1;
    const bool counts_output =
        counts_prompt || options->presence_penalty != 0 || options->frequency_penalty != 0;
    const size_t prompt_count = counts_prompt ? options->prompt_count : 0;
    *list = (kl_edit_list){
        .capacity = (int32_t)(options->logit_bias_count + prompt_count) +
                    (counts_output ? options->max_tokens : 0),
        .counts_output = counts_output,
    };
    if (!list->capacity) return KEEL_OK;
    KL_TRY(allocate(list, error));
    for (size_t i = 0; i < options->logit_bias_count; i++) {
        const keel_logit_bias entry = options->logit_bias[i];
        list->edits[list->count++] = (kl_logit_edit){.token = entry.token, .bias = entry.bias};
    }
    for (size_t i = 0; i < prompt_count; i++) {
        list->edits[list->count++] = (kl_logit_edit){.token = options->prompt[i], .seen = 1};
    }
    return merge_entries(list, error);
}

keel_status kl_edit_list_copy(kl_edit_list *copy, const kl_edit_list *list, keel_error *error) {
    *copy = *list;
    if (!list->capacity) return KEEL_OK;
    KL_TRY(allocate(copy, error));
    memcpy(copy->edits, list->edits, (size_t)list->count * sizeof *list->edits);
    return KEEL_OK;
}

/* Where `token` is, or belongs. */
static int32_t place_of(const kl_edit_list *list, int32_t token) {
    int32_t low = 0, high = list->count;
    while (low < high) {
        const int32_t middle = low + (high - low) / 2;
        if (list->edits[middle].token < token) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void kl_edit_list_add_output(kl_edit_list *list, int32_t token) {
    if (!list->counts_output) return;
    const int32_t place = place_of(list, token);
    kl_logit_edit *edit = &list->edits[place];
    if (place == list->count || edit->token != token) {
        assert(list->count < list->capacity);
        memmove(edit + 1, edit, (size_t)(list->count++ - place) * sizeof *edit);
        *edit = (kl_logit_edit){.token = token};
    }
    edit->seen = 1;
    edit->generated++;
}
