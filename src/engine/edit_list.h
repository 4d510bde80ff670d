/* The tokens whose logits a choice's bias and penalties change, kept up to date as it generates. */
#ifndef KEEL_ENGINE_EDIT_LIST_H
#define KEEL_ENGINE_EDIT_LIST_H

#include "keel.h"
#include "ops/sampling.h"

typedef struct kl_edit_list {
    kl_logit_edit *edits; /* [count], in no order */
    int32_t count;
    /* A hash table from tokens to their places in `edits`. Its memory is taken at once, but the
     * part in use starts small and doubles, so that a short reply touches little of it. */
    int32_t *slots;
    size_t slot_count;
    bool counts_output; /* false if no penalty is in use */
} kl_edit_list;

/* The list before the first token, with room for all that may follow. Refuses a token that the
 * bias lists twice. Call kl_edit_list_free even if this fails. */
keel_status kl_edit_list_init(kl_edit_list *list, const keel_request_options *options,
                              int32_t vocabulary, keel_error *error);
void kl_edit_list_free(kl_edit_list *list);

/* Notes a generated token. */
void kl_edit_list_add_output(kl_edit_list *list, int32_t token);

#endif
