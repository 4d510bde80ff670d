/* The regular expressions that split text into words. Files write them for Oniguruma; PCRE2 runs
 * them. */
#ifndef KEEL_TEXT_TOKENIZER_PATTERN_H
#define KEEL_TEXT_TOKENIZER_PATTERN_H

#include "text/tokenizer/vocabulary.h"

typedef struct pcre2_real_code_8 kl_pattern;

/* Refuses syntax that the two engines read differently. Unless `is_regex`, `source` is plain. */
keel_status kl_pattern_compile(kl_span source, bool is_regex, kl_pattern **pattern,
                               keel_error *error);
void kl_pattern_free(kl_pattern *pattern);

/* Walks over the matches in one text after another. Zero-initialize it. */
typedef struct kl_search {
    struct pcre2_real_match_data_8 *match;
    struct pcre2_real_match_context_8 *limits;
    const kl_pattern *pattern;
    kl_span text;
    kl_buffer older_text; /* `text`, if it has characters that need stand-ins */
    bool found;
    size_t start, end; /* of the match, or both at the end of the text if none was found */
} kl_search;

void kl_search_free(kl_search *search);

/* `text` is valid UTF-8. */
keel_status kl_search_begin(kl_search *search, const kl_pattern *pattern, kl_span text,
                            keel_error *error);
keel_status kl_search_next(kl_search *search, keel_error *error);

#endif
