#include "text/tokenizer/added_tokens.h"

#include "base/error.h"
#include "base/sizes.h"
#include "text/tokenizer/unicode.h"
#include "text/utf8.h"

typedef struct kl_added_token {
    kl_span text;
    size_t own_length; /* of `text`, less what the normalizer has put in front */
    int32_t id;
    unsigned flags;
    const struct kl_added_token *prefix; /* the longest other token that this one starts with */
} kl_added_token;

static int compare_spans(kl_span a, kl_span b) {
    const int order = memcmp(a.data, b.data, KL_MIN(a.length, b.length));
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

static int compare_tokens(const void *first, const void *second) {
    const kl_added_token *a = first, *b = second;
    const int order = compare_spans(a->text, b->text);
    return order ? order : a->id - b->id;
}

/* The longest of `token` and its prefixes that `text` starts with, or NULL. */
static const kl_added_token *longest_prefix(const kl_added_token *token, kl_span text) {
    while (token && (token->text.length > text.length ||
                     memcmp(token->text.data, text.data, token->text.length) != 0))
        token = token->prefix;
    return token;
}

static void index_tokens(kl_added_tokens *added) {
    const char *text = added->texts.data;
    for (size_t i = 0; i < added->count; i++) {
        added->sorted[i].text.data = text;
        added->starts_token[(unsigned char)*text] = true;
        text += added->sorted[i].text.length;
    }
    qsort(added->sorted, added->count, sizeof *added->sorted, compare_tokens);
    for (size_t i = 1; i < added->count; i++)
        added->sorted[i].prefix = longest_prefix(&added->sorted[i - 1], added->sorted[i].text);
}

static bool belongs(unsigned flags, const kl_steps *normalizer) {
    return (flags & KL_TOKEN_ADDED) && !(flags & KL_TOKEN_NORMALIZED) == !normalizer;
}

keel_status kl_added_tokens_build(kl_added_tokens *added, const kl_vocabulary *vocabulary,
                                  const kl_steps *normalizer, keel_error *error) {
    size_t count = 0;
    for (int32_t id = 0; id < vocabulary->size; id++)
        count += belongs(vocabulary->tokens[id].flags, normalizer);
    added->sorted = calloc(count + 1, sizeof *added->sorted);
    if (!added->sorted) return KL_FAIL_MEMORY(error);
    const kl_steps none = {0};
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const unsigned flags = vocabulary->tokens[id].flags;
        if (!belongs(flags, normalizer)) continue;
        const kl_span spelling = kl_vocabulary_spelling(vocabulary, id);
        const size_t before = added->texts.length;
        KL_TRY(kl_steps_apply(normalizer ? normalizer : &none, spelling, &added->texts, error));
        const size_t length = added->texts.length - before;
        if (length == 0) continue;
        added->sorted[added->count++] =
            (kl_added_token){.text.length = length,
                             .own_length = KL_MIN(length, spelling.length),
                             .id = id,
                             .flags = flags};
    }
    index_tokens(added);
    return KEEL_OK;
}

void kl_added_tokens_free(kl_added_tokens *added) {
    free(added->sorted);
    free(added->texts.data);
}

/* Any token that `text` starts with is a prefix of the last token that sorts no later than it. */
static const kl_added_token *longest_at(const kl_added_tokens *added, kl_span text) {
    if (!added->starts_token[(unsigned char)*text.data]) return NULL;
    size_t low = 0, high = added->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (compare_spans(added->sorted[middle].text, text) <= 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low ? longest_prefix(&added->sorted[low - 1], text) : NULL;
}

/* Where the last literal byte from `start` to `end` ends; 0 if there is none. */
static size_t literal_end(kl_piece piece, size_t start, size_t end) {
    for (; end > start; end--)
        if (kl_piece_is_literal(piece, end - 1)) return end;
    return 0;
}

static bool touches_word(kl_piece piece, size_t start, size_t end) {
    return (start > 0 && kl_is_word_character(kl_utf8_previous(piece.text, &start))) ||
           (end < piece.length && kl_is_word_character(kl_utf8_next(piece.text, &end)));
}

static size_t skip_space_backward(kl_piece piece, size_t offset, size_t limit) {
    for (size_t next = offset; next > limit; offset = next)
        if (!kl_is_white_space(kl_utf8_previous(piece.text, &next))) break;
    return offset;
}

static size_t skip_space_forward(kl_piece piece, size_t offset) {
    for (size_t next = offset; next < piece.length; offset = next)
        if (!kl_is_white_space(kl_utf8_next(piece.text, &next))) break;
    return offset;
}

bool kl_added_tokens_next(const kl_added_tokens *added, kl_piece piece, kl_added_match *match) {
    for (size_t start = match->resume; start < piece.length; start = match->resume) {
        const kl_added_token *token =
            longest_at(added, (kl_span){piece.text + start, piece.length - start});
        const size_t end = start + (token ? token->text.length : 1);
        match->resume = end;
        if (!token) continue;
        const size_t imitation_end =
            token->flags & KL_TOKEN_CONTROL ? literal_end(piece, end - token->own_length, end) : 0;
        if (imitation_end) {
            /* A real control token may start in the rest of the match. */
            match->resume = imitation_end;
            continue;
        }
        if ((token->flags & KL_TOKEN_SINGLE_WORD) && touches_word(piece, start, end)) continue;
        const size_t last_end = match->end;
        match->token = token->id;
        match->start =
            token->flags & KL_TOKEN_LSTRIP ? skip_space_backward(piece, start, last_end) : start;
        match->end =
            token->flags & KL_TOKEN_RSTRIP ? skip_space_forward(piece, KL_MAX(end, last_end)) : end;
        return true;
    }
    return false;
}
