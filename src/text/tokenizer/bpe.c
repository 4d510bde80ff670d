#include "text/tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "text/utf8.h"

#define NO_RANK UINT32_MAX

typedef struct merge {
    int32_t left, right, result;
} merge;

static const merge *merge_at(const kl_bpe *bpe, uint32_t rank) {
    return (const merge *)bpe->merges.data + rank;
}

static int32_t find_token(const kl_bpe *bpe, const char *spelling, size_t length) {
    return kl_vocabulary_find(bpe->vocabulary, (kl_span){spelling, length}, KL_TOKEN_IN_MODEL);
}

/* The slot that holds the pair's rank, or the empty one where it belongs. */
static uint32_t *find_slot(const kl_bpe *bpe, int32_t left, int32_t right) {
    const uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    for (size_t i = (pair ^ pair >> 21) * 0x9E3779B97F4A7C15u >> 32;; i++) {
        uint32_t *slot = &bpe->ranks[i & bpe->rank_mask];
        if (*slot == NO_RANK) return slot;
        const merge *held = merge_at(bpe, *slot);
        if (held->left == left && held->right == right) return slot;
    }
}

void kl_bpe_free(kl_bpe *bpe) {
    free(bpe->merges.data);
    free(bpe->ranks);
}

keel_status kl_bpe_add_merge(kl_bpe *bpe, kl_span pair, size_t left_length, keel_error *error) {
    const kl_span parts[] = {
        {pair.data, left_length}, {pair.data + left_length, pair.length - left_length}, pair};
    int32_t ids[3];
    for (size_t i = 0; i < 3; i++) {
        ids[i] = find_token(bpe, parts[i].data, parts[i].length);
        if (ids[i] != KL_NO_TOKEN) continue;
        return KL_FAIL(error, KEEL_BAD_FILE,
                       "the merge \"%.*s %.*s\" needs \"%.*s\", which is not in the vocabulary",
                       KL_QUOTE(parts[0]), KL_QUOTE(parts[1]), KL_QUOTE(parts[i]));
    }
    const merge added = {ids[0], ids[1], ids[2]};
    return kl_buffer_append(&bpe->merges, &added, sizeof added) ? KEEL_OK : KL_FAIL_MEMORY(error);
}

keel_status kl_bpe_finish(kl_bpe *bpe, keel_error *error) {
    const size_t count = bpe->merges.length / sizeof(merge);
    size_t slot_count = 1;
    while (slot_count <= 2 * count) slot_count *= 2;
    bpe->ranks = malloc(slot_count * sizeof *bpe->ranks);
    if (!bpe->ranks) return KL_FAIL_MEMORY(error);
    memset(bpe->ranks, 0xFF, slot_count * sizeof *bpe->ranks);
    bpe->rank_mask = slot_count - 1;
    for (uint32_t rank = 0; rank < count; rank++)
        *find_slot(bpe, merge_at(bpe, rank)->left, merge_at(bpe, rank)->right) = rank;

    bpe->longest_token = 1;
    for (int32_t id = 0; id < bpe->vocabulary->size; id++)
        bpe->longest_token = KL_MAX(bpe->longest_token, bpe->vocabulary->tokens[id].length);

    char spelling[8];
    for (int32_t i = 0; i < KL_BPE_COMMON_CHARACTERS; i++)
        bpe->character_tokens[i] = find_token(bpe, spelling, kl_utf8_write(i, spelling));
    for (unsigned i = 0; i < 256; i++) {
        snprintf(spelling, sizeof spelling, "<0x%02X>", i);
        bpe->byte_tokens[i] = find_token(bpe, spelling, strlen(spelling));
    }
    return KEEL_OK;
}

void kl_bpe_scratch_free(kl_bpe_scratch *scratch) {
    free(scratch->symbols.data);
    free(scratch->queue.data);
}

/* One token of a word, in a list from which merges unlink the right-hand one. */
typedef struct symbol {
    int32_t token;
    uint32_t rank;          /* of the merge with the next symbol */
    int32_t previous, next; /* -1 and `count` at the ends */
} symbol;

typedef struct merger {
    const kl_bpe *bpe;
    bool avoid_control;
    symbol *symbols;
    int32_t count;
    uint64_t *queue; /* a binary min-heap of rank << 32 | position; entries may be stale */
    size_t queued;
} merger;

static void add_symbol(merger *word, int32_t token) {
    word->symbols[word->count] = (symbol){token, NO_RANK, word->count - 1, word->count + 1};
    word->count++;
}

static bool falls_back(const kl_bpe *bpe, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++)
        if (bpe->byte_tokens[(unsigned char)bytes[i]] == KL_NO_TOKEN) return false;
    return bpe->byte_fallback;
}

/* The token of the character at `*at`, which moves past it. */
static int32_t next_character_token(const kl_bpe *bpe, kl_span text, size_t *at) {
    const size_t start = *at;
    const int32_t character = kl_utf8_next(text.data, at);
    return character < KL_BPE_COMMON_CHARACTERS ? bpe->character_tokens[character]
                                                : find_token(bpe, text.data + start, *at - start);
}

