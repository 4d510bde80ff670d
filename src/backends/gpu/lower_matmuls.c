/* Stacks neighbouring matmuls, uploads their weights and stages their inputs. */
#include <stdlib.h>

#include "backends/gpu/lowering.h"
#include "backends/gpu/portable_matmul.h"
#include "base/error.h"

static const kl_gpu_matmuls *matmuls_for(const kl_lowering *state, const kl_op *op) {
    return op->in_f32 ? &kl_portable_matmuls : state->program->matmuls;
}

static bool shares_input(const kl_op *op, const kl_op *next) {
    return next && !op->adds_to_output && !next->adds_to_output &&
           next->inputs[0] == op->inputs[0] && next->gain == op->gain &&
           next->epsilon == op->epsilon && next->in_f32 == op->in_f32;
}

/* Makes the outputs of `count` matmuls the columns of one buffer, unless they already lie apart. */
static bool place_side_by_side(kl_lowering *state, const kl_op *ops, int count) {
    int32_t offsets[KL_GPU_MAX_PARTS + 1] = {0};
    bool unplaced = true;
    for (int i = 0; i < count; i++) {
        offsets[i + 1] = offsets[i] + kl_padded_width(state, ops[i].output);
        unplaced = unplaced && !state->buffers[ops[i].output].stride;
        state->by_row[ops->output] |= state->by_row[ops[i].output];
    }
    const kl_gpu_buffer whole = unplaced ? kl_allocate_like(state, ops->output, offsets[count])
                                         : state->buffers[ops->output];
    for (int i = 0; whole.data && i < count; i++) {
        kl_gpu_buffer *part = &state->buffers[ops[i].output];
        float *data = whole.data + (whole.blocked ? 8 * offsets[i] : offsets[i]);
        if (unplaced) *part = (kl_gpu_buffer){data, whole.stride, whole.blocked};
        if (part->data != data || part->stride != whole.stride) return false;
    }
    return whole.data != NULL;
}

/* Gives each output a part of one buffer for as many of the matmuls as can be, so that those which
 * are stacked in any layer lie side by side. */
static void place_outputs(kl_lowering *state, const kl_op *op) {
    int count = 1;
    while (count < KL_GPU_MAX_PARTS && shares_input(op, kl_following(state, op, count, op->kind)))
        count++;
    if (count > 1) (void)place_side_by_side(state, op, count);
}

static kl_gpu_stack stack_in_turn(const kl_lowering *state, const kl_op *ops, int count) {
    kl_gpu_stack stack = {.count = count,
                          .experts =
                              ops->kind == KL_OP_EXPERT_MATMUL ? state->plan->experts.count : 1,
                          .row_spacing = 8};
    for (int i = 0; i < count; i++) {
        stack.parts[i] = ops[i].weight;
        stack.first_rows[i] = stack.rows;
        stack.rows += kl_gpu_padded(ops[i].weight->rows);
    }
    return stack;
}

static kl_gpu_weights upload_stack(kl_lowering *state, const kl_op *ops,
                                   const kl_gpu_stack *stack) {
    const bool is_embedding = ops->weight == state->plan->ops->weight && stack->count == 1;
    const kl_gpu_weights weights = is_embedding && state->embedding.data
                                       ? state->embedding
                                       : matmuls_for(state, ops)->upload(state->memory, stack);
    if (is_embedding) state->embedding = weights;
    for (int i = 0; i < stack->count; i++) {
        kl_site_of(state, ops + i)->weight_type =
            (kl_dtype)weights.parts[KL_MIN(i, weights.part_count - 1)].dtype;
    }
    return weights;
}

/* A part without a bias gets -0, the one addend that changes nothing. */
static const float *upload_biases(kl_lowering *state, const kl_op *ops, const kl_gpu_stack *stack) {
    bool any = false;
    for (int i = 0; i < stack->count; i++) any = any || ops[i].bias;
    if (!any) return NULL;
    float *biases = calloc((size_t)stack->rows, sizeof *biases);
    if (!biases) {
        (void)KL_FAIL_MEMORY(&state->memory->gpu->failure);
        return NULL;
    }
    for (int i = 0; i < stack->count; i++) {
        for (int32_t r = 0; r < ops[i].weight->rows; r++) {
            biases[stack->first_rows[i] + r / 8 * stack->row_spacing + r % 8] =
                ops[i].bias ? ops[i].bias[r] : -0.0F;
        }
    }
    const float *uploaded = kl_gpu_upload_vector(state->memory, biases, stack->rows);
    free(biases);
    return uploaded;
}

int kl_lower_embed(kl_lowering *state, const kl_op *op) {
    if (op != state->plan->ops) return 0;
    const kl_gpu_stack table = stack_in_turn(state, op, 1);
    kl_gpu_task *task = kl_add_task(state, KL_TASK_EMBED, op, 1);
    task->matmuls = matmuls_for(state, op);
    task->embed = (kl_embed_arguments){.table = upload_stack(state, op, &table),
                                       .out = kl_output_of(state, op),
                                       .width = kl_gpu_padded(op->weight->columns)};
    if (kl_dtype_is_quantized(op->weight->dtype))
        task->embed.form = *kl_dtype_quantization(op->weight->dtype);
    return 1;
}

