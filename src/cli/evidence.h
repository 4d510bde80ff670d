/* What the commands that check and measure share: --receipt, --lock, and printing a finding. */
#ifndef KEEL_CLI_EVIDENCE_H
#define KEEL_CLI_EVIDENCE_H

#include "cli/flags.h"
#include "verify/receipt.h"

/* Zero-initialize it. */
typedef struct evidence {
    const char *receipt_path, *lock_path, *pin, *comparator, *diagnostic; /* from the flags */
    bool loads_comparator;   /* the run itself lists the comparator's files */
    const char *record_path; /* the probe record that the run will write, or NULL */
    receipt *receipt;        /* NULL without a path */
    FILE *lock;
} evidence;

/* Both read into an evidence. The second is for runs of another engine, beside the first. */
extern const flag evidence_flags[], comparator_flags[];

/* Supersedes an earlier run's files, waits for the lock and starts the receipt. `command` is such
 * as "gate check", and `argv` is what followed it. Reports any failure and returns an exit status.
 */
int evidence_begin(evidence *run, const char *command, int argc, char **argv);

/* Finishes the receipt and gives up the lock; call it even if evidence_begin failed. `verdict` is
 * NULL if the run broke off. Returns `status`, or a failure if the receipt could not be written. */
int evidence_end(evidence *run, const char *verdict, int status);

/* Prints a finding as text or as JSON, frees it, and returns the exit status for it. */
int print_finding(finding *found, bool json);

#endif
