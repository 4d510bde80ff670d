/* Cuts MATMULs into blocks for the pool. Neighbours with one input share its staging and a job. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

/* A block with fewer rows or outputs than this spends too long on fetching its operands. */
enum { EFFICIENT_SIDE = 64 };

/* So few rows read quantized weights a panel at a time anyway, and short tasks end a job evenly. */
enum { MOST_WAITING_ROWS = 8, SHORT_TASKS_PER_THREAD = 16 };

typedef struct product {
    const kl_tuned *tuned;
    const kl_product_kernels *kernels;
    const kl_op *ops;
    int32_t op_count;
    const kl_op *swiglu; /* of the two ops' outputs, or NULL */
    int32_t first_input;
    int32_t block_rows, block_outputs, row_blocks;
} product;

bool kl_tuned_can_join(const kl_op *first, const kl_op *op) {
    if (op->kind != first->kind || op->inputs[0] != first->inputs[0]) return false;
    if (op->kind == KL_OP_EXPERT_MATMUL && op->inputs[1] != first->inputs[1]) return false;
    if (op->gain != first->gain || (op->gain && op->epsilon != first->epsilon)) return false;
    if (op->in_f32 != first->in_f32 || !kl_share_staging(first->weight, op->weight)) return false;
    for (const kl_op *earlier = first; earlier < op; earlier++) {
        if (earlier->output == op->output || earlier->output == op->inputs[0]) return false;
    }
    return true;
}

bool kl_tuned_gates_pair(const kl_op *op, const kl_op *pair) {
    return op->kind == KL_OP_SWIGLU && op->inputs[0] == pair[0].output &&
           op->inputs[1] == pair[1].output;
}

static int32_t output_blocks(const product *job, const kl_op *op) {
    return KL_CEIL_DIV(op->weight->rows, job->block_outputs);
}

/* A gated pair counts once, since a task does both of its blocks. */
static int32_t task_count(const product *job) {
    int32_t blocks = 0;
    for (int32_t i = 0; i < (job->swiglu ? 1 : job->op_count); i++) {
        blocks += output_blocks(job, &job->ops[i]);
    }
    return blocks * job->row_blocks;
}

/* Takes the largest blocks that still give every thread several. */
static void choose_blocks(product *job) {
    const kl_tuned *self = job->tuned;
    const int32_t rows = self->staged.count, threads = self->cpu->threads;
    job->block_outputs = KL_BLOCK_OUTPUTS;
    job->row_blocks = KL_CEIL_DIV(rows, KL_BLOCK_ROWS);
    const bool is_short =
        rows <= MOST_WAITING_ROWS && kl_dtype_is_quantized(job->ops->weight->dtype);
    const int32_t wanted = is_short ? SHORT_TASKS_PER_THREAD : KL_TASKS_PER_THREAD;
    while (threads > 1 && task_count(job) < wanted * threads) {
        if (job->block_outputs <= EFFICIENT_SIDE &&
            rows / (job->row_blocks + 1) >= EFFICIENT_SIDE) {
            job->row_blocks++;
        } else if (job->block_outputs > self->kernels->panel_width) {
            job->block_outputs /= 2;
        } else {
            break;
        }
    }
    job->block_rows = KL_CEIL_DIV(rows, job->row_blocks);
    job->row_blocks = KL_CEIL_DIV(rows, job->block_rows);
}

static void stage(void *argument, int32_t row, int32_t thread) {
    (void)thread;
    const product *job = argument;
    const kl_tuned *self = job->tuned;
    job->kernels->stage_row(&self->staged, row, job->ops,
                            kl_tuned_row(self, job->ops->inputs[0], job->first_input + row));
}

static kl_matmul_block block_of(const product *job, const kl_op *op, int32_t task) {
    const kl_tuned *self = job->tuned;
    const int32_t first_row = task % job->row_blocks * job->block_rows;
    const int32_t first_output = task / job->row_blocks * job->block_outputs;
    return (kl_matmul_block){.op = op,
                             .packed = kl_tuned_packed(self, op, 0),
                             .input = &self->staged,
                             .out = self->buffers[op->output],
                             .out_stride = self->strides[op->output],
                             .first_row = first_row,
                             .row_count = KL_MIN(job->block_rows, self->staged.count - first_row),
                             .first_output = first_output,
                             .output_count =
                                 KL_MIN(job->block_outputs, op->weight->rows - first_output)};
}

static void multiply(void *argument, int32_t task, int32_t thread) {
    const product *job = argument;
    const kl_op *op = job->ops;
    for (; task >= output_blocks(job, op) * job->row_blocks; op++) {
        task -= output_blocks(job, op) * job->row_blocks;
    }
    const kl_matmul_block block = block_of(job, op, task);
    job->kernels->matmul(&block, &job->tuned->workspaces[thread].matmul);
}

static void multiply_and_gate(void *argument, int32_t task, int32_t thread) {
    const product *job = argument;
    const kl_tuned *self = job->tuned;
    const kl_matmul_block gate = block_of(job, &job->ops[0], task);
    const kl_matmul_block up = block_of(job, &job->ops[1], task);
    job->kernels->matmul(&gate, &self->workspaces[thread].matmul);
    job->kernels->matmul(&up, &self->workspaces[thread].matmul);
    for (int32_t row = up.first_row; row < up.first_row + up.row_count; row++) {
        self->kernels->swiglu(kl_tuned_row(self, job->swiglu->output, row) + up.first_output,
                              kl_tuned_row(self, gate.op->output, row) + up.first_output,
                              kl_tuned_row(self, up.op->output, row) + up.first_output,
                              up.output_count);
    }
}

/* The MATMULs from `op` on that make one job, none from `end` on. */
static product product_from(const kl_tuned *self, const kl_op *op, const kl_op *end) {
    const kl_op *next = op + 1;
    while (next < end && kl_tuned_can_join(op, next)) next++;
    const bool is_gated = next == op + 2 && next < end && kl_tuned_gates_pair(next, op);
    return (product){.tuned = self,
                     .kernels = kl_products_for(self->kernels, op, self->cpu->numerics),
                     .ops = op,
                     .op_count = (int32_t)(next - op),
                     .swiglu = is_gated ? next : NULL};
}

/* Tells the pool of the first weights after `op`, unless they are experts yet to be chosen. */
static void expect_weights(const kl_tuned *self, const kl_op *op) {
    const kl_op *end = kl_plan_head(self->cpu->plan) + 1;
    while (op < end && !op->weight) op++;
    if (op == end || op->kind != KL_OP_MATMUL) {
        kl_pool_expect(self->cpu->pool, NULL, 0);
        return;
    }
    const product job = product_from(self, op, end);
    size_t bytes = 0;
    for (int32_t i = 0; i < (job.swiglu ? 1 : job.op_count); i++) {
        bytes += kl_packed_bytes(op[i].weight, self->kernels->panel_width);
    }
    kl_pool_expect(self->cpu->pool, kl_tuned_packed(self, op, 0), bytes);
}

const kl_op *kl_tuned_multiply(kl_tuned *self, const kl_op *op, const kl_op *end,
                               int32_t first_input, int32_t row_count) {
    product job = product_from(self, op, end);
    const kl_op *next = job.swiglu ? job.swiglu + 1 : op + job.op_count;
    job.first_input = first_input;
    self->staged.count = row_count;
    choose_blocks(&job);
    kl_pool_run(self->cpu->pool, stage, &job, row_count);
    expect_weights(self, next);
    kl_pool_run(self->cpu->pool, job.swiglu ? multiply_and_gate : multiply, &job, task_count(&job));
    return next;
}
