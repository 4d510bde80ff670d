#include "backends/observer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/options.h"
#include "base/sizes.h"

keel_status kl_observer_create(const keel_observer *client, const kl_plan *plan,
                               const keel_runtime_info *info, kl_observer **observer,
                               keel_error *error) {
    keel_observer own = {0};
    KL_TRY(kl_copy_options(&own, sizeof own, client, error));
    if (!own.on_op) return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "on_op", "on_op is NULL");
    const size_t rows = (size_t)info->max_num_batched_tokens;
    kl_observer *self = malloc(sizeof *self);
    if (!self) return KL_FAIL_MEMORY(error);
    *self = (kl_observer){.client = own,
                          .plan = plan,
                          .device = info->device,
                          .step_rows = calloc(rows, sizeof *self->step_rows),
                          .op_rows = calloc(rows, sizeof *self->op_rows),
                          .hashes = calloc(KL_MAX_OP_OUTPUTS * rows, sizeof *self->hashes)};
    if (!self->step_rows || !self->op_rows || !self->hashes) {
        kl_observer_destroy(self);
        return KL_FAIL_MEMORY(error);
    }
    *observer = self;
    return KEEL_OK;
}

void kl_observer_destroy(kl_observer *observer) {
    if (!observer) return;
    free(observer->step_rows);
    free(observer->op_rows);
    free(observer->hashes);
    free(observer);
}

static const float *row_of(const kl_output_report *output, int32_t row) {
    return output->values + (size_t)row * output->stride;
}

static bool became_the_logits(const kl_op_report *report) {
    if (!report->outputs->values || !report->readouts) return false;
    const size_t bytes = (size_t)report->op->weight->rows * sizeof(float);
    for (int32_t row = 0; row < report->row_count; row++) {
        const float *returned = report->readouts[row].logits;
        if (!returned || memcmp(returned, row_of(report->outputs, row), bytes) != 0) return false;
    }
    return true;
}

/* Other matmuls may be as wide as the vocabulary, and the embedding may read the same weight. */
static bool is_head(const kl_observer *observer, const kl_op_report *report) {
    const kl_op *op = report->op;
    return op->kind == KL_OP_MATMUL &&
           kl_tensor_as_stored(op->weight) == kl_plan_head(observer->plan)->weight &&
           became_the_logits(report);
}

static const kl_tensor *origin_of(const kl_plan *plan, const float *vector) {
    const kl_vector_origin *origin = vector ? plan->origins : NULL;
    while (origin && origin->values != vector) origin = origin->next;
    return origin ? origin->tensor : NULL;
}

static const char *name_of(const kl_tensor *tensor) {
    return tensor ? tensor->name : NULL;
}

/* An op with no matrix may have a vector, which every kernel reads in f32. */
static void describe_weights(keel_op *record, const kl_plan *plan, const kl_op_report *report) {
    const kl_op *op = report->op;
    const float *vector = op->gain ? op->gain : op->taps ? op->taps : op->decay_rates;
    const kl_tensor *weight = op->weight ? op->weight : origin_of(plan, vector);
    if (!weight) return;
    record->norm = op->weight ? name_of(origin_of(plan, op->gain)) : NULL;
    record->bias = name_of(origin_of(plan, op->bias));
    record->weight = weight->name;
    record->stored_type = kl_dtype_name(kl_tensor_as_stored(weight)->dtype);
    record->computed_type = kl_dtype_name(op->weight ? report->weight_type : KL_F32);
    record->weight_rows = weight->rows;
    record->weight_columns = weight->columns;
}

static keel_op_output describe_output(kl_observer *observer, const kl_op_report *report,
                                      int32_t index) {
    const kl_output_report *output = &report->outputs[index];
    const int32_t width = observer->plan->buffer_widths[kl_op_output(report->op, index)];
    if (!output->values) return (keel_op_output){.width = width};
    uint64_t *hashes = observer->hashes + index * report->row_count;
    for (int32_t row = 0; row < report->row_count; row++) {
        hashes[row] = keel_hash_logits(row_of(output, row), (size_t)width);
    }
    return (keel_op_output){width, kl_dtype_name(output->narrowed ? KL_BF16 : KL_F32), hashes,
                            output->values, output->stride};
}

void kl_observer_report(kl_observer *observer, const kl_op_report *report) {
    const kl_op *op = report->op;
    char kernel[128];
    snprintf(kernel, sizeof kernel, "%s/%s", report->family, report->kernel);
    int32_t input_widths[KL_COUNT(op->inputs)];
    keel_op_output outputs[KL_MAX_OP_OUTPUTS];
    const keel_op_output *output_list[KL_MAX_OP_OUTPUTS];
    keel_op record = {.name = op->name,
                      .kind = kl_op_kind_name(op->kind),
                      .kernel = kernel,
                      .device = observer->device,
                      .head = is_head(observer, report),
                      .unfused = report->unfused,
                      .rows = observer->op_rows,
                      .row_count = (size_t)report->row_count,
                      .input_widths = input_widths,
                      .input_count = (size_t)kl_op_input_count(observer->plan, op),
                      .outputs = output_list,
                      .output_count = (size_t)kl_op_output_count(op)};
    describe_weights(&record, observer->plan, report);
    for (int32_t row = 0; row < report->row_count; row++) {
        observer->op_rows[row] =
            observer->step_rows[report->readouts ? report->readouts[row].row : row];
    }
    for (size_t i = 0; i < record.input_count; i++) {
        input_widths[i] = observer->plan->buffer_widths[op->inputs[i]];
    }
    for (int32_t i = 0; i < kl_op_output_count(op); i++) {
        outputs[i] = describe_output(observer, report, i);
        output_list[i] = &outputs[i];
    }
    observer->client.on_op(observer->client.argument, &record);
}
