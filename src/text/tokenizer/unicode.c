#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include "text/tokenizer/unicode_versions.h"

static bool is_between(int32_t value, int32_t first, int32_t last) {
    return value >= first && value <= last;
}

bool kl_is_white_space(int32_t character) {
    return is_between(character, '\t', '\r') || character == 0x85 ||
           is_between((int32_t)utf8proc_category(character), UTF8PROC_CATEGORY_ZS,
                      UTF8PROC_CATEGORY_ZP);
}

/* Letters, marks, digits, letter numbers, connectors, joiners, and letters in circles or boxes. */
bool kl_is_word_character(int32_t character) {
    const int32_t category = (int32_t)utf8proc_category(kl_stand_in(character));
    return is_between(category, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || is_between(character, 0x200C, 0x200D) ||
           is_between(character, 0x24B6, 0x24E9) || is_between(character, 0x1F130, 0x1F149) ||
           is_between(character, 0x1F150, 0x1F169) || is_between(character, 0x1F170, 0x1F189);
}

/* A printable Latin-1 byte spells itself. The others take U+0100 and up, in order. */
enum { SPELLS_NUL = 0x100, SPELLS_DELETE = 0x121, SPELLS_SOFT_HYPHEN = 0x143 };

int32_t kl_character_of_byte(unsigned char byte) {
    if (byte <= ' ') return SPELLS_NUL + byte;
    if (is_between(byte, 0x7F, 0xA0)) return SPELLS_DELETE + byte - 0x7F;
    return byte == 0xAD ? SPELLS_SOFT_HYPHEN : byte;
}

int kl_byte_of_character(int32_t character) {
    if (character < SPELLS_NUL)
        return kl_character_of_byte((unsigned char)character) == character ? character : -1;
    if (character < SPELLS_DELETE) return character - SPELLS_NUL;
    if (character < SPELLS_SOFT_HYPHEN) return character - SPELLS_DELETE + 0x7F;
    return character == SPELLS_SOFT_HYPHEN ? 0xAD : -1;
}
