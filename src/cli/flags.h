/* The command-line parser. One table of flags drives both parsing and --help. */
#ifndef KEEL_CLI_FLAGS_H
#define KEEL_CLI_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Stores what `text` says in `*value` and returns NULL, or returns what the text should have been,
 * such as "a positive whole number". A switch gets NULL for its text. */
typedef const char *flag_reader(const char *text, void *value);

flag_reader flag_on;       /* bool */
flag_reader flag_off;      /* bool */
flag_reader flag_text;     /* const char * */
flag_reader flag_count;    /* int32_t, from 0 */
flag_reader flag_positive; /* int32_t, from 1 */
flag_reader flag_tokens;   /* int32_t, from 1; as in vLLM, 8k is 8,000 and 8K is 8,192 */
flag_reader flag_number;   /* float, from 0 */
flag_reader flag_fraction; /* float, above 0 and at most 1 */
flag_reader flag_repeats;  /* int32_t, from 1 to MOST_REPEATS */
flag_reader flag_list;     /* number_list, each from 1 */

enum { LONGEST_LIST = 16, MOST_REPEATS = 100 };

typedef struct number_list {
    int32_t values[LONGEST_LIST];
    size_t count;
} number_list;

typedef struct flag {
    const char *name;       /* without its dashes, of which a letter has one; NULL ends a table */
    const char *value_name; /* such as "N"; NULL for a switch */
    flag_reader *read;
    size_t offset; /* of its value in the group's struct */
    const char *help;
} flag;

typedef struct flag_group {
    const char *title;
    const flag *flags;
    void *values;
} flag_group;

enum { MAX_OPERANDS = 4, MAX_FLAG_GROUPS = 6 };

typedef struct command_syntax {
    const char *name;
    const char *operands[MAX_OPERANDS]; /* "MODEL"; an optional one is in brackets, "[PROMPT]" */
    const char *description;            /* whole lines, for --help */
    flag_group groups[MAX_FLAG_GROUPS];
} command_syntax;

/* Reads flags into their groups and the other arguments into `operands`, which has room for all
 * that the syntax names; one that is left out becomes NULL. Exits after --help or bad usage. */
void parse_arguments(const command_syntax *syntax, int argc, char **argv, const char **operands);

/* Whether --NAME is among the arguments, for a command whose syntax depends on it. */
bool has_flag(int argc, char **argv, const char *name);

#endif
