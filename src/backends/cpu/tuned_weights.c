/* The packed copy of the weights. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

/* A thread packs about this much before it lets go of the file's pages. */
enum { PIECE_BYTES = 1 << 20 };

/* How many matrices an op multiplies by. */
static int32_t matrix_count(const kl_plan *plan, int32_t index) {
    const kl_op_kind kind = plan->ops[index].kind;
    return kind == KL_OP_EXPERT_MATMUL ? plan->experts.count : kind == KL_OP_MATMUL;
}

void kl_tuned_lay_out_weights(kl_tuned *self, kl_arena *arena) {
    const kl_plan *plan = self->cpu->plan;
    self->packed = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->packed);
    self->piece_counts = kl_arena_take(arena, (size_t)plan->op_count, sizeof *self->piece_counts);
    const size_t start = arena->used;
    self->all_packed = kl_arena_take(arena, 0, 0);
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (!matrix_count(plan, i)) continue;
        void *packed =
            kl_arena_take(arena, (size_t)matrix_count(plan, i),
                          kl_packed_bytes(plan->ops[i].weight, self->kernels->panel_width));
        if (self->packed) self->packed[i] = packed;
    }
    const kl_op *head = kl_plan_head(plan);
    for (int32_t i = 0; self->packed && i < plan->op_count; i++) {
        if (plan->ops[i].weight == head->weight) self->packed[i] = self->packed[head - plan->ops];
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
    kl_tensor_release_rows(weight, first, end - first);
}

/* One job for all the weights keeps the threads far apart, each faulting in its own huge pages. */
void kl_tuned_load_weights(kl_tuned *self) {
    const kl_plan *plan = self->cpu->plan;
    int32_t pieces = 0;
    for (int32_t i = 0; i < plan->op_count; i++) {
        if (!matrix_count(plan, i)) continue;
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
