#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"

#define KERNEL(...) NARROW_KERNEL(quantized, AnyQuantizedType, __VA_ARGS__)
KL_NARROW_QUANTIZED_MATMULS(KERNEL)
