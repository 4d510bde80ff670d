/* SentencePiece vocabularies in GGUF. The file has a score for each token and no merges: any two
 * tokens that spell a third may merge, and the best score goes first. */
#include <math.h>

#include "base/error.h"
#include "text/tokenizer/gguf_reader.h"
#include "text/utf8.h"

#define SCORES "tokenizer.ggml.scores"
#define SPACE_MARK "\xE2\x96\x81"

enum { MAX_TOKEN_BYTES = 1024 }; /* finding a token's merges takes the square of its length */

typedef struct scored_merge {
    double score;
    int32_t result;
    int32_t left_bytes, left_characters, right_characters;
} scored_merge;

/* transformers' order when it makes a tokenizer.json of such a vocabulary. */
static int compare_merges(const void *first, const void *second) {
    const scored_merge *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    if (a->left_characters != b->left_characters) return b->left_characters - a->left_characters;
    if (a->right_characters != b->right_characters)
        return b->right_characters - a->right_characters;
    return a->result - b->result;
}

static int32_t count_characters(kl_span text) {
    int32_t count = 0;
    for (size_t offset = 0; offset < text.length; count++) kl_utf8_next(text.data, &offset);
    return count;
}

static bool is_token(const kl_vocabulary *vocabulary, const char *text, size_t length) {
    return kl_vocabulary_find(vocabulary, (kl_span){text, length}, KL_TOKEN_IN_MODEL) >= 0;
}

static void list_merges_into(const kl_vocabulary *vocabulary, int32_t id, double score,
                             kl_buffer *merges) {
    const kl_span text = kl_vocabulary_spelling(vocabulary, id);
    const int32_t characters = count_characters(text);
    size_t cut = 0;
    for (int32_t left = 1; left < characters; left++) {
        kl_utf8_next(text.data, &cut);
        if (!is_token(vocabulary, text.data, cut) ||
            !is_token(vocabulary, text.data + cut, text.length - cut))
            continue;
        const scored_merge merge = {score, id, (int32_t)cut, left, characters - left};
        kl_buffer_append(merges, &merge, sizeof merge);
    }
}

/* A converter that had only tokenizer.json gives all pieces one score. Their ids then tell the
 * order, since SentencePiece numbers pieces as it learns them. */
static bool scores_differ(const kl_vocabulary *vocabulary, kl_gguf_array scores) {
    double last = NAN;
    for (int32_t id = 0; id < vocabulary->size && scores.count; id++) {
        const double score = kl_gguf_next_number(&scores);
        if (kl_vocabulary_flags(vocabulary, id) != KL_TOKEN_IN_MODEL) continue;
        if (!isnan(last) && score != last) return true;
        last = score;
    }
    return false;
}

static keel_status list_merges(const kl_vocabulary *vocabulary, const kl_gguf *gguf,
                               kl_buffer *merges, keel_error *error) {
    kl_gguf_array scores;
    KL_TRY(kl_gguf_find_array(gguf, SCORES, KL_GGUF_NUMBERS, &scores, error));
    if (scores.count && scores.count < (size_t)vocabulary->size) {
        return KL_FAIL(error, KEEL_BAD_FILE, SCORES " has %zu items for %d tokens", scores.count,
                       vocabulary->size);
    }
    const bool is_scored = scores_differ(vocabulary, scores);
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const double score = is_scored ? kl_gguf_next_number(&scores) : -id;
        if (kl_vocabulary_flags(vocabulary, id) != KL_TOKEN_IN_MODEL) continue;
        if (isnan(score)) return KL_FAIL(error, KEEL_BAD_FILE, "token %d has the score NaN", id);
        if (kl_vocabulary_spelling(vocabulary, id).length > MAX_TOKEN_BYTES) {
            return KL_FAIL(error, KEEL_UNSUPPORTED, "token %d is longer than %d bytes", id,
                           MAX_TOKEN_BYTES);
        }
        list_merges_into(vocabulary, id, score, merges);
    }
    return merges->failed ? KL_FAIL_MEMORY(error) : KEEL_OK;
}

static keel_status add_merges(kl_bpe *bpe, const kl_gguf *gguf, keel_error *error) {
    kl_buffer list = {0};
    keel_status status = list_merges(bpe->vocabulary, gguf, &list, error);
    scored_merge *merges = (scored_merge *)list.data;
    const size_t count = list.length / sizeof *merges;
    if (count) qsort(merges, count, sizeof *merges, compare_merges);
    for (size_t i = 0; i < count && status == KEEL_OK; i++) {
        const kl_span pair = kl_vocabulary_spelling(bpe->vocabulary, merges[i].result);
        status = kl_bpe_add_merge(bpe, pair, (size_t)merges[i].left_bytes, error);
    }
    free(list.data);
    return status;
}

/* The components that transformers gives Llama 2 and Mistral. NULL if memory runs out. */
static json_t *describe(bool adds_space) {
    return json_pack("{s{ss ss ss sb} s{ss s[{ss s{ss} ss} {ss} {ss} {ss ss si}]}}",
                     "pre_tokenizer", "type", "Metaspace", "replacement", SPACE_MARK,
                     "prepend_scheme", adds_space ? "first" : "never", "split", false,   //
                     "decoder", "type", "Sequence", "decoders",                          //
                     "type", "Replace", "pattern", "String", SPACE_MARK, "content", " ", //
                     "type", "ByteFallback", "type", "Fuse",                             //
                     "type", "Strip", "content", " ", "start", adds_space);
}

keel_status kl_read_gguf_sentencepiece(keel_tokenizer *tokenizer, const kl_gguf *gguf,
                                       kl_gguf_habits *habits, keel_error *error) {
    *habits = (kl_gguf_habits){.adds_bos = true, .has_usual_ids = true};
    tokenizer->bpe.byte_fallback = tokenizer->bpe.fuse_unknown = true;
    bool adds_space = true;
    KL_TRY(kl_read_flag(gguf->metadata, "tokenizer.ggml.add_space_prefix", &adds_space, error));
    KL_TRY(add_merges(&tokenizer->bpe, gguf, error));
    json_t *components = describe(adds_space);
    if (!components) return KL_FAIL_MEMORY(error);
    const keel_status status = kl_read_components(tokenizer, components, error);
    json_decref(components);
    return status;
}
