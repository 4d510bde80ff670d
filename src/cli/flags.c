#include "cli/flags.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/report.h"
#include "openai/suggestion.h"

enum { HELP_COLUMN = 32 };

/* ---- Values ---- */

const char *flag_on(const char *text, void *value) {
    (void)text;
    *(bool *)value = true;
    return NULL;
}

const char *flag_off(const char *text, void *value) {
    (void)text;
    *(bool *)value = false;
    return NULL;
}

const char *flag_text(const char *text, void *value) {
    *(const char **)value = text;
    return NULL;
}

static bool read_integer(const char *text, int32_t least, int32_t *value) {
    char *end;
    long long number = strtoll(text, &end, 10);
    if (end == text || *end || number < least || number > INT32_MAX) return false;
    *value = (int32_t)number;
    return true;
}

const char *flag_count(const char *text, void *value) {
    return read_integer(text, 0, value) ? NULL : "a whole number from 0 to 2147483647";
}

const char *flag_positive(const char *text, void *value) {
    return read_integer(text, 1, value) ? NULL : "a whole number from 1 to 2147483647";
}

const char *flag_tokens(const char *text, void *value) {
    char *end;
    long long number = strtoll(text, &end, 10);
    int32_t unit = *end == 'k' ? 1000 : *end == 'K' ? 1024 : 1;
    if (unit > 1) end++;
    if (*end || number < 1 || number > INT32_MAX / unit) {
        return "a whole number from 1 to 2147483647, such as 8192 or 8K";
    }
    *(int32_t *)value = (int32_t)number * unit;
    return NULL;
}

static bool read_float(const char *text, float *value) {
    char *end;
    *value = strtof(text, &end);
    return end != text && !*end && isfinite(*value);
}

const char *flag_number(const char *text, void *value) {
    float *number = value;
    return read_float(text, number) && *number >= 0 ? NULL : "a number from 0 up, such as 0.7";
}

const char *flag_fraction(const char *text, void *value) {
    float *number = value;
    bool valid = read_float(text, number) && *number > 0 && *number <= 1;
    return valid ? NULL : "a number above 0 and at most 1, such as 0.9";
}

const char *flag_repeats(const char *text, void *value) {
    bool valid = !flag_positive(text, value) && *(int32_t *)value <= MOST_REPEATS;
    return valid ? NULL : "a whole number from 1 to 100";
}

const char *flag_list(const char *text, void *value) {
    number_list *list = value;
    for (list->count = 0; list->count < LONGEST_LIST;) {
        char *end;
        long long number = strtoll(text, &end, 10);
        if (number < 1 || number > INT32_MAX || (*end && *end != ',')) break;
        list->values[list->count++] = (int32_t)number;
        if (!*end) return NULL;
        text = end + 1;
    }
    return "a positive whole number, or up to 16 with commas between, such as 1,4,32";
}

/* ---- Help ---- */

static const char *dashes_of(const flag *entry) {
    return entry->name[1] ? "--" : "-";
}

static void print_flag(const flag *entry) {
    int width = printf("  %s%s %s", dashes_of(entry), entry->name,
                       entry->value_name ? entry->value_name : "");
    printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", entry->help);
}

static _Noreturn void exit_with_help(const command_syntax *syntax) {
    printf("Usage: keel %s", syntax->name);
    for (size_t i = 0; i < MAX_OPERANDS && syntax->operands[i]; i++) {
        printf(" %s", syntax->operands[i]);
    }
    printf("%s\n\n%s", syntax->groups[0].flags ? " [options]" : "", syntax->description);
    for (size_t i = 0; i < MAX_FLAG_GROUPS && syntax->groups[i].flags; i++) {
        printf("\n%s:\n", syntax->groups[i].title);
        for (const flag *entry = syntax->groups[i].flags; entry->name; entry++) print_flag(entry);
    }
    exit(flush_output() ? EXIT_OK : EXIT_FAILED);
}

static _Noreturn __attribute__((format(printf, 2, 3))) void
exit_with_mistake(const command_syntax *syntax, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "keel %s: ", syntax->name);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\nSee 'keel %s --help'.\n", syntax->name);
    va_end(arguments);
    exit(EXIT_BAD_INPUT);
}

