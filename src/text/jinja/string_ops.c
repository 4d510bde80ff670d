#include "text/jinja/string_ops.h"

#include <string.h>
#include <utf8proc.h>

#include "base/sizes.h"

bool kl_character_is_space(int32_t character) {
    const utf8proc_property_t *property = utf8proc_get_property(character);
    return property->category == UTF8PROC_CATEGORY_ZS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_B ||
           property->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

static bool is_in_set(kl_run *run, int32_t character, const kl_string *set) {
    kl_run_spend(run, 1 + (set ? set->length : 0));
    if (!set) return kl_character_is_space(character);
    for (size_t offset = 0; offset < set->length;) {
        if (kl_string_next(*set, &offset) == character) return true;
    }
    return false;
}

kl_string kl_string_strip(kl_run *run, kl_string string, const kl_string *set, kl_sides sides) {
    size_t start = 0, end = string.length;
    for (size_t next = start; sides & KL_LEFT && start < end; start = next) {
        if (!is_in_set(run, kl_string_next(string, &next), set)) break;
    }
    for (size_t next = end; sides & KL_RIGHT && start < end; end = next) {
        if (!is_in_set(run, kl_string_previous(string, &next), set)) break;
    }
    return kl_string_slice(string, start, end);
}

static size_t find_space(kl_run *run, kl_string string) {
    for (size_t offset = 0, next = 0; offset < string.length; offset = next) {
        if (is_in_set(run, kl_string_next(string, &next), NULL)) return offset;
    }
    return SIZE_MAX;
}

kl_list kl_string_split(kl_run *run, kl_string string, const kl_string *separator, int64_t limit) {
    if (separator && !separator->length) KL_RUN_FAIL(run, "the separator is empty");
    kl_list parts = {0};
    for (;;) {
        if (!separator) string = kl_string_strip(run, string, NULL, KL_LEFT);
        if (parts.count == (size_t)limit) break;
        const size_t end =
            separator ? kl_string_find(run, string, *separator, 0) : find_space(run, string);
        if (end == SIZE_MAX) break;
        kl_list_append(run, &parts, kl_value_string(kl_string_slice(string, 0, end)));
        string = kl_string_slice(string, end + (separator ? separator->length : 0), string.length);
    }
    if (separator || string.length) kl_list_append(run, &parts, kl_value_string(string));
    return parts;
}

kl_list kl_string_split_from_right(kl_run *run, kl_string string, const kl_string *separator,
                                   int64_t limit) {
    const kl_string mirrored = separator ? kl_string_reverse(run, *separator) : (kl_string){0};
    const kl_list backwards =
        kl_string_split(run, kl_string_reverse(run, string), separator ? &mirrored : NULL, limit);
    const kl_list parts = kl_list_allocate(run, backwards.count);
    for (size_t i = 0; i < backwards.count; i++) {
        const kl_string part = kl_string_reverse(run, backwards.items[i].string);
        parts.items[backwards.count - 1 - i] = kl_value_string(part);
    }
    return parts;
}

static bool ends_line(int32_t character) {
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

kl_list kl_string_split_lines(kl_run *run, kl_string string, bool keep_ends) {
    kl_run_spend(run, string.length);
    kl_list lines = {0};
    size_t start = 0;
    for (size_t offset = 0, next = 0; offset < string.length; offset = next) {
        if (!ends_line(kl_string_next(string, &next))) continue;
        if (kl_string_has_at(string, offset, kl_string_of("\r\n"))) next++;
        const kl_string line = kl_string_slice(string, start, keep_ends ? next : offset);
        kl_list_append(run, &lines, kl_value_string(line));
        start = next;
    }
    const kl_string rest = kl_string_slice(string, start, string.length);
    if (rest.length) kl_list_append(run, &lines, kl_value_string(rest));
    return lines;
}

kl_string kl_string_join(kl_run *run, kl_list strings, kl_string separator) {
    kl_run_spend(run, strings.count);
    kl_string joined = {0};
    for (size_t i = 0; i < strings.count; i++) {
        if (i) kl_string_append(run, &joined, separator);
        kl_string_append(run, &joined, kl_value_to_string(run, strings.items[i]));
    }
    return joined;
}

kl_string kl_string_replace(kl_run *run, kl_string string, kl_string old, kl_string replacement,
                            int64_t limit) {
    kl_string result = {0};
    size_t copied = 0;
    for (size_t from = 0, count = 0; count != (size_t)limit; count++) {
        const size_t match = kl_string_find(run, string, old, from);
        if (match == SIZE_MAX) break;
        kl_string_append(run, &result, kl_string_slice(string, copied, match));
        kl_string_append(run, &result, replacement);
        copied = from = match + old.length;
        if (from == string.length) {
            from++;
        } else if (!old.length) {
            kl_string_next(string, &from); /* the empty string matches between characters */
        }
    }
    kl_string_append(run, &result, kl_string_slice(string, copied, string.length));
    return result;
}

kl_string kl_string_repeat(kl_run *run, kl_string string, int64_t times) {
    kl_string result = {0};
    for (; times > 0; times /= 2) {
        if (times % 2) kl_string_append(run, &result, string);
        if (times > 1) kl_string_append(run, &string, string);
    }
    return result;
}

kl_string kl_string_reverse(kl_run *run, kl_string string) {
    kl_string result = {0};
    for (size_t end = string.length, start = end; end > 0; end = start) {
        kl_string_previous(string, &start);
        kl_string_append(run, &result, kl_string_slice(string, start, end));
    }
    return result;
}

kl_string kl_string_escape_html(kl_run *run, kl_string string) {
    static const char *const entities[] = {
        ['"'] = "&#34;", ['&'] = "&amp;", ['\''] = "&#39;", ['<'] = "&lt;", ['>'] = "&gt;"};
    kl_string result = {0};
    for (size_t i = 0; i < string.length; i++) {
        const unsigned char byte = (unsigned char)string.bytes[i];
        const char *entity = byte < KL_COUNT(entities) ? entities[byte] : NULL;
        kl_string_append_bytes(run, &result, entity ? entity : string.bytes + i,
                               entity ? strlen(entity) : 1, kl_string_origin(string, i));
    }
    return result;
}
