#include "text/grammar/token_index.h"

#include "text/grammar/dfa.h"
#include "text/tokenizer/parts.h"
#include "text/utf8.h"

#define LOWER "abcdefghijklmnopqrstuvwxyz"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

static const char *const LETTERS[KL_WORD_GROUPS] = {LOWER, LOWER UPPER, LOWER " ", LOWER UPPER " "};

enum { OTHER_PLAIN = KL_WORD_GROUPS, NOT_PLAIN, TRIES };

typedef struct spelled_token {
    kl_span bytes;
    int32_t id, trie;
} spelled_token;

int32_t kl_next_plain(int32_t character) {
    if (character >= KL_FIRST_SURROGATE && character <= KL_LAST_SURROGATE)
        return KL_LAST_SURROGATE + 1;
    while (!kl_is_plain(character)) character++;
    return character;
}

/* The characters of a plain token, or 0 for any other. */
static size_t plain_length(kl_span bytes) {
    if (kl_utf8_valid_length(bytes.data, bytes.length) < bytes.length) return 0;
    size_t count = 0;
    for (size_t offset = 0; offset < bytes.length; count++) {
        if (!kl_is_plain(kl_utf8_next(bytes.data, &offset))) return 0;
    }
    return count <= KL_LONGEST_PLAIN ? count : 0;
}

/* The bytes of a sorted token that need no nodes of their own. The last one always does. */
static size_t shared_bytes(const spelled_token *tokens, size_t index) {
    if (!index) return 0;
    const kl_span before = tokens[index - 1].bytes, own = tokens[index].bytes;
    const size_t most = KL_MIN(before.length, own.length - 1);
    size_t shared = 0;
    while (shared < most && before.data[shared] == own.data[shared]) shared++;
    return shared;
}

static bool build_trie(kl_trie *trie, const spelled_token *tokens, size_t count) {
    size_t node_count = 0;
    for (size_t i = 0; i < count; i++)
        node_count += tokens[i].bytes.length - shared_bytes(tokens, i);
    kl_trie_node *nodes = trie->nodes = calloc(node_count + 1, sizeof *nodes);
    if (!nodes) return false;
    for (size_t i = 0; i < count; i++) {
        const kl_span bytes = tokens[i].bytes;
        for (size_t depth = shared_bytes(tokens, i); depth < bytes.length; depth++) {
            nodes[trie->count++] = (kl_trie_node){(uint8_t)bytes.data[depth], depth & 0xFFFFFF, 0,
                                                  depth + 1 == bytes.length ? tokens[i].id : -1};
        }
    }
    for (uint32_t i = trie->count; i-- > 0;) {
        uint32_t end = i + 1;
        while (nodes[end].depth > nodes[i].depth) end = nodes[end].end;
        nodes[i].end = end;
    }
    return true;
}

/* Of a plain token. */
static int32_t group_of(kl_span bytes) {
    char text[KL_LONGEST_PLAIN * KL_UTF8_LONGEST + 1] = {0};
    memcpy(text, bytes.data, bytes.length);
    int32_t group = 0;
    while (group < KL_WORD_GROUPS && strspn(text, LETTERS[group]) < bytes.length) group++;
    return group;
}

/* Notes the token in the masks, at its own length, and gives its trie. */
static int32_t place_token(kl_token_index *index, kl_span bytes, int32_t id) {
    kl_allow_token(index->text_mask, id);
    index->longest = KL_MAX(index->longest, bytes.length);
    const size_t row = plain_length(bytes) * index->words;
    if (!row) return NOT_PLAIN;
    const int32_t group = group_of(bytes);
    kl_allow_token(index->plain_masks + row, id);
    if (group < KL_WORD_GROUPS) kl_allow_token(index->groups[group].masks + row, id);
    return group;
}

static void add_shorter_tokens(uint32_t *masks, size_t words) {
    for (size_t i = 0; i < KL_LONGEST_PLAIN * words; i++) masks[i + words] |= masks[i];
}

static kl_trie *trie_at(kl_token_index *index, int32_t trie) {
    if (trie < KL_WORD_GROUPS) return &index->groups[trie].trie;
    return trie == OTHER_PLAIN ? &index->other_plain : &index->not_plain;
}

static int by_trie_and_bytes(const void *first, const void *second) {
    const spelled_token *a = first, *b = second;
    return a->trie != b->trie ? a->trie - b->trie : kl_compare_spans(&a->bytes, &b->bytes);
}

/* `tokens` has room for all of them. */
static bool fill_index(kl_token_index *index, const keel_tokenizer *tokenizer,
                       spelled_token *tokens) {
    const size_t table = (KL_LONGEST_PLAIN + 1) * index->words;
    for (size_t i = 0; i < KL_WORD_GROUPS; i++)
        index->groups[i] =
            (kl_word_group){LETTERS[i], .masks = index->plain_masks + (i + 1) * table};
    size_t count = 0;
    for (int32_t id = 0; id < tokenizer->vocabulary.size; id++) {
        const kl_span bytes = kl_decoder_token_bytes(&tokenizer->decoder, id);
        if (bytes.length && !(kl_vocabulary_flags(&tokenizer->vocabulary, id) & KL_TOKEN_CONTROL))
            tokens[count++] = (spelled_token){bytes, id, place_token(index, bytes, id)};
    }
    for (size_t i = 0; i <= KL_WORD_GROUPS; i++)
        add_shorter_tokens(index->plain_masks + i * table, index->words);
    qsort(tokens, count, sizeof *tokens, by_trie_and_bytes);
    size_t end = 0;
    for (int32_t trie = 0; trie < TRIES; trie++) {
        const size_t first = end;
        while (end < count && tokens[end].trie == trie) end++;
        if (!build_trie(trie_at(index, trie), tokens + first, end - first)) return false;
    }
    return true;
}

static kl_token_index *create_index(const keel_tokenizer *tokenizer) {
    enum { MASKS = (1 + KL_WORD_GROUPS) * (KL_LONGEST_PLAIN + 1) }; /* the groups' come after */
    kl_token_index *index = calloc(1, sizeof *index);
    if (!index) return NULL;
    const size_t size = (size_t)KL_MAX(tokenizer->vocabulary.size, 1);
    index->words = KL_CEIL_DIV(size, 32);
    index->plain_masks = calloc(MASKS * index->words, sizeof(uint32_t));
    index->text_mask = calloc(index->words, sizeof(uint32_t));
    spelled_token *tokens = calloc(size, sizeof *tokens);
    const bool filled =
        tokens && index->plain_masks && index->text_mask && fill_index(index, tokenizer, tokens);
    free(tokens);
    if (filled) return index;
    kl_token_index_free(index);
    return NULL;
}

const kl_token_index *kl_token_index_of(const keel_tokenizer *tokenizer) {
    keel_tokenizer *owner = (keel_tokenizer *)tokenizer;
    pthread_mutex_lock(&owner->index_lock);
    if (!owner->index) owner->index = create_index(tokenizer);
    const kl_token_index *index = owner->index;
    pthread_mutex_unlock(&owner->index_lock);
    return index;
}

void kl_token_index_free(kl_token_index *index) {
    if (!index) return;
    for (int32_t trie = 0; trie < TRIES; trie++) free(trie_at(index, trie)->nodes);
    free(index->plain_masks);
    free(index->text_mask);
    free(index);
}
