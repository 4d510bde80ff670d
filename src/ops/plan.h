/* A model's forward pass as data: a flat list of ops over numbered buffers.
 *
 * A buffer holds one f32 vector for each row of a step. A backend may fuse ops, keep a buffer in a
 * narrower form or never store it, so long as the logits equal those of ops/reference.h. */
#ifndef KEEL_OPS_PLAN_H
#define KEEL_OPS_PLAN_H

#include "base/tensor.h"
#include "keel.h"

typedef enum kl_numerics { KL_PORTABLE, KL_HOPPER, KL_AMPERE, KL_NUMERICS_COUNT } kl_numerics;

const char *kl_numerics_name(kl_numerics numerics);
int32_t kl_numerics_version(kl_numerics numerics);

typedef enum kl_op_kind {
    KL_OP_EMBED,     /* output = the row of `weight` for the token */
    KL_OP_MATMUL,    /* output (+)= weight * rms_norm(inputs[0]) + bias */
    KL_OP_HEAD_NORM, /* RMSNorm of each head of `output`, in place */
    KL_OP_ROTATE,    /* rotary position embedding of each head of `output`, in place */
    KL_OP_ATTEND, /* caches inputs[1] and [2] as keys and values; inputs[0] attends to the cache */
    KL_OP_SWIGLU, /* output = silu(inputs[0]) * inputs[1] */
    /* Each head of inputs[0] is [query | gate]: output takes the queries, gate_output the gates. */
    KL_OP_SPLIT_GATE,
    KL_OP_GATE,     /* output = inputs[0] * sigmoid(inputs[1]) */
    KL_OP_CONVOLVE, /* output = silu of each channel's causal convolution over inputs[0] */
    /* Updates each value head's state and reads it out. inputs[0] is [queries | keys | values];
     * inputs[1] and [2] hold each value head's decay step and write strength. */
    KL_OP_DELTA_RULE,
    /* From the router's logits in inputs[0], output = the numbers of the experts to use, best
     * first and as floats, and then their weights. Each of these places is a slot. */
    KL_OP_ROUTE,
    /* A MATMUL for each slot of the routes in inputs[1], by that slot's expert, into that slot's
     * part of the output. inputs[0] is one vector for all slots, or holds one for each. */
    KL_OP_EXPERT_MATMUL,
    /* output += the slots of inputs[0], weighted by the routes in inputs[1], and with a shared
     * expert, inputs[2] * sigmoid(inputs[3]). */
    KL_OP_COMBINE,
    KL_OP_KIND_COUNT
} kl_op_kind;

enum {
    KL_MAX_HEAD_SIZE = 256, /* of attention, and of a recurrent layer's keys and values */
    KL_MAX_BUFFERS = 32,
    KL_MAX_OP_OUTPUTS = 2,
    KL_MAX_TAPS = 8,
    KL_MAX_EXPERTS = 1024,
    KL_MAX_USED_EXPERTS = 32
};

typedef struct kl_op {
    kl_op_kind kind;
    char name[48]; /* such as "layers.3.mlp.down" */
    int32_t output, inputs[4];
    int32_t gate_output; /* SPLIT_GATE */

    /* EMBED, MATMUL: [outputs][inputs]; ops may share one. EXPERT_MATMUL: an array with a matrix
     * for each expert, all of one type and shape. */
    const kl_tensor *weight;
    const float *gain;   /* matmuls: [inputs], or NULL for no norm. HEAD_NORM: [head_size] */
    float epsilon;       /* with `gain` */
    const float *bias;   /* MATMUL: [outputs], or NULL. DELTA_RULE: of the steps, [value_heads] */
    bool adds_to_output; /* MATMUL: a residual connection */
    bool in_f32; /* MATMUL: `portable`'s arithmetic in every profile; `weight` is not quantized */

    int32_t head_size;        /* HEAD_NORM */
    const float *taps;        /* CONVOLVE: [taps][channels], that of the oldest input first */
    const float *decay_rates; /* DELTA_RULE: [value_heads], -exp(A_log) */

    /* ATTEND: which of a page's layers it owns. CONVOLVE, DELTA_RULE: which of a state's. */
    int32_t cache_layer;
} kl_op;

/* The shape that every attention layer of a model shares. Query head h reads KV head
 * h / (heads / kv_heads). */
typedef struct kl_attention_shape {
    int32_t layers, heads, kv_heads;
    int32_t head_size; /* even, and at most KL_MAX_HEAD_SIZE */
    float score_scale; /* log2(e) / sqrt(head_size): scores count in powers of two */
} kl_attention_shape;

