#include "backends/gpu/kernels/hopper/wide_matmul.cuh"

#define KERNEL(type, ...) WIDE_KERNEL(type, OneFloatType<KL_##type>, __VA_ARGS__)
LIST_OF_SET(WIDE_FLOAT_MATMULS)(KERNEL)
