#include "backends/gpu/kernels/hopper/narrow_matmul.cuh"

#define KERNEL(type, ...) NARROW_KERNEL(narrow, false, type, OneFloatType<KL_##type>, __VA_ARGS__)
LIST_OF_SET(NARROW_FLOAT_MATMULS)(KERNEL)
