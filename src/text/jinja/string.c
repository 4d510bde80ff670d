#include "text/jinja/string.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "text/utf8.h"

/* Storage is allocated with room to spare, whose origins read VACANT up to a final one that does
 * not. The first string to grow into that room claims it; other views of the storage are too short
 * to see the change. This keeps a template's `ns.text = ns.text + more` linear. */
enum { VACANT = 2 };

kl_string kl_string_slice(kl_string string, size_t start, size_t end) {
    assert(start <= end && end <= string.length);
    if (start == end) return kl_string_of("");
    return (kl_string){string.bytes + start, string.origins ? string.origins + start : NULL,
                       end - start};
}

kl_origin kl_string_origin(kl_string string, size_t offset) {
    return string.origins ? string.origins[offset] : KL_FROM_TEMPLATE;
}

static bool has_room(kl_string string, size_t extra) {
    if (!string.origins) return false;
    for (size_t i = 0; i < extra; i++) {
        if (string.origins[string.length + i] != VACANT) return false;
    }
    return true;
}

static void move_to_larger_storage(kl_run *run, kl_string *string, size_t needed) {
    const size_t capacity = needed + string->length / 2 + 16;
    char *bytes = kl_run_allocate(run, 2 * capacity + 1, 1);
    uint8_t *origins = (uint8_t *)bytes + capacity;
    if (string->length) memcpy(bytes, string->bytes, string->length);
    if (string->origins) {
        memcpy(origins, string->origins, string->length);
    } else {
        memset(origins, KL_FROM_TEMPLATE, string->length);
    }
    memset(origins + string->length, VACANT, capacity - string->length);
    origins[capacity] = KL_FROM_TEMPLATE;
    string->bytes = bytes;
    string->origins = origins;
}

void kl_string_append_bytes(kl_run *run, kl_string *string, const char *bytes, size_t length,
                            kl_origin origin) {
    if (!length) return;
    const size_t needed = string->length + length;
    if (needed > run->limits.text) {
        KL_RUN_FAIL(run, "past the limit of %zu MiB of text", run->limits.text >> 20);
    }
    kl_run_spend_bytes(run, length);
    if (!has_room(*string, length)) move_to_larger_storage(run, string, needed);
    memcpy((char *)string->bytes + string->length, bytes, length);
    memset(string->origins + string->length, (int)origin, length);
    string->length = needed;
}

void kl_string_append(kl_run *run, kl_string *string, kl_string tail) {
    const size_t start = string->length;
    if (!start) {
        *string = tail;
        return;
    }
    kl_string_append_bytes(run, string, tail.bytes, tail.length, KL_FROM_TEMPLATE);
    if (tail.origins && tail.length) memcpy(string->origins + start, tail.origins, tail.length);
}

void kl_string_append_text(kl_run *run, kl_string *string, const char *text) {
    kl_string_append_bytes(run, string, text, strlen(text), KL_FROM_TEMPLATE);
}

void kl_string_append_character(kl_run *run, kl_string *string, int32_t character,
                                kl_origin origin) {
    char bytes[KL_UTF8_LONGEST];
    kl_string_append_bytes(run, string, bytes, kl_utf8_write(character, bytes), origin);
}

void kl_string_append_format(kl_run *run, kl_string *string, kl_origin origin, const char *format,
                             ...) {
    enum { STEPS = 16 };
    kl_run_spend(run, STEPS);
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    assert(length >= 0 && (size_t)length < sizeof text);
    kl_string_append_bytes(run, string, text, (size_t)length, origin);
}

char *kl_string_terminated(kl_run *run, kl_string string) {
    char *text = kl_run_allocate(run, string.length + 1, 1);
    if (string.length) memcpy(text, string.bytes, string.length);
    text[string.length] = '\0';
    return text;
}

bool kl_string_has_at(kl_string string, size_t offset, kl_string part) {
    return offset <= string.length && part.length <= string.length - offset &&
           (!part.length || memcmp(string.bytes + offset, part.bytes, part.length) == 0);
}

size_t kl_string_find(kl_run *run, kl_string string, kl_string part, size_t from) {
    if (from > string.length || part.length > string.length - from) return SIZE_MAX;
    if (!part.length) return from;
    const char *match = memmem(string.bytes + from, string.length - from, part.bytes, part.length);
    const size_t offset = match ? (size_t)(match - string.bytes) : SIZE_MAX;
    kl_run_spend_bytes(run, (match ? offset + part.length : string.length) - from);
    return offset;
}

size_t kl_string_find_last(kl_run *run, kl_string string, kl_string part) {
    if (part.length > string.length) return SIZE_MAX;
    for (size_t offset = string.length - part.length + 1; offset-- > 0;) {
        kl_run_spend_bytes(run, part.length);
        if (kl_string_has_at(string, offset, part)) return offset;
    }
    return SIZE_MAX;
}

static bool starts_character(char byte) {
    return (byte & 0xC0) != 0x80;
}

int32_t kl_string_next(kl_string string, size_t *offset) {
    assert(*offset < string.length);
    return kl_utf8_next(string.bytes, offset);
}

int32_t kl_string_previous(kl_string string, size_t *offset) {
    assert(*offset > 0);
    return kl_utf8_previous(string.bytes, offset);
}

size_t kl_string_count_characters(kl_run *run, kl_string string) {
    kl_run_spend_bytes(run, string.length);
    size_t count = 0;
    for (size_t i = 0; i < string.length; i++) count += starts_character(string.bytes[i]);
    return count;
}

size_t kl_string_offset_of(kl_run *run, kl_string string, size_t index) {
    size_t offset = 0;
    for (size_t seen = 0; offset < string.length; offset++) {
        if (starts_character(string.bytes[offset]) && seen++ == index) break;
    }
    kl_run_spend_bytes(run, offset);
    return offset;
}
