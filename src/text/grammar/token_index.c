#include "text/grammar/token_index.h"

#include "text/grammar/dfa.h"
#include "text/tokenizer/parts.h"
#include "text/utf8.h"

typedef struct spelled_token {
    kl_span bytes; /* first, for kl_compare_spans */
    int32_t id;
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

static bool build_trie(kl_trie *trie, spelled_token *tokens, size_t count) {
    qsort(tokens, count, sizeof *tokens, kl_compare_spans);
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

/* `tokens` has room for all: the plain ones fill it from the front, and the others from the back.
 */
static bool fill_index(kl_token_index *index, const keel_tokenizer *tokenizer,
                       spelled_token *tokens) {
    const int32_t size = tokenizer->vocabulary.size;
    size_t plain_count = 0, first_other = (size_t)size;
    for (int32_t id = 0; id < size; id++) {
        const kl_span bytes = kl_decoder_token_bytes(&tokenizer->decoder, id);
        if (!bytes.length || kl_vocabulary_flags(&tokenizer->vocabulary, id) & KL_TOKEN_CONTROL)
            continue;
        const size_t characters = plain_length(bytes);
        tokens[characters ? plain_count++ : --first_other] = (spelled_token){bytes, id};
        if (characters) kl_allow_token(index->plain_masks + characters * index->words, id);
        kl_allow_token(index->text_mask, id);
        index->longest = KL_MAX(index->longest, bytes.length);
    }
    for (size_t i = 0; i < KL_LONGEST_PLAIN * index->words; i++)
        index->plain_masks[i + index->words] |= index->plain_masks[i];
    return build_trie(&index->plain, tokens, plain_count) &&
           build_trie(&index->others, tokens + first_other, (size_t)size - first_other);
}

static kl_token_index *create_index(const keel_tokenizer *tokenizer) {
    kl_token_index *index = calloc(1, sizeof *index);
    if (!index) return NULL;
    const size_t size = (size_t)KL_MAX(tokenizer->vocabulary.size, 1);
    index->words = KL_CEIL_DIV(size, 32);
    index->plain_masks = calloc((KL_LONGEST_PLAIN + 1) * index->words, sizeof(uint32_t));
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
    free(index->plain.nodes);
    free(index->others.nodes);
    free(index->plain_masks);
    free(index->text_mask);
    free(index);
}
