#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"

#define KERNEL(family, ...)                                                                        \
    NARROW_KERNEL(narrow, false, family, QuantizedTypes<KL_##family##_TYPES>, __VA_ARGS__)
#define RELAY(family, ...)                                                                         \
    NARROW_KERNEL(relay, true, family, QuantizedTypes<KL_##family##_TYPES>, __VA_ARGS__)
KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, KERNEL)
KL_FOR_EACH_FAMILY(KL_NARROW_QUANTIZED_MATMULS, RELAY)
