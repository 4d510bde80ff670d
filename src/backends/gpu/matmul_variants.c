#include "backends/gpu/matmul_variants.h"

#include "backends/gpu/kernels/variants.h"
#include "base/sizes.h"

#define VARIANT(kind, file, type, types, KIND, chunk, height, groups)                              \
    {#kind "_" #file, #kind "_" #type "_" #chunk "_" #height, KIND, types, chunk, groups, 0},
#define NARROW(type, chunk, groups)                                                                \
    VARIANT(narrow, floats, type, 1 << KL_##type, KL_NARROW, chunk, groups, groups)
#define WIDE(type, chunk, rows)                                                                    \
    VARIANT(wide, floats, type, 1 << KL_##type, KL_WIDE, chunk, rows, (rows) / 8)
#define NARROW_QUANTIZED(family, chunk, groups)                                                    \
    VARIANT(narrow, quantized, family, KL_##family##_TYPES, KL_NARROW, chunk, groups, groups)
#define WIDE_QUANTIZED(family, chunk, rows)                                                        \
    VARIANT(wide, quantized, family, KL_##family##_TYPES, KL_WIDE, chunk, rows, (rows) / 8)
#define DIRECT(chunk, strips)                                                                      \
    {"direct_floats", "direct_" #chunk "_" #strips, KL_DIRECT, 1 << KL_BF16, chunk, 8, strips},

/* clang-format off */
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

bool kl_variant_takes(const kl_matmul_variant *variant, const kl_gpu_weights *weights) {
    uint32_t types = 0;
    for (int32_t i = 0; i < weights->part_count; i++) types |= 1U << weights->parts[i].dtype;
    const bool has_smaller_family =
        variant->types == KL_BLOCK256_TYPES && !(types & ~(uint32_t)KL_K456_TYPES);
    return !(types & ~variant->types) && !has_smaller_family;
}
