/* Digests a plan rather than its files, so that sharding, names and metadata do not count. */
#define XXH_INLINE_ALL /* lets the state live on the stack */
#include <xxhash.h>

#include "base/sizes.h"
#include "models/model.h"

enum { PIECE_BYTES = 8 << 20 }; /* of a matrix that are resident at a time */

static void add_floats(XXH3_state_t *state, const float *values, int32_t count) {
    const int32_t present = values ? count : 0;
    XXH3_64bits_update(state, &present, sizeof present);
    if (present) XXH3_64bits_update(state, values, (size_t)count * sizeof *values);
}

static void add_matrix(XXH3_state_t *state, const kl_tensor *matrix) {
    const int32_t layout[] = {(int32_t)matrix->dtype, matrix->rows, matrix->columns};
    XXH3_64bits_update(state, layout, sizeof layout);
    const size_t row_bytes = kl_tensor_row_bytes(matrix);
    const int32_t piece = (int32_t)KL_CEIL_DIV(PIECE_BYTES, row_bytes);
    for (int32_t first = 0; first < matrix->rows; first += piece) {
        const int32_t rows = KL_MIN(piece, matrix->rows - first);
        for (int32_t row = first; row < first + rows; row++) {
            XXH3_64bits_update(state, kl_tensor_row(matrix, row), row_bytes);
        }
        kl_tensor_release_rows(matrix, first, rows);
    }
}

static void add_recurrent_op(XXH3_state_t *state, const kl_recurrent_shape *shape,
                             const kl_op *op) {
    const int32_t layout[] = {shape->key_heads, shape->value_heads, shape->key_size,
                              shape->value_size, shape->tiled_heads};
    XXH3_64bits_update(state, layout, sizeof layout);
    add_floats(state, op->taps, shape->taps * kl_recurrent_channels(shape));
    add_floats(state, op->bias, shape->value_heads);
    add_floats(state, op->decay_rates, shape->value_heads);
}

static void add_op(XXH3_state_t *state, const kl_plan *plan, const kl_op *op) {
    const int32_t kind = (int32_t)op->kind;
    XXH3_64bits_update(state, &kind, sizeof kind);
    add_floats(state, op->gain, op->weight ? op->weight->columns : op->head_size);
    add_floats(state, op->gain ? &op->epsilon : NULL, 1);
    if (op->kind == KL_OP_CONVOLVE || op->kind == KL_OP_DELTA_RULE) {
        add_recurrent_op(state, &plan->recurrent, op);
    } else if (op->kind == KL_OP_ROUTE) {
        const int32_t routing[] = {plan->experts.used, plan->experts.normalizes};
        XXH3_64bits_update(state, routing, sizeof routing);
    }
    if (!op->weight) return;
    add_floats(state, op->bias, op->weight->rows);
    if (op != plan->ops && op->weight == plan->ops->weight) return; /* a tied head */
    const int32_t count = op->kind == KL_OP_EXPERT_MATMUL ? plan->experts.count : 1;
    for (int32_t i = 0; i < count; i++) add_matrix(state, &op->weight[i]);
}

uint64_t keel_model_digest(const keel_model *model) {
    const kl_plan *plan = kl_model_plan(model);
    const int32_t heads[] = {plan->attention.heads, plan->attention.kv_heads};
    XXH3_state_t state;
    XXH3_64bits_reset(&state);
    XXH3_64bits_update(&state, heads, sizeof heads);
    add_floats(&state, plan->rotary.frequencies, plan->rotary.width / 2);
    add_floats(&state, &plan->rotary.amplitude, 1);
    for (int32_t i = 0; i < plan->op_count; i++) add_op(&state, plan, &plan->ops[i]);
    return XXH3_64bits_digest(&state);
}
