/* What a check gathers, judges and reports. */
#ifndef KEEL_VERIFY_GATE_STATE_H
#define KEEL_VERIFY_GATE_STATE_H

#include "verify/case_run.h"
#include "verify/gate.h"
#include "verify/oracle.h"

/* Every case runs with the user's options, and again with small pages and steps. */
enum { AS_GIVEN, ACROSS_PAGES, GATE_PASSES };

typedef struct gate_run {
    case_run free;
    case_run forced;                     /* on the anchor's tokens, if it differs from the anchor */
    size_t difference, token_difference; /* the first from the anchor, or NOWHERE */
} gate_run;

typedef struct gate_case {
    const anchor_case *expected;
    gate_run runs[GATE_PASSES];
    enum { REFERENCE_NOT_RUN, REFERENCE_AGREES, REFERENCE_DEPARTS } reference;
} gate_case;

typedef struct gate_pass {
    keel_options options;
    int32_t block_size, max_model_len; /* what they came to */
} gate_pass;

/* Where the device leaves the reference, or where both give NaN. */
typedef struct gate_departure {
    bool found;
    bool reference_agrees; /* neither is finite */
    size_t case_index, pass, position;
    const buffer *tokens; /* the device's, free or forced */
    json_t *op; /* {"name", "kernel", "weight", "row", "not_finite"}; NULL if none was found */
} gate_departure;

typedef struct gate_state {
    const gate_setting *setting;
    const anchor *expected;
    json_t *runtime;      /* from gate_note_runtime; only its "model" if the device never started */
    buffer notice;        /* the runtime's */
    bool failed_to_start; /* in either pass; the runs that this prevented have the error */
    gate_pass passes[GATE_PASSES];
    gate_case *cases;
    size_t count;
    gate_departure departure;

    const char *verdict;
    buffer evidence; /* whole lines */
    buffer next;     /* what to do next, or empty */
} gate_state;

static inline float gate_tolerance(const gate_setting *setting, const char *numerics) {
    return setting->tolerance < 0 ? oracle_default_tolerance(setting->model, numerics)
                                  : setting->tolerance;
}

/* Tells the user and the receipt of the device. Gives a new object with the model's hashes, the
 * profile and the device, as an anchor holds them. */
json_t *gate_note_runtime(const gate_setting *setting, const keel_runtime_info *runtime);

/* Runs the cases that differ on the CPU reference, until the device departs from it at some op. A
 * reference that cannot run is reported, and leaves the cases as they were. */
void gate_consult_reference(gate_state *state);

/* Each sets the verdict with its evidence. The first does so only for `artifact`. */
bool gate_judge_artifacts(gate_state *state);
void gate_judge(gate_state *state);

/* How far below the likeliest token a forced one lies, in nats. */
static inline float gap_of(const scored_token *forced) {
    return forced->top[0].logprob - forced->logprob;
}

static inline bool is_gap(const scored_token *forced) {
    return forced->token != forced->top[0].token;
}

/* The largest from the first difference on: 0 with no difference, NAN if some were not scored. */
float gate_largest_gap(const gate_case *one, size_t pass);

/* The tokens, free or else forced, whose logprobs depart from the oracle's; NULL if none do. */
const buffer *gate_find_oracle_departure(const gate_state *state, const gate_case *one,
                                         size_t pass);

/* Also gives the receipt its cases. */
keel_status gate_report(const gate_state *state, finding *found, keel_error *error);

#endif