/* As in the tokenizers library, a pending unknown token comes after any fallback bytes. */
static void add_characters(merger *word, kl_span text) {
    const kl_bpe *bpe = word->bpe;
    bool unknown_pending = false;
    for (size_t end = 0; end < text.length;) {
        const size_t start = end;
        const int32_t token = next_character_token(bpe, text, &end);
        const bool known = token != KL_NO_TOKEN;
        if (!known && falls_back(bpe, text.data + start, end - start)) {
            for (size_t i = start; i < end; i++)
                add_symbol(word, bpe->byte_tokens[(unsigned char)text.data[i]]);
            continue;
        }
        if (unknown_pending && (known || !bpe->fuse_unknown)) add_symbol(word, bpe->unknown);
        if (known) add_symbol(word, token);
        unknown_pending = !known && bpe->unknown != KL_NO_TOKEN;
    }
    if (unknown_pending) add_symbol(word, bpe->unknown);
}

static void enqueue(merger *word, uint64_t entry) {
    size_t at = word->queued++;
    for (; at > 0 && word->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        word->queue[at] = word->queue[(at - 1) / 2];
    word->queue[at] = entry;
}

static uint64_t dequeue(merger *word) {
    uint64_t *queue = word->queue;
    const uint64_t least = queue[0], last = queue[--word->queued];
    size_t at = 0;
    for (size_t child = 1; child < word->queued; child = 2 * at + 1) {
        child += child + 1 < word->queued && queue[child + 1] < queue[child];
        if (last <= queue[child]) break;
        queue[at] = queue[child];
        at = child;
    }
    queue[at] = last;
    return least;
}

static bool is_avoided(const merger *word, int32_t token) {
    return word->avoid_control &&
           (kl_vocabulary_flags(word->bpe->vocabulary, token) & KL_TOKEN_CONTROL);
}

/* Queues the merge of the symbol at `position` with the next one, if there is such a merge. */
static void consider_merge(merger *word, int32_t position) {
    symbol *left = &word->symbols[position];
    left->rank = NO_RANK;
    if (left->next == word->count) return;
    const uint32_t rank = *find_slot(word->bpe, left->token, word->symbols[left->next].token);
    if (rank == NO_RANK || is_avoided(word, merge_at(word->bpe, rank)->result)) return;
    left->rank = rank;
    enqueue(word, (uint64_t)rank << 32 | (uint32_t)position);
}

static void merge_all(merger *word) {
    for (int32_t i = 0; i < word->count; i++) consider_merge(word, i);
    while (word->queued > 0) {
        const uint64_t entry = dequeue(word);
        const int32_t position = (int32_t)(entry & INT32_MAX);
        symbol *left = &word->symbols[position];
        if (left->rank != entry >> 32) continue;
        symbol *right = &word->symbols[left->next];
        left->token = merge_at(word->bpe, left->rank)->result;
        left->next = right->next;
        right->rank = NO_RANK;
        if (left->next < word->count) word->symbols[left->next].previous = position;
        if (left->previous >= 0) consider_merge(word, left->previous);
        consider_merge(word, position);
    }
}

size_t kl_bpe_fewest_tokens(const kl_bpe *bpe, kl_span word, size_t enough) {
    size_t spelled = 0; /* bytes; the others may be dropped or fused */
    for (size_t end = 0; end < word.length && spelled < enough * bpe->longest_token;) {
        const size_t start = end;
        const bool known = next_character_token(bpe, word, &end) != KL_NO_TOKEN;
        if (known || falls_back(bpe, word.data + start, end - start)) spelled += end - start;
    }
    return KL_CEIL_DIV(spelled, bpe->longest_token);
}

bool kl_bpe_encode(const kl_bpe *bpe, kl_span word, bool avoid_control, kl_bpe_scratch *scratch,
                   kl_buffer *tokens) {
    merger state = {.bpe = bpe, .avoid_control = avoid_control};
    if (bpe->ignore_merges) {
        const int32_t whole = find_token(bpe, word.data, word.length);
        if (whole != KL_NO_TOKEN && !is_avoided(&state, whole))
            return kl_buffer_append(tokens, &whole, sizeof whole);
    }
    /* A byte gives at most one symbol, and a merge takes one entry and queues at most two. */
    if (word.length >= INT32_MAX ||
        !kl_buffer_reserve(&scratch->symbols, word.length * sizeof *state.symbols) ||
        !kl_buffer_reserve(&scratch->queue, 2 * word.length * sizeof *state.queue))
        return false;
    state.symbols = (symbol *)scratch->symbols.data;
    state.queue = (uint64_t *)scratch->queue.data;
    add_characters(&state, word);
    merge_all(&state);
    for (int32_t i = 0; i < state.count; i = state.symbols[i].next)
        kl_buffer_append(tokens, &state.symbols[i].token, sizeof(int32_t));
    return !tokens->failed;
}