/* ---- Parsing ---- */

/* As in vLLM, an underscore may stand for a hyphen. */
static void read_name(const char *text, char name[LONGEST_NAME]) {
    snprintf(name, LONGEST_NAME, "%.*s", (int)strcspn(text, "="), text);
    for (char *c = name; (c = strchr(c, '_'));) *c = '-';
}

bool has_flag(int argc, char **argv, const char *name) {
    for (int i = 0; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (strncmp(argv[i], "--", 2) != 0) continue;
        char typed[LONGEST_NAME];
        read_name(argv[i] + 2, typed);
        if (strcmp(typed, name) == 0) return true;
    }
    return false;
}

/* Finds the flag that `argument` names. */
static const flag *find_flag(const command_syntax *syntax, const char *argument, void **value) {
    size_t dashes = argument[1] == '-' ? 2 : 1;
    int length = (int)strcspn(argument, "=");
    char name[LONGEST_NAME];
    read_name(argument + dashes, name);

    suggestion search = {.typed = name};
    suggestion_consider(&search, "help");
    for (size_t i = 0; i < MAX_FLAG_GROUPS && syntax->groups[i].flags; i++) {
        for (const flag *entry = syntax->groups[i].flags; entry->name; entry++) {
            if (dashes == strlen(dashes_of(entry)) && strcmp(entry->name, name) == 0) {
                *value = (char *)syntax->groups[i].values + entry->offset;
                return entry;
            }
            suggestion_consider(&search, entry->name);
        }
    }
    if (strchr(name, ' ')) {
        exit_with_mistake(
            syntax, "'%s' is not an option; put -- before text that starts with a dash", argument);
    }
    if (!search.best) exit_with_mistake(syntax, "unknown option %.*s", length, argument);
    exit_with_mistake(syntax, "unknown option %.*s; did you mean --%s?", length, argument,
                      search.best);
}

/* Reads the flag at argv[0] and returns how many arguments it took. */
static int read_flag(const command_syntax *syntax, int argc, char **argv) {
    void *value;
    const flag *entry = find_flag(syntax, argv[0], &value);
    const char *equals = strchr(argv[0], '='), *text = equals ? equals + 1 : NULL;
    if (!entry->value_name && text) exit_with_mistake(syntax, "--%s takes no value", entry->name);
    bool takes_next = entry->value_name && !text;
    if (takes_next) {
        if (argc < 2)
            exit_with_mistake(syntax, "%s%s needs a value", dashes_of(entry), entry->name);
        text = argv[1];
    }
    const char *expected = entry->read(text, value);
    if (expected) {
        exit_with_mistake(syntax, "--%s must be %s, not '%s'", entry->name, expected, text);
    }
    return takes_next ? 2 : 1;
}

void parse_arguments(const command_syntax *syntax, int argc, char **argv, const char **operands) {
    size_t count = 0;
    bool flags_ended = false;
    for (int i = 0; i < argc;) {
        const char *argument = argv[i];
        if (flags_ended || argument[0] != '-' || !argument[1]) {
            if (count == MAX_OPERANDS || !syntax->operands[count]) {
                exit_with_mistake(syntax, "unexpected argument '%s'; text with spaces needs quotes",
                                  argument);
            }
            operands[count++] = argv[i++];
        } else if (strcmp(argument, "--") == 0) {
            flags_ended = true;
            i++;
        } else if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0) {
            exit_with_help(syntax);
        } else {
            i += read_flag(syntax, argc - i, argv + i);
        }
    }
    for (; count < MAX_OPERANDS && syntax->operands[count]; count++) {
        const char *name = syntax->operands[count];
        operands[count] = NULL;
        if (name[0] == '[') continue;
        /* An optional operand gives way to a required one after it. */
        bool can_shift = count && syntax->operands[count - 1][0] == '[' && operands[count - 1];
        if (!can_shift) exit_with_mistake(syntax, "%s is missing", name);
        operands[count] = operands[count - 1];
        operands[count - 1] = NULL;
    }
}
