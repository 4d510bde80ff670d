/* Packs quantized weights as kernels/hopper/fragments.h describes. */
#ifndef KEEL_GPU_HOPPER_PACKING_H
#define KEEL_GPU_HOPPER_PACKING_H

#include "backends/gpu/kernels/hopper/fragments.h"
#include "backends/gpu/memory.h"

/* A float type counts as units of one slice with no header. */
kl_fragment_layout kl_hopper_layout(kl_dtype dtype);

/* The bytes that a strip has for `inputs` inputs, at most, if they start a unit or lie in one. */
int32_t kl_hopper_strip_bytes(kl_dtype dtype, int32_t inputs);

extern const kl_gpu_packer kl_hopper_packer;

#endif
