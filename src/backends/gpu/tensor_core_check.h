/* Holds a GPU's tensor cores to the scalar model of its fastest profile. */
#ifndef KEEL_GPU_TENSOR_CORE_CHECK_H
#define KEEL_GPU_TENSOR_CORE_CHECK_H

#include "backends/gpu/driver.h"
#include "backends/gpu/kernel_set.h"

/* Runs `tiles` seeded steps of 128 sums each, on ordinary values, values of very different sizes,
 * zeros, subnormals, infinities and NaN. A difference is KEEL_UNSUPPORTED and is described. Call it
 * between the driver's enter and leave. */
keel_status kl_check_tensor_cores(kl_gpu *gpu, kl_kernel_set set, int32_t tiles, keel_error *error);

#endif
