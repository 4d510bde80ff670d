#include "backends/gpu/program.h"

#include <stdlib.h>

#include "base/error.h"

enum {
    MAX_PARTS = 3,     /* matrices that one matmul stacks */
    WIDEST_TILE = 256, /* rows; a tile reads inverse_rms for all of them */
    TASKS_PER_OP = 2
};

typedef struct lowering {
    kl_gpu_program *program;
    const kl_plan *plan;
    kl_gpu_memory *memory;
    kl_gpu_capacity capacity;
    bool hopper;
    kl_gpu_buffer buffers[KL_MAX_BUFFERS];
    const float *frequencies;
    const void *packed_embedding;

    /* A task that reads one staging area writes the other. */
    void *staging[2];
    float *squares;
    int current_staging;
    const kl_op *staged_for; /* the matmul whose input the current area holds */
} lowering;

int32_t kl_gpu_padded_head(int32_t head_size) {
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : KL_GPU_MAX_HEAD;
}

/* ---- Reading the plan ---- */

/* The op `distance` after `op`, if it is of that kind and not the head. */
static const kl_op *following(const lowering *state, const kl_op *op, int distance,
                              kl_op_kind kind) {
    if (distance >= kl_plan_head(state->plan) - op) return NULL;
    return op[distance].kind == kind ? &op[distance] : NULL;
}

static bool reads(const kl_op *op, int32_t buffer) {
    static const int INPUTS[KL_OP_KIND_COUNT] = {
        [KL_OP_MATMUL] = 1, [KL_OP_ATTEND] = 3, [KL_OP_SWIGLU] = 2};
    for (int i = 0; i < INPUTS[op->kind]; i++) {
        if (op->inputs[i] == buffer) return true;
    }
    const bool in_place =
        op->kind == KL_OP_HEAD_NORM || op->kind == KL_OP_ROTATE || op->adds_to_output;
    return in_place && op->output == buffer;
}

/* Whether what `buffer` holds after `op` is never read, so that a fused task need not store it. */
static bool is_dead_after(const lowering *state, const kl_op *op, int32_t buffer) {
    for (op++; op <= kl_plan_head(state->plan); op++) {
        if (reads(op, buffer)) return false;
        if (op->output == buffer) break;
    }
    return true;
}

/* Whether the op after `op` is a matmul with no norm, and the only reader of its result. */
static bool feeds_plain_matmul(const lowering *state, const kl_op *op) {
    const kl_op *next = following(state, op, 1, KL_OP_MATMUL);
    return next && next->inputs[0] == op->output && !next->gain &&
           is_dead_after(state, next, op->output);
}

static bool shares_input(const kl_op *op, const kl_op *next) {
    return next && !op->adds_to_output && !next->adds_to_output &&
           next->inputs[0] == op->inputs[0] && next->gain == op->gain &&
           next->epsilon == op->epsilon;
}

/* ---- Buffers ---- */

static int32_t padded_width(const lowering *state, int32_t buffer) {
    return kl_gpu_padded(state->plan->buffer_widths[buffer]);
}

static kl_gpu_buffer allocate_rows(lowering *state, int32_t rows, int32_t width) {
    const size_t bytes = (size_t)KL_ROUND_UP(rows, 8) * (size_t)width * sizeof(float);
    return (kl_gpu_buffer){kl_gpu_allocate_zeroed(state->memory, bytes), width, state->hopper};
}

static kl_gpu_buffer buffer_of(lowering *state, int32_t buffer) {
    if (!state->buffers[buffer].stride) {
        state->buffers[buffer] =
            allocate_rows(state, state->capacity.rows, padded_width(state, buffer));
    }
    return state->buffers[buffer];
}

/* Makes the outputs of `count` matmuls the columns of one buffer, unless they already lie apart. */
static bool place_side_by_side(lowering *state, const kl_op *ops, int count) {
    int32_t offsets[MAX_PARTS + 1] = {0};
    bool unplaced = true;
    for (int i = 0; i < count; i++) {
        offsets[i + 1] = offsets[i] + padded_width(state, ops[i].output);
        unplaced = unplaced && !state->buffers[ops[i].output].stride;
    }
    const kl_gpu_buffer whole = unplaced
                                    ? allocate_rows(state, state->capacity.rows, offsets[count])
                                    : state->buffers[ops->output];
    for (int i = 0; whole.data && i < count; i++) {
        kl_gpu_buffer *part = &state->buffers[ops[i].output];
        float *data = whole.data + (whole.blocked ? 8 * offsets[i] : offsets[i]);
        if (unplaced) *part = (kl_gpu_buffer){data, whole.stride, whole.blocked};
        if (part->data != data || part->stride != whole.stride) return false;
    }
    return whole.data != NULL;
}

