/* The data is utf8proc's. The loop is ours because utf8proc_map takes quadratic time on a long run
 * of marks and cannot carry the literal flags. */
#include "text/tokenizer/nfc.h"

#include <utf8proc.h>

#include "base/sizes.h"
#include "text/tokenizer/unicode_versions.h"
#include "text/utf8.h"

enum {
    FIRST_MARK = 0x300,
    FIRST_MARK_LEAD_BYTE = 0xCC,
    HANGUL_TRAILING_BASE = 0x11A7, /* a vowel, which utf8proc 2.8 would drop after a syllable */
    LONGEST_DECOMPOSITION = 4
};

typedef struct character {
    int32_t value;
    int combining_class; /* 0 for a starter */
    size_t order;
    bool literal;
} character;

/* At most one starter, and the marks after it. */
typedef struct cluster {
    character *characters;
    size_t count;
} cluster;

bool kl_is_plainly_nfc(kl_piece piece) {
    for (size_t i = 0; i < piece.length; i++)
        if ((unsigned char)piece.text[i] >= FIRST_MARK_LEAD_BYTE) return false;
    return true;
}

static size_t decompose(int32_t value, int32_t parts[LONGEST_DECOMPOSITION]) {
    parts[0] = value;
    if (value < 0x80 || kl_is_too_new_to_normalize(value)) return 1;
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(value, parts, LONGEST_DECOMPOSITION, UTF8PROC_DECOMPOSE, NULL);
    return (size_t)KL_MIN(count, LONGEST_DECOMPOSITION);
}

static int combining_class(int32_t value) {
    const int known = utf8proc_get_property(value)->combining_class;
    return known && kl_is_too_new_to_normalize(value) ? 0 : known;
}

/* Folds `next` into `starter` if Unicode has one character for the two. */
static bool compose(character *starter, const character *next) {
    if (starter->combining_class != 0 || next->value < FIRST_MARK ||
        next->value == HANGUL_TRAILING_BASE)
        return false;
    int32_t pair[] = {starter->value, next->value};
    if (utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1) return false;
    if (kl_is_too_new_to_normalize(pair[0])) return false;
    starter->value = pair[0];
    return true;
}

static int compare_marks(const void *first, const void *second) {
    const character *a = first, *b = second;
    if (a->combining_class != b->combining_class) return a->combining_class - b->combining_class;
    return (a->order > b->order) - (a->order < b->order);
}

/* Sorts the marks, and composes each one that no mark of its own class cuts off. */
static void settle(cluster *pending) {
    if (pending->count < 2) return;
    character *characters = pending->characters;
    qsort(characters, pending->count, sizeof *characters, compare_marks);
    size_t kept = 1;
    for (size_t i = 1; i < pending->count; i++) {
        const bool blocked = characters[kept - 1].combining_class == characters[i].combining_class;
        if (blocked || !compose(&characters[0], &characters[i])) characters[kept++] = characters[i];
    }
    pending->count = kept;
}

static void flush(cluster *pending, kl_piece_writer *writer) {
    for (size_t i = 0; i < pending->count; i++) {
        char bytes[KL_UTF8_LONGEST];
        const character *next = &pending->characters[i];
        kl_piece_write(writer, bytes, kl_utf8_write(next->value, bytes), next->literal);
    }
    pending->count = 0;
}

static void add(cluster *pending, int32_t value, bool literal, kl_piece_writer *writer) {
    character next = {value, combining_class(value), pending->count, literal};
    if (next.combining_class == 0) {
        settle(pending);
        if (pending->count == 1 && compose(&pending->characters[0], &next)) return;
        flush(pending, writer);
    }
    pending->characters[pending->count++] = next;
}

void kl_write_nfc(kl_piece piece, kl_piece_writer *writer) {
    kl_buffer storage = {0};
    cluster pending = {0};
    for (size_t offset = 0; offset < piece.length;) {
        storage.length = pending.count * sizeof(character);
        if (!kl_buffer_reserve(&storage, LONGEST_DECOMPOSITION * sizeof(character))) break;
        pending.characters = (character *)storage.data;
        const bool literal = kl_piece_is_literal(piece, offset);
        int32_t parts[LONGEST_DECOMPOSITION];
        const size_t count = decompose(kl_utf8_next(piece.text, &offset), parts);
        for (size_t i = 0; i < count; i++) add(&pending, parts[i], literal, writer);
    }
    settle(&pending);
    flush(&pending, writer);
    writer->text.failed |= storage.failed;
    free(storage.data);
}
