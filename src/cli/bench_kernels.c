#include "cli/bench_kernels.h"

#include <stdlib.h>

#include "cli/report.h"
#include "verify/failure.h"

enum { LONGEST_PROMPT = 256 }; /* the observer copies every op's output */

static void count_op(void *kept, const keel_op *op) {
    receipt_count_kernel(kept, op->kernel, 1);
}

static keel_status run_steps(keel_context *context, keel_row *rows, int32_t length,
                             int32_t concurrency, keel_error *error) {
    for (int32_t i = 0; i < length; i++) {
        rows[i] = (keel_row){.position = i, .wants_logits = i == length - 1};
    }
    VERIFY_TRY(keel_context_forward(context, rows, (size_t)length, error));
    for (int32_t i = 0; i < concurrency; i++) {
        rows[i] = (keel_row){.position = i ? 0 : length, .sequence = i, .wants_logits = 1};
    }
    VERIFY_TRY(keel_context_forward(context, rows, (size_t)concurrency, error));
    return keel_context_synchronize(context, error);
}

static keel_status observe_steps(keel_context *context, bench_shape shape, receipt *kept,
                                 keel_error *error) {
    const keel_observer observer = {.size = sizeof observer, .on_op = count_op, .argument = kept};
    VERIFY_TRY(keel_context_observe(context, &observer, error));
    const int32_t length =
        shape.input_length < LONGEST_PROMPT ? shape.input_length : LONGEST_PROMPT;
    keel_row *rows = calloc((size_t)length + (size_t)shape.concurrency, sizeof *rows);
    if (!rows) return VERIFY_FAIL_MEMORY(error);
    const keel_status status = run_steps(context, rows, length, shape.concurrency, error);
    free(rows);
    return status;
}

int bench_count_kernels(session *opened, const keel_options *options, bench_shape shape,
                        receipt *kept) {
    keel_engine_destroy(opened->engine);
    opened->engine = NULL;
    opened->runtime = NULL;
    keel_context *context;
    keel_error error;
    keel_status status = keel_context_create(opened->model, options, &context, &error);
    if (status == KEEL_OK) status = observe_steps(context, shape, kept, &error);
    keel_context_destroy(context);
    if (status != KEEL_UNSUPPORTED) return status == KEEL_OK ? EXIT_OK : report_error(&error);
    report("warning: the receipt has no kernel counts: %s", error.message);
    return EXIT_OK;
}
