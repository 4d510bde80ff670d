#include "backends/gpu/observation.h"

#include <stdlib.h>

#include "backends/gpu/kernels/indices.h"
#include "base/error.h"

/* A copy to free, or NULL with the failure in the GPU. */
static void *fetch(kl_gpu *gpu, const void *from, size_t bytes) {
    void *copy = malloc(bytes);
    if (!copy) {
        (void)KL_FAIL_MEMORY(&gpu->failure);
        return NULL;
    }
    gpu->driver->download(gpu, copy, from, bytes);
    gpu->driver->wait_for_all(gpu);
    if (gpu->failure.status == KEEL_OK) return copy;
    free(copy);
    return NULL;
}

/* One output of an op as it lies on the device. */
typedef struct source {
    kl_gpu_buffer buffer;
    const uint16_t *staged; /* if the buffer has no data */
    int32_t rows, width;    /* places and one slot's width, if there are `places` */
    const int32_t *places;  /* on the host */
    int32_t slots;
} source;

/* The output as [row][slot][width], to free. */
static float *read_output(kl_gpu *gpu, source from, int32_t rows) {
    const uint32_t last_row = (uint32_t)from.rows - 1, last_column = (uint32_t)from.width - 1;
    const size_t staged_bytes =
        (kl_staged_index(last_row, last_column, (uint32_t)from.rows) + 1) * sizeof(uint16_t);
    const size_t buffer_bytes =
        (kl_element_index(from.buffer, last_row, last_column | 15U) + 1) * sizeof(float);
    void *copy = from.buffer.data ? fetch(gpu, from.buffer.data, buffer_bytes)
                                  : fetch(gpu, from.staged, staged_bytes);
    const size_t count = (size_t)rows * (size_t)from.slots, width = (size_t)from.width;
    float *values = copy ? malloc(count * width * sizeof *values) : NULL;
    if (copy && !values) (void)KL_FAIL_MEMORY(&gpu->failure);
    for (size_t i = 0; values && i < count * width; i++) {
        const uint32_t row = from.places ? (uint32_t)from.places[i / width] : (uint32_t)(i / width);
        const uint32_t column = (uint32_t)(i % width);
        values[i] = from.buffer.data
                        ? ((float *)copy)[kl_element_index(from.buffer, row, column)]
                        : kl_from_bf16((
                              (uint16_t *)copy)[kl_staged_index(row, column, (uint32_t)from.rows)]);
    }
    free(copy);
    return values;
}

/* The observer tells the head by its output's equality with the logits that the caller gets. */
static void deliver_logits(const kl_gpu_observation *self) {
    kl_gpu_download_readouts(self->launcher, self->step);
    self->launcher->gpu->driver->wait_for_all(self->launcher->gpu);
}

static void report_op(const kl_gpu_observation *self, const kl_op *op, const int32_t *places,
                      int32_t rows) {
    kl_gpu *gpu = self->launcher->gpu;
    const kl_gpu_program *program = self->launcher->program;
    const kl_plan *plan = program->plan;
    const kl_gpu_op_site *site = &program->sites[op - plan->ops];
    const bool in_f32 = site->task->matmuls == &kl_portable_matmuls;
    kl_op_report report = {.op = op,
                           .family = kl_numerics_name(in_f32 ? KL_PORTABLE : program->numerics),
                           .kernel = self->launcher->launched,
                           .weight_type = site->weight_type,
                           .row_count = rows};
    if (op == kl_plan_head(plan)) {
        deliver_logits(self);
        report.readouts = self->step->readouts;
    }
    float *values[KL_MAX_OP_OUTPUTS] = {0};
    for (int32_t i = 0; i < KL_MAX_OP_OUTPUTS; i++) {
        if (!site->outputs[i].data && (i || !site->staged)) continue;
        const int32_t width = plan->buffer_widths[i ? op->gate_output : op->output];
        const int32_t slots = places ? plan->experts.used : 1;
        const source from = {site->outputs[i],
                             site->staged,
                             places ? kl_gpu_place_count(&plan->experts, rows) : rows,
                             width / slots,
                             places,
                             slots};
        values[i] = read_output(gpu, from, rows);
        report.outputs[i] = (kl_output_report){values[i], (size_t)width, !from.buffer.data};
    }
    if (gpu->failure.status == KEEL_OK) kl_observer_report(self->observer, &report);
    for (int32_t i = 0; i < KL_MAX_OP_OUTPUTS; i++) free(values[i]);
}

void kl_gpu_observe_task(void *observation, const kl_gpu_task *task, int32_t rows) {
    const kl_gpu_observation *self = observation;
    kl_gpu *gpu = self->launcher->gpu;
    const kl_gpu_program *program = self->launcher->program;
    const size_t slots = (size_t)rows * (size_t)program->routing.used;
    int32_t *places =
        task->on_places ? fetch(gpu, program->routing.places, slots * sizeof *places) : NULL;
    for (int32_t i = 0; i < program->plan->op_count && gpu->failure.status == KEEL_OK; i++) {
        if (program->sites[i].task == task) report_op(self, &program->plan->ops[i], places, rows);
    }
    free(places);
}
