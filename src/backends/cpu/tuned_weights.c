/* The packed copy of the weights. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

/* A thread packs about this much before it lets go of the file's pages. */
enum { PIECE_BYTES = 1 << 20 };

typedef struct packing {
    const kl_cpu_kernels *kernels;
    const kl_tensor *weight;
    void *packed;
    int32_t piece_rows;
} packing;

/* The MATMUL that owns the packed copy of an op's weight, or -1 if there is none. */
static int32_t owner_of_weight(const kl_plan *plan, int32_t index) {
    for (int32_t i = 0; i < plan->op_count; i++) {
        const kl_op *op = &plan->ops[i];
        if (op->kind == KL_OP_MATMUL && op->weight == plan->ops[index].weight) return i;
    }
    return -1;
}

void kl_tuned_lay_out_weights(kl_tuned *self, kl_arena *arena) {
    const kl_plan *plan = self->cpu->plan;
    const int32_t width = self->kernels->panel_width;
    self->packed = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->packed);
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (owner_of_weight(plan, i) != i) continue;
        const kl_tensor *weight = plan->ops[i].weight;
        void *packed = kl_arena_take(arena, (size_t)KL_CEIL_DIV(weight->rows, width),
                                     kl_panel_bytes(weight, width));
        for (int32_t user = 0; self->packed && user < plan->op_count; user++) {
            if (plan->ops[user].weight == weight) self->packed[user] = packed;
        }
    }
}

static void pack_piece(void *argument, int32_t piece, int32_t thread) {
    (void)thread;
    const packing *job = argument;
    const int32_t width = job->kernels->panel_width, first = piece * job->piece_rows;
    const int32_t count = KL_MIN(job->piece_rows, job->weight->rows - first);
    for (int32_t row = first; row < first + count; row += width) {
        job->kernels->pack_panel(job->packed, job->weight, row / width);
    }
    kl_tensor_release_rows(job->weight, first, count);
}

void kl_tuned_load_weights(const kl_tuned *self) {
    const kl_plan *plan = self->cpu->plan;
    const int32_t width = self->kernels->panel_width;
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (owner_of_weight(plan, i) != i) continue;
        const kl_tensor *weight = plan->ops[i].weight;
        const int32_t panels = (int32_t)KL_CEIL_DIV(PIECE_BYTES, kl_panel_bytes(weight, width));
        packing job = {self->kernels, weight, self->packed[i], panels * width};
        kl_pool_run(self->cpu->pool, pack_piece, &job, KL_CEIL_DIV(weight->rows, job.piece_rows));
        /* A fault maps its neighbours too, some of which another piece had already released. */
        kl_tensor_release_rows(weight, 0, weight->rows);
    }
}
