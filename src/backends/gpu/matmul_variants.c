#include "backends/gpu/matmul_variants.h"

#include "backends/gpu/kernels/variants.h"
#include "base/sizes.h"

/* clang-format off */
#define NARROW(type, chunk, groups)                                                                \
    {"narrow_floats", "narrow_" #type "_" #chunk "_" #groups,                                      \
     KL_NARROW, 1 << KL_##type, chunk, groups, 0},
#define NARROW_QUANTIZED(family, chunk, groups)                                                    \
    {"narrow_quantized", "narrow_" #family "_" #chunk "_" #groups,                                 \
     KL_NARROW, KL_##family##_TYPES, chunk, groups, 0},                                            \
    {"narrow_quantized", "relay_" #family "_" #chunk "_" #groups,                                  \
     KL_RELAY, KL_##family##_TYPES, chunk, groups, 0},
#define WIDE(type, chunk, rows)                                                                    \
    {"wide_floats", "wide_" #type "_" #chunk "_" #rows,                                            \
     KL_WIDE, 1 << KL_##type, chunk, (rows) / 8, 0},
#define WIDE_QUANTIZED(family, chunk, rows)                                                        \
    {"wide_quantized", "wide_" #family "_" #chunk "_" #rows,                                       \
     KL_WIDE, KL_##family##_TYPES, chunk, (rows) / 8, 0},
#define DIRECT(chunk, strips, halves)                                                              \
    {"direct_floats", "direct_" #chunk "_" #strips "_" #halves,                                    \
     KL_DIRECT, 1 << KL_BF16, chunk, 8 * (halves), strips},

static const kl_matmul_variant HOPPER_VARIANTS[] = {
    KL_HOPPER_NARROW_FLOAT_MATMULS(NARROW)
    KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, NARROW_QUANTIZED)
    KL_HOPPER_WIDE_FLOAT_MATMULS(WIDE)
    KL_FOR_EACH_FAMILY(KL_HOPPER_WIDE_QUANTIZED_MATMULS, WIDE_QUANTIZED)
    KL_DIRECT_MATMULS(DIRECT)
    {"direct_heads", "direct_heads", KL_DIRECT_HEADS, 1 << KL_BF16, 64, 8,
     2 * KL_DIRECT_HEAD / KL_GPU_STRIP},
    {0}};
static const kl_matmul_variant MMA_VARIANTS[] = {
    KL_MMA_NARROW_FLOAT_MATMULS(NARROW)
    KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, NARROW_QUANTIZED)
    KL_MMA_WIDE_FLOAT_MATMULS(WIDE)
    KL_FOR_EACH_FAMILY(KL_MMA_WIDE_QUANTIZED_MATMULS, WIDE_QUANTIZED)
    {0}};
/* clang-format on */
_Static_assert(KL_MAX(KL_COUNT(HOPPER_VARIANTS), KL_COUNT(MMA_VARIANTS)) <= KL_MAX_MATMUL_VARIANTS,
               "raise the limit");

const kl_matmul_variant *kl_matmul_variants(kl_kernel_set set) {
    return set == KL_HOPPER_KERNELS ? HOPPER_VARIANTS : MMA_VARIANTS;
}

#define TYPES_OF(unused, family) KL_##family##_TYPES,

static uint32_t first_family_with(uint32_t types) {
    static const uint32_t FAMILIES[] = {KL_FOR_EACH_FAMILY(TYPES_OF, 0)};
    for (size_t i = 0; i < KL_COUNT(FAMILIES); i++) {
        if (!(types & ~FAMILIES[i])) return FAMILIES[i];
    }
    return 0;
}

bool kl_variant_takes(const kl_matmul_variant *variant, const kl_gpu_weights *weights) {
    uint32_t types = 0;
    for (int32_t i = 0; i < weights->part_count; i++) types |= 1U << weights->parts[i].dtype;
    return variant->types == types || variant->types == first_family_with(types);
}
