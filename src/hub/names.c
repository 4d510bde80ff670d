#include "hub/names.h"

#include "hub/failure.h"

#include <ctype.h>
#include <stdio.h>

bool hub_is_hash(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool hub_parse_commit(const char *text, hub_commit *commit) {
    if (!hub_is_hash(text, HUB_SHA1_DIGITS)) return false;
    memcpy(commit->id, text, sizeof commit->id);
    return true;
}

bool hub_is_safe_path(const char *path) {
    if (strlen(path) > HUB_NAME_MAX) return false;
    for (const char *at = path; *at; at++) {
        if (iscntrl((unsigned char)*at) || *at == '\\') return false;
    }
    for (const char *part = path;; part++) {
        const size_t length = strcspn(part, "/");
        if (strspn(part, ".") == length) return false; /* empty, or only dots */
        part += length;
        if (!*part) return true;
    }
}

bool hub_ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

static bool is_word_character(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

/* Takes an owner's or a model's name off the front of `*text`, by the Hub's rules. "--" is not
 * allowed because it separates the two in the cache's folder names. */
static bool take_part(const char **text, char part[HUB_PART_MAX + 1]) {
    const char *start = *text, *end = start;
    while (is_word_character(*end) || *end == '-' || *end == '.') end++;
    if (!is_word_character(*start) || !is_word_character(end[-1])) return false;
    if (end - start > HUB_PART_MAX) return false;
    snprintf(part, HUB_PART_MAX + 1, "%.*s", (int)(end - start), start);
    *text = end;
    return !strstr(part, "--") && !strstr(part, "..");
}

/* Copies what lies between `mark` and any of `ends`, if `text` has the mark. False if that is bad.
 */
static bool take_suffix(const char *text, char mark, const char *ends,
                        char suffix[HUB_NAME_MAX + 1]) {
    const char *start = strchr(text, mark);
    if (!start) return true;
    const size_t length = strcspn(++start, ends);
    if (length > HUB_NAME_MAX || strchr(start + length, mark)) return false;
    snprintf(suffix, HUB_NAME_MAX + 1, "%.*s", (int)length, start);
    return hub_is_safe_path(suffix);
}

keel_status hub_parse_name(const char *text, hub_name *name, keel_error *error) {
    const char *rest = text;
    if (!take_part(&rest, name->owner) || *rest++ != '/' || !take_part(&rest, name->model) ||
        (*rest && *rest != '@' && *rest != ':')) {
        return HUB_FAIL(
            error, "%.700s: no such file or folder, and not a Hugging Face name (org/name)", text);
    }
    snprintf(name->revision, sizeof name->revision, "main");
    *name->quantization = '\0';
    if (!take_suffix(rest, '@', ":", name->revision)) {
        return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                           "%.700s: what follows @ must be a branch, a tag or a commit", text);
    }
    if (take_suffix(rest, ':', "@", name->quantization)) return KEEL_OK;
    return HUB_FAIL_AS(error, KEEL_INVALID_ARGUMENT,
                       "%.700s: what follows : must be a quantization, such as Q4_K_M, or the name "
                       "of a GGUF file",
                       text);
}
