/* What probing an engine and probing a server share: flags, the record, and the ending. */
#ifndef KEEL_CLI_PROBE_COMMAND_H
#define KEEL_CLI_PROBE_COMMAND_H

#include "cli/evidence.h"
#include "verify/probe_plan.h"
#include "verify/probe_verdict.h"

typedef struct prompt_list {
    const char *texts[PROBE_MOST_PROMPTS];
    int32_t count;
} prompt_list;

typedef struct probe_command {
    prompt_list prompts; /* the user's own */
    int32_t repeats;
    probe_standard standard;
    const char *output;
    bool json;
    evidence evidence;
    probe_record record;
    char default_output[PATH_MAX];
} probe_command;

extern const flag probe_flags[]; /* into a probe_command */

probe_command probe_command_defaults(void);

/* Takes the lock, and starts the receipt and the record. Reports any failure and returns an exit
 * status; after a success, call probe_command_end. */
int probe_command_begin(probe_command *command, const char *name, int argc, char **argv);

/* Judges the samples unless there is a `failure`, saves and prints, and returns the exit status. */
int probe_command_end(probe_command *command, const keel_error *failure);

#endif
