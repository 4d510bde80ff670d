#include "backends/gpu/kernels/hopper/wide_matmul.cuh"

#define KERNEL(family, ...) WIDE_KERNEL(family, QuantizedTypes<KL_##family##_TYPES>, __VA_ARGS__)
KL_FOR_EACH_FAMILY(LIST_OF_SET(WIDE_QUANTIZED_MATMULS), KERNEL)
