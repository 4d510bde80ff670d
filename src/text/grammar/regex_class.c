/* Sets of characters, as buffers of kl_edge.
 *
 * JavaScript reads \d and \w as ASCII, while Python and Rust read them as Unicode, and \s differs
 * too. A reply should pass any validator, so a class holds only what it holds in both readings. */
#include <utf8proc.h>

#include "text/grammar/regex_syntax.h"
#include "text/utf8.h"

enum { NO_CHARACTER = -1, CATEGORY_TABLE_STEPS = 1 << 18 };

typedef struct reading {
    kl_regex_parser *parser;
    bool unicode;
    bool may_lose; /* whether the Unicode reading may lack a character of this one */
    bool negated;  /* the class being read starts with ^ */
} reading;

static void add_range(kl_compiler *compiler, kl_buffer *set, int32_t first, int32_t last) {
    kl_append(compiler, set, &(kl_edge){first, last, 0}, sizeof(kl_edge));
}

/* `pairs` has the first and the last character of each range. */
static void add_ranges(kl_compiler *compiler, kl_buffer *set, const char *pairs) {
    for (size_t offset = 0; pairs[offset];) {
        const int32_t first = kl_utf8_next(pairs, &offset);
        add_range(compiler, set, first, kl_utf8_next(pairs, &offset));
    }
}

static int by_first_character(const void *first, const void *second) {
    return ((const kl_edge *)first)->first - ((const kl_edge *)second)->first;
}

/* Adds to `to`, in ascending order, the characters that `set` lacks. Frees `set`. */
static void add_complement(kl_compiler *compiler, kl_buffer *to, kl_buffer *set) {
    const size_t count = set->length / sizeof(kl_edge);
    kl_edge *ranges = (kl_edge *)set->data;
    if (count > 1) qsort(ranges, count, sizeof *ranges, by_first_character);
    int32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        if (ranges[i].first > next) add_range(compiler, to, next, ranges[i].first - 1);
        next = KL_MAX(next, ranges[i].last + 1);
    }
    if (next <= KL_LAST_CHARACTER) add_range(compiler, to, next, KL_LAST_CHARACTER);
    free(set->data);
}

/* ---- Unicode categories ---- */

static void list_category_runs(kl_compiler *compiler) {
    kl_buffer runs = {0};
    kl_edge run = {0, 0, (int32_t)utf8proc_category(0)};
    if (!kl_spend(compiler, CATEGORY_TABLE_STEPS)) return;
    for (int32_t next = 1; next <= KL_LAST_CHARACTER + 1; next++) {
        const int32_t category = next <= KL_LAST_CHARACTER ? (int32_t)utf8proc_category(next) : -1;
        if (category == run.target) continue;
        run.last = next - 1;
        kl_append(compiler, &runs, &run, sizeof run);
        run = (kl_edge){next, next, category};
    }
    if (kl_failed(compiler)) {
        free(runs.data);
    } else {
        compiler->categories = runs;
    }
}

/* `name` is a general category such as "Lu", or its first letter. False if it is neither. */
static bool add_category(kl_compiler *compiler, kl_buffer *set, kl_span name) {
    if (!compiler->categories.data) list_category_runs(compiler);
    const kl_edge *runs = (const kl_edge *)compiler->categories.data;
    const size_t count = compiler->categories.length / sizeof *runs, before = set->length;
    if (name.length < 1 || name.length > 2 || !kl_spend(compiler, count)) return false;
    for (size_t i = 0; i < count; i++) {
        if (memcmp(utf8proc_category_string(runs[i].first), name.data, name.length) == 0)
            add_range(compiler, set, runs[i].first, runs[i].last);
    }
    return set->length > before;
}

static void read_property(kl_regex_parser *parser, kl_buffer *set) {
    const bool braced = kl_regex_skip(parser, "{");
    kl_span name = {parser->pattern.data + parser->offset, 0};
    for (; parser->offset < parser->pattern.length; parser->offset++, name.length++) {
        if (braced ? kl_regex_skip(parser, "}") : name.length == 1) break;
    }
    if (!add_category(parser->compiler, set, name))
        kl_regex_unsupported(parser, "a property other than a general category such as L or Lu");
}

/* ---- Escapes ---- */

/* Unassigned characters count as letters, as they may be in a later Unicode. */
static void add_shorthand(reading *self, kl_buffer *set, int32_t letter) {
    static const char *const DIGITS[] = {"Nd", NULL};
    static const char *const WORDS[] = {"L", "M", "N", "Pc", "Cn", NULL};
    kl_compiler *compiler = self->parser->compiler;
    if (letter == 's') {
        add_ranges(compiler, set, "\t\r  \u00A0\u00A0\u1680\u1680\u2000\u200A\u2028\u2029");
        add_ranges(compiler, set, "\u202F\u202F\u205F\u205F\u3000\u3000");
        add_ranges(compiler, set, self->unicode ? "\x1C\x1F\xC2\x85\xC2\x85" : "\uFEFF\uFEFF");
        return;
    }
    add_ranges(compiler, set, letter == 'd' ? "09" : "09AZaz__");
    for (const char *const *name = letter == 'd' ? DIGITS : WORDS; self->unicode && *name; name++)
        add_category(compiler, set, kl_c_span(*name));
}

static void read_class_escape(reading *self, kl_buffer *set, int32_t letter) {
    const int32_t lower = letter | 0x20;
    kl_buffer positive = {0}, *members = letter == lower ? set : &positive;
    if (lower == 'p') {
        read_property(self->parser, members);
    } else {
        add_shorthand(self, members, lower);
        self->may_lose |= letter != lower || self->negated || lower == 's';
    }
    if (letter != lower) add_complement(self->parser->compiler, set, &positive);
}

