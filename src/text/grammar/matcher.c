#include "base/options.h"
#include "text/grammar/compiled.h"
#include "text/grammar/reading.h"

enum { CACHED_MASKS = 8 };

/* The sets that outlive the making of room. */
enum {
    FIRST,
    CURRENT,
    MASKED,     /* the one whose mask is being made */
    PARTICULAR, /* those of its stacks that may allow more plain tokens than the ready mask has */
    PATH        /* a walk through a trie keeps one for each depth */
};

typedef struct cached_mask {
    kl_set set;
    bool allows_all;
    uint64_t last_use;
} cached_mask;

struct keel_matcher {
    keel_grammar *grammar;
    kl_stacks *stacks;
    kl_set *sets; /* [PATH + the longest token + 1] */
    int32_t vocabulary;
    int32_t *end_tokens;
    size_t end_token_count;
    size_t words;    /* in a mask, for the larger of the vocabulary and the tokenizer */
    uint32_t *masks; /* [CACHED_MASKS][words] */
    cached_mask cache[CACHED_MASKS];
    uint64_t mask_count;
};

static keel_status fail_exhausted(keel_error *error) {
    return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "grammar",
                         "the reply nests too deeply, or the grammar leaves too many alternatives "
                         "open at once");
}

/* Keeps the first `count` of the matcher's sets. */
static void make_room(keel_matcher *matcher, size_t count) {
    kl_stacks_keep_only(matcher->stacks, matcher->sets, count);
    memset(matcher->cache, 0, sizeof matcher->cache);
}

static void begin_work(keel_matcher *matcher) {
    if (kl_stacks_are_crowded(matcher->stacks)) make_room(matcher, MASKED);
    matcher->stacks->steps_left = KL_STEPS_PER_TOKEN;
}

/* ---- Tokens ---- */

static kl_read_token describe_token(const keel_matcher *matcher, int32_t id) {
    const keel_grammar *grammar = matcher->grammar;
    kl_read_token token = {.id = id};
    if (kl_is_text_token(grammar->index, id))
        token.text.data = keel_tokenizer_token_bytes(grammar->tokenizer, id, &token.text.length);
    for (size_t i = 0; i < matcher->end_token_count; i++)
        token.ends |= matcher->end_tokens[i] == id;
    return token;
}

static kl_set set_after(keel_matcher *matcher, kl_set set, int32_t id) {
    const kl_read_token token = describe_token(matcher, id);
    if (token.ends && kl_set_is_complete(matcher->stacks, set)) return KL_TEXT_OVER;
    return kl_read_whole_token(matcher->stacks, set, token);
}

keel_status keel_matcher_accept(keel_matcher *matcher, int32_t token, keel_error *error) {
    begin_work(matcher);
    const bool exists = token >= 0 && token < matcher->vocabulary;
    const kl_set next = exists ? set_after(matcher, matcher->sets[CURRENT], token) : KL_NO_STACKS;
    if (matcher->stacks->exhausted) return fail_exhausted(error);
    if (!next) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "token",
                             "the grammar does not allow token %d here", token);
    }
    matcher->sets[CURRENT] = next;
    return KEEL_OK;
}

bool keel_matcher_is_complete(const keel_matcher *matcher) {
    return kl_set_is_complete(matcher->stacks, matcher->sets[CURRENT]);
}

bool keel_matcher_is_finished(const keel_matcher *matcher) {
    return matcher->sets[CURRENT] == KL_TEXT_OVER;
}

void keel_matcher_reset(keel_matcher *matcher) {
    matcher->sets[CURRENT] = matcher->sets[FIRST];
}

/* ---- Masks ---- */

/* Allows the tokens of the trie that `from` can read. */
static void walk(keel_matcher *matcher, const kl_trie *trie, kl_set from, uint32_t *mask) {
    kl_stacks *stacks = matcher->stacks;
    kl_set *path = matcher->sets + PATH;
    if (!from || stacks->exhausted) return;
    path[0] = from;
    for (const kl_trie_node *node = trie->nodes, *end = node + trie->count; node < end;) {
        kl_set next = kl_read_byte(stacks, path[node->depth], node->byte);
        if (!next && stacks->exhausted) {
            make_room(matcher, PATH + (size_t)node->depth + 1);
            stacks->steps_left -= KL_MAX_SETS;
            next = kl_read_byte(stacks, path[node->depth], node->byte);
            if (stacks->exhausted) return;
        }
        if (!next) {
            node = trie->nodes + node->end;
            continue;
        }
        if (node->token >= 0) kl_allow_token(mask, node->token);
        path[node->depth + 1] = next;
        node++;
    }
}

