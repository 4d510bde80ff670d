/* The `hopper` matmul kernels of kernels/variants.h, as a table for the host. */
#ifndef KEEL_GPU_MATMUL_VARIANTS_H
#define KEEL_GPU_MATMUL_VARIANTS_H

#include "backends/gpu/kernel_set.h"
#include "backends/gpu/kernels/arguments.h"

/* docs/gpu.md describes these. The narrow ones come first. */
typedef enum kl_matmul_kind {
    KL_NARROW,
    KL_RELAY,
    KL_WIDE,
    KL_DIRECT,
    KL_DIRECT_HEADS
} kl_matmul_kind;

typedef struct kl_matmul_variant {
    const char *file, *name; /* within its set */
    kl_matmul_kind kind;
    uint32_t types; /* a bit for each kl_dtype */
    int32_t chunk;
    int32_t groups; /* of 8 rows, for one warp or warpgroup */
    int32_t strips; /* of a direct one's tile */
} kl_matmul_variant;

enum { KL_MAX_MATMUL_VARIANTS = 96 };

/* Every variant of a set, ended by one without a name. */
const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set);

/* Of the quantized families, only the first that will do takes the weights. */
bool kl_variant_takes(const kl_matmul_variant *variant, const kl_gpu_weights *weights);

static inline bool kl_variant_is_narrow(const kl_matmul_variant *variant) {
    return variant->kind < KL_WIDE;
}

/* Such a one has registers only for SwiGLU's epilogue. */
static inline bool kl_variant_is_tall(const kl_matmul_variant *variant) {
    return variant->kind == KL_DIRECT && variant->groups > 8;
}

static inline bool kl_variant_is_direct(const kl_matmul_variant *variant) {
    return variant->kind == KL_DIRECT || variant->kind == KL_DIRECT_HEADS;
}

#endif
