/* keel gate: records an anchor, and checks a device against one. docs/gate.md has the verdicts. */
#ifndef KEEL_VERIFY_GATE_H
#define KEEL_VERIFY_GATE_H

#include "verify/anchor.h"
#include "verify/receipt.h"

typedef struct gate_setting {
    keel_model *model;
    const char *model_path;
    const model_hashes *hashes;
    keel_options options;
    const anchor *oracle;    /* or NULL */
    float tolerance;         /* for the oracle, in nats; negative for the default */
    float near_tie;          /* in nats */
    int32_t reference_cases; /* the most that the slow reference runs */
    receipt *receipt;        /* or NULL */
    void (*report)(const char *format, ...) __attribute__((format(printf, 1, 2)));
} gate_setting;

/* Sets `verdict` to a constant. Free the finding in either case. */
keel_status gate_check(const gate_setting *setting, const anchor *expected, const char **verdict,
                       finding *found, keel_error *error);

/* Fills in the tokens of cases that case_add_request has made, and the anchor's document. */
keel_status gate_record(const gate_setting *setting, keel_engine *engine, anchor *cases,
                        keel_error *error);

/* Whether the setting's oracle is for this model, has seen every position of a new anchor and
 * agrees with it. If not, `text` gets the reasons. */
bool gate_oracle_agrees(const gate_setting *setting, const anchor *recorded, buffer *text);

/* Carries the old anchor's history over to the new one, and adds the old one and the reason. */
keel_status gate_note_replacement(const gate_setting *setting, anchor *recorded, const anchor *old,
                                  const char *reason, keel_error *error);

/* Gives the receipt, if there is one, the kernels that one case runs alone. Call it while no engine
 * holds the device's memory. */
void gate_count_kernels(const gate_setting *setting, const buffer *prompt, const buffer *tokens);

#endif