/* The shape that every Gated DeltaNet layer of a model shares; `layers` is 0 if it has none. Each
 * sequence has a state, which starts as zeros: for each layer the convolution's last taps - 1
 * inputs, and a matrix of key_size by value_size for each value head. */
typedef struct kl_recurrent_shape {
    int32_t layers, key_heads, value_heads, key_size, value_size;
    int32_t taps;      /* from 1 to KL_MAX_TAPS */
    bool tiled_heads;  /* see kl_recurrent_key_head */
    float query_scale; /* 1 / sqrt(key_size) */
} kl_recurrent_shape;

/* The shape that every layer of experts shares; `count` is 0 if the model has none. */
typedef struct kl_expert_shape {
    int32_t count, used;
    bool normalizes; /* the weights of the used experts add up to 1 */
    bool has_shared;
} kl_expert_shape;

/* Element i of a head pairs with element i + width / 2; those from `width` on are left alone. */
typedef struct kl_rotary {
    int32_t width;
    float amplitude;                         /* YaRN's attention factor, else 1 */
    float frequencies[KL_MAX_HEAD_SIZE / 2]; /* radians a position, each at most 1 */
} kl_rotary;

/* The tensor that a gain, a bias or another of the ops' vectors was made from, for a trace. */
typedef struct kl_vector_origin {
    const float *values;
    const kl_tensor *tensor;
    const struct kl_vector_origin *next;
} kl_vector_origin;

/* The first op is the EMBED. The last is the head: a MATMUL whose output is the logits, and which
 * runs only for rows with a readout. The plan owns `ops` but nothing that they point to. */
typedef struct kl_plan {
    kl_op *ops;
    int32_t op_count;
    int32_t buffer_count, buffer_widths[KL_MAX_BUFFERS];
    kl_attention_shape attention;
    kl_recurrent_shape recurrent;
    kl_expert_shape experts;
    kl_rotary rotary;
    const kl_vector_origin *origins;
} kl_plan;

static inline const kl_op *kl_plan_head(const kl_plan *plan) {
    return &plan->ops[plan->op_count - 1];
}

static inline int32_t kl_plan_vocabulary(const kl_plan *plan) {
    return kl_plan_head(plan)->weight->rows;
}

/* Keys and values take 16 bits each in every profile. */
static inline size_t kl_plan_kv_bytes_per_token(const kl_plan *plan) {
    const kl_attention_shape *shape = &plan->attention;
    return (size_t)4 * (size_t)shape->layers * (size_t)shape->kv_heads * (size_t)shape->head_size;
}

static inline int32_t kl_recurrent_channels(const kl_recurrent_shape *shape) {
    return 2 * shape->key_heads * shape->key_size + shape->value_heads * shape->value_size;
}

/* transformers keeps the value heads of one key head together; a GGUF file deals them in turn. */
static inline int32_t kl_recurrent_key_head(const kl_recurrent_shape *shape, int32_t value_head) {
    return shape->tiled_heads ? value_head % shape->key_heads
                              : value_head / (shape->value_heads / shape->key_heads);
}

/* The floats in one layer of a state: the convolution's, and those of all the matrices. */
static inline size_t kl_recurrent_history_length(const kl_recurrent_shape *shape) {
    return (size_t)(shape->taps - 1) * (size_t)kl_recurrent_channels(shape);
}

static inline size_t kl_recurrent_matrices_length(const kl_recurrent_shape *shape) {
    return (size_t)shape->value_heads * (size_t)shape->key_size * (size_t)shape->value_size;
}

static inline size_t kl_plan_state_bytes(const kl_plan *plan) {
    const kl_recurrent_shape *shape = &plan->recurrent;
    return sizeof(float) * (size_t)shape->layers *
           (kl_recurrent_history_length(shape) + kl_recurrent_matrices_length(shape));
}

const char *kl_op_kind_name(kl_op_kind kind);

/* How many of an op's `inputs` count. */
int32_t kl_op_input_count(const kl_plan *plan, const kl_op *op);

static inline int32_t kl_op_output_count(const kl_op *op) {
    return op->kind == KL_OP_SPLIT_GATE ? 2 : 1;
}

static inline int32_t kl_op_output(const kl_op *op, int32_t index) {
    return index ? op->gate_output : op->output;
}

float kl_score_scale(int32_t head_size);

int32_t kl_plan_add_buffer(kl_plan *plan, int32_t width);
keel_status kl_plan_add_op(kl_plan *plan, const kl_op *op, keel_error *error);
void kl_plan_free(kl_plan *plan);

#endif