/* Starts the mask with the plain tokens that need no walk, and finds the PARTICULAR stacks. */
static void allow_plain_tokens(keel_matcher *matcher, uint32_t *mask) {
    const kl_token_index *index = matcher->grammar->index;
    kl_stacks *stacks = matcher->stacks;
    uint32_t room = 0;
    KL_FOR_EACH_FRAME (frame, stacks, matcher->sets[MASKED]) {
        const uint32_t own = kl_plain_room(frame);
        room = KL_MIN(KL_MAX(room, own), KL_LONGEST_PLAIN);
        if (!own) kl_stacks_add(stacks, *frame);
    }
    const kl_set particular = kl_stacks_close(stacks);
    matcher->sets[PARTICULAR] = room < KL_LONGEST_PLAIN ? particular : KL_NO_STACKS;
    memcpy(mask, index->plain_masks + room * index->words, index->words * sizeof *mask);
    memset(mask + index->words, 0, (matcher->words - index->words) * sizeof *mask);
}

/* Adds a ready mask if the letters all act alike, at every depth. False if they do not. */
static bool allow_words(keel_matcher *matcher, const kl_word_group *group, uint32_t *mask) {
    const size_t words = matcher->grammar->index->words;
    size_t room = 0;
    for (kl_set set = matcher->sets[PARTICULAR]; set && room < KL_LONGEST_PLAIN;) {
        const kl_set next = kl_read_byte(matcher->stacks, set, (uint8_t)group->letters[0]);
        for (const char *letter = group->letters; *letter; letter++) {
            if (kl_read_byte(matcher->stacks, set, (uint8_t)*letter) != next) return false;
        }
        room += next != KL_NO_STACKS;
        set = next;
    }
    for (size_t i = 0; room && i < words; i++) mask[i] |= group->masks[room * words + i];
    return true;
}

static void decide_token(keel_matcher *matcher, uint32_t *mask, int32_t token) {
    if (token < 0 || token >= matcher->vocabulary) return;
    mask[token / 32] &= ~(1U << token % 32);
    if (set_after(matcher, matcher->sets[MASKED], token)) kl_allow_token(mask, token);
}

/* Free text takes every token that is not text, but for those that the grammar or the matcher
 * names. They are tried one by one. */
static void allow_special_tokens(keel_matcher *matcher, uint32_t *mask) {
    const kl_token_index *index = matcher->grammar->index;
    bool is_free = false;
    KL_FOR_EACH_FRAME (frame, matcher->stacks, matcher->sets[MASKED])
        is_free |= frame->node && frame->node->kind == KL_NODE_FREE_TEXT;
    for (size_t i = 0; is_free && i < matcher->words; i++)
        mask[i] |= i < index->words ? ~index->text_mask[i] : UINT32_MAX;
    KL_FOR_EACH_FRAME (frame, matcher->stacks, matcher->sets[MASKED]) {
        const kl_node *node = frame->node;
        if (node && node->kind == KL_NODE_TOKEN) kl_allow_token(mask, node->token);
        if (!node || node->kind != KL_NODE_FREE_TEXT) continue;
        for (size_t i = 0; i < node->free_text.marker_count; i++)
            decide_token(matcher, mask, node->free_text.markers[i].token);
    }
    for (size_t i = 0; i < matcher->end_token_count; i++)
        decide_token(matcher, mask, matcher->end_tokens[i]);
}

/* The walks come last, since only they can make room when they run out of it. */
static void allow_tokens(keel_matcher *matcher, uint32_t *mask) {
    const kl_token_index *index = matcher->grammar->index;
    bool done[KL_WORD_GROUPS];
    allow_plain_tokens(matcher, mask);
    allow_special_tokens(matcher, mask);
    for (size_t i = 0; i < KL_WORD_GROUPS; i++)
        done[i] = allow_words(matcher, &index->groups[i], mask);
    for (size_t i = 0; i < KL_WORD_GROUPS; i++) {
        if (!done[i]) walk(matcher, &index->groups[i].trie, matcher->sets[PARTICULAR], mask);
    }
    walk(matcher, &index->other_plain, matcher->sets[PARTICULAR], mask);
    walk(matcher, &index->not_plain, matcher->sets[MASKED], mask);
}

static keel_status make_mask(keel_matcher *matcher, cached_mask *entry, uint32_t *mask,
                             keel_error *error) {
    entry->set = KL_NO_STACKS;
    allow_tokens(matcher, mask);
    if (matcher->stacks->exhausted) return fail_exhausted(error);

    const int32_t last = (matcher->vocabulary - 1) / 32;
    const uint32_t beyond = UINT32_MAX << (matcher->vocabulary - 1) % 32 << 1;
    mask[last] &= ~beyond;
    uint32_t any = mask[last], all = mask[last] | beyond;
    for (int32_t i = 0; i < last; i++) {
        any |= mask[i];
        all &= mask[i];
    }
    if (!any && !keel_matcher_is_finished(matcher)) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "grammar",
                             "the vocabulary has no token for what the grammar needs next");
    }
    *entry = (cached_mask){.set = matcher->sets[MASKED], .allows_all = all == UINT32_MAX};
    return KEEL_OK;
}

