/* What the subcommands of keel gate share. */
#ifndef KEEL_CLI_GATE_H
#define KEEL_CLI_GATE_H

#include "cli/evidence.h"
#include "cli/session.h"
#include "verify/gate.h"

typedef struct gate_command {
    gate_setting setting;
    const char *oracle_path, *reason;
    bool json;
    evidence evidence;

    session opened;
    model_hashes hashes;
    anchor expected, oracle;
    const char *verdict; /* NULL unless the run has come to its end */
} gate_command;

extern const flag oracle_flags[]; /* into a gate_command */

void gate_command_init(gate_command *run);

/* Reads the anchor and the oracle, of which either path may be NULL, and then opens and hashes the
 * model. Reports any failure and returns an exit status. */
int gate_command_load(gate_command *run, const char *model, const char *anchor_path);

/* Finishes the receipt, frees everything, and returns the exit status. */
int gate_command_end(gate_command *run, int status);

int command_gate_record(int argc, char **argv);
int command_gate_replace(int argc, char **argv);

#endif
