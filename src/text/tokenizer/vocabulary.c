#include "text/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/sizes.h"

void kl_vocabulary_free(kl_vocabulary *vocabulary) {
    free(vocabulary->spellings.data);
    free(vocabulary->tokens);
    free(vocabulary->slots);
}

unsigned kl_vocabulary_flags(const kl_vocabulary *vocabulary, int32_t id) {
    return id >= 0 && id < vocabulary->size ? vocabulary->tokens[id].flags : 0;
}

kl_span kl_vocabulary_spelling(const kl_vocabulary *vocabulary, int32_t id) {
    const kl_token *token = &vocabulary->tokens[id];
    return (kl_span){vocabulary->spellings.data + token->offset, token->length};
}

/* The slot that holds `spelling`, or the empty one where it belongs. */
static int32_t *find_slot(const kl_vocabulary *vocabulary, kl_span spelling) {
    const size_t mask = 2 * vocabulary->capacity - 1;
    for (size_t i = XXH3_64bits(spelling.data, spelling.length);; i++) {
        int32_t *slot = &vocabulary->slots[i & mask];
        if (*slot == KL_NO_TOKEN) return slot;
        const kl_span held = kl_vocabulary_spelling(vocabulary, *slot);
        if (held.length == spelling.length && memcmp(held.data, spelling.data, held.length) == 0)
            return slot;
    }
}

int32_t kl_vocabulary_find(const kl_vocabulary *vocabulary, kl_span spelling, unsigned flags) {
    if (vocabulary->count == 0) return KL_NO_TOKEN;
    const int32_t id = *find_slot(vocabulary, spelling);
    return kl_vocabulary_flags(vocabulary, id) & flags ? id : KL_NO_TOKEN;
}

static bool make_room_for(kl_vocabulary *vocabulary, size_t id) {
    if (id < vocabulary->capacity) return true;
    size_t capacity = 256;
    while (capacity <= id) capacity *= 2;
    kl_token *tokens = calloc(capacity, sizeof *tokens);
    int32_t *slots = malloc(2 * capacity * sizeof *slots);
    if (!tokens || !slots) {
        free(tokens);
        free(slots);
        return false;
    }
    for (size_t i = 0; i < 2 * capacity; i++) slots[i] = KL_NO_TOKEN;
    for (int32_t i = 0; i < vocabulary->size; i++) tokens[i] = vocabulary->tokens[i];
    free(vocabulary->tokens);
    free(vocabulary->slots);
    vocabulary->tokens = tokens;
    vocabulary->slots = slots;
    vocabulary->capacity = capacity;
    for (int32_t i = 0; i < vocabulary->size; i++)
        if (tokens[i].flags) *find_slot(vocabulary, kl_vocabulary_spelling(vocabulary, i)) = i;
    return true;
}

keel_status kl_vocabulary_add(kl_vocabulary *vocabulary, kl_span spelling, int64_t id,
                              unsigned flags, keel_error *error) {
    if (id < 0 || id >= KL_MAX_TOKENS) {
        return KL_FAIL(error, KEEL_BAD_FILE, "the id of \"%.*s\" must be an integer from 0 to %d",
                       KL_QUOTE(spelling), KL_MAX_TOKENS - 1);
    }
    if (!make_room_for(vocabulary, (size_t)id)) return KL_FAIL_MEMORY(error);
    if (vocabulary->tokens[id].flags) {
        const kl_span other = kl_vocabulary_spelling(vocabulary, (int32_t)id);
        return KL_FAIL(error, KEEL_BAD_FILE, "\"%.*s\" and \"%.*s\" both have the id %d",
                       KL_QUOTE(other), KL_QUOTE(spelling), (int)id);
    }
    int32_t *slot = find_slot(vocabulary, spelling);
    if (*slot != KL_NO_TOKEN)
        return KL_FAIL(error, KEEL_BAD_FILE, "\"%.*s\" is listed twice", KL_QUOTE(spelling));
    const size_t offset = vocabulary->spellings.length;
    if (!kl_buffer_append(&vocabulary->spellings, spelling.data, spelling.length))
        return KL_FAIL_MEMORY(error);
    vocabulary->tokens[id] = (kl_token){offset, spelling.length, flags};
    *slot = (int32_t)id;
    vocabulary->size = KL_MAX(vocabulary->size, (int32_t)id + 1);
    vocabulary->count++;
    return KEEL_OK;
}
