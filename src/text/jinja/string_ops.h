/* Python's algorithms on strings. Each byte of a result keeps the origin of its source. */
#ifndef KEEL_TEXT_JINJA_STRING_OPS_H
#define KEEL_TEXT_JINJA_STRING_OPS_H

#include "text/jinja/value.h"

bool kl_character_is_space(int32_t character);

typedef enum kl_sides { KL_LEFT = 1, KL_RIGHT = 2, KL_BOTH_SIDES = KL_LEFT | KL_RIGHT } kl_sides;

/* Strips the characters in `set`, or white space if it is NULL. */
kl_string kl_string_strip(kl_run *run, kl_string string, const kl_string *set, kl_sides sides);

/* Splits at `separator`, or at runs of white space if it is NULL. A negative `limit` is none. */
kl_list kl_string_split(kl_run *run, kl_string string, const kl_string *separator, int64_t limit);
kl_list kl_string_split_from_right(kl_run *run, kl_string string, const kl_string *separator,
                                   int64_t limit);
kl_list kl_string_split_lines(kl_run *run, kl_string string, bool keep_ends);

kl_string kl_string_join(kl_run *run, kl_list strings, kl_string separator);
kl_string kl_string_replace(kl_run *run, kl_string string, kl_string old, kl_string replacement,
                            int64_t limit);
kl_string kl_string_repeat(kl_run *run, kl_string string, int64_t times);
kl_string kl_string_reverse(kl_run *run, kl_string string);
kl_string kl_string_escape_html(kl_run *run, kl_string string);

typedef enum kl_casing {
    KL_LOWER_CASE,
    KL_UPPER_CASE,
    KL_CAPITALIZED,
    KL_TITLE_CASE,      /* str.title: a word starts after anything that has no case */
    KL_JINJA_TITLE_CASE /* the filter: a word starts after a space, hyphen or opening bracket */
} kl_casing;

kl_string kl_string_change_case(kl_run *run, kl_string string, kl_casing casing);

#endif