/* Reads `count` digits, or with a count of 0 any number of them and a closing brace. */
static int32_t read_hexadecimal(kl_regex_parser *parser, size_t count) {
    char digits[9] = {0};
    const size_t left = parser->pattern.length - parser->offset;
    memcpy(digits, parser->pattern.data + parser->offset, KL_MIN(count ? count : 8, left));
    const size_t length = strspn(digits, "0123456789abcdefABCDEF");
    digits[length] = '\0';
    parser->offset += length;
    const long value = strtol(digits, NULL, 16);
    if ((count ? length == count : length && kl_regex_skip(parser, "}")) &&
        value <= KL_LAST_CHARACTER)
        return (int32_t)value;
    kl_regex_invalid(parser, "a bad hexadecimal escape");
    return 0;
}

static int32_t read_numeric_escape(kl_regex_parser *parser, size_t count) {
    const int32_t value = read_hexadecimal(parser, kl_regex_skip(parser, "{") ? 0 : count);
    if (value >> 10 != KL_FIRST_SURROGATE >> 10 || !kl_regex_skip(parser, "\\u")) return value;
    return 0x10000 + ((value & 0x3FF) << 10 | (read_hexadecimal(parser, 4) & 0x3FF));
}

/* What follows \0: up to two more digits, in JavaScript as in Python. */
static int32_t read_octal(kl_regex_parser *parser) {
    int32_t value = 0;
    for (int i = 0; i < 2 && parser->offset < parser->pattern.length; i++, parser->offset++) {
        const char digit = parser->pattern.data[parser->offset];
        if (digit < '0' || digit > '7') break;
        value = 8 * value + (digit - '0');
    }
    return value;
}

static int32_t read_character(kl_regex_parser *parser) {
    if (parser->offset < parser->pattern.length)
        return kl_utf8_next(parser->pattern.data, &parser->offset);
    kl_regex_invalid(parser, "a [ or \\ is not finished");
    return '?';
}

/* Gives one character, or adds a class such as \d to `set` and gives NO_CHARACTER. */
static int32_t read_member(reading *self, kl_buffer *set) {
    static const char LETTERS[] = "btnvfr"; /* the characters from 8 on */
    kl_regex_parser *parser = self->parser;
    if (!kl_regex_skip(parser, "\\")) return read_character(parser);
    const int32_t letter = read_character(parser), lower = letter | 0x20;
    if (letter == '0') return read_octal(parser);
    if (letter == 'k' || (letter >= '1' && letter <= '9'))
        kl_regex_unsupported(parser, "a back-reference");
    if (lower < 'a' || lower > 'z') return letter;
    if (strchr(LETTERS, letter)) return 8 + (int32_t)(strchr(LETTERS, letter) - LETTERS);
    if (letter == 'x') return read_numeric_escape(parser, 2);
    if (lower == 'u') return read_numeric_escape(parser, letter == 'u' ? 4 : 8);
    if (strchr("dwsp", lower)) {
        read_class_escape(self, set, letter);
    } else {
        kl_regex_invalid(parser, "an unknown escape");
    }
    return NO_CHARACTER;
}

/* ---- Classes ---- */

static void read_range(reading *self, kl_buffer *set) {
    kl_regex_parser *parser = self->parser;
    const int32_t first = read_member(self, set);
    if (first == NO_CHARACTER) return;
    int32_t last = first;
    if (kl_regex_skip(parser, "-]")) {
        parser->offset -= 2;
    } else if (kl_regex_skip(parser, "-")) {
        last = read_member(self, set);
    }
    if (last < first) kl_regex_invalid(parser, "a range is out of order");
    add_range(parser->compiler, set, first, last);
}

/* Adds to `excluded` the characters that the class lacks in this reading. */
static void read_class(reading *self, kl_buffer *excluded) {
    kl_regex_parser *parser = self->parser;
    kl_compiler *compiler = parser->compiler;
    kl_buffer set = {0};
    if (kl_regex_skip(parser, ".")) {
        add_ranges(compiler, excluded, "\n\n\r\r\u2028\u2029");
        return;
    }
    if (kl_regex_skip(parser, "[")) {
        self->negated = kl_regex_skip(parser, "^");
        while (!kl_failed(compiler) && !kl_regex_skip(parser, "]")) {
            if (kl_regex_skip(parser, "[:")) kl_regex_unsupported(parser, "a POSIX class");
            read_range(self, self->negated ? excluded : &set);
        }
    } else {
        const int32_t character = read_member(self, &set);
        if (character != NO_CHARACTER) add_range(compiler, &set, character, character);
    }
    if (!self->negated) add_complement(compiler, excluded, &set);
}

kl_dfa_state kl_regex_read_characters(kl_regex_parser *parser) {
    const size_t start = parser->offset;
    kl_buffer excluded = {0}, set = {0};
    reading ascii = {.parser = parser}, unicode = {.parser = parser, .unicode = true};
    read_class(&ascii, &excluded);
    if (ascii.may_lose) {
        parser->offset = start;
        read_class(&unicode, &excluded);
    }
    add_complement(parser->compiler, &set, &excluded);
    const kl_dfa_state characters = {kl_keep(parser->compiler, set.data, set.length),
                                     (int32_t)(set.length / sizeof(kl_edge)), false};
    free(set.data);
    return characters;
}
