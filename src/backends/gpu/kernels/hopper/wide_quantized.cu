#include "backends/gpu/kernels/hopper/wide_matmul.cuh"

#define KERNEL(...) WIDE_KERNEL(quantized, AnyQuantizedType, __VA_ARGS__)
LIST_OF_SET(WIDE_QUANTIZED_MATMULS)(KERNEL)
