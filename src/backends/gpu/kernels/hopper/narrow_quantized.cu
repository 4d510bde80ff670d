#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"

#define KERNEL(family, ...) NARROW_KERNEL(family, QuantizedTypes<KL_##family##_TYPES>, __VA_ARGS__)
KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, KERNEL)