/* The area that a task should write the input of `reader` to. */
static void *stage_for(lowering *state, const kl_op *reader) {
    state->staged_for = reader;
    state->current_staging ^= 1;
    return state->staging[state->current_staging];
}

/* ---- Weights ---- */

/* Some matmuls as one: part i's row r is row first_rows[i] + r / 8 * row_spacing + r % 8. */
typedef struct stack {
    const kl_op *parts;
    int count;
    int32_t first_rows[MAX_PARTS], row_spacing, rows;
} stack;

static stack stack_in_turn(const kl_op *parts, int count) {
    stack result = {.parts = parts, .count = count, .row_spacing = 8};
    for (int i = 0; i < count; i++) {
        result.first_rows[i] = result.rows;
        result.rows += kl_gpu_padded(parts[i].weight->rows);
    }
    return result;
}

static stack stack_interleaved(const kl_op *gate) {
    return (stack){gate, 2, {0, 8}, KL_GPU_STRIP, 2 * kl_gpu_padded(gate->weight->rows)};
}

static const void *upload_stack(lowering *state, const stack *matrices) {
    const kl_tensor *first = matrices->parts->weight;
    const bool is_embedding = first == state->plan->ops->weight && matrices->count == 1;
    if (is_embedding && state->packed_embedding) return state->packed_embedding;
    const size_t row_bytes = (size_t)kl_gpu_padded(first->columns) * kl_dtype_size(first->dtype);
    void *packed = kl_gpu_allocate_zeroed(state->memory, (size_t)matrices->rows * row_bytes);
    for (int i = 0; i < matrices->count; i++) {
        kl_gpu_upload_weights(state->memory, packed, matrices->parts[i].weight,
                              matrices->first_rows[i], matrices->row_spacing);
    }
    if (is_embedding) state->packed_embedding = packed;
    return packed;
}

/* A part without a bias gets -0, the one addend that changes nothing. */
static const float *upload_biases(lowering *state, const stack *matrices) {
    bool any = false;
    for (int i = 0; i < matrices->count; i++) any = any || matrices->parts[i].bias;
    if (!any) return NULL;
    float *biases = calloc((size_t)matrices->rows, sizeof *biases);
    if (!biases) {
        (void)KL_FAIL_MEMORY(&state->memory->gpu->failure);
        return NULL;
    }
    for (int i = 0; i < matrices->count; i++) {
        const kl_op *op = &matrices->parts[i];
        for (int32_t r = 0; r < op->weight->rows; r++) {
            biases[matrices->first_rows[i] + r / 8 * matrices->row_spacing + r % 8] =
                op->bias ? op->bias[r] : -0.0F;
        }
    }
    const float *uploaded = kl_gpu_upload_vector(state->memory, biases, matrices->rows);
    free(biases);
    return uploaded;
}

static const float *upload_input_gain(lowering *state, const kl_op *matmul) {
    return kl_gpu_upload_vector(state->memory, matmul->gain, matmul->weight->columns);
}

/* ---- Tasks. Each lower_ function gives the number of ops that it took, or 0 if it cannot. ---- */

static kl_gpu_task *add_task(lowering *state, kl_task_kind kind) {
    kl_gpu_task *task = &state->program->tasks[state->program->task_count++];
    task->kind = kind;
    return task;
}

static int lower_embed(lowering *state, const kl_op *op) {
    const stack table = stack_in_turn(op, 1);
    add_task(state, KL_TASK_EMBED)->embed = (kl_embed_arguments){
        .table = upload_stack(state, &table),
        .out = buffer_of(state, op->output),
        .dtype = (int32_t)op->weight->dtype,
        .width = kl_gpu_padded(op->weight->columns),
    };
    return 1;
}

static void add_stage(lowering *state, const kl_op *matmul) {
    add_task(state, KL_TASK_STAGE)->stage = (kl_stage_arguments){
        .in = buffer_of(state, matmul->inputs[0]),
        .gain = upload_input_gain(state, matmul),
        .staged = stage_for(state, matmul),
        .squares = state->squares,
        .width = kl_gpu_padded(matmul->weight->columns),
        .to_bf16 = state->hopper,
    };
}