static kl_stage_arguments *add_stage(kl_lowering *state, const kl_op *matmul) {
    kl_gpu_task *task = kl_add_task(state, KL_TASK_STAGE, matmul, 0);
    task->on_places = state->by_place[matmul->inputs[0]];
    task->stage = (kl_stage_arguments){.in = kl_buffer_of(state, matmul->inputs[0]),
                                       .result = kl_stage_for(state, matmul)};
    return &task->stage;
}

/* Adds a task for `count` ops, after staging its input if need be. The caller says where its
 * results go. */
static kl_matmul_arguments *add_matmul(kl_lowering *state, const kl_op *op, int count,
                                       const kl_gpu_stack *stack) {
    const int32_t inputs = kl_gpu_padded(op->weight->columns);
    const bool staged = state->hopper || op->gain || state->staged_for == op;
    const bool gathered = op->kind == KL_OP_EXPERT_MATMUL && op->gain;
    if (staged && state->staged_for != op) add_stage(state, op);
    kl_gpu_task *task = kl_add_task(state, KL_TASK_MATMUL, op, count);
    task->matmuls = matmuls_for(state, op);
    task->matmul = (kl_matmul_arguments){
        .weights = upload_stack(state, op, stack),
        .in = staged ? state->staging[state->current_staging]
                     : kl_buffer_of(state, op->inputs[0]).data,
        .outputs = stack->rows,
        .inputs = inputs,
        .in_stride = staged ? inputs : kl_buffer_of(state, op->inputs[0]).stride,
        .norm = {op->gain && !gathered ? state->squares : NULL, inputs / KL_SQUARES_GROUP,
                 op->weight->columns, op->epsilon},
        .inverse_rms = gathered ? state->gathered_inverse_rms : NULL,
        .bias = upload_biases(state, op, stack),
        .adds_to_output = op->adds_to_output,
    };
    return &task->matmul;
}

/* In `hopper`, a strip of 8 gates and their 8 ups ends with SwiGLU. */
static int lower_gated_matmuls(kl_lowering *state, const kl_op *gate) {
    const kl_op *up = kl_following(state, gate, 1, gate->kind);
    const kl_op *swiglu = kl_following(state, gate, 2, KL_OP_SWIGLU);
    if (!swiglu || gate->in_f32 || !shares_input(gate, up) ||
        up->weight->dtype != gate->weight->dtype || swiglu->inputs[0] != gate->output ||
        swiglu->inputs[1] != up->output || !kl_is_dead_after(state, swiglu, gate->output) ||
        !kl_is_dead_after(state, swiglu, up->output) || !kl_feeds_rounding_matmul(state, swiglu)) {
        return 0;
    }
    kl_gpu_stack both = stack_in_turn(state, gate, 2);
    both.first_rows[1] = 8;
    both.row_spacing = KL_GPU_STRIP;
    kl_matmul_arguments *matmul = add_matmul(state, gate, 3, &both);
    matmul->staged = kl_result_of(state, swiglu).staged;
    return 3;
}

/* An expert matmul takes its rows from their places, or from the gather before it. */
static bool has_its_rows(const kl_lowering *state, const kl_op *op) {
    if (op->kind == KL_OP_MATMUL) return true;
    return state->by_place[op->inputs[0]] ? !op->gain : state->staged_for == op;
}

int kl_lower_matmuls(kl_lowering *state, const kl_op *op) {
    if (!has_its_rows(state, op)) return 0;
    int count = lower_gated_matmuls(state, op);
    if (count) return count;
    place_outputs(state, op);
    for (count = 1; count < KL_GPU_MAX_PARTS; count++) {
        const kl_op *next = kl_following(state, op, count, op->kind);
        if (!shares_input(op, next) ||
            !matmuls_for(state, op)->can_stack(op->weight->dtype, next->weight->dtype) ||
            !place_side_by_side(state, op, count + 1)) {
            break;
        }
    }
    const kl_gpu_stack stack = stack_in_turn(state, op, count);
    kl_matmul_arguments *matmul = add_matmul(state, op, count, &stack);
    for (int i = count; i--;) matmul->out = kl_output_of(state, op + i);

    const kl_op *sibling = kl_following(state, op, count, op->kind);
    const kl_op *reader = kl_reading_matmul(state, op);
    if (shares_input(op, sibling)) {
        if (state->staged_for == op) state->staged_for = sibling;
    } else if (matmul->out.blocked && count == 1 && !op->gain && reader && !reader->in_f32) {
        const kl_gpu_result staged = kl_stage_for(state, reader);
        matmul->staged = staged.staged;
        matmul->next_gain = staged.gain;
        matmul->next_squares = staged.squares;
    }
    return count;
}

int kl_lower_head(kl_lowering *state, const kl_op *op) {
    kl_gpu_program *program = state->program;
    const kl_gpu_stack matrix = stack_in_turn(state, op, 1);
    const int32_t readouts = state->capacity.readouts;
    program->first_head_task = program->task_count;
    program->hidden = kl_allocate_rows(state, readouts, kl_gpu_padded(op->weight->columns), false);
    program->logits = kl_allocate_rows(state, readouts, matrix.rows, false);
    add_stage(state, op)->result.out = program->hidden;
    add_matmul(state, op, 1, &matrix)->out = kl_site_of(state, op)->outputs[0] = program->logits;
    return 1;
}
