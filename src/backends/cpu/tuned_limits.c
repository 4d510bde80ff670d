/* What the machine would allow if only memory, or only multiply-adds, took any time. The best of
 * several rounds counts, since anything else that runs can only slow one down. */
#include "backends/cpu/tuned.h"
#include "base/clock.h"
#include "base/error.h"

enum { MEMORY_ROUNDS = 4, ARITHMETIC_ROUNDS = 12, PIECE_BYTES = 1 << 18, PIECES_PER_THREAD = 8 };

static const size_t MOST_BYTES = (size_t)2 << 30; /* far more than any cache holds */

typedef struct trial {
    const kl_tuned *tuned;
    kl_pool *pool;
    size_t bytes;
    const kl_product_kernels *kernels;
    kl_dtype dtype;
    double rates[KL_DTYPE_COUNT]; /* multiply-adds a second; 0 until measured */
} trial;

static double least_seconds(trial *self, kl_task *run, int32_t tasks, int32_t rounds) {
    int64_t least = INT64_MAX;
    for (int32_t round = 0; round < rounds; round++) {
        const int64_t started = kl_nanoseconds();
        kl_pool_run(self->pool, run, self, tasks);
        const int64_t taken = kl_nanoseconds() - started;
        least = KL_MIN(least, taken);
    }
    return 1e-9 * (double)KL_MAX(least, 1);
}

static void read_piece(void *argument, int32_t piece, int32_t thread) {
    (void)thread;
    const trial *self = argument;
    const size_t offset = (size_t)piece * PIECE_BYTES;
    self->tuned->kernels->read_through(self->tuned->all_packed + offset,
                                       KL_MIN(PIECE_BYTES, self->bytes - offset));
}

static void rehearse(void *argument, int32_t task, int32_t thread) {
    (void)task, (void)thread;
    const trial *self = argument;
    self->kernels->rehearse(self->dtype);
}

/* NaN where the kernels only imitate a GPU's arithmetic. */
static double multiply_adds_per_second(trial *self, const kl_product_kernels *kernels,
                                       kl_dtype dtype) {
    if (!kernels->rehearse) return NAN;
    if (!kl_dtype_is_quantized(dtype)) dtype = KL_F32;
    if (self->rates[dtype] == 0) {
        const int32_t tasks = PIECES_PER_THREAD * self->tuned->cpu->threads;
        self->kernels = kernels;
        self->dtype = dtype;
        self->rates[dtype] = (double)kernels->rehearse(dtype) * tasks /
                             least_seconds(self, rehearse, tasks, ARITHMETIC_ROUNDS);
    }
    return self->rates[dtype];
}

static void time_the_plan(trial *self, keel_limits *limits) {
    const kl_cpu *cpu = self->tuned->cpu;
    const kl_plan *plan = cpu->plan;
    const kl_op *tail = kl_tuned_start_of_tail(plan);
    for (const kl_op *op = plan->ops; op <= kl_plan_head(plan); op++) {
        if (op->kind != KL_OP_MATMUL && op->kind != KL_OP_EXPERT_MATMUL) continue;
        const double uses = op->kind == KL_OP_MATMUL ? 1 : plan->experts.used;
        const double rate = multiply_adds_per_second(
            self, kl_products_for(cpu->kernels, op, cpu->numerics), op->weight->dtype);
        *(op < tail ? &limits->seconds_per_token : &limits->seconds_per_logits_row) +=
            uses * op->weight->rows * op->weight->columns / rate;
    }
    /* A state's element is decayed, recalled, written and read out. */
    const double rate =
        multiply_adds_per_second(self, cpu->kernels->profiles[cpu->numerics].floats, KL_F32);
    const kl_attention_shape *attention = &plan->attention;
    limits->seconds_per_token += 4.0 * plan->recurrent.layers *
                                 (double)kl_recurrent_matrices_length(&plan->recurrent) / rate;
    limits->seconds_per_key =
        2.0 * attention->layers * attention->heads * attention->head_size / rate;
}

/* The backend's own pool may be in use. The packed weights never change. */
keel_status kl_tuned_measure_limits(const void *state, keel_limits *limits, keel_error *error) {
    const kl_tuned *tuned = state;
    trial self = {.tuned = tuned, .bytes = KL_MIN(tuned->all_packed_bytes, MOST_BYTES)};
    KL_TRY(kl_pool_create(tuned->cpu->threads, &self.pool, error));
    const int32_t pieces = (int32_t)KL_CEIL_DIV(self.bytes, PIECE_BYTES);
    limits->bytes_per_second =
        (double)self.bytes / least_seconds(&self, read_piece, pieces, MEMORY_ROUNDS);
    time_the_plan(&self, limits);
    kl_pool_destroy(self.pool);
    return KEEL_OK;
}
