/* The tokens whose logits a choice's bias and penalties change, kept up to date as it generates. */
#ifndef KEEL_ENGINE_EDIT_LIST_H
#define KEEL_ENGINE_EDIT_LIST_H

#include "keel.h"
#include "ops/sampling.h"

typedef struct kl_edit_list {
    kl_logit_edit *edits; /* [capacity], by ascending token; free it with free */
    int32_t count, capacity;
    bool counts_output; /* false if no penalty is in use */
} kl_edit_list;

/* The list before the first token, with room for all that may follow. Refuses a token that the
 * bias lists twice. Free the edits even if this fails. */
keel_status kl_edit_list_init(kl_edit_list *list, const keel_request_options *options,
                              keel_error *error);
keel_status kl_edit_list_copy(kl_edit_list *copy, const kl_edit_list *list, keel_error *error);

/* Notes a generated token. */
void kl_edit_list_add_output(kl_edit_list *list, int32_t token);

#endif
