/* Python's changes of case, which unlike utf8proc's may turn one character into several. */
#include <string.h>
#include <utf8proc.h>

#include "base/sizes.h"
#include "text/jinja/string_ops.h"

enum {
    DOTTED_CAPITAL_I = 0x130,
    COMBINING_DOT = 0x307,
    CAPITAL_SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2
};

static bool has_case(int32_t character) {
    const utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LL ||
           category == UTF8PROC_CATEGORY_LT;
}

/* A letter with no capital of its own, such as the sharp s, becomes the letters it folds to. */
static void append_raised(kl_run *run, kl_string *result, int32_t character, bool title,
                          kl_origin origin) {
    utf8proc_int32_t letters[4];
    utf8proc_ssize_t count =
        utf8proc_decompose_char(character, letters, KL_COUNT(letters), UTF8PROC_CASEFOLD, NULL);
    if (count < 2 || utf8proc_category(character) == UTF8PROC_CATEGORY_LU) {
        letters[0] = character;
        count = 1;
    }
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        if (!title) letters[i] = utf8proc_toupper(letters[i]);
        if (title && i == 0) letters[i] = utf8proc_totitle(letters[i]);
        kl_string_append_character(run, result, letters[i], origin);
    }
}

static void append_lowered(kl_run *run, kl_string *result, int32_t character, bool ends_word,
                           kl_origin origin) {
    const bool final_sigma = character == CAPITAL_SIGMA && ends_word;
    kl_string_append_character(run, result, final_sigma ? FINAL_SIGMA : utf8proc_tolower(character),
                               origin);
    if (character == DOTTED_CAPITAL_I) {
        kl_string_append_character(run, result, COMBINING_DOT, origin);
    }
}

/* `previous` is -1 at the start. */
static bool raises(kl_casing casing, int32_t previous) {
    if (casing == KL_LOWER_CASE) return false;
    if (casing == KL_UPPER_CASE || previous < 0) return true;
    if (casing == KL_TITLE_CASE) return !has_case(previous);
    return casing == KL_JINJA_TITLE_CASE &&
           (kl_character_is_space(previous) ||
            (previous > 0 && previous < 0x80 && strchr("-({[<", previous)));
}

kl_string kl_string_change_case(kl_run *run, kl_string string, kl_casing casing) {
    const bool title = casing == KL_CAPITALIZED || casing == KL_TITLE_CASE;
    kl_run_spend(run, string.length);
    kl_string result = {0};
    int32_t previous = -1;
    for (size_t offset = 0; offset < string.length;) {
        const kl_origin origin = kl_string_origin(string, offset);
        const int32_t character = kl_string_next(string, &offset);
        if (raises(casing, previous)) {
            append_raised(run, &result, character, title, origin);
        } else {
            size_t ahead = offset;
            const bool ends_word =
                has_case(previous) &&
                (ahead == string.length || !has_case(kl_string_next(string, &ahead)));
            append_lowered(run, &result, character, ends_word, origin);
        }
        previous = character;
    }
    return result;
}