/* The entry of `set`, or else the one that has gone unused the longest. */
static size_t find_entry(const keel_matcher *matcher, kl_set set) {
    size_t oldest = 0;
    for (size_t i = 0; i < CACHED_MASKS; i++) {
        if (matcher->cache[i].set == set) return i;
        if (matcher->cache[i].last_use < matcher->cache[oldest].last_use) oldest = i;
    }
    return oldest;
}

keel_status keel_matcher_get_mask(keel_matcher *matcher, const uint32_t **mask, keel_error *error) {
    *mask = NULL;
    begin_work(matcher);
    const kl_set set = matcher->sets[MASKED] =
        kl_usual_set(matcher->stacks, matcher->sets[CURRENT], matcher->grammar->index->longest);
    if (!set) return fail_exhausted(error);
    const size_t slot = find_entry(matcher, set);
    cached_mask *entry = &matcher->cache[slot];
    uint32_t *words = matcher->masks + slot * matcher->words;
    if (entry->set != set) KL_TRY(make_mask(matcher, entry, words, error));
    entry->last_use = ++matcher->mask_count;
    if (!entry->allows_all) *mask = words;
    return KEEL_OK;
}

/* ---- Creating ---- */

static keel_status check_options(keel_matcher_options *options, const keel_grammar *grammar,
                                 keel_error *error) {
    if (!options->vocabulary_size)
        options->vocabulary_size = keel_tokenizer_size(grammar->tokenizer);
    if (options->vocabulary_size < 1) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "vocabulary_size",
                             "vocabulary_size must be positive, not %d", options->vocabulary_size);
    }
    for (size_t i = 0; i < options->end_token_count; i++) {
        if (!options->end_tokens || options->end_tokens[i] < 0) {
            return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "end_tokens",
                                 "end_tokens[%zu] is missing or negative", i);
        }
    }
    return KEEL_OK;
}

static keel_status prepare(keel_matcher *matcher, const keel_matcher_options *options,
                           keel_error *error) {
    const kl_token_index *index = matcher->grammar->index;
    matcher->vocabulary = options->vocabulary_size;
    matcher->words = KL_MAX(KL_CEIL_DIV((size_t)matcher->vocabulary, 32), index->words);
    matcher->masks = malloc(CACHED_MASKS * matcher->words * sizeof *matcher->masks);
    matcher->sets = calloc(PATH + index->longest + 1, sizeof *matcher->sets);
    matcher->end_tokens = calloc(options->end_token_count + 1, sizeof *matcher->end_tokens);
    matcher->stacks = kl_stacks_create();
    if (!matcher->masks || !matcher->sets || !matcher->end_tokens || !matcher->stacks)
        return KL_FAIL_MEMORY(error);
    matcher->end_token_count = options->end_token_count;
    for (size_t i = 0; i < options->end_token_count; i++)
        matcher->end_tokens[i] = options->end_tokens[i];
    begin_work(matcher);
    matcher->sets[FIRST] = kl_start_reading(matcher->stacks, matcher->grammar->root);
    keel_matcher_reset(matcher);
    return matcher->stacks->exhausted ? fail_exhausted(error) : KEEL_OK;
}

keel_status keel_matcher_create(const keel_grammar *grammar, const keel_matcher_options *options,
                                keel_matcher **matcher, keel_error *error) {
    *matcher = NULL;
    keel_matcher_options settled = {.size = sizeof settled};
    if (options) KL_TRY(kl_copy_options(&settled, sizeof settled, options, error));
    KL_TRY(check_options(&settled, grammar, error));
    keel_matcher *created = calloc(1, sizeof *created);
    if (!created) return KL_FAIL_MEMORY(error);
    created->grammar = kl_grammar_retain(grammar);
    const keel_status status = prepare(created, &settled, error);
    if (status == KEEL_OK) {
        *matcher = created;
    } else {
        keel_matcher_destroy(created);
    }
    return status;
}

void keel_matcher_destroy(keel_matcher *matcher) {
    if (!matcher) return;
    kl_stacks_destroy(matcher->stacks);
    free(matcher->sets);
    free(matcher->end_tokens);
    free(matcher->masks);
    keel_grammar_release(matcher->grammar);
    free(matcher);
}
