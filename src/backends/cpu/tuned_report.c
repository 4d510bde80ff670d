/* What the tuned runner tells an observer. */
#include <stdio.h>

#include "backends/cpu/tuned.h"

/* A job is named by the kinds of its ops, as in "matmul+swiglu". */
static void name_job(char *name, size_t size, const kl_op *first, const kl_op *end) {
    size_t length = 0;
    for (const kl_op *op = first; op < end && length < size; op++) {
        if (op > first && op->kind == op[-1].kind) continue;
        length += (size_t)snprintf(name + length, size - length, "%s%s", length ? "+" : "",
                                   kl_op_kind_name(op->kind));
    }
}

static bool is_written(int32_t buffer, const kl_op *first, const kl_op *end) {
    for (const kl_op *op = first; op < end; op++) {
        for (int32_t i = 0; i < kl_op_output_count(op); i++) {
            if (kl_op_output(op, i) == buffer) return true;
        }
    }
    return false;
}

void kl_tuned_report(const kl_tuned *self, const kl_op *first, const kl_op *end, kl_op_report job) {
    if (!self->cpu->observer) return;
    char kernel[96];
    name_job(kernel, sizeof kernel, first, end);
    for (const kl_op *op = first; op < end; op++) {
        const bool read_from_file = op->weight && !self->packed[op - self->cpu->plan->ops];
        job.op = op;
        job.family = op->kind == KL_OP_EMBED && read_from_file ? "reference" : self->cpu->isa;
        job.kernel = kernel;
        job.weight_type = op->weight ? op->weight->dtype : KL_F32;
        for (int32_t i = 0; i < kl_op_output_count(op); i++) {
            const int32_t buffer = kl_op_output(op, i);
            job.outputs[i].values = is_written(buffer, op + 1, end) ? NULL : self->buffers[buffer];
            job.outputs[i].stride = self->strides[buffer];
        }
        kl_observer_report(self->cpu->observer, &job);
    }
}
