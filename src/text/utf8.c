#include "text/utf8.h"

#include <string.h>
#include <utf8proc.h>

static bool is_continuation(unsigned char byte) {
    return (byte & 0xC0) == 0x80;
}

/* 0 for a byte that starts no character. */
static size_t character_length(unsigned char first) {
    if (first < 0x80) return 1;
    if (first < 0xC2 || first > 0xF4) return 0;
    return first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
}

size_t kl_utf8_valid_length(const char *text, size_t length) {
    const unsigned char *bytes = (const unsigned char *)text;
    size_t offset = 0;
    while (offset < length) {
        int32_t character;
        const utf8proc_ssize_t left = (utf8proc_ssize_t)(length - offset);
        const utf8proc_ssize_t used =
            bytes[offset] < 0x80 ? 1 : utf8proc_iterate(bytes + offset, left, &character);
        if (used < 0) break;
        offset += (size_t)used;
    }
    return offset;
}

int32_t kl_utf8_next(const char *text, size_t *offset) {
    const unsigned char *bytes = (const unsigned char *)text + *offset;
    const size_t length = character_length(bytes[0]);
    int32_t character = length == 1 ? bytes[0] : bytes[0] & (0x7F >> length);
    for (size_t i = 1; i < length; i++) character = character << 6 | (bytes[i] & 0x3F);
    *offset += length;
    return character;
}

int32_t kl_utf8_previous(const char *text, size_t *offset) {
    size_t start = *offset - 1;
    while (is_continuation((unsigned char)text[start])) start--;
    *offset = start;
    return kl_utf8_next(text, &start);
}

size_t kl_utf8_write(int32_t character, char *out) {
    return (size_t)utf8proc_encode_char(character, (utf8proc_uint8_t *)out);
}

/* The second byte rules out overlong forms, surrogates and values past U+10FFFF. */
static bool continues(const kl_utf8_mender *mender, unsigned char byte) {
    if (!is_continuation(byte)) return false;
    if (mender->held_count > 1) return true;
    switch (mender->held[0]) {
    case 0xE0: return byte >= 0xA0;
    case 0xED: return byte < 0xA0;
    case 0xF0: return byte >= 0x90;
    case 0xF4: return byte < 0x90;
    default: return true;
    }
}

size_t kl_utf8_mend(kl_utf8_mender *mender, const char *bytes, size_t length, char *out) {
    size_t written = 0;
    for (size_t i = 0; i < length; i++) {
        const unsigned char byte = (unsigned char)bytes[i];
        if (!continues(mender, byte)) written += kl_utf8_mend_finish(mender, out + written);
        mender->held[mender->held_count++] = byte;
        const size_t needed = character_length(mender->held[0]);
        if (needed == 0) {
            written += kl_utf8_mend_finish(mender, out + written);
        } else if (needed == mender->held_count) {
            memcpy(out + written, mender->held, needed);
            written += needed;
            mender->held_count = 0;
        }
    }
    return written;
}

size_t kl_utf8_mend_finish(kl_utf8_mender *mender, char *out) {
    if (mender->held_count == 0) return 0;
    mender->held_count = 0;
    return kl_utf8_write(0xFFFD, out);
}