/* Adds the matmul, after staging its input if need be. The caller says where its results go. */
static kl_matmul_arguments *add_matmul(lowering *state, const stack *matrices) {
    const kl_op *op = matrices->parts;
    const int32_t inputs = kl_gpu_padded(op->weight->columns);
    const bool needs_staging = state->hopper || op->gain || op == kl_plan_head(state->plan);
    if (needs_staging && state->staged_for != op) add_stage(state, op);
    kl_gpu_task *task = add_task(state, KL_TASK_MATMUL);
    task->dtype = op->weight->dtype;
    task->matmul = (kl_matmul_arguments){
        .weights = upload_stack(state, matrices),
        .in = needs_staging ? state->staging[state->current_staging]
                            : buffer_of(state, op->inputs[0]).data,
        .outputs = matrices->rows,
        .inputs = inputs,
        .in_stride = needs_staging ? inputs : buffer_of(state, op->inputs[0]).stride,
        .norm = {op->gain ? state->squares : NULL, inputs / KL_SQUARES_GROUP, op->weight->columns,
                 op->epsilon},
        .bias = upload_biases(state, matrices),
        .adds_to_output = op->adds_to_output,
    };
    return &task->matmul;
}

static int lower_gated_matmuls(lowering *state, const kl_op *gate) {
    const kl_op *up = following(state, gate, 1, KL_OP_MATMUL);
    const kl_op *swiglu = following(state, gate, 2, KL_OP_SWIGLU);
    if (!swiglu || !shares_input(gate, up) || up->weight->dtype != gate->weight->dtype ||
        swiglu->inputs[0] != gate->output || swiglu->inputs[1] != up->output ||
        !is_dead_after(state, swiglu, gate->output) || !is_dead_after(state, swiglu, up->output) ||
        !feeds_plain_matmul(state, swiglu)) {
        return 0;
    }
    const stack both = stack_interleaved(gate);
    kl_matmul_arguments *matmul = add_matmul(state, &both);
    matmul->staged = stage_for(state, swiglu + 1);
    return 3;
}

static int lower_matmuls(lowering *state, const kl_op *op) {
    int count = state->hopper ? lower_gated_matmuls(state, op) : 0;
    if (count) return count;
    for (count = 1; count < MAX_PARTS; count++) {
        const kl_op *next = following(state, op, count, KL_OP_MATMUL);
        if (!shares_input(op, next) || next->weight->dtype != op->weight->dtype) break;
    }
    if (count > 1 && !place_side_by_side(state, op, count)) count = 1;
    const stack matrices = stack_in_turn(op, count);
    kl_matmul_arguments *matmul = add_matmul(state, &matrices);
    matmul->out = buffer_of(state, op->output);

    const kl_op *next = following(state, op, count, KL_OP_MATMUL);
    if (shares_input(op, next)) {
        state->staged_for = next;
    } else if (state->hopper && count == 1 && !op->gain && next && next->inputs[0] == op->output) {
        matmul->staged = stage_for(state, next);
        matmul->next_gain = upload_input_gain(state, next);
        matmul->next_squares = state->squares;
    }
    return count;
}

static int lower_swiglu(lowering *state, const kl_op *op) {
    kl_gpu_task *task = add_task(state, KL_TASK_SWIGLU);
    task->width = padded_width(state, op->output);
    task->swiglu =
        (kl_swiglu_arguments){buffer_of(state, op->output), buffer_of(state, op->inputs[0]),
                              buffer_of(state, op->inputs[1])};
    return 1;
}

/* A head may have a norm and then a rotation. */
static bool absorb_head_op(lowering *state, kl_gpu_heads *heads, const kl_op *op) {
    if (heads->rotary_width) return false;
    if (op->kind == KL_OP_ROTATE) {
        heads->rotary_width = state->plan->rotary.width;
        return true;
    }
    if (heads->gain) return false;
    heads->gain = kl_gpu_upload_vector(state->memory, op->gain, state->plan->attention.head_size);
    heads->epsilon = op->epsilon;
    return true;
}

