/* Turns what a backend says it ran into the records of keel_context_observe. */
#ifndef KEEL_BACKENDS_OBSERVER_H
#define KEEL_BACKENDS_OBSERVER_H

#include "ops/plan.h"
#include "ops/step.h"

/* Row i of the output starts at values[i * stride], in host memory. `values` is NULL if the output
 * never reached memory, or was overwritten before the kernel ended. */
typedef struct kl_output_report {
    const float *values;
    size_t stride;
    bool narrowed; /* memory held only their BF16 rounding, which `values` has widened */
} kl_output_report;

/* One op that has run. Fill this in from what the kernel was given, where it is launched. */
typedef struct kl_op_report {
    const kl_op *op;
    const char *family, *kernel; /* such as "avx2" and "matmul+swiglu" */
    kl_dtype weight_type;        /* in which the kernel read op->weight, if there is one */
    bool unfused;                /* it ran apart from its neighbours only to show an output */

    /* Its rows are those of these readouts or, if that is NULL, all those of the step. Report the
     * head only once the readouts' logits have been written: they are the evidence that it is. */
    const kl_readout *readouts;
    int32_t row_count;
    kl_output_report outputs[KL_MAX_OP_OUTPUTS]; /* as kl_op_output numbers them */
} kl_op_report;

typedef struct kl_observer {
    keel_observer client;
    const kl_plan *plan;
    const char *device;
    keel_row *step_rows; /* [max_rows]: whoever submits a step fills these in first */
    keel_row *op_rows;   /* [max_rows] */
    uint64_t *hashes;    /* [KL_MAX_OP_OUTPUTS][max_rows] */
} kl_observer;

keel_status kl_observer_create(const keel_observer *client, const kl_plan *plan,
                               const keel_runtime_info *info, kl_observer **observer,
                               keel_error *error);
void kl_observer_destroy(kl_observer *observer);

/* Whether the backend should unfuse until each op's output reaches memory. NULL is no observer. */
static inline bool kl_observer_wants_every_output(const kl_observer *observer) {
    return observer && observer->client.every_output;
}

/* Call this for each op of a step in the plan's order, on the thread that submitted the step and
 * before `submit` returns. An op may come in several reports, each with some of its rows. */
void kl_observer_report(kl_observer *observer, const kl_op_report *report);

#endif
