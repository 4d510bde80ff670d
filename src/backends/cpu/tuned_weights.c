/* The packed copy of the weights. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

/* A thread packs about this much before it lets go of the file's pages. */
enum { PIECE_BYTES = 1 << 20 };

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
    self->piece_counts = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->piece_counts);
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

static int32_t piece_rows(const kl_tuned *self, const kl_tensor *weight) {
    const int32_t width = self->kernels->panel_width;
    return width * (int32_t)KL_CEIL_DIV(PIECE_BYTES, kl_panel_bytes(weight, width));
}

static void pack_piece(void *argument, int32_t piece, int32_t thread) {
    (void)thread;
    const kl_tuned *self = argument;
    int32_t op = 0;
    while (piece >= self->piece_counts[op]) piece -= self->piece_counts[op++];
    const kl_tensor *weight = self->cpu->plan->ops[op].weight;
    const int32_t width = self->kernels->panel_width, rows = piece_rows(self, weight);
    const int32_t first = piece * rows, end = KL_MIN(first + rows, weight->rows);
    for (int32_t row = first; row < end; row += width) {
        self->kernels->pack_panel(self->packed[op], weight, row / width);
    }
    /* A page fault maps its neighbours too, which brings back some of the pieces before. */
    const int32_t released = KL_MAX(0, first - 2 * rows);
    kl_tensor_release_rows(weight, released, end - released);
}

/* One job for all the weights keeps the threads far apart, each faulting in its own huge pages. */
void kl_tuned_load_weights(kl_tuned *self) {
    const kl_plan *plan = self->cpu->plan;
    int32_t pieces = 0;
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (owner_of_weight(plan, i) != i) continue;
        const kl_tensor *weight = plan->ops[i].weight;
        self->piece_counts[i] = KL_CEIL_DIV(weight->rows, piece_rows(self, weight));
        pieces += self->piece_counts[i];
    }
    kl_pool_run(self->cpu->pool, pack_piece, self, pieces);
    for (int32_t i = 0; i < plan->op_count; i++) {
        const kl_tensor *weight = plan->ops[i].weight;
        if (self->piece_counts[i]) kl_tensor_release_rows(weight, 0, weight->rows);
    }
}