/* Takes an ATTEND with the norms and rotations that lead up to it. */
static int lower_attention(lowering *state, const kl_op *first) {
    const kl_op *attend = first;
    while (attend->kind == KL_OP_HEAD_NORM || attend->kind == KL_OP_ROTATE) attend++;
    if (attend->kind != KL_OP_ATTEND || (state->hopper && !feeds_plain_matmul(state, attend)))
        return 0;
    const kl_attention_shape *shape = &state->plan->attention;
    kl_attention_arguments arguments = {
        .queries.buffer = buffer_of(state, attend->inputs[0]),
        .keys.buffer = buffer_of(state, attend->inputs[1]),
        .values = buffer_of(state, attend->inputs[2]),
        .frequencies = state->frequencies,
        .amplitude = state->plan->rotary.amplitude,
        .score_scale = shape->score_scale,
        .heads = shape->heads,
        .kv_heads = shape->kv_heads,
        .head_size = shape->head_size,
        .padded_head = kl_gpu_padded_head(shape->head_size),
        .staged_width = padded_width(state, attend->output),
    };
    for (const kl_op *op = first; op < attend; op++) {
        const bool on_queries = op->output == attend->inputs[0];
        if ((!on_queries && op->output != attend->inputs[1]) ||
            !is_dead_after(state, attend, op->output) ||
            !absorb_head_op(state, on_queries ? &arguments.queries : &arguments.keys, op)) {
            return 0;
        }
    }
    if (state->hopper) {
        arguments.staged = stage_for(state, attend + 1);
    } else {
        arguments.out = buffer_of(state, attend->output);
    }
    kl_gpu_task *task = add_task(state, KL_TASK_ATTENTION);
    task->attention = arguments;
    task->cache_layer = attend->cache_layer;
    return (int)(attend - first) + 1;
}

static void lower_head(lowering *state, const kl_op *op) {
    kl_gpu_program *program = state->program;
    const stack matrix = stack_in_turn(op, 1);
    program->first_head_task = program->task_count;
    program->logits = allocate_rows(state, state->capacity.readouts, matrix.rows);
    program->logits.blocked = false;
    add_matmul(state, &matrix)->out = program->logits;
}

static int lower(lowering *state, const kl_op *op) {
    switch (op->kind) {
    case KL_OP_EMBED: return op == state->plan->ops ? lower_embed(state, op) : 0;
    case KL_OP_MATMUL: return lower_matmuls(state, op);
    case KL_OP_SWIGLU: return lower_swiglu(state, op);
    case KL_OP_HEAD_NORM:
    case KL_OP_ROTATE:
    case KL_OP_ATTEND: return lower_attention(state, op);
    default: return 0;
    }
}

static void allocate_shared_buffers(lowering *state) {
    const kl_plan *plan = state->plan;
    size_t widest = 0;
    for (const kl_op *op = plan->ops; op <= kl_plan_head(plan); op++) {
        if (op->kind == KL_OP_MATMUL)
            widest = KL_MAX(widest, (size_t)kl_gpu_padded(op->weight->columns));
    }
    const size_t rows = (size_t)KL_ROUND_UP(state->capacity.rows, 8);
    const size_t value_bytes = state->hopper ? sizeof(uint16_t) : sizeof(float);
    for (int i = 0; i < 2; i++) {
        state->staging[i] = kl_gpu_allocate_zeroed(state->memory, rows * widest * value_bytes);
    }
    state->squares =
        kl_gpu_allocate_zeroed(state->memory, rows * widest / KL_SQUARES_GROUP * sizeof(float));
    state->program->inverse_rms =
        kl_gpu_allocate_zeroed(state->memory, (rows + WIDEST_TILE) * sizeof(float));
    state->frequencies = kl_gpu_upload_vector(state->memory, plan->rotary.frequencies,
                                              KL_COUNT(plan->rotary.frequencies));
}

keel_status kl_gpu_program_create(kl_gpu_program *program, const kl_plan *plan,
                                  kl_numerics numerics, kl_gpu_capacity capacity,
                                  kl_gpu_memory *memory, keel_error *error) {
    *program = (kl_gpu_program){.numerics = numerics};
    program->tasks = calloc((size_t)plan->op_count * TASKS_PER_OP, sizeof *program->tasks);
    if (!program->tasks) return KL_FAIL_MEMORY(error);
    lowering state = {.program = program,
                      .plan = plan,
                      .memory = memory,
                      .capacity = capacity,
                      .hopper = numerics == KL_HOPPER};
    allocate_shared_buffers(&state);
    for (const kl_op *op = plan->ops; op < kl_plan_head(plan);) {
        const int taken = lower(&state, op);
        KL_TRY(kl_gpu_status(memory->gpu, error));
        if (!taken) {
            return KL_FAIL(error, KEEL_UNSUPPORTED, "the %s has no `%s` kernel for the op %s",
                           memory->gpu->name, kl_numerics_name(numerics), op->name);
        }
        op += taken;
    }
    lower_head(&state, kl_plan_head(plan));
    return kl_gpu_status(memory->gpu, error);
}

void kl_gpu_program_free(kl_gpu_program *program) {
    free(program->tasks);
}
