/* The packed copy of the weights. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

/* A thread packs about this much before it lets go of the file's pages. */
enum { PIECE_BYTES = 1 << 20 };

/* The matmul that owns the packed copy of an op's weight, or -1 if there is none. */
static int32_t owner_of_weight(const kl_plan *plan, int32_t index) {
    for (int32_t i = 0; i < plan->op_count; i++) {
        const kl_op *op = &plan->ops[i];
        const bool multiplies = op->kind == KL_OP_MATMUL || op->kind == KL_OP_EXPERT_MATMUL;
        if (multiplies && op->weight == plan->ops[index].weight) return i;
    }
    return -1;
}

static int32_t matrix_count(const kl_plan *plan, int32_t index) {
    return plan->ops[index].kind == KL_OP_EXPERT_MATMUL ? plan->experts.count : 1;
}

void kl_tuned_lay_out_weights(kl_tuned *self, kl_arena *arena) {
    const kl_plan *plan = self->cpu->plan;
    self->packed = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->packed);
    self->piece_counts = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->piece_counts);
    const size_t start = arena->used;
    self->all_packed = kl_arena_take(arena, 0, 0);
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (owner_of_weight(plan, i) != i) continue;
        const kl_tensor *weight = plan->ops[i].weight;
        void *packed = kl_arena_take(arena, (size_t)matrix_count(plan, i),
                                     kl_packed_bytes(weight, self->kernels->panel_width));
        for (int32_t user = 0; self->packed && user < plan->op_count; user++) {
            if (plan->ops[user].weight == weight) self->packed[user] = packed;
        }
    }
    self->all_packed_bytes = arena->used - start;
}

void *kl_tuned_packed(const kl_tuned *self, const kl_op *op, int32_t matrix) {
    return (unsigned char *)self->packed[op - self->cpu->plan->ops] +
           (size_t)matrix * kl_packed_bytes(op->weight, self->kernels->panel_width);
}

static int32_t piece_rows(const kl_tuned *self, const kl_tensor *weight) {
    const int32_t width = self->kernels->panel_width;
    return width * (int32_t)KL_CEIL_DIV(PIECE_BYTES, kl_panel_bytes(weight, width));
}

static int32_t pieces_of_matrix(const kl_tuned *self, const kl_tensor *weight) {
    return KL_CEIL_DIV(weight->rows, piece_rows(self, weight));
}

static void pack_piece(void *argument, int32_t piece, int32_t thread) {
    (void)thread;
    const kl_tuned *self = argument;
    const kl_op *op = self->cpu->plan->ops;
    for (const int32_t *count = self->piece_counts; piece >= *count; op++) piece -= *count++;
    const int32_t pieces = pieces_of_matrix(self, op->weight), matrix = piece / pieces;
    const kl_tensor *weight = &op->weight[matrix];
    const int32_t width = self->kernels->panel_width, rows = piece_rows(self, weight);
    const int32_t first = piece % pieces * rows, end = KL_MIN(first + rows, weight->rows);
    for (int32_t row = first; row < end; row += width) {
        self->kernels->pack_panel(kl_tuned_packed(self, op, matrix), weight, row / width);
    }
    /* A page fault maps its neighbours too, which brings back some of the pieces before. */
    const int32_t released = KL_MAX(0, first - 2 * rows);
    kl_tensor_release_rows(weight, released, end - released);
    if (matrix && !first) kl_tensor_release_rows(weight - 1, 0, weight->rows);
}

/* One job for all the weights keeps the threads far apart, each faulting in its own huge pages. */
void kl_tuned_load_weights(kl_tuned *self) {
    const kl_plan *plan = self->cpu->plan;
    int32_t pieces = 0;
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (owner_of_weight(plan, i) != i) continue;
        self->piece_counts[i] = matrix_count(plan, i) * pieces_of_matrix(self, plan->ops[i].weight);
        pieces += self->piece_counts[i];
    }
    kl_pool_run(self->cpu->pool, pack_piece, self, pieces);
    for (int32_t i = 0; i < plan->op_count; i++) {
        const kl_tensor *weights = plan->ops[i].weight;
        for (int32_t matrix = 0; self->piece_counts[i] && matrix < matrix_count(plan, i);
             matrix++) {
            kl_tensor_release_rows(&weights[matrix], 0, weights->rows);
        }
    }
}
