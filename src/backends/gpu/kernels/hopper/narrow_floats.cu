#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"

#define KERNEL(type, ...) NARROW_KERNEL(type, OneFloatType<KL_##type>, __VA_ARGS__)
KL_NARROW_FLOAT_MATMULS(KERNEL)
