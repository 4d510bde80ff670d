/* A model's forward pass as data: a flat list of ops over numbered buffers.
 *
 * A buffer holds one f32 vector for each row of a step. A backend may fuse ops, keep a buffer in a
 * narrower form or never store it, so long as the logits equal those of ops/reference.h. */
#ifndef KEEL_OPS_PLAN_H
#define KEEL_OPS_PLAN_H

#include "base/tensor.h"
#include "keel.h"

typedef enum kl_numerics { KL_PORTABLE, KL_HOPPER, KL_NUMERICS_COUNT } kl_numerics;

const char *kl_numerics_name(kl_numerics numerics);
int32_t kl_numerics_version(kl_numerics numerics);

typedef enum kl_op_kind {
    KL_OP_EMBED,     /* output = the row of `weight` for the token */
    KL_OP_MATMUL,    /* output (+)= weight * rms_norm(inputs[0]) + bias */
    KL_OP_HEAD_NORM, /* RMSNorm of each head of `output`, in place */
    KL_OP_ROTATE,    /* rotary position embedding of each head of `output`, in place */
    KL_OP_ATTEND, /* caches inputs[1] and [2] as keys and values; inputs[0] attends to the cache */
    KL_OP_SWIGLU, /* output = silu(inputs[0]) * inputs[1] */
    KL_OP_KIND_COUNT
} kl_op_kind;

enum { KL_MAX_HEAD_SIZE = 256, KL_MAX_BUFFERS = 16 };

typedef struct kl_op {
    kl_op_kind kind;
    char name[48]; /* such as "layers.3.mlp.down" */
    int32_t output, inputs[3];

    const kl_tensor *weight; /* EMBED, MATMUL: [outputs][inputs]; ops may share one */
    const float *gain;       /* MATMUL: [inputs], or NULL for no norm. HEAD_NORM: [head_size] */
    float epsilon;           /* with `gain` */
    const float *bias;       /* MATMUL: [outputs], or NULL */
    bool adds_to_output;     /* MATMUL: a residual connection */

    int32_t cache_layer; /* ATTEND: which of a page's layers it owns */
} kl_op;

/* The shape that every attention layer of a model shares. Query head h reads KV head
 * h / (heads / kv_heads). */
typedef struct kl_attention_shape {
    int32_t layers, heads, kv_heads;
    int32_t head_size; /* even, and at most KL_MAX_HEAD_SIZE */
    float score_scale; /* log2(e) / sqrt(head_size): scores count in powers of two */
} kl_attention_shape;

/* Element i of a head pairs with element i + width / 2; those from `width` on are left alone. */
typedef struct kl_rotary {
    int32_t width;
    float amplitude;                         /* YaRN's attention factor, else 1 */
    float frequencies[KL_MAX_HEAD_SIZE / 2]; /* radians a position, each at most 1 */
} kl_rotary;

/* The first op is the EMBED. The last is the head: a MATMUL whose output is the logits, and which
 * runs only for rows with a readout. The plan owns `ops` but nothing that they point to. */
typedef struct kl_plan {
    kl_op *ops;
    int32_t op_count;
    int32_t buffer_count, buffer_widths[KL_MAX_BUFFERS];
    kl_attention_shape attention;
    kl_rotary rotary;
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

float kl_score_scale(int32_t head_size);

int32_t kl_plan_add_buffer(kl_plan *plan, int32_t width);
keel_status kl_plan_add_op(kl_plan *plan, const kl_op *op, keel_error *error);
void kl_plan_free(kl_plan *plan);

#endif
